//! A key with its value and deadline, in one allocation behind one word.
#![allow(unsafe_code)]

mod body;
mod boxed;
mod shape;
#[cfg(test)]
mod tests;

use std::num::NonZero;
use std::ptr::{self, NonNull};
use std::{fmt, iter, mem, slice};

pub use boxed::Large;
use keelkv_memory::slabs::{self, Evacuation, Family};
pub(crate) use shape::size_class;
use shape::*;

use crate::prefetch::prefetch;

/// Milliseconds since the Unix epoch.
pub type UnixMs = i64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    String,
    List,
    Set,
    SortedSet,
    Hash,
    Stream,
}

impl Kind {
    pub const ALL: [Self; 6] =
        [Self::String, Self::List, Self::Set, Self::SortedSet, Self::Hash, Self::Stream];

    /// What TYPE answers.
    pub fn name(self) -> &'static str {
        ["string", "list", "set", "zset", "hash", "stream"][self as usize]
    }
}

/// What the Memcached protocol keeps beside a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    pub flags: u32,
    pub cas: u64,
}

/// The top 16 bits of the word are a tag that belongs to the table holding the item. So an item
/// in a table is replaced with [`Item::assign`], not with `=`.
///
/// Invariant: the address is a block of `block_bytes()` in `family()` whose parts are all
/// initialised, and the body of a boxed item is a pointer from `Box::into_raw` that it owns.
pub struct Item(NonNull<u8>);

const TAG_SHIFT: u32 = 48;
const ADDRESS: usize = (1 << TAG_SHIFT) - 1;

// SAFETY: an item owns its allocation and a `Large`, which is `Send`.
unsafe impl Send for Item {}
// SAFETY: nothing changes through a shared reference, and a `Large` is `Sync`.
unsafe impl Sync for Item {}

impl Item {
    #[inline]
    pub fn new(key: &[u8], kind: Kind, body: &[u8]) -> Self {
        Self::with_deadline(key, kind, body, None)
    }

    #[inline]
    pub fn with_deadline(key: &[u8], kind: Kind, body: &[u8], deadline: Option<UnixMs>) -> Self {
        Self::build((kind as u32) << KIND_SHIFT, key, deadline, None, [body].into_iter())
    }

    /// A field or member of a large collection. It has no [`Kind`].
    #[inline]
    pub(crate) fn member(key: &[u8], body: &[u8], deadline: Option<UnixMs>) -> Self {
        Self::build(MEMBER, key, deadline, None, [body].into_iter())
    }

    #[inline]
    pub(crate) fn labelled(
        key: &[u8],
        body: &[u8],
        deadline: Option<UnixMs>,
        label: Label,
    ) -> Self {
        let flags = (Kind::String as u32) << KIND_SHIFT;
        Self::build(flags, key, deadline, Some(label), [body].into_iter())
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        let shape = self.shape();
        // SAFETY: the key is a part of the shape.
        unsafe { slice::from_raw_parts(self.at(shape.key_at()), shape.key_len) }
    }

    /// Gives the item another key. It must not be in a table.
    pub fn rename(&mut self, key: &[u8]) {
        self.replace_allocation(self.rebuilt(key, self.deadline(), self.label()));
    }

    #[inline]
    pub fn kind(&self) -> Kind {
        match (self.flags() & KIND) >> KIND_SHIFT {
            0 => Kind::String,
            1 => Kind::List,
            2 => Kind::Set,
            3 => Kind::SortedSet,
            4 => Kind::Hash,
            _ => Kind::Stream,
        }
    }

    /// One bit with which a type tells two of its encodings apart.
    #[inline]
    pub fn variant(&self) -> bool {
        self.flags() & VARIANT != 0
    }

    #[inline]
    pub fn set_variant(&mut self, variant: bool) {
        self.set_flags(VARIANT, if variant { VARIANT } else { 0 });
    }

    /// Four bits, one for each running snapshot that must pass over this item.
    #[inline]
    pub fn marks(&self) -> u8 {
        (self.flags() >> MARKS_SHIFT) as u8
    }

    #[inline]
    pub fn set_marks(&mut self, marks: u8) {
        self.set_flags(MARKS, u32::from(marks) << MARKS_SHIFT);
    }

    /// 24 bits for the eviction policy.
    #[inline]
    pub fn access(&self) -> u32 {
        // SAFETY: the access bytes are the last three of the header.
        u32::from_le_bytes(unsafe { self.at(ACCESS_AT - 1).cast::<[u8; 4]>().read() }) >> 8
    }

    #[inline]
    pub fn set_access(&mut self, access: u32) {
        let [low, middle, high, _] = access.to_le_bytes();
        // SAFETY: the access bytes are in the header.
        unsafe { self.at(ACCESS_AT).cast::<[u8; 3]>().write([low, middle, high]) }
    }

