//! CLUSTER SETSLOT, and what a move's source says to its target.

use std::sync::Arc;
use std::time::Duration;

use keelkv_control::{Answer, MoveCommand, MoveId, NodeId, Phase, Refusal, Request, Service, View};
use keelkv_engine::Sender;
use keelkv_engine::prelude::*;
use keelkv_replication::Id;
use keelkv_wire::SlotId;

use super::change::{admin, answer};
use super::{keys, node_id};
use crate::Node;
use crate::cluster::moves::Note;
use crate::cluster::{Cluster, moves, routes};

/// How long to wait for a slot's owner to give it up.
const RELEASE_LIMIT: Duration = Duration::from_secs(10);
/// As long as any other change waits for a majority.
const UNMARK_LIMIT: Duration = Duration::from_secs(5);
/// How long to wait for the keys of a slot that is closing to come together.
const CLOSE_LIMIT: Duration = Duration::from_secs(60);
/// How long a target waits for an empty slot, before it has the owner hold the slot and decide.
const HAND_OVER_LIMIT: Duration = Duration::from_millis(100);
/// Tools repeat SETSLOT NODE on every primary, so news of the change is usually on its way.
const REPEAT_LIMIT: Duration = Duration::from_millis(2);
/// How long a target waits to learn of a step that its source has seen.
const NEWS_LIMIT: Duration = Duration::from_secs(3);

type Outcome = std::result::Result<(), Refusal>;

pub const SETSLOT: Spec = admin("setslot", set_slot).arity(AtLeast(4)).docs(
    "3.0.0",
    "O(1)",
    "Opens a slot for a move key by key, closes it, or gives it to a node.",
    "slot <IMPORTING node-id | MIGRATING node-id | NODE node-id | STABLE>",
);

fn set_slot(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (cluster, node) = (Cluster::of(cx)?.clone(), Node::of(cx));
    let view = cluster.view();
    if !view.topology.is_primary(view.me) {
        return Err(Refusal::SetSlotOnReplica.to_string().into());
    }
    let slot = keys::next_slot(&mut args)?;
    let peer = |mut args: Args<'_>| {
        let name = args.peek().unwrap_or_default();
        node_id(&mut args).map_err(|_| Error::join(&[b"ERR I don't know about node ", name]))
    };
    match (args.keyword().ok_or(Error::SYNTAX)?.upper(), args.len()) {
        (b"IMPORTING", 1) => {
            let mark = MoveCommand::MarkImporting { slot, from: peer(args)? };
            done(cx, async move { cluster.change_moves(mark).await })
        }
        (b"MIGRATING", 1) => {
            let to = peer(args)?;
            done(cx, async move { open(&node, &cluster, slot, to).await })
        }
        (b"STABLE", 0) => done(cx, async move { unmark(&node, &cluster, slot).await }),
        (b"NODE", 1) => {
            let to = node_id(&mut args)?;
            done(cx, async move { assign(&node, &cluster, slot, to).await })
        }
        _ => Err(Error::new(
            "ERR Invalid CLUSTER SETSLOT action or number of arguments. Try CLUSTER HELP",
        )),
    }
}

fn done(cx: &mut Ctx<'_>, work: impl Future<Output = Outcome> + Send + 'static) -> Result {
    answer(cx, async move { work.await.map(|()| Answer::Done) })
}

/// A slot that is open towards another target first gets its keys back.
async fn open(node: &Node, cluster: &Arc<Cluster>, slot: SlotId, to: NodeId) -> Outcome {
    let topology = cluster.view().topology.clone();
    // Such a target sends clients back until it has the new mark.
    let is_recalled =
        topology.shard_of(to).is_some_and(|(target, _)| topology.moves.is_recalled(slot, target));
    let _held = is_recalled.then(|| cluster.hold(slot));
    let mark = MoveCommand::MarkMigrating { slot, to, pass: Id::random().0 };
    match cluster.change_moves(mark.clone()).await {
        Err(Refusal::SlotOpen(_)) => {
            unmark(node, cluster, slot).await?;
            cluster.change_moves(mark).await?;
        }
        decided => decided?,
    }
    if is_recalled {
        cluster.bring_along(to).await;
    }
    Ok(())
}

/// Returns once the slot's keys are all on one side.
async fn unmark(node: &Node, cluster: &Arc<Cluster>, slot: SlotId) -> Outcome {
    let has_keys = !node.replication.is_slot_empty(slot).await.or(Err(Refusal::Outdated))?;
    let (view, slots) = (cluster.view(), (slot..=slot).into());
    let topology = &view.topology;
    let out = topology.shard_of(view.me).and_then(|(own, _)| topology.moves.split(slot, own));
    let mut sides = out.into_iter().flat_map(|out| [out.source.shard, out.target]);
    if sides.any(|side| topology.shards.get(&side).is_some_and(|side| routes::is_down(&view, side)))
    {
        return Err(Refusal::OtherSideDown(slot));
    }
    let unmark = MoveCommand::Unmark { slot, has_keys };
    if topology.slot_at_stake(view.me, &unmark).is_some() {
        let cluster = cluster.clone();
        let decided = tokio::spawn(async move { cluster.insist(unmark).await });
        let decided = tokio::time::timeout(UNMARK_LIMIT, decided).await;
        decided.or(Err(Refusal::NoMajority))?.or(Err(Refusal::Outdated))??;
    } else {
        cluster.change_moves(unmark).await?;
    }
    let is_closed = |view: &View| {
        let moves = &view.topology.moves;
        !moves.is_closing(slot) && moves.touching(&slots).is_none_or(|entry| entry.pass.is_some())
    };
    let closed = is_closed(&*cluster.view_when(CLOSE_LIMIT, is_closed).await);
    closed.then_some(()).ok_or(Refusal::SlotMoving(slot))
}

