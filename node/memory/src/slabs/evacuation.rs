//! Empties some partly used pages into the others of their class.
//!
//! Any will do: a page's blocks are less to copy than the page that it frees. An evacuation closes
//! as many as the rest have room for, and the owners of blocks ask it whether theirs must move.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::class::{Class, Family, PAGE_BYTES, SHARED_TIERS};
use super::tier::{PageId, TIERS, Tier};
use crate::system::pointer;

/// It bounds the time that starting and ending take.
const MAX_PAGES: usize = 32 * 1024;
/// The filter has a bit for each stretch of this many bytes, which is the smallest page.
const UNIT_BYTES: usize = PAGE_BYTES[0];
/// So the filter is wrong about one block in this many, at most.
const FILTER_BITS_PER_UNIT: usize = 64;

/// Odd while an evacuation runs.
static NUMBER: AtomicU32 = AtomicU32::new(0);

#[inline(always)]
pub fn running() -> Option<u32> {
    Some(NUMBER.load(Relaxed)).filter(|number| number % 2 == 1)
}

/// What an evacuation would free, if every block could be moved.
pub fn reclaimable_bytes() -> usize {
    let bytes = |(class, pages): (Class, usize)| pages * class.geometry().footprint();
    TIERS[..SHARED_TIERS]
        .iter()
        .map(|tier| tier.lock().surplus_pages().map(bytes).sum::<usize>())
        .sum()
}

pub struct Evacuation {
    closed: Vec<(Class, PageId)>,
    /// A set of the closed pages' units, modulo its size. It is read instead of the blocks.
    filter: Box<[u64]>,
}

impl Evacuation {
    /// `None` if another is running.
    pub fn start() -> Option<Self> {
        if NUMBER.fetch_or(1, Relaxed) % 2 == 1 {
            return None;
        }
        super::empty_thread_cache();
        let (mut closed, mut units) = (Vec::new(), Vec::new());
        for tier in &TIERS[..SHARED_TIERS] {
            let mut tier = tier.lock();
            let surplus: Vec<_> = tier.surplus_pages().collect();
            // Each class gets its share, or one whose blocks cannot move might take every turn.
            let parts = surplus.iter().map(|(_, pages)| pages).sum::<usize>().div_ceil(MAX_PAGES);
            for (class, pages) in surplus {
                for (id, start) in (0..pages / parts).map_while(|_| tier.close_page(class)) {
                    closed.push((class, id));
                    units.extend((start..start + class.geometry().footprint()).step_by(UNIT_BYTES));
                }
            }
        }
        let words = (units.len() * FILTER_BITS_PER_UNIT / 64).next_power_of_two();
        let mut this = Self { closed, filter: vec![0; words].into() };
        for unit in units {
            let (word, bit) = this.filter_bit(unit);
            this.filter[word] |= bit;
        }
        Some(this)
    }

    /// False for most blocks that can stay, and for none that must move. It does not read the block.
    #[inline]
    pub fn may_concern(&self, address: usize) -> bool {
        let (word, bit) = self.filter_bit(address);
        self.filter[word] & bit != 0
    }

    /// Moves a block if its page is closed, and returns where it then is.
    ///
    /// # Safety
    ///
    /// As for [`super::free`]. The caller owns the result instead.
    pub unsafe fn relocate(&self, block: NonNull<u8>, family: Family, bytes: usize) -> NonNull<u8> {
        let Some(class) = Class::of(family, bytes) else { return block };
        let (mut tier, mut new) = (Tier::lock(class), 0);
        if !tier.is_in_closed_page(block.addr().get()) {
            return block;
        }
        tier.take(class, 1, |block| new = block);
        // SAFETY: both blocks have `bytes`, the new one is not null, and the old one is given up.
        unsafe {
            ptr::copy_nonoverlapping(block.as_ptr(), pointer(new), bytes);
            tier.put(class, block.addr().get());
            NonNull::new_unchecked(pointer(new))
        }
    }

    /// Returns the bytes of the pages that were not emptied.
    pub fn finish(mut self) -> usize {
        self.reopen()
    }

    fn reopen(&mut self) -> usize {
        let left = self.closed.drain(..).filter(|&(class, id)| Tier::lock(class).reopen(class, id));
        left.map(|(class, _)| class.geometry().footprint()).sum()
    }

    #[inline]
    fn filter_bit(&self, address: usize) -> (usize, u64) {
        let unit = address / UNIT_BYTES;
        ((unit / 64) & (self.filter.len() - 1), 1 << (unit % 64))
    }
}

impl Drop for Evacuation {
    fn drop(&mut self) {
        self.reopen();
        NUMBER.fetch_add(1, Relaxed);
    }
}
