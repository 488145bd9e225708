//! Atomic moves, in Redis's syntax and in Valkey's.

use std::sync::Arc;
use std::time::Duration;

use keelkv_control::{
    Answer, Move, MoveCommand, MoveId, NodeId, Phase, Refusal, Request, SlotSet, View,
};
use keelkv_engine::prelude::*;
use keelkv_replication::Id;

use super::change::{admin, answer, slots};
use super::describe::{number, text};
use super::node_id;
use crate::cluster::Cluster;

type Decided<T = ()> = std::result::Result<T, Refusal>;

/// How long a new move waits for the keys that an earlier one of its slots left to be deleted.
const SWEEP_LIMIT: Duration = Duration::from_secs(10);
const UNKNOWN: Error = Error::new("ERR unknown argument");

async fn begin(cluster: &Cluster, slots: SlotSet, to: NodeId, at: i64) -> Decided<MoveId> {
    let is_swept = |view: &View| view.topology.moves.touching(&slots).is_none_or(Move::is_running);
    cluster.view_when(SWEEP_LIMIT, is_swept).await;
    let (id, pass) = (MoveId(Id::random().0), Some(Id::random().0));
    cluster.change_moves(MoveCommand::Begin { id, slots, to, pass, at }).await.map(|()| id)
}

/// The atomic moves into and out of this node's shard, newest first, and whether each comes in.
fn own_moves(view: &View) -> impl Iterator<Item = (&Move, bool)> {
    let own = view.topology.shard_of(view.me).map(|(id, _)| id);
    let atomic = view.topology.moves.list.iter().rev().filter(|entry| entry.pass.is_some());
    atomic
        .filter(move |entry| own == Some(entry.source.shard) || own == Some(entry.target.shard))
        .map(move |entry| (entry, own == Some(entry.target.shard)))
}

/// Returns how many moves were still running.
async fn cancel(
    cluster: Arc<Cluster>,
    at: i64,
    wanted: impl Fn(&Move, bool) -> bool,
) -> Decided<usize> {
    cluster.request(Request::CatchUp).await?;
    let (view, mut count) = (cluster.view(), 0);
    let running =
        own_moves(&view).filter(|&(entry, imports)| entry.is_running() && wanted(entry, imports));
    for id in running.map(|(entry, _)| entry.id).collect::<Vec<_>>() {
        match cluster.change_moves(MoveCommand::Cancel { id, cause: None, at }).await {
            Ok(()) => count += 1,
            Err(Refusal::Outdated) => {}
            Err(refusal) => return Err(refusal),
        }
    }
    Ok(count)
}

/// Leaves the reply to `work`, and to `write` if that succeeds.
pub(super) fn reply_with<T>(
    cx: &mut Ctx<'_>,
    work: impl Future<Output = Decided<T>> + Send + 'static,
    write: impl FnOnce(&mut Reply, T) + Send + 'static,
) -> Result {
    cx.defer_effect(|mut reply| async move {
        match work.await {
            Ok(value) => write(&mut reply, value),
            Err(refusal) => reply.error(refusal.to_string()),
        }
        reply
    });
    Ok(())
}

fn primary_view(cluster: &Cluster) -> Result<Arc<View>> {
    let view = cluster.view();
    let refusal = Error::new("ERR Slot migration can only be used on primary nodes.");
    view.topology.is_primary(view.me).then_some(view).ok_or(refusal)
}

fn ranges(slots: &SlotSet) -> String {
    slots
        .ranges()
        .map(|range| format!("{}-{}", range.start(), range.end()))
        .collect::<Vec<_>>()
        .join(" ")
}

fn cause(entry: &Move) -> &str {
    match &entry.phase {
        Phase::Failed(cause) => cause,
        Phase::Cancelled => "cancelled by a command",
        _ => "",
    }
}

