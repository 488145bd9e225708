//! Finds the leaf that holds a member, from the member's hash alone.
//!
//! This is extendible hashing: the leading bits of a hash choose a segment, and a full segment
//! splits by itself. Cells keep the whole hash, so neither growing nor splitting reads a member.

use std::mem;

use super::arena::{Id, NONE};
use crate::prefetch::prefetch;
use crate::shareable::Shareable;
use crate::zset::MemberHash;

const SPLIT_CELLS: usize = 512;
const MAX_DEPTH: u32 = 24;
const END: u64 = 1 << 32;

#[derive(Clone, Copy, PartialEq)]
pub struct Cell {
    pub hash: MemberHash,
    pub leaf: Id,
}

const VACANT: Cell = Cell { hash: MemberHash(0), leaf: NONE };

#[derive(Clone)]
pub struct MemberIndex {
    /// The segment for each value of the leading `depth` bits.
    directory: Vec<u32>,
    depth: u32,
    segments: Vec<Segment>,
    cells: usize,
}

/// Linear probing, with at least one vacant cell.
#[derive(Clone)]
struct Segment {
    cells: Shareable<Box<[Cell]>>,
    len: u32,
    /// How many leading bits its hashes share.
    depth: u32,
}

impl Default for MemberIndex {
    fn default() -> Self {
        Self::with_room(0)
    }
}

impl MemberIndex {
    /// Will seldom have to grow before it holds `len` cells.
    pub fn with_room(len: usize) -> Self {
        let depth = len.div_ceil(SPLIT_CELLS).next_power_of_two().ilog2().min(MAX_DEPTH);
        let segments: Vec<_> =
            (0..1 << depth).map(|_| Segment::empty(len >> depth, depth)).collect();
        let cells = segments.iter().map(|segment| segment.cells.len()).sum();
        Self { directory: (0..1 << depth).collect(), depth, cells, segments }
    }

    pub fn memory_bytes(&self) -> usize {
        self.cells * size_of::<Cell>()
            + size_of_val(&self.segments[..])
            + size_of_val(&self.directory[..])
    }

    pub fn share_parts(&mut self) {
        self.segments.iter_mut().for_each(|segment| segment.cells.share());
    }

    #[inline]
    pub fn prefetch(&self, hash: MemberHash) {
        let segment = &self.segments[self.segment_of(hash)];
        let home = segment.cells.as_ptr().wrapping_add(segment.home(hash));
        prefetch(home);
        prefetch(home.wrapping_add(4));
    }

    /// Asks `look` about each leaf that holds a member with this hash, until it has an answer.
    #[inline(always)]
    pub fn find<T>(&self, hash: MemberHash, look: impl Fn(Id) -> Option<T>) -> Option<T> {
        let segment = &self.segments[self.segment_of(hash)];
        let mut at = segment.home(hash);
        loop {
            at = segment.probe(at, |cell| cell.hash == hash);
            let leaf = Some(segment.cells[at].leaf).filter(|&leaf| leaf != NONE)?;
            if let Some(answer) = look(leaf) {
                return Some(answer);
            }
            at += 1;
        }
    }

    #[inline]
    pub fn insert(&mut self, cell: Cell) {
        let segment = &self.segments[self.segment_of(cell.hash)];
        if (segment.len as usize + 1) * 6 > segment.cells.len() * 5 {
            self.resize(cell.hash);
        }
        let segment = self.segment_of(cell.hash);
        self.segments[segment].insert(cell);
    }

    /// Records that a member has moved to another leaf.
    #[inline]
    pub fn relink(&mut self, cell: Cell, leaf: Id) {
        let segment = self.segment_of(cell.hash);
        let segment = &mut self.segments[segment];
        let at = segment.seek(cell);
        segment.cells[at].leaf = leaf;
    }

    #[inline]
    pub fn remove(&mut self, cell: Cell) {
        let segment = self.segment_of(cell.hash);
        let segment = &mut self.segments[segment];
        segment.remove(segment.seek(cell));
        if (segment.len as usize + 4) * 4 < segment.cells.len() {
            self.resize(cell.hash);
        }
    }

