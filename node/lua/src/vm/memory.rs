//! Lua's allocator: the process's own, counted and limited.

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::ptr;

use super::Shared;

const ALIGN: usize = 8;

#[inline]
fn layout(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes, ALIGN).ok()
}

pub(super) unsafe extern "C" fn allocate(
    shared: *mut c_void,
    block: *mut c_void,
    old_bytes: usize,
    new_bytes: usize,
) -> *mut c_void {
    // SAFETY: this is the pointer that the state was made with.
    let shared = unsafe { &*shared.cast::<Shared>() };
    let (Some(old), Some(new)) = (layout(old_bytes), layout(new_bytes)) else {
        return ptr::null_mut();
    };
    let used = shared.used_bytes.get() - old.size() + new.size();
    if used > shared.limit_bytes.get() && new_bytes > old_bytes && shared.in_lua.get() {
        return ptr::null_mut();
    }
    // SAFETY: Lua gives a block's size as it last asked for it, and 0 if there is no block.
    let moved = unsafe {
        match (old_bytes, new_bytes) {
            (0, 0) => ptr::null_mut(),
            (0, _) => alloc::alloc(new),
            (_, 0) => {
                alloc::dealloc(block.cast(), old);
                ptr::null_mut()
            }
            _ => alloc::realloc(block.cast(), old, new.size()),
        }
    };
    if !moved.is_null() || new_bytes == 0 {
        shared.used_bytes.set(used);
    } else if !shared.in_lua.get() {
        alloc::handle_alloc_error(new);
    }
    moved.cast()
}
