//! A large list: a deque of chunks, which an index finds by binary search.
//!
//! Chunks fill, split and merge at the sizes at which Redis's do, because OBJECT ENCODING says
//! "listpack" again only when one chunk is left.

use std::collections::VecDeque;
use std::ops::Range;

use super::appender::Room;
use super::chunk::{Chunk, Fill};
use super::run::Run;
use super::{Elements, End, without};
use crate::prefetch::prefetch;
use crate::{Large, listpack_size};

#[derive(Clone)]
pub struct Chunked {
    /// Never empty. Only an empty list has an empty chunk.
    chunks: VecDeque<Chunk>,
    len: usize,
    chunk_bytes: usize,
    /// Whether Redis would hold the list in one listpack. It has one chunk then.
    packed: bool,
}

impl Chunked {
    pub fn new(run: Run<'_>) -> Self {
        let chunks = VecDeque::from([Chunk::new(run)]);
        Self { chunks, len: run.count, chunk_bytes: run.bytes.len(), packed: true }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn range(&self, range: Range<usize>) -> Elements<'_> {
        if range.is_empty() {
            return Elements::default();
        }
        let (first, start) = self.locate(range.start);
        let run = self.chunks[first].run();
        if start + range.len() <= run.count {
            return run.slice(start..start + range.len()).into();
        }
        let (last, end) = self.locate(range.end - 1);
        Elements {
            front: run.slice(start..run.count),
            middle: self.chunks.range(first + 1..last),
            back: self.chunks[last].run().slice(0..end + 1),
            len: range.len(),
        }
    }

