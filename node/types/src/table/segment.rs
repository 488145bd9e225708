//! One small piece of a table: items in the order of their tags, with gaps between them.

use std::mem;

use keelkv_memory::slabs::{Array, Evacuation};

use crate::item::size_class;
use crate::prefetch::prefetch;
use crate::{Item, UnixMs};

/// How many cells a search compares at once.
const GROUP: usize = 6;
const CELL_BYTES: usize = size_of::<Option<Item>>();

/// An item lies at its tag's home or to the right of it, with no gap in between. Resizing reads
/// only the tags, which are in the cells, so it touches no item.
#[derive(Clone)]
pub struct Segment {
    cells: Array<Option<Item>>,
    /// Homes are spread over this many cells. The cells after them take the overflow.
    homes: u32,
    len: u32,
    /// Nothing here expires before this time.
    pub due: UnixMs,
}

impl Default for Segment {
    fn default() -> Self {
        Self { cells: Array::default(), homes: 0, len: 0, due: UnixMs::MAX }
    }
}

impl Segment {
    /// `items` are in the order of their tags.
    pub fn from_sorted(items: impl Iterator<Item = Item>, len: usize, due: UnixMs) -> Self {
        if len == 0 {
            return Self::default();
        }
        // Few sizes leave few pages partly used, and make each growth a worthwhile step.
        let overflow = if len > GROUP { GROUP } else { 1 };
        let homes = size_class((len + len / 7 + 2 + overflow) * CELL_BYTES) / CELL_BYTES - overflow;
        let cells = Array::from_fn(homes + overflow, |_| None);
        let mut segment = Self { cells, homes: homes as u32, len: len as u32, due };
        let mut next = 0;
        for item in items {
            let cell = home(item.tag(), segment.homes).max(next);
            if cell == segment.cells.len() {
                segment.add_overflow();
            }
            (segment.cells[cell], next) = (Some(item), cell + 1);
        }
        segment
    }

    pub fn into_items(mut self) -> impl Iterator<Item = Item> {
        (0..self.cells.len()).filter_map(move |cell| self.cells[cell].take())
    }

    pub fn relocate(&mut self, evacuation: &Evacuation) {
        self.cells.relocate(evacuation);
        self.cells.iter_mut().for_each(|cell| Item::relocate(cell, evacuation));
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    #[inline]
    pub fn cells(&self) -> &[Option<Item>] {
        &self.cells
    }

    #[inline]
    pub fn cells_mut(&mut self) -> &mut [Option<Item>] {
        &mut self.cells
    }

    #[inline]
    pub fn prefetch_home(&self, tag: u16) {
        let cell = self.cells.as_ptr().wrapping_add(home(tag, self.homes));
        prefetch(cell);
        prefetch(cell.wrapping_add(GROUP));
    }

    /// The cell where items with this tag start, or would.
    #[inline]
    pub fn seek(&self, tag: u16) -> usize {
        let mut cell = home(tag, self.homes);
        // From a home on, the smaller tags all come first, so counting them finds the cell
        // without a branch that depends on how far it is.
        let bound = (usize::from(tag) << Item::TAG_SHIFT).saturating_sub(1);
        let precedes =
            |cell: &Option<Item>| cell.as_ref().map_or(0, Item::word).wrapping_sub(1) < bound;
        while let Some(group) = self.cells.get(cell..).and_then(<[_]>::first_chunk::<GROUP>) {
            let smaller: usize = group.iter().map(|cell| usize::from(precedes(cell))).sum();
            cell += smaller;
            if smaller < GROUP {
                return cell;
            }
        }
        while self.cells.get(cell).is_some_and(precedes) {
            cell += 1;
        }
        cell
    }

    /// The cell that holds `key`, or else the one where its tag starts.
    #[inline]
    pub fn find(&self, tag: u16, key: &[u8]) -> Result<usize, usize> {
        self.find_from(self.seek(tag), tag, key)
    }

    /// True if the cell has an item with this tag, and seldom otherwise. It takes no branch on that.
    #[inline(always)]
    pub fn may_have_tag(&self, cell: usize, tag: u16) -> bool {
        let word = self.cells.get(cell).map_or(0, |cell| cell.as_ref().map_or(0, Item::word));
        word >> Item::TAG_SHIFT == usize::from(tag)
    }

    /// As [`Self::find`], given what [`Self::seek`] says.
    #[inline(always)]
    pub fn find_from(&self, start: usize, tag: u16, key: &[u8]) -> Result<usize, usize> {
        let mut cell = start;
        while let Some(Some(item)) = self.cells.get(cell)
            && item.tag() == tag
        {
            if item.key() == key {
                return Ok(cell);
            }
            cell += 1;
        }
        Err(start)
    }

    /// Adds an item whose tag starts at `cell`, and returns the cell where it then lies.
    /// `precedes` orders two items with the same tag.
    #[inline]
    pub fn insert(
        &mut self,
        mut cell: usize,
        item: Item,
        precedes: impl Fn(&Item, &Item) -> bool,
    ) -> usize {
        if self.len >= self.homes - self.homes / 8 {
            self.resize(self.len() + 1);
            cell = self.seek(item.tag());
        }
        while let Some(Some(other)) = self.cells.get(cell)
            && other.tag() == item.tag()
            && precedes(other, &item)
        {
            cell += 1;
        }
        self.len += 1;
        let mut carried = Some(item);
        for next in &mut self.cells[cell..] {
            carried = mem::replace(next, carried);
            if carried.is_none() {
                return cell;
            }
        }
        let end = self.cells.len();
        self.add_overflow();
        self.cells[end] = carried;
        cell
    }

    #[cold]
    fn add_overflow(&mut self) {
        let old = &mut self.cells;
        let len = size_class((old.len() + GROUP) * CELL_BYTES) / CELL_BYTES;
        self.cells = Array::from_fn(len, |cell| old.get_mut(cell)?.take());
    }

    #[inline]
    pub fn remove(&mut self, mut cell: usize) -> Item {
        let removed = self.cells[cell].take().expect("the cell holds an item");
        while let Some(Some(next)) = self.cells.get(cell + 1)
            && home(next.tag(), self.homes) <= cell
        {
            self.cells.swap(cell, cell + 1);
            cell += 1;
        }
        self.len -= 1;
        if self.len <= self.homes / 4 {
            self.resize(self.len());
        }
        removed
    }

    #[cold]
    fn resize(&mut self, room: usize) {
        let (len, due) = (self.len, self.due);
        *self = Self::from_sorted(mem::take(self).into_items(), room, due);
        self.len = len;
    }
}

impl Drop for Segment {
    /// Freeing an item reads its header.
    fn drop(&mut self) {
        self.cells.iter().flatten().for_each(Item::prefetch_header);
    }
}

#[inline(always)]
fn home(tag: u16, homes: u32) -> usize {
    (usize::from(tag) * homes as usize) >> 16
}
