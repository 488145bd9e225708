//! Does what the topology asks of this primary for slot moves.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use keelkv_control::{
    Chore, ClusterId, Command, MoveCommand, MoveId, NodeId, Pass, Refusal, Request, Round, Service,
    SlotSet, View,
};
use keelkv_engine::Transit;
use keelkv_replication::Id;
use keelkv_replication::moves::{Export, Outlet};
use keelkv_wire::SlotId;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::pubsub::Header;
use super::{Cluster, Observer};
use crate::Node;

const RETRY: Duration = Duration::from_millis(50);
/// How long a slot is held for a target that is behind in Raft.
const TARGET_LIMIT: Duration = Duration::from_secs(5);

pub(super) const PREFACE: &str = "move-keys-1";

/// What MIGRATE says first about a slot that is marked, so that its keys cannot arrive late.
pub(crate) fn preface(slot: SlotId, round: Round) -> Vec<String> {
    vec!["CLUSTER".into(), PREFACE.into(), slot.to_string(), round.to_string()]
}

/// Returns once the slot is held, because a key of it may be at the target too.
pub(crate) async fn doubt(node: &Node, slot: SlotId, round: Round) {
    if let Some(cluster) = node.cluster() {
        cluster.insist(MoveCommand::Doubt { slot, round }).await.ok();
    }
}

/// What the two sides of a move say on the bus's side channel. A request that cannot be met gets no answer.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Note {
    /// A target's request for a slot whose keys it has, which saves the commit that holds the slot.
    HandOver {
        slot: SlotId,
        round: Round,
    },
    /// Asks for a `Reached` once the routes in force have this Raft entry.
    Reach(ClusterId, u64),
    Reached(ClusterId, u64),
}

/// What takes notes.
pub(super) fn notes(node: &Arc<Node>, cluster: &Arc<Cluster>) -> impl Fn(NodeId, Note) + use<> {
    let (node, cluster, workers) = (node.clone(), cluster.clone(), Handle::current());
    move |from, note| {
        let (node, cluster) = (node.clone(), cluster.clone());
        match note {
            Note::HandOver { slot, round } => {
                drop(workers.spawn(hand_over(node, cluster, slot, round)))
            }
            Note::Reach(id, index) => drop(workers.spawn(async move {
                let has_it =
                    |view: &View| view.topology.cluster == id && view.raft.applied >= index;
                if has_it(&*cluster.view_when(RETRY, has_it).await) {
                    cluster.tell(from, Note::Reached(id, index));
                }
            })),
            Note::Reached(..) => drop(cluster.answers.send((from, note))),
        }
    }
}

async fn hand_over(node: Arc<Node>, cluster: Arc<Cluster>, slot: SlotId, round: Round) {
    let view = cluster.view();
    let out = view.topology.moves.migrating.get(&slot).filter(|out| out.round == round);
    let own = view.topology.shard_of(view.me).map(|(id, _)| id);
    if out.is_some_and(|out| Some(out.source.shard) == own)
        && view.directive.service == Service::Serve
        && node.replication.is_slot_empty(slot).await.unwrap_or(false)
    {
        cluster.insist(MoveCommand::HandOver { slot, round }).await.ok();
    }
}

impl Cluster {
    pub(super) async fn change_moves(&self, command: MoveCommand) -> Result<(), Refusal> {
        self.request(Request::Change(Command::Move(command))).await.map(drop)
    }

    /// Repeats a command until Raft has decided on it, and holds the slot that is at stake, if any,
    /// until the outcome is in force here. Do not drop the future before that.
    pub(super) async fn insist(&self, command: MoveCommand) -> Result<(), Refusal> {
        let view = self.view();
        let _held = view.topology.slot_at_stake(view.me, &command).map(|slot| self.hold(slot));
        drop(view);
        loop {
            match self.change_moves(command.clone()).await {
                Err(Refusal::NoMajority) => sleep(RETRY).await,
                decided => return decided,
            }
        }
    }

    /// Requests for the slot wait while the result lives.
    pub(super) fn hold(&self, slot: SlotId) -> Transit {
        Transit::begin(self.plane.node.engine.clone(), vec![slot], None)
    }

    pub(super) fn tell(&self, to: NodeId, note: Note) {
        self.bus.side().send(to, Header::Move(note).encode().into());
    }

    /// Waits until the routes of a move's target are as new as ours. Before that, a client that we sent
    /// there would be sent back. False if the target has failed, or takes too long.
    pub(super) async fn bring_along(&self, target: NodeId) -> bool {
        let (view, mut answers) = (self.view(), self.answers.subscribe());
        let (id, index, began) = (view.topology.cluster, view.raft.applied, Instant::now());
        while began.elapsed() < TARGET_LIMIT && !self.view().has_failed(target) {
            self.tell(target, Note::Reach(id, index));
            let answered =
                async { while answers.recv().await != Ok((target, Note::Reached(id, index))) {} };
            if timeout(RETRY, answered).await.is_ok() {
                return true;
            }
        }
        false
    }

    /// The first view in force of which `holds` is true, or the last one before `limit`.
    pub(super) async fn view_when(
        &self,
        limit: Duration,
        holds: impl Fn(&View) -> bool,
    ) -> Arc<View> {
        let mut shown = self.shown.subscribe();
        timeout(limit, async { drop(shown.wait_for(|view| holds(view)).await) }).await.ok();
        self.shown.borrow().clone()
    }
}

