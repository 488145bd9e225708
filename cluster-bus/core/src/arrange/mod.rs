//! Brings a cluster to its size, one step at a time. Each step follows from the topology alone, so
//! any leader goes on where the last one stopped.

mod groups;

use std::collections::BTreeMap;

pub(crate) use self::groups::{crowding, spread};
use crate::topology::{Group, Step};
use crate::{NodeId, Shard, ShardId, SlotSet, Topology, plan};

/// The most slots in one move, which bounds what a failure undoes.
const SLOTS_AT_ONCE: usize = 1024;

pub(crate) enum Next {
    Take(Step),
    /// Move these slots to this primary.
    Move(SlotSet, NodeId),
    /// What the change of size waits for.
    Wait(String),
    Rest,
}

pub(crate) fn next(topology: &Topology, is_alive: &dyn Fn(NodeId) -> bool) -> Next {
    let count = topology.members.len();
    let wishes = topology.wishes_to_grow().filter(|wish| wish.nodes() <= count);
    if let Some(size) = wishes.max().filter(|_| topology.can_scale()) {
        return Next::Take(Step::Grow(size));
    }
    let Some(groups) = &topology.layout.groups else {
        return fill_a_gap(topology, is_alive).map_or(Next::Rest, Next::Take);
    };
    let named = topology.members.iter().map(|(&node, member)| (&*member.profile.name, node));
    let site = Site { topology, groups, named: named.collect(), is_alive };
    if groups.is_empty() {
        return site.plan();
    }
    let step = site.found_a_shard().or_else(|| site.place_a_node()).map(Next::Take);
    step.or_else(|| site.move_slots()).unwrap_or_else(|| site.finish())
}

/// Whether `me` should ask for the office of a primary that is to leave the shard.
pub(crate) fn is_heir(topology: &Topology, me: NodeId) -> bool {
    let Some((id, shard)) = topology.shard_of(me) else { return false };
    let name = |node: &NodeId| &topology.members[node].profile.name;
    topology.layout.groups.iter().flatten().filter(|group| group.shard == Some(id)).any(|group| {
        group.names.first() == Some(name(&me))
            && shard.primary.is_some_and(|primary| !group.names.contains(name(&primary)))
            && shard.in_sync.contains_key(&me)
    })
}

/// Between changes of size: gives a shard that lacks a node one that is spare.
fn fill_a_gap(topology: &Topology, is_alive: &dyn Fn(NodeId) -> bool) -> Option<Step> {
    let copies = topology.layout.size?.copies();
    let serving = topology.shards.iter().filter(|(_, shard)| !shard.slots.is_empty());
    let (&to, short) = serving.min_by_key(|(_, shard)| shard.nodes.len())?;
    if short.nodes.len() >= copies {
        return None;
    }
    let is_sound = |shard: &Shard| {
        shard.nodes.iter().all(|&node| is_alive(node) && shard.in_sync.contains_key(&node))
    };
    let spare = topology.members.iter().filter_map(|(&node, member)| {
        let (id, shard) = topology.shard_of(node).filter(|(_, shard)| is_sound(shard))?;
        let is_idle = topology.is_unplaced(node) && !topology.is_in_use(id);
        let is_extra = shard.nodes.len() > copies && !topology.is_primary(node);
        let others = short.nodes.iter().map(|other| &topology.members[other].profile);
        (member.profile.size.is_some() && (is_idle || is_extra))
            .then(|| (is_extra, crowding(&member.profile, others), node, shard.epoch))
    });
    spare.min().map(|(_, _, node, epoch)| Step::Place { node, epoch, to })
}

/// A change of size that is under way.
struct Site<'a> {
    topology: &'a Topology,
    groups: &'a [Group],
    named: BTreeMap<&'a str, NodeId>,
    is_alive: &'a dyn Fn(NodeId) -> bool,
}

