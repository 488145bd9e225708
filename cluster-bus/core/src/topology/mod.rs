//! The state that Raft replicates: members, shards, slots and voters.

mod admission;
mod apply;
mod changes;
mod command;
mod layout;
mod membership;
pub(crate) mod moves;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

pub(crate) use admission::Arrival;
pub use command::{Cause, Command, Refusal};
pub(crate) use command::{Proposal, RequestNumber};
pub(crate) use layout::{Group, Step, name_order};
pub use layout::{Layout, Size};

use crate::{Answer, ClusterId, Epoch, NodeId, RaftId, ShardId, SlotSet};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Topology {
    pub cluster: ClusterId,
    /// Clusters that became part of this one.
    pub former: BTreeSet<ClusterId>,
    pub members: BTreeMap<NodeId, Member>,
    pub shards: BTreeMap<ShardId, Shard>,
    pub voters: BTreeSet<RaftId>,
    /// Everyone in the Raft group: the members, and forgotten nodes that still hold a vote.
    pub roster: BTreeMap<RaftId, NodeId>,
    pub forgotten: BTreeMap<NodeId, Forgotten>,
    /// The last shard epoch given out.
    pub epoch: Epoch,
    /// The highest config epoch. Only shown to clients and tools: it fences nothing.
    pub config_epoch: u64,
    pub moves: moves::Moves,
    pub layout: Layout,
    /// How many Raft ids have been given out.
    pub(crate) admitted: u64,
    /// Set once this cluster has decided to join another. Nothing changes after that.
    pub(crate) sealed: Option<Successor>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub raft_id: RaftId,
    pub shard: ShardId,
    pub profile: Profile,
    /// Kept here so that a repeated request is applied once, and its answer survives a snapshot.
    pub(crate) last_request: Option<(RequestNumber, Result<Answer, Refusal>)>,
}

/// What a node says about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub ip: Option<IpAddr>,
    /// What clients are told in place of `ip`. May be empty.
    pub ip_alias: String,
    pub port: u16,
    pub tls_port: u16,
    pub bus_port: u16,
    pub hostname: String,
    /// A name that outlives the node's disk, such as a pod's. May be empty.
    pub name: String,
    pub zone: String,
    /// The machine that it runs on, where its address does not tell. May be empty.
    pub machine: String,
    /// The size of cluster that its settings ask for.
    pub size: Option<Size>,
    /// Identifies the process that holds the node id. The control plane sets it.
    pub incarnation: u64,
    /// As a replica, it may move to a shard without one if this many others stay behind.
    pub migration_barrier: Option<u32>,
}

impl Profile {
    pub(crate) fn shares_machine(&self, other: &Self) -> bool {
        self.machine == other.machine && (!self.machine.is_empty() || self.ip == other.ip)
    }

