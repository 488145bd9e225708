//! The Raft leader's chores: choosing voters, and making up for lost nodes.

use std::collections::BTreeMap;

use crate::consensus::Consensus;
use crate::context::{Context, Effects};
use crate::gossip::{Gossip, Liveness};
use crate::{Command, Millis, NodeId, RaftId, Shard, ShardId, Topology};

#[derive(Default)]
pub(crate) struct Steward {
    failed_since: BTreeMap<NodeId, Millis>,
    /// Shards that have slots and no live replica.
    bare_since: BTreeMap<ShardId, Millis>,
}

/// What the leader knows in one round.
pub(crate) struct Survey<'a> {
    pub cx: Context<'a>,
    pub consensus: &'a Consensus,
    pub gossip: &'a Gossip,
}

impl Survey<'_> {
    fn is_alive(&self, node: NodeId) -> bool {
        self.gossip.liveness(self.cx.topology, node) == Liveness::Alive
    }

    /// The member that holds a Raft id; `None` for a forgotten voter.
    fn member(&self, id: RaftId) -> Option<NodeId> {
        let topology = self.cx.topology;
        let node = *topology.roster.get(&id)?;
        (topology.members.get(&node)?.raft_id == id).then_some(node)
    }

    fn is_ready(&self, id: RaftId) -> bool {
        self.member(id).is_some_and(|node| self.is_alive(node)) && self.consensus.is_current(id)
    }

    /// How many of the voters, apart from `id` and `ignored`, share its zone and its host.
    fn crowding(&self, id: RaftId, ignored: Option<RaftId>) -> (usize, usize) {
        let topology = self.cx.topology;
        let profile = |id: RaftId| self.member(id).map(|node| &topology.members[&node].profile);
        let Some(own) = profile(id) else { return (0, 0) };
        let others = topology.voters.iter().filter(|&&voter| voter != id && Some(voter) != ignored);
        crate::arrange::crowding(own, others.filter_map(|&voter| profile(voter)))
    }

    /// A voter that could lead instead of us. `turn` varies the choice between attempts.
    pub fn deputy(&self, turn: usize) -> Option<RaftId> {
        let voters = self.cx.topology.voters.iter().copied();
        let ready: Vec<_> =
            voters.filter(|&id| id != self.consensus.id() && self.is_ready(id)).collect();
        turn.checked_rem(ready.len()).map(|at| ready[at])
    }
}

impl Steward {
    /// Returns whether the leader should give way, because it is about to lose its vote.
    pub fn step(&mut self, survey: &Survey<'_>, effects: &mut Effects) -> bool {
        let (cx, topology) = (survey.cx, survey.cx.topology);
        let failed = topology.members.keys().copied();
        let failed =
            failed.filter(|&node| survey.gossip.liveness(topology, node) == Liveness::Failed);
        self.failed_since = lasting(&self.failed_since, failed, cx.now);
        effects.proposals.extend(self.replacement(survey));
        effects
            .proposals
            .extend(self.spare_replica(survey).filter(|_| !topology.layout.is_changing()));
        match self.voter_change(survey).filter(|_| survey.consensus.is_settled()) {
            Some((id, false)) if id == survey.consensus.id() => return true,
            Some((id, votes)) => effects.proposals.push(Command::SetVoter { id, votes }),
            None => {}
        }
        false
    }

