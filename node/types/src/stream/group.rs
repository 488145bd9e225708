//! A consumer group: how far it has read, and what it has not acknowledged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Entries, StreamId};
use crate::UnixMs;

/// Estimates for memory accounting, with the trees' overhead.
const PENDING_BYTES: usize = 128;
const CONSUMER_BYTES: usize = 128;

/// An entry that was delivered and is not acknowledged.
#[derive(Clone, Debug)]
pub struct Pending {
    /// `None` once XNACK has released the entry.
    owner: Option<Arc<[u8]>>,
    pub delivered_at: UnixMs,
    pub deliveries: u64,
    /// Orders entries that were delivered or released in the same millisecond.
    turn: u64,
}

/// The longest idle come first. Released entries count as delivered at time 0, ahead of any other.
type Age = (UnixMs, u64);

impl Pending {
    pub fn owner(&self) -> Option<&[u8]> {
        self.owner.as_deref()
    }

    /// A released entry counts as idle for any time.
    pub fn is_idle_for(&self, millis: i64, now: UnixMs) -> bool {
        self.owner.is_none() || millis == 0 || now.saturating_sub(self.delivered_at) >= millis
    }

    fn age(&self) -> Age {
        if self.owner.is_some() { (self.delivered_at, self.turn | 1 << 63) } else { (0, self.turn) }
    }
}

#[derive(Clone, Debug)]
pub struct Consumer {
    name: Arc<[u8]>,
    /// When it last tried to read or claim.
    pub seen_at: UnixMs,
    /// When it last got an entry, or -1.
    pub active_at: UnixMs,
    pending: BTreeSet<StreamId>,
}

impl Consumer {
    pub fn name(&self) -> &[u8] {
        &self.name
    }

    pub fn pending(&self) -> &BTreeSet<StreamId> {
        &self.pending
    }
}

#[derive(Clone, Debug, Default)]
pub struct Group {
    pub last_id: StreamId,
    /// How many entries were added up to `last_id`, if that is known.
    pub entries_read: Option<u64>,
    pending: BTreeMap<StreamId, Pending>,
    consumers: BTreeMap<Arc<[u8]>, Consumer>,
    /// Kept only once a reader has asked for idle entries, as most groups never do.
    by_age: Option<BTreeMap<Age, StreamId>>,
    turns: u64,
    name_bytes: usize,
}

impl Group {
    pub fn new(last_id: StreamId, entries_read: Option<u64>) -> Self {
        Self { last_id, entries_read, ..Self::default() }
    }

    pub fn pending(&self) -> &BTreeMap<StreamId, Pending> {
        &self.pending
    }

    /// The pending entries without an owner, in the order of their release.
    pub fn released(&self) -> Vec<StreamId> {
        let mut released: Vec<_> =
            self.pending.iter().filter(|(_, pending)| pending.owner.is_none()).collect();
        released.sort_unstable_by_key(|(_, pending)| pending.turn);
        released.into_iter().map(|(id, _)| *id).collect()
    }

    /// In the order of their names.
    pub fn consumers(&self) -> impl ExactSizeIterator<Item = &Consumer> + Clone {
        self.consumers.values()
    }

    pub fn consumer(&self, name: &[u8]) -> Option<&Consumer> {
        self.consumers.get(name)
    }

    pub fn consumer_mut(&mut self, name: &[u8]) -> Option<&mut Consumer> {
        self.consumers.get_mut(name)
    }

    /// Returns false if the name is taken.
    pub fn add_consumer(&mut self, name: &[u8], seen_at: UnixMs, active_at: UnixMs) -> bool {
        if self.consumers.contains_key(name) {
            return false;
        }
        let consumer = Consumer { name: name.into(), seen_at, active_at, pending: BTreeSet::new() };
        self.consumers.insert(consumer.name.clone(), consumer);
        self.name_bytes += name.len();
        true
    }

    /// Drops the consumer's pending entries too, and returns their number.
    pub fn remove_consumer(&mut self, name: &[u8]) -> Option<usize> {
        let consumer = self.consumers.remove(name)?;
        self.name_bytes -= name.len();
        for &id in &consumer.pending {
            self.acknowledge(id);
        }
        Some(consumer.pending.len())
    }

