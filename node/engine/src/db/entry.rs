//! One key, open for editing.

use bytes::Bytes;
use keelkv_store::{DbId, free};
use keelkv_types::table::Place;
use keelkv_types::{Item, ItemTable, KeyHash, Label, Limits, Str, Type, UnixMs};

use super::read::view;
use crate::{Change, Error, Event, Records, Result};

pub struct Entry<'e> {
    pub(super) table: &'e mut ItemTable,
    pub(super) key: &'e [u8],
    pub(super) hash: KeyHash,
    pub(super) place: Place,
    pub(super) limits: &'e Limits,
    pub(super) now: UnixMs,
    pub(super) fitted_input: Option<&'e Bytes>,
    /// `None` where writes are not logged.
    pub(super) log: Option<(&'e mut Records, DbId)>,
    /// `None` unless keyspace events name fields.
    pub(super) changed_fields: Option<&'e mut Vec<Box<[u8]>>>,
    pub(super) logged_effects: bool,
    /// The old value was replaced as a whole.
    pub(super) overwritten: bool,
    /// The edit has set the item's access bits itself.
    pub(super) keeps_access: bool,
    pub(super) forgets_reads: bool,
    /// The edit has set the item's label itself.
    pub(super) keeps_label: bool,
}

impl<'e> Entry<'e> {
    #[inline]
    pub fn key(&self) -> &'e [u8] {
        self.key
    }

    #[inline]
    pub fn now(&self) -> UnixMs {
        self.now
    }

    #[inline]
    pub fn limits(&self) -> &'e Limits {
        self.limits
    }

    #[inline]
    pub fn exists(&self) -> bool {
        self.place.is_occupied()
    }

    #[inline]
    pub fn item(&self) -> Option<&Item> {
        self.table.at(self.place)
    }

    /// To replace the item as a whole, use [`Self::put`].
    #[inline]
    pub fn item_mut(&mut self) -> Option<&mut Item> {
        self.table.at_mut(self.place)
    }

    #[inline]
    pub fn get<T: Type>(&self) -> Result<Option<T::Ref<'_>>> {
        view::<T>(self.item())
    }

    #[inline]
    pub fn get_mut<T: Type>(&mut self) -> Result<Option<T::Mut<'_>>> {
        match self.table.at_mut(self.place) {
            Some(item) if item.kind() != T::KIND => Err(Error::WRONG_TYPE),
            item => Ok(item.map(|item| T::edit(item, self.limits))),
        }
    }

    /// The value, created empty if the key is missing. A key created so goes away again if the
    /// edit fails or reports no change.
    #[inline]
    pub fn get_or_create<T: Type>(&mut self) -> Result<T::Mut<'_>> {
        if !self.exists() {
            self.put(Item::new(self.key, T::KIND, &[]));
        }
        Ok(self.get_mut::<T>()?.expect("the key exists"))
    }

    /// Makes the key a string with this deadline, whatever it held.
    #[inline]
    pub fn set_string(&mut self, value: &[u8], deadline: Option<UnixMs>) {
        let holds_value = |input: &&Bytes| input.as_ptr_range().contains(&value.as_ptr());
        if value.len() >= Str::LONG_BYTES
            && let Some(input) = self.fitted_input.filter(holds_value)
        {
            return self.put(Str::long_item(self.key, input.slice_ref(value), deadline));
        }
        match self.table.at_mut(self.place) {
            Some(item) if !item.is_boxed() => {
                Str::overwrite(item, value, deadline);
                self.overwritten = true;
            }
            _ => self.put(Str::item(self.key, value, deadline)),
        }
    }

    /// Gives the key this item's value and deadline, whatever the item's own key is.
    #[inline]
    pub fn put(&mut self, mut item: Item) {
        if item.key() != self.key {
            item.rename(self.key);
        }
        match self.table.at_mut(self.place) {
            Some(old) => {
                free::discard(old.assign(item));
                self.overwritten = true;
            }
            None => self.place = self.table.insert_at(self.place, item),
        }
    }

    /// Gives a string its Memcached flags and CAS token, and logs that. Any other change of the
    /// key takes the token away.
    ///
    /// The record is `SUBSTR key flags cas`. To Redis that is a read, so its own log has none, and
    /// it passes over ours.
    pub fn set_label(&mut self, label: Label) {
        let Some(item) = self.item_mut().filter(|item| item.kind() == Str::KIND) else { return };
        item.set_label(Some(label));
        self.keeps_label = true;
        let (mut flags, mut cas) = (itoa::Buffer::new(), itoa::Buffer::new());
        let (flags, cas) = (flags.format(label.flags), cas.format(label.cas));
        self.log(&[b"SUBSTR", self.key, flags.as_bytes(), cas.as_bytes()]);
    }

    /// Makes the item one that has not been read, as each of Memcached's writes does.
    #[inline]
    pub fn forget_reads(&mut self) {
        self.forgets_reads = true;
    }

    /// Leaves the item's access bits as the edit set them, as RESTORE's IDLETIME needs.
    pub fn keep_access(&mut self) {
        self.keeps_access = true;
    }

    #[inline]
    pub fn take(&mut self) -> Option<Item> {
        let item = self.table.remove_at(self.place)?;
        self.place = self.table.find(self.hash, self.key);
        Some(item)
    }

    /// False if the key was missing.
    #[inline]
    pub fn delete(&mut self) -> bool {
        self.take().map(free::discard).is_some()
    }

    #[inline]
    pub fn deadline(&self) -> Option<UnixMs> {
        self.item()?.deadline()
    }

    #[inline]
    pub fn set_deadline(&mut self, deadline: Option<UnixMs>) {
        if let Some(item) = self.item_mut() {
            item.set_deadline(deadline);
        }
    }

    /// A change to these fields of a hash; none if there are none.
    #[inline]
    pub fn change_of_fields<'f>(
        &mut self,
        names: impl IntoIterator<Item = &'f [u8], IntoIter: ExactSizeIterator>,
        event: &'static Event,
    ) -> Change {
        let names = names.into_iter();
        let change = Change::of(names.len(), event);
        if let Some(fields) = &mut self.changed_fields {
            **fields = names.map(Box::from).collect();
        }
        change
    }

    /// The same as [`Db::log`](super::Db::log).
    #[inline]
    pub fn log(&mut self, command: &[&[u8]]) {
        self.logged_effects = true;
        if let Some((records, db)) = &mut self.log {
            records.push(*db, command);
        }
    }
}
