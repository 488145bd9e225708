//! Where resulting entries go: into the reply, or into a key.

use keelkv_engine::prelude::*;
use keelkv_types::zset::{Entries, Entry};
use keelkv_types::{Item, Kind, Limits, Type, ZSet};

/// The shape of an array of entries.
#[derive(Clone, Copy, PartialEq)]
pub enum Listing {
    Members,
    Flat,
    Pairs,
}

impl Listing {
    #[inline]
    pub fn new(reply: &Reply, with_scores: bool) -> Self {
        match (with_scores, reply.is_resp3()) {
            (false, _) => Self::Members,
            (true, false) => Self::Flat,
            (true, true) => Self::Pairs,
        }
    }

    #[inline]
    pub fn header(self, reply: &mut Reply, entries: usize) {
        reply.array(if self == Self::Flat { entries * 2 } else { entries });
    }

    #[inline(always)]
    pub fn entry(self, reply: &mut Reply, (member, score): Entry<'_>) {
        if self == Self::Pairs {
            reply.array(2);
        }
        reply.bulk(member);
        if self != Self::Members {
            reply.double(score);
        }
    }

    #[inline]
    pub fn write<'a>(self, reply: &mut Reply, entries: impl ExactSizeIterator<Item = Entry<'a>>) {
        self.header(reply, entries.len());
        entries.for_each(|entry| self.entry(reply, entry));
    }

    pub fn write_range(self, reply: &mut Reply, entries: Entries<'_>, reverse: bool) {
        if reverse { self.write(reply, entries.rev()) } else { self.write(reply, entries) }
    }
}

pub fn build(key: &[u8], entries: &[Entry<'_>], limits: &Limits) -> Item {
    let mut item = Item::new(key, Kind::SortedSet, &[]);
    ZSet::edit(&mut item, limits).extend(entries);
    item
}

/// Replaces the key with a sorted set, or deletes it if that is empty, and replies with the size.
pub fn store(cx: &mut Ctx<'_>, key: &[u8], item: Item, event: &'static Event) -> Result {
    cx.reply.count(ZSet::view(&item).len());
    if item.is_emptied() {
        cx.db.delete(key);
        return Ok(());
    }
    cx.db.edit(key, |entry| {
        entry.put(item);
        Ok(Change::event(event))
    })
}
