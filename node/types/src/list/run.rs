//! Elements laid end to end, each between two copies of its length, to be walked from either end.

use std::ops::Range;

/// A length byte that says that the length is in the four bytes further in.
const LONG: u8 = u8::MAX;

/// The bytes around an element.
pub struct Frame {
    bytes: [u8; 6],
    width: usize,
}

impl Frame {
    #[inline]
    pub fn new(element: &[u8]) -> Self {
        let len = u32::try_from(element.len()).expect("an element is under 4 GiB");
        let [a, b, c, d] = len.to_le_bytes();
        if len < u32::from(LONG) {
            Self { bytes: [a; 6], width: 1 }
        } else {
            Self { bytes: [LONG, a, b, c, d, LONG], width: 5 }
        }
    }

    #[inline]
    pub fn around<'a>(&'a self, element: &'a [u8]) -> [&'a [u8]; 3] {
        [&self.bytes[..self.width], element, &self.bytes[6 - self.width..]]
    }
}

#[inline]
pub fn framed_len(element: &[u8]) -> usize {
    element.len() + if element.len() < usize::from(LONG) { 2 } else { 10 }
}

/// `to` has the element's framed length.
#[inline(always)]
pub fn write(to: &mut [u8], element: &[u8]) {
    if let [first, middle @ .., last] = to
        && element.len() < usize::from(LONG)
    {
        (*first, *last) = (element.len() as u8, element.len() as u8);
        return middle.copy_from_slice(element);
    }
    write_long(to, element);
}

fn write_long(to: &mut [u8], element: &[u8]) {
    let mut at = 0;
    for part in Frame::new(element).around(element) {
        to[at..at + part.len()].copy_from_slice(part);
        at += part.len();
    }
}

#[derive(Clone, Copy, Default)]
pub struct Run<'a> {
    pub bytes: &'a [u8],
    pub count: usize,
}

impl Run<'_> {
    /// Where the elements with these indexes lie in `bytes`.
    #[inline]
    pub fn span(self, range: Range<usize>) -> Range<usize> {
        let (before, after) = (range.start, self.count - range.end);
        let total = self.bytes.len();
        let (start, end);
        if before <= after {
            start = total - self.without_first(before).bytes.len();
            let rest = Run { bytes: &self.bytes[start..], count: self.count - before };
            end = start + rest.offset(range.len());
        } else {
            end = self.without_last(after).bytes.len();
            start = Run { bytes: &self.bytes[..end], count: range.end }.offset(before);
        }
        start..end
    }

    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        Self { count: range.len(), bytes: &self.bytes[self.span(range)] }
    }

    #[inline]
    fn offset(self, index: usize) -> usize {
        if index <= self.count / 2 {
            self.bytes.len() - self.without_first(index).bytes.len()
        } else {
            self.without_last(self.count - index).bytes.len()
        }
    }

    #[inline]
    fn without_first(mut self, count: usize) -> Self {
        for _ in 0..count {
            self.next();
        }
        self
    }

    #[inline]
    fn without_last(mut self, count: usize) -> Self {
        for _ in 0..count {
            self.next_back();
        }
        self
    }
}

impl<'a> Iterator for Run<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let (width, len) = match *self.bytes {
            [] => return None,
            [LONG, a, b, c, d, ..] => (5, u32::from_le_bytes([a, b, c, d]) as usize),
            [len, ..] => (1, usize::from(len)),
        };
        let (framed, rest) = self.bytes.split_at(len + 2 * width);
        *self = Self { bytes: rest, count: self.count - 1 };
        Some(&framed[width..width + len])
    }
}

impl DoubleEndedIterator for Run<'_> {
    #[inline]
    fn next_back(&mut self) -> Option<Self::Item> {
        let (width, len) = match *self.bytes {
            [] => return None,
            [.., a, b, c, d, LONG] => (5, u32::from_le_bytes([a, b, c, d]) as usize),
            [.., len] => (1, usize::from(len)),
        };
        let (rest, framed) = self.bytes.split_at(self.bytes.len() - len - 2 * width);
        *self = Self { bytes: rest, count: self.count - 1 };
        Some(&framed[width..width + len])
    }
}
