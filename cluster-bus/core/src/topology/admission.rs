//! How empty nodes become members without a merge: all at once, or one by one.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Member, Profile, Refusal, Shard, Size, Topology};
use crate::steward::wanted_voters;
use crate::{ClusterId, Epoch, NodeId, ShardId, plan};

/// An empty node uses up an epoch or two with each restart, also after it has named its last.
const EPOCH_MARGIN: Epoch = 100;

/// What a cluster must know of an empty node to take it in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Arrival {
    pub(crate) node: NodeId,
    /// Its cluster of one.
    pub(crate) cluster: ClusterId,
    /// For a shard of its own.
    pub(crate) shard: ShardId,
    pub(crate) epoch: Epoch,
    /// The one that it will begin as it enters.
    pub(crate) generation: u64,
    pub(crate) profile: Profile,
}

impl Topology {
    /// Whether this is the cluster of one that a new node starts as.
    pub(crate) fn is_blank(&self, me: NodeId) -> bool {
        self.members.len() == 1
            && self.roster.len() == 1
            && self.is_unplaced(me)
            && self.sealed.is_none()
    }

    /// A whole cluster of this size, from as many nodes as it takes.
    pub(crate) fn formed(cluster: ClusterId, size: Size, arrivals: &[Arrival]) -> Self {
        let mut topology = Self::empty(cluster);
        topology.layout.size = Some(size);
        arrivals.iter().for_each(|arrival| topology.take_in(arrival.clone(), None));
        topology.voters = (1..=wanted_voters(&topology) as u64).collect();

        let profiles: Vec<_> = arrivals.iter().map(|arrival| &arrival.profile).collect();
        let has_zones = profiles.iter().any(|profile| profile.zone != profiles[0].zone);
        let domain = |profile: &&Profile| match profile.ip {
            _ if has_zones => profile.zone.clone(),
            Some(ip) if profile.machine.is_empty() => ip.to_string(),
            _ => profile.machine.clone(),
        };
        let domains: Vec<_> = profiles.iter().map(domain).collect();
        let mut groups = plan::place(&domains, size.shards.into());
        crate::arrange::spread(&mut groups, &profiles, |_, _| true);
        for (index, group) in groups.iter().enumerate() {
            let id = arrivals[group[0]].shard;
            group.iter().for_each(|&at| topology.move_to_shard(arrivals[at].node, id));
            let (first, last) = plan::share(index, groups.len()).into_inner();
            topology.advance(id).slots = (first as u16..=last as u16).into();
        }
        topology
    }

    /// Whether the size, or a wish to raise it, calls for a node with a name that no member has.
    pub(crate) fn has_room_for(&self, profile: &Profile) -> bool {
        let (layout, size, count) = (&self.layout, self.size(), self.members.len());
        let Some(wanted) = profile.size.filter(|_| self.can_scale()) else { return false };
        let is_current = layout.wish(profile).is_some() && wanted.exceeds(size)
            || self.wishes_to_grow().any(|wish| wish == wanted);
        let staying = self.members.values().filter(|m| !layout.retired.contains(&m.profile.name));
        is_current && count < wanted.nodes()
            || layout.planned_names().any(|name| *name == profile.name)
            || !layout.retired.contains(&profile.name) && staying.count() < size.nodes()
    }

    pub(super) fn admit(&mut self, arrival: Arrival, lost: Option<NodeId>) -> Result<(), Refusal> {
        let is_taken = |id| self.members.contains_key(&id) && Some(id) != lost;
        if self.includes(arrival.cluster)
            || self.shards.contains_key(&arrival.shard)
            || self.member_named(&arrival.profile.name) != lost
            || is_taken(arrival.node)
            || lost.is_none() && !self.has_room_for(&arrival.profile)
        {
            return Err(Refusal::Outdated);
        }
        let place = lost.and_then(|lost| {
            let (id, shard) = self.shard_of(lost)?;
            let (nodes, in_sync) = Default::default();
            let vacated = Shard { primary: None, nodes, in_sync, ..shard.clone() };
            self.layout.follow(&arrival.profile);
            self.remove(lost);
            // A shard would go with its last node.
            self.shards.entry(id).or_insert(vacated);
            Some(id)
        });
        if place.is_none() {
            self.layout.retired.remove(&arrival.profile.name);
        }
        self.take_in(arrival, place);
        Ok(())
    }

    fn take_in(&mut self, arrival: Arrival, place: Option<ShardId>) {
        let Arrival { node, cluster, shard, epoch, generation, profile } = arrival;
        self.epoch = self.epoch.max(epoch.min(Epoch::MAX / 2) + EPOCH_MARGIN) + 1;
        if let Some(place) = place {
            self.advance(place).nodes.insert(node);
        } else {
            self.config_epoch = self.config_epoch.saturating_add(1);
            let own = Shard::founded(node, generation, self.epoch);
            self.shards.insert(shard, Shard { config_epoch: self.config_epoch, ..own });
        }
        self.former.insert(cluster);
        self.forgotten.remove(&node);
        self.admitted += 1;
        let (raft_id, shard) = (self.admitted, place.unwrap_or(shard));
        self.roster.insert(raft_id, node);
        self.members.insert(node, Member { raft_id, shard, profile, last_request: None });
    }

    /// Whether these members hold most of the votes.
    pub(crate) fn is_majority(&self, nodes: &BTreeSet<NodeId>) -> bool {
        2 * nodes.iter().filter(|&&node| self.is_voter(node)).count() > self.voters.len()
    }
}
