//! A hash table of items that keeps them in hash order and never resizes all at once.
//!
//! Every key has a [`Position`], taken from its hash. Segments divide the positions between them
//! and split one at a time (linear hashing), so no step touches more than about a thousand
//! items. Because the order never changes, a position is a cursor that survives any resize.

mod bulk;
mod segment;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, Hasher};
use std::sync::LazyLock;
use std::{iter, mem};

pub(crate) use bulk::{LOOKUPS, ones};
use keelkv_memory::slabs::Evacuation;
use segment::Segment;

use crate::prefetch::prefetch;
use crate::shareable::Shareable;
use crate::{Item, UnixMs};

/// A key's place in a table's order, below [`END`].
pub type Position = u64;
const POSITION_BITS: u32 = 38;
pub const END: Position = 1 << POSITION_BITS;
const TAG_BITS: u32 = 16;
const MAX_SEGMENTS: usize = 1 << (POSITION_BITS - TAG_BITS);
const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
const SPLIT_ITEMS: usize = 400;
const MERGE_ITEMS: usize = 100;

/// A key's hash under this process's secret seed. It is good for any table.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeyHash(u64);

impl KeyHash {
    #[inline]
    pub fn of(key: &[u8]) -> Self {
        static SEED: LazyLock<foldhash::fast::RandomState> = LazyLock::new(Default::default);
        let mut hasher = SEED.build_hasher();
        hasher.write(key);
        Self(hasher.finish())
    }

    #[inline]
    pub fn bits(self) -> u64 {
        self.0.wrapping_mul(MIXER) ^ self.0 >> 56
    }

    /// 32 well-mixed bits.
    #[inline]
    pub(crate) fn short(self) -> u32 {
        (self.position(0) >> (POSITION_BITS - 32)) as u32
    }

    #[inline]
    fn position(self, salt: u32) -> Position {
        (self.0 ^ u64::from(salt)).wrapping_mul(MIXER) >> (64 - POSITION_BITS)
    }
}

/// A segment and a cell where a key may be. Any value is safe to try in any table.
#[derive(Clone, Copy)]
pub struct Guess(u32, u32);

impl Default for Guess {
    /// No place at all: looking at a wrong one would cost two cache misses.
    fn default() -> Self {
        Self(u32::MAX, 0)
    }
}

/// Where a key is, or where it belongs. It holds until an item is added or removed.
#[derive(Clone, Copy)]
pub struct Place {
    segment: u32,
    cell: u32,
    tag: u16,
    found: bool,
}

impl Place {
    #[inline]
    pub fn is_occupied(self) -> bool {
        self.found
    }
}

#[derive(Clone)]
pub struct ItemTable {
    first: Segment,
    split: Option<Box<Split>>,
    /// Gives each table an order of its own. With one order for all, copying a table would
    /// crowd the first items into one segment of the copy.
    salt: u32,
}

#[derive(Clone)]
struct Split {
    /// The segments after the first.
    segments: Vec<Shareable<Segment>>,
    len: usize,
}

impl Default for ItemTable {
    fn default() -> Self {
        Self { first: Segment::default(), split: None, salt: fastrand::u32(..) }
    }
}

