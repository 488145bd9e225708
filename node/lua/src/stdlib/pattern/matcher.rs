//! Matches Lua's patterns, by backtracking that is limited in depth and can be killed.

use std::ops::Range;

use smallvec::SmallVec;

use crate::convert::MAX_DEPTH;
use crate::vm::{Lua, Outcome};

const MAX_CAPTURES: usize = 32;

#[derive(Clone, Copy)]
pub enum Capture {
    Open(usize),
    Text(usize, usize),
    Position(usize),
}

pub struct Matcher<'a> {
    lua: Lua<'a>,
    pub subject: &'a [u8],
    pattern: &'a [u8],
    pub captures: SmallVec<Capture, 8>,
}

/// Where a match ends in the subject.
type End = Outcome<Option<usize>>;

impl<'a> Matcher<'a> {
    pub fn new(lua: Lua<'a>, subject: &'a [u8], pattern: &'a [u8]) -> Self {
        // In Lua 5.1, a pattern ends at a zero byte.
        let pattern = pattern.split(|&byte| byte == 0).next().unwrap_or_default();
        Self { lua, subject, pattern, captures: SmallVec::new() }
    }

    /// The first match that starts at `from`, or unless it is anchored, after that.
    pub fn search(&mut self, from: usize, is_anchored: bool) -> Outcome<Option<Range<usize>>> {
        for start in (from..=self.subject.len()).take(if is_anchored { 1 } else { usize::MAX }) {
            self.captures.clear();
            if let Some(end) = self.rest(start, self.pattern, 0)? {
                return Ok(Some(start..end));
            }
        }
        Ok(None)
    }

    fn rest(&mut self, mut at: usize, mut pattern: &[u8], depth: usize) -> End {
        if depth > MAX_DEPTH {
            return Err(self.lua.error("pattern too complex"));
        }
        loop {
            self.lua.step(0)?;
            let (next, after) = match pattern {
                [] => return Ok(Some(at)),
                [b'$'] => return Ok((at == self.subject.len()).then_some(at)),
                [b'(', b')', after @ ..] => {
                    return self.open(Capture::Position(at), at, after, depth);
                }
                [b'(', after @ ..] => return self.open(Capture::Open(at), at, after, depth),
                [b')', after @ ..] => return self.close(at, after, depth),
                &[b'%', b'b', open, close, ref after @ ..] => {
                    (self.balanced(at, open, close)?, after)
                }
                [b'%', b'b', ..] => return Err(self.lua.error("unbalanced pattern")),
                [b'%', b'f', after @ ..] => self.frontier(at, after)?,
                [b'%', digit @ b'0'..=b'9', after @ ..] => (self.repeated(at, *digit)?, after),
                _ => match self.split_class(pattern)? {
                    (class, [times @ (b'*' | b'+' | b'-' | b'?'), after @ ..]) => {
                        return self.quantified(at, class, *times, after, depth);
                    }
                    (class, after) => (self.is_in(at, class).then_some(at + 1), after),
                },
            };
            let Some(next) = next else { return Ok(None) };
            (at, pattern) = (next, after);
        }
    }

    fn quantified(
        &mut self,
        at: usize,
        class: &[u8],
        times: u8,
        after: &[u8],
        depth: usize,
    ) -> End {
        if times == b'-' {
            for next in at.. {
                let end = self.rest(next, after, depth + 1)?;
                if end.is_some() || !self.is_in(next, class) {
                    return Ok(end);
                }
            }
        }
        let mut longest = at;
        while self.is_in(longest, class) && (times != b'?' || longest == at) {
            self.lua.step(0)?;
            longest += 1;
        }
        for next in (at + usize::from(times == b'+')..=longest).rev() {
            if let Some(end) = self.rest(next, after, depth + 1)? {
                return Ok(Some(end));
            }
        }
        Ok(None)
    }

    fn open(&mut self, capture: Capture, at: usize, after: &[u8], depth: usize) -> End {
        if self.captures.len() == MAX_CAPTURES {
            return Err(self.lua.error("too many captures"));
        }
        self.captures.push(capture);
        let end = self.rest(at, after, depth + 1)?;
        if end.is_none() {
            self.captures.pop();
        }
        Ok(end)
    }

