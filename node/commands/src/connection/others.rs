//! The subcommands of CLIENT that look at or act on any connection.

use keelkv_engine::blocking::deadline_from_millis;
use keelkv_engine::prelude::*;
use keelkv_engine::{Client, ClientId, ClientKind, Engine};

use super::client::{either, subcommand};

pub const INFO: Spec = subcommand("info", info)
    .arity(Exactly(2))
    .tips(&["nondeterministic_output"])
    .docs("6.2.0", "O(1)", "Describes this connection.", "");

fn info(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.publish_status();
    let mut line = String::new();
    cx.session.client.describe(cx.engine, &mut line);
    cx.reply.verbatim(line);
    Ok(())
}

pub const LIST: Spec = subcommand("list", list)
    .arity(AtLeast(2))
    .flags(&[Flags::ADMIN])
    .tips(&["nondeterministic_output"])
    .docs(
        "2.4.0",
        "O(N) in the clients",
        "Describes the connections, one a line.",
        "[TYPE <NORMAL | MASTER | REPLICA | PUBSUB>] [ID client-id [client-id ...]]",
    );

fn list(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    cx.publish_status();
    let (all, mut clients) = (&cx.engine.clients, Vec::new());
    if args.is_empty() {
        clients = all.all();
    } else if args.len() == 2 && args.take("TYPE") {
        let kind = kind_named(args.bytes()?)?;
        clients.extend(all.all().into_iter().filter(|client| client.kind() == kind));
    } else if args.len() >= 2 && args.take("ID") {
        while !args.is_empty() {
            clients.extend(all.get(args.int_or(Error::new("ERR Invalid client ID"))? as ClientId));
        }
    } else {
        return Err(Error::SYNTAX);
    }
    let mut lines = String::new();
    clients.iter().for_each(|client| client.describe(cx.engine, &mut lines));
    cx.reply.verbatim(lines);
    Ok(())
}

fn kind_named(name: &[u8]) -> Result<ClientKind> {
    ClientKind::named(name).ok_or_else(|| Error::join(&[b"ERR Unknown client type '", name, b"'"]))
}

pub const KILL: Spec = subcommand("kill", kill).arity(AtLeast(3)).flags(&[Flags::ADMIN]).docs(
    "2.4.0",
    "O(N) in the clients",
    "Closes the connections that match all the filters.",
    "[ip:port] [ID client-id] [TYPE <NORMAL | MASTER | REPLICA | PUBSUB>] [USER username] \
     [ADDR ip:port] [LADDR ip:port] [SKIPME <YES | NO>] [MAXAGE maxage]",
);

#[derive(Default)]
struct Filter<'a> {
    id: Option<ClientId>,
    kind: Option<ClientKind>,
    user: Option<&'a [u8]>,
    remote: Option<&'a [u8]>,
    local: Option<&'a [u8]>,
    min_age_seconds: u64,
    includes_caller: bool,
}

impl<'a> Filter<'a> {
    fn parse(engine: &Engine, mut args: Args<'a>) -> Result<Self> {
        let mut filter = Self::default();
        while let Some(option) = args.keyword() {
            match option.upper() {
                b"ID" => {
                    let error = Error::new("ERR client-id should be greater than 0");
                    filter.id = Some(args.count_or(1, error)? as ClientId);
                }
                b"MAXAGE" => {
                    let age =
                        args.int_or(Error::new("ERR maxage is not an integer or out of range"))?;
                    if age <= 0 {
                        return Err(Error::new("ERR maxage should be greater than 0"));
                    }
                    filter.min_age_seconds = age as u64;
                }
                b"TYPE" => filter.kind = Some(kind_named(args.bytes()?)?),
                b"USER" => filter.user = Some(existing_user(engine, args.bytes()?)?),
                b"ADDR" => filter.remote = Some(args.bytes()?),
                b"LADDR" => filter.local = Some(args.bytes()?),
                b"SKIPME" => filter.includes_caller = either(args.bytes()?, "NO", "YES")?,
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(filter)
    }

    /// Apart from the id, by which a client is looked up.
    fn matches(&self, client: &Client) -> bool {
        self.kind.is_none_or(|kind| kind == client.kind())
            && self.user.is_none_or(|user| user == client.labels.lock().user.as_bytes())
            && self.remote.is_none_or(|remote| remote == client.endpoints.remote.as_bytes())
            && self.local.is_none_or(|local| local == client.endpoints.local.as_bytes())
            && client.age().as_secs() >= self.min_age_seconds
    }
}

fn existing_user<'a>(engine: &Engine, name: &'a [u8]) -> Result<&'a [u8]> {
    if engine.acl.user(name).is_some() {
        Ok(name)
    } else {
        Err(Error::join(&[b"ERR No such user '", name, b"'"]))
    }
}