    #[inline]
    pub fn deadline(&self) -> Option<UnixMs> {
        if self.flags() & HAS_DEADLINE == 0 {
            return None;
        }
        let shape = self.shape();
        // SAFETY: these are the 8 bytes that end where the deadline ends, after the header.
        let word =
            u64::from_le_bytes(unsafe { self.at(shape.label_at() - 8).cast::<[u8; 8]>().read() });
        Some(if shape.wide { word } else { word >> 16 } as UnixMs)
    }

    pub fn set_deadline(&mut self, deadline: Option<UnixMs>) {
        let old = self.shape();
        let new = Shape::new(old.key_len, deadline, old.has_label, old.body_len);
        if old.flags() == new.flags() {
            self.write_deadline(new, deadline);
        } else {
            self.replace_allocation(self.rebuilt(self.key(), deadline, self.label()));
        }
    }

    #[inline]
    pub fn label(&self) -> Option<Label> {
        (self.flags() & HAS_LABEL != 0).then(|| {
            let at = self.at(self.shape().label_at());
            // SAFETY: the label is a part of the shape.
            unsafe {
                Label {
                    flags: at.cast::<u32>().read_unaligned(),
                    cas: at.add(4).cast::<u64>().read_unaligned(),
                }
            }
        })
    }

    pub fn set_label(&mut self, label: Option<Label>) {
        let shape = self.shape();
        if shape.has_label == label.is_some() {
            self.write_label(shape, label);
        } else {
            self.replace_allocation(self.rebuilt(self.key(), self.deadline(), label));
        }
    }

    /// Takes the place of this item, in a table too, and returns what was there.
    #[inline]
    pub fn assign(&mut self, mut new: Item) -> Item {
        new.set_tag(self.tag());
        mem::replace(self, new)
    }

    pub fn memory_bytes(&self) -> usize {
        self.block_bytes() + self.large().map_or(0, Large::memory_bytes)
    }

    /// Moves the item if its page is being emptied. Most items that can stay are not read.
    #[inline]
    pub(crate) fn relocate(cell: &mut Option<Self>, evacuation: &Evacuation) {
        // Asking first whether the cell is empty would be a branch that nothing can predict.
        if evacuation.may_concern(cell.as_ref().map_or(0, Self::word) & ADDRESS)
            && let Some(item) = cell
        {
            let (tag, family) = (item.tag(), family(item.flags()));
            // SAFETY: the item owns its block, and takes the new one in its place.
            item.0 = unsafe { evacuation.relocate(item.block(), family, item.block_bytes()) };
            item.set_tag(tag);
        }
    }

    /// Starts loading the header, the key and the start of the value.
    #[inline]
    pub fn prefetch(&self) {
        prefetch(self.at(0));
        prefetch(self.at(63));
    }

    #[inline]
    pub(crate) fn prefetch_header(&self) {
        prefetch(self.at(0));
        prefetch(self.at(HEADER_BYTES));
    }

    /// Starts loading more of a long body, or the box. This reads the header.
    #[inline]
    pub fn prefetch_value(&self) {
        if let Some(large) = self.large_pointer() {
            return prefetch(large.cast::<u8>());
        }
        let shape = self.shape();
        let end = (shape.body_at() + shape.body_len).min(512);
        (127..end + 63).step_by(64).for_each(|offset| prefetch(self.at(offset.min(end - 1))));
    }

    pub(crate) const TAG_SHIFT: u32 = TAG_SHIFT;

    /// The tag, above the address.
    #[inline]
    pub(crate) fn word(&self) -> usize {
        self.0.addr().get()
    }

    #[inline]
    pub(crate) fn tag(&self) -> u16 {
        (self.0.addr().get() >> TAG_SHIFT) as u16
    }

    #[inline]
    pub(crate) fn set_tag(&mut self, tag: u16) {
        let word = self.0.addr().get() & ADDRESS | usize::from(tag) << TAG_SHIFT;
        // SAFETY: the address bits are those of an allocation, so they are not zero.
        self.0 = self.0.with_addr(unsafe { NonZero::new_unchecked(word) });
    }

    /// The result is boxed only if `flags` says so, in which case `body` is the pointer.
    #[inline]
    fn build<'a>(
        flags: u32,
        key: &[u8],
        deadline: Option<UnixMs>,
        label: Option<Label>,
        body: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> Self {
        let body_len = body.clone().map(<[u8]>::len).sum();
        let shape = Shape::new(key.len(), deadline, label.is_some(), body_len);
        let mut item = Self(slabs::allocate(family(flags), shape.block_bytes(flags)));
        assert_eq!(item.tag(), 0, "heap addresses fit 48 bits");
        // SAFETY: a block has at least 8 bytes, and every part is written before it is read.
        unsafe {
            item.at(0).cast::<u64>().write_unaligned(0);
            item.set_flags(!LAYOUT, flags & !LAYOUT);
            item.write_shape(shape);
            copy_parts([key].into_iter(), item.at(shape.key_at()));
            item.write_deadline(shape, deadline);
            item.write_label(shape, label);
            copy_parts(body, item.at(shape.body_at()));
            item
        }
    }

