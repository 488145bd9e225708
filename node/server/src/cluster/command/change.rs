//! The subcommands that change the cluster. Their replies wait for Raft.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use keelkv_control::{Answer, Command, FailoverMode, Refusal, Request, SLOT_COUNT, SlotSet};
use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;

use super::{ADMIN, VARIES, at_most, keys, node_id};
use crate::Node;
use crate::cluster::{Cluster, settings};

pub(super) const fn admin(name: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::Cluster, handler).flags(ADMIN)
}

/// Leaves the reply to `outcome`.
pub(super) fn answer(
    cx: &mut Ctx<'_>,
    outcome: impl Future<Output = Outcome> + Send + 'static,
) -> Result {
    cx.defer_effect(|mut reply| async move {
        match outcome.await {
            Ok(Answer::Done) => reply.ok(),
            Ok(Answer::ConfigEpoch { bumped: true, epoch }) => {
                reply.status(format!("BUMPED {epoch}"))
            }
            Ok(Answer::ConfigEpoch { bumped: false, epoch }) => {
                reply.status(format!("STILL {epoch}"))
            }
            Err(refusal) => reply.error(refusal.to_string()),
        }
        reply
    });
    Ok(())
}

type Outcome = std::result::Result<Answer, Refusal>;

/// Sends `request` only once the reply is awaited: after the effects of a transaction's earlier
/// commands, and never for a script, which gets an error.
fn send_request(cx: &mut Ctx<'_>, request: Request) -> Result {
    let cluster = Cluster::of(cx)?.clone();
    answer(cx, async move { cluster.request(request).await })
}

fn commit(cx: &mut Ctx<'_>, command: Command) -> Result {
    send_request(cx, Request::Change(command))
}

pub const ADDSLOTS: Spec = admin("addslots", add_slots::<1>).arity(AtLeast(3)).docs(
    "3.0.0",
    "O(N) in the slots given",
    "Assigns slots to this node.",
    "slot [slot ...]",
);

pub const ADDSLOTSRANGE: Spec = admin("addslotsrange", add_slots::<2>).arity(AtLeast(4)).docs(
    "7.0.0",
    "O(N) in the slots given",
    "Assigns ranges of slots to this node.",
    "start-slot end-slot [start-slot end-slot ...]",
);

fn add_slots<const WORDS: usize>(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let slots = slots(cx, args, WORDS)?;
    commit(cx, Command::AddSlots(slots))
}

pub const DELSLOTS: Spec = admin("delslots", delete_slots::<1>).arity(AtLeast(3)).docs(
    "3.0.0",
    "O(N) in the slots given",
    "Leaves slots without an owner, in the whole cluster.",
    "slot [slot ...]",
);

pub const DELSLOTSRANGE: Spec = admin("delslotsrange", delete_slots::<2>).arity(AtLeast(4)).docs(
    "7.0.0",
    "O(N) in the slots given",
    "Leaves ranges of slots without an owner, in the whole cluster.",
    "start-slot end-slot [start-slot end-slot ...]",
);

fn delete_slots<const WORDS: usize>(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let slots = slots(cx, args, WORDS)?;
    commit(cx, Command::DeleteSlots(slots))
}

/// Reads slots, or with two `words` ranges of them.
pub(super) fn slots(cx: &Ctx<'_>, mut args: Args<'_>, words: usize) -> Result<SlotSet> {
    Cluster::of(cx)?;
    if !args.len().is_multiple_of(words) {
        return Err(cx.arity_error());
    }
    let mut ranges: Vec<RangeInclusive<u16>> = Vec::new();
    while !args.is_empty() {
        let mut slot = || keys::next_slot(&mut args);
        let first = slot()?;
        let last = if words == 2 { slot()? } else { first };
        if first > last {
            return Err(format!(
                "ERR start slot number {first} is greater than end slot number {last}"
            )
            .into());
        }
        ranges.push(first..=last);
    }
    let mut given = vec![false; SLOT_COUNT.into()];
    let mut each = ranges.iter().cloned().flatten();
    if let Some(slot) = each.find(|&slot| std::mem::replace(&mut given[usize::from(slot)], true)) {
        return Err(format!("ERR Slot {slot} specified multiple times").into());
    }
    Ok(ranges.into_iter().collect())
}

pub const FLUSHSLOTS: Spec = admin("flushslots", flush_slots).arity(Exactly(2)).docs(
    "3.0.0",
    "O(1)",
    "Gives up all the slots of this node, which must be empty.",
    "",
);

fn flush_slots(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    Cluster::of(cx)?;
    cx.publish_writes();
    if !cx.engine.is_empty() {
        return Err(Error::new("ERR DB must be empty to perform CLUSTER FLUSHSLOTS."));
    }
    commit(cx, Command::FlushSlots)
}

pub const SET_CONFIG_EPOCH: Spec = admin("set-config-epoch", set_config_epoch)
    .arity(Exactly(3))
    .docs("3.0.0", "O(1)", "Sets the config epoch of a new node.", "config-epoch");

fn set_config_epoch(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    Cluster::of(cx)?;
    let epoch = args.int()?;
    let epoch =
        u64::try_from(epoch).map_err(|_| format!("ERR Invalid config epoch specified: {epoch}"))?;
    commit(cx, Command::SetConfigEpoch(epoch))
}

pub const BUMPEPOCH: Spec = admin("bumpepoch", |cx, _| commit(cx, Command::BumpConfigEpoch))
    .arity(Exactly(2))
    .tips(VARIES)
    .docs("3.0.0", "O(1)", "Makes this shard's config epoch the highest.", "");

