//! How nodes come, go and change shards.

use std::collections::{BTreeMap, BTreeSet};

use super::{Forgotten, Member, Profile, Refusal, Shard, Topology};
use crate::{ClusterId, Epoch, NodeId, RaftId, ShardId};

/// More than a lost majority can have given out unseen by every survivor.
pub(super) const RECOVERY_GAP: u64 = 1 << 20;

impl Topology {
    /// A cluster of one, whose only shard starts at `epoch`.
    pub(crate) fn found(
        node: NodeId,
        generation: u64,
        profile: Profile,
        epoch: Epoch,
        rng: &mut fastrand::Rng,
    ) -> Self {
        let id = ShardId::random(rng);
        Self {
            members: [(node, Member { raft_id: 1, shard: id, profile, last_request: None })].into(),
            shards: [(id, Shard::founded(node, generation, epoch))].into(),
            voters: [1].into(),
            roster: [(1, node)].into(),
            epoch,
            admitted: 1,
            ..Self::empty(ClusterId::random(rng))
        }
    }

    pub(super) fn empty(cluster: ClusterId) -> Self {
        Self {
            cluster,
            former: BTreeSet::new(),
            members: BTreeMap::new(),
            shards: BTreeMap::new(),
            voters: BTreeSet::new(),
            roster: BTreeMap::new(),
            forgotten: BTreeMap::new(),
            epoch: 0,
            config_epoch: 0,
            moves: Default::default(),
            layout: Default::default(),
            admitted: 0,
            sealed: None,
        }
    }

    /// This topology under a new id, with only the survivors, and `founder` as the one voter.
    pub(crate) fn recovered(
        &self,
        founder: RaftId,
        survivors: &BTreeSet<NodeId>,
        rng: &mut fastrand::Rng,
    ) -> Self {
        let mut next = self.clone();
        next.former.insert(self.cluster);
        next.cluster = ClusterId::random(rng);
        next.sealed = None;
        next.epoch += RECOVERY_GAP;
        next.voters = [founder].into();
        for (&node, member) in &self.members {
            if member.raft_id != founder && !survivors.contains(&node) {
                next.remove(node);
            }
        }
        next.roster = next.members.iter().map(|(&node, member)| (member.raft_id, node)).collect();
        for id in next.shards.keys().copied().collect::<Vec<_>>() {
            next.advance(id);
        }
        next.tidy_moves();
        next
    }

    pub(super) fn replicate(&mut self, node: NodeId, primary: NodeId) -> Result<(), Refusal> {
        let (to, target) = self.shard_of(primary).ok_or(Refusal::UnknownNode(primary))?;
        let (from, own) = self.shard_of(node).ok_or(Refusal::NotMember)?;
        if node == primary {
            return Err(Refusal::ReplicateSelf);
        }
        if target.primary != Some(primary) {
            return Err(Refusal::ReplicateReplica);
        }
        let leads = own.primary == Some(node);
        if leads && !own.slots.is_empty() {
            return Err(Refusal::NotEmpty);
        }
        if from != to {
            // There are no replicas of replicas: a primary takes its own along.
            for node in if leads { own.nodes.clone() } else { [node].into() } {
                self.move_to_shard(node, to);
            }
        }
        Ok(())
    }

    pub(super) fn move_to_shard(&mut self, node: NodeId, to: ShardId) {
        let Some(member) = self.members.get_mut(&node).filter(|member| member.shard != to) else {
            return;
        };
        let from = std::mem::replace(&mut member.shard, to);
        self.leave_shard(node, from);
        self.advance(to).nodes.insert(node);
    }

    /// A shard goes with its last node, and its slots become unassigned.
    fn leave_shard(&mut self, node: NodeId, id: ShardId) {
        let shard = self.advance(id);
        shard.nodes.remove(&node);
        shard.in_sync.remove(&node);
        shard.primary.take_if(|primary| *primary == node);
        if shard.nodes.is_empty() {
            self.shards.remove(&id);
        }
    }

