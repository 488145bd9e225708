//! What the rest of the server asks of a value without knowing its type.

use crate::{Hash, Item, Kind, Limits, UnixMs};

/// A data type: the typed views of items of one [`Kind`].
///
/// An item with an empty body is the type's empty value. That is how values are created, and
/// how the write path notices that a collection has lost its last element.
pub trait Type {
    const KIND: Kind;
    type Ref<'a>;
    type Mut<'a>;

    fn view(item: &Item) -> Self::Ref<'_>;
    fn edit<'a>(item: &'a mut Item, limits: &'a Limits) -> Self::Mut<'a>;
}

impl Item {
    /// Whether this is a collection without elements, which no key may hold.
    #[inline]
    pub fn is_emptied(&self) -> bool {
        !matches!(self.kind(), Kind::String | Kind::Stream)
            && self.large().map_or_else(|| self.body().is_empty(), |large| large.elements() == 0)
    }

    /// The earliest time at which the key, or a part of its value, expires.
    #[inline(always)]
    pub fn due(&self) -> Option<UnixMs> {
        if self.variant() { self.due_with_fields() } else { self.deadline() }
    }

    #[inline(never)]
    fn due_with_fields(&self) -> Option<UnixMs> {
        self.deadline().into_iter().chain(self.fields_due()).min()
    }

    /// If this is a hash, a time before which none of its fields expires.
    #[inline]
    pub fn fields_due(&self) -> Option<UnixMs> {
        (self.variant() && self.kind() == Kind::Hash).then(|| Hash::view(self).due())?
    }

    /// The name that Redis gives to the encoding that it would use for this value.
    pub fn encoding(&self) -> &'static str {
        match self.large() {
            Some(large) => large.encoding(),
            None if self.kind() == Kind::String => crate::string::inline_encoding(self),
            None if self.kind() == Kind::Stream => "stream",
            None if self.kind() == Kind::Set && !self.variant() => "intset",
            None if self.kind() == Kind::Hash && self.variant() => "listpackex",
            None => "listpack",
        }
    }
}
