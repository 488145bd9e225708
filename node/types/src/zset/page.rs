//! A short run of entries in order, packed into bytes: a whole small set, or one leaf of a tree.
//!
//! ```text
//! count:1  tag:1 × count  slot:2 × count  (score member) × count
//! ```
//!
//! A tag is a byte of the member's hash, so a search by member compares about one of them. A slot
//! holds where its record starts and the width of its score, which is stored big-endian without
//! trailing zero bytes. A page without entries has no bytes.

use std::ops::Range;

use super::{Entry, MemberHash, count_while, precedes};
use crate::Item;

const WIDTH_SHIFT: u32 = 12;
const START: u16 = (1 << WIDTH_SHIFT) - 1;
/// Slots reach no further. Only a page with a single entry may be longer.
pub const MAX_BYTES: usize = 4000;
pub const MAX_ENTRIES: usize = 128;
/// The most that an entry takes beside its member.
pub const ENTRY_OVERHEAD: usize = 11;

#[derive(Clone, Copy, Default)]
pub struct Page<'a> {
    /// Runs on into the slots, so that tags can be read a word at a time.
    tags: &'a [u8],
    slots: &'a [[u8; 2]],
    records: &'a [u8],
}

impl<'a> Page<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        let Some((&count, tags)) = bytes.split_first() else { return Self::default() };
        let (slots, records) = tags[count.into()..].split_at(2 * usize::from(count));
        Self { tags, slots: slots.as_chunks().0, records }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.slots.len()
    }

    #[inline(always)]
    pub fn get(self, index: usize) -> Entry<'a> {
        (self.member(index), self.score(index))
    }

    #[inline(always)]
    pub fn member(self, index: usize) -> &'a [u8] {
        &self.records[self.start(index) + self.width(index)..self.start(index + 1)]
    }

    #[inline(always)]
    pub fn score(self, index: usize) -> f64 {
        let (record, width) = (&self.records[self.start(index)..], self.width(index));
        let bits = match record.first_chunk() {
            Some(&word) => u64::from_be_bytes(word),
            None => {
                record.iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
                    << (64 - 8 * record.len())
            }
        };
        f64::from_bits(bits & u64::MAX << (64 - 8 * width))
    }

    #[inline]
    pub fn find(self, hash: MemberHash, member: &[u8]) -> Option<usize> {
        let mut index = self.next_tagged(hash, 0)?;
        while self.member(index) != member {
            index = self.next_tagged(hash, index + 1)?;
        }
        Some(index)
    }

    /// The first entry, starting at `from`, whose member may have this hash.
    #[inline(always)]
    pub fn next_tagged(self, hash: MemberHash, mut from: usize) -> Option<usize> {
        const ONES: u128 = u128::MAX / 255;
        let wanted = u128::from_le_bytes([hash.tag(); 16]);
        while from < self.len() {
            let Some(&word) = self.tags[from..].first_chunk() else {
                return (from..self.len()).find(|&index| self.tags[index] == hash.tag());
            };
            let difference = u128::from_le_bytes(word) ^ wanted;
            let equal = difference.wrapping_sub(ONES) & !difference & ONES << 7;
            if equal != 0 {
                let index = from + equal.trailing_zeros() as usize / 8;
                return (index < self.len()).then_some(index);
            }
            from += 16;
        }
        None
    }

    /// How many entries at the start are `below`.
    #[inline]
    pub fn partition_point(self, below: impl Fn(Entry<'_>) -> bool) -> usize {
        count_while(self.len(), |index| below(self.get(index)))
    }

    /// Where `entry` belongs.
    #[inline]
    pub fn place(self, entry: Entry<'_>) -> usize {
        self.partition_point(|other| precedes(other, entry))
    }

    #[inline(always)]
    fn start(self, index: usize) -> usize {
        let slot = self.slots.get(index);
        slot.map_or(self.records.len(), |&slot| (u16::from_le_bytes(slot) & START).into())
    }

    #[inline(always)]
    fn width(self, index: usize) -> usize {
        (u16::from_le_bytes(self.slots[index]) >> WIDTH_SHIFT).into()
    }
}

