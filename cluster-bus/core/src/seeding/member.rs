//! A member looks for those that have moved. As the leader, it takes blank nodes in and scales.

use std::collections::BTreeSet;

use super::{Blank, Hindrance, Standing};
use crate::arrange::{self, Next};
use crate::control::{Control, context};
use crate::saved::Base;
use crate::topology::Step;
use crate::{Command, FailoverMode, Liveness, MoveCommand, MoveId, NodeId, Phase, SlotSet};

impl Control {
    fn is_alive(&self, node: NodeId) -> bool {
        self.gossip.liveness(self.topology(), node) == Liveness::Alive
    }

    /// The member whose place a blank node takes, if any.
    fn judge(&self, blank: &Blank) -> Result<Option<NodeId>, Hindrance> {
        let (topology, profile) = (self.topology(), &blank.arrival.profile);
        match topology.member_named(&profile.name) {
            Some(member) if self.is_alive(member) => Err(Hindrance::NameTaken),
            None if !topology.has_room_for(profile) => Err(Hindrance::NoRoom),
            lost => Ok(lost),
        }
    }

    pub(super) fn member_standing(&self, to: Option<NodeId>) -> Standing {
        let leader = self.raft().leader.filter(|_| self.consensus.hears_a_leader());
        let address = |node| self.gossip.address(self.topology(), node);
        let hindrance = match to.and_then(|to| self.seeker.peers.get(&to)).map(|p| &p.standing) {
            Some(Standing::Blank(blank)) => self.judge(blank).err(),
            _ => None,
        };
        Standing::Member {
            leader: leader.map(|leader| address(leader).filter(|_| leader != self.me())),
            log_end: self.consensus.log_end(),
            hindrance,
        }
    }

    /// Returns what keeps the cluster from the size in our settings.
    pub(super) fn seek_as_member(&mut self) -> Option<String> {
        self.promises.retired = false;
        let is_led = self.consensus.hears_a_leader();
        let since = self.seeker.leaderless_since.unwrap_or(self.now);
        self.seeker.leaderless_since = (!is_led).then_some(since);
        self.search(is_led);
        if !is_led && self.now >= since + self.settings.repair_delay() && self.is_rescuer() {
            self.rescue();
        }
        if self.consensus.is_leader() {
            self.admit();
        }
        if arrange::is_heir(self.topology(), self.me()) {
            // Refused while the shard has no primary, and asked for again in the next round.
            let _ = self.shard.request_failover(context!(self), FailoverMode::Planned);
        }

        let step = match arrange::next(self.topology(), &|node| self.is_alive(node)) {
            Next::Wait(reason) => {
                return Some(format!("scaling to {}: {reason}", self.topology().size()));
            }
            Next::Rest => return self.advice(),
            _ if !self.consensus.is_leader() => None,
            Next::Take(step) => Some(step),
            Next::Move(slots, to) => self.begin_move(slots, to),
        };
        let revision = self.topology().layout.revision;
        self.effects.proposals.extend(step.map(|step| Command::Arrange { revision, step }));
        self.seeker.waiting.as_ref().map(|(reason, _)| reason.clone())
    }

    /// Greets the seeds that are not known as live members; without a leader, everyone.
    fn search(&mut self, is_led: bool) {
        if is_led && self.now < self.seeker.next_search {
            return;
        }
        self.seeker.next_search = self.now + self.settings.node_timeout;
        let mut addresses = BTreeSet::from_iter(self.seeker.seeds().iter().copied());
        for &node in self.topology().members.keys().filter(|&&node| node != self.me()) {
            match self.gossip.address(self.topology(), node) {
                Some(address) if !is_led => _ = addresses.insert(address),
                Some(address) if self.is_alive(node) => _ = addresses.remove(&address),
                _ => {}
            }
        }
        self.greet(None, addresses);
    }

