//! The Raft log in memory, with the topology that its applied part has built.

use raft::eraftpb::{ConfState, Entry, EntryType, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, Storage, StorageError};

use crate::saved::{Ballot, Base, LogEntry, SavedLog};
use crate::{RaftId, Topology};

pub(super) struct Store {
    /// The state after the last applied entry.
    pub applied: Base,
    pub ballot: Ballot,
    /// Index and term of the entry before `entries`.
    before: (u64, u64),
    entries: Vec<Entry>,
}

impl Store {
    pub fn new(log: SavedLog) -> Self {
        let SavedLog { base, ballot, entries } = log;
        let entries = entries.into_iter().map(Entry::from).collect();
        Self { before: (base.index, base.term), applied: base, ballot, entries }
    }

    pub fn restore(&mut self, base: Base) {
        self.before = (base.index, base.term);
        self.entries.clear();
        self.applied = base;
    }

    pub fn append(&mut self, entries: &[Entry]) {
        if let Some(first) = entries.first() {
            self.entries.truncate(self.position(first.index));
            self.entries.extend_from_slice(entries);
        }
    }

    /// How many applied entries are still kept.
    pub fn applied_len(&self) -> u64 {
        self.applied.index - self.before.0
    }

    /// Drops all but the last `keep` applied entries.
    pub fn compact(&mut self, keep: u64) {
        let count = self.applied_len().saturating_sub(keep) as usize;
        if let Some(last) = self.entries.drain(..count).next_back() {
            self.before = (last.index, last.term);
        }
    }

    pub fn unapplied(&self) -> &[Entry] {
        &self.entries[self.position(self.applied.index + 1)..]
    }

    /// `None` if some of the entries after `index` are no longer kept.
    pub fn after(&self, index: u64) -> Option<&[Entry]> {
        self.entries.get(index.checked_sub(self.before.0)? as usize..)
    }

    pub fn saved(&self) -> SavedLog {
        let entries = self.unapplied().iter().map(LogEntry::from).collect();
        SavedLog { base: self.applied.clone(), ballot: self.ballot, entries }
    }

    fn position(&self, index: u64) -> usize {
        (index - self.before.0 - 1) as usize
    }
}

/// The group as `node` needs to know it. Learners matter only to a leader, which adds them itself.
fn configuration(topology: &Topology, node: RaftId) -> ConfState {
    let learner = (!topology.voters.contains(&node)).then_some(node);
    ConfState::from((topology.voters.iter().copied(), learner))
}

impl Storage for Store {
    fn initial_state(&self) -> raft::Result<RaftState> {
        let Ballot { raft_id, term, vote, commit } = self.ballot;
        let hard_state = HardState { term, vote, commit, ..HardState::default() };
        Ok(RaftState::new(hard_state, configuration(&self.applied.topology, raft_id)))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.before.0 {
            return Err(StorageError::Compacted.into());
        }
        let range = self.entries.get(self.position(low)..self.position(high));
        let mut entries = range.ok_or(StorageError::Unavailable)?.to_vec();
        raft::util::limit_size(&mut entries, max_size.into());
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index.cmp(&self.before.0) {
            std::cmp::Ordering::Less => Err(StorageError::Compacted.into()),
            std::cmp::Ordering::Equal => Ok(self.before.1),
            std::cmp::Ordering::Greater => {
                Ok(self.entries.get(self.position(index)).ok_or(StorageError::Unavailable)?.term)
            }
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.before.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.before.0 + self.entries.len() as u64)
    }

    fn snapshot(&self, _: u64, to: u64) -> raft::Result<Snapshot> {
        let data = crate::encode(&self.applied).into();
        let mut snapshot = Snapshot { data, ..Snapshot::default() };
        let metadata = snapshot.mut_metadata();
        metadata.index = self.applied.index;
        metadata.term = self.applied.term;
        metadata.set_conf_state(configuration(&self.applied.topology, to));
        Ok(snapshot)
    }
}

impl From<LogEntry> for Entry {
    fn from(entry: LogEntry) -> Self {
        let LogEntry { index, term, changes_voters, data, context } = entry;
        let entry_type =
            if changes_voters { EntryType::EntryConfChangeV2 } else { EntryType::EntryNormal };
        Self {
            entry_type,
            index,
            term,
            data: data.into(),
            context: context.into(),
            ..Self::default()
        }
    }
}

impl From<&Entry> for LogEntry {
    fn from(entry: &Entry) -> Self {
        Self {
            index: entry.index,
            term: entry.term,
            changes_voters: entry.entry_type != EntryType::EntryNormal,
            data: entry.data.to_vec(),
            context: entry.context.to_vec(),
        }
    }
}
