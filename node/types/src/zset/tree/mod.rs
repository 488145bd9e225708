//! A large sorted set: a counted B-tree whose leaves are pages, and an index from member to leaf.
//!
//! Each member is stored once, in its leaf, so ranges read memory in order. Nodes know their
//! parents, so a rank or a removal climbs from the leaf and compares nothing.

mod arena;
mod branch;
mod bulk;
mod edit;
mod index;

use std::iter::successors;

use arena::{Arena, Id, NONE};
use branch::Branch;
use index::MemberIndex;

use super::page::{Page, PageBuffer};
use super::{Entry, MemberHash};
use crate::Large;
use crate::prefetch::prefetch;

#[derive(Clone)]
pub struct Tree {
    index: MemberIndex,
    /// Only a tree without entries has an empty leaf.
    leaves: Arena<Leaf>,
    branches: Arena<Branch>,
    root: Id,
    /// The levels of branches: 0 if the root is a leaf.
    height: usize,
    len: usize,
    page_bytes: usize,
    /// Whether Redis, with the configured limits, would still call this a listpack.
    pub listpack: bool,
}

#[derive(Default)]
struct Leaf {
    bytes: Vec<u8>,
    parent: Id,
    previous: Id,
    next: Id,
}

/// A copy has the same capacity, since `page_bytes` counts that.
impl Clone for Leaf {
    fn clone(&self) -> Self {
        let mut bytes = Vec::with_capacity(self.bytes.capacity());
        bytes.extend_from_slice(&self.bytes);
        Self { bytes, ..*self }
    }
}

/// Where an entry is. It holds until the tree changes.
#[derive(Clone, Copy, Default)]
pub struct Spot {
    pub leaf: Id,
    pub index: usize,
}

impl Tree {
    pub fn new(listpack: bool) -> Self {
        let mut leaves = Arena::default();
        let root = leaves.add(Leaf { bytes: Vec::new(), parent: NONE, previous: NONE, next: NONE });
        let (index, branches) = Default::default();
        Self { index, leaves, branches, root, height: 0, len: 0, page_bytes: 0, listpack }
    }

    #[inline]
    pub fn page(&self, leaf: Id) -> Page<'_> {
        self.leaves[leaf].bytes.page()
    }

    #[inline]
    pub fn find(&self, hash: MemberHash, member: &[u8]) -> Option<(Spot, f64)> {
        self.index.find(hash, |leaf| {
            let page = self.page(leaf);
            page.find(hash, member).map(|index| (Spot { leaf, index }, page.score(index)))
        })
    }

    /// One of the dependent loads of [`Self::find`], each of which needs those before it.
    #[inline]
    pub fn prefetch(&self, hash: MemberHash, step: u8) -> bool {
        if step == 0 {
            self.index.prefetch(hash);
            return true;
        }
        let Some(leaf) = self.index.find(hash, Some) else { return false };
        let bytes = &self.leaves[leaf].bytes;
        if step == 1 {
            prefetch_bytes(bytes, 3 * edit::LEAF_ENTRIES); // the tags and slots
            return true;
        }
        let page = bytes.page();
        if let Some(index) = page.next_tagged(hash, 0) {
            let member = page.member(index).as_ptr_range();
            prefetch(member.start.wrapping_sub(8));
            prefetch(member.end);
        }
        false
    }

    pub fn rank(&self, spot: Spot) -> usize {
        let (mut rank, mut child, mut parent) =
            (spot.index, spot.leaf, self.leaves[spot.leaf].parent);
        while parent != NONE {
            let branch = &self.branches[parent];
            rank += branch.count_before(branch.slot_of(child));
            (child, parent) = (parent, branch.parent);
        }
        rank
    }

    /// `rank` must be that of an entry.
    pub fn select(&self, mut rank: usize) -> Spot {
        let mut node = self.root;
        for _ in 0..self.height {
            let (branch, mut slot) = (&self.branches[node], 0);
            while rank >= branch.counts[slot] {
                rank -= branch.counts[slot];
                slot += 1;
            }
            node = branch.children[slot];
        }
        Spot { leaf: node, index: rank }
    }

    /// How many entries at the start are `below`, which is also asked about fences.
    #[inline]
    pub fn partition_point(&self, below: impl Fn(Entry<'_>) -> bool) -> usize {
        let (mut rank, mut node) = (0, self.root);
        for _ in 0..self.height {
            let branch = &self.branches[node];
            let slot = branch.route(&below);
            rank += branch.count_before(slot);
            node = branch.children[slot];
        }
        rank + self.load(node).partition_point(below)
    }

    /// The leaf before or after `leaf`, which must exist.
    pub fn neighbour(&self, leaf: Id, forward: bool) -> (Id, Page<'_>) {
        let leaf = if forward { self.leaves[leaf].next } else { self.leaves[leaf].previous };
        (leaf, self.load(leaf))
    }

    pub fn scan<'a>(&'a self, from: u64, count: usize, mut visit: impl FnMut(Entry<'a>)) -> u64 {
        let (cells, next) = self.index.scan(from, count.max(1));
        for cell in cells {
            let page = self.page(cell.leaf);
            let next = |&index: &usize| page.next_tagged(cell.hash, index + 1);
            let entries =
                successors(page.next_tagged(cell.hash, 0), next).map(|index| page.get(index));
            entries.filter(|entry| MemberHash::of(entry.0) == cell.hash).for_each(&mut visit);
        }
        next
    }

    /// A page that is about to be read all over.
    #[inline]
    fn load(&self, leaf: Id) -> Page<'_> {
        let bytes = &self.leaves[leaf].bytes;
        prefetch_bytes(bytes, bytes.len().min(edit::LEAF_BYTES));
        bytes.page()
    }
}

#[inline(always)]
fn prefetch_bytes(bytes: &[u8], len: usize) {
    for line in 0..=len / 64 {
        prefetch(bytes.as_ptr().wrapping_add(64 * line));
    }
}

impl Large for Tree {
    #[inline]
    fn elements(&self) -> usize {
        self.len
    }

    fn memory_bytes(&self) -> usize {
        size_of::<Self>()
            + self.index.memory_bytes()
            + self.leaves.memory_bytes()
            + self.branches.memory_bytes()
            + self.page_bytes
    }

    fn is_slow_to_free(&self) -> bool {
        self.leaves.places() > 64
    }

    fn encoding(&self) -> &'static str {
        if self.listpack { "listpack" } else { "skiplist" }
    }

    fn duplicate(&self) -> Box<dyn Large> {
        Box::new(self.clone())
    }

    fn share_parts(&mut self) {
        self.index.share_parts();
        self.leaves.share_parts();
        self.branches.share_parts();
    }
}
