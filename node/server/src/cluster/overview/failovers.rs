//! The changes of primary that this process has seen.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use keelkv_control::{Cause, Epoch, NodeId, ShardId, Topology};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::Node;
use crate::cluster::{Cluster, Observer};

const REMEMBERED: usize = 64;

/// The causes of a failover, as metrics name them.
pub const CAUSES: [(Cause, &str); 8] = [
    (Cause::Handover, "handover"),
    (Cause::Failure, "failure"),
    (Cause::Vacancy, "vacancy"),
    (Cause::Requested, "requested"),
    (Cause::Forced, "forced"),
    (Cause::BestRemaining, "best_remaining"),
    (Cause::Asynchronous, "async"),
    (Cause::HighestPosition, "highest_position"),
];

#[derive(Clone, Serialize, Deserialize)]
pub struct Failover {
    pub shard: ShardId,
    pub reign: Epoch,
    /// When it was seen, in Unix milliseconds.
    pub at: i64,
    pub from: Option<NodeId>,
    pub to: NodeId,
    pub cause: Cause,
}

#[derive(Default)]
pub struct Failovers(Mutex<State>);

#[derive(Default)]
struct State {
    /// The latest comes first.
    seen: VecDeque<Failover>,
    /// How often this node took office, by the name of the cause.
    promotions: BTreeMap<&'static str, u64>,
}

impl Failovers {
    pub(in crate::cluster) fn record(node: Arc<Node>, cluster: Arc<Cluster>) -> Observer {
        let mut before = cluster.view().topology.clone();
        Box::new(move |view| {
            cluster.failovers.compare(&before, &view.topology, view.me, node.engine.clock.now());
            before = view.topology.clone();
        })
    }

    fn compare(&self, before: &Topology, after: &Topology, me: NodeId, at: i64) {
        let state = &mut *self.0.lock();
        for (&id, shard) in &after.shards {
            if let Some(old) = before.shards.get(&id).filter(|old| old.reign < shard.reign)
                && let Some(to) = shard.primary
                && let Some(&(cause, name)) = CAUSES.iter().find(|(cause, _)| *cause == shard.cause)
            {
                let (reign, from) = (shard.reign, old.primary);
                state.seen.push_front(Failover { shard: id, reign, at, from, to, cause });
                *state.promotions.entry(name).or_default() += u64::from(to == me);
            }
        }
        state.seen.truncate(REMEMBERED);
    }

    pub fn latest(&self) -> Vec<Failover> {
        self.0.lock().seen.iter().cloned().collect()
    }

    pub fn promotions(&self, cause: &str) -> u64 {
        self.0.lock().promotions.get(cause).copied().unwrap_or(0)
    }
}
