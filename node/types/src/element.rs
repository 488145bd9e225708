//! A string inside a collection, which may be stored as the integer that it spells.

use std::hash::{Hash, Hasher};
use std::ops::Deref;

use crate::number::parse_i64;

#[derive(Clone, Copy, Debug)]
pub enum Element<'a> {
    /// Any string, one of digits too.
    Bytes(&'a [u8]),
    Int(i64),
}

impl<'a> Element<'a> {
    #[inline]
    pub fn as_int(self) -> Option<i64> {
        match self {
            Self::Bytes(bytes) => parse_i64(bytes),
            Self::Int(value) => Some(value),
        }
    }

    #[inline]
    pub fn text(self) -> Text<'a> {
        match self {
            Self::Bytes(bytes) => Text::Borrowed(bytes),
            Self::Int(value) => Text::of_int(value),
        }
    }
}

impl<'a> From<&'a [u8]> for Element<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self::Bytes(bytes)
    }
}

/// What can be added to a collection: an element, or something that holds its bytes.
pub trait AsElement {
    fn element(&self) -> Element<'_>;
}

impl AsElement for Element<'_> {
    #[inline]
    fn element(&self) -> Element<'_> {
        *self
    }
}

impl AsElement for &[u8] {
    #[inline]
    fn element(&self) -> Element<'_> {
        Element::Bytes(self)
    }
}

/// The bytes of an [`Element`].
#[derive(Clone, Copy)]
pub enum Text<'a> {
    Borrowed(&'a [u8]),
    Digits([u8; 20], u8),
}

impl Text<'_> {
    fn of_int(value: i64) -> Self {
        let mut buffer = itoa::Buffer::new();
        let (text, mut digits) = (buffer.format(value).as_bytes(), [0; 20]);
        digits[..text.len()].copy_from_slice(text);
        Self::Digits(digits, text.len() as u8)
    }
}

impl Deref for Text<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Digits(digits, len) => &digits[..usize::from(*len)],
        }
    }
}

impl PartialEq for Text<'_> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Text<'_> {}

impl Hash for Text<'_> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(self);
    }
}

impl AsRef<[u8]> for Text<'_> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// One of `choices` strings, among which are integers of every width, near misses and long ones.
#[cfg(test)]
pub(crate) fn arbitrary(rng: &mut fastrand::Rng, choices: u64, only_ints: bool) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(rng.u64(..choices));
    let number = rng.i64(..) >> rng.u32(..64);
    match if only_ints { 0 } else { rng.u8(..8) } {
        0..3 => number.to_string().into_bytes(),
        3 => format!("0{number}").into_bytes(),
        4 => vec![rng.u8(..); rng.usize(..200)],
        _ => format!("name:{}", rng.u16(..)).into_bytes(),
    }
}
