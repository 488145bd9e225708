//! Removes expired keys that nobody asks for.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use keelkv_store::DbId;
use keelkv_types::UnixMs;
use keelkv_wire::{Reply, SLOTS, SlotId};
use parking_lot::Mutex;

use crate::{Db, Engine, Session};

/// How far the current pass over the slots has got.
#[derive(Default)]
pub(crate) struct Sweep {
    cursor: Mutex<Cursor>,
    paused: AtomicBool,
}

#[derive(Default)]
struct Cursor {
    slot: usize,
    /// An index into the slot's databases.
    database: usize,
    segment: usize,
}

impl Engine {
    /// Expires what is due in one segment of one slot. Returns false at the end of a pass.
    pub fn sweep_expired(&self) -> bool {
        let mut cursor = self.sweep.cursor.lock();
        let (mut session, mut reply) = (Session::default(), Reply::default());
        let now = self.clock.now();
        let is_due = |&slot: &usize| self.keyspace.due[slot].load(Relaxed) < now;
        let Some(slot) =
            (cursor.slot..SLOTS).find(is_due).filter(|_| !self.sweep.paused.load(Relaxed))
        else {
            *cursor = Cursor::default();
            return false;
        };
        if slot != cursor.slot {
            *cursor = Cursor { slot, ..Cursor::default() };
        }
        let mut batch = self.batch(&mut session, &mut reply);
        let db = batch.db();
        if db.acquire_slot(slot as SlotId).is_err() || !db.may_expire() {
            return false;
        }
        // A segment forgets the expired keys that a sweep visits, and a migration's are not deleted.
        if db.is_in_custody(slot as SlotId) || !db.sweep_segment(&mut cursor) {
            *cursor = Cursor { slot: slot + 1, ..Cursor::default() };
        }
        batch.end_command();
        true
    }

    pub fn set_active_expiry(&self, enabled: bool) {
        self.sweep.paused.store(!enabled, Relaxed);
    }
}

impl Db<'_> {
    /// False once the slot has no further segment with anything due.
    fn sweep_segment(&mut self, cursor: &mut Cursor) -> bool {
        let (now, slot, keyspace) = (self.now(), cursor.slot as SlotId, &self.engine.keyspace);
        let mut due: Vec<Box<[u8]>> = Vec::new();
        let keys = &mut self.slot_mut(slot).keys;
        let swept: Option<DbId> = keys.databases().skip(cursor.database).find_map(|(db, keys)| {
            let next = keys.table.sweep(cursor.segment, now, |item| due.push(item.key().into()));
            cursor.segment = next.unwrap_or(0);
            cursor.database += usize::from(next.is_none());
            next.map(|_| db)
        });
        let Some(db) = swept else {
            let earliest = keys.databases().map(|(_, keys)| keys.table.due()).min();
            keyspace.due[cursor.slot].store(earliest.unwrap_or(UnixMs::MAX), Relaxed);
            return false;
        };
        self.select(db);
        let mut unfinished = false;
        for key in due {
            unfinished |= self.sweep_key(slot, &key);
            self.records.end_unit();
        }
        // A large hash takes many steps, which must not each wait for another pass.
        cursor.segment -= usize::from(unfinished);
        true
    }
}
