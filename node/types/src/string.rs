//! Strings: inline, or in a vector of their own if they are very long or have grown long.

use std::mem;

use bytes::Bytes;
use keelkv_memory::slabs;

use crate::number::parse_i64;
use crate::{Item, Kind, Label, Large, Limits, Type, UnixMs};

/// Up to here a value lies in the slabs, where it fits closely and can be moved. The price is a
/// copy when its item is rebuilt.
const MAX_INLINE_BYTES: usize = slabs::MAX_BLOCK_BYTES - 1024;
/// The same for a value that is built in place, and so is likely to grow further.
const MAX_GROWING_BYTES: usize = 4000;

pub struct Str;

impl Type for Str {
    const KIND: Kind = Kind::String;
    type Ref<'a> = &'a [u8];
    type Mut<'a> = StrMut<'a>;

    #[inline]
    fn view(item: &Item) -> &[u8] {
        item.boxed::<LongString>().map_or_else(|| item.body(), LongString::bytes)
    }

    #[inline]
    fn edit<'a>(item: &'a mut Item, _: &'a Limits) -> StrMut<'a> {
        StrMut(item)
    }
}

impl Str {
    /// From this length a string has an allocation of its own, which others can hold on to.
    pub const LONG_BYTES: usize = MAX_INLINE_BYTES + 1;

    #[inline]
    pub fn item(key: &[u8], value: &[u8], deadline: Option<UnixMs>) -> Item {
        if value.len() <= MAX_INLINE_BYTES {
            return Item::with_deadline(key, Kind::String, value, deadline);
        }
        Self::long_item(key, Bytes::copy_from_slice(value), deadline)
    }

    pub fn long_item(key: &[u8], value: Bytes, deadline: Option<UnixMs>) -> Item {
        let mut item = Item::with_deadline(key, Kind::String, &[], deadline);
        item.set_boxed(LongString::Shared(value));
        item
    }

    /// A string that can be held on to without a copy.
    #[inline]
    pub fn shared(item: &Item) -> Option<Bytes> {
        match item.boxed()? {
            LongString::Shared(value) => Some(value.clone()),
            LongString::Edited(_) => None,
        }
    }

    pub fn labelled_item(key: &[u8], value: &[u8], deadline: Option<UnixMs>, label: Label) -> Item {
        let is_long = value.len() > MAX_INLINE_BYTES;
        let mut item = Item::labelled(key, if is_long { &[] } else { value }, deadline, label);
        if is_long {
            item.set_boxed(LongString::Shared(Bytes::copy_from_slice(value)));
        }
        item
    }

    /// A string that was built in place, which a long one takes over without copying.
    pub fn built(key: &[u8], value: Vec<u8>) -> Item {
        let is_long = value.len() > MAX_GROWING_BYTES;
        let mut item = Item::new(key, Kind::String, if is_long { &[] } else { &value });
        item.set_variant(true);
        if is_long {
            item.set_boxed(LongString::Edited(value));
        }
        item
    }

    /// Makes `item` a plain string, whatever it held, reusing its allocation where that fits.
    #[inline]
    pub fn overwrite(item: &mut Item, value: &[u8], deadline: Option<UnixMs>) {
        if !item.overwrite_in_place(value, deadline) {
            item.assign(Self::item(item.key(), value, deadline));
        }
    }
}

/// An item's variant bit says that its string was edited in place, which Redis calls "raw".
pub struct StrMut<'a>(&'a mut Item);

impl StrMut<'_> {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        Str::view(self.0)
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.0.set_variant(true);
        if self.0.is_boxed() {
            return self.0.boxed_mut::<LongString>().expect("a boxed string").edit();
        }
        self.0.body_mut()
    }

    /// Replaces the value, keeping the deadline and the [`Label`].
    #[inline]
    pub fn set(&mut self, value: &[u8]) {
        self.0.set_variant(false);
        if value.len() <= MAX_INLINE_BYTES {
            self.0.set_body(value);
        } else {
            self.0.set_boxed(LongString::Shared(Bytes::copy_from_slice(value)));
        }
    }

    pub fn append(&mut self, tail: &[u8]) {
        let len = self.bytes().len();
        self.resize(len + tail.len());
        self.bytes_mut()[len..].copy_from_slice(tail);
    }

    /// The bytes, after padding them with zeros if there are fewer than `len`.
    #[inline]
    pub fn padded(&mut self, len: usize) -> &mut [u8] {
        if self.bytes().len() < len {
            self.resize(len);
        }
        self.bytes_mut()
    }

    /// Cuts the value, or pads it with zeros.
    pub fn resize(&mut self, len: usize) {
        if let Some(bytes) = self.0.boxed_mut().map(LongString::edit) {
            if len > bytes.capacity() {
                // Growing by an eighth keeps appends linear without doubling a large value.
                bytes.reserve_exact(len.max(bytes.len() + bytes.len() / 8) - bytes.len());
            }
            bytes.resize(len, 0);
        } else if len <= MAX_GROWING_BYTES.max(self.0.body().len()) {
            self.0.resize_body(len);
        } else {
            let mut bytes = vec![0; len];
            let kept = self.0.body();
            bytes[..kept.len()].copy_from_slice(kept);
            self.0.set_boxed(LongString::Edited(bytes));
        }
    }
}

#[derive(Clone)]
enum LongString {
    /// Replies and snapshots may hold on to it.
    Shared(Bytes),
    Edited(Vec<u8>),
}

impl LongString {
    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Shared(bytes) => bytes,
            Self::Edited(bytes) => bytes,
        }
    }

    /// Copies the string if another still holds on to it.
    #[inline]
    fn edit(&mut self) -> &mut Vec<u8> {
        match self {
            Self::Edited(bytes) => bytes,
            Self::Shared(bytes) => {
                *self = Self::Edited(mem::take(bytes).into());
                self.edit()
            }
        }
    }
}

impl Large for LongString {
    fn elements(&self) -> usize {
        1
    }

    fn memory_bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Shared(bytes) => bytes.len(),
                Self::Edited(bytes) => bytes.capacity(),
            }
    }

    fn encoding(&self) -> &'static str {
        "raw"
    }

    fn duplicate(&self) -> Box<dyn Large> {
        Box::new(self.clone())
    }

    fn share_parts(&mut self) {
        if let Self::Edited(bytes) = self {
            *self = Self::Shared(mem::take(bytes).into());
        }
    }
}

pub(crate) fn inline_encoding(item: &Item) -> &'static str {
    match item.body() {
        _ if item.variant() => "raw",
        value if parse_i64(value).is_some() => "int",
        value if item.key().len() + value.len() <= 41 => "embstr",
        _ => "raw",
    }
}
