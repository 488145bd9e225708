//! Which nodes will make up which shard, with as little copying as can be.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::topology::{Group, name_order};
use crate::{NodeId, Profile, ShardId, Topology};

/// How many of `others` share a node's zone, and its machine.
pub(crate) fn crowding<'a>(
    own: &Profile,
    others: impl Iterator<Item = &'a Profile>,
) -> (usize, usize) {
    others.fold((0, 0), |(zone, host), other| {
        (zone + usize::from(other.zone == own.zone), host + usize::from(other.shares_machine(own)))
    })
}

/// Swaps nodes between groups for as long as that parts copies in one zone, or else on one machine.
/// The first node of each group stays. `may_join` takes a node and a group.
pub(crate) fn spread(
    groups: &mut [Vec<usize>],
    profiles: &[&Profile],
    may_join: impl Fn(usize, usize) -> bool,
) {
    let seats: Vec<_> = (0..groups.len())
        .flat_map(|group| (1..groups[group].len()).map(move |seat| (group, seat)))
        .collect();
    let mut has_improved = true;
    while std::mem::take(&mut has_improved) {
        for (&a, &b) in seats.iter().flat_map(|a| seats.iter().map(move |b| (a, b))) {
            let (x, y) = (groups[a.0][a.1], groups[b.0][b.1]);
            let cost_at = |node: usize, (group, seat): (usize, usize)| {
                let others = groups[group].iter().enumerate().filter(|&(at, _)| at != seat);
                crowding(profiles[node], others.map(|(_, &other)| profiles[other]))
            };
            let cost = |x, y| {
                let (first, second) = (cost_at(x, a), cost_at(y, b));
                (first.0 + second.0, first.1 + second.1)
            };
            if a.0 < b.0 && may_join(x, b.0) && may_join(y, a.0) && cost(y, x) < cost(x, y) {
                (groups[a.0][a.1], groups[b.0][b.1], has_improved) = (y, x, true);
            }
        }
    }
}

/// `staying` are at least as many as the size takes. Any beyond that are left where they are.
pub(super) fn plan(topology: &Topology, mut staying: Vec<NodeId>) -> Vec<Group> {
    let size = topology.size();
    let name = |node: NodeId| &topology.members[&node].profile.name;
    staying.sort_by_cached_key(|&node| (!topology.is_unplaced(node), name_order(name(node))));
    let profiles: Vec<_> = staying.iter().map(|node| &topology.members[node].profile).collect();
    let homes: Vec<_> = staying.iter().map(|node| topology.members[node].shard).collect();
    let residents = |id: ShardId| Vec::from_iter((0..homes.len()).filter(|&at| homes[at] == id));

    let shards = topology.shards.iter().map(|(&id, shard)| (id, shard, residents(id)));
    let mut kept: Vec<_> =
        shards.filter(|(_, shard, nodes)| !shard.slots.is_empty() || nodes.len() > 1).collect();
    kept.sort_by_key(|(_, shard, nodes)| {
        (shard.slots.is_empty(), Reverse((nodes.len(), shard.slots.len())))
    });
    kept.truncate(size.shards.into());
    let mut groups = vec![Vec::new(); size.shards.into()];
    for ((_, shard, nodes), group) in kept.iter().zip(&mut groups) {
        group.clone_from(nodes);
        group.sort_by_key(|&at| {
            (shard.primary != Some(staying[at]), !shard.in_sync.contains_key(&staying[at]))
        });
        group.truncate(size.copies());
    }

    let settled: BTreeSet<usize> = groups.iter().flatten().copied().collect();
    let mut free = (0..staying.len()).filter(|at| !settled.contains(at));
    // Round by round, so that each new shard starts from an empty node if there is one.
    for copies in 1..=size.copies() {
        for group in groups.iter_mut().filter(|group| group.len() < copies) {
            group.extend(free.next());
        }
    }
    // A node leaves a shard only once that is whole, so no two shards may wait for each other.
    let has_spares = |group: usize| kept.get(group).is_some_and(|k| k.2.len() > size.copies());
    let origin = |home: &ShardId| kept.iter().position(|(id, ..)| id == home);
    let origins: Vec<_> = homes.iter().map(origin).collect();
    spread(&mut groups, &profiles, |node, group| match origins[node] {
        Some(home) if settled.contains(&node) => group == home || group >= kept.len(),
        Some(_) => !has_spares(group),
        None => true,
    });
    let named = |(index, nodes): (usize, Vec<usize>)| Group {
        shard: kept.get(index).map(|&(id, ..)| id),
        names: nodes.into_iter().map(|at| profiles[at].name.clone()).collect(),
    };
    groups.into_iter().enumerate().map(named).collect()
}
