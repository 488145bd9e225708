//! Changes to the tree.
//!
//! Small leaves merge. Branches only go once they are empty, which keeps the height logarithmic
//! in the number of insertions.

use std::mem;
use std::ops::Range;

use super::arena::{Id, NONE};
use super::branch::{Branch, FANOUT, Fence};
use super::index::{Cell, MemberIndex};
use super::{Leaf, Spot, Tree};
use crate::zset::page::{self, ENTRY_OVERHEAD, PageBuffer};
use crate::zset::{Entry, MemberHash, precedes};

pub const LEAF_ENTRIES: usize = 64;
/// A longer member has a leaf to itself.
pub const LEAF_BYTES: usize = 2048;

impl Tree {
    /// The member must be absent.
    pub fn insert(&mut self, hash: MemberHash, entry: Entry<'_>) {
        let leaf = self.insert_in_order(hash, entry);
        self.index.insert(Cell { hash, leaf });
    }

    pub fn rescore(&mut self, spot: Spot, hash: MemberHash, entry: Entry<'_>) {
        let page = self.load(spot.leaf);
        if precedes(page.get(0), entry) && precedes(entry, page.get(page.len() - 1)) {
            return self.edit_page(spot.leaf, |page| page.rescore_entry(spot.index, hash, entry));
        }
        self.remove_from_leaf(spot.leaf, spot.index..spot.index + 1);
        let leaf = self.insert_in_order(hash, entry);
        self.index.relink(Cell { hash, leaf: spot.leaf }, leaf);
    }

    pub fn remove(&mut self, Spot { leaf, index }: Spot, hash: MemberHash) {
        self.index.remove(Cell { hash, leaf });
        self.remove_from_leaf(leaf, index..index + 1);
    }

    pub fn remove_range(&mut self, mut ranks: Range<usize>) {
        while !ranks.is_empty() {
            let Spot { leaf, index } = self.select(ranks.start);
            let entries = index..self.page(leaf).len().min(index + ranks.len());
            ranks.end -= entries.len();
            self.for_each_cell(leaf, entries.clone(), MemberIndex::remove);
            self.remove_from_leaf(leaf, entries);
        }
    }

    /// Whether so little is left of a large set that the room for its nodes is most of its memory.
    #[inline]
    pub fn is_hollow(&self) -> bool {
        self.len <= 1024 && self.page_bytes <= 1 << 16 && self.leaves.places() > 64 + self.len
    }

    fn insert_in_order(&mut self, hash: MemberHash, entry: Entry<'_>) -> Id {
        loop {
            // Counting on the way down saves a climb, except when the leaf turns out to be full.
            let mut node = self.root;
            for _ in 0..self.height {
                let branch = &mut self.branches[node];
                let slot = branch.route(|fence| !precedes(entry, fence));
                branch.counts[slot] += 1;
                node = branch.children[slot];
            }
            self.len += 1;
            let page = self.load(node);
            let index = page.place(entry);
            let bytes = self.leaves[node].bytes.len() + ENTRY_OVERHEAD + entry.0.len();
            if page.len() == 0 || (page.len() < LEAF_ENTRIES && bytes <= LEAF_BYTES) {
                self.edit_page(node, |page| page.insert_entry(index, hash, entry));
                return node;
            }
            self.recount(node, |count| count - 1);
            self.split_leaf(Spot { leaf: node, index }, entry);
        }
    }

    /// Makes room for an entry that belongs at `spot`.
    #[cold]
    fn split_leaf(&mut self, Spot { leaf, index }: Spot, entry: Entry<'_>) {
        let (page, Leaf { previous, next, .. }) = (self.page(leaf), &self.leaves[leaf]);
        let (len, next) = (page.len(), *next);
        // Entries that arrive in order leave full leaves behind.
        let at_an_end = (index == 0 && *previous == NONE) || (index == len && next == NONE);
        let alone = len == 1 || entry.0.len() > LEAF_BYTES / 2;
        let cut = if at_an_end || alone { index } else { len / 2 };
        let fence = Fence::between(
            if cut == 0 { entry } else { page.get(cut - 1) },
            if cut == len { entry } else { page.get(cut) },
        );
        let bytes = match cut {
            0 => self.edit_page(leaf, mem::take),
            _ if cut == len => Vec::new(),
            _ => {
                let moved = page::join(&[(page, cut..len)]);
                self.edit_page(leaf, |page| page.remove_entries(cut..len));
                moved
            }
        };
        self.page_bytes += bytes.capacity();
        let high = self.leaves.add(Leaf { bytes, parent: NONE, previous: leaf, next });
        self.leaves[leaf].next = high;
        if next != NONE {
            self.leaves[next].previous = high;
        }
        self.relink(high, 0..len - cut, leaf);
        self.adopt(0, leaf, fence, high, len - cut);
    }

