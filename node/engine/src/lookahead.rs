//! Prefetches for requests that come one at a time, from many connections.
//!
//! Finding a key takes three cache misses in a row, and a system call waits for any that have begun.
//! So the keys of many connections are gathered first, and their misses overlap as a pipeline's do.

use std::cell::RefCell;

use keelkv_store::DbId;
use keelkv_types::{Item, KeyHash};
use keelkv_wire::{SlotId, key_slot};
use smallvec::SmallVec;

use crate::{Engine, WINDOW};

thread_local! {
    static EXPECTED: RefCell<Vec<(DbId, SlotId, KeyHash)>> = const { RefCell::new(Vec::new()) };
}

impl Engine {
    /// Says that a request will soon look for `key`. A wrong guess costs only time.
    #[inline]
    pub fn expect_key(&self, db: DbId, key: &[u8]) {
        let is_full = EXPECTED.with_borrow_mut(|keys| {
            keys.push((db, key_slot(key), KeyHash::of(key)));
            keys.len() == WINDOW
        });
        if is_full {
            self.prefetch_expected();
        }
    }

    /// Starts loading the keys that this thread has been told to expect since the last call.
    #[inline]
    pub fn prefetch_expected(&self) {
        EXPECTED.with_borrow_mut(|keys| {
            if !keys.is_empty() {
                self.prefetch_keys(keys);
                keys.clear();
            }
        });
    }

    fn prefetch_keys(&self, keys: &[(DbId, SlotId, KeyHash)]) {
        keys.iter().for_each(|&(_, slot, _)| self.keyspace.prefetch_slot(slot));
        let Some(_gate) = self.gate.try_share() else { return };
        // All are locked before any is used, since taking a lock waits for the misses before it.
        let lock = |&(db, slot, hash)| Some((self.keyspace.try_lock(slot)?, db, hash));
        let locked: SmallVec<_, WINDOW> = keys.iter().filter_map(lock).collect();
        let tables =
            locked.iter().filter_map(|(slot, db, hash)| Some((&slot.keys.get(*db)?.table, *hash)));
        tables.clone().for_each(|(table, hash)| table.prefetch_cells(hash));
        tables.filter_map(|(table, hash)| table.candidate(hash)).for_each(Item::prefetch);
    }
}
