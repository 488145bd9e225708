//! Carries out what raft-rs asks for: writes, messages, and applying committed entries.

use protobuf::Message as _;
use raft::SnapshotStatus;
use raft::eraftpb::{Entry, EntryType, Message, MessageType, Snapshot};

use super::unhurried::is_mark;
use super::{Consensus, HEARTBEAT_TICKS};
use crate::context::{Effects, Ticket};
use crate::message::Body;
use crate::saved::{Ballot, Base, Disk, Fact, Promises};
use crate::topology::Proposal;
use crate::{Command, Millis, NodeId, RaftId, WriteId};

/// The log is folded into a snapshot at this many applied entries.
const COMPACT_AT: u64 = 256;
/// Kept beyond the snapshot, for followers that are only a little behind.
const KEEP_ENTRIES: u64 = 32;
/// A learner that is up to date gets one heartbeat in this many.
const LEARNER_BEATS: u64 = 10;

pub(super) struct Unsynced {
    write: WriteId,
    number: u64,
    messages: Vec<Message>,
}

pub(super) fn decode_snapshot(snapshot: &Snapshot) -> Option<Base> {
    let metadata = snapshot.get_metadata();
    crate::decode::<Base>(&snapshot.data).filter(|base| {
        (base.index, base.term) == (metadata.index, metadata.term) && base.topology.is_consistent()
    })
}

/// `None` for a new leader's first entry, which is empty.
pub(super) fn proposal(entry: &Entry) -> Option<Proposal> {
    let changes_voters = entry.entry_type != EntryType::EntryNormal;
    let bytes = if changes_voters { &entry.context } else { &entry.data };
    crate::decode::<Proposal>(bytes)
        .filter(|proposal| changes_voters == matches!(proposal.command, Command::SetVoter { .. }))
}

impl Consensus {
    /// Runs raft-rs until it has nothing more to do.
    pub fn flush(&mut self, disk: &mut Disk, promises: &Promises, effects: &mut Effects) {
        loop {
            while let Some(batch) = self.unsynced.pop_front_if(|batch| batch.write <= disk.synced) {
                self.node.on_persist_ready(batch.number);
                batch.messages.into_iter().for_each(|message| self.send(message, effects));
            }
            // A snapshot is applied at once, but raft-rs may hear of that only once it is on disk.
            if self.applied().index <= self.node.raft.raft_log.persisted {
                self.node.advance_apply_to(self.applied().index);
            }
            let raft = &self.node.raft;
            let alone = self.topology().voters.len() == 1 && raft.promotable();
            if alone && !self.is_leader() && self.unsynced.is_empty() && !self.node.has_ready() {
                let _ = self.node.campaign();
            }
            if !self.node.has_ready() {
                break;
            }
            self.handle_ready(disk, promises, effects);
        }
        let applied = self.applied().index;
        for (ticket, _) in self.reads.extract_if(.., |(_, index)| *index <= applied) {
            self.confirmed = self.confirmed.max(ticket);
        }
    }

