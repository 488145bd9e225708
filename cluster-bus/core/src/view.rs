//! What the rest of the node may know of the cluster.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::{Directive, Health, Liveness, NodeId, Profile, Topology};

/// One consistent reading of the control plane.
#[derive(Clone, Debug)]
pub struct View {
    /// Rises with each view.
    pub number: u64,
    pub me: NodeId,
    /// Identifies this process. It rises if the process replaces one of another lineage.
    pub incarnation: u64,
    /// Another process may hold the node id, so this one must send nothing in its name.
    pub is_suspended: bool,
    /// The bus address of a running process with the same node id. This process must exit.
    pub conflict: Option<SocketAddr>,
    /// Ours, which may be ahead of the topology's.
    pub profile: Profile,
    /// False once this node has been forgotten.
    pub is_member: bool,
    /// The in-sync set has this node's present data, and the primary is this node or in touch.
    pub is_in_sync: bool,
    pub topology: Arc<Topology>,
    pub health: BTreeMap<NodeId, Health>,
    pub directive: Directive,
    pub raft: RaftStatus,
    /// Why our shard has no primary, if that has lasted.
    pub obstacle: Option<String>,
    pub seeding: Seeding,
}

/// How far a node with `cluster-seeds` has come. All is unset on any other node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Seeding {
    /// It has yet to form or join a cluster.
    pub outside: bool,
    /// It is outside because the cluster does not need it.
    pub retired: bool,
    /// Scaling retired it, so whatever keys and functions it has are stale, and must be deleted.
    pub must_discard: bool,
    /// What it waits for, or what keeps the cluster from the size in its settings.
    pub waiting: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RaftStatus {
    pub leader: Option<NodeId>,
    pub term: u64,
    pub applied: u64,
}

impl View {
    pub fn health(&self, node: NodeId) -> Health {
        self.health.get(&node).copied().unwrap_or_default()
    }

    pub fn has_failed(&self, node: NodeId) -> bool {
        node != self.me && self.health(node).liveness == Liveness::Failed
    }
}
