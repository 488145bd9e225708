//! An inner node of the tree.

use std::mem;

use super::arena::Id;
use crate::zset::{Entry, count_while};

pub const FANOUT: usize = 32;

/// Sorts after every entry of the child before it, and not after any entry of its own child.
#[derive(Default)]
pub struct Fence {
    score: f64,
    prefix: Box<[u8]>,
}

impl Fence {
    /// The shortest fence, which needs no member bytes where the scores differ.
    pub fn between((low, low_score): Entry<'_>, (high, score): Entry<'_>) -> Self {
        if low_score != score {
            return Self { score, prefix: Box::default() };
        }
        let shared = low.iter().zip(high).take_while(|(a, b)| a == b).count();
        Self { score, prefix: high[..=shared].into() }
    }
}

/// The first child's fence is not used.
#[derive(Clone, Default)]
#[repr(C)] // what a descent reads comes first
pub struct Branch {
    pub len: usize,
    pub parent: Id,
    scores: [f64; FANOUT],
    pub children: [Id; FANOUT],
    /// The entries under each child.
    pub counts: [usize; FANOUT],
    prefixes: [Box<[u8]>; FANOUT],
}

impl Branch {
    /// The child in which the entries that are `below` end.
    #[inline]
    pub fn route(&self, below: impl Fn(Entry<'_>) -> bool) -> usize {
        count_while(self.len - 1, |before| {
            let slot = (before + 1) % FANOUT;
            below((&self.prefixes[slot], self.scores[slot]))
        })
    }

    #[inline]
    pub fn slot_of(&self, child: Id) -> usize {
        self.children.iter().position(|&other| other == child).expect("a parent has its child")
    }

    #[inline]
    pub fn count_before(&self, slot: usize) -> usize {
        self.counts[..slot].iter().sum()
    }

    pub fn insert(&mut self, slot: usize, fence: Fence, child: Id, count: usize) {
        self.len += 1;
        insert(&mut self.scores[slot..self.len], fence.score);
        insert(&mut self.prefixes[slot..self.len], fence.prefix);
        insert(&mut self.children[slot..self.len], child);
        insert(&mut self.counts[slot..self.len], count);
    }

    pub fn remove(&mut self, slot: usize) -> (Fence, Id, usize) {
        let slots = slot..self.len;
        self.len -= 1;
        let score = remove(&mut self.scores[slots.clone()]);
        let fence = Fence { score, prefix: remove(&mut self.prefixes[slots.clone()]) };
        (fence, remove(&mut self.children[slots.clone()]), remove(&mut self.counts[slots]))
    }

    /// Takes the upper half of the children, with the fence before them.
    pub fn split(&mut self) -> (Fence, Self) {
        let mut high = Self::default();
        while self.len > FANOUT / 2 {
            let (fence, child, count) = self.remove(FANOUT / 2);
            high.insert(high.len, fence, child, count);
        }
        (Fence { score: high.scores[0], prefix: mem::take(&mut high.prefixes[0]) }, high)
    }
}

fn insert<T>(tail: &mut [T], value: T) {
    tail.rotate_right(1);
    tail[0] = value;
}

fn remove<T: Default>(tail: &mut [T]) -> T {
    let value = mem::take(&mut tail[0]);
    tail.rotate_left(1);
    value
}