/// Starts and stops the chores that each view asks for.
pub(super) fn chores(node: &Arc<Node>, cluster: &Arc<Cluster>) -> Observer {
    let mover =
        Arc::new(Mover { node: node.clone(), cluster: cluster.clone(), turn: Mutex::new(()) });
    let (workers, mut tasks) = (Handle::current(), Vec::<(Chore, JoinHandle<()>)>::new());
    Box::new(move |view| {
        let mut chores = view.topology.chores(view.me);
        for (chore, task) in mem::take(&mut tasks) {
            match chores.iter().position(|wanted| *wanted == chore) {
                Some(at) => tasks.push((chores.remove(at), task)),
                None => task.abort(),
            }
        }
        for chore in chores.into_iter().filter(|_| view.directive.service == Service::Serve) {
            tasks.push((chore.clone(), workers.spawn(mover.clone().run(chore))));
        }
    })
}

struct Mover {
    node: Arc<Node>,
    cluster: Arc<Cluster>,
    /// One export runs at a time, which leaves snapshots free for files and replicas.
    turn: Mutex<()>,
}

impl Mover {
    async fn run(self: Arc<Self>, chore: Chore) {
        let mut last_error = String::new();
        let conclusion = loop {
            let (outcome, id) = match chore {
                Chore::Export { id, round, ref slots, to, pass } => {
                    (self.export(round, slots, to, pass).await, Some(id))
                }
                Chore::Release { id, round, ref slots, to } => {
                    (self.release(round, slots, to).await, Some(id))
                }
                Chore::Sweep { round, ref slots } => (self.sweep(round, slots).await, None),
                Chore::Settle { slot, round, to, pass } => {
                    (self.settle(slot, round, to, pass, false).await, None)
                }
                Chore::Gather { slot, round, to, pass } => {
                    (self.settle(slot, round, to, pass, true).await, None)
                }
            };
            match (outcome, id) {
                (Ok(conclusion), _) => break conclusion,
                (Err(error), Some(id)) => break self.give_up(id, &error),
                (Err(error), None) if error.to_string() != last_error => {
                    last_error = error.to_string();
                    tracing::warn!(%error, "Cannot tidy up after a slot move yet");
                }
                (Err(_), None) => {}
            }
            sleep(RETRY).await;
        };
        // A refusal means that the topology has moved on.
        self.cluster.insist(conclusion).await.ok();
    }

    fn give_up(&self, id: MoveId, error: &io::Error) -> MoveCommand {
        tracing::warn!(%id, %error, "Rolling back a slot move");
        MoveCommand::Cancel { id, cause: Some(error.to_string()), at: self.node.engine.clock.now() }
    }

    async fn export(
        &self,
        round: Round,
        slots: &SlotSet,
        to: NodeId,
        pass: Pass,
    ) -> io::Result<MoveCommand> {
        let _turn = self.turn.lock().await;
        tracing::info!(%slots, %to, "Moving slots");
        let (outlet, slots) = (self.open(to, pass, round).await?, Vec::from_iter(slots.iter()));
        // This also connects the side channel, before any request has to wait for that.
        self.bring_along(to).await?;
        let mut export = Export::copy(self.node.replication.clone(), outlet, &slots).await?;
        self.cluster.insist(MoveCommand::Hold { round }).await.map_err(io::Error::other)?;
        let held = Instant::now();
        tokio::try_join!(export.drain(), self.bring_along(to))?;
        Ok(self.finish(round, held.elapsed()))
    }

    async fn bring_along(&self, to: NodeId) -> io::Result<()> {
        let is_there = self.cluster.bring_along(to).await;
        is_there
            .then_some(())
            .ok_or_else(|| io::Error::other("the target is behind in Raft, or cut off"))
    }

    async fn release(&self, round: Round, slots: &SlotSet, to: NodeId) -> io::Result<MoveCommand> {
        for slot in slots.iter() {
            if !self.node.replication.is_slot_empty(slot).await? {
                return Err(io::Error::other(format!("slot {slot} still has keys")));
            }
        }
        // An operator may give empty slots to a node that does not answer.
        self.cluster.bring_along(to).await;
        Ok(self.finish(round, Duration::ZERO))
    }

    fn finish(&self, round: Round, held: Duration) -> MoveCommand {
        MoveCommand::Finish {
            round,
            at: self.node.engine.clock.now(),
            held_ms: held.as_millis() as u64,
        }
    }

    async fn sweep(&self, round: Round, slots: &SlotSet) -> io::Result<MoveCommand> {
        // A replica that took the slots for ours would show its clients their deletion.
        let view = self.cluster.view();
        let shard = view.topology.shard_of(view.me).map(|(_, shard)| shard);
        for replica in Vec::from_iter(shard.into_iter().flat_map(|shard| shard.replicas())) {
            self.cluster.bring_along(replica).await;
        }
        self.node.replication.sweep(&Vec::from_iter(slots.iter()), round).await?;
        Ok(MoveCommand::Swept { round })
    }

    async fn settle(
        &self,
        slot: SlotId,
        round: Round,
        to: NodeId,
        pass: Pass,
        gathers: bool,
    ) -> io::Result<MoveCommand> {
        let mut outlet = self.open(to, pass, round).await?;
        if gathers {
            outlet.store_copies(&self.node.replication, slot).await?;
        } else {
            outlet.delete_copies(&self.node.replication, slot).await?;
        }
        Ok(MoveCommand::Settle { slot, round })
    }

    async fn open(&self, to: NodeId, pass: Pass, round: Round) -> io::Result<Outlet> {
        let view = self.cluster.view();
        let (bus, member) = (view.health(to).bus_address, view.topology.members.get(&to));
        let (bus, member) =
            bus.zip(member).ok_or_else(|| io::Error::other("the target's address is not known"))?;
        let address = std::net::SocketAddr::new(bus.ip(), member.profile.port).to_string();
        Outlet::open(&self.node.replication, &address, Id(pass), round).await
    }
}