    fn handle_ready(&mut self, disk: &mut Disk, promises: &Promises, effects: &mut Effects) {
        let mut ready = self.node.ready();
        let raft_id = self.id();
        let store = self.node.mut_store();
        let restored = !ready.snapshot().is_empty();
        if restored {
            store.restore(decode_snapshot(ready.snapshot()).expect("checked when it arrived"));
        }
        store.append(ready.entries());
        let mut facts: Vec<_> = ready.entries().iter().map(|e| Fact::Entry(e.into())).collect();
        let before = store.ballot;
        if let Some(state) = ready.hs() {
            store.ballot =
                Ballot { raft_id, term: state.term, vote: state.vote, commit: state.commit };
            facts.push(Fact::Ballot(store.ballot));
        }
        // The commit index is synced only for this: a power cut must not bring back old voters.
        let new_voters =
            ready.committed_entries().iter().any(|e| e.entry_type != EntryType::EntryNormal);
        // Nor is it written just for a mark, which a node that restarts learns of again.
        let committed = ready.committed_entries();
        let only_marks = !committed.is_empty() && committed.iter().all(is_mark);
        if restored || store.applied_len() >= COMPACT_AT {
            store.compact(KEEP_ENTRIES);
            disk.replace(store.saved().records(promises));
        } else if ready.must_sync() || !facts.is_empty() && !only_marks || new_voters {
            disk.append(facts, ready.must_sync() || new_voters);
        }
        if (before.term, before.vote) != (store.ballot.term, store.ballot.vote) {
            self.ballot_write = disk.horizon();
        }

        for read in ready.take_read_states() {
            if let Some((_, incarnation, ticket, _)) =
                crate::decode::<(RaftId, u64, Ticket, Millis)>(&read.request_ctx)
                && incarnation == self.incarnation
            {
                self.reads.push((ticket, read.index));
            }
        }

        // Nothing leaves under a term that a crash could take back. Apart from that, a message
        // that promises nothing about the log does not wait, so a slow disk unseats no leader.
        let term_is_safe = self.ballot_write <= disk.synced;
        let mut messages = Vec::new();
        let at_once = ready.take_messages().into_iter().map(|message| (message, true));
        let after_write = ready.take_persisted_messages().into_iter().map(|message| {
            use MessageType::{MsgHeartbeatResponse, MsgPropose, MsgReadIndex};
            let free = matches!(message.msg_type, MsgHeartbeatResponse | MsgPropose | MsgReadIndex);
            (message, free)
        });
        for (message, free) in at_once.chain(after_write) {
            if free && term_is_safe {
                self.send(message, effects);
            } else {
                messages.push(message);
            }
        }
        let committed = ready.take_committed_entries();
        self.unsynced.push_back(Unsynced {
            write: disk.horizon(),
            number: ready.number(),
            messages,
        });
        self.node.advance_append_async(ready);

        if restored {
            self.adopt_roster();
        }
        committed.iter().for_each(|entry| self.apply(entry));
    }

    fn apply(&mut self, entry: &Entry) {
        let applied = &mut self.node.mut_store().applied;
        (applied.index, applied.term) = (entry.index, entry.term);
        let Some(proposal) = proposal(entry) else { return };
        let changes_voters = matches!(proposal.command, Command::SetVoter { .. });
        let topology = &mut applied.topology;
        let (version, admitted) = (topology.membership_version(), topology.admitted);
        topology.apply(proposal);
        self.newcomers.extend(topology.roster.range(admitted + 1..).map(|(_, &node)| node));
        if changes_voters || version != topology.membership_version() {
            self.adopt_roster();
        }
    }

    fn send(&mut self, message: Message, effects: &mut Effects) {
        if message.msg_type == MessageType::MsgSnapshot {
            // If it is lost, the follower rejects the next append and gets another.
            self.node.report_snapshot(message.to, SnapshotStatus::Finish);
        }
        if message.msg_type == MessageType::MsgHeartbeat && self.is_spared_heartbeat(message.to) {
            return;
        }
        self.send_in_time(message, effects);
    }

    pub(super) fn transmit(&self, message: &Message, effects: &mut Effects) {
        if let Some(&node) =
            self.topology().roster.get(&message.to).or(self.strangers.get(&message.to))
        {
            let bytes = message.write_to_bytes().expect("Raft messages have no required fields");
            effects.send(node, Body::Raft(bytes));
        }
    }

    /// Stops sparing `node` heartbeats until it answers one. A restarted learner knows no leader.
    pub fn resume_heartbeats(&mut self, node: NodeId) {
        let raft_id = self.topology().members.get(&node).map(|member| member.raft_id);
        if let Some(progress) = raft_id.and_then(|id| self.node.raft.mut_prs().get_mut(id)) {
            progress.committed_index = 0;
        }
    }

    fn is_spared_heartbeat(&self, id: RaftId) -> bool {
        let raft = &self.node.raft;
        let current = raft.prs().get(id).is_some_and(|peer| {
            peer.matched == raft.raft_log.last_index()
                && peer.committed_index == raft.raft_log.committed
        });
        let beat = self.ticks / HEARTBEAT_TICKS as u64;
        current
            && !self.topology().voters.contains(&id)
            && !(beat + id).is_multiple_of(LEARNER_BEATS)
    }
}