    fn close(&mut self, at: usize, after: &[u8], depth: usize) -> End {
        let open =
            self.captures.iter().enumerate().rev().find_map(|(index, capture)| match capture {
                Capture::Open(start) => Some((index, *start)),
                _ => None,
            });
        let (index, start) = open.ok_or_else(|| self.lua.error("invalid pattern capture"))?;
        self.captures[index] = Capture::Text(start, at);
        let end = self.rest(at, after, depth + 1)?;
        if end.is_none() {
            self.captures[index] = Capture::Open(start);
        }
        Ok(end)
    }

    fn balanced(&self, at: usize, open: u8, close: u8) -> End {
        if self.subject.get(at) != Some(&open) {
            return Ok(None);
        }
        let mut unclosed = 1;
        for (index, &byte) in self.subject.iter().enumerate().skip(at + 1) {
            self.lua.step(0)?;
            unclosed += if byte == close { -1 } else { i64::from(byte == open) };
            if unclosed == 0 {
                return Ok(Some(index + 1));
            }
        }
        Ok(None)
    }

    fn frontier<'p>(&self, at: usize, pattern: &'p [u8]) -> Outcome<(Option<usize>, &'p [u8])> {
        if !pattern.starts_with(b"[") {
            return Err(self.lua.error("missing '[' after '%f' in pattern"));
        }
        let (set, after) = self.split_class(pattern)?;
        let holds = |index: usize| class_has(set, self.subject.get(index).copied().unwrap_or(0));
        Ok(((!holds(at.wrapping_sub(1)) && holds(at)).then_some(at), after))
    }

    fn repeated(&self, at: usize, digit: u8) -> End {
        match self.captures.get(usize::from(digit.wrapping_sub(b'1'))) {
            Some(&Capture::Text(start, end)) => Ok(self.subject[at..]
                .starts_with(&self.subject[start..end])
                .then_some(at + end - start)),
            Some(Capture::Position(_)) => Ok(None),
            _ => Err(self.lua.error("invalid capture index")),
        }
    }

    /// Splits off what matches one byte.
    fn split_class<'p>(&self, pattern: &'p [u8]) -> Outcome<(&'p [u8], &'p [u8])> {
        let len = match pattern {
            [b'%'] => return Err(self.lua.error("malformed pattern (ends with '%')")),
            [b'%', ..] => 2,
            [b'[', rest @ ..] => {
                // The set's first member may be a bracket.
                let mut len = 1 + usize::from(rest.starts_with(b"^"));
                loop {
                    let unclosed = || self.lua.error("malformed pattern (missing ']')");
                    len += if *pattern.get(len).ok_or_else(unclosed)? == b'%' { 2 } else { 1 };
                    if pattern.get(len) == Some(&b']') {
                        break len + 1;
                    }
                }
            }
            _ => 1,
        };
        Ok(pattern.split_at(len))
    }

    #[inline]
    fn is_in(&self, at: usize, class: &[u8]) -> bool {
        self.subject.get(at).is_some_and(|&byte| class_has(class, byte))
    }
}

#[inline]
fn class_has(class: &[u8], byte: u8) -> bool {
    match class {
        [b'.'] => true,
        [b'%', letter] => named_class_has(*letter, byte),
        [b'[', b'^', members @ .., _] => !set_has(members, byte),
        [b'[', members @ .., _] => set_has(members, byte),
        _ => class == [byte],
    }
}

fn set_has(mut members: &[u8], byte: u8) -> bool {
    loop {
        let (found, rest) = match members {
            [] => return false,
            [b'%', letter, rest @ ..] => (named_class_has(*letter, byte), rest),
            [low, b'-', high, rest @ ..] => ((*low..=*high).contains(&byte), rest),
            [member, rest @ ..] => (*member == byte, rest),
        };
        if found {
            return true;
        }
        members = rest;
    }
}

fn named_class_has(letter: u8, byte: u8) -> bool {
    let found = match letter.to_ascii_lowercase() {
        b'a' => byte.is_ascii_alphabetic(),
        b'c' => byte.is_ascii_control(),
        b'd' => byte.is_ascii_digit(),
        b'l' => byte.is_ascii_lowercase(),
        b'p' => byte.is_ascii_punctuation(),
        b's' => matches!(byte, b' ' | b'\t'..=b'\r'),
        b'u' => byte.is_ascii_uppercase(),
        b'w' => byte.is_ascii_alphanumeric(),
        b'x' => byte.is_ascii_hexdigit(),
        b'z' => byte == 0,
        _ => return letter == byte,
    };
    found == letter.is_ascii_lowercase()
}
