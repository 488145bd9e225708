//! Builds a tree from entries that are in order, a whole leaf at a time.

use super::branch::Fence;
use super::edit::{LEAF_BYTES, LEAF_ENTRIES};
use super::index::{Cell, MemberIndex};
use super::{Leaf, NONE, Tree};
use crate::zset::page::{self, ENTRY_OVERHEAD};
use crate::zset::{Entry, MemberHash};

impl Tree {
    /// `None` if a member may be there twice.
    pub fn of_sorted(mut entries: &[Entry<'_>], listpack: bool) -> Option<Self> {
        let mut tree = Self { index: MemberIndex::with_room(entries.len()), ..Self::new(listpack) };
        let (mut leaf, mut previous) = (tree.root, None);
        while !entries.is_empty() {
            let run;
            (run, entries) = entries.split_at(leaf_len(entries));
            let hashes = &mut [MemberHash(0); LEAF_ENTRIES][..run.len()];
            for (hash, (member, _)) in hashes.iter_mut().zip(run) {
                *hash = MemberHash::of(member);
                tree.index.prefetch(*hash);
            }
            let bytes = page::pack(run, hashes);
            tree.page_bytes += bytes.capacity();
            tree.recount(leaf, |count| count + run.len());
            if let Some(previous) = previous {
                let next =
                    tree.leaves.add(Leaf { bytes, parent: NONE, previous: leaf, next: NONE });
                tree.leaves[leaf].next = next;
                tree.adopt(0, leaf, Fence::between(previous, run[0]), next, run.len());
                leaf = next;
            } else {
                tree.leaves[leaf].bytes = bytes;
            }
            for (&hash, (member, _)) in hashes.iter().zip(run) {
                if tree.find(hash, member).is_some() {
                    return None;
                }
                tree.index.insert(Cell { hash, leaf });
            }
            previous = run.last().copied();
        }
        Some(tree)
    }
}

/// How many of the first entries make a full leaf.
fn leaf_len(entries: &[Entry<'_>]) -> usize {
    let mut bytes = 1;
    let fits = |(member, _): &&Entry<'_>| {
        bytes += ENTRY_OVERHEAD + member.len();
        bytes <= LEAF_BYTES
    };
    entries.iter().take(LEAF_ENTRIES).take_while(fits).count().max(1)
}