    /// Puts `high`, which has taken `count` entries from `low`, after it. Leaves are at level 0.
    pub(super) fn adopt(&mut self, level: usize, low: Id, fence: Fence, high: Id, count: usize) {
        if level == self.height {
            let mut root = Branch::default();
            root.parent = NONE;
            root.insert(0, Fence::default(), low, self.len);
            self.root = self.branches.add(root);
            self.height += 1;
            *self.parent_mut(level, low) = self.root;
        }
        let parent = *self.parent_mut(level, low);
        *self.parent_mut(level, high) = parent;
        let branch = &mut self.branches[parent];
        let slot = branch.slot_of(low);
        branch.counts[slot] -= count;
        branch.insert(slot + 1, fence, high, count);
        if branch.len == FANOUT {
            let (fence, half) = branch.split();
            let (children, len, count) = (half.children, half.len, half.count_before(half.len));
            let half = self.branches.add(half);
            children[..len].iter().for_each(|&child| *self.parent_mut(level, child) = half);
            self.adopt(level + 1, parent, fence, half, count);
        }
    }

    fn remove_from_leaf(&mut self, leaf: Id, entries: Range<usize>) {
        self.recount(leaf, |count| count - entries.len());
        self.edit_page(leaf, |page| page.remove_entries(entries));
        let Leaf { bytes, parent, previous, next } = &self.leaves[leaf];
        if *parent == NONE || bytes.page().len() > LEAF_ENTRIES / 4 {
            return;
        }
        if bytes.is_empty() {
            self.drop_leaf(leaf);
        } else if *previous == NONE || *next == NONE {
            // A queue is about to empty this leaf anyway.
        } else if self.fit_together(*previous, leaf) {
            self.merge(*previous, leaf);
        } else if self.fit_together(leaf, *next) {
            self.merge(leaf, *next);
        }
    }

    fn fit_together(&self, low: Id, high: Id) -> bool {
        let (low, high) = (&self.leaves[low], &self.leaves[high]);
        low.parent == high.parent
            && low.bytes.len() + high.bytes.len() <= LEAF_BYTES * 3 / 4
            && low.bytes.page().len() + high.bytes.page().len() <= LEAF_ENTRIES * 3 / 4
    }

    #[cold]
    fn merge(&mut self, low: Id, high: Id) {
        let (kept, moved) = (self.page(low).len(), self.page(high).len());
        let joined = page::join(&[(self.page(low), 0..kept), (self.page(high), 0..moved)]);
        self.edit_page(low, |page| *page = joined);
        self.relink(low, kept..kept + moved, high);
        let branch = &mut self.branches[self.leaves[low].parent];
        branch.counts[branch.slot_of(low)] += moved;
        self.drop_leaf(high);
    }

    #[cold]
    fn drop_leaf(&mut self, leaf: Id) {
        let Leaf { bytes, mut parent, previous, next } = self.leaves.take(leaf);
        self.page_bytes -= bytes.capacity();
        if previous != NONE {
            self.leaves[previous].next = next;
        }
        if next != NONE {
            self.leaves[next].previous = previous;
        }
        let mut child = leaf;
        while self.branches[parent].len == 1 {
            (child, parent) = (parent, self.branches.take(parent).parent);
        }
        let branch = &mut self.branches[parent];
        branch.remove(branch.slot_of(child));
        while self.height > 0 && self.branches[self.root].len == 1 {
            self.root = self.branches.take(self.root).children[0];
            self.height -= 1;
            *self.parent_mut(self.height, self.root) = NONE;
        }
    }

    /// Changes each count that includes the leaf's entries.
    pub(super) fn recount(&mut self, leaf: Id, change: impl Fn(usize) -> usize) {
        self.len = change(self.len);
        let (mut child, mut parent) = (leaf, self.leaves[leaf].parent);
        while parent != NONE {
            let branch = &mut self.branches[parent];
            let slot = branch.slot_of(child);
            branch.counts[slot] = change(branch.counts[slot]);
            (child, parent) = (parent, branch.parent);
        }
    }

    /// Tells the index that these entries of `leaf` have come from another.
    fn relink(&mut self, leaf: Id, entries: Range<usize>, from: Id) {
        self.for_each_cell(leaf, entries, |index, cell| {
            index.relink(Cell { leaf: from, ..cell }, leaf);
        });
    }

    /// Requests all the cells from memory before it waits for the first.
    fn for_each_cell(
        &mut self,
        leaf: Id,
        entries: Range<usize>,
        change: impl Fn(&mut MemberIndex, Cell),
    ) {
        let page = self.leaves[leaf].bytes.page();
        let hashes = &mut [MemberHash(0); LEAF_ENTRIES][..entries.len()];
        for (hash, entry) in hashes.iter_mut().zip(entries) {
            *hash = MemberHash::of(page.member(entry));
            self.index.prefetch(*hash);
        }
        hashes.iter().for_each(|&hash| change(&mut self.index, Cell { hash, leaf }));
    }

    #[inline]
    fn edit_page<R>(&mut self, leaf: Id, edit: impl FnOnce(&mut Vec<u8>) -> R) -> R {
        let bytes = &mut self.leaves[leaf].bytes;
        self.page_bytes -= bytes.capacity();
        let result = edit(bytes);
        self.page_bytes += bytes.capacity();
        result
    }

    fn parent_mut(&mut self, level: usize, node: Id) -> &mut Id {
        if level == 0 { &mut self.leaves[node].parent } else { &mut self.branches[node].parent }
    }
}
