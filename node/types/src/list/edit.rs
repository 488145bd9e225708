//! Changes to a list, and its moves between encodings.

use std::ops::Range;

use super::appender::Room;
use super::chunk::Fill;
use super::chunked::Chunked;
use super::run::{self, Frame, Run};
use super::{End, List, ListRef, inline_run, without};
use crate::{Item, Type};

/// Beyond this, moving the body at each push or pop on the left costs more than a box does.
/// It is far below the least that `list-max-listpack-size` can allow in bytes.
const MAX_INLINE_BYTES: usize = 1024;
const MAX_INLINE_COUNT: usize = u8::MAX as usize;

/// Indexes given to these methods must lie within the list.
pub struct ListMut<'a> {
    pub(super) item: &'a mut Item,
    pub(super) fill: Fill,
}

impl ListMut<'_> {
    #[inline]
    pub fn view(&self) -> ListRef<'_> {
        List::view(self.item)
    }

    /// Returns the new length.
    #[inline]
    pub fn push(&mut self, end: End, element: &[u8]) -> usize {
        self.push_all(end, [element].into_iter())
    }

    /// Pushes the elements one after another, and returns the new length.
    #[inline]
    pub fn push_all<'e>(
        &mut self,
        end: End,
        elements: impl Iterator<Item = &'e [u8]> + Clone,
    ) -> usize {
        let fill = self.fill;
        let (count, bytes) =
            elements.clone().fold((0, 0), |(count, bytes), next| (count + 1, bytes + next.len()));
        if let Some(list) = self.grow(count, bytes) {
            elements.for_each(|element| list.push(end, element, fill));
            return list.len();
        }
        if count > 1 {
            self.push_inline(end, elements, count);
        } else if let Some(element) = { elements }.next() {
            let at = if end == End::Left { 0 } else { inline_run(self.item).bytes.len() };
            self.splice_inline(at..at, 0, element);
        }
        inline_run(self.item).count
    }

    /// On the right.
    pub(super) fn room(&self) -> Room {
        if let Some(list) = self.item.boxed::<Chunked>() {
            return list.room(self.fill);
        }
        let run = inline_run(self.item);
        Room {
            count: self.fill.count.min(MAX_INLINE_COUNT).saturating_sub(run.count),
            run_bytes: MAX_INLINE_BYTES.saturating_sub(run.bytes.len()),
            listpack_bytes: usize::MAX,
        }
    }

    /// Adds a run for which there is [`Self::room`].
    pub(super) fn append(&mut self, run: Run<'_>, listpack_bytes: usize) {
        if let Some(list) = self.item.boxed_mut::<Chunked>() {
            return list.append(run, listpack_bytes);
        }
        let old = inline_run(self.item);
        let (count, len) = ((old.count + run.count) as u8, self.item.body().len());
        self.item.splice(len..len, &[if len == 0 { &[0] } else { &[] }, run.bytes]);
        self.item.body_mut()[0] = count;
    }

    /// Removes `count` elements at one end.
    #[inline]
    pub fn cut(&mut self, end: End, count: usize) {
        self.keep_between(if end == End::Left { (count, 0) } else { (0, count) });
    }

    /// Removes what lies outside `range`.
    pub fn trim(&mut self, range: Range<usize>) {
        self.keep_between((range.start, self.view().len() - range.end));
    }

    /// Adds an element on one side of the first copy of `pivot`. False if there is none.
    pub fn insert(&mut self, pivot: &[u8], side: End, element: &[u8]) -> bool {
        self.grow(1, element.len());
        let Some(pivot) = self.view().iter().position(|other| other == pivot) else { return false };
        if let Some(list) = self.item.boxed_mut::<Chunked>() {
            list.insert(pivot, side, element, self.fill);
        } else {
            let index = pivot + usize::from(side == End::Right);
            self.splice_inline(inline_run(self.item).span(index..index), 0, element);
        }
        true
    }

    /// False without an index. As in Redis, the encoding can change even then.
    pub fn set(&mut self, index: Option<usize>, element: &[u8]) -> bool {
        let fill = self.fill;
        match (self.grow(1, element.len()), index) {
            (_, None) => return false,
            (Some(list), Some(index)) => list.set(index, element, fill),
            (None, Some(index)) => {
                self.splice_inline(inline_run(self.item).span(index..index + 1), 1, element);
            }
        }
        self.shrunk();
        true
    }

    /// Removes up to `limit` copies of `element`, starting from one end, and returns how many.
    pub fn remove_equal(&mut self, from: End, element: &[u8], limit: usize) -> usize {
        if let Some(list) = self.item.boxed_mut::<Chunked>() {
            let removed = list.remove_equal(from, element, limit);
            if removed > 0 {
                self.shrunk();
            }
            return removed;
        }
        let run = inline_run(self.item);
        let Some((bytes, count)) = without(run, from, element, limit) else { return 0 };
        let removed = run.count - count;
        self.set_inline(Run { bytes: &bytes, count });
        removed
    }

    #[inline]
    fn keep_between(&mut self, (left, right): (usize, usize)) {
        let run = inline_run(self.item);
        if left + right == run.count && !self.item.is_boxed() {
            return self.item.set_body(&[]);
        }
        if let Some(list) = self.item.boxed_mut::<Chunked>() {
            for (end, count) in [(End::Left, left), (End::Right, right)] {
                if count > 0 {
                    list.cut(end, count);
                }
            }
            return self.shrunk();
        }
        let run = inline_run(self.item);
        let (kept, total) = (run.span(left..run.count - right), run.bytes.len());
        let count = (run.count - left - right) as u8;
        if right > 0 {
            self.item.splice(1 + kept.end..1 + total, &[]);
        }
        self.item.splice(0..1 + kept.start, &[&[count]]);
    }

    /// Makes ready for `count` more elements of `bytes` in all. Returns the list if it is boxed.
    #[inline]
    fn grow(&mut self, count: usize, bytes: usize) -> Option<&mut Chunked> {
        if !self.item.is_boxed() {
            let run = inline_run(self.item);
            if self.fits_inline(run.count + count, run.bytes.len() + bytes + 2 * count) {
                return None;
            }
            self.item.set_boxed(Chunked::new(run));
        }
        let list = self.item.boxed_mut::<Chunked>()?;
        list.expect(count, bytes, self.fill);
        Some(list)
    }

    #[inline]
    fn fits_inline(&self, count: usize, bytes: usize) -> bool {
        bytes <= MAX_INLINE_BYTES && count <= self.fill.count.min(MAX_INLINE_COUNT)
    }

    /// Moves the body once for all the `count` elements.
    fn push_inline<'e>(
        &mut self,
        end: End,
        elements: impl Iterator<Item = &'e [u8]> + Clone,
        count: usize,
    ) {
        let (old, added) =
            (inline_run(self.item), elements.clone().map(run::framed_len).sum::<usize>());
        let (old_len, count) = (old.bytes.len(), old.count + count);
        self.item.resize_body(1 + old_len + added);
        let (count_byte, bytes) = self.item.body_mut().split_at_mut(1);
        count_byte[0] = count as u8;
        let mut at = if end == End::Left { added } else { old_len };
        if end == End::Left {
            bytes.copy_within(..old_len, added);
        }
        for element in elements {
            let len = run::framed_len(element);
            let start = if end == End::Left { at - len } else { at };
            run::write(&mut bytes[start..start + len], element);
            at = if end == End::Left { start } else { start + len };
        }
    }

    #[inline]
    fn shrunk(&mut self) {
        if let Some(list) = self.item.boxed_mut::<Chunked>()
            && let Some(Run { bytes, count }) = list.repack(self.fill)
            && bytes.len() <= MAX_INLINE_BYTES / 2
            && count <= MAX_INLINE_COUNT / 2
        {
            let bytes = bytes.to_vec();
            self.set_inline(Run { bytes: &bytes, count });
        }
    }

    fn set_inline(&mut self, run: Run<'_>) {
        self.item.set_body(&[]);
        if run.count > 0 {
            self.item.splice(0..0, &[&[run.count as u8], run.bytes]);
        }
    }

    /// Puts `element` in the place of the `replaced` elements that lie in `span`.
    #[inline]
    fn splice_inline(&mut self, span: Range<usize>, replaced: u8, element: &[u8]) {
        let frame = Frame::new(element);
        let [before, element, after] = frame.around(element);
        if self.item.body().is_empty() {
            return self.item.splice(0..0, &[&[1], before, element, after]);
        }
        self.item.splice(1 + span.start..1 + span.end, &[before, element, after]);
        self.item.body_mut()[0] += 1 - replaced;
    }
}