    /// Makes an entry pending for a consumer of this group or, without one, for whoever claims it.
    pub fn assign(
        &mut self,
        id: StreamId,
        owner: Option<&[u8]>,
        delivered_at: UnixMs,
        deliveries: u64,
    ) {
        if owner.is_none() {
            crate::rarities::RELEASED_ENTRIES.note();
        }
        self.place(id, owner, delivered_at, deliveries);
    }

    pub(super) fn place(
        &mut self,
        id: StreamId,
        owner: Option<&[u8]>,
        delivered_at: UnixMs,
        deliveries: u64,
    ) {
        let owner = owner.and_then(|name| self.consumers.get_mut(name));
        let mut already_owned = false;
        let owner = owner.map(|consumer| {
            already_owned = !consumer.pending.insert(id);
            consumer.name.clone()
        });
        self.turns += 1;
        let pending = Pending { owner, delivered_at, deliveries, turn: self.turns };
        if let Some(by_age) = &mut self.by_age {
            by_age.insert(pending.age(), id);
        }
        if let Some(mut old) = self.pending.insert(id, pending) {
            self.unindex(&old);
            if !already_owned {
                self.disown(id, old.owner.take());
            }
        }
    }

    /// Returns whether the entry was pending.
    pub fn acknowledge(&mut self, id: StreamId) -> bool {
        let Some(old) = self.pending.remove(&id) else { return false };
        self.unindex(&old);
        self.disown(id, old.owner);
        true
    }

    /// The pending entries that were delivered by `time`, longest idle first.
    pub fn idle_since(&mut self, time: UnixMs) -> impl Iterator<Item = StreamId> {
        let by_age = self.by_age.get_or_insert_with(|| {
            self.pending.iter().map(|(id, pending)| (pending.age(), *id)).collect()
        });
        by_age.range(..=(time, u64::MAX)).map(|(_, id)| *id)
    }

    /// Of the pending entries that still exist, when the one idle the longest was delivered.
    pub fn oldest_delivery(&self, entries: &Entries) -> Option<UnixMs> {
        let exists = |id: &StreamId| entries.get(*id).is_some();
        match &self.by_age {
            Some(by_age) => by_age.iter().find(|(_, id)| exists(id)).map(|(age, _)| age.0),
            None => self.pending.iter().filter(|(id, _)| exists(id)).map(|(_, p)| p.age().0).min(),
        }
    }

    /// Moves the group past `id`, the first entry that it had not read.
    #[inline]
    pub fn advance(&mut self, id: StreamId, entries: &Entries) {
        match self.entries_read {
            Some(read)
                if self.last_id >= entries.first_id() && !entries.has_gap_from(self.last_id) =>
            {
                self.entries_read = Some(read.wrapping_add(1));
            }
            _ if entries.counters.entries_added > 0 => {
                self.entries_read = entries.added_through(id);
            }
            _ => {}
        }
        self.last_id = id;
    }

    /// How many entries the group has yet to read, unless deletions hide that.
    pub fn lag(&self, entries: &Entries) -> Option<i64> {
        let (first, counters) = (entries.first_id(), entries.counters);
        if counters.entries_added == 0 || entries.is_empty() {
            return Some(0);
        }
        if self.last_id < first && counters.max_deleted_id < first {
            return Some(entries.len() as i64);
        }
        let counted = self.entries_read.filter(|_| !entries.has_gap_from(self.last_id));
        let read = counted.or_else(|| entries.added_through(self.last_id))?;
        Some(counters.entries_added.wrapping_sub(read) as i64)
    }

    pub(super) fn memory_bytes(&self) -> usize {
        size_of::<Self>()
            + self.pending.len() * PENDING_BYTES
            + self.consumers.len() * CONSUMER_BYTES
            + self.name_bytes
    }

    fn unindex(&mut self, pending: &Pending) {
        if let Some(by_age) = &mut self.by_age {
            by_age.remove(&pending.age());
        }
    }

    fn disown(&mut self, id: StreamId, owner: Option<Arc<[u8]>>) {
        if let Some(consumer) = owner.and_then(|name| self.consumers.get_mut(&name)) {
            consumer.pending.remove(&id);
        }
    }
}
