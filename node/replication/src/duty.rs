//! What a node is told to be, and what it reports back.

use std::net::SocketAddr;
use std::time::Duration;

use keelkv_engine::Offset;

use crate::{Id, Position};

#[derive(Clone, Debug, PartialEq)]
pub enum Duty {
    /// Neither commit as a primary nor acknowledge as a replica.
    Fenced,
    /// Commit what the AOF and every awaited replica have. The reign is 0 outside a cluster.
    Lead { reign: u64, awaited: Vec<Member> },
    /// Copy a member of the cluster. Without `may_discard`, a full resync is reported, not done.
    /// `has_shard_data` is false if the local data comes from another shard, and is not worth keeping.
    Follow { reign: u64, primary: Id, address: SocketAddr, may_discard: bool, has_shard_data: bool },
    /// Copy any server, as REPLICAOF does. With `takeover` it is first told to become a primary.
    ReplicaOf { host: String, port: u16, takeover: bool },
}

impl Duty {
    pub const STANDALONE: Self = Self::Lead { reign: 0, awaited: Vec::new() };

    /// Whether going from this duty to `next` needs no change of role or link.
    pub(crate) fn continues_as(&self, next: &Self) -> bool {
        match (self, next) {
            (Self::Lead { reign, .. }, Self::Lead { reign: next, .. }) => reign == next,
            (
                Self::Follow { reign, primary, address, .. },
                Self::Follow { reign: r, primary: p, address: a, .. },
            ) => (reign, primary, address) == (r, p, a),
            (Self::ReplicaOf { host, port, .. }, Self::ReplicaOf { host: h, port: p, .. }) => {
                (host, port) == (h, p)
            }
            _ => self == next,
        }
    }
}

/// One run of a cluster node's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub node: Id,
    pub incarnation: u64,
}

/// Whether this process started with every write that the previous one had acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Integrity {
    /// A file could not be loaded, or a transaction was applied in part. The data in memory is
    /// neither saved nor electable until a full resync replaces it.
    Damaged,
    /// The AOF ends before the high-water mark.
    Truncated,
    #[default]
    Incomplete,
    /// The AOF was closed, or synced at each write. But it may be an older copy.
    Unproven,
    /// The AOF reaches the high-water mark.
    Complete,
}

#[derive(Clone, Debug)]
pub struct Report {
    /// What [`direct`](crate::Replication::direct) returned for the last duty that was wholly in
    /// force before the other fields were read.
    pub directive: u64,
    pub position: Position,
    pub has_data: bool,
    pub integrity: Integrity,
    pub committed: Offset,
    pub replicas: Vec<ReplicaReport>,
    pub link: LinkState,
    /// The disk is full or stuck, or the data is damaged.
    pub sick: bool,
}

/// A replica that is connected to this node.
#[derive(Clone, Debug)]
pub struct ReplicaReport {
    /// `None` unless it is a member of this node's shard.
    pub member: Option<Member>,
    pub host: String,
    pub port: u16,
    /// Past its full resync, if it needed one.
    pub online: bool,
    pub acknowledged: Offset,
    /// How far its AOF is synced to disk.
    pub synced: Option<Offset>,
    pub silent_for: Duration,
}

/// A replica's link to its primary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkState {
    #[default]
    Connecting,
    NeedsFullResync,
    Syncing,
    Streaming,
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub backlog_bytes: u64,
    /// How far a replica may fall behind, on this node's disk, before it is cut off.
    pub max_spool_bytes: u64,
    pub timeout: Duration,
    pub ping_period: Duration,
    pub min_replicas: usize,
    pub max_lag: Duration,
    /// Replies wait for the in-sync replicas, so those are the ones that `min_replicas` counts.
    pub synchronous: bool,
    /// Where a replica says that it can be reached.
    pub announced_host: Option<String>,
    pub announced_port: u16,
    pub dialer: keelkv_link::Dialer,
    /// The arguments of the AUTH that a replica sends; none if it sends none.
    pub credentials: Vec<String>,
}
