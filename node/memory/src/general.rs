//! The allocator of everything but items and their tables.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::c_long;

use mimalloc::MiMalloc;
use mimalloc::sys::mi_option_purge_delay;
use parking_lot::Mutex;

use crate::usage::count;

/// A larger block has a page to itself.
const MAX_MEDIUM_BYTES: usize = 80 * 1024;
/// Below this, the unused parts of huge pages come to too much of the limit.
const MIN_LIMIT_FOR_HUGE_PAGES: usize = 1 << 30;

/// mimalloc, counted. The binary installs it as the global allocator.
pub struct Allocator;

/// Takes the first 32 MiB from small pages: in huge ones, an idle server would hold 8 MB
/// more. It runs before `main`, because Rust's runtime allocates before that.
#[cfg(target_os = "linux")]
extern "C" fn start_small() {
    use crate::huge;
    use crate::system::{self, Advice};

    #[used]
    #[unsafe(link_section = ".init_array")]
    static AT_START: extern "C" fn() = start_small;

    let options = mimalloc::ReserveOptions { commit: true, ..Default::default() };
    // mimalloc would touch a huge page while it sets the arena up.
    let first = system::without_huge_pages(|| {
        let area = mimalloc::Arena::reserve_from_os(32 << 20, options)?.area();
        let range = area.addr().get()..area.addr().get() + area.len();
        system::advise(range.clone(), Advice::SmallPages);
        Some(range)
    });
    huge::watch(first.unwrap_or_default());
}

/// Gives back the pages that are wholly free. Left alone, mimalloc does that only while it is busy.
pub fn purge_general() {
    mimalloc::collect(true);
}

/// While one exists, a page goes back as soon as it is free. That costs a fault at each new use.
pub struct EagerPurging(());

/// How many there are, and the delay from before the first.
static EAGER: Mutex<(usize, c_long)> = Mutex::new((0, 0));

impl EagerPurging {
    pub fn start() -> Self {
        let (count, usual_delay) = &mut *EAGER.lock();
        if *count == 0 {
            *usual_delay = mimalloc::option_get(mi_option_purge_delay);
            // Without a delay, mimalloc no longer looks at the pages that are waiting for theirs.
            purge_general();
            mimalloc::option_set(mi_option_purge_delay, 0);
        }
        *count += 1;
        Self(())
    }
}

impl Drop for EagerPurging {
    fn drop(&mut self) {
        let (count, usual_delay) = &mut *EAGER.lock();
        *count -= 1;
        if *count == 0 {
            mimalloc::option_set(mi_option_purge_delay, *usual_delay);
        }
    }
}

/// Trades some speed for staying near a limit on memory.
pub fn adapt_to_limit(limit_bytes: usize) {
    use mimalloc::sys::*;
    // One live block would keep a huge page resident.
    mimalloc::option_set(mi_option_arena_purge_min_size, 64);
    // A thread would take every page that it frees something in, which no other could then purge.
    mimalloc::option_set(mi_option_page_max_reclaim, 2);
    if limit_bytes < MIN_LIMIT_FOR_HUGE_PAGES {
        mimalloc::option_set(mi_option_allow_thp, 0);
    }
}

/// Returns what an allocation of `requested_bytes` adds to [`used_bytes`](crate::used_bytes).
#[inline]
pub fn get_allocation_size(requested_bytes: usize) -> usize {
    block(requested_bytes) as usize
}

/// What an allocation really takes. There are four sizes of block to each doubling.
#[inline(always)]
fn block(size: usize) -> isize {
    let step = match size {
        ..=128 => 16,
        129..=MAX_MEDIUM_BYTES => 1 << ((size - 1).ilog2() - 2),
        _ => 1 << 16,
    };
    ((size + step - 1) & !(step - 1)) as isize
}

// SAFETY: every call goes to mimalloc unchanged, and counting does not allocate.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(block(layout.size()));
        // SAFETY: the caller keeps the same contract.
        unsafe { MiMalloc.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(block(layout.size()));
        // SAFETY: the caller keeps the same contract.
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        count(-block(layout.size()));
        // SAFETY: the caller keeps the same contract.
        unsafe { MiMalloc.dealloc(address, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, address: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        count(block(new_size) - block(layout.size()));
        // SAFETY: the caller keeps the same contract.
        unsafe { MiMalloc.realloc(address, layout, new_size) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_have_the_size_that_the_allocator_gives_them() {
        for size in (65..=MAX_MEDIUM_BYTES).step_by(7) {
            assert_eq!(block(size) as usize, mimalloc::good_size(size), "{size}");
        }
    }
}