    fn admit(&mut self) {
        let fresh = self.seeker.blanks().filter(|(peer, blank)| {
            !blank.has_keys
                && !self.topology().includes(peer.cluster)
                && self.now < peer.heard_at + self.settings.node_timeout
        });
        let admissions = fresh.filter_map(|(_, blank)| {
            let lost = self.judge(blank).ok()?;
            Some(Command::Admit { arrival: Box::new(blank.arrival.clone()), lost })
        });
        let admissions: Vec<_> = admissions.collect();
        self.effects.proposals.extend(admissions);
    }

    fn begin_move(&mut self, slots: SlotSet, to: NodeId) -> Option<Step> {
        let moves = &self.consensus.topology().moves;
        let after = moves.last_round();
        // What made the last move fail, such as a full target, is likely to last a while.
        if moves.list.last().is_some_and(|last| !matches!(last.phase, Phase::Moved { .. })) {
            if self.seeker.retry_move.0 != after {
                self.seeker.retry_move = (after, self.now + 2 * self.settings.node_timeout);
            }
            if self.now < self.seeker.retry_move.1 {
                return None;
            }
        }
        let lookup = self.seeker.lookup.as_ref()?;
        let mut pass = lookup.secret;
        pass.iter_mut().zip(after.to_le_bytes()).for_each(|(byte, round)| *byte ^= round);
        let (id, at) = (MoveId::random(&mut self.rng), lookup.unix_ms);
        Some(Step::Move {
            after,
            begin: MoveCommand::Begin { id, slots, to, pass: Some(pass), at },
        })
    }

    /// What to do about settings that differ from the cluster's size.
    fn advice(&self) -> Option<String> {
        let (topology, profile) = (self.topology(), &self.settings.profile);
        let size = topology.size();
        let own = profile.size.filter(|&own| own != size)?;
        Some(if topology.layout.wish(profile).is_none() {
            format!(
                "the cluster was scaled to {size}; set cluster-shards and cluster-replicas to match"
            )
        } else if own.exceeds(size) {
            let (joined, wanted) = (topology.members.len(), own.nodes());
            format!("waiting to scale to {own}: {joined} of {wanted} nodes have joined")
        } else {
            format!(
                "this node is set to {own}, but the cluster has {size}, and settings never shrink \
                 it. To shrink it, keep all its nodes running and run `keelkv cluster scale \
                 HOST:PORT {own}`; otherwise raise the settings"
            )
        })
    }

    /// Whether a majority of the voters is known to have lost its disks, every other member is
    /// here without a leader, and none of them has a later log than ours.
    fn is_rescuer(&self) -> bool {
        let (topology, me) = (self.topology(), self.me());
        let mut survivors = BTreeSet::from([me]);
        for (&node, member) in topology.members.iter().filter(|&(&node, _)| node != me) {
            let peer = self.seeker.peers.get(&node).filter(|p| p.cluster == topology.cluster);
            if let Some(Standing::Member { leader: None, log_end, .. }) = peer.map(|p| &p.standing)
                && (*log_end, node) < (self.consensus.log_end(), me)
            {
                survivors.insert(node);
                continue;
            }
            let heard_at = self.gossip.health(topology, node).heard_at;
            let is_silent = heard_at.is_none_or(|at| self.now >= at + self.settings.repair_delay());
            let mut blanks = self.seeker.blanks().map(|(_, blank)| &blank.arrival.profile.name);
            if !is_silent || !blanks.any(|name| *name == member.profile.name) {
                return false;
            }
        }
        self.is_member() && !topology.is_joining() && !topology.is_majority(&survivors)
    }

    /// Founds a new Raft group of the same members. The lost ones are then replaced as usual.
    fn rescue(&mut self) {
        let (latest, raft_id) = (self.consensus.latest_topology(), self.consensus.id());
        if latest.members.get(&self.me()).is_none_or(|member| member.raft_id != raft_id) {
            return;
        }
        let topology =
            latest.recovered(raft_id, &latest.members.keys().copied().collect(), &mut self.rng);
        tracing::warn!(
            "going on as cluster {}, because a majority of the voters returned with empty disks",
            topology.cluster
        );
        self.found(Base::first(topology), raft_id);
    }
}
