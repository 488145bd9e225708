//! Work on many items at once.

use std::mem;

use super::{
    ItemTable, KeyHash, MAX_SEGMENTS, POSITION_BITS, Position, SPLIT_ITEMS, Segment, Split,
};
use crate::shareable::Shareable;
use crate::{Element, Item, UnixMs};

/// How many keys [`ItemTable::has_each`] takes.
pub(crate) const LOOKUPS: usize = u64::BITS as usize;
/// Fewer items than this are sorted more cheaply by comparing them.
const MIN_RADIX_SORTED: usize = 64;

impl ItemTable {
    /// All items in the order of [`Self::iter`], up to [`LOOKUPS`] at a time. No branch depends on
    /// whether a cell is empty.
    pub(crate) fn batches(&self) -> impl Iterator<Item = impl Iterator<Item = &Item>> {
        self.segments().flat_map(|segment| segment.cells().chunks(LOOKUPS)).map(|cells| {
            let filled = cells.iter().rfold(0, |bits, cell| bits << 1 | u64::from(cell.is_some()));
            let items = move || ones(filled).filter_map(|index| cells[index].as_ref());
            items().for_each(Item::prefetch_header);
            items()
        })
    }

    /// A bit for each key, which says whether it is here. Their cache misses overlap, and hardly
    /// any branch depends on an answer.
    pub(crate) fn has_each(&self, keys: &[Element<'_>]) -> u64 {
        let mut homes = [(&self.first, 0, 0); LOOKUPS];
        let homes = &mut homes[..keys.len()];
        for (home, key) in homes.iter_mut().zip(keys) {
            let (index, tag) = self.locate(self.position(KeyHash::of(&key.text())));
            *home = (self.segment(index), tag, 0);
            home.0.prefetch_home(tag);
        }
        let mut likely = 0;
        for (index, (segment, tag, cell)) in homes.iter_mut().enumerate() {
            *cell = segment.seek(*tag);
            likely |= u64::from(segment.may_have_tag(*cell, *tag)) << index;
        }
        for (segment, _, cell) in ones(likely).map(|index| homes[index]) {
            segment.cells().get(cell).into_iter().flatten().for_each(Item::prefetch_header);
        }
        ones(likely).fold(0, |found, index| {
            let (segment, tag, cell) = homes[index];
            found | u64::from(segment.find_from(cell, tag, &keys[index].text()).is_ok()) << index
        })
    }

    /// Builds a table without the resizes and splits of adding its items one by one. Of items with
    /// the same key, the last is kept.
    pub(crate) fn of_items(items: impl Iterator<Item = Item>) -> Self {
        let (mut table, mut due) = (Self::default(), UnixMs::MAX);
        let place = |item: Item| {
            due = due.min(item.due().unwrap_or(UnixMs::MAX));
            (table.position(KeyHash::of(item.key())), item)
        };
        let mut placed = sorted(items.map(place).collect());
        placed.dedup_by(|later, kept| {
            let is_repeat = later.0 == kept.0 && later.1.key() == kept.1.key();
            if is_repeat {
                mem::swap(later, kept);
            }
            is_repeat
        });

        let len = placed.len();
        if let count @ 2.. = len.div_ceil(SPLIT_ITEMS).min(MAX_SEGMENTS) {
            let segments = (1..count).map(|_| Shareable::Own(Segment::default())).collect();
            table.split = Some(Box::new(Split { segments, len }));
        }
        let mut rest = placed.into_iter();
        while let [(first, _), ..] = rest.as_slice() {
            let (index, _) = table.locate(*first);
            let len = rest.as_slice().partition_point(|(at, _)| table.locate(*at).0 == index);
            let shift = table.tag_shift(index);
            let items = rest.by_ref().take(len).map(|(position, mut item)| {
                item.set_tag((position >> shift) as u16);
                item
            });
            *table.segment_mut(index) = Segment::from_sorted(items, len, due);
        }
        table
    }
}

/// The numbers of the bits that are set, from the lowest.
#[inline]
pub(crate) fn ones(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(lowest)
    })
}

/// By position and then by key. Items with the same key keep their order.
fn sorted(mut placed: Vec<(Position, Item)>) -> Vec<(Position, Item)> {
    let mut unsorted_bits = POSITION_BITS;
    if placed.len() >= MIN_RADIX_SORTED {
        // Positions are spread evenly, so few share this many leading bits.
        let digit_bits = (placed.len().ilog2() / 2 + 3).min(12);
        unsorted_bits -= 2 * digit_bits;
        for shift in [unsorted_bits, unsorted_bits + digit_bits] {
            placed = by_digit(placed, shift, digit_bits);
        }
    }
    for run in placed.chunk_by_mut(|a, b| (a.0 ^ b.0) >> unsorted_bits == 0) {
        if run.len() > 1 {
            run.sort_by(|a, b| a.0.cmp(&b.0).then_with(|| a.1.key().cmp(b.1.key())));
        }
    }
    placed
}

/// One pass of a radix sort.
fn by_digit(placed: Vec<(Position, Item)>, shift: u32, bits: u32) -> Vec<(Position, Item)> {
    let digit = |position: Position| (position >> shift) as usize & ((1 << bits) - 1);
    let (mut starts, mut total) = (vec![0; 1 << bits], 0);
    placed.iter().for_each(|(position, _)| starts[digit(*position)] += 1);
    starts.iter_mut().for_each(|start| total += mem::replace(start, total));
    let mut moved: Vec<_> = placed.iter().map(|_| None).collect();
    for entry in placed {
        let start = &mut starts[digit(entry.0)];
        // It was empty, and looking to make sure would be a cache miss.
        mem::forget(moved[*start].replace(entry));
        *start += 1;
    }
    moved.into_iter().map(|entry| entry.expect("each place is filled")).collect()
}