fn kill(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let filter = match args.rest() {
        [remote] => Filter { remote: Some(remote), includes_caller: true, ..Filter::default() },
        _ => Filter::parse(cx.engine, args)?,
    };
    let mut killed = 0;
    let clients = &cx.engine.clients;
    let candidates = filter.id.map_or_else(|| clients.all(), |id| Vec::from_iter(clients.get(id)));
    for client in candidates.iter().filter(|client| filter.matches(client)) {
        if client.id != cx.session.client.id {
            client.close();
        } else if filter.includes_caller {
            cx.session.closing = true;
        } else {
            continue;
        }
        killed += 1;
    }
    match (args.len(), killed) {
        (1, 0) => return Err(Error::new("ERR No such client")),
        (1, _) => cx.reply.ok(),
        _ => cx.reply.count(killed),
    }
    Ok(())
}

pub const UNBLOCK: Spec =
    subcommand("unblock", unblock).arity(AtLeast(3)).flags(&[Flags::ADMIN]).docs(
        "5.0.0",
        "O(log N) in the clients",
        "Ends the wait of a client that is blocked.",
        "client-id [TIMEOUT | ERROR]",
    );

fn unblock(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let error = match args.rest() {
        [_] => None,
        [_, reason] if reason.eq_ignore_ascii_case(b"TIMEOUT") => None,
        [_, reason] if reason.eq_ignore_ascii_case(b"ERROR") => {
            Some(Error::new("UNBLOCKED client unblocked via CLIENT UNBLOCK"))
        }
        [_, _] => return Err(Error::new("ERR CLIENT UNBLOCK reason should be TIMEOUT or ERROR")),
        _ => return Err(args.subcommand_error()),
    };
    let client = cx.engine.clients.get(args.int()? as u64);
    cx.reply.flag(client.is_some_and(|client| client.unblock(error.as_ref())));
    Ok(())
}

// It has the keyspace to itself, so no other command is still running when it answers.
pub const PAUSE: Spec = subcommand("pause", pause)
    .arity(AtLeast(3))
    .flags(&[Flags::ADMIN])
    .scope(Scope::Keyspace)
    .docs(
        "3.0.0",
        "O(1)",
        "Holds clients' commands, or only their writes, for some milliseconds.",
        "timeout [WRITE | ALL]",
    );

fn pause(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let reads_too = match args.rest() {
        [_] => true,
        [_, mode] => either(mode, "ALL", "WRITE")
            .map_err(|_| Error::new("ERR CLIENT PAUSE mode must be WRITE or ALL"))?,
        _ => return Err(args.subcommand_error()),
    };
    let millis = args.int_or(Error::new("ERR timeout is not an integer or out of range"))?;
    if let Some(until) = deadline_from_millis(millis, cx.engine.clock.now())? {
        cx.engine.pause(until, reads_too);
    }
    cx.reply.ok();
    Ok(())
}

pub const UNPAUSE: Spec = subcommand("unpause", unpause)
    .arity(Exactly(2))
    .flags(&[Flags::ADMIN])
    .docs("6.2.0", "O(N) in the paused clients", "Ends a pause.", "");

fn unpause(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.engine.unpause();
    cx.reply.ok();
    Ok(())
}