impl Site<'_> {
    fn plan(&self) -> Next {
        let (retired, wanted) = (&self.topology.layout.retired, self.topology.size().nodes());
        let staying = self.named.iter().filter(|(name, _)| !retired.contains(**name));
        let staying: Vec<_> = staying.map(|(_, &node)| node).collect();
        if staying.len() < wanted {
            return Next::Wait(format!("{} of {wanted} nodes have joined", staying.len()));
        }
        Next::Take(Step::Plan(groups::plan(self.topology, staying)))
    }

    fn nodes<'g>(&'g self, group: &'g Group) -> impl Iterator<Item = NodeId> + 'g {
        group.names.iter().filter_map(|name| self.named.get(name.as_str()).copied())
    }

    fn shard(&self, group: &Group) -> Option<(ShardId, &Shard)> {
        group.shard.and_then(|id| Some((id, self.topology.shards.get(&id)?)))
    }

    fn group_of(&self, shard: ShardId) -> Option<&Group> {
        self.groups.iter().find(|group| group.shard == Some(shard))
    }

    fn live_primary(&self, shard: &Shard) -> Option<NodeId> {
        shard.primary.filter(|&primary| (self.is_alive)(primary))
    }

    /// A node of the group that is not yet a live, in-sync copy of its shard.
    fn straggler<'g>(&self, group: &'g Group) -> Option<&'g String> {
        let shard = self.shard(group).map(|(_, shard)| shard);
        group.names.iter().find(|name| {
            !self.named.get(name.as_str()).zip(shard).is_some_and(|(&node, shard)| {
                shard.in_sync.contains_key(&node) && (self.is_alive)(node)
            })
        })
    }

    /// The epoch of a node's shard, if that can do without the node.
    fn release(&self, node: NodeId) -> Option<u64> {
        let (id, shard) = self.topology.shard_of(node)?;
        let is_free = match self.group_of(id) {
            Some(group) => {
                self.straggler(group).is_none()
                    && self.live_primary(shard).is_some_and(|primary| primary != node)
            }
            None => {
                !self.topology.is_in_use(id)
                    && (shard.primary != Some(node) || shard.nodes.len() == 1)
            }
        };
        is_free.then_some(shard.epoch)
    }

    /// One at a time, since each may have a vote to pass on.
    fn retire_one_of(&self, mut nodes: impl Iterator<Item = NodeId>) -> Option<Step> {
        let step = nodes.find_map(|node| Some(Step::Retire { node, epoch: self.release(node)? }));
        step.filter(|_| self.topology.roster.len() == self.topology.members.len())
    }

    fn found_a_shard(&self) -> Option<Step> {
        let topology = self.topology;
        let homeless = self.groups.iter().enumerate().filter(|(_, g)| self.shard(g).is_none());
        homeless.into_iter().find_map(|(index, group)| {
            let empty = self.nodes(group).filter(|&node| topology.is_unplaced(node));
            let mut shards = empty.map(|node| topology.members[&node].shard);
            if let Some(id) = shards.find(|&id| self.group_of(id).is_none()) {
                let mut groups = self.groups.to_vec();
                groups[index].shard = Some(id);
                return Some(Step::Plan(groups));
            }
            // All of them hold another shard's keys. One that is retired returns without.
            let is_complete = self.nodes(group).count() == group.names.len();
            self.retire_one_of(self.nodes(group).filter(|&n| is_complete && (self.is_alive)(n)))
        })
    }

    fn place_a_node(&self) -> Option<Step> {
        self.groups.iter().find_map(|group| {
            let (to, shard) = self.shard(group)?;
            let mut absent = self.nodes(group).filter(|node| !shard.nodes.contains(node));
            absent.find_map(|node| Some(Step::Place { node, epoch: self.release(node)?, to }))
        })
    }

    /// `None` once the slots are even.
    fn move_slots(&self) -> Option<Next> {
        if self.topology.moves.open().next().is_some() {
            return Some(Next::Wait("slots are moving".into()));
        }
        if let Some(group) = self.groups.iter().find(|group| self.shard(group).is_none()) {
            return Some(self.wait_for(group));
        }
        let shards: Vec<_> = self.topology.shards.iter().collect();
        let owned: Vec<Vec<u16>> = shards.iter().map(|(_, s)| s.slots.iter().collect()).collect();
        let stays: Vec<_> = shards.iter().map(|&(&id, _)| self.group_of(id).is_some()).collect();
        let mut obstacle = None;
        for plan::Transfer { from, to, slots } in plan::balance(&owned, &stays, |_| 1) {
            let ((_, source), (&id, target)) = (shards[from], shards[to]);
            let group = self.group_of(id)?;
            // From the end that gives, so that what stays is in one piece.
            let skipped = match slots.last() == owned[from].last() {
                true => slots.len().saturating_sub(SLOTS_AT_ONCE),
                false => 0,
            };
            let slots = slots.into_iter().skip(skipped).take(SLOTS_AT_ONCE);
            let slots: SlotSet = slots.map(|slot| slot..=slot).collect();
            let moves = &self.topology.moves;
            let marked = moves.migrating.keys().chain(moves.importing.keys().map(|(slot, _)| slot));
            let marked = marked.copied().find(|&slot| slots.contains(slot));
            obstacle = Some(match (self.live_primary(source), self.live_primary(target), marked) {
                (None, ..) => wait_for_primary(source),
                _ if target.slots.is_empty() && self.straggler(group).is_some() => {
                    self.wait_for(group)
                }
                (_, None, _) => wait_for_primary(target),
                (.., Some(slot)) => {
                    Next::Wait(format!("slot {slot} is open; `redis-cli --cluster fix` closes it"))
                }
                (_, Some(to), None) => return Some(Next::Move(slots, to)),
            });
        }
        obstacle
    }

    fn wait_for(&self, group: &Group) -> Next {
        let name = self.straggler(group).map_or("", String::as_str);
        Next::Wait(format!("{name} is not yet up and in sync with its shard"))
    }

    fn finish(&self) -> Next {
        let topology = self.topology;
        let retired = topology.layout.retired.iter();
        let leaving = retired.filter_map(|name| self.named.get(name.as_str()).copied());
        if let Some(step) = self.retire_one_of(leaving.clone()) {
            Next::Take(step)
        } else if let Some(group) = self.groups.iter().find(|g| self.straggler(g).is_some()) {
            self.wait_for(group)
        } else if leaving.count() > 0 || topology.roster.len() > topology.members.len() {
            Next::Wait("the nodes that leave are handing over".into())
        } else {
            Next::Take(Step::Finish)
        }
    }
}

fn wait_for_primary(shard: &Shard) -> Next {
    Next::Wait(format!("slots [{}] have no live primary; start their nodes again", shard.slots))
}
