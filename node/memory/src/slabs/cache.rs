//! The free blocks that a thread keeps at hand, so that it seldom takes a lock.
#![allow(unsafe_code)]

use std::cell::Cell;

use super::class::{CLASSES, Class};
use super::evacuation;
use super::tier::Tier;
use crate::system::{self, Advice, pointer};

thread_local! {
    static CACHE: Cache = const {
        Cache { lists: [const { List::new() }; CLASSES], emptied_for: Cell::new(0) }
    };
}

struct Cache {
    lists: [List; CLASSES],
    /// The latest evacuation that it was emptied for.
    emptied_for: Cell<u32>,
}

/// Free blocks of one class, each of which holds the address of the next.
struct List {
    first: Cell<usize>,
    len: Cell<u8>,
}

#[inline(always)]
pub fn take(class: Class) -> usize {
    let cached = CACHE.try_with(|cache| cache.lists[class.0].pop());
    cached.ok().flatten().unwrap_or_else(|| take_from_tier(class))
}

/// # Safety
///
/// `block` must have been taken in this class, and is given up.
#[inline(always)]
pub unsafe fn put(class: Class, block: usize) {
    let keep = |cache: &Cache| {
        let list = &cache.lists[class.0];
        // During an evacuation, the block may be in a page that must not be filled again.
        let is_kept =
            list.len.get() < class.geometry().max_cached && evacuation::running().is_none();
        // SAFETY: the caller gives the block up.
        is_kept.then(|| unsafe { list.push(block) })
    };
    if CACHE.try_with(keep) != Ok(Some(())) {
        // SAFETY: the caller gives the block up.
        unsafe { put_in_tier(class, block) }
    }
}

/// Lets the pages of this thread's free blocks be emptied.
pub fn empty_thread_cache() {
    CACHE.try_with(Cache::empty).ok();
}

#[inline(never)]
fn take_from_tier(class: Class) -> usize {
    let (geometry, mut tier, mut first) = (class.geometry(), Tier::lock(class), 0);
    let refill = |cache: &Cache| {
        tier.take(class, usize::from(geometry.max_cached / 2), |block| match first {
            0 => first = block,
            // SAFETY: the block has just been taken.
            _ => unsafe { cache.lists[class.0].push(block) },
        });
    };
    if CACHE.try_with(refill).is_err() {
        tier.take(class, 1, |block| first = block);
    }
    let has_grown = std::mem::take(&mut tier.has_grown);
    drop(tier);
    if has_grown {
        // Resident memory does not grow while pages of other sizes lie idle.
        super::trim_surplus((2 * geometry.footprint()).max(256 << 10));
        if geometry.blocks_per_page == 1 {
            system::advise(first..first + geometry.footprint(), Advice::Populate);
        }
    }
    first
}

/// Half of a full list goes with the block.
///
/// # Safety
///
/// As for [`put`].
#[inline(never)]
unsafe fn put_in_tier(class: Class, block: usize) {
    let mut tier = Tier::lock(class);
    // SAFETY: the caller gives the block up.
    unsafe { tier.put(class, block) };
    let shed = |cache: &Cache| {
        cache.lists[class.0].shed(class, class.geometry().max_cached / 2, &mut tier);
        drop(tier);
        if evacuation::running().is_some_and(|number| cache.emptied_for.replace(number) != number) {
            cache.empty();
        }
    };
    CACHE.try_with(shed).ok();
}

impl Cache {
    fn empty(&self) {
        for (class, list) in self.lists.iter().enumerate().filter(|(_, list)| list.len.get() > 0) {
            list.shed(Class(class), 0, &mut Tier::lock(Class(class)));
        }
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.empty();
    }
}

impl List {
    const fn new() -> Self {
        Self { first: Cell::new(0), len: Cell::new(0) }
    }

    /// # Safety
    ///
    /// `block` must be of the list's class, and is given up.
    #[inline(always)]
    unsafe fn push(&self, block: usize) {
        // SAFETY: the caller gives the block up, and every block has room for an address.
        unsafe { pointer::<usize>(block).write_unaligned(self.first.replace(block)) };
        self.len.set(self.len.get() + 1);
    }

    #[inline(always)]
    fn pop(&self) -> Option<usize> {
        self.len.set(self.len.get().checked_sub(1)?);
        // SAFETY: the list was not empty, and its first block holds what `push` wrote there.
        Some(self.first.replace(unsafe { pointer::<usize>(self.first.get()).read_unaligned() }))
    }

    fn shed(&self, class: Class, kept: u8, tier: &mut Tier) {
        while self.len.get() > kept
            && let Some(block) = self.pop()
        {
            // SAFETY: the list owned the block, which is of its class.
            unsafe { tier.put(class, block) };
        }
    }
}
