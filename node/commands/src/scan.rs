//! What SCAN, HSCAN, SSCAN and ZSCAN have in common.

use std::ops::RangeInclusive;

use keelkv_engine::prelude::*;
use keelkv_types::Element;
use keelkv_types::glob::Pattern;
use keelkv_wire::{SLOTS, SlotId, hash_tag, key_slot};

use crate::element;

const DEFAULT_COUNT: usize = 10;

pub fn cursor(args: &mut Args<'_>) -> Result<u64> {
    let text = str::from_utf8(args.bytes()?.trim_ascii_start()).unwrap_or_default();
    let text = if text == "-0" { "0" } else { text };
    text.parse().map_err(|_| Error::new("ERR invalid cursor"))
}

pub struct Options<'a> {
    pattern: Option<Pattern<'a>>,
    pub count: usize,
    /// SCAN's TYPE.
    pub type_name: Option<&'a [u8]>,
    pub with_values: bool,
}

impl<'a> Options<'a> {
    pub fn matching(pattern: &'a [u8]) -> Self {
        let pattern = (pattern != b"*").then(|| Pattern::for_many(pattern));
        Self { pattern, count: DEFAULT_COUNT, type_name: None, with_values: true }
    }

    /// `group` is that of the command, which decides whether TYPE and NOVALUES are allowed.
    pub fn parse(mut args: Args<'a>, group: Group) -> Result<Self> {
        let mut options = Self::matching(b"*");
        while let Some(word) = args.keyword() {
            match word.upper() {
                b"MATCH" => options.pattern = Self::matching(args.bytes()?).pattern,
                b"COUNT" => {
                    let count = usize::try_from(args.int()?).ok();
                    options.count = count.filter(|&count| count > 0).ok_or(Error::SYNTAX)?;
                }
                b"TYPE" if group == Group::Generic => options.type_name = Some(args.bytes()?),
                b"NOVALUES" if group == Group::Hash => options.with_values = false,
                b"NOVALUES" => {
                    return Err(Error::new("ERR NOVALUES option can only be used in HSCAN"));
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(options)
    }

    /// Whether a key fits both MATCH and TYPE.
    #[inline]
    pub fn wants(&self, item: &keelkv_types::Item) -> bool {
        let is_type = |name: &[u8]| name.eq_ignore_ascii_case(item.kind().name().as_bytes());
        self.type_name.is_none_or(is_type) && self.matches(item.key())
    }

    #[inline]
    pub fn matches(&self, name: &[u8]) -> bool {
        self.pattern.is_none_or(|pattern| pattern.matches(name))
    }

    #[inline]
    pub fn matches_element(&self, name: Element<'_>) -> bool {
        self.pattern.is_none_or(|pattern| pattern.matches(&name.text()))
    }

    /// The slots in which a key can match.
    pub fn slots(&self) -> RangeInclusive<SlotId> {
        let only = self.pattern.and_then(|pattern| only_slot(pattern.text()));
        only.map_or(0..=SLOTS as SlotId - 1, |slot| slot..=slot)
    }
}

/// The slot of every key that a pattern can match or form, if they share one.
pub fn only_slot(pattern: &[u8]) -> Option<SlotId> {
    match pattern.iter().position(|byte| b"*?[\\".contains(byte)) {
        Some(special) => hash_tag(&pattern[..special]).map(|_| key_slot(&pattern[..special])),
        None => Some(key_slot(pattern)),
    }
}

/// The elements of one reply.
pub struct Page<'r> {
    reply: &'r mut Reply,
    elements: usize,
}

impl Page<'_> {
    #[inline]
    pub fn push<'e>(&mut self, element: impl Into<Element<'e>>) {
        element::reply(self.reply, element.into());
        self.elements += 1;
    }
}

/// Replies with what `fill` pushes, and the cursor that it returns.
pub fn reply(reply: &mut Reply, fill: impl FnOnce(&mut Page<'_>) -> u64) {
    let start = reply.begin();
    let mut page = Page { reply, elements: 0 };
    let (cursor, elements) = (fill(&mut page), page.elements);
    reply.finish(start, |reply| {
        reply.array(2);
        reply.bulk_int(cursor);
        reply.array(elements);
    });
}

/// The reply for a missing key, whose options Redis does not look at.
pub fn reply_nothing(to: &mut Reply) -> Result {
    reply(to, |_| 0);
    Ok(())
}