    /// One step towards one, three or five live voters, spread over zones and hosts. A voter is
    /// replaced by adding the better one, which leaves one too many.
    fn voter_change(&self, survey: &Survey<'_>) -> Option<(RaftId, bool)> {
        let (cx, topology) = (survey.cx, survey.cx.topology);
        let voters = &topology.voters;
        let wanted = wanted_voters(topology);
        let is_lost = |node: NodeId| {
            self.failed_since
                .get(&node)
                .is_some_and(|&at| cx.since(at) >= cx.settings.repair_delay())
        };
        let (forgotten, lost, _, crowding, _, worst) = voters
            .iter()
            .map(|&id| {
                let node = survey.member(id);
                let silent = node.is_some_and(|node| !survey.is_alive(node));
                let follows = id != survey.consensus.id();
                (
                    node.is_none(),
                    node.is_some_and(is_lost),
                    silent,
                    survey.crowding(id, None),
                    follows,
                    id,
                )
            })
            .max()?;
        let full = voters.len() >= wanted;
        let learners = topology.roster.keys().copied().filter(|id| !voters.contains(id));
        let best = learners
            .filter(|&id| survey.is_ready(id))
            .map(|id| (survey.crowding(id, full.then_some(worst)), id))
            .min();
        let ready = voters.iter().filter(|&&id| id != worst && survey.is_ready(id)).count();
        let removable = 2 * ready > voters.len() - 1;
        match best {
            _ if voters.len() > wanted && removable => Some((worst, false)),
            Some((spread, id))
                if voters.len() <= wanted && (!full || forgotten || lost || spread < crowding) =>
            {
                Some((id, true))
            }
            // A forgotten voter may be gone at any moment, so members must first outnumber those.
            Some((_, id)) if forgotten && !removable => Some((id, true)),
            _ => (forgotten && removable).then_some((worst, false)),
        }
    }

    /// A newcomer with the name of a failed member is that member with an empty disk.
    fn replacement(&self, survey: &Survey<'_>) -> Option<Command> {
        let topology = survey.cx.topology;
        self.failed_since.keys().find_map(|&lost| {
            let old = &topology.members[&lost];
            let (&by, _) = topology.members.iter().find(|&(&node, new)| {
                !new.profile.name.is_empty()
                    && new.profile.name == old.profile.name
                    && new.raft_id > old.raft_id
                    && topology.is_unplaced(node)
                    && survey.is_alive(node)
            })?;
            Some(Command::Replace { lost, by })
        })
    }

    fn spare_replica(&mut self, survey: &Survey<'_>) -> Option<Command> {
        let (cx, topology) = (survey.cx, survey.cx.topology);
        let is_led = |shard: &Shard| shard.primary.is_some_and(|primary| survey.is_alive(primary));
        let bare = topology.shards.iter().filter(|(_, shard)| {
            !shard.slots.is_empty()
                && is_led(shard)
                && !shard.replicas().any(|n| survey.is_alive(n))
        });
        self.bare_since = lasting(&self.bare_since, bare.map(|(&id, _)| id), cx.now);
        let (&to, _) =
            self.bare_since.iter().find(|(_, at)| cx.since(**at) >= cx.settings.repair_delay())?;
        let offers = topology.shards.values().filter(|shard| is_led(shard)).filter_map(|shard| {
            let sound =
                shard.replicas().filter(|n| shard.in_sync.contains_key(n) && survey.is_alive(*n));
            let sound: Vec<_> = sound.collect();
            let replica = *sound.iter().find(|node| {
                let barrier = topology.members[node].profile.migration_barrier;
                barrier.is_some_and(|barrier| sound.len() > barrier.max(1) as usize)
            })?;
            Some((sound.len(), replica, shard.epoch))
        });
        offers.max().map(|(_, replica, epoch)| Command::MoveReplica { replica, epoch, to })
    }
}

pub(crate) fn wanted_voters(topology: &Topology) -> usize {
    match topology.members.len() {
        ..3 => 1,
        3..5 => 3,
        5.. => 5,
    }
}

/// For each of `current`, since when it has been so.
fn lasting<K: Ord>(
    before: &BTreeMap<K, Millis>,
    current: impl Iterator<Item = K>,
    now: Millis,
) -> BTreeMap<K, Millis> {
    let with_start = |key| {
        let since = before.get(&key).copied().unwrap_or(now);
        (key, since)
    };
    current.map(with_start).collect()
}
