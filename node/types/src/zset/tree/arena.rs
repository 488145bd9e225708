//! Nodes addressed by 32-bit ids, in chunks so that growing never copies many of them.

use std::mem;
use std::ops::{Index, IndexMut};

use crate::shareable::Shareable;

pub type Id = u32;
pub const NONE: Id = Id::MAX;
const CHUNK: usize = 512;

#[derive(Clone, Default)]
pub struct Arena<T> {
    chunks: Vec<Shareable<Vec<T>>>,
    vacant: Vec<Id>,
}

impl<T: Clone + Default> Arena<T> {
    pub fn add(&mut self, node: T) -> Id {
        if let Some(id) = self.vacant.pop() {
            self[id] = node;
            return id;
        }
        let id = self.places();
        if id.is_multiple_of(CHUNK) {
            self.chunks.push(Shareable::Own(Vec::with_capacity(1)));
        }
        self.chunks[id / CHUNK].push(node);
        Id::try_from(id).expect("fewer than 2^32 nodes")
    }

    pub fn take(&mut self, id: Id) -> T {
        self.vacant.push(id);
        mem::take(&mut self[id])
    }

    /// The most nodes that it has held at once.
    pub fn places(&self) -> usize {
        self.chunks.last().map_or(0, |last| (self.chunks.len() - 1) * CHUNK + last.len())
    }

    pub fn share_parts(&mut self) {
        self.chunks.iter_mut().for_each(Shareable::share);
    }

    pub fn memory_bytes(&self) -> usize {
        self.places() * size_of::<T>()
    }
}

impl<T> Index<Id> for Arena<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: Id) -> &T {
        &self.chunks[id as usize / CHUNK][id as usize % CHUNK]
    }
}

impl<T: Clone> IndexMut<Id> for Arena<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id) -> &mut T {
        &mut self.chunks[id as usize / CHUNK][id as usize % CHUNK]
    }
}
