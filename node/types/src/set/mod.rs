//! Sets: sorted integers, packed strings in the order of their arrival, or a table.
//!
//! An item's variant bit says that its body holds packed strings.

mod algebra;
mod edit;
mod ints;
#[cfg(test)]
mod tests;

pub use algebra::{Within, union};
pub use edit::SetMut;
use fastrand::Rng;
pub use ints::Ints;

use crate::hashtable::{self, Hashtable};
use crate::packed::{Needle, Reader};
use crate::{Element, Item, ItemTable, Kind, Limits, Type};

pub struct Set;

impl Type for Set {
    const KIND: Kind = Kind::Set;
    type Ref<'a> = SetRef<'a>;
    type Mut<'a> = SetMut<'a>;

    #[inline]
    fn view(item: &Item) -> SetRef<'_> {
        SetRef(match item.boxed() {
            Some(table) => Form::Table(table),
            None if item.variant() => {
                let (len, first) = Reader::open(item.body());
                Form::Packed(len, first)
            }
            None => Form::Ints(Ints::new(item.body())),
        })
    }

    #[inline]
    fn edit<'a>(item: &'a mut Item, limits: &'a Limits) -> SetMut<'a> {
        SetMut { item, limits }
    }
}

#[derive(Clone, Copy)]
pub struct SetRef<'a>(Form<'a>);

#[derive(Clone, Copy)]
enum Form<'a> {
    Ints(Ints<'a>),
    Packed(usize, Reader<'a>),
    Table(&'a Hashtable),
}

impl Default for SetRef<'_> {
    #[inline]
    fn default() -> Self {
        Self(Form::Ints(Ints::new(&[])))
    }
}

impl<'a> SetRef<'a> {
    #[inline]
    pub fn len(self) -> usize {
        match self.0 {
            Form::Ints(ints) => ints.len(),
            Form::Packed(len, _) => len,
            Form::Table(table) => table.items().len(),
        }
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The members, if it keeps them as integers.
    #[inline]
    pub fn ints(self) -> Option<Ints<'a>> {
        if let Form::Ints(ints) = self.0 { Some(ints) } else { None }
    }

    #[inline]
    pub fn contains<'m>(self, member: impl Into<Element<'m>>) -> bool {
        let member = member.into();
        match self.0 {
            Form::Ints(ints) => member.as_int().is_some_and(|value| ints.search(value).is_ok()),
            Form::Packed(_, first) => first.find(&Needle::plain(member), 1).is_some(),
            Form::Table(table) => table.find(&member.text()).is_occupied(),
        }
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = Element<'a>> {
        let (mut ints, mut packed, mut table) = (Ints::new(&[]), Reader::open(&[]).1, None);
        match self.0 {
            Form::Ints(members) => ints = members,
            Form::Packed(_, first) => packed = first,
            Form::Table(members) => table = Some(members.items()),
        }
        (ints.iter().map(Element::Int))
            .chain(std::iter::from_fn(move || (!packed.is_at_end()).then(|| packed.read())))
            .chain(table.into_iter().flat_map(ItemTable::iter).map(member))
    }

    /// Visits about `count` members, or all of a small set, and returns the next cursor or 0.
    pub fn scan(self, cursor: u64, count: usize, mut visit: impl FnMut(Element<'a>)) -> u64 {
        if let Form::Table(table) = self.0 {
            return table.scan(cursor, count, |item| visit(member(item)));
        }
        self.iter().for_each(visit);
        0
    }

    #[inline]
    pub fn random(self, rng: &mut Rng) -> Option<Element<'a>> {
        match self.0 {
            Form::Ints(ints) => Some(Element::Int(ints.get(rng.choice(0..ints.len())?))),
            Form::Packed(len, mut reader) => {
                reader.pass(rng.choice(0..len)?);
                Some(reader.read())
            }
            Form::Table(table) => table.items().random(rng).map(member),
        }
    }

    /// Up to `count` different members.
    pub fn sample(self, count: usize, rng: &mut Rng) -> Vec<Element<'a>> {
        match self.0 {
            Form::Table(table) => table.sample(count, rng).into_iter().map(member).collect(),
            Form::Ints(ints) if count < ints.len() / 2 => {
                let indexes = hashtable::sample_indexes(ints.len(), count, rng);
                indexes.map(|index| Element::Int(ints.get(index))).collect()
            }
            _ => hashtable::sample(self.iter(), count, rng),
        }
    }
}

#[inline]
fn member(item: &Item) -> Element<'_> {
    item.key().into()
}
