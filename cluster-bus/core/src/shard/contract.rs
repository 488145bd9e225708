//! What the control plane tells the data plane, and what it needs to hear back.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{Epoch, NodeId};

/// The latest one wins.
#[derive(Clone, Debug, PartialEq)]
pub struct Directive {
    /// Rises with each directive, and comes back in [`Report::directive`].
    pub number: u64,
    pub duty: Duty,
    pub service: Service,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Duty {
    /// Neither commit as a primary nor acknowledge as a replica.
    Fenced,
    /// Commit what the local log and every awaited replica have. Each replica is named with the
    /// incarnation whose acknowledgements count.
    Lead { reign: Epoch, awaited: Vec<(NodeId, u64)> },
    /// Without `may_discard`, report that a full resync is needed and wait. `has_shard_data` is
    /// false if the local data comes from another shard.
    Follow {
        reign: Epoch,
        primary: NodeId,
        address: SocketAddr,
        may_discard: bool,
        has_shard_data: bool,
    },
}

/// What to do with requests for the slots of this node's own shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Serve,
    /// Redirect to the primary, or serve reads that accept a replica.
    Replica,
    /// Redirect all of them to the primary, because the local data is damaged.
    Redirect,
    /// Let them wait, without running them.
    Hold,
    Down,
}

/// How much of a shard's history a copy has. Compared in field order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    /// The reign of the last epoch record.
    pub reign: Epoch,
    pub offset: u64,
}

/// Whether a copy has every write that its node has acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Integrity {
    /// A file or a record could not be applied. The copy is unusable until it is replaced.
    Damaged,
    /// The log is known to lack acknowledged writes.
    Truncated,
    #[default]
    Incomplete,
    /// The files show no loss, but they may be an older copy.
    Unproven,
    /// The log reaches the high-water mark, which is kept outside the data directory.
    Complete,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    /// The last directive that was wholly in force before the other fields were read.
    pub directive: u64,
    pub position: Position,
    pub has_data: bool,
    /// Of the data that this process started with, unless that is `Damaged` now.
    pub integrity: Integrity,
    pub committed: u64,
    pub replicas: Vec<ReplicaLink>,
    pub link: LinkState,
    /// The disk is full or stuck, or the workers make no progress.
    pub sick: bool,
}

/// A replica that is connected to this primary.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReplicaLink {
    pub node: NodeId,
    pub incarnation: u64,
    pub acknowledged: u64,
    /// Past its full resync, if it needed one.
    pub online: bool,
}

/// This replica's link to its primary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkState {
    #[default]
    Connecting,
    NeedsFullResync,
    Syncing,
    Streaming,
}
