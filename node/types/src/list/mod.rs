//! Lists. A small one lies in its item's body, as a count byte and a run of elements.

mod appender;
mod chunk;
mod chunked;
mod edit;
mod run;
#[cfg(test)]
mod tests;

use std::collections::vec_deque;
use std::ops::Range;

pub use appender::Appender;
use chunk::{Chunk, Fill};
use chunked::Chunked;
pub use edit::ListMut;
use run::Run;

use crate::{Item, Kind, Limits, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Left,
    Right,
}

impl End {
    fn opposite(self) -> Self {
        if self == Self::Left { Self::Right } else { Self::Left }
    }
}

pub struct List;

impl Type for List {
    const KIND: Kind = Kind::List;
    type Ref<'a> = ListRef<'a>;
    type Mut<'a> = ListMut<'a>;

    #[inline]
    fn view(item: &Item) -> ListRef<'_> {
        ListRef(item.boxed().map_or_else(|| Form::Inline(inline_run(item)), Form::Chunked))
    }

    #[inline]
    fn edit<'a>(item: &'a mut Item, limits: &'a Limits) -> ListMut<'a> {
        ListMut { item, fill: Fill::new(limits.list_max_listpack_size) }
    }
}

impl List {
    /// Starts loading one end of a large list, a step each round.
    /// Returns whether there is another step.
    #[inline]
    pub fn prefetch(item: &Item, end: End, round: u8) -> bool {
        item.boxed::<Chunked>().is_some_and(|list| list.prefetch(end, round))
    }
}

#[inline]
fn inline_run(item: &Item) -> Run<'_> {
    match item.body() {
        [count, bytes @ ..] => Run { bytes, count: usize::from(*count) },
        [] => Run::default(),
    }
}

#[derive(Clone, Copy)]
enum Form<'a> {
    Inline(Run<'a>),
    Chunked(&'a Chunked),
}

#[derive(Clone, Copy)]
pub struct ListRef<'a>(Form<'a>);

impl<'a> ListRef<'a> {
    #[inline]
    pub fn len(self) -> usize {
        match self.0 {
            Form::Inline(run) => run.count,
            Form::Chunked(list) => list.len(),
        }
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn iter(self) -> Elements<'a> {
        self.range(0..self.len())
    }

    /// `range` must lie within the list.
    #[inline]
    pub fn range(self, range: Range<usize>) -> Elements<'a> {
        match self.0 {
            Form::Inline(run) => run.slice(range).into(),
            Form::Chunked(list) => list.range(range),
        }
    }

    #[inline]
    pub fn get(self, index: usize) -> Option<&'a [u8]> {
        if index < self.len() { self.range(index..index + 1).next() } else { None }
    }

    /// The element at one end.
    #[inline]
    pub fn peek(self, end: End) -> Option<&'a [u8]> {
        let mut run = match self.0 {
            Form::Inline(run) => run,
            Form::Chunked(list) => list.edge(end),
        };
        if end == End::Left { run.next() } else { run.next_back() }
    }

    /// The elements in the order in which pops at one end would take them.
    #[inline]
    pub fn iter_from(self, end: End) -> impl Iterator<Item = &'a [u8]> {
        let mut all = self.iter();
        std::iter::from_fn(move || if end == End::Left { all.next() } else { all.next_back() })
    }
}

#[derive(Clone, Default)]
pub struct Elements<'a> {
    front: Run<'a>,
    middle: vec_deque::Iter<'a, Chunk>,
    back: Run<'a>,
    len: usize,
}

impl<'a> From<Run<'a>> for Elements<'a> {
    #[inline]
    fn from(front: Run<'a>) -> Self {
        Self { front, len: front.count, ..Self::default() }
    }
}

impl<'a> Iterator for Elements<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        self.len = self.len.checked_sub(1)?;
        if self.front.count == 0 {
            let Some(chunk) = self.middle.next() else { return self.back.next() };
            self.front = chunk.run();
        }
        self.front.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.len, Some(self.len))
    }
}

impl DoubleEndedIterator for Elements<'_> {
    #[inline]
    fn next_back(&mut self) -> Option<Self::Item> {
        self.len = self.len.checked_sub(1)?;
        if self.back.count == 0 {
            let Some(chunk) = self.middle.next_back() else { return self.front.next_back() };
            self.back = chunk.run();
        }
        self.back.next_back()
    }
}

impl ExactSizeIterator for Elements<'_> {}

/// The bytes and count of `run` less up to `limit` copies of `element`, if it has any.
fn without(run: Run<'_>, from: End, element: &[u8], limit: usize) -> Option<(Vec<u8>, usize)> {
    let copies = run.filter(|candidate| *candidate == element).count();
    let removed = copies.min(limit);
    if removed == 0 {
        return None;
    }
    let doomed = if from == End::Left { 0..removed } else { copies - removed..copies };
    let mut bytes = Vec::with_capacity(run.bytes.len());
    let (mut at, mut seen) = (0, 0);
    for candidate in run {
        let (is_copy, len) = (candidate == element, run::framed_len(candidate));
        if !(is_copy && doomed.contains(&seen)) {
            bytes.extend_from_slice(&run.bytes[at..at + len]);
        }
        at += len;
        seen += usize::from(is_copy);
    }
    Some((bytes, run.count - removed))
}