    #[inline]
    pub fn edge(&self, end: End) -> Run<'_> {
        self.chunks[self.edge_index(end)].run()
    }

    #[inline]
    pub fn prefetch(&self, end: End, round: u8) -> bool {
        let chunk = &self.chunks[self.edge_index(end)];
        if round == 0 {
            prefetch(chunk);
            prefetch(&chunk.position);
        } else {
            chunk.prefetch(end);
        }
        round == 0
    }

    /// Must come before elements are added, with their number and total length.
    #[inline]
    pub fn expect(&mut self, count: usize, bytes: usize, fill: Fill) {
        self.packed =
            self.packed && fill.allows(self.chunks[0].listpack_bytes + bytes, self.len + count);
    }

    /// Must follow a removal. Returns the whole list if it counts as packed.
    #[inline]
    pub fn repack(&mut self, fill: Fill) -> Option<Run<'_>> {
        if self.chunks.len() > 1 {
            return None;
        }
        let only = &self.chunks[0];
        self.packed = self.packed || fill.halved().allows(only.listpack_bytes, only.count);
        self.packed.then(|| only.run())
    }

    #[inline]
    pub fn push(&mut self, end: End, element: &[u8], fill: Fill) {
        let mut at = self.edge_index(end);
        if !self.fits(at, element, fill) {
            self.edit(at, Chunk::shrink);
            let mut chunk = Chunk::new(Run::default());
            chunk.position = self.chunks[0].position;
            if end == End::Right {
                chunk.position += self.len as isize;
                at += 1;
            }
            self.add_chunk(at, chunk);
        }
        self.edit(at, |chunk| chunk.push(end, element));
    }

    /// In the last chunk.
    pub fn room(&self, fill: Fill) -> Room {
        let last = &self.chunks[self.chunks.len() - 1];
        let bytes = fill.bytes.saturating_sub(last.listpack_bytes);
        Room {
            count: fill.count.saturating_sub(last.count),
            run_bytes: bytes,
            listpack_bytes: bytes,
        }
    }

    pub fn append(&mut self, run: Run<'_>, listpack_bytes: usize) {
        self.edit(self.chunks.len() - 1, |chunk| chunk.append(run, listpack_bytes));
    }

    /// Removes `count` elements at one end. The list has that many.
    #[inline]
    pub fn cut(&mut self, end: End, mut count: usize) {
        loop {
            let at = self.edge_index(end);
            if count < self.chunks[at].count || self.chunks.len() == 1 {
                return self.edit(at, |chunk| chunk.cut(end, count));
            }
            count -= self.remove_chunk(at).count;
        }
    }

    /// Adds an element on one side of the element at `pivot`.
    pub fn insert(&mut self, pivot: usize, side: End, element: &[u8], fill: Fill) {
        let (at, offset) = self.locate(pivot);
        let offset = offset + usize::from(side == End::Right);
        let count = self.chunks[at].count;
        if self.fits(at, element, fill) {
            self.edit(at, |chunk| chunk.insert(offset, element));
        } else if offset == count && self.fits(at + 1, element, fill) {
            self.edit(at + 1, |next| next.push(End::Left, element));
        } else if offset == 0 && at > 0 && self.fits(at - 1, element, fill) {
            self.edit(at - 1, |previous| previous.push(End::Right, element));
        } else if offset == 0 || offset == count || element.len() > fill.bytes {
            self.insert_alone(at, offset, element);
        } else {
            self.split(at, offset);
            let (center, other) = if side == End::Right { (at, at + 1) } else { (at + 1, at) };
            self.edit(other, |chunk| chunk.push(side.opposite(), element));
            self.merge_around(center, fill);
        }
        self.renumber();
    }

    pub fn set(&mut self, index: usize, element: &[u8], fill: Fill) {
        let (at, offset) = self.locate(index);
        self.edit(at, |chunk| chunk.set(offset, element));
        // Repeated replacements must not grow one chunk without bound.
        let Chunk { count, listpack_bytes, .. } = self.chunks[at];
        if count > 1 && (element.len() > fill.bytes || listpack_bytes > 4 * fill.bytes) {
            self.packed = false;
            self.split(at, offset + 1);
            self.split(at, offset);
            self.renumber();
        }
    }

    /// Removes up to `limit` copies of `element`, starting from one end.
    pub fn remove_equal(&mut self, from: End, element: &[u8], limit: usize) -> usize {
        let (before, last) = (self.len, self.chunks.len() - 1);
        for step in 0..=last {
            let at = if from == End::Left { step } else { last - step };
            let wanted = limit - (before - self.len);
            if wanted == 0 {
                break;
            }
            if let Some((bytes, count)) = without(self.chunks[at].run(), from, element, wanted) {
                self.edit(at, |chunk| *chunk = Chunk::new(Run { bytes: &bytes, count }));
            }
        }
        if self.len < before {
            self.chunks.retain(|chunk| chunk.count > 0);
            if self.chunks.is_empty() {
                self.chunks.push_back(Chunk::new(Run::default()));
            }
            self.renumber();
        }
        before - self.len
    }

    /// The chunk that holds an index, and the index within it.
    #[inline]
    fn locate(&self, index: usize) -> (usize, usize) {
        let first = &self.chunks[0];
        if index < first.count {
            return (0, index);
        }
        let position = first.position + index as isize;
        let mut at = self.chunks.len() - 1;
        if position < self.chunks[at].position {
            at = self.chunks.partition_point(|chunk| chunk.position <= position) - 1;
        }
        (at, (position - self.chunks[at].position) as usize)
    }

    #[inline]
    fn edge_index(&self, end: End) -> usize {
        if end == End::Left { 0 } else { self.chunks.len() - 1 }
    }

    #[inline]
    fn fits(&self, at: usize, element: &[u8], fill: Fill) -> bool {
        let chunk = self.chunks.get(at);
        chunk.is_some_and(|chunk| self.packed || chunk.count == 0 || chunk.accepts(element, fill))
    }

    #[inline]
    fn edit<T>(&mut self, at: usize, edit: impl FnOnce(&mut Chunk) -> T) -> T {
        let chunk = &mut self.chunks[at];
        let (count, bytes) = (chunk.count, chunk.memory_bytes());
        let result = edit(chunk);
        self.len = self.len - count + chunk.count;
        self.chunk_bytes = self.chunk_bytes - bytes + chunk.memory_bytes();
        result
    }

    fn add_chunk(&mut self, at: usize, chunk: Chunk) {
        self.len += chunk.count;
        self.chunk_bytes += chunk.memory_bytes();
        self.chunks.insert(at, chunk);
    }

    fn remove_chunk(&mut self, at: usize) -> Chunk {
        let chunk = self.chunks.remove(at).expect("the chunk exists");
        self.len -= chunk.count;
        self.chunk_bytes -= chunk.memory_bytes();
        if self.chunks.len() < self.chunks.capacity() / 8 {
            self.chunks.shrink_to(self.chunks.len() * 2);
        }
        chunk
    }

    /// Makes a chunk end at `offset`, unless that would leave an empty one.
    fn split(&mut self, at: usize, offset: usize) {
        if (1..self.chunks[at].count).contains(&offset) {
            let tail = self.edit(at, |chunk| chunk.split_off(offset));
            self.add_chunk(at + 1, tail);
        }
    }

    fn insert_alone(&mut self, at: usize, offset: usize, element: &[u8]) {
        self.split(at, offset);
        let mut chunk = Chunk::new(Run::default());
        chunk.push(End::Right, element);
        self.add_chunk(at + usize::from(offset > 0), chunk);
    }

    fn merge_around(&mut self, mut center: usize, fill: Fill) {
        if center >= 2 && self.merge_with_next(center - 2, fill) {
            center -= 1;
        }
        self.merge_with_next(center + 1, fill);
        if center >= 1 && self.merge_with_next(center - 1, fill) {
            center -= 1;
        }
        self.merge_with_next(center, fill);
    }

    fn merge_with_next(&mut self, at: usize, fill: Fill) -> bool {
        let Some(next) = self.chunks.get(at + 1) else { return false };
        let chunk = &self.chunks[at];
        let bytes = chunk.listpack_bytes + next.listpack_bytes - listpack_size::EMPTY;
        let fits = fill.allows(bytes, chunk.count + next.count);
        if fits {
            let next = self.remove_chunk(at + 1);
            self.edit(at, |chunk| {
                chunk.append(next.run(), next.listpack_bytes - listpack_size::EMPTY)
            });
        }
        fits
    }

    fn renumber(&mut self) {
        let mut position = 0;
        for chunk in &mut self.chunks {
            chunk.position = position;
            position += chunk.count as isize;
        }
    }
}

impl Large for Chunked {
    fn elements(&self) -> usize {
        self.len
    }

    fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.chunks.capacity() * size_of::<Chunk>() + self.chunk_bytes
    }

    fn is_slow_to_free(&self) -> bool {
        self.chunks.len() > 64 // each is several pages
    }

    fn encoding(&self) -> &'static str {
        if self.packed { "listpack" } else { "quicklist" }
    }

    fn duplicate(&self) -> Box<dyn Large> {
        Box::new(self.clone())
    }

    fn share_parts(&mut self) {
        self.chunks.iter_mut().for_each(Chunk::share);
    }
}
