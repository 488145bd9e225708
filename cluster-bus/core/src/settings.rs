//! What the operator configures, and the timers that follow from it.

use crate::{Millis, Profile};

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// `cluster-node-timeout`: the length of a lease, and the silence that counts as failure.
    pub node_timeout: Millis,
    /// `replication-mode async`: replies wait for no replica.
    pub asynchronous: bool,
    /// `replica-priority`: the lowest is promoted first, and 0 only on request.
    pub priority: u32,
    /// `cluster-seeds` is set, so the node looks for its cluster by itself.
    pub has_seeds: bool,
    /// Without an `ip`, the node learns it from the first peer that connects.
    pub profile: Profile,
}

impl Settings {
    /// Raft's unit of time, and how often an idle node wakes.
    pub(crate) fn tick(&self) -> Millis {
        (self.node_timeout / 20).clamp(5, 250)
    }

    /// How often a message that may have been lost is repeated, and a lease renewed.
    pub(crate) fn retry(&self) -> Millis {
        (self.node_timeout / 5).clamp(1, 1_000)
    }

    /// How long requests are held before they fail, and a replica may stall its primary.
    pub(crate) fn patience(&self) -> Millis {
        (self.node_timeout * 2).max(3_000)
    }

    /// How long a failure lasts before voters and replicas are moved to make up for it.
    pub(crate) fn repair_delay(&self) -> Millis {
        (self.node_timeout * 2).max(5_000)
    }
}
