//! A part of a large value, which a snapshot can hold on to while the value goes on changing.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

/// Until it is shared, it costs no allocation, indirection or atomic operation. After that, a clone
/// copies nothing, and the first change copies the part if a clone still has it.
#[derive(Clone)]
pub enum Shareable<T> {
    Own(T),
    Shared(Arc<T>),
}

impl<T: Default> Default for Shareable<T> {
    fn default() -> Self {
        Self::Own(T::default())
    }
}

impl<T: Clone + Default> Shareable<T> {
    pub fn share(&mut self) {
        if let Self::Own(part) = self {
            *self = Self::Shared(Arc::new(mem::take(part)));
        }
    }

    pub fn into_inner(self) -> T {
        match self {
            Self::Own(part) => part,
            Self::Shared(part) => Arc::unwrap_or_clone(part),
        }
    }

    #[cold]
    fn reclaim(&mut self) -> &mut T {
        *self = Self::Own(mem::take(self).into_inner());
        self
    }
}

impl<T> Deref for Shareable<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        match self {
            Self::Own(part) => part,
            Self::Shared(part) => part,
        }
    }
}

impl<T: Clone + Default> DerefMut for Shareable<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        match self {
            Self::Own(part) => part,
            Self::Shared(_) => self.reclaim(),
        }
    }
}
