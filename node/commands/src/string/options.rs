//! The expiry options and conditions that several string commands take.

use std::mem::discriminant;

use keelkv_engine::prelude::*;
use keelkv_engine::{Entry, Keyword};
use keelkv_types::number::parse_i64;
use keelkv_types::{Str, UnixMs};

use crate::deadline::{self, Unit};

/// An option as it was written. Redis reads its number only after other checks.
#[derive(Clone, Copy)]
pub enum ExpiryOption<'a> {
    Absent,
    KeepTtl,
    Persist,
    Time(Unit, &'a [u8]),
}

impl<'a> ExpiryOption<'a> {
    /// Takes the option that starts with `word`. `bare` is the one without a number that the
    /// command allows. An option may be repeated, but not mixed with another.
    #[inline]
    pub fn parse(&mut self, word: &[u8], args: &mut Args<'a>, bare: Self) -> Result {
        let new = match (word, bare) {
            (b"KEEPTTL", Self::KeepTtl) | (b"PERSIST", Self::Persist) => bare,
            _ => Self::Time(Unit::of_option(word).ok_or(Error::SYNTAX)?, args.bytes()?),
        };
        let agrees = match (*self, new) {
            (Self::Absent, _) => true,
            (Self::Time(old, _), Self::Time(new, _)) => old == new,
            (old, new) => discriminant(&old) == discriminant(&new),
        };
        *self = new;
        if agrees { Ok(()) } else { Err(Error::SYNTAX) }
    }

    #[inline]
    pub fn resolve(self, cx: &Ctx<'_>, if_absent: Expiry) -> Result<Expiry> {
        Ok(match self {
            Self::Absent => if_absent,
            Self::KeepTtl => Expiry::Keep,
            Self::Persist => Expiry::Never,
            Self::Time(unit, amount) => {
                let amount = parse_i64(amount).ok_or(Error::NOT_INTEGER)?;
                let at = unit.deadline(amount, cx.db.now()).filter(|_| amount > 0);
                Expiry::At(at.ok_or_else(|| deadline::invalid(cx))?)
            }
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Expiry {
    Keep,
    Never,
    At(UnixMs),
}

impl Expiry {
    /// The deadline that the key has after the write.
    #[inline]
    pub fn deadline(self, entry: &Entry<'_>) -> Option<UnixMs> {
        match self {
            Self::Keep => entry.deadline(),
            Self::Never => None,
            Self::At(at) => Some(at),
        }
    }

    /// Logs a write of `value` as the SET that has the same effect at any time.
    #[inline]
    pub fn log_set(self, entry: &mut Entry<'_>, value: &[u8]) {
        let key = entry.key();
        match self {
            Self::Keep => entry.log(&[b"SET", key, value, b"KEEPTTL"]),
            Self::Never => entry.log(&[b"SET", key, value]),
            Self::At(at) => {
                entry.log(&[b"SET", key, value, b"PXAT", itoa::Buffer::new().format(at).as_bytes()])
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Comparison {
    of_digest: bool,
    wants_equal: bool,
}

impl Comparison {
    pub fn of_option(word: &[u8]) -> Option<Self> {
        let (of_digest, wants_equal) = match word {
            b"IFEQ" => (false, true),
            b"IFNE" => (false, false),
            b"IFDEQ" => (true, true),
            b"IFDNE" => (true, false),
            _ => return None,
        };
        Some(Self { of_digest, wants_equal })
    }

    pub fn is_option(word: &[u8]) -> bool {
        Self::of_option(Keyword::new(word).upper()).is_some()
    }

    pub fn holds(self, value: &[u8], operand: &[u8]) -> Result<bool> {
        if !self.of_digest {
            return Ok((value == operand) == self.wants_equal);
        }
        let digest = digest(value);
        if operand.len() != digest.len() {
            return Err(Error::new("ERR must be exactly 16 hexadecimal characters"));
        }
        Ok(digest.eq_ignore_ascii_case(operand) == self.wants_equal)
    }
}

/// The XXH3 hash of a value, in hexadecimal.
pub fn digest(value: &[u8]) -> [u8; 16] {
    let hash = xxhash_rust::xxh3::xxh3_64(value);
    std::array::from_fn(|index| b"0123456789abcdef"[(hash >> (60 - 4 * index)) as usize & 15])
}

/// What must be true of a key for SET to write it.
#[derive(Clone, Copy, Default)]
pub struct Condition<'a> {
    /// XX or NX.
    pub exists: Option<bool>,
    comparison: Option<(Comparison, &'a [u8])>,
}

impl<'a> Condition<'a> {
    pub const MISSING: Self = Self { exists: Some(false), comparison: None };

    pub fn require_existence(&mut self, exists: bool) -> Result {
        if self.exists.replace(exists) == Some(!exists) { Err(Error::SYNTAX) } else { Ok(()) }
    }

    /// Redis refuses a comparison after NX or XX, though not before.
    pub fn require(&mut self, comparison: Comparison, operand: &'a [u8]) -> Result {
        let old = self.comparison.replace((comparison, operand));
        let conflicts = self.exists.is_some() || old.is_some_and(|(old, _)| old != comparison);
        if conflicts { Err(Error::SYNTAX) } else { Ok(()) }
    }

    #[inline]
    pub fn holds(self, entry: &Entry<'_>) -> Result<bool> {
        if self.exists == Some(!entry.exists()) {
            return Ok(false);
        }
        let Some((comparison, operand)) = self.comparison else { return Ok(true) };
        match entry.get::<Str>()? {
            Some(value) => comparison.holds(value, operand),
            None => Ok(!comparison.wants_equal),
        }
    }
}
