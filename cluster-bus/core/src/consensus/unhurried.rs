//! Lets a message wait for the next tick, where nobody is waiting for it.
//!
//! A move key by key commits three steps for each slot. A step goes at once only to the nodes that wait
//! for it, and to a bare majority. The others get many steps in one message, and with one sync. To Raft
//! that is only a slow network.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use raft::ProgressState;
use raft::eraftpb::{Entry, Message, MessageType};

use super::Consensus;
use super::ready::proposal;
use crate::context::Effects;
use crate::topology::Proposal;
use crate::{Command, MoveCommand, NodeId, RaftId};

/// Well below the appends that may be in flight, so that urgent news never finds the way blocked.
const MAX_WAITING_ENTRIES: usize = 24;

#[derive(Default)]
pub(super) struct Unhurried {
    /// The message that waits for each peer.
    waiting: BTreeMap<RaftId, Message>,
    /// The commit index that each follower has been sent. If that was lost, a heartbeat repeats it.
    told: BTreeMap<RaftId, u64>,
    /// The followers that have been told of a change of owner since the last tick.
    warned: BTreeSet<RaftId>,
    /// The term and index of our last acknowledgement.
    acknowledged: (u64, u64),
}

impl Unhurried {
    pub fn entries_for(&self, peer: RaftId) -> usize {
        self.waiting.get(&peer).map_or(0, |message| message.entries.len())
    }
}

impl Consensus {
    /// Sends a message, after what was waiting for its recipient, unless it can wait too.
    pub(super) fn send_in_time(&mut self, mut message: Message, effects: &mut Effects) {
        let can_wait = match message.msg_type {
            MessageType::MsgAppend => self.can_append_wait(&message),
            MessageType::MsgAppendResponse => self.is_needless_repeat(&message),
            _ => false,
        };
        if let Some(mut earlier) = self.unhurried.waiting.remove(&message.to) {
            let is_alike = (message.msg_type, message.term) == (earlier.msg_type, earlier.term);
            match message.msg_type {
                MessageType::MsgAppend
                    if is_alike
                        && message.index == earlier.index + earlier.entries.len() as u64 =>
                {
                    earlier.entries.extend(mem::take(&mut message.entries));
                    earlier.commit = message.commit;
                    message = earlier;
                }
                MessageType::MsgAppendResponse if is_alike && !message.reject => {}
                // A proposal does not depend on a repeated acknowledgement.
                MessageType::MsgPropose => _ = self.unhurried.waiting.insert(message.to, earlier),
                _ => self.send_now(&earlier, effects),
            }
        }
        if can_wait {
            self.unhurried.waiting.insert(message.to, message);
        } else {
            self.send_now(&message, effects);
        }
    }

    pub fn send_unhurried(&mut self, effects: &mut Effects) {
        self.unhurried.warned.clear();
        for message in mem::take(&mut self.unhurried.waiting).values() {
            self.send_now(message, effects);
        }
        let roster = &self.node.store().applied.topology.roster;
        self.unhurried.told.retain(|id, _| roster.contains_key(id));
    }

    fn send_now(&mut self, message: &Message, effects: &mut Effects) {
        match message.msg_type {
            MessageType::MsgAppend => {
                let mut committed = self
                    .news_for(message.to)
                    .iter()
                    .take_while(|entry| entry.index <= message.commit);
                if committed.any(|entry| matches!(Step::of(entry), Some(Step::HandOver { .. }))) {
                    self.unhurried.warned.insert(message.to);
                }
                self.unhurried.told.insert(message.to, message.commit);
            }
            MessageType::MsgAppendResponse if !message.reject => {
                self.unhurried.acknowledged = (message.term, message.index);
            }
            _ => {}
        }
        self.transmit(message, effects);
    }

    /// The entries that a follower does not know to be committed; none if it is far behind.
    fn news_for(&self, follower: RaftId) -> &[Entry] {
        let reported = self.node.raft.prs().get(follower).map(|peer| peer.committed_index);
        let known = reported.max(self.unhurried.told.get(&follower).copied());
        known.and_then(|known| self.node.store().after(known)).unwrap_or_default()
    }

    fn can_append_wait(&self, message: &Message) -> bool {
        let (to, topology) = (message.to, self.topology());
        let peer = topology.roster.get(&to).zip(self.node.raft.prs().get(to));
        let Some((&node, progress)) = peer else { return false };
        let is_awaited = |step| match step {
            Step::Importing { by, .. } => by == node,
            // Keys follow, and their target takes them only once it has applied this.
            Step::Migrating { by, to } => by == node || to == node,
            // Tools repeat it on every primary. A replica that has just seen a slot change its owner
            // expects more, and catches up before it lists the slots for them.
            Step::HandOver { .. } => {
                topology.is_primary(node) || !self.unhurried.warned.contains(&to)
            }
        };
        let news = self.news_for(to);
        progress.state == ProgressState::Replicate
            && self.unhurried.entries_for(to) < MAX_WAITING_ENTRIES
            && !news.is_empty()
            && news.iter().all(|entry| Step::of(entry).is_some_and(|step| !is_awaited(step)))
            && !message.entries.last().and_then(Step::of).is_some_and(|step| self.commits(to, step))
    }

    /// Whether a follower is in the majority that is to commit a step. One that does not answer falls
    /// behind the others at the next tick, and is then passed over.
    fn commits(&self, follower: RaftId, step: Step) -> bool {
        let topology = self.topology();
        let parties = match step {
            Step::Importing { by, from: peer } | Step::Migrating { by, to: peer } => [by, peer],
            Step::HandOver { by } => [by; 2],
        };
        let mut voters = Vec::from_iter(topology.voters.iter().filter(|&&id| id != self.id()));
        voters.sort_by_key(|&&id| {
            let node = topology.roster.get(&id);
            let matched = self.node.raft.prs().get(id).map(|progress| progress.matched);
            Reverse(node.map(|node| (parties.contains(node), matched, topology.is_primary(*node))))
        });
        voters.iter().take(topology.voters.len() / 2).any(|&&id| id == follower)
    }

    /// Whether an acknowledgement only answers the news that a step of a move has committed.
    fn is_needless_repeat(&self, message: &Message) -> bool {
        let entries = self.node.store().after(message.index.saturating_sub(1));
        !message.reject
            && (message.term, message.index) == self.unhurried.acknowledged
            && entries.and_then(<[Entry]>::first).and_then(Step::of).is_some()
    }
}

/// An entry of a move key by key.
#[derive(Clone, Copy)]
enum Step {
    Importing { by: NodeId, from: NodeId },
    Migrating { by: NodeId, to: NodeId },
    HandOver { by: NodeId },
}

impl Step {
    fn of(entry: &Entry) -> Option<Self> {
        let Proposal { by, command: Command::Move(command), .. } = proposal(entry)? else {
            return None;
        };
        match command {
            MoveCommand::MarkImporting { from, .. } => Some(Self::Importing { by, from }),
            MoveCommand::MarkMigrating { to, .. } => Some(Self::Migrating { by, to }),
            MoveCommand::HandOver { .. } => Some(Self::HandOver { by }),
            _ => None,
        }
    }
}

pub(super) fn is_mark(entry: &Entry) -> bool {
    matches!(Step::of(entry), Some(Step::Importing { .. } | Step::Migrating { .. }))
}
