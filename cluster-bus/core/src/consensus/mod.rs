//! Drives raft-rs: elections, proposals and confirmed reads. Every member is a voter or a learner.

mod ready;
mod rollback;
mod store;
mod unhurried;

use std::collections::{BTreeMap, VecDeque};

use protobuf::Message as _;
use raft::eraftpb::{ConfChangeSingle, ConfChangeType, ConfChangeV2, Message, MessageType};
use raft::{RawNode, StateRole};

use self::store::Store;
use self::unhurried::Unhurried;
use crate::context::Ticket;
use crate::saved::{Base, SavedLog};
use crate::topology::Proposal;
use crate::{Command, Millis, NodeId, RaftId, RaftStatus, Topology, WriteId};

/// With 20 ticks to a node timeout, a dead leader is replaced before its shard needs Raft.
const ELECTION_TICKS: usize = 10;
const HEARTBEAT_TICKS: usize = 2;
/// A follower that lacks no more entries than this counts as up to date.
const IN_FLIGHT: u64 = 8;

pub(crate) struct Consensus {
    node: RawNode<Store>,
    /// Batches of raft-rs's output that wait for the disk, oldest first.
    unsynced: VecDeque<ready::Unsynced>,
    /// The write that holds our term and vote.
    ballot_write: WriteId,
    /// Tells this process's reads from those of earlier ones.
    incarnation: u64,
    /// Reads that a majority confirmed, each with the index that we must apply first.
    reads: Vec<(Ticket, u64)>,
    pub confirmed: Ticket,
    /// What was lately sent to the leader, so that it is not sent again at every step.
    recent: Vec<(Attempt, Millis)>,
    recent_leader: (RaftId, u64),
    ticks: u64,
    /// Senders that joined after the topology that we have. One of them may be the leader.
    strangers: BTreeMap<RaftId, NodeId>,
    unhurried: Unhurried,
    /// Nodes that entries applied since the last look have brought in.
    pub newcomers: Vec<NodeId>,
}

#[derive(PartialEq)]
enum Attempt {
    Propose(Box<Proposal>),
    Read(Ticket),
}

impl Consensus {
    /// `written` is the write that stores `log`.
    pub fn new(log: SavedLog, incarnation: u64, written: WriteId) -> Self {
        let config = raft::Config {
            id: log.ballot.raft_id,
            applied: log.base.index,
            election_tick: ELECTION_TICKS,
            heartbeat_tick: HEARTBEAT_TICKS,
            max_election_tick: 4 * ELECTION_TICKS,
            pre_vote: true,
            check_quorum: true,
            max_size_per_msg: 1 << 20,
            max_inflight_msgs: 64,
            max_uncommitted_size: 16 << 20,
            ..raft::Config::default()
        };
        // Changes of leader are logged from the outside, with node ids.
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let node = RawNode::new(&config, Store::new(log), &logger).expect("the log was checked");
        let mut consensus = Self {
            node,
            unsynced: VecDeque::new(),
            ballot_write: written,
            incarnation,
            reads: Vec::new(),
            confirmed: 0,
            recent: Vec::new(),
            recent_leader: (0, 0),
            ticks: 0,
            strangers: BTreeMap::new(),
            unhurried: Unhurried::default(),
            newcomers: Vec::new(),
        };
        consensus.adopt_roster();
        consensus
    }

    pub fn applied(&self) -> &Base {
        &self.node.store().applied
    }

    pub fn topology(&self) -> &Topology {
        &self.applied().topology
    }

    pub fn id(&self) -> RaftId {
        self.node.raft.id
    }

