//! Goes round all keys, a few at a time. Tables are in hash order, so any stretch is a fair sample.

use keelkv_store::DbId;
use keelkv_types::ItemTable;
use keelkv_types::table::{END, Position};
use keelkv_wire::{SLOTS, SlotId};

use crate::Db;

#[derive(Clone, Copy, Default)]
pub(super) struct Hand {
    db: DbId,
    slot: usize,
    position: Position,
}

pub(super) enum Step {
    /// It has passed this many items, or an empty slot, which counts as one.
    Passed(usize),
    /// It has skipped a slot that stayed locked.
    Busy,
    /// It is back at the start.
    Round,
}

impl Hand {
    /// Shows `prefetch` the table that is so many slots ahead. With a few keys in each, the hand
    /// would otherwise wait for memory twice in every slot.
    #[inline]
    pub fn look_ahead(&self, db: &Db<'_>, slots: usize, prefetch: impl FnOnce(&ItemTable)) {
        let slot = ((self.slot + slots) % SLOTS) as SlotId;
        if self.position == 0
            && let Some(held) = db.engine.keyspace.try_lock(slot)
            && let Some(keys) = held.keys.get(self.db)
        {
            prefetch(&keys.table);
        }
    }

    /// Lets `visit` go on in the table of a slot that is `wanted`. It returns how many items it
    /// has passed, and where to go on: [`END`] after the last. The batch must hold the gate and no slot.
    pub fn step(
        &mut self,
        db: &Db<'_>,
        wanted: impl Fn(SlotId) -> bool,
        visit: impl FnOnce(DbId, SlotId, &mut ItemTable, Position) -> (usize, Position),
    ) -> Step {
        let keyspace = &db.engine.keyspace;
        let slot = loop {
            let summary = keyspace.database(self.db);
            if summary.size().keys > 0
                && let Some(slot) = summary.occupied(self.slot).find(|&slot| wanted(slot))
            {
                break slot;
            }
            *self = Self { db: (self.db + 1) % keyspace.databases(), ..Self::default() };
            if self.db == 0 {
                return Step::Round;
            }
        };
        let (id, from) = (self.db, if usize::from(slot) == self.slot { self.position } else { 0 });
        (self.slot, self.position) = (usize::from(slot) + 1, 0);
        let Some(mut held) = keyspace.lock_within(slot, db.patience(None)) else {
            return Step::Busy;
        };
        let table = &mut held.keys.get_mut(id).table;
        if table.is_empty() {
            keyspace.database(id).set_occupied(slot, false);
            return Step::Passed(1);
        }
        let (passed, next) = visit(id, slot, table, from);
        if next < END {
            (self.slot, self.position) = (slot.into(), next);
        }
        Step::Passed(passed.max(1))
    }
}
