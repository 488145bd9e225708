//! SWAPDB without a visit to every slot: each renumbers its databases when it is next locked.
//!
//! A database's *origin* is the number that its keys would have without any swap.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use keelkv_store::DbId;
use parking_lot::RwLock;

use crate::keyspace::Slot;

/// How the databases are numbered after some swaps.
#[derive(Clone, Default)]
pub(crate) struct Numbering {
    swaps: u64,
    origins: Option<Arc<Permutation>>,
}

/// Numbers past its end stay as they are.
#[derive(Clone, Default)]
struct Permutation(Vec<DbId>);

impl Permutation {
    fn apply(&self, db: DbId) -> DbId {
        self.0.get(usize::from(db)).copied().unwrap_or(db)
    }

    fn swap(&mut self, a: DbId, b: DbId) {
        self.0.extend(self.0.len() as DbId..=a.max(b));
        self.0.swap(a.into(), b.into());
    }
}

#[derive(Default)]
pub(crate) struct Swaps {
    count: AtomicU64,
    /// With the number that each origin has in it.
    latest: RwLock<(Numbering, Permutation)>,
}

impl Swaps {
    /// The caller has the whole keyspace, and has to [`Self::settle`] the slots that it holds.
    pub fn add(&self, a: DbId, b: DbId) {
        let (latest, numbers) = &mut *self.latest.write();
        let origins = Arc::make_mut(latest.origins.get_or_insert_default());
        numbers.swap(origins.apply(a), origins.apply(b));
        origins.swap(a, b);
        latest.swaps += 1;
        self.count.store(latest.swaps, Relaxed);
    }

    #[inline(always)]
    pub fn settle(&self, slot: &mut Slot) {
        if slot.numbering.swaps != self.count.load(Relaxed) {
            self.renumber(slot);
        }
    }

    #[cold]
    fn renumber(&self, Slot { keys, numbering, .. }: &mut Slot) {
        let (latest, numbers) = &*self.latest.read();
        let origin = |db| numbering.origins.as_ref().map_or(db, |origins| origins.apply(db));
        keys.renumber(|db| numbers.apply(origin(db)));
        numbering.clone_from(latest);
    }
}

#[cfg(test)]
mod tests {
    use keelkv_types::Str;

    use super::*;

    #[test]
    fn a_slot_catches_up_with_any_number_of_swaps() {
        let (mut rng, swaps) = (fastrand::Rng::with_seed(1), Swaps::default());
        let mut slots: [(Slot, [usize; 6]); 8] = Default::default();
        for round in 0..2000 {
            let (a, b) = (rng.u16(..6), rng.u16(..6));
            swaps.add(a, b);
            slots.iter_mut().for_each(|(_, sizes)| sizes.swap(a.into(), b.into()));
            let (slot, sizes) = &mut slots[rng.usize(..8)];
            swaps.settle(slot);
            let size = |db| slot.keys.get(db as DbId).map_or(0, |keys| keys.table.len());
            assert_eq!(std::array::from_fn(size), *sizes);
            slot.keys.get_mut(a).table.insert(Str::item(round.to_string().as_bytes(), b"", None));
            sizes[usize::from(a)] += 1;
            if rng.u8(..4) == 0 {
                slot.keys.flush(b);
                sizes[usize::from(b)] = 0;
            }
        }
    }
}
