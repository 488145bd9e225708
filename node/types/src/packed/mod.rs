//! Small collections as a count of entries and a run of elements, in an item's body.
//!
//! An element starts with a byte that says what follows:
//!
//! ```text
//! 00-7f  that many bytes
//! 80-87  an integer of 1 to 8 bytes
//! 88     a 4-byte length, and that many bytes
//! 90-9f  one byte, which with these four bits is the number of a shared name
//! a0-ff  nothing: it is one of the first shared names
//! ```
//!
//! The count takes one byte, or `ff` and four more. A collection without entries has no bytes.

mod builder;
mod names;

use std::ops::Range;

pub use builder::{Builder, fill};

use crate::{Element, Item};

/// Whatever the settings allow, a collection is unpacked before it passes this size.
pub const MAX_BYTES: usize = 1 << 30;

const INT: u8 = 0x80;
const LONG: u8 = 0x88;
const NAME: u8 = 0x90;
const SHORT_NAME: u8 = 0xa0;
const LONG_COUNT: u8 = 0xff;

/// An element ready to be written or searched for.
#[derive(Clone, Copy)]
pub struct Encoded<'a> {
    head: [u8; 9],
    head_len: u8,
    tail: &'a [u8],
}

impl<'a> Encoded<'a> {
    /// No element at all.
    pub const NOTHING: Self = Self { head: [0; 9], head_len: 0, tail: &[] };

    #[inline(always)]
    pub fn new(element: Element<'a>) -> Self {
        match (element.as_int(), element) {
            (Some(value), _) | (None, Element::Int(value)) => {
                let width = int_width(value) as u8;
                Self::build(INT + width - 1, value as u64, width, &[])
            }
            (None, Element::Bytes(bytes)) if bytes.len() < usize::from(INT) => {
                Self::build(bytes.len() as u8, 0, 0, bytes)
            }
            (None, Element::Bytes(bytes)) => Self::build(LONG, bytes.len() as u64, 4, bytes),
        }
    }

    #[inline]
    fn shared(number: u16) -> Self {
        if number <= u16::from(u8::MAX - SHORT_NAME) {
            Self::build(SHORT_NAME + number as u8, 0, 0, &[])
        } else {
            Self::build(NAME + (number >> 8) as u8, number.into(), 1, &[])
        }
    }

    #[inline(always)]
    fn build(first: u8, number: u64, number_bytes: u8, tail: &'a [u8]) -> Self {
        // It is written in the pieces in which it is copied, so that the processor need not join them.
        let mut head = [(number >> 56) as u8; 9];
        head[..8].copy_from_slice(&(number << 8 | u64::from(first)).to_le_bytes());
        Self { head, head_len: 1 + number_bytes, tail }
    }

    #[inline]
    pub fn head(&self) -> &[u8] {
        &self.head[..usize::from(self.head_len)]
    }

    #[inline]
    pub fn tail(&self) -> &'a [u8] {
        self.tail
    }

    /// Whether the element at `at`, which has the same first byte, is this one. Names in one
    /// collection tend to differ at the end, so the last byte is compared next.
    #[inline(always)]
    fn is_at(&self, body: &[u8], at: usize) -> bool {
        let (head, tail) = (self.head(), self.tail);
        let last = tail.last().or(head.last());
        body.get(at + head.len() + tail.len() - 1) == last
            && (head.len() <= 1 || body[at..].starts_with(head))
            && (tail.is_empty() || body[at + head.len()..].starts_with(tail))
    }
}

/// The first element of an entry, in the forms in which it may be stored.
pub struct Needle<'a> {
    plain: Encoded<'a>,
    shared: Option<u16>,
}

impl<'a> Needle<'a> {
    #[inline(always)]
    pub fn plain(element: Element<'a>) -> Self {
        Self { plain: Encoded::new(element), shared: None }
    }

    /// A name that many collections may have in common.
    #[inline(always)]
    pub fn name(name: &'a [u8]) -> Self {
        let plain = Encoded::new(name.into());
        Self { plain, shared: names::number(plain.tail) }
    }

    /// The form in which to write a [`Self::name`] into one more collection.
    #[inline(always)]
    pub fn share(&self) -> Encoded<'a> {
        self.shared.or_else(|| names::admit(self.plain.tail)).map_or(self.plain, Encoded::shared)
    }

    #[inline]
    pub fn encoded(&self) -> Encoded<'a> {
        self.plain
    }
}

/// A place in a packed body, from which elements are read.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    body: &'a [u8],
    pub at: usize,
}