impl ItemTable {
    #[inline]
    pub fn len(&self) -> usize {
        self.split.as_ref().map_or(self.first.len(), |split| split.len)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The table's own memory, without the items. It is an estimate for a split table.
    pub fn memory_bytes(&self) -> usize {
        match &self.split {
            None => size_of_val(self.first.cells()),
            Some(split) => split.len * 21 / 2 + size_of_val(&split.segments[..]),
        }
    }

    #[inline]
    pub fn position(&self, hash: KeyHash) -> Position {
        hash.position(self.salt)
    }

    /// The first step of a lookup ahead of time: starts loading the key's cells.
    #[inline]
    pub fn prefetch_cells(&self, hash: KeyHash) {
        let (segment, tag) = self.locate(self.position(hash));
        self.segment(segment).prefetch_home(tag);
    }

    /// Starts loading the cells that a scan begins with.
    #[inline]
    pub fn prefetch_first_cells(&self) {
        self.first.cells().iter().step_by(8).take(8).for_each(|cell| prefetch(cell));
    }

    /// Starts loading the items in those cells.
    #[inline]
    pub fn prefetch_first_items(&self) {
        self.first.cells().iter().take(32).flatten().for_each(Item::prefetch_header);
    }

    /// The item that most likely has this hash, found without reading any item.
    #[inline]
    pub fn candidate(&self, hash: KeyHash) -> Option<&Item> {
        self.guess(hash).map(|(_, item)| item)
    }

    /// As [`Self::candidate`], with the item's place for [`Self::find_from`].
    #[inline(always)]
    pub fn guess(&self, hash: KeyHash) -> Option<(Guess, &Item)> {
        let (index, tag) = self.locate(self.position(hash));
        let segment = self.segment(index);
        let cell = segment.seek(tag);
        let item = segment.cells().get(cell)?.as_ref().filter(|item| item.tag() == tag)?;
        Some((Guess(index as u32, cell as u32), item))
    }

    /// As [`Self::find`], with the item. It is quicker if the guess is right.
    #[inline(always)]
    pub fn find_from(
        &self,
        Guess(segment, cell): Guess,
        hash: KeyHash,
        key: &[u8],
    ) -> (Place, Option<&Item>) {
        if (segment as usize) < self.segment_count()
            && let Some(Some(item)) = self.segment(segment as usize).cells().get(cell as usize)
            && item.key() == key
        {
            return (Place { segment, cell, tag: item.tag(), found: true }, Some(item));
        }
        let place = self.find(hash, key);
        (place, self.at(place))
    }

    pub fn find(&self, hash: KeyHash, key: &[u8]) -> Place {
        let (segment, tag) = self.locate(self.position(hash));
        let cell = self.segment(segment).find(tag, key);
        let (Ok(index) | Err(index)) = cell;
        Place { segment: segment as u32, cell: index as u32, tag, found: cell.is_ok() }
    }

    #[inline]
    pub fn at(&self, place: Place) -> Option<&Item> {
        let segment = self.segment(place.segment as usize);
        if place.found { segment.cells()[place.cell as usize].as_ref() } else { None }
    }

    /// The item must keep its key, and a new deadline needs [`Self::note_due`].
    #[inline]
    pub fn at_mut(&mut self, place: Place) -> Option<&mut Item> {
        let segment = self.segment_mut(place.segment as usize);
        if place.found { segment.cells_mut()[place.cell as usize].as_mut() } else { None }
    }

    #[inline]
    pub fn get(&self, key: &[u8]) -> Option<&Item> {
        self.at(self.find(KeyHash::of(key), key))
    }

    /// Adds an item at the vacant place found for its key, and returns where it then is.
    #[inline]
    pub fn insert_at(&mut self, mut place: Place, mut item: Item) -> Place {
        debug_assert!(!place.found);
        if self.len() >= self.segment_count() * SPLIT_ITEMS && self.segment_count() < MAX_SEGMENTS {
            self.split_next();
            place = self.find(KeyHash::of(item.key()), item.key());
        }
        if let Some(split) = &mut self.split {
            split.len += 1;
        }
        item.set_tag(place.tag);
        let (due, salt) = (item.due(), self.salt);
        let position = |item: &Item| KeyHash::of(item.key()).position(salt);
        let segment = self.segment_mut(place.segment as usize);
        let cell = segment.insert(place.cell as usize, item, |a, b| position(a) < position(b));
        segment.due = segment.due.min(due.unwrap_or(UnixMs::MAX));
        Place { cell: cell as u32, found: true, ..place }
    }

    #[inline]
    pub fn remove_at(&mut self, place: Place) -> Option<Item> {
        if !place.found {
            return None;
        }
        let item = self.segment_mut(place.segment as usize).remove(place.cell as usize);
        if let Some(split) = &mut self.split {
            split.len -= 1;
            self.merge_sparse_segments();
        }
        Some(item)
    }

    /// Adds an item, and returns the one with the same key that it replaces.
    pub fn insert(&mut self, item: Item) -> Option<Item> {
        let place = self.find(KeyHash::of(item.key()), item.key());
        if !place.found {
            self.insert_at(place, item);
            return None;
        }
        self.note_due(place, item.due().unwrap_or(UnixMs::MAX));
        self.at_mut(place).map(|old| old.assign(item))
    }

    pub fn remove(&mut self, key: &[u8]) -> Option<Item> {
        self.remove_at(self.find(KeyHash::of(key), key))
    }

    /// All items, in an order that holds while the table is unchanged.
    pub fn iter(&self) -> impl Iterator<Item = &Item> {
        self.segments().flat_map(|segment| with_prefetch(segment.cells()))
    }

    /// Visits about `count` items in order, starting at `from`, and returns where to go on:
    /// [`END`] after the last. Every item at a position in between has been visited, once.
    pub fn scan<'a>(
        &'a self,
        from: Position,
        count: usize,
        mut visit: impl FnMut(&'a Item),
    ) -> Position {
        let (mut position, mut budget) = (from, count.max(1));
        while position < END && budget > 0 {
            let (segment, cells, next) = self.stretch(position, budget);
            let items = with_prefetch(&self.segment(segment).cells()[cells]);
            budget = budget.saturating_sub(items.map(&mut visit).count().max(1));
            position = next;
        }
        position
    }

    /// Like [`Self::scan`], for changing items as through [`Self::at_mut`]. It stays within one
    /// segment, and also stops early once `visit` has returned false.
    pub fn scan_mut(
        &mut self,
        from: Position,
        count: usize,
        mut visit: impl FnMut(&mut Item) -> bool,
    ) -> Position {
        let (segment, cells, next) = self.stretch(from, count);
        let shift = self.tag_shift(segment);
        let cells = &mut self.segment_mut(segment).cells_mut()[cells];
        cells.iter().flatten().for_each(Item::prefetch);
        let mut last_tag = None;
        for item in cells.iter_mut().flatten() {
            if last_tag.is_some_and(|tag| tag != item.tag()) {
                return (from >> shift & !0xffff | u64::from(item.tag())) << shift;
            }
            if !visit(item) {
                last_tag = Some(item.tag());
            }
        }
        next
    }

    /// See [`crate::Large::share_parts`].
    pub(crate) fn share_parts(&mut self) {
        self.split.iter_mut().flat_map(|split| &mut split.segments).for_each(Shareable::share);
    }

    /// Moves what must move in one segment, and returns how many items that has. `None` after the
    /// last segment.
    pub fn relocate(&mut self, segment: usize, evacuation: &Evacuation) -> Option<usize> {
        let segment = (segment < self.segment_count()).then(|| self.segment_mut(segment))?;
        segment.relocate(evacuation);
        Some(segment.len())
    }

    /// An item chosen about evenly.
    pub fn random(&self, rng: &mut fastrand::Rng) -> Option<&Item> {
        self.at(self.random_place(rng)?)
    }

    pub fn random_place(&self, rng: &mut fastrand::Rng) -> Option<Place> {
        if self.is_empty() {
            return None;
        }
        loop {
            let (segment, _) = self.locate(rng.u64(..END));
            let cells = self.segment(segment).cells();
            let Some(cell) = rng.choice(0..cells.len()) else { continue };
            if let Some(item) = &cells[cell] {
                let (segment, cell) = (segment as u32, cell as u32);
                return Some(Place { segment, cell, tag: item.tag(), found: true });
            }
        }
    }

    /// Records that the item at `place` has something expiring at `due`.
    #[inline]
    pub fn note_due(&mut self, place: Place, due: UnixMs) {
        let segment = self.segment_mut(place.segment as usize);
        segment.due = segment.due.min(due);
    }

    /// Nothing in the table expires before this time.
    pub fn due(&self) -> UnixMs {
        self.segments().map(|segment| segment.due).min().unwrap_or(UnixMs::MAX)
    }

    /// Visits the items that are due before `now` in the first segment from `cursor` on that may
    /// have any, and returns the cursor after it; `None` if there is no such segment.
    ///
    /// The visited items no longer count towards [`Self::due`]: remove them, or note them again.
    pub fn sweep(
        &mut self,
        cursor: usize,
        now: UnixMs,
        mut visit: impl FnMut(&Item),
    ) -> Option<usize> {
        let index = (cursor..self.segment_count()).find(|&index| self.segment(index).due < now)?;
        let segment = self.segment_mut(index);
        let mut earliest = UnixMs::MAX;
        for item in with_prefetch(segment.cells()) {
            match item.due() {
                Some(due) if due < now => visit(item),
                Some(due) => earliest = earliest.min(due),
                None => {}
            }
        }
        segment.due = earliest;
        Some(index + 1)
    }

    /// The cells of one segment that hold about `count` items from `from` on, and the position
    /// after them. A stretch never ends between items with the same tag.
    fn stretch(&self, from: Position, count: usize) -> (usize, std::ops::Range<usize>, Position) {
        let (index, tag) = self.locate(from);
        let (segment, shift) = (self.segment(index), self.tag_shift(index));
        let cells = segment.cells();
        let mut start = segment.seek(tag).min(cells.len());
        // After a merge, `from` may lie among the positions that share a tag.
        while from & ((1 << shift) - 1) != 0
            && let Some(Some(item)) = cells.get(start)
            && self.position(KeyHash::of(item.key())) < from
        {
            start += 1;
        }
        let base = from >> shift & !0xffff;
        let (mut taken, mut last_tag) = (0, tag);
        let counted = if segment.len() <= count { &[] } else { cells };
        for (cell, item) in counted.iter().enumerate().skip(start) {
            let Some(item) = item else { continue };
            if taken >= count && item.tag() != last_tag {
                return (index, start..cell, (base | u64::from(item.tag())) << shift);
            }
            (taken, last_tag) = (taken + 1, item.tag());
        }
        (index, start..cells.len(), (base + (1 << TAG_BITS)) << shift)
    }

    #[inline]
    fn segment_count(&self) -> usize {
        self.split.as_ref().map_or(1, |split| split.segments.len() + 1)
    }

    fn segments(&self) -> impl Iterator<Item = &Segment> {
        let rest = self.split.iter().flat_map(|split| &split.segments);
        iter::once(&self.first).chain(rest.map(|segment| &**segment))
    }

    #[inline]
    fn segment(&self, index: usize) -> &Segment {
        match &self.split {
            Some(split) if index > 0 => &split.segments[index - 1],
            _ => &self.first,
        }
    }

    #[inline]
    fn segment_mut(&mut self, index: usize) -> &mut Segment {
        match &mut self.split {
            Some(split) if index > 0 => &mut split.segments[index - 1],
            _ => &mut self.first,
        }
    }

    /// How many leading bits the positions of a segment share. Reversed, they are its index.
    #[inline]
    fn depth(&self, index: usize) -> u32 {
        let count = self.segment_count();
        let level = count.ilog2();
        level + u32::from(index | 1 << level < count)
    }

    /// How many bits of a segment's positions come after the tag.
    #[inline]
    fn tag_shift(&self, index: usize) -> u32 {
        POSITION_BITS - TAG_BITS - self.depth(index)
    }

    /// The segment and the tag of a position. The tag is the bits after the segment's prefix.
    #[inline]
    fn locate(&self, position: Position) -> (usize, u16) {
        if self.split.is_none() {
            return (0, (position >> (POSITION_BITS - TAG_BITS)) as u16);
        }
        let reversed = ((position >> (POSITION_BITS - 32)) as u32).reverse_bits() as usize;
        let depth = self.depth(reversed & ((1 << self.segment_count().ilog2()) - 1));
        (reversed & ((1 << depth) - 1), (position >> (POSITION_BITS - TAG_BITS - depth)) as u16)
    }

    #[cold]
    fn split_next(&mut self) {
        let (count, len) = (self.segment_count(), self.len());
        let index = count - (1 << count.ilog2());
        let shift = self.tag_shift(index) - 1;
        let old = mem::take(self.segment_mut(index));
        let due = old.due;
        old.cells().iter().flatten().for_each(Item::prefetch);
        let mut low: Vec<Item> = old.into_items().collect();
        let half = low.partition_point(|item| item.tag() < 0x8000);
        for item in &mut low {
            item.set_tag((self.position(KeyHash::of(item.key())) >> shift) as u16);
        }
        let high = low.split_off(half);
        let build = |items: Vec<Item>| {
            let len = items.len();
            Segment::from_sorted(items.into_iter(), len, due)
        };
        *self.segment_mut(index) = build(low);
        let split = self.split.get_or_insert_with(|| Box::new(Split { segments: Vec::new(), len }));
        split.segments.push(Shareable::Own(build(high)));
    }

    /// Undoes the latest splits while their halves are small. Deleting in scan order leaves some
    /// segments full and the rest empty, so the table's average is no guide.
    fn merge_sparse_segments(&mut self) {
        for _ in 0..8 {
            let last = self.segment_count() - 1;
            let Some(level) = last.checked_ilog2() else { return };
            let buddy = last - (1 << level);
            let len = self.segment(last).len() + self.segment(buddy).len();
            if len > 2 * MERGE_ITEMS || self.len() > last * 2 * MERGE_ITEMS {
                return;
            }
            let split = self.split.as_mut().expect("there is a second segment");
            let high = split.segments.pop().expect("there is a second segment").into_inner();
            if split.segments.is_empty() {
                self.split = None;
            }
            let low = mem::take(self.segment_mut(buddy));
            let due = low.due.min(high.due);
            let items = [(low, 0), (high, 0x8000)].into_iter().flat_map(|(half, top_bit)| {
                half.into_items().map(move |mut item| {
                    item.set_tag(top_bit | item.tag() >> 1);
                    item
                })
            });
            *self.segment_mut(buddy) = Segment::from_sorted(items, len, due);
        }
    }
}

/// The items in `cells`, each requested from memory some steps before it is returned.
fn with_prefetch(cells: &[Option<Item>]) -> impl Iterator<Item = &Item> {
    const AHEAD: usize = 16;
    cells.iter().take(AHEAD).flatten().for_each(Item::prefetch);
    cells.iter().enumerate().filter_map(|(index, cell)| {
        if let Some(Some(later)) = cells.get(index + AHEAD) {
            later.prefetch();
        }
        cell.as_ref()
    })
}
