//! Reads and edits an item's inline value.

use std::ops::Range;
use std::{ptr, slice};

use super::shape::*;
use super::{Item, UnixMs, copy_parts};

impl Item {
    /// The inline value; empty if the value is boxed.
    #[inline]
    pub fn body(&self) -> &[u8] {
        if self.is_boxed() { &[] } else { self.raw_body() }
    }

    #[inline]
    pub fn body_mut(&mut self) -> &mut [u8] {
        let shape = self.shape();
        let len = if self.is_boxed() { 0 } else { shape.body_len };
        // SAFETY: the body is a part of the shape, and a boxed pointer is not handed out.
        unsafe { slice::from_raw_parts_mut(self.at(shape.body_at()), len) }
    }

    /// Makes the value inline, dropping a boxed one.
    #[inline]
    pub fn set_body(&mut self, body: &[u8]) {
        drop(self.take_large());
        self.splice(0..self.shape().body_len, &[body]);
    }

    /// Replaces a range of the inline body with the concatenation of `parts`.
    #[inline]
    pub fn splice(&mut self, range: Range<usize>, parts: &[&[u8]]) {
        let old = self.shape();
        assert!(!self.is_boxed() && range.start <= range.end && range.end <= old.body_len);
        let added: usize = parts.iter().map(|part| part.len()).sum();
        let body_len = old.body_len - range.len() + added;
        let new = Shape::new(old.key_len, self.deadline(), old.has_label, body_len);
        if new.wide != old.wide || new.block_bytes(self.flags()) != old.block_bytes(self.flags()) {
            return self.splice_into_new_allocation(range, parts);
        }
        // SAFETY: the old and the new body start at the same place in an allocation that fits
        // both, and `parts` cannot borrow from `self`.
        unsafe {
            let body = self.at(old.body_at());
            if added != range.len() {
                let tail = old.body_len - range.end;
                ptr::copy(body.add(range.end), body.add(range.start + added), tail);
                self.write_shape(new);
            }
            copy_parts(parts.iter().copied(), body.add(range.start));
        }
    }

    pub(super) fn splice_into_new_allocation(&mut self, range: Range<usize>, parts: &[&[u8]]) {
        let (head, tail) = (&self.body()[..range.start], &self.body()[range.end..]);
        let body = [head].into_iter().chain(parts.iter().copied()).chain([tail]);
        let new = Self::build(self.flags(), self.key(), self.deadline(), self.label(), body);
        self.replace_allocation(new);
    }

    /// Cuts the inline body, or pads it with zeros.
    pub fn resize_body(&mut self, len: usize) {
        static ZEROS: [u8; 4096] = [0; 4096];
        let old = self.body().len();
        match ZEROS.get(..len.saturating_sub(old)) {
            Some(padding) => self.splice(len.min(old)..old, &[padding]),
            None => self.splice(old..old, &[&vec![0; len - old]]),
        }
    }

    /// Gives a string or a member a new inline value and deadline, and no label, if that fits the
    /// allocation and the old value is inline.
    #[inline]
    pub fn overwrite_in_place(&mut self, body: &[u8], deadline: Option<UnixMs>) -> bool {
        let (old, flags) = (self.shape(), self.flags());
        let new = Shape::new(old.key_len, deadline, false, body.len());
        if flags & (BOXED | WIDE) != 0
            || new.wide
            || !is_plain(flags)
            || (new.bytes() != old.bytes() && new.block_bytes(flags) != old.block_bytes(flags))
        {
            return false;
        }
        self.set_flags(!(MARKS | KIND), new.flags());
        self.write_deadline(new, deadline);
        // SAFETY: the allocation fits the new shape, in which the key stays where it was.
        unsafe { copy_parts([body].into_iter(), self.at(new.body_at())) };
        true
    }
}