/// Bytes that hold a page, and the changes to it.
pub trait PageBuffer {
    fn bytes(&self) -> &[u8];
    /// Cuts or extends the bytes.
    fn with_len(&mut self, len: usize) -> &mut [u8];

    #[inline]
    fn page(&self) -> Page<'_> {
        Page::new(self.bytes())
    }

    #[inline]
    fn insert_entry(&mut self, index: usize, hash: MemberHash, entry: Entry<'_>) {
        let len = self.bytes().len().max(1) + 3 + score_width(entry.1) + entry.0.len();
        insert(self.with_len(len), index, hash, entry);
    }

    #[inline]
    fn remove_entries(&mut self, range: Range<usize>) {
        if range.len() == self.page().len() {
            self.with_len(0);
        } else {
            let len = remove(self.with_len(self.bytes().len()), range);
            self.with_len(len);
        }
    }

    /// Gives the entry at `index` a new score, and moves it to its place.
    #[inline]
    fn rescore_entry(&mut self, index: usize, hash: MemberHash, entry: Entry<'_>) {
        let (page, old_len) = (self.page(), self.bytes().len());
        let (width, place) = (score_width(entry.1), page.place(entry));
        let place = place - usize::from(place > index);
        let new_len = old_len - page.width(index) + width;
        if place == index && new_len == old_len {
            let at = 1 + 3 * page.len() + page.start(index);
            let score = &entry.1.to_be_bytes()[..width];
            return self.with_len(old_len)[at..at + width].copy_from_slice(score);
        }
        remove(self.with_len(old_len), index..index + 1);
        insert(self.with_len(new_len), place, hash, entry);
    }
}

impl PageBuffer for Item {
    #[inline]
    fn bytes(&self) -> &[u8] {
        self.body()
    }

    #[inline]
    fn with_len(&mut self, len: usize) -> &mut [u8] {
        if len != self.body().len() {
            self.resize_body(len);
        }
        self.body_mut()
    }
}

impl PageBuffer for Vec<u8> {
    #[inline]
    fn bytes(&self) -> &[u8] {
        self
    }

    #[inline]
    fn with_len(&mut self, len: usize) -> &mut [u8] {
        if len > self.capacity() || len < self.capacity() * 5 / 8 {
            // The allocator has four classes to a doubling.
            let step = (len.next_power_of_two() / 8).clamp(16, 1024);
            let mut moved = Vec::with_capacity(len.next_multiple_of(step));
            moved.extend_from_slice(&self[..len.min(self.len())]);
            *self = moved;
        }
        self.resize(len, 0);
        self
    }
}

