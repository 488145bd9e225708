//! The ids of stream entries.

use std::fmt;
use std::ops::Deref;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId {
    pub ms: u64,
    pub seq: u64,
}

impl StreamId {
    pub const MIN: Self = Self { ms: 0, seq: 0 };
    pub const MAX: Self = Self { ms: u64::MAX, seq: u64::MAX };

    #[inline]
    pub fn next(self) -> Option<Self> {
        u128::from(self).checked_add(1).map(Self::from)
    }

    pub fn previous(self) -> Option<Self> {
        u128::from(self).checked_sub(1).map(Self::from)
    }

    #[inline]
    pub fn text(self) -> IdText {
        let mut text = IdText { bytes: [b'-'; 41], len: 0 };
        let mut digits = itoa::Buffer::new();
        let ms = digits.format(self.ms).as_bytes();
        text.bytes[..ms.len()].copy_from_slice(ms);
        let at = ms.len() + 1;
        let seq = digits.format(self.seq).as_bytes();
        text.len = at + seq.len();
        text.bytes[at..text.len].copy_from_slice(seq);
        text
    }
}

/// In big-endian bytes, this number is the id as RDB files hold it.
impl From<StreamId> for u128 {
    #[inline]
    fn from(id: StreamId) -> Self {
        Self::from(id.ms) << 64 | Self::from(id.seq)
    }
}

impl From<u128> for StreamId {
    #[inline]
    fn from(number: u128) -> Self {
        Self { ms: (number >> 64) as u64, seq: number as u64 }
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text().escape_ascii().fmt(f)
    }
}

/// An id as clients see it.
pub struct IdText {
    bytes: [u8; 41],
    len: usize,
}

impl Deref for IdText {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl AsRef<[u8]> for IdText {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}