/// Only the owner can tell that no keys remain, so whoever is asked has the owner finish the move.
async fn assign(node: &Node, cluster: &Arc<Cluster>, slot: SlotId, to: NodeId) -> Outcome {
    let is_there = |view: &View| {
        view.topology.owner_of(slot).is_some_and(|(_, owner)| owner.primary == Some(to))
    };
    let view = cluster.view();
    let own = view.topology.shard_of(view.me).map(|(own, _)| own);
    let out = own.and_then(|own| view.topology.moves.split(slot, own));
    let source = view.topology.owner_of(slot).and_then(|(_, owner)| owner.primary);
    let asked = out.zip(source).filter(|_| to == view.me && !is_there(&view));
    // The source may learn of the change first, and clients must not be sent back to it.
    let held = asked.map(|_| cluster.hold(slot));
    if let Some((out, source)) = asked {
        cluster.tell(source, Note::HandOver { slot, round: out.round });
        cluster.view_when(HAND_OVER_LIMIT, is_there).await;
    } else if !is_there(&*cluster.view_when(REPEAT_LIMIT, is_there).await) {
        cluster.request(Request::CatchUp).await?;
    }
    let view = cluster.view();
    if is_there(&view) {
        drop(held);
        let is_marked = to == view.me && view.topology.moves.migrating.contains_key(&slot);
        if is_marked && node.replication.is_slot_empty(slot).await.unwrap_or(false) {
            unmark(node, cluster, slot).await?;
        }
        return Ok(());
    }
    let (id, at) = (MoveId(Id::random().0), node.engine.clock.now());
    let slots = (slot..=slot).into();
    cluster.change_moves(MoveCommand::Begin { id, slots, to, pass: None, at }).await?;
    drop(held);
    // The slot is held from here on, so this must end even if the client goes.
    let cluster = cluster.clone();
    let ended = tokio::spawn(async move {
        let has_ended = |view: &View| view.topology.moves.get(id).is_none();
        let in_time = has_ended(&*cluster.view_when(RELEASE_LIMIT, has_ended).await);
        if !in_time {
            cluster.change_moves(MoveCommand::Cancel { id, cause: None, at }).await.ok();
        }
        (cluster.view(), in_time)
    });
    let (after, in_time) = ended.await.or(Err(Refusal::Outdated))?;
    let reigns = |view: &View| view.topology.shards.values().map(|shard| shard.reign).max();
    match in_time {
        _ if is_there(&after) => Ok(()),
        true if reigns(&after) == reigns(&view) => Err(Refusal::KeysRemain(slot)),
        true => Err(Refusal::Outdated),
        false => Err(Refusal::OwnerSilent(slot)),
    }
}

pub const MOVE_KEYS: Spec = Spec::new(moves::PREFACE, Group::Cluster, move_keys)
    .arity(Exactly(4))
    .flags(&[Flags::NOSCRIPT, Flags::NO_MULTI])
    .docs(
        "7.4.0",
        "O(1)",
        "Internal: says for which step of a slot's move RESTORE-ASKING follows.",
        "slot round",
    );

fn move_keys(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let cluster = Cluster::of(cx)?.clone();
    let (slot, round) = (keys::next_slot(&mut args)?, args.int_in(0..=i64::MAX)? as u64);
    cx.session.extension::<Sender>().0 = Some((slot, round));
    let is_known = move |view: &View| view.topology.moves.last_round() >= round;
    if is_known(&cluster.shown.borrow()) {
        cx.reply.ok();
        return Ok(());
    }
    answer(cx, async move {
        cluster.view_when(NEWS_LIMIT, is_known).await;
        Ok(Answer::Done)
    })
}

/// It needs no login, since the pass proves that the sender is a member.
pub const MOVE_LINK: Spec = Spec::new("move-link-1", Group::Cluster, move_link)
    .arity(Exactly(4))
    .flags(&[
        Flags::ADMIN,
        Flags::NOSCRIPT,
        Flags::NO_AUTH,
        Flags::NO_MULTI,
        Flags::SKIP_SLOWLOG,
        Flags::SKIP_MONITOR,
    ])
    .docs("7.4.0", "O(N) in the keys", "Internal: takes in slots from their owner.", "pass round");

fn move_link(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    use tokio::io::AsyncWriteExt;

    let (cluster, node) = (Cluster::of(cx)?.clone(), Node::of(cx));
    let (pass, round) =
        (Id::parse(args.bytes()?).ok_or(Error::SYNTAX)?, args.int_in(0..=i64::MAX)? as u64);
    cx.session.handover = Some(Box::new(move |mut link| {
        Box::pin(async move {
            let is_due = |view: &View| {
                view.topology.moves.round_of(&pass.0) == Some(round)
                    && view.directive.service == Service::Serve
            };
            let view = cluster.view_when(NEWS_LIMIT, is_due).await;
            let greeting: &[u8] =
                if is_due(&view) { b"+OK\r\n" } else { b"-ERR No such move is under way here\r\n" };
            if link.stream.write_all(greeting).await.and(link.stream.flush().await).is_ok()
                && is_due(&view)
            {
                let copied = view
                    .topology
                    .moves
                    .open()
                    .filter(|entry| entry.round == round && entry.phase == Phase::Copying);
                let fresh: Vec<_> = copied.flat_map(|entry| entry.slots.iter()).collect();
                node.replication.import(link, round, &fresh).await;
            }
        })
    }));
    Ok(())
}
