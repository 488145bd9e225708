//! Changes to a sorted set, and its moves between encodings.

use std::borrow::Cow;
use std::mem;
use std::ops::Range;

use super::page::{self, Page, PageBuffer};
use super::tree::Tree;
use super::{Entry, MemberHash, ZSet, ZSetRef, precedes, sort};
use crate::{Item, Large, Limits, Type};

pub struct ZSetMut<'a> {
    pub(super) item: &'a mut Item,
    pub(super) limits: &'a Limits,
}

impl ZSetMut<'_> {
    #[inline]
    pub fn view(&self) -> ZSetRef<'_> {
        ZSet::view(self.item)
    }

    /// Adds a member or changes its score, and returns whether it is new.
    #[inline]
    pub fn insert(&mut self, member: &[u8], score: f64) -> bool {
        self.update(member, |_| Some(score)).is_none()
    }

    /// Adds many entries in any order, faster than one by one, and returns how many are new.
    pub fn extend(&mut self, entries: &[Entry<'_>]) -> usize {
        const AHEAD: usize = 8;
        self.reserve(entries.len(), longest(entries));
        if self.fill(entries) {
            return entries.len();
        }
        let mut added = 0;
        for (index, &(member, score)) in entries.iter().enumerate() {
            if let Some((later, _)) = entries.get(index + AHEAD) {
                self.view().prefetch(later, 0);
            }
            added += usize::from(self.insert(member, score));
        }
        added
    }

    /// Gives an empty set all its entries at once. If it is not empty, or a member may be there twice, this adds
    /// nothing and returns false.
    pub fn fill(&mut self, entries: &[Entry<'_>]) -> bool {
        !entries.is_empty() && self.view().is_empty() && self.build(entries).is_some()
    }

    fn build(&mut self, entries: &[Entry<'_>]) -> Option<()> {
        self.reserve(entries.len(), longest(entries));
        let (listpack, mut entries) = (self.view().is_listpack(), Cow::from(entries));
        if listpack && entries.iter().any(|(_, score)| score.to_bits() == (-0f64).to_bits()) {
            entries.to_mut().iter_mut().for_each(|(_, score)| *score = stored(*score, listpack));
        }
        let is_in_order = |entries: &[_]| entries.is_sorted_by(|&a, &b| precedes(a, b));
        if !is_in_order(&entries) {
            sort(entries.to_mut());
            is_in_order(&entries).then_some(())?;
        }
        let entries = &*entries;
        if self.item.is_boxed()
            || entries.len() > page::MAX_ENTRIES
            || page::packed_len(entries) > page::MAX_BYTES
        {
            return Tree::of_sorted(entries, listpack).map(|tree| self.item.set_boxed(tree));
        }
        let hashes: Vec<_> = entries.iter().map(|(member, _)| MemberHash::of(member)).collect();
        let bytes = page::pack(entries, &hashes);
        let (page, mut tags_seen) = (Page::new(&bytes), [false; 256]);
        let is_first = |(index, hash): (usize, &MemberHash)| {
            !mem::replace(&mut tags_seen[usize::from(hash.tag())], true)
                || page.find(*hash, entries[index].0) == Some(index)
        };
        hashes.iter().enumerate().all(is_first).then(|| self.item.set_body(&bytes))
    }

    /// Gives a member the score that `decide` makes of its old one, if any, and returns the old.
    #[inline]
    pub fn update(
        &mut self,
        member: &[u8],
        decide: impl FnOnce(Option<f64>) -> Option<f64>,
    ) -> Option<f64> {
        let hash = MemberHash::of(member);
        if let Some(tree) = self.item.boxed_mut::<Tree>() {
            let found = tree.find(hash, member);
            let old = found.map(|(_, score)| score);
            match (decide(old).filter(|&new| Some(new) != old), found) {
                (None, _) => {}
                (Some(score), Some((spot, _))) => {
                    tree.rescore(spot, hash, (member, stored(score, tree.listpack)));
                }
                (Some(score), None) => {
                    tree.listpack &= is_small(self.limits, tree.elements() + 1, member.len());
                    tree.insert(hash, (member, stored(score, tree.listpack)));
                }
            }
            return old;
        }
        let page = self.item.page();
        let found = page.find(hash, member);
        let old = found.map(|index| page.score(index));
        let Some(score) = decide(old).filter(|&new| Some(new) != old) else { return old };
        let entry = (member, stored(score, true));
        let bytes = self.item.body().len() + page::ENTRY_OVERHEAD;
        match found {
            Some(index) if bytes <= page::MAX_BYTES => self.item.rescore_entry(index, hash, entry),
            None if bytes + member.len() <= page::MAX_BYTES
                && page.len() < page::MAX_ENTRIES
                && is_small(self.limits, page.len() + 1, member.len()) =>
            {
                self.item.insert_entry(page.place(entry), hash, entry);
            }
            _ => self.insert_into_new_tree(member, score),
        }
        old
    }

    #[inline]
    pub fn remove(&mut self, member: &[u8]) -> bool {
        let hash = MemberHash::of(member);
        let Some(tree) = self.item.boxed_mut::<Tree>() else {
            let found = self.item.page().find(hash, member);
            return found.map(|index| self.item.remove_entries(index..index + 1)).is_some();
        };
        let Some((spot, _)) = tree.find(hash, member) else { return false };
        tree.remove(spot, hash);
        if tree.is_hollow() {
            self.rebuild_as_tree();
        }
        true
    }

    /// The ranks must exist.
    pub fn remove_range(&mut self, ranks: Range<usize>) {
        let Some(tree) = self.item.boxed_mut::<Tree>() else {
            return self.item.remove_entries(ranks);
        };
        tree.remove_range(ranks);
        if tree.is_hollow() {
            self.rebuild_as_tree();
        }
    }

    /// Announces entries to come. As in Redis, this alone can end the listpack encoding.
    #[inline]
    pub fn reserve(&mut self, entries: usize, member_bytes: usize) {
        if !is_small(self.limits, entries, member_bytes) {
            self.leave_listpack();
        }
    }

    #[cold]
    pub fn leave_listpack(&mut self) {
        if !self.item.is_boxed() {
            self.rebuild_as_tree();
        }
        self.item.boxed_mut::<Tree>().expect("a boxed sorted set").listpack = false;
    }

    #[cold]
    fn insert_into_new_tree(&mut self, member: &[u8], score: f64) {
        self.rebuild_as_tree();
        self.insert(member, score);
    }

    #[cold]
    fn rebuild_as_tree(&mut self) {
        let mut tree = Tree::new(self.view().is_listpack());
        self.view().iter().for_each(|entry| tree.insert(MemberHash::of(entry.0), entry));
        self.item.set_boxed(tree);
    }
}

fn longest(entries: &[Entry<'_>]) -> usize {
    entries.iter().map(|(member, _)| member.len()).max().unwrap_or(0)
}

#[inline]
fn is_small(limits: &Limits, entries: usize, member_bytes: usize) -> bool {
    entries <= limits.zset_max_listpack_entries && member_bytes <= limits.zset_max_listpack_value
}

/// A listpack keeps whole scores as integers, so it has no negative zero.
#[inline]
fn stored(score: f64, listpack: bool) -> f64 {
    if listpack { score + 0.0 } else { score }
}
