//! Work on a whole database or slot. A command that walks a database has `Scope::Keyspace`.

use keelkv_store::{DbId, free};
use keelkv_types::Item;
use keelkv_types::table::END;
use keelkv_wire::{SLOTS, SlotId};
use smallvec::SmallVec;
use std::ops::{Range, RangeInclusive};
use std::sync::atomic::Ordering::Relaxed;

use super::Db;
use crate::{DbSize, Footprint, Result, Routes};

/// A scan's cursor is a slot in these low bits, under a position in the slot's table.
const SLOT_BITS: u32 = SLOTS.ilog2();

impl Db<'_> {
    /// The size of the selected database, with keys that have expired but are not yet removed.
    pub fn size(&mut self) -> DbSize {
        self.saw_all_slots = true;
        self.engine.db_size(self.id) + self.growth
    }

    /// As [`Self::size`], counting only the keys outside hidden slots. A command that `is_nested`
    /// keeps its locks; any other may stall, and must not have looked at a key.
    pub fn count_visible_keys(&mut self, is_nested: bool) -> Result<i64> {
        let mut hidden_slots = self.find_hidden_slots();
        let total = loop {
            let footprint = Footprint { slots: hidden_slots, whole_keyspace: false };
            if is_nested {
                self.extend_locks(&footprint)?
            } else {
                self.acquire(&footprint)?
            }
            let total = self.size().keys;
            // A migration may have added keys to a further slot before `total` was read.
            hidden_slots = self.find_hidden_slots();
            if self.gate.is_exclusive()
                || hidden_slots.iter().all(|&slot| self.locks.find(slot).is_some())
            {
                break total;
            }
        };
        let summary = self.engine.keyspace.database(self.id);
        let count_hidden = |slot| {
            let count = self.count_in_slot(slot);
            summary.set_occupied(slot, count > 0);
            count as i64
        };
        Ok(total - hidden_slots.into_iter().map(count_hidden).sum::<i64>())
    }

    /// The hidden slots that may have keys in the selected database.
    fn find_hidden_slots(&self) -> SmallVec<SlotId, 8> {
        let summary = self.engine.keyspace.database(self.id);
        let ranges = self.routes().into_iter().flat_map(Routes::hidden_ranges);
        let list_occupied = |range: Range<usize>| {
            summary.occupied(range.start).take_while(move |&slot| usize::from(slot) < range.end)
        };
        ranges.flat_map(list_occupied).collect()
    }

    /// Visits about `count` items from `cursor` on, and returns the next cursor: 0 at the end.
    /// A key that is there throughout a scan is visited once. Expired keys are deleted instead.
    pub fn scan(&mut self, cursor: u64, count: usize, visit: impl FnMut(&Item)) -> u64 {
        self.scan_range(0..=SLOTS as SlotId - 1, true, cursor, count, visit)
    }

    /// As [`Self::scan`], for the keys in those of `slots` that are not hidden.
    pub fn scan_slots(
        &mut self,
        slots: RangeInclusive<SlotId>,
        cursor: u64,
        count: usize,
        visit: impl FnMut(&Item),
    ) -> u64 {
        self.scan_range(slots, false, cursor, count, visit)
    }

    fn scan_range(
        &mut self,
        slots: RangeInclusive<SlotId>,
        includes_hidden: bool,
        cursor: u64,
        count: usize,
        mut visit: impl FnMut(&Item),
    ) -> u64 {
        self.saw_all_slots = true;
        let (first_slot, mut budget) = (cursor as usize % SLOTS, count.max(1));
        let summary = self.engine.keyspace.database(self.id);
        let occupied = summary.occupied(first_slot.max(usize::from(*slots.start())));
        for slot in occupied.take_while(|slot| slot <= slots.end()) {
            if !includes_hidden && self.is_slot_hidden(slot) {
                continue;
            }
            if budget == 0 {
                return slot.into();
            }
            let from = if usize::from(slot) == first_slot { cursor >> SLOT_BITS } else { 0 };
            let (next, visited) = self.scan_slot(slot, from, budget, &mut visit);
            if next < END {
                return next << SLOT_BITS | u64::from(slot);
            }
            budget = budget.saturating_sub(visited);
        }
        0
    }

    pub fn random_key(&mut self) -> Option<Vec<u8>> {
        self.saw_all_slots = true;
        let (id, summary) = (self.id, self.engine.keyspace.database(self.id));
        let (mut rng, mut hidden) = (fastrand::Rng::new(), 0);
        loop {
            // In a large database a random slot has keys, or one soon after it.
            let mut slot = if self.size().keys > SLOTS as i64 / 4 && hidden == 0 {
                summary.occupied(rng.usize(..SLOTS)).chain(summary.occupied(0)).next()?
            } else {
                summary.random_occupied(&mut rng)?
            };
            if self.is_slot_hidden(slot) {
                let visible = summary.occupied(0).filter(|&slot| !self.is_slot_hidden(slot));
                slot = rng.choice(Vec::from_iter(visible))?;
            }
            let pick = |slot: &mut crate::keyspace::Slot| {
                Some(slot.keys.get(id)?.table.random(&mut rng)?.key().to_vec())
            };
            let Some(key) = self.locks.visit(slot, pick) else {
                summary.set_occupied(slot, false);
                continue;
            };
            // Where expired keys are only hidden, all may be expired.
            hidden += usize::from(!self.may_expire());
            if self.peek(&key).is_some() || hidden > 100 {
                return Some(key);
            }
        }
    }

    /// How many keys of the selected database a slot holds. The slot must have been acquired.
    pub fn count_in_slot(&mut self, slot: SlotId) -> usize {
        let held = self.held_index(slot);
        self.table(held).map_or(0, |table| table.len())
    }

    /// The items of the selected database in a slot that has been acquired, expired or not.
    pub fn items_in_slot(&mut self, slot: SlotId) -> impl Iterator<Item = &Item> {
        let held = self.held_index(slot);
        self.table(held).into_iter().flat_map(|table| table.iter())
    }

    /// Empties a database. Its memory is freed in the background, unless `wait` is set.
    pub fn flush(&mut self, id: DbId, wait: bool) {
        self.publish_growth();
        let summary = self.engine.keyspace.database(id);
        self.engine.keyspace.flushes.fetch_add(1, Relaxed);
        let mut garbage = Vec::new();
        for slot in summary.occupied(0) {
            self.announce_all(slot, id);
            garbage.extend(self.locks.visit(slot, |slot| slot.keys.flush(id)));
            summary.set_occupied(slot, false);
        }
        self.invalidate_all();
        let size = summary.size();
        summary.add(DbSize::default() - size);
        self.counters.changes.add(size.keys as u64);
        (self.running.changed, self.wrote_all_slots) = (true, true);
        if !wait && !garbage.is_empty() {
            free::objects_in_background(garbage, size.keys as u64);
        }
    }

    pub fn swap(&mut self, a: DbId, b: DbId) {
        self.publish_growth();
        let keyspace = &self.engine.keyspace;
        let listened: Vec<_> = keyspace.listened.starting_at(0).collect();
        let announce = |db: &mut Self| {
            listened
                .iter()
                .for_each(|&slot| [a, b].into_iter().for_each(|id| db.announce_all(slot, id)));
        };
        announce(self);
        keyspace.swap(a, b, self.locks.held.iter_mut().map(|held| &mut *held.slot));
        announce(self);
        for id in listened {
            self.locks.visit(id, |slot| keyspace.listened.set(id, slot.listeners.is_some()));
        }
        self.invalidate_all();
        self.note_change();
        self.wrote_all_slots = true;
    }

    /// Empties everything for the start of another log, whose offsets may be lower.
    pub(crate) fn reset(&mut self) {
        (0..self.engine.databases()).for_each(|id| self.flush(id, false));
        (0..SLOTS as SlotId).for_each(|slot| self.locks.visit(slot, |slot| slot.last_write = 0));
        self.engine.keyspace.last_flush.store(0, Relaxed);
    }

    /// Returns the next position, and how many items were looked at.
    fn scan_slot(
        &mut self,
        slot: SlotId,
        from: u64,
        count: usize,
        visit: &mut impl FnMut(&Item),
    ) -> (u64, usize) {
        let (id, now, mut visited, mut expired) = (self.id, self.now, 0, Vec::new());
        let next = self.locks.visit(slot, |slot| {
            let table = &slot.keys.get(id).filter(|keys| !keys.table.is_empty())?.table;
            Some(table.scan(from, count, |item| {
                visited += 1;
                match item.deadline() {
                    Some(deadline) if deadline < now => expired.push(item.key().to_vec()),
                    _ => visit(item),
                }
            }))
        });
        if next.is_none() {
            self.engine.keyspace.database(id).set_occupied(slot, false);
        }
        if self.may_expire() {
            expired.iter().for_each(|key| self.expire_due(slot, key, []));
        }
        (next.unwrap_or(END), visited)
    }
}
