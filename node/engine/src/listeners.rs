//! The clients that want to know when a key of a slot changes.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use keelkv_store::DbId;
use keelkv_wire::SlotId;
use smallvec::SmallVec;

use crate::Db;
use crate::blocking::Waiter;
use crate::keyspace::Slot;
use crate::push::CachedKeys;
use crate::watch::Watcher;

/// Estimates the memory of one client's watch of `key`, or wait for it: the name in the client's
/// list and in the slot's table, and an entry in a table that may hold no other.
pub(crate) fn estimate_listener_bytes(key: &[u8]) -> usize {
    const ENTRY_BYTES: usize = 512;
    ENTRY_BYTES + 2 * keelkv_memory::get_allocation_size(key.len())
}

#[derive(Default)]
pub(crate) struct KeyListeners {
    /// In the order in which they blocked.
    pub waiters: VecDeque<Arc<Waiter>>,
    pub watchers: SmallVec<Watcher, 1>,
}

impl KeyListeners {
    fn is_empty(&self) -> bool {
        self.waiters.is_empty() && self.watchers.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct Listeners {
    databases: SmallVec<(DbId, ByKey), 1>,
    pub cached: CachedKeys,
}

type ByKey = HashMap<Box<[u8]>, KeyListeners>;

impl Listeners {
    #[inline]
    pub fn in_database(&mut self, db: DbId) -> Option<&mut ByKey> {
        self.databases.iter_mut().find(|(id, _)| *id == db).map(|(_, keys)| keys)
    }
}

impl Db<'_> {
    /// The slot must be locked.
    pub(crate) fn listen(&mut self, slot: SlotId, db: DbId, key: &[u8]) -> &mut KeyListeners {
        self.engine.keyspace.listened.set(slot, true);
        let slot = self.slot_mut(slot);
        if slot.listeners_in(db).is_none() {
            slot.listeners.get_or_insert_default().databases.push((db, HashMap::default()));
        }
        slot.listeners_in(db).expect("just added").entry(key.into()).or_default()
    }
}

impl Slot {
    #[inline]
    pub fn listeners_in(&mut self, db: DbId) -> Option<&mut ByKey> {
        self.listeners.as_mut()?.in_database(db)
    }

    #[inline]
    pub fn listeners_of(&mut self, db: DbId, key: &[u8]) -> Option<&mut KeyListeners> {
        self.listeners_in(db)?.get_mut(key)
    }

    /// Lets `leave` remove listeners of a key, and frees what that leaves empty.
    pub fn unlisten(&mut self, db: DbId, key: &[u8], leave: impl FnOnce(&mut KeyListeners)) {
        let Some(keys) = self.listeners_in(db) else { return };
        let Some(listeners) = keys.get_mut(key) else { return };
        leave(listeners);
        if listeners.is_empty() {
            keys.remove(key);
            self.drop_empty_listeners();
        }
    }

    pub fn drop_empty_listeners(&mut self) {
        self.listeners.take_if(|listeners| {
            listeners.databases.retain(|(_, keys)| !keys.is_empty());
            listeners.databases.is_empty() && listeners.cached.is_empty()
        });
    }
}
