//! A boxed slice in the slabs.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::slice;

use super::{Evacuation, Family};

/// Invariant: unless it is empty, it owns a block that holds `len` elements.
pub struct Array<T> {
    first: NonNull<T>,
    len: usize,
}

// SAFETY: it owns its elements, as a box does.
unsafe impl<T: Send> Send for Array<T> {}
// SAFETY: it owns its elements, as a box does.
unsafe impl<T: Sync> Sync for Array<T> {}

impl<T> Array<T> {
    #[inline]
    pub fn from_fn(len: usize, mut element: impl FnMut(usize) -> T) -> Self {
        const { assert!(size_of::<T>() > 0 && align_of::<T>() <= super::MAX_ALIGNMENT) };
        if len == 0 {
            return Self::default();
        }
        let first = super::allocate(Family::Tables, len.strict_mul(size_of::<T>())).cast::<T>();
        for index in 0..len {
            // SAFETY: the block has room for `len` elements, and is aligned as its size is.
            unsafe { first.add(index).write(element(index)) };
        }
        Self { first, len }
    }

    #[inline]
    pub fn relocate(&mut self, evacuation: &Evacuation) {
        let (block, bytes) = (self.first.cast(), size_of_val(&self[..]));
        if bytes > 0 && evacuation.may_concern(block.addr().get()) {
            // SAFETY: the array owns the block, and takes the new one in its place.
            self.first = unsafe { evacuation.relocate(block, Family::Tables, bytes) }.cast();
        }
    }
}

impl<T> Default for Array<T> {
    fn default() -> Self {
        Self { first: NonNull::dangling(), len: 0 }
    }
}

impl<T: Clone> Clone for Array<T> {
    fn clone(&self) -> Self {
        Self::from_fn(self.len, |index| self[index].clone())
    }
}

impl<T> Deref for Array<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: this is the invariant.
        unsafe { slice::from_raw_parts(self.first.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for Array<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: this is the invariant.
        unsafe { slice::from_raw_parts_mut(self.first.as_ptr(), self.len) }
    }
}

impl<T> Drop for Array<T> {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the array owns its elements and its block.
            unsafe {
                ptr::drop_in_place(&raw mut self[..]);
                super::free(self.first.cast(), Family::Tables, self.len * size_of::<T>());
            }
        }
    }
}
