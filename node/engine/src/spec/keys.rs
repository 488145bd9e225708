//! Where a command's keys are among its arguments, in the terms of COMMAND INFO.

use std::iter::StepBy;
use std::ops::Range;

use keelkv_types::number::parse_i64;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct KeyFlags: u16 {
        const RO = 1;
        const RW = 1 << 1;
        const OW = 1 << 2;
        const RM = 1 << 3;
        const ACCESS = 1 << 4;
        const UPDATE = 1 << 5;
        const INSERT = 1 << 6;
        const DELETE = 1 << 7;
        const NOT_KEY = 1 << 8;
        const INCOMPLETE = 1 << 9;
        const VARIABLE_FLAGS = 1 << 10;
    }
}

/// Reports the index and flags of each key in a request. Every index must be in range.
pub type KeyFinder = fn(request: &[&[u8]], found: &mut dyn FnMut(usize, KeyFlags));

#[derive(Clone, Copy, Debug)]
pub enum BeginSearch {
    Index(usize),
    /// After this word, which is looked for from `from` on; backwards if that is negative.
    Keyword {
        word: &'static str,
        from: isize,
    },
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub enum FindKeys {
    /// `last` counts from the first key, or if negative from the end. With `last` -1, a `limit`
    /// of 2 means that only the first half of the remaining arguments are keys.
    Range {
        last: isize,
        step: usize,
        limit: usize,
    },
    /// A count of keys, followed by the keys, which are `step` apart.
    Counted {
        step: usize,
    },
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub struct KeySpec {
    pub begin: BeginSearch,
    pub find: FindKeys,
    pub flags: KeyFlags,
}

impl KeySpec {
    /// One key, at this index of the request.
    pub const fn at(index: usize, flags: &[KeyFlags]) -> Self {
        Self::new(BeginSearch::Index(index), FindKeys::Range { last: 0, step: 1, limit: 0 }, flags)
    }

    /// One key, after a keyword.
    pub const fn after(word: &'static str, from: isize, flags: &[KeyFlags]) -> Self {
        Self { begin: BeginSearch::Keyword { word, from }, ..Self::at(0, flags) }
    }

    /// A count of keys at this index, followed by the keys.
    pub const fn counted(index: usize, flags: &[KeyFlags]) -> Self {
        Self::new(BeginSearch::Index(index), FindKeys::Counted { step: 1 }, flags)
    }

    pub const fn new(begin: BeginSearch, find: FindKeys, mut flags: &[KeyFlags]) -> Self {
        let mut all = KeyFlags::empty();
        while let [flag, rest @ ..] = flags {
            (all, flags) = (all.union(*flag), rest);
        }
        Self { begin, find, flags: all }
    }

    /// Extends a single key to a range; see [`FindKeys::Range`].
    pub const fn through(self, last: isize, step: usize) -> Self {
        Self { find: FindKeys::Range { last, step, limit: 0 }, ..self }
    }

    /// A malformed request has no keys, so its handler must fail before it looks for any.
    #[inline]
    pub fn indexes(&self, request: &[&[u8]]) -> StepBy<Range<usize>> {
        let (range, step) = self.span(request).unwrap_or((0..0, 1));
        range.step_by(step)
    }

    #[inline]
    fn span(&self, request: &[&[u8]]) -> Option<(Range<usize>, usize)> {
        let len = request.len();
        let first = match self.begin {
            BeginSearch::Index(index) => index,
            BeginSearch::Keyword { word, from } => {
                let is_word = |&index: &usize| request[index].eq_ignore_ascii_case(word.as_bytes());
                1 + match usize::try_from(from) {
                    Ok(from) => (from..len).find(is_word)?,
                    Err(_) => (1..=len.checked_add_signed(from)?).rfind(is_word)?,
                }
            }
            BeginSearch::Unknown => return None,
        };
        let (range, step) = match self.find {
            FindKeys::Range { last: last @ 0.., step, .. } => {
                (first..first + last as usize + 1, step)
            }
            FindKeys::Range { last, step, limit: 0 } => {
                (first..len.checked_add_signed(last + 1)?, step)
            }
            FindKeys::Range { step, limit, .. } => {
                (first..first + len.checked_sub(first)? / limit, step)
            }
            FindKeys::Counted { step } => {
                let count = usize::try_from(parse_i64(request.get(first)?)?).ok()?;
                (first + 1..count.checked_mul(step)?.checked_add(first + 1)?, step)
            }
            FindKeys::Unknown => return None,
        };
        (range.end <= len).then_some((range, step))
    }
}