    /// The result shares a boxed value with `self`, so it must go to `replace_allocation`.
    fn rebuilt(&self, key: &[u8], deadline: Option<UnixMs>, label: Option<Label>) -> Self {
        Self::build(self.flags(), key, deadline, label, [self.raw_body()].into_iter())
    }

    fn replace_allocation(&mut self, mut new: Item) {
        new.set_access(self.access());
        self.assign(new).set_flags(BOXED, 0); // a box has moved to the new allocation
    }

    #[inline(always)]
    fn at(&self, offset: usize) -> *mut u8 {
        self.0.as_ptr().map_addr(|word| word & ADDRESS).wrapping_add(offset)
    }

    #[inline(always)]
    fn block(&self) -> NonNull<u8> {
        // SAFETY: the address bits are those of a block, so they are not zero.
        unsafe { NonNull::new_unchecked(self.at(0)) }
    }

    #[inline(always)]
    fn block_bytes(&self) -> usize {
        self.shape().block_bytes(self.flags())
    }

    #[inline(always)]
    fn flags(&self) -> u32 {
        // SAFETY: the allocation is aligned and starts with the flags.
        unsafe { self.at(0).cast::<u32>().read() }
    }

    #[inline(always)]
    fn set_flags(&mut self, mask: u32, flags: u32) {
        // SAFETY: the allocation is aligned and starts with the flags.
        unsafe { self.at(0).cast::<u32>().write(self.flags() & !mask | flags & mask) }
    }

    #[inline(always)]
    fn shape(&self) -> Shape {
        // SAFETY: a wide item has its lengths after the header.
        Shape::decode(self.flags(), || unsafe {
            self.at(HEADER_BYTES).cast::<[u32; 2]>().read_unaligned()
        })
    }

    /// `shape` must have the allocation's size, as in the two methods that follow.
    #[inline(always)]
    fn write_shape(&mut self, shape: Shape) {
        self.set_flags(LAYOUT, shape.flags());
        if shape.wide {
            let lengths = [shape.key_len as u32, shape.body_len as u32];
            // SAFETY: a wide shape has its lengths after the header.
            unsafe { self.at(HEADER_BYTES).cast::<[u32; 2]>().write_unaligned(lengths) }
        }
    }

    #[inline(always)]
    fn write_deadline(&mut self, shape: Shape, deadline: Option<UnixMs>) {
        let Some(bytes) = deadline.map(UnixMs::to_le_bytes) else { return };
        let at = self.at(shape.deadline_at());
        // SAFETY: the deadline is a part of the shape, of this width.
        unsafe {
            if shape.wide {
                ptr::copy_nonoverlapping(bytes.as_ptr(), at, 8);
            } else {
                ptr::copy_nonoverlapping(bytes.as_ptr(), at, 6);
            }
        }
    }

    #[inline(always)]
    fn write_label(&mut self, shape: Shape, label: Option<Label>) {
        let Some(label) = label else { return };
        let at = self.at(shape.label_at());
        // SAFETY: the label is a part of the shape.
        unsafe {
            at.cast::<u32>().write_unaligned(label.flags);
            at.add(4).cast::<u64>().write_unaligned(label.cas);
        }
    }

    #[inline(always)]
    fn raw_body(&self) -> &[u8] {
        let shape = self.shape();
        // SAFETY: the body is a part of the shape.
        unsafe { slice::from_raw_parts(self.at(shape.body_at()), shape.body_len) }
    }
}

#[inline(always)]
fn family(flags: u32) -> Family {
    if flags & KIND == MEMBER { Family::Members } else { Family::Keys }
}

/// # Safety
///
/// `to` must have room for all the parts, and overlap none of them.
#[inline(always)]
unsafe fn copy_parts<'a>(parts: impl Iterator<Item = &'a [u8]>, mut to: *mut u8) {
    for part in parts {
        // SAFETY: the caller promises the room.
        unsafe {
            ptr::copy_nonoverlapping(part.as_ptr(), to, part.len());
            to = to.add(part.len());
        }
    }
}

impl Drop for Item {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the item owns its box and its block.
        unsafe {
            drop(self.large_pointer().map(|large| Box::from_raw(large)));
            slabs::free(self.block(), family(self.flags()), self.block_bytes());
        }
    }
}

impl Clone for Item {
    fn clone(&self) -> Self {
        let mut copy = if let Some(large) = self.large() {
            let flags = self.flags() & !BOXED;
            let mut copy =
                Self::build(flags, self.key(), self.deadline(), self.label(), iter::empty());
            copy.set_large(large.duplicate());
            copy.set_access(self.access());
            copy
        } else {
            let len = self.block_bytes();
            let block = slabs::allocate(family(self.flags()), len);
            // SAFETY: both blocks have this size, and an item without a box owns nothing else.
            unsafe { ptr::copy_nonoverlapping(self.at(0), block.as_ptr(), len) };
            Self(block)
        };
        copy.set_tag(self.tag());
        copy
    }
}

impl fmt::Debug for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} \"{}\"", self.kind().name(), self.key().escape_ascii())
    }
}
