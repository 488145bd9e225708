//! The slots with their locks, and what is known about them without locking any.

use std::ops::{Add, Sub};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI64, AtomicU16, AtomicU64};
use std::time::Duration;

use keelkv_store::{DbId, SlotKeys};
use keelkv_types::prefetch::prefetch;
use keelkv_types::{Item, UnixMs};
use keelkv_wire::{SLOTS, SlotId};
use parking_lot::{Mutex, MutexGuard};

use crate::Offset;
use crate::listeners::Listeners;
use crate::slot_set::SlotSet;
use crate::swaps::{Numbering, Swaps};

#[derive(Default)]
pub(crate) struct Slot {
    pub keys: SlotKeys,
    /// Whoever looks at the slot has seen the log up to here.
    pub last_write: Offset,
    pub listeners: Option<Box<Listeners>>,
    pub numbering: Numbering,
}

#[derive(Default)]
#[repr(align(64))]
pub(crate) struct SlotCell {
    lock: Mutex<Slot>,
    /// Where the lock's holder keeps its guard, so that it can find it again at once.
    pub guard_index: AtomicU16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DbSize {
    pub keys: i64,
    /// The keys that have a deadline.
    pub volatile: i64,
    /// The sum of their deadlines. Only differences matter, so it may wrap.
    deadlines: i64,
}

impl DbSize {
    /// What one key adds; nothing if it is missing.
    #[inline]
    pub(crate) fn of(item: Option<&Item>) -> Self {
        /// A deadline after the year 2109 counts as one in it, so that the mean cannot overflow.
        const LATEST: UnixMs = 1 << 42;
        let deadline = item.and_then(Item::deadline);
        let deadlines = deadline.map_or(0, |deadline| deadline.clamp(0, LATEST));
        Self { keys: item.is_some().into(), volatile: deadline.is_some().into(), deadlines }
    }

    /// In milliseconds, over the keys that have a deadline.
    pub fn mean_ttl(self, now: UnixMs) -> i64 {
        (self.deadlines.wrapping_sub(now.wrapping_mul(self.volatile)) / self.volatile.max(1)).max(0)
    }
}

impl Add for DbSize {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        let deadlines = self.deadlines.wrapping_add(other.deadlines);
        Self { keys: self.keys + other.keys, volatile: self.volatile + other.volatile, deadlines }
    }
}

impl Sub for DbSize {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        let deadlines = self.deadlines.wrapping_sub(other.deadlines);
        Self { keys: self.keys - other.keys, volatile: self.volatile - other.volatile, deadlines }
    }
}

#[derive(Default)]
pub(crate) struct DbSummary {
    keys: AtomicI64,
    volatile: AtomicI64,
    deadlines: AtomicI64,
    /// The slots that may hold keys, so that a small database is quick to walk.
    occupied: SlotSet,
}

impl DbSummary {
    pub fn size(&self) -> DbSize {
        DbSize {
            keys: self.keys.load(Acquire),
            volatile: self.volatile.load(Relaxed),
            deadlines: self.deadlines.load(Relaxed),
        }
    }

    pub fn add(&self, change: DbSize) {
        // Whoever reads the new count also finds the keys' slots in `occupied`.
        self.keys.fetch_add(change.keys, Release);
        if (change.volatile, change.deadlines) != (0, 0) {
            self.volatile.fetch_add(change.volatile, Relaxed);
            self.deadlines.fetch_add(change.deadlines, Relaxed);
        }
    }

    /// The caller holds the slot's lock.
    #[inline]
    pub fn set_occupied(&self, slot: SlotId, occupied: bool) {
        self.occupied.set(slot, occupied);
    }

    /// The slots from `first` on that may hold keys.
    pub fn occupied(&self, first: usize) -> impl Iterator<Item = SlotId> {
        self.occupied.starting_at(first)
    }

    /// Each of [`Self::occupied`] is as likely as any other.
    pub fn random_occupied(&self, rng: &mut fastrand::Rng) -> Option<SlotId> {
        self.occupied.random(rng)
    }
}

pub(crate) struct Keyspace {
    slots: Box<[SlotCell]>,
    /// For each slot, a time before which nothing in it expires.
    pub due: Box<[AtomicI64]>,
    databases: Box<[DbSummary]>,
    swaps: Swaps,
    /// The slots in which a client may watch a key or wait for one.
    pub listened: Box<SlotSet>,
    /// The latest write to all slots at once, which no slot records.
    pub last_flush: AtomicU64,
    pub flushes: AtomicU64,
}

impl Keyspace {
    pub fn new(databases: DbId) -> Self {
        Self {
            slots: (0..SLOTS).map(|_| SlotCell::default()).collect(),
            due: (0..SLOTS).map(|_| AtomicI64::new(UnixMs::MAX)).collect(),
            databases: (0..databases).map(|_| DbSummary::default()).collect(),
            swaps: Swaps::default(),
            listened: Box::default(),
            last_flush: AtomicU64::new(0),
            flushes: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn slot(&self, slot: SlotId) -> &SlotCell {
        &self.slots[usize::from(slot)]
    }

    pub fn lock(&self, slot: SlotId) -> MutexGuard<'_, Slot> {
        self.settled(self.slot(slot).lock.lock())
    }

    #[inline(always)]
    pub fn try_lock(&self, slot: SlotId) -> Option<MutexGuard<'_, Slot>> {
        Some(self.settled(self.slot(slot).lock.try_lock()?))
    }

    pub fn lock_within(&self, slot: SlotId, patience: Duration) -> Option<MutexGuard<'_, Slot>> {
        self.try_lock(slot)
            .or_else(|| Some(self.settled(self.slot(slot).lock.try_lock_for(patience)?)))
    }

    #[inline(always)]
    fn settled<'a>(&self, mut slot: MutexGuard<'a, Slot>) -> MutexGuard<'a, Slot> {
        self.swaps.settle(&mut slot);
        slot
    }

    /// The caller has the whole keyspace, and `held` are the slots that it has locked.
    pub fn swap<'a>(&self, a: DbId, b: DbId, held: impl Iterator<Item = &'a mut Slot>) {
        self.swaps.add(a, b);
        held.for_each(|slot| self.swaps.settle(slot));
        let [a, b] = [a, b].map(|db| self.database(db));
        let difference = b.size() - a.size();
        a.add(difference);
        b.add(DbSize::default() - difference);
        a.occupied.swap(&b.occupied);
    }

    #[inline]
    pub fn prefetch_slot(&self, slot: SlotId) {
        let cell = std::ptr::from_ref(self.slot(slot)).cast::<u8>();
        prefetch(cell);
        prefetch(cell.wrapping_add(64));
    }

    #[inline]
    pub fn database(&self, db: DbId) -> &DbSummary {
        &self.databases[usize::from(db)]
    }

    pub fn databases(&self) -> DbId {
        self.databases.len() as DbId
    }

    /// The caller holds the slot's lock.
    #[inline]
    pub fn note_due(&self, slot: SlotId, due: UnixMs) {
        let earliest = &self.due[usize::from(slot)];
        if due < earliest.load(Relaxed) {
            earliest.store(due, Relaxed);
        }
    }
}
