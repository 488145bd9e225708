//! The three ways to name a range of a sorted set, and the ranks that they come to.

use std::ops::Range;

use keelkv_engine::prelude::*;
use keelkv_types::number::{parse_f64_leniently, parse_i64};
use keelkv_types::zset::ZSetRef;

use crate::sequence::span;

#[derive(Clone, Copy, PartialEq)]
pub enum By {
    Rank,
    Score,
    Lex,
}

#[derive(Clone, Copy)]
pub enum Bounds<'a> {
    Ranks(i64, i64),
    Scores(Cut<f64>, Cut<f64>),
    Members(Cut<Member<'a>>, Cut<Member<'a>>),
}

/// A place just before a value, or just after it.
#[derive(Clone, Copy)]
pub struct Cut<T> {
    value: T,
    after: bool,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Member<'a> {
    Least,
    Bytes(&'a [u8]),
    Greatest,
}

impl<T: PartialOrd> Cut<T> {
    #[inline]
    fn follows(&self, value: T) -> bool {
        if self.after { value <= self.value } else { value < self.value }
    }
}

impl<'a> Bounds<'a> {
    #[inline]
    pub fn parse(by: By, min: &'a [u8], max: &'a [u8]) -> Result<Self> {
        match by {
            By::Rank => (parse_i64(min).zip(parse_i64(max)))
                .map(|(start, stop)| Self::Ranks(start, stop))
                .ok_or(Error::NOT_INTEGER),
            By::Score => (score_cut(min, false).zip(score_cut(max, true)))
                .map(|(min, max)| Self::Scores(min, max))
                .ok_or(Error::new("ERR min or max is not a float")),
            By::Lex => (member_cut(min, false).zip(member_cut(max, true)))
                .map(|(min, max)| Self::Members(min, max))
                .ok_or(Error::new("ERR min or max not valid string range item")),
        }
    }

    /// Ranks count from the lowest score, also for a range that is read in `reverse`.
    #[inline]
    pub fn ranks(self, set: ZSetRef<'_>, reverse: bool) -> Range<usize> {
        let Range { start, end } = match self {
            Self::Ranks(start, stop) => {
                let ranks = span(start, stop, set.len());
                if reverse { set.len() - ranks.end..set.len() - ranks.start } else { ranks }
            }
            Self::Scores(min, max) => {
                let rank = |cut: Cut<f64>| match cut {
                    Cut { value: f64::NEG_INFINITY, after: false } => 0,
                    Cut { value: f64::INFINITY, after: true } => set.len(),
                    _ => set.partition_point(|(_, score)| cut.follows(score)),
                };
                rank(min)..rank(max)
            }
            Self::Members(min, max) => member_ranks(set, min, max, reverse),
        };
        start..end.max(start)
    }
}

#[inline]
fn score_cut(text: &[u8], is_max: bool) -> Option<Cut<f64>> {
    let exclusive = text.strip_prefix(b"(");
    let value = parse_f64_leniently(exclusive.unwrap_or(text))?;
    Some(Cut { value, after: is_max != exclusive.is_some() })
}

fn member_cut(text: &[u8], is_max: bool) -> Option<Cut<Member<'_>>> {
    let (value, after) = match text {
        [b'-'] | [b'-', 0, ..] => (Member::Least, false),
        [b'+'] | [b'+', 0, ..] => (Member::Greatest, false),
        [b'[', member @ ..] => (Member::Bytes(member), is_max),
        [b'(', member @ ..] => (Member::Bytes(member), !is_max),
        _ => return None,
    };
    Some(Cut { value, after })
}

fn member_ranks(
    set: ZSetRef<'_>,
    min: Cut<Member<'_>>,
    max: Cut<Member<'_>>,
    reverse: bool,
) -> Range<usize> {
    let (Some(first), Some(last)) = (set.iter().next(), set.iter().next_back()) else {
        return 0..0;
    };
    let too_low = |member: &[u8]| min.follows(Member::Bytes(member));
    let too_high = |member: &[u8]| !max.follows(Member::Bytes(member));
    if too_low(last.0) || too_high(first.0) {
        return 0..0;
    }
    if first.1 == last.1 {
        let rank = |cut: Cut<Member<'_>>| {
            set.partition_point(|(member, score)| {
                score < first.1 || (score == first.1 && cut.follows(Member::Bytes(member)))
            })
        };
        return rank(min)..rank(max);
    }
    // With different scores the members are in no order, and Redis leaves the answer open. This
    // is the one that it gives for a listpack: skip to the range, and go on until it is left.
    if reverse {
        let end = set.iter().rposition(|entry| !too_high(entry.0)).map_or(0, |rank| rank + 1);
        set.range(0..end).rposition(|entry| too_low(entry.0)).map_or(0, |rank| rank + 1)..end
    } else {
        let start = set.iter().take_while(|entry| too_low(entry.0)).count();
        start..start + set.range(start..set.len()).take_while(|entry| !too_high(entry.0)).count()
    }
}