    /// The cells of about `count` hashes from `from` on, and the hash to go on from: 0 at the end.
    pub fn scan(&self, mut from: u64, count: usize) -> (Vec<Cell>, u64) {
        let mut found = Vec::new();
        for _ in 0..count.saturating_mul(10) {
            if from >= END || found.len() >= count {
                break;
            }
            let segment = &self.segments[self.segment_of(MemberHash(from as u32))];
            let span = END >> segment.depth;
            let wanted = (count - found.len()).min(SPLIT_CELLS) as u64;
            let share = (span * wanted).div_ceil(segment.len.max(1).into());
            let hashes = from..(from + share).min((from / span + 1) * span);
            found.extend(segment.occupied().filter(|cell| hashes.contains(&cell.hash.0.into())));
            from = hashes.end;
        }
        (found, if from < END { from } else { 0 })
    }

    #[inline]
    fn segment_of(&self, hash: MemberHash) -> usize {
        self.directory[(u64::from(hash.0) >> (32 - self.depth)) as usize] as usize
    }

    /// Rebuilds the segment of `hash` to fit its cells, as two if they are many.
    #[cold]
    fn resize(&mut self, hash: MemberHash) {
        let at = self.segment_of(hash);
        let mut cells: Vec<Cell> = self.segments[at].occupied().collect();
        let mut depth = self.segments[at].depth;
        if cells.len() >= SPLIT_CELLS && depth < MAX_DEPTH {
            depth += 1;
            if depth > self.depth {
                self.directory = self.directory.iter().flat_map(|&segment| [segment; 2]).collect();
                self.depth = depth;
            }
            let high: Vec<Cell> =
                cells.extract_if(.., |cell| cell.hash.0 >> (32 - depth) & 1 == 1).collect();
            let (prefix, spare) = ((hash.0 >> (32 - depth) | 1) as usize, self.depth - depth);
            self.directory[prefix << spare..(prefix + 1) << spare].fill(self.segments.len() as u32);
            let high = Segment::new(&high, depth);
            self.cells += high.cells.len();
            self.segments.push(high);
        }
        let segment = Segment::new(&cells, depth);
        self.cells += segment.cells.len();
        self.cells -= mem::replace(&mut self.segments[at], segment).cells.len();
    }
}

impl Segment {
    fn empty(len: usize, depth: u32) -> Self {
        let room = len * 3 / 2 + 8;
        let room = room.next_multiple_of(room.next_power_of_two() / 8); // an allocator class
        Self { cells: Shareable::Own(vec![VACANT; room].into()), len: 0, depth }
    }

    fn new(cells: &[Cell], depth: u32) -> Self {
        let mut segment = Self::empty(cells.len(), depth);
        cells.iter().for_each(|&cell| segment.insert(cell));
        segment
    }

    fn occupied(&self) -> impl Iterator<Item = Cell> {
        self.cells.iter().copied().filter(|cell| cell.leaf != NONE)
    }

    /// Homes do not follow the order of hashes, so members that arrive in scan order spread out.
    #[inline]
    fn home(&self, hash: MemberHash) -> usize {
        ((u64::from(hash.0.wrapping_mul(0x9e37_79b1)) * self.cells.len() as u64) >> 32) as usize
    }

    /// The first cell from `from` on, going round, that is vacant or `is_wanted`.
    #[inline(always)]
    fn probe(&self, from: usize, is_wanted: impl Fn(Cell) -> bool) -> usize {
        let (before, after) = self.cells.split_at(from);
        let stops = |&cell: &Cell| cell.leaf == NONE || is_wanted(cell);
        let found = after.iter().position(stops).map(|offset| from + offset);
        found.or_else(|| before.iter().position(stops)).expect("a cell is vacant")
    }

    #[inline]
    fn seek(&self, cell: Cell) -> usize {
        let at = self.probe(self.home(cell.hash), |other| other == cell);
        assert!(self.cells[at] == cell, "every member has a cell");
        at
    }

    #[inline]
    fn insert(&mut self, cell: Cell) {
        let at = self.probe(self.home(cell.hash), |_| false);
        self.cells[at] = cell;
        self.len += 1;
    }

    #[inline]
    fn remove(&mut self, mut gap: usize) {
        let room = self.cells.len();
        let distance =
            |from: usize, to: usize| if to >= from { to - from } else { to + room - from };
        for at in (gap + 1..room).chain(0..gap) {
            let cell = self.cells[at];
            if cell.leaf == NONE {
                break;
            }
            if distance(self.home(cell.hash), at) >= distance(gap, at) {
                self.cells[gap] = cell;
                gap = at;
            }
        }
        self.cells[gap] = VACANT;
        self.len -= 1;
    }
}
