//! Changes to a hash, and its moves between encodings.

use super::{Field, Hash, HashRef, Packed};
use crate::hashtable::Hashtable;
use crate::packed::{self, Builder, Encoded, Needle};
use crate::{AsElement, Element, Item, Limits, Type, UnixMs};

/// Fewer fields than this are set more cheaply one by one.
const MIN_BULK: usize = 2;

pub struct HashMut<'a> {
    pub(super) item: &'a mut Item,
    pub(super) limits: &'a Limits,
}

impl HashMut<'_> {
    #[inline]
    pub fn view(&self) -> HashRef<'_> {
        Hash::view(self.item)
    }

    /// Chooses the encoding for a write of `fields` fields at once.
    #[inline]
    pub fn expect(&mut self, fields: usize) {
        if fields > self.limits.hash_max_listpack_entries {
            self.unpack();
        }
    }

    /// Gives a field a value and no deadline, and says whether the field is new.
    #[inline]
    pub fn set(&mut self, name: &[u8], value: &[u8]) -> bool {
        self.set_with_deadline(name, value, None)
    }

    #[inline]
    pub fn set_with_deadline(
        &mut self,
        name: &[u8],
        value: &[u8],
        deadline: Option<UnixMs>,
    ) -> bool {
        if deadline.is_some() {
            self.allow_deadlines();
        }
        self.write(name, value, |_| deadline)
    }

    /// Sets fields, with the same result as one by one, and returns how many are new.
    #[inline]
    pub fn extend<T: AsElement>(
        &mut self,
        mut fields: impl Iterator<Item = (T, T, Option<UnixMs>)>,
    ) -> usize {
        let set = |hash: &mut Self, (name, value, deadline): (T, T, _)| {
            usize::from(hash.set_with_deadline(
                &name.element().text(),
                &value.element().text(),
                deadline,
            ))
        };
        if fields.size_hint().1.is_some_and(|most| most < MIN_BULK) || !self.view().is_empty() {
            return fields.map(|field| set(self, field)).sum();
        }
        let is_plain = !self.item.is_boxed() && !self.item.variant();
        let mut next = if is_plain { self.fill_packed(&mut fields) } else { fields.next() };
        while let Some(field) = next.take_if(|_| !self.item.is_boxed()) {
            set(self, field);
            next = fields.next();
        }
        if next.is_some() {
            let rest = next.into_iter().chain(fields).map(|(name, value, deadline)| {
                Item::member(&name.element().text(), &value.element().text(), deadline)
            });
            let table = Hashtable::of_items(self.view().iter().map(field_item).chain(rest));
            if table.due().is_some() {
                self.allow_deadlines();
            }
            self.item.set_boxed(table);
        }
        self.view().len()
    }

    /// Takes fields for as long as they are new, fit and have no deadline, and returns the next.
    fn fill_packed<T: AsElement>(
        &mut self,
        fields: &mut impl Iterator<Item = (T, T, Option<UnixMs>)>,
    ) -> Option<(T, T, Option<UnixMs>)> {
        let mut builder = Builder::default();
        let refused = loop {
            let Some((name, value, deadline)) = fields.next() else { break None };
            let (name_text, value_text) = (name.element().text(), value.element().text());
            if deadline.is_none()
                && builder.count() < self.limits.hash_max_listpack_entries
                && self.fits_packed(builder.len_bytes(), &name_text, &value_text)
                && let needle = Needle::name(&name_text)
                && builder.begin_new(&name_text, &needle, 2)
            {
                builder.push(needle.share());
                builder.push(Encoded::new(value.element()));
            } else {
                break Some((name, value, deadline));
            }
        };
        builder.finish(self.item);
        refused
    }

    #[inline]
    fn fits_packed(&self, body_bytes: usize, name: &[u8], value: &[u8]) -> bool {
        name.len().max(value.len()) <= self.limits.hash_max_listpack_value
            && body_bytes + name.len() + value.len() <= packed::MAX_BYTES
    }

    #[inline]
    pub fn set_keeping_deadline(&mut self, name: &[u8], value: &[u8]) -> bool {
        self.write(name, value, |old| old)
    }

    /// Says whether the field exists.
    pub fn set_deadline(&mut self, name: &[u8], deadline: Option<UnixMs>) -> bool {
        if deadline.is_some() {
            self.allow_deadlines();
        }
        if let Some(table) = self.item.boxed_mut::<Hashtable>() {
            return table.update_at(table.find(name), |field| field.set_deadline(deadline));
        }
        let Some(field) = self.view().get(name) else { return false };
        if field.deadline != deadline {
            let value = field.value.text().to_vec();
            self.write_packed(name, &value, |_| deadline);
        }
        true
    }

    /// Moves to the encoding that has room for deadlines.
    pub fn allow_deadlines(&mut self) {
        crate::rarities::FIELD_DEADLINES.note();
        if !self.item.variant() && !self.item.body().is_empty() {
            let body = self.item.body().to_vec();
            let old = Packed::new(&body, false);
            let elements = old.iter().flat_map(|field| {
                let name = match field.name {
                    Element::Bytes(name) => Needle::name(name).share(),
                    number => Encoded::new(number),
                };
                [name, Encoded::new(field.value), encode_deadline(None)]
            });
            packed::fill(self.item, old.len, elements);
        }
        self.item.set_variant(true);
    }

    #[inline]
    pub fn remove(&mut self, name: &[u8]) -> bool {
        if let Some(table) = self.item.boxed_mut::<Hashtable>() {
            return table.remove_at(table.find(name)).is_some();
        }
        let packed = Packed::of(self.item);
        let Some(entry) = packed.find(&Needle::name(name)) else { return false };
        let span = entry.span(packed.width());
        packed::remove(self.item, span);
        true
    }

    /// Removes fields whose deadline is before `now`, and returns their names. A large hash gives
    /// up only some in one call: go on while [`HashRef::due`] is before `now`.
    pub fn remove_expired(&mut self, now: UnixMs) -> Vec<Vec<u8>> {
        if let Some(table) = self.item.boxed_mut::<Hashtable>() {
            return table.remove_expired(now);
        }
        let packed = Packed::of(self.item);
        let (start, (end, count)) = (packed.first.at, packed.first_lasting(now));
        let names = packed.iter().take(count).map(|field| field.name.text().to_vec()).collect();
        packed::remove_run(self.item, start..end, count);
        names
    }

    /// `deadline` gives the field's new deadline from its old one.
    #[inline]
    fn write(
        &mut self,
        name: &[u8],
        value: &[u8],
        deadline: impl FnOnce(Option<UnixMs>) -> Option<UnixMs>,
    ) -> bool {
        if !self.item.is_boxed() && self.fits_packed(self.item.body().len(), name, value) {
            let added = self.write_packed(name, value, deadline);
            self.expect(Packed::of(self.item).len);
            return added;
        }
        let table = self.unpack();
        let place = table.find(name);
        if !place.is_occupied() {
            table.insert_at(place, name, value, deadline(None));
            return true;
        }
        table.update_at(place, |field| {
            let deadline = deadline(field.deadline());
            if !field.overwrite_in_place(value, deadline) {
                field.assign(Item::member(name, value, deadline));
            }
        });
        false
    }

    #[inline]
    fn write_packed(
        &mut self,
        name: &[u8],
        value: &[u8],
        deadline: impl FnOnce(Option<UnixMs>) -> Option<UnixMs>,
    ) -> bool {
        let (packed, needle) = (Packed::of(self.item), Needle::name(name));
        let value = Encoded::new(value.into());
        let Some(entry) = packed.find(&needle) else {
            self.insert_packed(needle.share(), value, deadline(None));
            return true;
        };
        let mut reader = entry;
        reader.pass(1);
        let value_span = reader.span(1);
        let old =
            if packed.timed { packed.read_after(name.into(), &mut reader).deadline } else { None };
        let new = deadline(old);
        if new == old {
            self.item.splice(value_span, &[value.head(), value.tail()]);
        } else {
            let span = entry.span(packed.width());
            packed::remove(self.item, span);
            self.insert_packed(needle.share(), value, new);
        }
        false
    }

    #[inline]
    fn insert_packed(&mut self, name: Encoded<'_>, value: Encoded<'_>, deadline: Option<UnixMs>) {
        let at = match deadline {
            Some(deadline) => Packed::of(self.item).first_lasting(deadline).0,
            None => self.item.body().len(),
        };
        let deadline =
            if self.item.variant() { encode_deadline(deadline) } else { Encoded::NOTHING };
        let entry = [name.head(), name.tail(), value.head(), value.tail(), deadline.head()];
        packed::insert(self.item, at, &entry);
    }

    #[inline]
    fn unpack(&mut self) -> &mut Hashtable {
        if !self.item.is_boxed() {
            self.item.set_boxed(to_table(Packed::of(self.item)));
        }
        self.item.boxed_mut().expect("a boxed hash is a table")
    }
}

#[cold]
fn to_table(packed: Packed<'_>) -> Hashtable {
    Hashtable::of_items(packed.iter().map(field_item))
}

fn field_item(Field { name, value, deadline }: Field<'_>) -> Item {
    Item::member(&name.text(), &value.text(), deadline)
}

#[inline]
fn encode_deadline(deadline: Option<UnixMs>) -> Encoded<'static> {
    Encoded::new(deadline.map_or(Element::Bytes(&[]), Element::Int))
}
