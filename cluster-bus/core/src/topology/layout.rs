//! The size that a self-forming cluster should have, and how nodes enter and leave it.
//!
//! Nodes go by their names here, so that one that returns with an empty disk keeps its part.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::moves::{MoveCommand, Round};
use super::{Profile, Refusal, Topology};
use crate::{Epoch, NodeId, ShardId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Size {
    pub shards: u16,
    /// In each shard.
    pub replicas: u16,
}

impl Size {
    pub fn copies(self) -> usize {
        usize::from(self.replicas) + 1
    }

    pub fn nodes(self) -> usize {
        usize::from(self.shards) * self.copies()
    }

    /// Whether it is reached from `other` by adding nodes alone.
    pub(crate) fn exceeds(self, other: Self) -> bool {
        self != other && self.shards >= other.shards && self.replicas >= other.replicas
    }
}

/// As the flags of `keelkv cluster scale`.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--shards {} --replicas {}", self.shards, self.replicas)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// `None` in a cluster that was formed by hand and never scaled.
    pub size: Option<Size>,
    /// The nodes that the last change of size sent away, or is about to.
    pub retired: BTreeSet<String>,
    /// Set during a change of size; empty until there are enough nodes to plan it.
    pub(crate) groups: Option<Vec<Group>>,
    /// The sizes that an operator has overruled, for each node that has not started with another since.
    outdated: BTreeMap<String, BTreeSet<Size>>,
    /// Rises with each change of the above, so that a step of an earlier plan cannot apply.
    pub(crate) revision: u64,
}

/// The nodes that will make up one shard.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// `None` until one of them is an empty shard, for the others to join.
    pub(crate) shard: Option<ShardId>,
    pub(crate) names: Vec<String>,
}

/// One step towards the size. Those that move a node name the epoch of the shard that it leaves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    Grow(Size),
    Plan(Vec<Group>),
    Place { node: NodeId, epoch: Epoch, to: ShardId },
    Retire { node: NodeId, epoch: Epoch },
    Move { after: Round, begin: MoveCommand },
    Finish,
}

impl Layout {
    pub fn is_changing(&self) -> bool {
        self.groups.is_some()
    }

    /// The size that a node's settings ask for, unless they are known to be stale.
    pub(crate) fn wish(&self, profile: &Profile) -> Option<Size> {
        let outdated = self.outdated.get(&profile.name);
        profile.size.filter(|size| !outdated.is_some_and(|sizes| sizes.contains(size)))
    }

    pub(crate) fn planned_names(&self) -> impl Iterator<Item = &String> {
        self.groups.iter().flatten().flat_map(|group| &group.names)
    }

    /// Notes that a node has read its settings again.
    pub(super) fn follow(&mut self, profile: &Profile) {
        if self.wish(profile).is_some() {
            self.outdated.remove(&profile.name);
        }
    }

    fn start_change(&mut self, size: Size) {
        self.outdated.retain(|_, sizes| {
            sizes.remove(&size);
            !sizes.is_empty()
        });
        (self.size, self.groups) = (Some(size), Some(Vec::new()));
        self.revision += 1;
    }
}

/// Orders names as people do, `kv-9` before `kv-10`.
pub(crate) fn name_order(name: &str) -> impl Ord + use<'_> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let by_value = |run| (<[u8]>::iter(run).take_while(|c| c.is_ascii_digit()).count(), run);
    runs.map(by_value).collect::<Vec<_>>()
}

impl Topology {
    /// The size that the cluster has, or is changing to.
    pub fn size(&self) -> Size {
        let copies = self.shards.values().filter(|s| !s.slots.is_empty()).map(|s| s.nodes.len());
        let shards = copies.clone().count() as u16;
        match self.layout.size {
            Some(size) if self.layout.is_changing() => size,
            // Shards that were added by hand count too.
            Some(size) => Size { shards: size.shards.max(shards), ..size },
            None => Size { shards, replicas: copies.min().unwrap_or(1).saturating_sub(1) as u16 },
        }
    }

    pub(crate) fn member_named(&self, name: &str) -> Option<NodeId> {
        let mut members = self.members.iter().filter(|_| !name.is_empty());
        members.find(|(_, member)| member.profile.name == name).map(|(&node, _)| node)
    }

