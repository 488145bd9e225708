//! Reads the format's numbers and strings from a slice.

use std::ops::Deref;

use keelkv_types::{AsElement, Element, Text};

use super::{Fault, Parsed, ensure, lzf};

pub(super) const INT_8: u8 = 0xc0;
pub(super) const INT_16: u8 = 0xc1;
pub(super) const INT_32: u8 = 0xc2;
pub(super) const COMPRESSED: u8 = 0xc3;

const MAX_STRING_BYTES: u64 = u32::MAX as u64;

#[derive(Clone, Copy)]
pub struct Input<'a>(pub &'a [u8]);

/// A string as it lies in the input.
#[derive(Clone, Copy)]
pub enum Stored<'a> {
    Plain(Element<'a>),
    Compressed(&'a [u8], usize),
}

pub enum Bytes<'a> {
    Plain(Text<'a>),
    Expanded(Vec<u8>),
}

impl<'a> Stored<'a> {
    #[inline(always)]
    pub fn expand(self) -> Parsed<Bytes<'a>> {
        match self {
            Self::Plain(element) => Ok(Bytes::Plain(element.text())),
            Self::Compressed(bytes, len) => lzf::expand(bytes, len).map(Bytes::Expanded),
        }
    }
}

impl Deref for Bytes<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Plain(text) => text,
            Self::Expanded(bytes) => bytes,
        }
    }
}

impl AsRef<[u8]> for Bytes<'_> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// A string that stays an integer if it was stored as one.
pub enum Member<'a> {
    Plain(Element<'a>),
    Expanded(Vec<u8>),
}

impl AsElement for Member<'_> {
    #[inline]
    fn element(&self) -> Element<'_> {
        match self {
            Self::Plain(element) => *element,
            Self::Expanded(bytes) => Element::Bytes(bytes),
        }
    }
}

impl<'a> Input<'a> {
    #[inline]
    pub fn take(&mut self, len: usize) -> Parsed<&'a [u8]> {
        self.0.split_off(..len).ok_or(Fault::Truncated)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk().ok_or(Fault::Truncated)?;
        self.0 = rest;
        Ok(*array)
    }

    #[inline]
    pub fn byte(&mut self) -> Parsed<u8> {
        self.array().map(|[byte]| byte)
    }

    /// A little-endian signed integer of one to eight bytes.
    #[inline(always)]
    pub fn signed(&mut self, width: usize) -> Parsed<i64> {
        let mut bytes = [0; 8];
        bytes[8 - width..].copy_from_slice(self.take(width)?);
        Ok(i64::from_le_bytes(bytes) >> (64 - 8 * width))
    }

    /// A length, a count or any other unsigned number.
    #[inline]
    pub fn number(&mut self) -> Parsed<u64> {
        let first = self.byte()?;
        self.number_after(first)
    }

    pub fn pass_numbers(&mut self, count: usize) -> Parsed {
        (0..count).try_for_each(|_| self.number().map(drop))
    }

    #[inline(always)]
    pub fn stored(&mut self) -> Parsed<Stored<'a>> {
        if let [len @ ..0x40, ref rest @ ..] = *self.0
            && let Some((bytes, rest)) = rest.split_at_checked(len.into())
        {
            self.0 = rest;
            return Ok(Stored::Plain(Element::Bytes(bytes)));
        }
        let element = match self.byte()? {
            INT_8 => Element::Int(self.signed(1)?),
            INT_16 => Element::Int(self.signed(2)?),
            INT_32 => Element::Int(self.signed(4)?),
            COMPRESSED => {
                let (stored, len) = (string_len(self.number()?)?, string_len(self.number()?)?);
                return Ok(Stored::Compressed(self.take(stored)?, len));
            }
            first => {
                let len = string_len(self.number_after(first)?)?;
                Element::Bytes(self.take(len)?)
            }
        };
        Ok(Stored::Plain(element))
    }

    #[inline(always)]
    pub fn string(&mut self) -> Parsed<Bytes<'a>> {
        self.stored()?.expand()
    }

    #[inline(always)]
    pub fn element(&mut self) -> Parsed<Member<'a>> {
        match self.stored()? {
            Stored::Plain(element) => Ok(Member::Plain(element)),
            Stored::Compressed(bytes, len) => lzf::expand(bytes, len).map(Member::Expanded),
        }
    }

    #[inline]
    fn number_after(&mut self, first: u8) -> Parsed<u64> {
        Ok(match first {
            0..0x40 => first.into(),
            0x40..0x80 => u16::from_be_bytes([first & 0x3f, self.byte()?]).into(),
            0x80 => u32::from_be_bytes(self.array()?).into(),
            0x81 => u64::from_be_bytes(self.array()?),
            _ => return Err("a length has an unknown encoding".into()),
        })
    }
}

#[inline]
fn string_len(len: u64) -> Parsed<usize> {
    ensure(len <= MAX_STRING_BYTES, "a string is longer than 4 GiB").map(|()| len as usize)
}
