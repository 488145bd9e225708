//! Removes keys and hash fields whose deadlines have passed.

use keelkv_types::hash::HashMut;
use keelkv_types::{Hash, Item, Type, UnixMs};
use keelkv_wire::SlotId;

use super::{Db, Located};
use crate::{Change, Event, Origin};

/// Looking up a larger hash leaves its expired fields to the sweep, to stay quick.
const MAX_FIELDS_SWEPT_BY_LOOKUP: usize = 1024;

impl Db<'_> {
    /// A deadline before this time has passed. For a primary's commands, and a log's, none has.
    #[inline]
    pub fn expiry_cutoff(&self) -> UnixMs {
        if self.origin == Origin::Client { self.now } else { UnixMs::MIN }
    }

    /// Deletes field `name` of the hash at `key` if it has expired. A write command calls this for
    /// an expired field that it reads and does not edit, so that replay finds it missing too.
    #[cold]
    pub fn expire_field(&mut self, key: &[u8], name: &[u8]) {
        if self.may_expire_on_lookup() {
            self.expire_due(self.locate(key).slot, key, [name]);
        }
    }

    /// Deletes a key whose deadline has passed, or else the expired fields of a hash: all those
    /// of a small one, and those among `named` of a large one.
    #[cold]
    pub(crate) fn expire_due<'f>(
        &mut self,
        slot: SlotId,
        key: &[u8],
        named: impl IntoIterator<Item = &'f [u8]>,
    ) {
        let now = self.now;
        let Some(item) = self.unless_expired(slot, key) else { return };
        let hash = Hash::view(item);
        if hash.len() <= MAX_FIELDS_SWEPT_BY_LOOKUP {
            return self.expire_fields(slot, key, |hash| {
                let mut names = Vec::new();
                while hash.view().due().is_some_and(|due| due < now) {
                    names.append(&mut hash.remove_expired(now));
                }
                names
            });
        }
        let is_expired = |name: &&[u8]| {
            hash.get(name).and_then(|field| field.deadline).is_some_and(|deadline| deadline < now)
        };
        let expired: Vec<_> = named.into_iter().filter(is_expired).collect();
        if !expired.is_empty() {
            self.expire_fields(slot, key, |hash| {
                expired.into_iter().filter(|name| hash.remove(name)).map(<[u8]>::to_vec).collect()
            });
        }
    }

    /// Does a bounded piece of the sweep's work on a key that is due. True if there is more.
    pub(crate) fn sweep_key(&mut self, slot: SlotId, key: &[u8]) -> bool {
        let (now, mut unfinished) = (self.now, false);
        if self.unless_expired(slot, key).is_some() {
            self.expire_fields(slot, key, |hash| {
                let names = hash.remove_expired(now);
                unfinished = hash.view().is_amid_sweep();
                names
            });
        }
        unfinished
    }

    /// Deletes the key if it has expired. Otherwise returns it, if it is a hash with deadlines.
    fn unless_expired(&mut self, slot: SlotId, key: &[u8]) -> Option<&Item> {
        if self.is_in_custody(slot) {
            return None;
        }
        let (held, hash) = (self.held_index(slot), Located::new(key, slot).hash);
        let place = self.table(held)?.find(hash, key);
        if self.table(held)?.at(place)?.deadline().is_none_or(|deadline| deadline >= self.now) {
            return self.table(held)?.at(place).filter(|item| item.fields_due().is_some());
        }
        self.counters.expired_keys.add(1);
        self.edit_aside(slot, key, |entry| {
            entry.delete();
            entry.log(&[b"DEL", key]);
            Change::event(Event::EXPIRED)
        });
        None
    }

    /// Logs and announces the fields that `remove` takes out of a hash. That is no use of the key.
    fn expire_fields(
        &mut self,
        slot: SlotId,
        key: &[u8],
        remove: impl FnOnce(&mut HashMut<'_>) -> Vec<Vec<u8>>,
    ) {
        let counters = self.counters;
        self.edit_aside(slot, key, |entry| {
            entry.keep_access();
            let Ok(Some(mut hash)) = entry.get_mut::<Hash>() else { return Change::NONE };
            let names = remove(&mut hash);
            if !names.is_empty() {
                let names = names.iter().map(Vec::as_slice);
                entry.log(&[b"HDEL", key].into_iter().chain(names).collect::<Vec<_>>());
            }
            counters.expired_fields.add(names.len() as u64);
            entry.change_of_fields(names.iter().map(Vec::as_slice), Event::FIELDS_EXPIRED)
        });
    }
}
