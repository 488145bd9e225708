//! Looking keys up. Expired keys are deleted here, or hidden where they may not be.

use keelkv_types::table::Place;
use keelkv_types::{Item, ItemTable, Type};
use keelkv_wire::SlotId;
use smallvec::SmallVec;

use super::{Db, Located};
use crate::{Error, Event, Origin, Result, WINDOW};

impl Db<'_> {
    /// The key's value, for a command that reads it. This counts as a hit or a miss, and as a use.
    #[inline(always)]
    pub fn read<T: Type>(&mut self, key: &[u8]) -> Result<Option<T::Ref<'_>>> {
        view::<T>(self.read_item(key))
    }

    /// As [`Self::read`], for several keys at once.
    pub fn read_many<T: Type>(&mut self, keys: &[&[u8]]) -> Result<Vec<Option<T::Ref<'_>>>> {
        self.read_items(keys).map(view::<T>).collect()
    }

    /// As [`Self::read`], for any type.
    #[inline(always)]
    pub fn read_item(&mut self, key: &[u8]) -> Option<&Item> {
        let (held, place) = self.count_lookup(key)?;
        let (now, touches, policy) = (self.now, self.touches, self.settings.memory.policy);
        let item = self.table_mut(held).at_mut(place)?;
        if touches {
            policy.note_read(item, now);
        }
        Some(item)
    }

    pub fn read_items(&mut self, keys: &[&[u8]]) -> impl ExactSizeIterator<Item = Option<&Item>> {
        // Expiring a later key can move an earlier one, so nothing is held on to until the end.
        let found: SmallVec<_, 8> =
            keys.iter().map(|key| self.read_item(key).is_some().then_some(*key)).collect();
        let db = &*self;
        let items: Vec<_> = found.into_iter().map(|key| db.stored(key?)).collect();
        items.into_iter()
    }

    /// As [`Self::read_item`] without counting as a use: for TYPE, TTL, EXISTS and OBJECT.
    #[inline]
    pub fn inspect(&mut self, key: &[u8]) -> Option<&Item> {
        let (held, place) = self.count_lookup(key)?;
        self.table_mut(held).at(place)
    }

    /// The key's item, for a command that is deciding what to write. This counts as nothing.
    #[inline]
    pub fn peek(&mut self, key: &[u8]) -> Option<&Item> {
        let (held, place) = self.find_live(key)?;
        self.table_mut(held).at(place)
    }

    #[inline]
    pub fn peek_as<T: Type>(&mut self, key: &[u8]) -> Result<Option<T::Ref<'_>>> {
        view::<T>(self.peek(key))
    }

    /// Starts loading the items of up to [`WINDOW`] keys that are about to be used.
    pub fn prefetch<'k>(&mut self, keys: impl IntoIterator<Item = &'k [u8]>) {
        if !self.planned(self.running.other_keys).is_empty() {
            return; // the batch has done it
        }
        let mut keys: SmallVec<_, 16> =
            keys.into_iter().take(WINDOW).map(|key| self.locate(key)).collect();
        keys.iter().for_each(|key| self.prefetch_slot(key.slot));
        self.prefetch_cells(keys.iter_mut());
        keys.iter_mut().filter_map(|key| self.guess(key)).for_each(Item::prefetch);
    }

    #[inline]
    pub(crate) fn prefetch_slot(&self, slot: SlotId) {
        self.engine.keyspace.prefetch_slot(slot);
    }

    /// Locks the keys' slots where that needs no waiting. Each pass reads only what the one
    /// before it has asked for, so the cache misses of all the keys overlap.
    #[inline]
    pub(crate) fn prefetch_cells<'k>(&mut self, keys: impl Iterator<Item = &'k mut Located>) {
        if !self.try_enter() {
            return;
        }
        self.locks.held.reserve(WINDOW);
        for key in keys {
            let Some(held) = self.locks.try_lock(key.slot) else { continue };
            key.held = held as u32;
            self.table(held).inspect(|table| table.prefetch_cells(key.hash));
        }
    }

    /// The item that the key probably has, if prefetching has locked its slot.
    #[inline(always)]
    pub(crate) fn guess(&self, key: &mut Located) -> Option<&Item> {
        let table = &self.locks.hinted(key)?.slot.keys.get(self.id)?.table;
        let (place, item) = table.guess(key.hash)?;
        key.guess = place;
        Some(item)
    }

    /// The item of a key whose slot has been used, expired or not.
    fn stored(&self, key: &[u8]) -> Option<&Item> {
        let located = self.locate(key);
        let table = self.table(self.locks.find(located.slot)?)?;
        table.at(table.find(located.hash, key))
    }

    #[inline(always)]
    fn count_lookup(&mut self, key: &[u8]) -> Option<(usize, Place)> {
        let found = self.find_live(key);
        if found.is_some() {
            self.counters.hits.add(1);
        } else {
            self.counters.misses.add(1);
            if self.settings.memory.policy.weighs_reuse() {
                self.engine.eviction.evicted.note_missed(self.locate(key).hash);
            }
            self.notify(Event::MISS, key);
        }
        found
    }

    #[inline(always)]
    fn find_live(&mut self, key: &[u8]) -> Option<(usize, Place)> {
        let located = self.locate(key);
        let held = self.held_for(&located);
        let (place, item) = self.table(held)?.find_from(located.guess, located.hash, key);
        if self.is_due(item?) {
            return self.find_after_expiry(held, key);
        }
        Some((held, place))
    }

    #[cold]
    fn find_after_expiry(&mut self, held: usize, key: &[u8]) -> Option<(usize, Place)> {
        let located = self.locate(key);
        if self.may_expire_on_lookup() {
            self.expire_due(located.slot, key, []);
        }
        let table = self.table(held)?;
        let place = table.find(located.hash, key);
        (!self.is_expired(table.at(place)?)).then_some((held, place))
    }

    /// Whether the key, or a part of its value, has expired.
    #[inline]
    pub(super) fn is_due(&self, item: &Item) -> bool {
        item.due().is_some_and(|due| due < self.now) && self.origin == Origin::Client
    }

    #[inline]
    pub(super) fn is_expired(&self, item: &Item) -> bool {
        item.deadline().is_some_and(|deadline| deadline < self.now) && self.origin == Origin::Client
    }

    #[inline]
    pub(super) fn table(&self, held: usize) -> Option<&ItemTable> {
        Some(&self.locks.held[held].slot.keys.get(self.id)?.table)
    }

    #[inline]
    pub(super) fn table_mut(&mut self, held: usize) -> &mut ItemTable {
        &mut self.locks.held[held].slot.keys.get_mut(self.id).table
    }
}

#[inline]
pub(crate) fn view<T: Type>(item: Option<&Item>) -> Result<Option<T::Ref<'_>>> {
    match item {
        Some(item) if item.kind() != T::KIND => Err(Error::WRONG_TYPE),
        item => Ok(item.map(T::view)),
    }
}
