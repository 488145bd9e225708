//! A cursor over a command's arguments.

use std::ops::RangeInclusive;

use keelkv_types::number::{parse_f64, parse_i64};

use crate::{Error, Result};

/// Starts after the name of the command, or of the subcommand. A missing argument is a syntax error.
#[derive(Clone, Copy)]
pub struct Args<'a> {
    all: &'a [&'a [u8]],
    next: usize,
}

impl<'a> Args<'a> {
    #[inline]
    pub fn new(all: &'a [&'a [u8]], next: usize) -> Self {
        Self { all, next }
    }

    /// The whole request, with the command's name.
    #[inline]
    pub fn all(&self) -> &'a [&'a [u8]] {
        self.all
    }

    /// The arguments not yet taken.
    #[inline]
    pub fn rest(&self) -> &'a [&'a [u8]] {
        &self.all[self.next..]
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.all.len() - self.next
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn peek(&self) -> Option<&'a [u8]> {
        self.all.get(self.next).copied()
    }

    #[inline]
    pub fn optional(&mut self) -> Option<&'a [u8]> {
        self.peek().inspect(|_| self.next += 1)
    }

    #[inline]
    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        self.optional().ok_or(Error::SYNTAX)
    }

    #[inline]
    pub fn several(&mut self, count: usize) -> Result<&'a [&'a [u8]]> {
        self.rest().get(..count).inspect(|_| self.next += count).ok_or(Error::SYNTAX)
    }

    #[inline]
    pub fn int(&mut self) -> Result<i64> {
        self.int_or(Error::NOT_INTEGER)
    }

    #[inline]
    pub fn int_or(&mut self, error: Error) -> Result<i64> {
        parse_i64(self.bytes()?).ok_or(error)
    }

    /// An integer in `range`, with Redis's usual errors.
    pub fn int_in(&mut self, range: RangeInclusive<i64>) -> Result<i64> {
        let value = self.int()?;
        if range.contains(&value) {
            return Ok(value);
        }
        let (min, max) = range.into_inner();
        Err(format!("ERR value is out of range, value must between {min} and {max}").into())
    }

    /// An integer of at least `min`; anything else gives `error`.
    #[inline]
    pub fn count_or(&mut self, min: usize, error: Error) -> Result<usize> {
        let count = parse_i64(self.bytes()?).and_then(|count| usize::try_from(count).ok());
        count.filter(|&count| count >= min).ok_or(error)
    }

    #[inline]
    pub fn float(&mut self) -> Result<f64> {
        parse_f64(self.bytes()?).ok_or(Error::NOT_FLOAT)
    }

    /// Takes the next argument if it is `word`, in any letter case.
    #[inline]
    pub fn take(&mut self, word: &str) -> bool {
        let found = self.peek().is_some_and(|arg| arg.eq_ignore_ascii_case(word.as_bytes()));
        self.next += usize::from(found);
        found
    }

    /// Takes the next argument, for `match keyword.upper() { b"NX" => .. }`.
    #[inline]
    pub fn keyword(&mut self) -> Option<Keyword<'a>> {
        self.optional().map(Keyword::new)
    }

    /// The error for arguments that fit no form of a subcommand.
    pub fn subcommand_error(&self) -> Error {
        let subcommand = self.all.get(1).map_or(&[][..], |name| &name[..name.len().min(128)]);
        Error::join(&[
            b"ERR unknown subcommand or wrong number of arguments for '",
            subcommand,
            b"'. Try ",
            &self.all[0].to_ascii_uppercase(),
            b" HELP.",
        ])
    }

    /// Rejects leftovers.
    #[inline]
    pub fn finish(self) -> Result {
        if self.is_empty() { Ok(()) } else { Err(Error::SYNTAX) }
    }
}

pub struct Keyword<'a> {
    /// As the client wrote it.
    pub text: &'a [u8],
    upper: [u8; 32],
}

impl<'a> Keyword<'a> {
    #[inline]
    pub fn new(text: &'a [u8]) -> Self {
        let mut upper = [0; 32];
        upper.iter_mut().zip(text).for_each(|(upper, byte)| *upper = byte.to_ascii_uppercase());
        Self { text, upper }
    }

    /// In upper case, unless it is longer than any keyword.
    #[inline]
    pub fn upper(&self) -> &[u8] {
        self.upper.get(..self.text.len()).unwrap_or(self.text)
    }
}
