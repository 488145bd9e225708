//! Hashes, whose fields may have deadlines. Nothing here reads a clock: a field that has expired
//! is present until it is removed.
//!
//! An item's variant bit says that its fields may have deadlines. Each packed entry then has a
//! third element, and the entries are ordered by deadline, as in Redis, with the lasting ones last.

mod edit;
#[cfg(test)]
mod tests;

pub use edit::HashMut;
use fastrand::Rng;

use crate::hashtable::{self, Hashtable};
use crate::packed::{Needle, Reader};
use crate::{Element, Item, ItemTable, Kind, Limits, Type, UnixMs};

pub struct Hash;

impl Type for Hash {
    const KIND: Kind = Kind::Hash;
    type Ref<'a> = HashRef<'a>;
    type Mut<'a> = HashMut<'a>;

    #[inline]
    fn view(item: &Item) -> HashRef<'_> {
        HashRef(item.boxed().map_or_else(|| Form::Packed(Packed::of(item)), Form::Table))
    }

    #[inline]
    fn edit<'a>(item: &'a mut Item, limits: &'a Limits) -> HashMut<'a> {
        HashMut { item, limits }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Field<'a> {
    pub name: Element<'a>,
    pub value: Element<'a>,
    pub deadline: Option<UnixMs>,
}

impl<'a> From<&'a Item> for Field<'a> {
    #[inline]
    fn from(item: &'a Item) -> Self {
        Self { name: item.key().into(), value: item.body().into(), deadline: item.deadline() }
    }
}

#[derive(Clone, Copy)]
pub struct HashRef<'a>(Form<'a>);

#[derive(Clone, Copy)]
enum Form<'a> {
    Packed(Packed<'a>),
    Table(&'a Hashtable),
}

impl Default for HashRef<'_> {
    #[inline]
    fn default() -> Self {
        Self(Form::Packed(Packed::new(&[], false)))
    }
}

impl<'a> HashRef<'a> {
    #[inline]
    pub fn len(self) -> usize {
        match self.0 {
            Form::Packed(packed) => packed.len,
            Form::Table(table) => table.items().len(),
        }
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn get(self, name: &'a [u8]) -> Option<Field<'a>> {
        match self.0 {
            Form::Packed(packed) => {
                let mut reader = packed.find(&Needle::name(name))?;
                reader.pass(1);
                Some(packed.read_after(name.into(), &mut reader))
            }
            Form::Table(table) => table.items().get(name).map(Field::from),
        }
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = Field<'a>> {
        let (packed, table) = match self.0 {
            Form::Packed(packed) => (packed, None),
            Form::Table(table) => (Packed::new(&[], false), Some(table.items())),
        };
        packed.iter().chain(table.into_iter().flat_map(ItemTable::iter).map(Field::from))
    }

    /// No field expires before this time. It may be early for a large hash.
    #[inline]
    pub fn due(self) -> Option<UnixMs> {
        match self.0 {
            Form::Packed(packed) if packed.timed => packed.iter().next()?.deadline,
            Form::Packed(_) => None,
            Form::Table(table) => table.due(),
        }
    }

    /// Whether [`HashMut::remove_expired`] has yet to reach the end of its pass over the fields.
    pub fn is_amid_sweep(self) -> bool {
        matches!(self.0, Form::Table(table) if table.is_amid_sweep())
    }

    /// Visits about `count` fields, or all of a small hash, and returns the next cursor or 0.
    pub fn scan(self, cursor: u64, count: usize, mut visit: impl FnMut(Field<'a>)) -> u64 {
        if let Form::Table(table) = self.0 {
            return table.scan(cursor, count, |item| visit(item.into()));
        }
        self.iter().for_each(visit);
        0
    }

    pub fn random(self, rng: &mut Rng) -> Option<Field<'a>> {
        match self.0 {
            Form::Packed(mut packed) => {
                packed.first.pass(rng.choice(0..packed.len)? * packed.width());
                packed.iter().next()
            }
            Form::Table(table) => table.items().random(rng).map(Field::from),
        }
    }

    /// Up to `count` different fields.
    pub fn sample(self, count: usize, rng: &mut Rng) -> Vec<Field<'a>> {
        match self.0 {
            Form::Packed(packed) => hashtable::sample(packed.iter(), count, rng),
            Form::Table(table) => table.sample(count, rng).into_iter().map(Field::from).collect(),
        }
    }
}

#[derive(Clone, Copy)]
struct Packed<'a> {
    len: usize,
    first: Reader<'a>,
    timed: bool,
}

impl<'a> Packed<'a> {
    #[inline]
    fn of(item: &'a Item) -> Self {
        Self::new(item.body(), item.variant())
    }

    #[inline]
    fn new(body: &'a [u8], timed: bool) -> Self {
        let (len, first) = Reader::open(body);
        Self { len, first, timed }
    }

    /// The number of elements in an entry.
    #[inline]
    fn width(self) -> usize {
        2 + usize::from(self.timed)
    }

    #[inline]
    fn find(self, name: &Needle<'_>) -> Option<Reader<'a>> {
        if self.timed { self.first.find(name, 3) } else { self.first.find(name, 2) }
    }

    #[inline(always)]
    fn read_after(self, name: Element<'a>, reader: &mut Reader<'a>) -> Field<'a> {
        let value = reader.read();
        Field { name, value, deadline: if self.timed { reader.read().as_int() } else { None } }
    }

    #[inline(always)]
    fn read(self, reader: &mut Reader<'a>) -> Option<Field<'a>> {
        (!reader.is_at_end()).then(|| self.read_after(reader.read(), reader))
    }

    #[inline]
    fn iter(self) -> impl Iterator<Item = Field<'a>> {
        let mut reader = self.first;
        std::iter::from_fn(move || self.read(&mut reader))
    }

    /// The offset of the first entry that lasts until `time`, and the number of entries before it.
    fn first_lasting(self, time: UnixMs) -> (usize, usize) {
        let (mut reader, mut passed) = (self.first, 0);
        loop {
            let at = reader.at;
            match self.read(&mut reader).and_then(|field| field.deadline) {
                Some(deadline) if deadline < time => passed += 1,
                _ => return (at, passed),
            }
        }
    }
}