    /// Whether every member has a size in its settings, and a name of its own.
    pub(crate) fn can_scale(&self) -> bool {
        let profiles = self.members.values().map(|member| &member.profile);
        let named = profiles.filter(|profile| profile.size.is_some() && !profile.name.is_empty());
        named.map(|profile| &profile.name).collect::<BTreeSet<_>>().len() == self.members.len()
    }

    /// The members' wishes that would add to the cluster.
    pub(crate) fn wishes_to_grow(&self) -> impl Iterator<Item = Size> {
        let size = self.size();
        let wishes = self.members.values().filter_map(|member| self.layout.wish(&member.profile));
        wishes.filter(move |wish| wish.exceeds(size))
    }

    /// The operator's change of size, which alone may take nodes away.
    pub(super) fn resize(&mut self, size: Size) -> Result<(), Refusal> {
        if !self.can_scale() || size.shards == 0 {
            return Err(Refusal::CannotScale);
        }
        let profiles = || self.members.values().map(|member| &member.profile);
        let overruled: BTreeSet<_> =
            profiles().filter_map(|profile| profile.size).chain([self.size()]).collect();
        let layout = &mut self.layout;
        let names = profiles().map(|profile| &profile.name).chain(layout.planned_names());
        let present: BTreeSet<_> = names.cloned().collect();
        let mut names: Vec<_> = present.union(&layout.retired).collect();
        names.sort_by_cached_key(|&name| (!present.contains(name), name_order(name)));
        layout.retired = names.into_iter().skip(size.nodes()).cloned().collect();
        for name in present {
            layout.outdated.entry(name).or_default().extend(&overruled);
        }
        layout.start_change(size);
        Ok(())
    }

    pub(super) fn arrange(&mut self, by: NodeId, revision: u64, step: Step) -> Result<(), Refusal> {
        if revision != self.layout.revision {
            return Err(Refusal::Outdated);
        }
        match step {
            Step::Grow(size) => {
                for member in self.members.values() {
                    self.layout.retired.remove(&member.profile.name);
                }
                self.layout.start_change(size);
            }
            Step::Plan(groups) => {
                (self.layout.groups, self.layout.revision) = (Some(groups), revision + 1);
            }
            Step::Finish => (self.layout.groups, self.layout.revision) = (None, revision + 1),
            Step::Place { node, epoch, to } => {
                self.check_dispensable(node, epoch)?;
                self.shards.get(&to).ok_or(Refusal::Outdated)?;
                self.move_to_shard(node, to);
            }
            Step::Retire { node, epoch } => {
                self.check_dispensable(node, epoch)?;
                self.remove(node);
                self.forgotten.entry(node).and_modify(|gone| gone.retired = true);
            }
            Step::Move { after, begin } if after == self.moves.last_round() => {
                self.run_move(by, begin)?;
            }
            Step::Move { .. } => return Err(Refusal::Outdated),
        }
        Ok(())
    }

    /// Whatever the leader thought, no step takes the primary or the last copy of a slot.
    fn check_dispensable(&self, node: NodeId, epoch: Epoch) -> Result<(), Refusal> {
        let (id, shard) = self.shard_of(node).ok_or(Refusal::UnknownNode(node))?;
        let is_needed = shard.primary.is_none_or(|primary| primary == node) && self.is_in_use(id);
        (shard.epoch == epoch && !is_needed).then_some(()).ok_or(Refusal::Outdated)
    }

    /// Whether a shard has slots, or a part in a move.
    pub fn is_in_use(&self, id: ShardId) -> bool {
        self.shards.get(&id).is_some_and(|shard| !shard.slots.is_empty())
            || self.moves.open().any(|open| [open.source.shard, open.target.shard].contains(&id))
            || self.moves.importing.keys().any(|&(_, importer)| importer == id)
    }
}

#[cfg(test)]
mod tests {
    use super::name_order;

    #[test]
    fn numbers_in_names_are_ordered_by_value() {
        let mut names = ["kv-10", "kv-9", "b2:7000", "kv-0", "b10:7000", "b2:800", "a"];
        names.sort_by_key(|&name| name_order(name));
        assert_eq!(names, ["a", "b2:800", "b2:7000", "b10:7000", "kv-0", "kv-9", "kv-10"]);
    }
}