/// `ends` are the words for a move that succeeded, and for one that was cancelled.
fn state(entry: &Move, ends: [&'static str; 2]) -> &'static str {
    match entry.phase {
        Phase::Copying => "copying",
        Phase::Holding => "holding",
        Phase::Moved { .. } if !entry.swept => "cleaning",
        Phase::Moved { .. } => ends[0],
        Phase::Cancelled => ends[1],
        Phase::Failed(_) => "failed",
    }
}

pub const MIGRATION: Spec = admin("migration", migration).arity(AtLeast(4)).docs(
    "8.4.0",
    "O(N) in the slots given",
    "Moves slots to this node atomically, or shows or cancels such moves.",
    "<IMPORT start-slot end-slot [start-slot end-slot ...] | CANCEL <ID task-id | ALL> | STATUS <ID task-id | ALL>>",
);

fn migration(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (cluster, now) = (Cluster::of(cx)?.clone(), cx.db.now());
    if args.take("IMPORT") {
        let (slots, me) = (slots(cx, args, 2)?, primary_view(&cluster)?.me);
        let begun = async move { begin(&cluster, slots, me, now).await };
        return reply_with(cx, begun, |reply, id| reply.bulk(id.to_string()));
    }
    let cancels = args.take("CANCEL");
    if !cancels && !args.take("STATUS") {
        return Err(UNKNOWN);
    }
    let id = match (args.keyword().ok_or(UNKNOWN)?.upper(), args.rest()) {
        (b"ALL", []) => None,
        (b"ID", [id]) => Some(id.to_vec()),
        (b"ALL" | b"ID", _) => return Err(cx.arity_error()),
        _ => return Err(UNKNOWN),
    };
    let wanted =
        move |entry: &Move, _| id.as_ref().is_none_or(|id| *id == entry.id.to_string().as_bytes());
    if cancels {
        return reply_with(cx, cancel(cluster, now, wanted), |reply, count| reply.count(count));
    }
    let (view, reply) = (cluster.view(), &mut *cx.reply);
    let listed: Vec<_> =
        own_moves(&view).filter(|&(entry, imports)| wanted(entry, imports)).collect();
    reply.array(listed.len());
    for (entry, imports) in listed {
        reply.map(12);
        text(reply, "id", entry.id);
        text(reply, "slots", ranges(&entry.slots));
        text(reply, "source", entry.source.primary);
        text(reply, "dest", entry.target.primary);
        text(reply, "operation", if imports { "import" } else { "migrate" });
        text(reply, "state", state(entry, ["completed", "canceled"]));
        text(reply, "last_error", cause(entry));
        number(reply, "retries", 0);
        let ended_at = entry.ended_at.unwrap_or(-1);
        for (name, at) in [
            ("create_time", entry.began_at),
            ("start_time", entry.began_at),
            ("end_time", ended_at),
        ] {
            reply.bulk(name);
            reply.int(at);
        }
        number(
            reply,
            "write_pause_ms",
            if let Phase::Moved { held_ms } = entry.phase { held_ms } else { 0 },
        );
    }
    Ok(())
}

pub const MIGRATESLOTS: Spec = admin("migrateslots", migrate_slots).arity(AtLeast(4)).docs(
    "9.0.0",
    "O(N) in the slots given",
    "Moves slots from this node to others atomically.",
    "SLOTSRANGE start-slot end-slot [start-slot end-slot ...] NODE node-id",
);

fn migrate_slots(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (cluster, now) = (Cluster::of(cx)?.clone(), cx.db.now());
    let (view, mut orders) = (primary_view(&cluster)?, Vec::new());
    while args.take("SLOTSRANGE") {
        let words = args.rest().iter().position(|word| word.eq_ignore_ascii_case(b"NODE"));
        let words = words.filter(|&words| words > 0 && words % 2 == 0).ok_or(Error::SYNTAX)?;
        let slots = slots(cx, Args::new(args.several(words)?, 0), 2)?;
        args.bytes()?;
        let to = node_id(&mut args)?;
        if to == view.me {
            return Err(Error::new("ERR Target node can not be this node."));
        }
        orders.push((slots, to));
    }
    args.finish()?;
    answer(cx, async move {
        cluster.request(Request::CatchUp).await?;
        // Checks all before it begins any.
        let view = cluster.view();
        let mut own = view.topology.shard_of(view.me).ok_or(Refusal::NotMember)?.1.slots.clone();
        for (slots, to) in &orders {
            if !slots.without(&own).is_empty() {
                return Err(Refusal::SlotsNotServed);
            }
            view.topology.members.get(to).ok_or(Refusal::UnknownNode(*to))?;
            view.topology.is_primary(*to).then_some(()).ok_or(Refusal::TargetIsReplica)?;
            own = own.without(slots);
        }
        for (slots, to) in orders {
            begin(&cluster, slots, to, now).await?;
        }
        Ok(Answer::Done)
    })
}

pub const GETSLOTMIGRATIONS: Spec =
    admin("getslotmigrations", get_migrations).arity(Exactly(2)).docs(
        "9.0.0",
        "O(N) in the moves",
        "Lists the recent atomic moves into and out of this shard.",
        "",
    );

fn get_migrations(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let (view, reply) = (Cluster::of(cx)?.view(), &mut *cx.reply);
    reply.array(own_moves(&view).count());
    for (entry, imports) in own_moves(&view) {
        reply.map(9);
        text(reply, "name", entry.id);
        text(reply, "operation", if imports { "IMPORT" } else { "EXPORT" });
        text(reply, "slot_ranges", ranges(&entry.slots));
        text(reply, "target_node", entry.target.primary);
        text(reply, "source_node", entry.source.primary);
        number(reply, "create_time", entry.began_at as u64 / 1000);
        number(reply, "last_update_time", entry.ended_at.unwrap_or(entry.began_at) as u64 / 1000);
        text(reply, "state", state(entry, ["success", "cancelled"]));
        text(reply, "message", cause(entry));
    }
    Ok(())
}

pub const CANCELSLOTMIGRATIONS: Spec = admin("cancelslotmigrations", cancel_migrations)
    .arity(Exactly(2))
    .docs("9.0.0", "O(N) in the moves", "Cancels the atomic moves out of this shard.", "");

fn cancel_migrations(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let cancelled = cancel(Cluster::of(cx)?.clone(), cx.db.now(), |_, imports| !imports);
    reply_with(cx, cancelled, |reply, count| match count {
        0 => reply.error("ERR No migrations ongoing"),
        _ => reply.ok(),
    })
}
