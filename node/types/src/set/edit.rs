//! Changes to a set, and its moves between encodings.

use fastrand::Rng;

use super::{Form, Set, SetRef, ints};
use crate::hashtable::Hashtable;
use crate::packed::{self, Builder, Encoded, Needle, Reader};
use crate::{AsElement, Element, Item, Limits, Type};

/// Fewer members than this are added more cheaply one by one.
const MIN_BULK: usize = 3;

pub struct SetMut<'a> {
    pub(super) item: &'a mut Item,
    pub(super) limits: &'a Limits,
}

impl SetMut<'_> {
    #[inline]
    pub fn view(&self) -> SetRef<'_> {
        Set::view(self.item)
    }

    /// Chooses the encoding for adding `count` members at once, of which `first` is the first.
    #[inline]
    pub fn expect(&mut self, count: usize, first: &[u8]) {
        let limits = self.limits;
        if self.item.is_emptied() {
            let ints =
                count <= limits.set_max_intset_entries && Element::from(first).as_int().is_some();
            self.item.set_variant(!ints);
        }
        let packed = self.item.variant();
        if count
            > if packed { limits.set_max_listpack_entries } else { limits.set_max_intset_entries }
        {
            self.unpack();
        }
    }

    /// Says whether the member is new.
    #[inline]
    pub fn insert<'m>(&mut self, member: impl Into<Element<'m>>) -> bool {
        let member = member.into();
        if !self.item.is_boxed()
            && let Some(added) = self.insert_inline(member)
        {
            return added;
        }
        let (table, member) = (self.unpack(), member.text());
        let place = table.find(&member);
        if !place.is_occupied() {
            table.insert_at(place, &member, &[], None);
        }
        !place.is_occupied()
    }

    /// Adds members, with the same result as one by one, and returns how many are new.
    #[inline]
    pub fn extend<M: AsElement>(&mut self, mut members: impl Iterator<Item = M>) -> usize {
        if members.size_hint().1.is_some_and(|most| most < MIN_BULK) || !self.view().is_empty() {
            return members.filter(|member| self.insert(member.element())).count();
        }
        let first = members.next();
        first.map_or(0, |first| self.fill(first, members))
    }

    /// Gives an empty set members of which there should be `count`, and returns how many it then has.
    pub fn load<M: AsElement>(
        &mut self,
        count: usize,
        mut members: impl Iterator<Item = M>,
    ) -> usize {
        let Some(first) = members.next() else { return 0 };
        self.expect(count, &first.element().text());
        self.fill(first, members)
    }

    /// Builds each encoding that an empty set passes through in one go, and returns its size.
    fn fill<M: AsElement>(&mut self, first: M, mut members: impl Iterator<Item = M>) -> usize {
        let takes_ints = !self.item.is_boxed() && !self.item.variant();
        let mut next = if takes_ints { self.fill_ints(first, &mut members) } else { Some(first) };
        if !self.item.is_boxed() && self.item.body().is_empty() {
            let starts_as_ints =
                |first: &M| !self.item.variant() && first.element().as_int().is_some();
            if let Some(first) = next.take_if(|first| !starts_as_ints(first)) {
                next = self.fill_packed(first, &mut members);
            }
        }
        while let Some(member) = next.take_if(|_| !self.item.is_boxed()) {
            self.insert(member.element());
            next = members.next();
        }
        if next.is_some() {
            let rest = next.into_iter().chain(members).map(|member| member_item(member.element()));
            let table = Hashtable::of_items(self.view().iter().map(member_item).chain(rest));
            self.item.set_boxed(table);
        }
        self.view().len()
    }

    /// Returns the first member that it does not take, as does [`Self::fill_packed`].
    fn fill_ints<M: AsElement>(
        &mut self,
        mut member: M,
        rest: &mut impl Iterator<Item = M>,
    ) -> Option<M> {
        let most = self.limits.most_intset_entries();
        let mut values = Vec::with_capacity(most.min(1 + rest.size_hint().0));
        let refused = loop {
            match member.element().as_int() {
                Some(value) if values.len() < most => values.push(value),
                _ => break Some(member),
            }
            let Some(next) = rest.next() else { break None };
            member = next;
        };
        ints::fill(self.item, values);
        refused
    }

    fn fill_packed<M: AsElement>(
        &mut self,
        mut member: M,
        rest: &mut impl Iterator<Item = M>,
    ) -> Option<M> {
        let mut builder = Builder::default();
        let refused = loop {
            let (text, needle) = (member.element().text(), Needle::plain(member.element()));
            if !self.fits_packed(builder.count(), builder.len_bytes(), text.len()) {
                break Some(member);
            }
            if builder.begin_new(&text, &needle, 1) {
                builder.push(needle.encoded());
            }
            let Some(next) = rest.next() else { break None };
            member = next;
        };
        builder.finish(self.item);
        self.item.set_variant(true);
        refused
    }

    #[inline]
    fn fits_packed(&self, len: usize, body_bytes: usize, member_bytes: usize) -> bool {
        len < self.limits.set_max_listpack_entries
            && member_bytes <= self.limits.set_max_listpack_value
            && body_bytes + member_bytes <= packed::MAX_BYTES
    }

    #[inline]
    pub fn remove<'m>(&mut self, member: impl Into<Element<'m>>) -> bool {
        let member = member.into();
        if let Some(table) = self.item.boxed_mut::<Hashtable>() {
            return table.remove_at(table.find(&member.text())).is_some();
        }
        if let Form::Ints(members) = self.view().0 {
            let index = member.as_int().and_then(|value| members.search(value).ok());
            return index.map(|index| ints::remove_at(self.item, index)).is_some();
        }
        let entry = Reader::open(self.item.body()).1.find(&Needle::plain(member), 1);
        entry.map(|entry| entry.span(1)).map(|span| packed::remove(self.item, span)).is_some()
    }

    /// Removes a random member, after showing it to `take`.
    #[inline]
    pub fn pop<R>(&mut self, rng: &mut Rng, take: impl FnOnce(&[u8]) -> R) -> Option<R> {
        if let Some(table) = self.item.boxed_mut::<Hashtable>() {
            return table.remove_at(table.items().random_place(rng)?).map(|item| take(item.key()));
        }
        let index = rng.choice(0..self.view().len())?;
        if let Form::Ints(members) = self.view().0 {
            let taken = take(&Element::Int(members.get(index)).text());
            ints::remove_at(self.item, index);
            return Some(taken);
        }
        let (_, mut reader) = Reader::open(self.item.body());
        reader.pass(index);
        let (span, taken) = (reader.span(1), take(&reader.read().text()));
        packed::remove(self.item, span);
        Some(taken)
    }

    /// `None` if the member does not fit a small set.
    #[inline]
    fn insert_inline(&mut self, member: Element<'_>) -> Option<bool> {
        if !self.item.variant() {
            if let Some(value) = member.as_int() {
                let added = ints::insert(self.item, value);
                if added && self.view().len() > self.limits.most_intset_entries() {
                    self.unpack();
                }
                return Some(added);
            }
            self.pack_ints()?;
        }
        let (needle, (len, first)) = (Needle::plain(member), Reader::open(self.item.body()));
        if first.find(&needle, 1).is_some() {
            return Some(false);
        }
        let end = self.item.body().len();
        self.fits_packed(len, end, member.text().len()).then(|| {
            let member = needle.encoded();
            packed::insert(self.item, end, &[member.head(), member.tail()]);
            true
        })
    }

    /// Turns integers into packed strings; `None` if they do not fit.
    fn pack_ints(&mut self) -> Option<()> {
        let body = self.item.body().to_vec();
        let old = ints::Ints::new(&body);
        let members = || old.iter().map(Element::Int);
        let fits = old.len() < self.limits.set_max_listpack_entries
            && members().all(|member| member.text().len() <= self.limits.set_max_listpack_value);
        fits.then(|| {
            packed::fill(self.item, old.len(), members().map(Encoded::new));
            self.item.set_variant(true);
        })
    }

    #[inline]
    fn unpack(&mut self) -> &mut Hashtable {
        if !self.item.is_boxed() {
            self.item.set_boxed(to_table(self.view()));
        }
        self.item.boxed_mut().expect("a boxed set is a table")
    }
}

#[cold]
fn to_table(set: SetRef<'_>) -> Hashtable {
    Hashtable::of_items(set.iter().map(member_item))
}

#[inline]
fn member_item(member: Element<'_>) -> Item {
    Item::member(&member.text(), &[], None)
}

impl Limits {
    #[inline]
    fn most_intset_entries(&self) -> usize {
        self.set_max_intset_entries.min(packed::MAX_BYTES / 8)
    }
}
