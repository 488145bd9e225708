//! The keyspace as it was at one log offset, read while commands go on.
//!
//! A big value is never read with its slot locked. The snapshot takes a share of it instead; see
//! [`Item::share`].

use std::sync::Arc;
use std::time::Duration;

use keelkv_store::{DbId, Lane};
use keelkv_types::Item;
use keelkv_wire::{SLOTS, SlotId};

use crate::Engine;

/// A value that takes more memory is big.
pub(crate) const BIG_BYTES: usize = 64 << 10;

/// Takes the items that a writer saves before it changes them.
pub trait Sink: Send + Sync {
    /// Called on the writer's thread, with the item's slot locked.
    fn save(&self, db: DbId, item: &Item);
    /// As [`Self::save`], for a share of a big value, which should be read later.
    fn keep(&self, db: DbId, item: Item) {
        self.save(db, &item);
    }
    /// Whether writers should wait for the snapshot's reader to catch up.
    fn is_congested(&self) -> bool;
}

#[cold]
pub(crate) fn rescue(sink: &dyn Sink, db: DbId, item: &mut Item) {
    if item.memory_bytes() > BIG_BYTES { sink.keep(db, item.share()) } else { sink.save(db, item) }
}

/// Each key that existed at the start goes exactly once to the sink or to [`Snapshot::walk`],
/// expired or not. Dropping an unfinished snapshot still takes a pass over the keys.
pub struct Snapshot {
    engine: Arc<Engine>,
    lane: Lane,
    slot: usize,
}

impl Engine {
    /// Starts a snapshot of the slots that `covers` accepts, or returns `None` while four others
    /// are running. `at_barrier` runs at its point in the log, with no command running; so this
    /// must not be called from a command.
    pub fn snapshot<T>(
        self: &Arc<Self>,
        sink: Arc<dyn Sink>,
        covers: impl Fn(SlotId) -> bool,
        at_barrier: impl FnOnce() -> T,
    ) -> Option<(Snapshot, T)> {
        let mut regime = self.gate.take();
        let lane = regime.sinks.iter().position(Option::is_none)?;
        regime.change(|regime| regime.sinks[lane] = Some(sink));
        for slot in (0..SLOTS as SlotId).filter(|&slot| covers(slot)) {
            self.keyspace.lock(slot).keys.begin_walk(lane);
        }
        Some((Snapshot { engine: self.clone(), lane, slot: 0 }, at_barrier()))
    }

    /// Waits, after a batch that saved items, until every snapshot can take more.
    pub async fn snapshots_ready(&self) {
        let congested = || {
            self.gate
                .try_share()
                .is_some_and(|regime| regime.sinks.iter().flatten().any(|sink| sink.is_congested()))
        };
        while congested() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

impl Snapshot {
    /// Gives `save` the next few hundred items, or fewer if it returns false. Their slot is locked
    /// unless they are big. Returns false once every item has been saved, by this or by the sink.
    pub fn walk(&mut self, mut save: impl FnMut(DbId, &Item) -> bool) -> bool {
        let big = self.step(&mut save);
        big.iter().flatten().for_each(|(db, item)| _ = save(*db, item));
        big.is_some()
    }

    /// As [`Self::walk`], but returns the big items, and `None` at the end.
    pub fn step(&mut self, mut save: impl FnMut(DbId, &Item) -> bool) -> Option<Vec<(DbId, Item)>> {
        let mut big = Vec::new();
        let more = self.advance(|db, item| {
            if item.memory_bytes() <= BIG_BYTES {
                return save(db, item);
            }
            big.push((db, item.share()));
            false
        });
        more.then_some(big)
    }

    fn advance(&mut self, mut visit: impl FnMut(DbId, &mut Item) -> bool) -> bool {
        let _gate = self.engine.gate.share();
        while self.slot < SLOTS {
            let mut slot = self.engine.keyspace.lock(self.slot as SlotId);
            if slot.keys.walk(self.lane, &mut visit) {
                return true;
            }
            self.slot += 1;
        }
        false
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        while self.advance(|_, _| true) {} // clears this lane's marks
        self.engine.gate.take().change(|regime| regime.sinks[self.lane] = None);
    }
}