    /// Tools send FORGET to every node, so a repeat succeeds.
    pub(super) fn forget(&mut self, by: NodeId, node: NodeId) -> Result<(), Refusal> {
        if node == by {
            return Err(Refusal::ForgetSelf);
        }
        self.remove(node);
        self.forgotten.contains_key(&node).then_some(()).ok_or(Refusal::UnknownNode(node))
    }

    pub(super) fn remove(&mut self, node: NodeId) {
        let was_replica = !self.is_primary(node);
        let Some(Member { raft_id, shard, profile, .. }) = self.members.remove(&node) else {
            return;
        };
        self.leave_shard(node, shard);
        let bus_address = profile.bus_address();
        self.forgotten
            .insert(node, Forgotten { was_replica, retired: false, raft_id, bus_address });
        if !self.voters.contains(&raft_id) {
            self.roster.remove(&raft_id);
        }
    }

    /// Whether `node` is alone in a shard without slots, as a node that has just joined is.
    pub fn is_unplaced(&self, node: NodeId) -> bool {
        self.shard_of(node).is_some_and(|(_, own)| own.nodes.len() == 1 && own.slots.is_empty())
    }

    pub(super) fn replace(&mut self, lost: NodeId, by: NodeId) -> Result<(), Refusal> {
        let (shard, _) = self.shard_of(lost).ok_or(Refusal::UnknownNode(lost))?;
        if lost == by || !self.is_unplaced(by) {
            return Err(Refusal::Outdated);
        }
        self.move_to_shard(by, shard);
        self.remove(lost);
        Ok(())
    }

    pub(super) fn set_voter(&mut self, id: RaftId, votes: bool) {
        let Some(node) = self.roster.get(&id) else { return };
        if votes {
            self.voters.insert(id);
        } else if self.voters.len() > 1 {
            self.voters.remove(&id);
            if self.members.get(node).is_none_or(|member| member.raft_id != id) {
                self.roster.remove(&id);
            }
        }
    }

    /// Whether `other` is sealed for this cluster and not yet part of it.
    pub(crate) fn awaits_import(&self, other: &Self) -> bool {
        other.sealed.as_ref().is_some_and(|successor| self.includes(successor.rank.cluster))
            && !self.includes(other.cluster)
    }

    pub(super) fn import(&mut self, other: Self) {
        if !self.awaits_import(&other) || !other.is_consistent() {
            return;
        }
        // A node that was reset without being forgotten returns as a newcomer.
        for &node in other.members.keys() {
            self.remove(node);
            self.forgotten.remove(&node);
        }
        self.moves.absorb(other.moves);
        self.former.insert(other.cluster);
        self.former.extend(other.former);
        self.epoch = self.epoch.max(other.epoch);
        self.config_epoch = self.config_epoch.max(other.config_epoch);
        let taken = self.assigned_slots();
        for (id, mut shard) in other.shards {
            let contested = shard.slots.intersection(&taken);
            if !contested.is_empty() {
                tracing::error!("shard {id} joins without slots {contested}: they have an owner");
                shard.slots = shard.slots.without(&contested);
            }
            if self.shards.values().any(|ours| ours.config_epoch == shard.config_epoch) {
                self.config_epoch = self.config_epoch.saturating_add(1);
                shard.config_epoch = self.config_epoch;
            }
            // Two halves of one recovered cluster can both know a shard. The other half's nodes
            // join ours as replicas.
            match self.shards.get_mut(&id) {
                Some(ours) => {
                    ours.nodes.extend(shard.nodes);
                    self.advance(id);
                }
                None => drop(self.shards.insert(id, shard)),
            }
        }
        for (node, member) in other.members {
            self.admitted += 1;
            self.roster.insert(self.admitted, node);
            self.members.insert(node, Member { raft_id: self.admitted, ..member });
        }
    }
}
