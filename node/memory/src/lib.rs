//! The allocators, and a count of the bytes in use.
//!
//! Items and their tables live in [`slabs`], whose blocks fit closely and can be moved. Everything
//! else comes from mimalloc.

mod general;
mod huge;
pub mod slabs;
mod system;
mod usage;

pub use general::{Allocator, EagerPurging, adapt_to_limit, get_allocation_size, purge_general};
pub use system::{private_resident_bytes, resident_bytes};
pub use usage::{DeferredGrowth, get_deferred_bytes, peak_bytes, publish, settle, used_bytes};

/// Gives all free pages back to the system.
pub fn purge() {
    slabs::empty_thread_cache();
    slabs::trim(usize::MAX, 0);
    purge_general();
}

/// Gives back the free pages that no allocation has had a use for, and makes huge pages of full
/// ones. It may take a while, so it belongs on a thread that can wait.
pub fn tidy() {
    slabs::trim_surplus(usize::MAX);
    purge_general();
    huge::promote_full_frames();
}
