//! What goes into and comes out of the state machine.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use crate::{Command, Envelope, NodeId, Pass, Record, Refusal, Report, Settings};

pub type RequestId = u64;
pub type WriteId = u64;

#[derive(Debug)]
pub enum Input {
    /// Time has passed. Carries the data plane's state, once it has loaded its files.
    Tick(Option<Report>),
    /// A message, with the two ends of the connection that carried it.
    Message {
        envelope: Envelope,
        remote: IpAddr,
        local: IpAddr,
    },
    /// Answered by exactly one [`Output::Reply`].
    Request(RequestId, Request),
    /// This write and all before it are on disk.
    Synced(WriteId),
    Configure(Settings),
    /// Repeated about every second on a node with seeds.
    Lookup(Lookup),
}

/// What a node with seeds needs of the world outside.
#[derive(Clone, Debug)]
pub struct Lookup {
    /// The bus addresses that the seeds last resolved to. They may be stale, or only some.
    pub seeds: Vec<SocketAddr>,
    /// The name that they are for, if `cluster-seeds` is one name.
    pub name: Option<String>,
    /// The time of day, and unguessable bytes, for the slot moves that scaling begins.
    pub unix_ms: i64,
    pub secret: Pass,
}

#[derive(Debug)]
pub enum Output {
    /// May be lost, repeated or reordered.
    Send(SocketAddr, Envelope),
    Write(Write),
    Reply(RequestId, Result<Answer, Refusal>),
}

/// Records to store, in order, all or none.
#[derive(Debug)]
pub struct Write {
    pub id: WriteId,
    pub records: Vec<Record>,
    /// The records replace everything stored so far.
    pub replace: bool,
    /// Sync, and report [`Input::Synced`].
    pub sync: bool,
}

#[derive(Clone, Debug)]
pub enum Request {
    /// Commits a command, at most once, and answers when this node has applied it.
    Change(Command),
    /// Answers when this node has applied everything that was committed before the request.
    CatchUp,
    /// Merges with the cluster of the node at this bus address.
    Meet(SocketAddr),
    /// Tells whoever is at this bus address where we are, if it belongs to our cluster.
    Probe(SocketAddr),
    Failover(FailoverMode),
    /// Becomes a cluster of one, without asking anyone. `hard` also takes a new node id.
    Reset {
        hard: bool,
    },
    /// Founds a new Raft group from this node's topology. All but `survivors` are declared lost.
    Recover {
        survivors: BTreeSet<NodeId>,
    },
    /// Gives up the shard and the Raft leadership, and answers when the process may exit.
    Stop,
    /// The process goes on after all.
    Resume,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailoverMode {
    /// The primary hands over.
    Planned,
    /// Without the primary's consent, and even if this copy is behind.
    Force,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Answer {
    Done,
    /// The config epoch after BUMPEPOCH.
    ConfigEpoch {
        bumped: bool,
        epoch: u64,
    },
}