/// Packs the given entries of the given pages into one page.
pub fn join(parts: &[(Page<'_>, Range<usize>)]) -> Vec<u8> {
    let span =
        |(page, range): &(Page<'_>, Range<usize>)| page.start(range.start)..page.start(range.end);
    let count: usize = parts.iter().map(|(_, range)| range.len()).sum();
    let mut joined = Vec::new();
    let bytes = joined.with_len(1 + 3 * count + parts.iter().map(|p| span(p).len()).sum::<usize>());
    bytes[0] = count as u8;
    let (tags, rest) = bytes[1..].split_at_mut(count);
    let (slots, records) = rest.split_at_mut(2 * count);
    let (mut index, mut start) = (0, 0);
    for part @ (page, range) in parts {
        let (end, span) = (index + range.len(), span(part));
        tags[index..end].copy_from_slice(&page.tags[range.clone()]);
        let slots = &mut slots[2 * index..2 * end];
        slots.copy_from_slice(page.slots[range.clone()].as_flattened());
        shift_starts(slots, (start as u16).wrapping_sub(span.start as u16));
        records[start..start + span.len()].copy_from_slice(&page.records[span.clone()]);
        (index, start) = (end, start + span.len());
    }
    joined
}

/// A page of entries that are in order and fit one.
pub fn pack(entries: &[Entry<'_>], hashes: &[MemberHash]) -> Vec<u8> {
    let mut packed = Vec::new();
    let bytes = packed.with_len(packed_len(entries));
    bytes[0] = entries.len() as u8;
    let (tags, rest) = bytes[1..].split_at_mut(entries.len());
    let (slots, records) = rest.split_at_mut(2 * entries.len());
    tags.iter_mut().zip(hashes).for_each(|(tag, hash)| *tag = hash.tag());
    let mut start = 0;
    for (slot, &entry) in slots.as_chunks_mut().0.iter_mut().zip(entries) {
        let width = score_width(entry.1);
        *slot = slot_of(start, width);
        write_record(&mut records[start..], width, entry);
        start += width + entry.0.len();
    }
    packed
}

pub fn packed_len(entries: &[Entry<'_>]) -> usize {
    1 + entries.iter().map(|&(member, score)| 3 + score_width(score) + member.len()).sum::<usize>()
}

#[inline]
fn slot_of(start: usize, width: usize) -> [u8; 2] {
    (start as u16 | (width as u16) << WIDTH_SHIFT).to_le_bytes()
}

/// May overwrite what follows the record in `room`.
#[inline]
fn write_record(room: &mut [u8], width: usize, (member, score): Entry<'_>) {
    match room.first_chunk_mut() {
        Some(word) => *word = score.to_be_bytes(),
        None => room[..width].copy_from_slice(&score.to_be_bytes()[..width]),
    }
    room[width..][..member.len()].copy_from_slice(member);
}

#[inline]
fn score_width(score: f64) -> usize {
    8 - (score.to_bits().trailing_zeros() as usize / 8).min(7)
}

/// `bytes` is a page followed by exactly the room for the entry.
fn insert(bytes: &mut [u8], index: usize, hash: MemberHash, (member, score): Entry<'_>) {
    let width = score_width(score);
    let record_len = width + member.len();
    let old_len = bytes.len() - 3 - record_len;
    let page = Page::new(&bytes[..old_len]);
    let (count, start) = (page.len(), page.start(index));
    let (tag_at, slot_at, record_at) = (1 + index, 1 + count + 2 * index, 1 + 3 * count + start);
    bytes.copy_within(record_at..old_len, record_at + 3 + record_len);
    bytes.copy_within(slot_at..record_at, slot_at + 3);
    bytes.copy_within(tag_at..slot_at, tag_at + 1);
    bytes[0] += 1;
    bytes[tag_at] = hash.tag();
    bytes[slot_at + 1..slot_at + 3].copy_from_slice(&slot_of(start, width));
    shift_starts(&mut bytes[slot_at + 3..4 + 3 * count], record_len as u16);
    write_record(&mut bytes[record_at + 3..][..record_len], width, (member, score));
}

/// Returns the page's new length.
fn remove(bytes: &mut [u8], range: Range<usize>) -> usize {
    let page = Page::new(bytes);
    let (count, removed) = (page.len(), range.len());
    let (slots, records) = (1 + count, 1 + 3 * count);
    let span = records + page.start(range.start)..records + page.start(range.end);
    shift_starts(&mut bytes[slots + 2 * range.end..records], (span.len() as u16).wrapping_neg());
    bytes[0] -= removed as u8;
    bytes.copy_within(1 + range.end..slots + 2 * range.start, 1 + range.start);
    bytes.copy_within(slots + 2 * range.end..span.start, slots + 2 * range.start - removed);
    bytes.copy_within(span.end.., span.start - 3 * removed);
    bytes.len() - 3 * removed - span.len()
}

#[inline]
fn shift_starts(slots: &mut [u8], by: u16) {
    for slot in slots.as_chunks_mut().0 {
        *slot = u16::from_le_bytes(*slot).wrapping_add(by).to_le_bytes();
    }
}
