//! One piece of a large list: a run with spare room at both ends.

use std::ops::Range;

use super::End;
use super::run::{self, Run};
use crate::listpack_size;
use crate::prefetch::prefetch;
use crate::shareable::Shareable;

/// How full a chunk may be, from `list-max-listpack-size`.
#[derive(Clone, Copy)]
pub struct Fill {
    pub bytes: usize,
    pub count: usize,
}

impl Fill {
    #[inline]
    pub fn new(setting: i64) -> Self {
        match usize::try_from(setting) {
            Ok(count) => Self { bytes: 8192, count: count.max(1) },
            Err(_) => Self { bytes: 2048 << setting.unsigned_abs().min(5), count: usize::MAX },
        }
    }

    #[inline]
    pub fn allows(self, listpack_bytes: usize, count: usize) -> bool {
        listpack_bytes <= self.bytes && count <= self.count
    }

    /// The size at which a list counts as packed again, low enough that it does not flap.
    pub fn halved(self) -> Self {
        match self.count {
            usize::MAX => Self { bytes: self.bytes / 2, ..self },
            count => Self { count: count / 2, ..self },
        }
    }
}

#[derive(Clone)]
pub struct Chunk {
    buffer: Shareable<Box<[u8]>>,
    used: Range<usize>,
    pub count: usize,
    pub listpack_bytes: usize,
    /// The position of the first element, counted from an origin that the list's chunks share.
    pub position: isize,
}

impl Chunk {
    pub fn new(run: Run<'_>) -> Self {
        Self {
            buffer: Shareable::Own(run.bytes.into()),
            used: 0..run.bytes.len(),
            count: run.count,
            listpack_bytes: listpack_size::EMPTY + run.map(listpack_size::of).sum::<usize>(),
            position: 0,
        }
    }

    #[inline]
    pub fn run(&self) -> Run<'_> {
        Run { bytes: &self.buffer[self.used.clone()], count: self.count }
    }

    #[inline]
    pub fn memory_bytes(&self) -> usize {
        self.buffer.len()
    }

    #[inline]
    pub fn prefetch(&self, end: End) {
        let edge = if end == End::Left { self.used.start } else { self.used.end };
        let edge = self.buffer.as_ptr().wrapping_add(edge);
        [-32, 32].into_iter().for_each(|offset| prefetch(edge.wrapping_offset(offset)));
    }

    #[inline]
    pub fn accepts(&self, element: &[u8], fill: Fill) -> bool {
        fill.allows(self.listpack_bytes + listpack_size::expected(element), self.count + 1)
    }

    #[inline]
    pub fn push(&mut self, end: End, element: &[u8]) {
        let len = run::framed_len(element);
        self.reserve(end, len);
        let at = match end {
            End::Left => {
                self.used.start -= len;
                self.position -= 1;
                self.used.start
            }
            End::Right => {
                self.used.end += len;
                self.used.end - len
            }
        };
        self.fill_gap(at..at + len, element);
    }

    pub fn insert(&mut self, index: usize, element: &[u8]) {
        let len = run::framed_len(element);
        self.reserve(End::Right, len);
        let at = self.used.start + self.run().span(index..index).start;
        self.buffer.copy_within(at..self.used.end, at + len);
        self.used.end += len;
        self.fill_gap(at..at + len, element);
    }

    pub fn set(&mut self, index: usize, element: &[u8]) {
        let len = run::framed_len(element);
        let old = self.run().span(index..index + 1);
        self.uncount(old.clone(), 1);
        self.reserve(End::Right, len.saturating_sub(old.len()));
        let at = self.used.start + old.start;
        if len != old.len() {
            self.buffer.copy_within(at + old.len()..self.used.end, at + len);
            self.used.end = self.used.end + len - old.len();
        }
        self.fill_gap(at..at + len, element);
        if old.len() > self.used.len() * 2 {
            self.shrink();
        }
    }

    /// Removes `count` elements at one end.
    #[inline]
    pub fn cut(&mut self, end: End, count: usize) {
        let mut run = self.run();
        let mut freed = 0;
        for _ in 0..count {
            let element = if end == End::Left { run.next() } else { run.next_back() };
            freed += element.map_or(0, listpack_size::of);
        }
        let kept = run.bytes.len();
        match end {
            End::Left => {
                self.used.start = self.used.end - kept;
                self.position += count as isize;
            }
            End::Right => self.used.end = self.used.start + kept,
        }
        self.count -= count;
        self.listpack_bytes -= freed;
    }

    pub fn split_off(&mut self, index: usize) -> Self {
        let tail = Self::new(self.run().slice(index..self.count));
        self.cut(End::Right, tail.count);
        self.shrink();
        tail
    }

    /// `listpack_bytes` are those of the run's elements.
    pub fn append(&mut self, run: Run<'_>, listpack_bytes: usize) {
        self.buffer = Shareable::Own([self.run().bytes, run.bytes].concat().into());
        self.used = 0..self.buffer.len();
        self.count += run.count;
        self.listpack_bytes += listpack_bytes;
    }

    pub fn share(&mut self) {
        self.buffer.share();
    }

    /// Gives up the spare room.
    pub fn shrink(&mut self) {
        if self.used.len() < self.buffer.len() {
            self.buffer = Shareable::Own(self.run().bytes.into());
            self.used = 0..self.buffer.len();
        }
    }

    #[inline]
    fn fill_gap(&mut self, gap: Range<usize>, element: &[u8]) {
        run::write(&mut self.buffer[gap], element);
        self.count += 1;
        self.listpack_bytes += listpack_size::of(element);
    }

    fn uncount(&mut self, span: Range<usize>, count: usize) {
        let gone = Run { bytes: &self.run().bytes[span], count };
        self.listpack_bytes -= gone.map(listpack_size::of).sum::<usize>();
        self.count -= count;
    }

    #[inline]
    fn reserve(&mut self, end: End, len: usize) {
        let room =
            if end == End::Left { self.used.start } else { self.buffer.len() - self.used.end };
        if room < len {
            self.make_room(end, len);
        }
    }

    /// Most of the spare room goes to the end that asked, and some to the other, so that pushes
    /// at alternate ends do not move the run each time.
    #[cold]
    fn make_room(&mut self, end: End, len: usize) {
        let used = self.used.len();
        let fits = used + len + used / 4 <= self.buffer.len();
        let capacity = if fits { self.buffer.len() } else { used + len + used / 2 };
        let spare = capacity - used - len;
        let start = if end == End::Left { len + spare - spare / 8 } else { spare / 8 };
        if fits {
            self.buffer.copy_within(self.used.clone(), start);
        } else {
            let mut buffer = vec![0; capacity];
            buffer[start..start + used].copy_from_slice(self.run().bytes);
            self.buffer = Shareable::Own(buffer.into());
        }
        self.used = start..start + used;
    }
}
