//! Keeps resident memory near the bytes in use when value sizes shift.
//!
//! Each size has pages of its own, and the few keys that outlive the rest of their size would pin
//! all those pages. So when enough is vacant, the allocator closes some, and a round of the tables
//! moves their items out. It reads the tables, but only those items.

use keelkv_memory::slabs::{self, Evacuation};
use keelkv_types::ItemTable;
use keelkv_types::table::END;

use super::hand::{Hand, Step};
use crate::{Db, memory};

/// At the limit, this share of it may be vacant.
const TOLERATED_PERCENT: usize = 2;
/// In a small cache it is this much, up to this share. Clients' buffers come and go by as much, and
/// the room that was made for them soon fills again.
const TOLERATED_WHEN_SMALL: (usize, usize) = (1536 << 10, 5);
const MAX_TRIMMED_BYTES: usize = 16 << 20;
/// How many items are passed between looks at the clock.
const STRIDE: usize = 256;
/// With room to spare, this much may be vacant, plus this share of what is in use.
const RELAXED: (usize, usize) = (1 << 20, 40);

#[derive(Default)]
pub(super) struct Compaction {
    round: Option<(Evacuation, Hand)>,
    /// What the latest round could not free, such as the pages of large collections.
    pinned_bytes: usize,
    /// The least resident memory that neither use nor the slabs have explained since the general
    /// allocator was purged.
    general_waste_bytes: usize,
}

impl Compaction {
    pub fn is_running(&self) -> bool {
        self.round.is_some()
    }

    /// Starts a round if too much is vacant. `limit` is 0 if there is none.
    pub fn check(&mut self, limit: usize) {
        let used = memory::used_bytes();
        let room = if limit == 0 { usize::MAX } else { limit.saturating_sub(used) };
        let percent = limit.min(used) / 100;
        let when_small = TOLERATED_WHEN_SMALL.0.min(percent * TOLERATED_WHEN_SMALL.1);
        let tolerated =
            room.min(RELAXED.0 + used / RELAXED.1) + (percent * TOLERATED_PERCENT).max(when_small);
        if limit != 0 {
            // The room that eviction makes may be going to the general allocator.
            slabs::trim_surplus(MAX_TRIMMED_BYTES);
            self.check_general(used, tolerated);
        }
        if self.is_running() {
            return;
        }
        let reclaimable = slabs::reclaimable_bytes();
        self.pinned_bytes = self.pinned_bytes.min(reclaimable);
        if reclaimable > self.pinned_bytes + tolerated {
            self.round = Evacuation::start().map(|evacuation| (evacuation, Hand::default()));
        }
    }

    /// Takes a few steps of a running round, and returns how many items it has passed.
    pub fn advance(&mut self, db: &Db<'_>) -> usize {
        let mut passed = 0;
        while passed < STRIDE && self.is_running() {
            passed += self.step(db);
        }
        passed
    }

    fn step(&mut self, db: &Db<'_>) -> usize {
        let Some((evacuation, hand)) = &mut self.round else { return 0 };
        hand.look_ahead(db, 4, ItemTable::prefetch_first_cells);
        let step = hand.step(
            db,
            |_| true,
            |_, _, table, segment| match table.relocate(segment as usize, evacuation) {
                Some(items) if items < table.len() => (items, segment + 1),
                items => (items.unwrap_or(0), END),
            },
        );
        match step {
            Step::Passed(items) => return items,
            Step::Busy => return STRIDE,
            Step::Round => {
                self.pinned_bytes = self.round.take().map_or(0, |round| round.0.finish());
            }
        }
        1
    }

    /// Purges the general allocator if it may be holding on to much that was freed.
    fn check_general(&mut self, used: usize, tolerated: usize) {
        let waste = || {
            memory::private_resident_bytes()
                .saturating_sub(used + slabs::reclaimable_bytes() + slabs::spare_bytes())
        };
        let now = waste();
        self.general_waste_bytes = self.general_waste_bytes.min(now);
        if now > self.general_waste_bytes + tolerated {
            memory::purge_general();
            self.general_waste_bytes = waste();
        }
    }
}
