//! WATCH: a flag that the write path raises when one of a client's chosen keys changes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use keelkv_store::DbId;
use keelkv_wire::{SlotId, key_slot};

use crate::listeners::estimate_listener_bytes;
use crate::spec::Flags;
use crate::{Ctx, Footprint, Session};

#[derive(Default)]
pub(crate) struct Watch {
    /// Raised under the lock of a watched key's slot.
    touched: Arc<AtomicBool>,
    keys: Vec<Watched>,
}

struct Watched {
    db: DbId,
    slot: SlotId,
    key: Box<[u8]>,
    existed: bool,
}

/// A watch, as its key knows it.
pub(crate) struct Watcher {
    touched: Arc<AtomicBool>,
    existed: bool,
}

impl Watcher {
    /// Whether it goes on watching. Removing a key that had already expired changes nothing.
    pub fn note_change(&self, removed: bool) -> bool {
        let harmless = removed && !self.existed;
        self.touched.fetch_or(!harmless, Relaxed);
        harmless
    }
}

impl Watch {
    pub fn widen(&self, mut footprint: Footprint) -> Footprint {
        self.keys.iter().for_each(|watched| footprint.add_slot(watched.slot));
        footprint
    }
}

impl Session {
    pub fn watched_keys(&self) -> usize {
        self.watch.as_ref().map_or(0, |watch| watch.keys.len())
    }
}

impl Ctx<'_> {
    /// The key's slot must be locked.
    pub fn watch(&mut self, key: &[u8]) {
        let (db, slot, existed) = (self.db.id(), key_slot(key), self.db.peek(key).is_some());
        let Watch { touched, keys } = &mut **self.session.watch.get_or_insert_default();
        if touched.load(Relaxed) {
            return;
        }
        let watchers = &mut self.db.listen(slot, db, key).watchers;
        if !watchers.iter().any(|watcher| Arc::ptr_eq(&watcher.touched, touched)) {
            watchers.push(Watcher { touched: touched.clone(), existed });
            keys.push(Watched { db, slot, key: key.into(), existed });
            self.session.client.add_state_bytes(estimate_listener_bytes(key));
        }
    }

    /// Ends the watch at once. Its keys forget it now, or later if their slots are busy.
    pub fn unwatch(&mut self) {
        if let Some(watch) = self.session.watch.take() {
            self.session.ended_watches.push(*watch);
            self.withdraw_ended_watches();
        }
    }

    /// False if some are left, because their slots are busy.
    pub(crate) fn withdraw_ended_watches(&mut self) -> bool {
        while let Some(watch) = self.session.ended_watches.last() {
            if !self.db.try_acquire(&watch.widen(Footprint::default())) {
                return false;
            }
            for Watched { db, slot, key, .. } in &watch.keys {
                self.db.slot_mut(*slot).unlisten(*db, key, |listeners| {
                    listeners.watchers.retain(|other| !Arc::ptr_eq(&other.touched, &watch.touched));
                });
                self.session.client.subtract_state_bytes(estimate_listener_bytes(key));
            }
            self.session.ended_watches.pop();
        }
        true
    }

    /// The slots of the watched keys must be locked.
    pub(crate) fn watched_keys_are_intact(&mut self) -> bool {
        let Some(watch) = self.session.watch.take() else { return true };
        // A key can change unseen by expiring, or on another node once its slot has left.
        let intact = watch.keys.iter().all(|watched| {
            let exists = self.db.with_database(watched.db, |db| db.peek(&watched.key).is_some());
            exists == watched.existed && self.route(&[watched.slot], Flags::READONLY).is_ok()
        });
        let intact = intact && !watch.touched.load(Relaxed);
        self.session.watch = Some(watch);
        intact
    }
}