    pub fn bus_address(&self) -> Option<SocketAddr> {
        self.ip.map(|ip| SocketAddr::new(ip, self.bus_port))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shard {
    /// Rises with every change of the shard, each of which names the epoch it expects.
    pub epoch: Epoch,
    /// The epoch at which the primary took office.
    pub reign: Epoch,
    /// `None` between forgetting a primary and electing the next.
    pub primary: Option<NodeId>,
    /// The primary and all replicas.
    pub nodes: BTreeSet<NodeId>,
    /// The copies that hold every acknowledged write, the primary included, each with the
    /// generation of its data that was admitted.
    pub in_sync: BTreeMap<NodeId, u64>,
    pub slots: SlotSet,
    pub config_epoch: u64,
    /// Why the primary took office.
    pub cause: Cause,
}

impl Shard {
    /// A shard of one node, without slots.
    fn founded(node: NodeId, generation: u64, epoch: Epoch) -> Self {
        Self {
            epoch,
            reign: epoch,
            primary: Some(node),
            nodes: [node].into(),
            in_sync: [(node, generation)].into(),
            slots: SlotSet::default(),
            config_epoch: 0,
            cause: Cause::Founded,
        }
    }

    /// Whether a log of this shard can have a record of `reign`. After a recovery, the topology may
    /// lack the latest promotions.
    pub(crate) fn may_have_reign(&self, reign: Epoch) -> bool {
        reign <= self.reign || self.epoch - self.reign >= membership::RECOVERY_GAP
    }

    pub fn replicas(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.nodes.iter().copied().filter(|&node| Some(node) != self.primary)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Forgotten {
    pub was_replica: bool,
    /// Scaling removed it, after others had taken over its keys.
    pub retired: bool,
    pub(crate) raft_id: RaftId,
    pub(crate) bus_address: Option<SocketAddr>,
}

/// A cluster that another may join.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Successor {
    pub(crate) rank: Rank,
    pub(crate) contacts: Vec<(NodeId, SocketAddr)>,
}

/// The lower of two clusters joins the higher. A rank only rises, and stops at the seal, so a
/// chain of successors never closes into a cycle; and a lone node never swallows a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Rank {
    pub admitted: u64,
    pub cluster: ClusterId,
}

impl Topology {
    pub fn shard_of(&self, node: NodeId) -> Option<(ShardId, &Shard)> {
        let id = self.members.get(&node)?.shard;
        Some((id, self.shards.get(&id)?))
    }

    /// Returns the incarnation of the process that is registered for `node`.
    pub fn get_incarnation(&self, node: NodeId) -> Option<u64> {
        self.members.get(&node).map(|member| member.profile.incarnation)
    }

    pub fn is_primary(&self, node: NodeId) -> bool {
        self.shard_of(node).is_some_and(|(_, shard)| shard.primary == Some(node))
    }

    pub fn is_voter(&self, node: NodeId) -> bool {
        self.members.get(&node).is_some_and(|member| self.voters.contains(&member.raft_id))
    }

    pub fn assigned_slots(&self) -> SlotSet {
        self.shards.values().flat_map(|shard| shard.slots.ranges()).collect()
    }

    /// Whether every node is in the same shard in both, and every slot.
    pub(crate) fn has_same_layout(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|topology| {
            topology.shards.iter().map(|(id, shard)| (id, &shard.nodes, &shard.slots))
        });
        own.eq(other)
    }

    /// Whether `cluster` is this one, under its present id or an earlier one.
    pub fn includes(&self, cluster: ClusterId) -> bool {
        cluster == self.cluster || self.former.contains(&cluster)
    }

    /// Whether this cluster has decided to join another, and waits to be taken in.
    pub fn is_joining(&self) -> bool {
        self.sealed.is_some()
    }

    pub(crate) fn rank(&self) -> Rank {
        Rank { admitted: self.admitted, cluster: self.cluster }
    }

    /// Changes whenever the members or the roster do.
    pub(crate) fn membership_version(&self) -> (Rank, usize, usize) {
        (self.rank(), self.members.len(), self.roster.len())
    }

    pub(crate) fn bus_address(&self, node: NodeId) -> Option<SocketAddr> {
        match self.members.get(&node) {
            Some(member) => member.profile.bus_address(),
            None => self.forgotten.get(&node)?.bus_address,
        }
    }

    /// Whether the parts refer only to each other. Checked on all that comes from a file or peer.
    pub fn is_consistent(&self) -> bool {
        let member_fits = |(id, member): (&NodeId, &Member)| {
            self.roster.get(&member.raft_id) == Some(id)
                && self.shards.get(&member.shard).is_some_and(|shard| shard.nodes.contains(id))
        };
        let shard_fits = |(id, shard): (&ShardId, &Shard)| {
            shard.nodes.iter().all(|node| self.members.get(node).is_some_and(|m| m.shard == *id))
                && shard.in_sync.keys().all(|node| shard.nodes.contains(node))
                && shard.primary.is_none_or(|primary| shard.in_sync.contains_key(&primary))
                && shard.reign <= shard.epoch
                && shard.epoch <= self.epoch
        };
        let slots: usize = self.shards.values().map(|shard| shard.slots.len()).sum();
        self.members.iter().all(member_fits)
            && self.shards.iter().all(shard_fits)
            && slots == self.assigned_slots().len()
            && !self.voters.is_empty()
            && self.voters.iter().all(|voter| self.roster.contains_key(voter))
            && self.roster.keys().all(|id| (1..=self.admitted).contains(id))
    }
}