pub const SAVECONFIG: Spec = admin("saveconfig", save_config).arity(Exactly(2)).docs(
    "3.0.0",
    "O(1)",
    "Succeeds, since every change is on disk before it takes effect.",
    "",
);

fn save_config(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    Cluster::of(cx)?;
    cx.reply.ok();
    Ok(())
}

pub const MEET: Spec = admin("meet", meet).arity(AtLeast(4)).docs(
    "3.0.0",
    "O(1)",
    "Merges this node's cluster with another node's.",
    "ip port [cluster-bus-port]",
);

fn meet(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    Cluster::of(cx)?;
    at_most(3, args)?;
    let ip = args.bytes()?;
    let port_text = args.peek().unwrap_or_default();
    let port = args.int_or(Error::join(&[b"ERR Invalid base port specified: ", port_text]))?;
    let bus_port = match args.peek() {
        Some(text) => Some(args.int_or(Error::join(&[b"ERR Invalid bus port specified: ", text]))?),
        None => None,
    };
    let address = || {
        let ip: IpAddr = str::from_utf8(ip).ok()?.parse().ok()?;
        let port = u16::try_from(port).ok().filter(|&port| port != 0)?;
        let bus_port =
            bus_port.map_or(settings::default_bus_port(port), |given| given.try_into().ok());
        Some(SocketAddr::new(ip, bus_port.filter(|&port| port != 0)?))
    };
    let invalid = || Error::join(&[b"ERR Invalid node address specified: ", ip, b":", port_text]);
    send_request(cx, Request::Meet(address().ok_or_else(invalid)?))
}

pub const REPLICATE: Spec = admin("replicate", replicate).arity(Exactly(3)).docs(
    "3.0.0",
    "O(1)",
    "Makes this node a replica of a primary.",
    "node-id",
);

fn replicate(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (cluster, node) = (Cluster::of(cx)?.clone(), Node::of(cx));
    let primary = node_id(&mut args)?;
    answer(cx, async move {
        cluster.request(Request::CatchUp).await?;
        let view = cluster.view();
        let leads = |node| view.topology.is_primary(node);
        if leads(view.me) && leads(primary) && primary != view.me && !node.engine.is_empty() {
            return Err(Refusal::NotEmpty);
        }
        cluster.request(Request::Change(Command::Replicate(primary))).await
    })
}

pub const FORGET: Spec = admin("forget", forget).arity(Exactly(3)).docs(
    "3.0.0",
    "O(1)",
    "Removes a node from the whole cluster, and declares its data lost.",
    "node-id",
);

fn forget(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let view = Cluster::of(cx)?.view();
    let node = node_id(&mut args)?;
    // A primary that is gone for good must be forgettable, or its shard could wait forever.
    let is_our_primary =
        view.topology.shard_of(view.me).is_some_and(|(_, own)| own.primary == Some(node));
    if is_our_primary && node != view.me && view.health(node).failure_reports == 0 {
        return Err(Error::new("ERR Can't forget my master!"));
    }
    commit(cx, Command::Forget(node))
}

pub const FAILOVER: Spec = admin("failover", failover).arity(AtLeast(2)).docs(
    "3.0.0",
    "O(1)",
    "Makes this replica its shard's primary.",
    "[FORCE | TAKEOVER]",
);

fn failover(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let cluster = Cluster::of(cx)?.clone();
    at_most(1, args)?;
    let forced = args.take("FORCE") || args.take("TAKEOVER");
    args.finish()?;
    let mode = if forced { FailoverMode::Force } else { FailoverMode::Planned };
    answer(cx, async move {
        // No failover can commit without a majority, so say so rather than OK.
        cluster.request(Request::CatchUp).await?;
        cluster.request(Request::Failover(mode)).await
    })
}

pub const RESET: Spec = Spec::new("reset", Group::Cluster, reset)
    .arity(AtLeast(2))
    .flags(&[Flags::ADMIN, Flags::NOSCRIPT, Flags::STALE])
    .docs(
        "3.0.0",
        "O(N) in the keys of a replica",
        "Makes this node a cluster of one.",
        "[HARD | SOFT]",
    );

fn reset(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (cluster, node) = (Cluster::of(cx)?.clone(), Node::of(cx));
    at_most(1, args)?;
    let hard = !args.take("SOFT") && args.take("HARD");
    args.finish()?;
    let view = cluster.view();
    let was_primary = view.topology.forgotten.get(&view.me).is_some_and(|gone| !gone.was_replica);
    let is_replica = !view.topology.is_primary(view.me) && !was_primary;
    cx.publish_writes();
    if !is_replica && !cx.engine.is_empty() {
        return Err(Error::new(
            "ERR CLUSTER RESET can't be called with master nodes containing keys",
        ));
    }
    // Its own task, so that the data goes even if the client does.
    let work = tokio::spawn(async move {
        let outcome = cluster.request(Request::Reset { hard }).await;
        if is_replica {
            cluster.discard_data(&node).await;
        }
        outcome
    });
    answer(cx, async { work.await.unwrap_or(Err(Refusal::Outdated)) })
}

pub const RECOVER: Spec = admin("recover", recover).arity(AtLeast(3)).docs(
    "7.4.0",
    "O(N) in the nodes",
    "Founds a new Raft group with only the given nodes. Use it through `keelkv cluster recover`.",
    "node-id [node-id ...]",
);

fn recover(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let cluster = Cluster::of(cx)?;
    let view = cluster.view();
    let survivors =
        (0..args.len()).map(|_| super::member(&view, &mut args)).collect::<Result<_>>()?;
    send_request(cx, Request::Recover { survivors })
}
