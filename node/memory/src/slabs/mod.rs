//! The allocator of items and their tables.
//!
//! A page holds blocks of one size. Unlike a general allocator, this one is told each block's size
//! when it is freed, has four times as many sizes, knows how much its pages have vacant, and can
//! have blocks moved out of a page. So resident memory follows the bytes in use.
#![allow(unsafe_code)]

mod array;
mod cache;
mod class;
mod evacuation;
#[cfg(test)]
mod tests;
mod tier;

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

pub use array::Array;
pub use cache::empty_thread_cache;
use class::Class;
pub use class::{Family, MAX_BLOCK_BYTES, block_bytes};
pub use evacuation::{Evacuation, reclaimable_bytes};
use tier::{BUSY_BYTES, SPARE_BYTES, TIERS, Tier};

use crate::system::pointer;
use crate::usage::count;

const MAX_ALIGNMENT: usize = 8;
/// Empty pages stay resident up to this much, plus this share of those in use.
const KEPT_SPARE: (usize, usize) = (512 << 10, 100);
/// The most that is given back at a time, which bounds how long a tier is locked.
const TRIM_STEP_BYTES: usize = 16 << 20;

/// A block of [`block_bytes`]`(bytes)`, aligned to 8 if `bytes` is a multiple of 8, and else to 4.
#[inline(always)]
pub fn allocate(family: Family, bytes: usize) -> NonNull<u8> {
    let Some(class) = Class::of(family, bytes) else { return allocate_large(bytes) };
    count(class.geometry().charged_bytes as isize);
    // SAFETY: nothing is mapped at address 0.
    unsafe { NonNull::new_unchecked(pointer(cache::take(class))) }
}

/// # Safety
///
/// `block` must be from [`allocate`], in this family and with the same [`block_bytes`]. It is given up.
#[inline(always)]
pub unsafe fn free(block: NonNull<u8>, family: Family, bytes: usize) {
    // SAFETY: the block goes back to where its family and size got it from.
    unsafe {
        let Some(class) = Class::of(family, bytes) else {
            return alloc::dealloc(block.as_ptr(), large_layout(bytes));
        };
        count(-(class.geometry().charged_bytes as isize));
        cache::put(class, block.addr().get());
    }
}

/// The empty pages that have not been given back.
pub fn spare_bytes() -> usize {
    SPARE_BYTES.load(Relaxed)
}

/// Gives back about `bytes` of the empty pages, but leaves a few for the next blocks.
pub fn trim_surplus(bytes: usize) {
    trim(bytes, KEPT_SPARE.0 + BUSY_BYTES.load(Relaxed) / KEPT_SPARE.1);
}

pub(crate) fn trim(bytes: usize, kept: usize) {
    let mut left = SPARE_BYTES.load(Relaxed).saturating_sub(kept).min(bytes);
    for tier in TIERS.iter().rev() {
        while left > 0
            && let discarded @ 1.. = Tier::discard_spare(tier, left.min(TRIM_STEP_BYTES))
        {
            left = left.saturating_sub(discarded);
        }
    }
}

#[cold]
fn allocate_large(bytes: usize) -> NonNull<u8> {
    let layout = large_layout(bytes);
    // SAFETY: the size is not zero.
    NonNull::new(unsafe { alloc::alloc(layout) })
        .unwrap_or_else(|| alloc::handle_alloc_error(layout))
}

fn large_layout(bytes: usize) -> Layout {
    Layout::from_size_align(block_bytes(bytes), MAX_ALIGNMENT).expect("a block is under 8 EiB")
}
