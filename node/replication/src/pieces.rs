//! The log's bytes in memory. A large batch hands over its buffer, so no copy is made under the log's lock.

use std::collections::VecDeque;
use std::mem;

use keelkv_engine::Offset;

/// Less than this is cheaper to copy than to keep track of.
pub const HANDED_BYTES: usize = 1024;
/// The log lets go of whole pieces, so none is larger than this.
pub const PIECE_BYTES: usize = 256 << 10;
const OPEN_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Pieces {
    /// Each with its offset.
    closed: VecDeque<(Offset, Vec<u8>)>,
    closed_capacity: usize,
    /// The last piece, to which small writes are copied.
    open: Vec<u8>,
    head: Offset,
}

impl Pieces {
    pub fn starting_at(head: Offset) -> Self {
        Self { head, ..Self::default() }
    }

    pub fn start(&self) -> Offset {
        self.closed.front().map_or(self.open_start(), |(start, _)| *start)
    }

    pub fn head(&self) -> Offset {
        self.head
    }

    pub fn memory_bytes(&self) -> usize {
        self.closed_capacity + self.open.capacity()
    }

    pub fn copy(&mut self, bytes: &[u8]) {
        if self.open.capacity() - self.open.len() < bytes.len() {
            let room = (2 * self.open.len()).min(OPEN_BYTES).max(bytes.len());
            self.close(Vec::with_capacity(room));
        }
        self.open.extend_from_slice(bytes);
        self.head += bytes.len() as Offset;
    }

    pub fn adopt(&mut self, piece: Vec<u8>) {
        if self.open.len() < self.open.capacity() / 4 * 3 {
            self.open.shrink_to_fit();
        }
        self.close(piece);
        self.head += self.open.len() as Offset;
    }

    /// Removes the oldest piece, if it ends at or before `needed`.
    pub fn pop_before(&mut self, needed: Offset) -> Option<Vec<u8>> {
        let is_unneeded =
            |(start, piece): &mut (Offset, Vec<u8>)| *start + piece.len() as Offset <= needed;
        let (_, piece) = self.closed.pop_front_if(is_unneeded)?;
        self.closed_capacity -= piece.capacity();
        Some(piece)
    }

    /// The bytes from `offset` on, which must not be before the start.
    pub fn from(&self, offset: Offset) -> impl Iterator<Item = &[u8]> {
        let first =
            self.closed.partition_point(|(start, piece)| start + piece.len() as Offset <= offset);
        let closed = self.closed.range(first..).map(|(start, piece)| (*start, piece));
        let all = closed.chain([(self.open_start(), &self.open)]);
        all.map(move |(start, piece)| &piece[offset.saturating_sub(start) as usize..])
    }

    fn open_start(&self) -> Offset {
        self.head - self.open.len() as Offset
    }

    fn close(&mut self, next: Vec<u8>) {
        let (start, piece) = (self.open_start(), mem::replace(&mut self.open, next));
        if !piece.is_empty() {
            self.closed_capacity += piece.capacity();
            self.closed.push_back((start, piece));
        }
    }
}
