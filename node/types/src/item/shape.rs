//! Where the parts of an item lie in its allocation.
//!
//! ```text
//! flags:4  access:3  [key_len:4 body_len:4]  key  [deadline:6|8]  [label:12]  body
//! ```
//!
//! A narrow item keeps both lengths in its flags and has a 6-byte deadline. It becomes wide when
//! one of the three does not fit.

use keelkv_memory::slabs;

use super::{Kind, UnixMs};

const KEY_LEN: u32 = 0xff;
const BODY_LEN_SHIFT: u32 = 8;
const BODY_LEN: u32 = 0xfff << BODY_LEN_SHIFT;
pub const KIND_SHIFT: u32 = 20;
pub const KIND: u32 = 7 << KIND_SHIFT;
/// Stands in the place of a kind.
pub const MEMBER: u32 = KIND;
pub const BOXED: u32 = 1 << 23;
pub const HAS_DEADLINE: u32 = 1 << 24;
pub const HAS_LABEL: u32 = 1 << 25;
pub const WIDE: u32 = 1 << 26;
pub const VARIANT: u32 = 1 << 27;
pub const MARKS_SHIFT: u32 = 28;
pub const MARKS: u32 = 0xf << MARKS_SHIFT;
/// The flags that [`Shape::flags`] computes.
pub const LAYOUT: u32 = KEY_LEN | BODY_LEN | HAS_DEADLINE | HAS_LABEL | WIDE;

pub const ACCESS_AT: usize = 4;
pub const HEADER_BYTES: usize = 7;
pub const LABEL_BYTES: usize = 12;

#[derive(Clone, Copy)]
pub struct Shape {
    pub wide: bool,
    pub key_len: usize,
    pub has_deadline: bool,
    pub has_label: bool,
    pub body_len: usize,
}

impl Shape {
    #[inline(always)]
    pub fn new(key_len: usize, deadline: Option<UnixMs>, has_label: bool, body_len: usize) -> Self {
        assert!((key_len | body_len) <= u32::MAX as usize, "an item's parts are under 4 GiB");
        let wide = key_len > KEY_LEN as usize
            || body_len > (BODY_LEN >> BODY_LEN_SHIFT) as usize
            || deadline.is_some_and(|at| !(0..1 << 48).contains(&at));
        Self { wide, key_len, has_deadline: deadline.is_some(), has_label, body_len }
    }

    /// `wide_lengths` is called only for a wide item.
    #[inline(always)]
    pub fn decode(flags: u32, wide_lengths: impl FnOnce() -> [u32; 2]) -> Self {
        let wide = flags & WIDE != 0;
        let [key_len, body_len] = if wide {
            wide_lengths()
        } else {
            [flags & KEY_LEN, (flags & BODY_LEN) >> BODY_LEN_SHIFT]
        };
        Self {
            wide,
            key_len: key_len as usize,
            has_deadline: flags & HAS_DEADLINE != 0,
            has_label: flags & HAS_LABEL != 0,
            body_len: body_len as usize,
        }
    }

    #[inline(always)]
    pub fn flags(self) -> u32 {
        let narrow = self.key_len as u32 | (self.body_len as u32) << BODY_LEN_SHIFT;
        (if self.wide { WIDE } else { narrow })
            | if self.has_deadline { HAS_DEADLINE } else { 0 }
            | if self.has_label { HAS_LABEL } else { 0 }
    }

    #[inline(always)]
    pub fn key_at(self) -> usize {
        HEADER_BYTES + if self.wide { 8 } else { 0 }
    }

    #[inline(always)]
    pub fn deadline_at(self) -> usize {
        self.key_at() + self.key_len
    }

    #[inline(always)]
    pub fn label_at(self) -> usize {
        self.deadline_at() + usize::from(self.has_deadline) * if self.wide { 8 } else { 6 }
    }

    #[inline(always)]
    pub fn body_at(self) -> usize {
        self.label_at() + usize::from(self.has_label) * LABEL_BYTES
    }

    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.body_at() + self.body_len
    }

    /// The size of the block for an item with these flags. A body grows and shrinks in place for
    /// as long as that stays the same, so collections, which do that often, get coarser sizes.
    #[inline(always)]
    pub fn block_bytes(self, flags: u32) -> usize {
        if is_plain(flags) { slabs::block_bytes(self.bytes()) } else { size_class(self.bytes()) }
    }
}

/// Whether these are the flags of a string or a member.
#[inline(always)]
pub fn is_plain(flags: u32) -> bool {
    flags & KIND == (Kind::String as u32) << KIND_SHIFT || flags & KIND == MEMBER
}

/// Rounds up to one of four sizes to each doubling, all of which are sizes of blocks.
#[inline(always)]
pub fn size_class(bytes: usize) -> usize {
    let step = if bytes <= 128 { 16 } else { 1 << ((bytes - 1).ilog2() - 2) };
    (bytes + step - 1) & !(step - 1)
}
