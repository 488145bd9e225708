//! The keys of one database in one slot, and how far each snapshot has got through them.
//!
//! A snapshot walks the table in position order. A writer that changes a key ahead of the walk
//! saves the old item first and marks the key; the walk passes over marked keys and unmarks them.
//! So each key is saved once, as it was when the snapshot began.

use keelkv_types::table::{END, Place, Position};
use keelkv_types::{Item, ItemTable, KeyHash};

use crate::DbId;

/// Which of an item's marks a running snapshot uses.
pub type Lane = usize;
/// How many snapshots can run at once.
pub const LANES: usize = 4;

#[derive(Default)]
pub struct Keys {
    pub table: ItemTable,
    walks: Option<Box<[Option<Walk>; LANES]>>,
}

#[derive(Clone, Copy)]
struct Walk {
    next: Position,
    /// The database that these keys were in when the snapshot began.
    db: DbId,
}

impl Keys {
    /// Call before changing the key with this hash, which is at `place` or belongs there. Saves its
    /// item for each snapshot that lacks it, and returns the marks that the key has to carry.
    #[inline]
    pub fn preserve(
        &mut self,
        hash: KeyHash,
        place: Place,
        mut save: impl FnMut(Lane, DbId, &mut Item),
    ) -> u8 {
        let Some(walks) = &self.walks else { return 0 };
        let position = self.table.position(hash);
        let mut marks = 0;
        for (lane, walk) in walks.iter().enumerate() {
            let Some(walk) = walk.filter(|walk| walk.next <= position) else { continue };
            marks |= 1 << lane;
            if let Some(item) =
                self.table.at_mut(place).filter(|item| item.marks() & 1 << lane == 0)
            {
                save(lane, walk.db, item);
            }
        }
        marks
    }

    pub(crate) fn begin_walk(&mut self, lane: Lane, db: DbId) {
        if !self.table.is_empty() {
            self.walks.get_or_insert_default()[lane] = Some(Walk { next: 0, db });
        }
    }

    pub(crate) fn is_walked(&self) -> bool {
        self.walks.is_some()
    }

    /// Saves the next few items, fewer if `save` returns false. False if none were left.
    pub(crate) fn walk(
        &mut self,
        lane: Lane,
        save: &mut impl FnMut(DbId, &mut Item) -> bool,
    ) -> bool {
        let Some(walks) = &mut self.walks else { return false };
        let Some(walk) = &mut walks[lane] else { return false };
        let db = walk.db;
        walk.next = self.table.scan_mut(walk.next, 256, |item| {
            if item.marks() & 1 << lane == 0 {
                return save(db, item);
            }
            item.set_marks(item.marks() & !(1 << lane));
            true
        });
        if walk.next == END {
            walks[lane] = None;
            self.walks.take_if(|walks| walks.iter().all(Option::is_none));
        }
        true
    }
}
