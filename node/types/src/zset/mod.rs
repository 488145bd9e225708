//! Sorted sets: one [`Page`] in the item while they are small, and a [`Tree`] of pages beyond.
//!
//! No score is NaN: callers refuse it.

mod edit;
mod entries;
mod page;
#[cfg(test)]
mod tests;
mod tree;

use std::hint::select_unpredictable;
use std::ops::Range;

pub use edit::ZSetMut;
pub use entries::Entries;
use fastrand::Rng;
use page::{Page, PageBuffer};
use tree::Tree;

use crate::hashtable::sample_indexes;
use crate::{Item, KeyHash, Kind, Large, Limits, Type};

/// Up to this size, a set that is in use stays in the processor's caches.
const CACHED_ENTRIES: usize = 4096;

/// A member and its score.
pub type Entry<'a> = (&'a [u8], f64);

/// The order of a sorted set.
#[inline(always)]
pub fn precedes(a: Entry<'_>, b: Entry<'_>) -> bool {
    if a.1 != b.1 {
        return a.1 < b.1;
    }
    // Most members differ in their first word, which takes no call to compare.
    match (a.0.first_chunk(), b.0.first_chunk()) {
        (Some(&a), Some(&b)) if a != b => u64::from_be_bytes(a) < u64::from_be_bytes(b),
        _ => a.0 < b.0,
    }
}

/// Puts entries in a sorted set's order. A sort by scores alone has no branches to mispredict.
pub fn sort(entries: &mut [Entry<'_>]) {
    entries.sort_unstable_by_key(|&(_, score)| {
        let bits = (score + 0.0).to_bits() as i64;
        bits ^ (bits >> 63 & i64::MAX)
    });
    for tied in entries.chunk_by_mut(|a, b| a.1 == b.1).filter(|run| run.len() > 1) {
        tied.sort_unstable_by_key(|&(member, _)| member);
    }
}

/// A binary search, without branches to mispredict, for the first index that fails `holds`.
#[inline(always)]
fn count_while(len: usize, holds: impl Fn(usize) -> bool) -> usize {
    let (mut count, mut outcomes) = (0, len + 1);
    while outcomes > 1 {
        let more = count + outcomes / 2;
        count = select_unpredictable(holds(more - 1), more, count);
        outcomes -= outcomes / 2;
    }
    count
}

#[derive(Clone, Copy, PartialEq)]
struct MemberHash(u32);

impl MemberHash {
    #[inline]
    fn of(member: &[u8]) -> Self {
        Self(KeyHash::of(member).short())
    }

    #[inline]
    fn tag(self) -> u8 {
        self.0 as u8
    }
}

pub struct ZSet;

impl Type for ZSet {
    const KIND: Kind = Kind::SortedSet;
    type Ref<'a> = ZSetRef<'a>;
    type Mut<'a> = ZSetMut<'a>;

    #[inline]
    fn view(item: &Item) -> ZSetRef<'_> {
        ZSetRef(item.boxed().map_or_else(|| Layout::Packed(item.page()), Layout::Tree))
    }

    #[inline]
    fn edit<'a>(item: &'a mut Item, limits: &'a Limits) -> ZSetMut<'a> {
        ZSetMut { item, limits }
    }
}

#[derive(Clone, Copy)]
enum Layout<'a> {
    Packed(Page<'a>),
    Tree(&'a Tree),
}

/// The default is the empty set.
#[derive(Clone, Copy)]
pub struct ZSetRef<'a>(Layout<'a>);

impl Default for ZSetRef<'_> {
    fn default() -> Self {
        Self(Layout::Packed(Page::default()))
    }
}

impl<'a> ZSetRef<'a> {
    #[inline]
    pub fn len(self) -> usize {
        match self.0 {
            Layout::Packed(page) => page.len(),
            Layout::Tree(tree) => tree.elements(),
        }
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Whether Redis would hold this set in a listpack, which shows in some replies.
    #[inline]
    pub fn is_listpack(self) -> bool {
        !matches!(self.0, Layout::Tree(tree) if !tree.listpack)
    }

    #[inline]
    pub fn score(self, member: &[u8]) -> Option<f64> {
        let hash = MemberHash::of(member);
        match self.0 {
            Layout::Packed(page) => page.find(hash, member).map(|index| page.score(index)),
            Layout::Tree(tree) => tree.find(hash, member).map(|(_, score)| score),
        }
    }

    /// The member's rank and score.
    #[inline]
    pub fn rank(self, member: &[u8]) -> Option<(usize, f64)> {
        let hash = MemberHash::of(member);
        match self.0 {
            Layout::Packed(page) => page.find(hash, member).map(|index| (index, page.score(index))),
            Layout::Tree(tree) => tree.find(hash, member).map(|(at, score)| (tree.rank(at), score)),
        }
    }

    /// Starts one of the loads that finding `member` takes, each of which reads what the one
    /// before it has loaded. False after the last.
    #[inline]
    pub fn prefetch(self, member: &[u8], step: u8) -> bool {
        let Layout::Tree(tree) = self.0 else { return false };
        tree.prefetch(MemberHash::of(member), step)
    }

    /// Before the first of the `coming` members is looked up, prepares for those after it.
    #[inline]
    pub fn prefetch_ahead<T>(self, coming: &[T], member: impl Fn(&T) -> &[u8]) {
        if coming.len() > 2 && self.len() > CACHED_ENTRIES {
            for (step, later) in (0..).zip([8, 5, 2]) {
                if let Some(later) = coming.get(later) {
                    self.prefetch(member(later), step);
                }
            }
        }
    }

    /// How many entries at the start are `below`. It must hold for everything, in the set or not,
    /// that precedes something for which it holds.
    #[inline]
    pub fn partition_point(self, below: impl Fn(Entry<'_>) -> bool) -> usize {
        match self.0 {
            Layout::Packed(page) => page.partition_point(below),
            Layout::Tree(tree) => tree.partition_point(below),
        }
    }

    #[inline]
    pub fn get(self, rank: usize) -> Option<Entry<'a>> {
        self.range(rank..self.len()).next()
    }

    /// The entries with these ranks, as far as they exist.
    #[inline]
    pub fn range(self, ranks: Range<usize>) -> Entries<'a> {
        Entries::new(self.0, ranks.start..ranks.end.min(self.len()))
    }

    #[inline]
    pub fn iter(self) -> Entries<'a> {
        self.range(0..self.len())
    }

    #[inline]
    pub fn random(self, rng: &mut Rng) -> Option<Entry<'a>> {
        self.get(rng.choice(0..self.len())?)
    }

    /// Up to `count` different entries. If that is all, they come highest first, as in Redis.
    pub fn sample(self, count: usize, rng: &mut Rng) -> Vec<Entry<'a>> {
        if count >= self.len() / 8 {
            return crate::sample(self.iter().rev(), count, rng);
        }
        sample_indexes(self.len(), count, rng).filter_map(|rank| self.get(rank)).collect()
    }

    /// Visits about `count` entries and returns the next cursor, as ZSCAN does: 0 starts and ends.
    pub fn scan(self, cursor: u64, count: usize, visit: impl FnMut(Entry<'a>)) -> u64 {
        match self.0 {
            Layout::Tree(tree) if !tree.listpack => tree.scan(cursor, count, visit),
            _ => {
                self.iter().for_each(visit);
                0
            }
        }
    }
}
