//! The commands that a replica sends to its primary.

use keelkv_engine::Origin;
use keelkv_engine::prelude::*;
use keelkv_replication::handshake::{CLAIM_OPTION, Claim, EAGER_CAPABILITY};
use keelkv_replication::{Greeting, Id, SyncRequest};

use crate::Node;

pub const REPLCONF: Spec = Spec::new("replconf", Group::Server, replconf)
    .flags(&[Flags::ADMIN, Flags::NOSCRIPT, Flags::LOADING, Flags::STALE, Flags::ALLOW_BUSY])
    .docs("3.0.0", "O(1)", "Tells a primary about the replica on this connection.", "");

fn replconf(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    if cx.session.origin == Origin::Log {
        return Ok(()); // GETACK: a replica acknowledges without being asked
    }
    if !args.len().is_multiple_of(2) {
        return Err(Error::SYNTAX);
    }
    let greeting = cx.session.extension::<Greeting>();
    while let Some(option) = args.keyword() {
        match option.upper() {
            b"ACK" | b"GETACK" => return Ok(()),
            b"LISTENING-PORT" => {
                greeting.port = args.int()?.try_into().map_err(|_| Error::NOT_INTEGER)?
            }
            b"IP-ADDRESS" => greeting.host = Some(super::role::host(&mut args)?),
            b"VERSION" => drop(args.bytes()?), // the data alone decides our RDB version
            b"RDB-ONLY" => greeting.rdb_only = args.int_in(0..=1)? == 1,
            b"RDB-FILTER-ONLY" => match args.bytes()? {
                b"functions" => greeting.without_keys = true,
                other => {
                    return Err(Error::join(&[b"ERR Unsupported rdb-filter-only option: ", other]));
                }
            },
            b"CAPA" => {
                let capability = args.bytes()?;
                greeting.takes_end_mark |= capability.eq_ignore_ascii_case(b"eof");
                greeting.takes_new_name |= capability.eq_ignore_ascii_case(b"psync2");
                greeting.acknowledges_at_once |= capability == EAGER_CAPABILITY.as_bytes();
            }
            _ if option.text == CLAIM_OPTION.as_bytes() => {
                greeting.claim = Some(Claim::parse(args.bytes()?).ok_or(Error::SYNTAX)?)
            }
            _ => return Err(Error::join(&[b"ERR Unrecognized REPLCONF option: ", option.text])),
        }
    }
    cx.reply.ok();
    Ok(())
}

const SYNC_FLAGS: &[Flags] =
    &[Flags::ADMIN, Flags::NOSCRIPT, Flags::NO_ASYNC_LOADING, Flags::NO_MULTI];

pub const SYNC: Spec = Spec::new("sync", Group::Server, |cx, _| hand_over(cx, SyncRequest::Sync))
    .arity(Exactly(1))
    .flags(SYNC_FLAGS)
    .docs("1.0.0", "O(N) in the keys", "Sends a snapshot, and then every write.", "");

pub const PSYNC: Spec =
    Spec::new("psync", Group::Server, psync).arity(AtLeast(3)).flags(SYNC_FLAGS).docs(
        "2.8.0",
        "O(N) in the keys",
        "Sends the log from an offset on, or a snapshot first.",
        "replicationid offset",
    );

fn psync(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    // PSYNC names the first byte that it wants, counting from 1.
    let (id, next) = (Id::parse(args.bytes()?), args.int()?);
    let has = id.zip(u64::try_from(next).ok().and_then(|next| next.checked_sub(1)));
    hand_over(cx, SyncRequest::Psync { has, takeover: args.take("FAILOVER") })
}

fn hand_over(cx: &mut Ctx<'_>, request: SyncRequest) -> Result {
    let (replication, client) = (Node::of(cx).replication.clone(), cx.session.client.clone());
    let greeting = cx.session.extension::<Greeting>().clone();
    replication.check_sync(&greeting, request).map_err(Error::new)?;
    cx.session.handover = Some(Box::new(move |link| {
        Box::pin(replication.serve_replica(link, client, greeting, request))
    }));
    Ok(())
}