    pub fn is_leader(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    pub fn status(&self) -> RaftStatus {
        let raft = &self.node.raft;
        let leader = self.topology().roster.get(&raft.leader_id).copied();
        RaftStatus { leader, term: raft.term, applied: self.applied().index }
    }

    /// Whether a leader has spoken lately. A learner remembers its last one for ever.
    pub fn hears_a_leader(&self) -> bool {
        let raft = &self.node.raft;
        raft.leader_id != raft::INVALID_ID && raft.election_elapsed < 6 * ELECTION_TICKS
    }

    /// The term and index of the last entry.
    pub fn log_end(&self) -> (u64, u64) {
        let log = &self.node.raft.raft_log;
        (log.last_term(), log.last_index())
    }

    /// The topology after every entry that we have, since any of them may have committed.
    pub fn latest_topology(&self) -> Topology {
        let mut topology = self.topology().clone();
        let entries = self.node.store().unapplied().iter();
        entries.filter_map(ready::proposal).for_each(|proposal| topology.apply(proposal));
        topology
    }

    /// On the leader: whether `id` has all but the entries still in flight.
    pub fn is_current(&self, id: RaftId) -> bool {
        let raft = &self.node.raft;
        let on_their_way = IN_FLIGHT + self.unhurried.entries_for(id) as u64;
        raft.prs().get(id).is_some_and(|peer| {
            peer.matched > 0 && peer.matched + on_their_way >= raft.raft_log.committed
        })
    }

    /// On the leader: whether the voters may be changed now.
    pub fn is_settled(&self) -> bool {
        let raft = &self.node.raft;
        !raft.has_pending_conf() && raft.lead_transferee.is_none() && raft.commit_to_current_term()
    }

    pub fn transfer_leadership(&mut self, to: RaftId) {
        self.node.transfer_leader(to);
    }

    pub fn tick(&mut self, rng: &mut fastrand::Rng) {
        self.ticks += 1;
        // Voters stand one after the other, which avoids most split votes. Setting the timeout
        // before each tick also keeps raft-rs's own random numbers out of the run.
        let place = self.topology().voters.range(..self.id()).count();
        let timeout = ELECTION_TICKS + 1 + place.min(5) + rng.usize(..2);
        let leads = self.is_leader();
        let raft = &mut self.node.raft;
        raft.set_randomized_election_timeout(timeout);
        // raft-rs cannot make a leader of a node whose log is not yet on disk.
        if leads || raft.raft_log.persisted == raft.raft_log.last_index() {
            self.node.tick();
        }
    }

    pub fn is_from_a_newcomer(&self, bytes: &[u8]) -> bool {
        Message::parse_from_bytes(bytes)
            .is_ok_and(|message| message.from > self.topology().admitted)
    }

    pub fn receive(&mut self, from: NodeId, bytes: &[u8]) {
        let Ok(mut message) = Message::parse_from_bytes(bytes) else { return };
        // A sender that is not on our roster may be on a later one.
        let misnamed = self.topology().roster.get(&message.from).is_some_and(|&node| node != from);
        let forwarded = matches!(
            message.msg_type,
            MessageType::MsgPropose | MessageType::MsgReadIndex | MessageType::MsgTransferLeader
        );
        let repeated = message.msg_type == MessageType::MsgPropose
            && message.entries.iter().all(|entry| self.is_pending(&entry.data));
        if message.to != self.id() || (misnamed && !forwarded) || repeated {
            return;
        }
        let admitted = self.topology().admitted;
        self.strangers.retain(|&id, _| id > admitted);
        if message.from > admitted && !forwarded {
            self.strangers.insert(message.from, from);
        }
        let sound = match message.msg_type {
            MessageType::MsgPropose | MessageType::MsgReadIndex => !message.entries.is_empty(),
            MessageType::MsgSnapshot => ready::decode_snapshot(message.get_snapshot()).is_some(),
            _ => true,
        };
        if sound {
            rollback::check_message(&mut self.node.raft, &mut message);
            // Errors name messages that Raft chose to drop, and senders repeat what matters.
            let _ = self.node.step(message);
        } else if self.ticks.is_multiple_of(20) {
            tracing::error!("Ignored a malformed Raft message from {from}");
        }
    }

    pub fn propose(&mut self, proposal: Proposal, now: Millis, retry: Millis) {
        if !self.is_due(Attempt::Propose(Box::new(proposal.clone())), now, retry) {
            return;
        }
        let bytes = crate::encode(&proposal);
        if self.is_pending(&bytes) {
            return;
        }
        // Dropped proposals are repeated by their authors.
        let _ = match proposal.command {
            // As a configuration change, so that raft-rs allows only one at a time.
            Command::SetVoter { id, .. } => {
                self.node.propose_conf_change(bytes, change(id, ConfChangeType::AddNode))
            }
            _ => self.node.propose(Vec::new(), bytes),
        };
    }

    /// Whether we lead and have this proposal under way. Logging repeats would slow down a group
    /// that is already slow enough to cause them.
    fn is_pending(&self, proposal: &[u8]) -> bool {
        self.is_leader() && self.node.store().unapplied().iter().any(|entry| entry.data == proposal)
    }

    /// Asks a majority to confirm every ticket up to `ticket`.
    pub fn confirm(&mut self, ticket: Ticket, now: Millis, retry: Millis) {
        // A read is dropped while a new leader has yet to commit, so repeat it soon.
        if self.is_due(Attempt::Read(ticket), now, retry / 4) {
            self.node.read_index(crate::encode(&(self.id(), self.incarnation, ticket, now)));
        }
    }

    fn is_due(&mut self, attempt: Attempt, now: Millis, retry: Millis) -> bool {
        let leader = (self.node.raft.leader_id, self.node.raft.term);
        let same_leader = std::mem::replace(&mut self.recent_leader, leader) == leader;
        self.recent.retain(|(_, until)| same_leader && now < *until);
        let due = leader.0 != raft::INVALID_ID && self.recent.iter().all(|(a, _)| *a != attempt);
        if due {
            self.recent.push((attempt, now + retry.max(1)));
        }
        due
    }

    /// Brings raft-rs's configuration in line with the topology. Voters differ by at most one,
    /// since this follows every entry that changes them.
    fn adopt_roster(&mut self) {
        let (me, topology) = (self.id(), self.topology());
        let tracked = self.node.raft.prs();
        let votes = |id: RaftId| tracked.conf().voters().contains(id);
        // Only a voter can come to lead, so only voters track the learners. A node always tracks
        // itself: raft-rs assumes that.
        let tracks_all = topology.voters.contains(&me);
        let is_wanted = |id: RaftId| id == me || tracks_all && topology.roster.contains_key(&id);
        let mut changes = Vec::new();
        for &id in topology.voters.iter().filter(|&&id| !votes(id)) {
            changes.push(change(id, ConfChangeType::AddNode));
        }
        for (&id, _) in tracked.iter().filter(|(id, _)| !topology.voters.contains(id)) {
            if !is_wanted(id) {
                changes.push(change(id, ConfChangeType::RemoveNode));
            } else if votes(id) {
                changes.push(change(id, ConfChangeType::AddLearnerNode));
            }
        }
        if tracks_all {
            let missing =
                |id: &&RaftId| tracked.get(**id).is_none() && !topology.voters.contains(id);
            let learners = topology.roster.keys().filter(missing);
            changes.extend(learners.map(|&id| change(id, ConfChangeType::AddLearnerNode)));
        }
        for change in changes {
            self.node.apply_conf_change(&change).expect("a single change that leaves a voter");
        }
        let raft = &mut self.node.raft;
        if raft.state != StateRole::Follower && !raft.promotable() {
            raft.become_follower(raft.term, raft::INVALID_ID);
        }
    }
}

fn change(node_id: RaftId, change_type: ConfChangeType) -> ConfChangeV2 {
    let single = ConfChangeSingle { change_type, node_id, ..ConfChangeSingle::default() };
    ConfChangeV2 { changes: vec![single].into(), ..ConfChangeV2::default() }
}