impl<'a> Reader<'a> {
    /// The number of entries, and a reader at the first.
    #[inline]
    pub fn open(body: &'a [u8]) -> (usize, Self) {
        let (count, at) = match *body {
            [] => (0, 0),
            [LONG_COUNT, ..] => (read_u32(body, 1), 5),
            [count, ..] => (count.into(), 1),
        };
        (count, Self { body, at })
    }

    #[inline]
    pub fn is_at_end(&self) -> bool {
        self.at >= self.body.len()
    }

    #[inline(always)]
    pub fn pass(&mut self, elements: usize) {
        for _ in 0..elements {
            self.at += match self.body[self.at] {
                len @ ..INT => 1 + usize::from(len),
                SHORT_NAME.. => 1,
                NAME.. => 2,
                head @ INT..LONG => 2 + usize::from(head - INT),
                _ => 5 + read_u32(self.body, self.at + 1),
            };
        }
    }

    #[inline(always)]
    pub fn read(&mut self) -> Element<'a> {
        let start = self.at;
        self.pass(1);
        let rest = &self.body[start + 1..self.at];
        match self.body[start] {
            ..INT => Element::Bytes(rest),
            head @ SHORT_NAME.. => Element::Bytes(names::name((head - SHORT_NAME).into())),
            head @ NAME.. => {
                Element::Bytes(names::name(u16::from_be_bytes([head - NAME, rest[0]])))
            }
            INT..LONG => Element::Int(read_int(rest)),
            _ => Element::Bytes(&rest[4..]),
        }
    }

    /// A reader at the entry that starts with `needle`, among entries of `width` elements.
    #[inline(always)]
    pub fn find(mut self, needle: &Needle<'_>, width: usize) -> Option<Self> {
        let shared = needle.shared.map_or(needle.plain, Encoded::shared);
        while let Some(&head) = self.body.get(self.at) {
            if head == shared.head[0] && shared.is_at(self.body, self.at)
                || head == needle.plain.head[0]
                    && needle.shared.is_some()
                    && needle.plain.is_at(self.body, self.at)
            {
                return Some(self);
            }
            self.pass(width);
        }
        None
    }

    /// Where the next `elements` lie.
    #[inline]
    pub fn span(mut self, elements: usize) -> Range<usize> {
        let start = self.at;
        self.pass(elements);
        start..self.at
    }
}

/// Adds an entry, given in pieces, at the offset `at`.
#[inline]
pub fn insert(item: &mut Item, at: usize, entry: &[&[u8]]) {
    let (count, Reader { at: count_bytes, .. }) = Reader::open(item.body());
    item.splice(at..at, entry);
    write_count(item, count_bytes, count + 1);
}

/// Removes the one entry that lies in `span`.
#[inline]
pub fn remove(item: &mut Item, span: Range<usize>) {
    remove_run(item, span, 1);
}

#[inline]
pub fn remove_run(item: &mut Item, span: Range<usize>, entries: usize) {
    let (count, Reader { at: count_bytes, .. }) = Reader::open(item.body());
    item.splice(span, &[]);
    write_count(item, count_bytes, count - entries);
}

#[inline]
fn write_count(item: &mut Item, old_len: usize, count: usize) {
    match count_bytes(count) {
        ([count, ..], 1) if old_len == 1 => item.body_mut()[0] = count,
        (bytes, len) => item.splice(0..old_len, &[&bytes[..len]]),
    }
}

/// A count as it is stored, and how many of those bytes it takes.
#[inline]
fn count_bytes(count: usize) -> ([u8; 5], usize) {
    let [a, b, c, d] = (count as u32).to_le_bytes();
    match u8::try_from(count) {
        Ok(LONG_COUNT) | Err(_) => ([LONG_COUNT, a, b, c, d], 5),
        Ok(count) => ([count; 5], usize::from(count > 0)),
    }
}

/// The fewest bytes that hold `value`.
#[inline]
pub fn int_width(value: i64) -> usize {
    (64 - (value ^ (value >> 63)).leading_zeros() as usize) / 8 + 1
}

/// Reads a signed little-endian integer of 1 to 8 bytes.
#[inline]
pub fn read_int(bytes: &[u8]) -> i64 {
    let top_aligned = bytes.iter().fold(0, |value: u64, &byte| value >> 8 | u64::from(byte) << 56);
    top_aligned as i64 >> (64 - 8 * bytes.len())
}

#[inline]
fn read_u32(body: &[u8], at: usize) -> usize {
    u32::from_le_bytes(*body[at..].first_chunk().expect("a length has four bytes")) as usize
}
