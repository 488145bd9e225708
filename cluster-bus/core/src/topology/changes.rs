//! What changed between two topologies and why, for the log.

use super::{Shard, Topology};
use crate::{NodeId, ShardId, SlotSet};

impl Topology {
    /// One line for each change of a member, role, in-sync set, vote or slot owner. A node logs its
    /// own role as it takes it, so that of `me` is left out.
    pub fn changes_since(&self, old: &Self, me: NodeId) -> Vec<String> {
        let mut diff = Diff { old, new: self, lines: Vec::new() };
        if old.cluster == self.cluster {
            diff.size();
            diff.members();
            for (&id, shard) in &self.shards {
                diff.roles(id, shard, me);
                diff.slots(id, shard);
            }
            let dropped = old.assigned_slots().without(&self.assigned_slots());
            if !dropped.is_empty() {
                diff.lines.push(format!(
                    "slots {dropped} have no owner, because they were deleted or their shard's \
                     last node was forgotten"
                ));
            }
        } else if let Some((id, shard)) = self.shard_of(me).filter(|(_, s)| !s.slots.is_empty()) {
            let (slots, owner) = (&shard.slots, self.shard_label(id));
            diff.lines.push(format!("this node is in {owner}, which has slots {slots}"));
        }
        diff.lines
    }

    /// A member's id, after its name if it has one.
    pub(crate) fn label(&self, node: NodeId) -> String {
        match self.members.get(&node).filter(|member| !member.profile.name.is_empty()) {
            Some(member) => format!("{} ({node})", member.profile.name),
            None => node.to_string(),
        }
    }

    fn shard_label(&self, id: ShardId) -> String {
        let primary = self.shards.get(&id).and_then(|shard| shard.primary);
        primary.map_or(format!("shard {id}"), |node| format!("the shard of {}", self.label(node)))
    }
}

struct Diff<'a> {
    old: &'a Topology,
    new: &'a Topology,
    lines: Vec<String>,
}

impl Diff<'_> {
    fn size(&mut self) {
        let (old, new, size) = (&self.old.layout, &self.new.layout, self.new.size());
        if new.is_changing() && (!old.is_changing() || old.size != new.size) {
            self.lines.push(format!("scaling to {size}"));
        } else if old.is_changing() && !new.is_changing() {
            self.lines.push(format!("finished scaling to {size}"));
        }
    }

    fn members(&mut self) {
        let (old, new) = (self.old, self.new);
        for (&node, member) in old.members.iter().filter(|(n, _)| !new.members.contains_key(n)) {
            let why = match new.member_named(&member.profile.name) {
                _ if new.forgotten.get(&node).is_some_and(|gone| gone.retired) => {
                    "scaling retired it".to_owned()
                }
                Some(heir) => format!("it returned with an empty disk, as {heir}"),
                None => "it was forgotten".to_owned(),
            };
            self.lines.push(format!("{} left the cluster, because {why}", old.label(node)));
        }
        for (&node, member) in &new.members {
            match old.members.get(&node) {
                None => self.lines.push(format!("{} joined the cluster", new.label(node))),
                Some(before) if before.shard != member.shard => {
                    let why = match old.layout.is_changing() {
                        true => "the cluster is scaling",
                        false => "it was told to, or that shard lacked a copy",
                    };
                    let (name, shard) = (new.label(node), new.shard_label(member.shard));
                    self.lines.push(format!("{name} is now a replica in {shard}, because {why}"));
                }
                Some(_) => {}
            }
            if old.is_voter(node) != new.is_voter(node) {
                let verb = if new.is_voter(node) { "now votes" } else { "no longer votes" };
                let name = new.label(node);
                self.lines.push(format!("{name} {verb}, to keep the voters alive and spread"));
            }
        }
    }

    fn roles(&mut self, id: ShardId, shard: &Shard, me: NodeId) {
        let Some(before) = self.old.shards.get(&id).filter(|old| old.epoch != shard.epoch) else {
            return;
        };
        if let Some(primary) = shard.primary.filter(|_| before.reign != shard.reign)
            && !shard.nodes.contains(&me)
        {
            let (name, Shard { slots, cause, .. }) = (self.new.label(primary), shard);
            let waiver = if cause.waives_guarantees() { ": writes may be lost" } else { "" };
            self.lines.push(format!(
                "{name} is now the primary of slots [{slots}], because {cause}{waiver}"
            ));
        }
        for node in shard.replicas().filter(|_| shard.nodes.contains(&me)) {
            let news = match (before.in_sync.contains_key(&node), shard.in_sync.contains_key(&node))
            {
                (false, true) => "is in sync, because it has caught up",
                (true, false) if before.reign != shard.reign => {
                    "is out of sync, because the primary changed without it"
                }
                (true, false) => "is out of sync, because it stopped, went silent or fell behind",
                _ => continue,
            };
            self.lines.push(format!("{} {news}", self.new.label(node)));
        }
    }

    fn slots(&mut self, id: ShardId, shard: &Shard) {
        let before = self.old.shards.get(&id).map(|shard| &shard.slots);
        if before == Some(&shard.slots) {
            return;
        }
        let mut gained = shard.slots.without(before.unwrap_or(&SlotSet::default()));
        let mut gain = |slots: &SlotSet, why: &str| {
            if !slots.is_empty() {
                let owner = self.new.shard_label(id);
                self.lines.push(format!("slots {slots} now belong to {owner}, because {why}"));
            }
        };
        for (&source, before) in &self.old.shards {
            let moved = gained.intersection(&before.slots);
            if !moved.is_empty() {
                gain(&moved, &format!("they were moved from {}", self.old.shard_label(source)));
                gained = gained.without(&moved);
            }
        }
        gain(&gained, "they were assigned to it");
    }
}
