//! A value in an allocation of its own, to which the item's body points.

use std::any::Any;

use super::Item;
use super::shape::BOXED;

/// A value that has outgrown its item's body.
pub trait Large: Any + Send + Sync {
    fn elements(&self) -> usize;
    /// Its heap size. This may be an estimate, and must not walk a large value.
    fn memory_bytes(&self) -> usize;
    /// Whether dropping it costs more than handing it to another thread.
    fn is_slow_to_free(&self) -> bool {
        self.elements() > 64
    }
    /// What OBJECT ENCODING answers.
    fn encoding(&self) -> &'static str;
    fn duplicate(&self) -> Box<dyn Large>;
    /// Lets duplicates share its parts, each of which is then copied only when it changes.
    fn share_parts(&mut self) {}
}

type LargePointer = *mut dyn Large;

impl Item {
    #[inline]
    pub fn is_boxed(&self) -> bool {
        self.flags() & BOXED != 0
    }

    #[inline]
    pub fn large(&self) -> Option<&dyn Large> {
        // SAFETY: the item owns the box.
        self.large_pointer().map(|large| unsafe { &*large })
    }

    #[inline]
    pub fn boxed<T: Large>(&self) -> Option<&T> {
        (self.large()? as &dyn Any).downcast_ref()
    }

    #[inline]
    pub fn boxed_mut<T: Large>(&mut self) -> Option<&mut T> {
        // SAFETY: the item owns the box, and is borrowed exclusively.
        (unsafe { &mut *self.large_pointer()? } as &mut dyn Any).downcast_mut()
    }

    pub fn set_boxed(&mut self, large: impl Large) {
        self.set_large(Box::new(large));
    }

    pub fn set_large(&mut self, large: Box<dyn Large>) {
        self.set_body(&[0; size_of::<LargePointer>()]);
        // SAFETY: the body has just been given the size of the pointer.
        unsafe {
            self.at(self.shape().body_at())
                .cast::<LargePointer>()
                .write_unaligned(Box::into_raw(large));
        }
        self.set_flags(BOXED, BOXED);
    }

    /// A clone that takes a step for each few hundred elements of a large value, and hardly any
    /// memory until one of the two changes.
    pub fn share(&mut self) -> Item {
        if let Some(large) = self.large_pointer() {
            // SAFETY: the item owns the box, and is borrowed exclusively.
            unsafe { &mut *large }.share_parts();
        }
        self.clone()
    }

    /// Takes a boxed value out, leaving an empty body.
    #[inline]
    pub fn take_large(&mut self) -> Option<Box<dyn Large>> {
        let large = self.large_pointer()?;
        self.set_flags(BOXED, 0);
        self.splice_into_new_allocation(0..size_of::<LargePointer>(), &[]);
        // SAFETY: the item owned the box, and no longer refers to it.
        Some(unsafe { Box::from_raw(large) })
    }

    #[inline(always)]
    pub(super) fn large_pointer(&self) -> Option<LargePointer> {
        // SAFETY: the body of a boxed item is the pointer.
        self.is_boxed()
            .then(|| unsafe { self.raw_body().as_ptr().cast::<LargePointer>().read_unaligned() })
    }
}
