//! The one way in which a key changes.

use keelkv_types::{Item, Label};
use keelkv_wire::SlotId;

use super::announce::Outcome;
use super::{Db, Entry, Located};
use crate::eviction::Order;
use crate::{Change, Class, DbSize, Event, Result};

impl Db<'_> {
    /// Lets `edit` change a key, which it finds missing if it had expired. An edit that fails must
    /// have left an existing value as it was.
    ///
    /// Beforehand the old value is saved for running snapshots. Afterwards an emptied collection
    /// is removed, and listeners, statistics and the log learn of the change.
    #[inline]
    pub fn edit(
        &mut self,
        key: &[u8],
        edit: impl FnOnce(&mut Entry<'_>) -> Result<Change>,
    ) -> Result {
        self.edit_fields(key, [], edit)
    }

    /// As [`Self::edit`], for an edit of these fields of a hash. Those that had expired are gone
    /// when it runs, while a large hash may still hold others.
    #[inline]
    pub fn edit_fields<'f>(
        &mut self,
        key: &[u8],
        fields: impl IntoIterator<Item = &'f [u8]>,
        edit: impl FnOnce(&mut Entry<'_>) -> Result<Change>,
    ) -> Result {
        let located = self.locate(key);
        let held = self.held_for(&located);
        let (mut place, item) = match self.table(held) {
            Some(table) => table.find_from(located.guess, located.hash, key),
            None => (self.table_mut(held).find(located.hash, key), None),
        };
        if item.is_some_and(|item| self.is_due(item)) {
            self.expire_due(located.slot, key, fields);
            place = self.table_mut(held).find(located.hash, key);
        }
        self.apply(held, located, key, place, edit)
    }

    /// Deletes a key with the usual event. False if it was missing.
    pub fn delete(&mut self, key: &[u8]) -> bool {
        let mut deleted = false;
        let result = self.edit(key, |entry| {
            deleted = entry.delete();
            Ok(Change::when(deleted, Event::DEL))
        });
        result.is_ok() && deleted
    }

    /// Makes a change that is no command's own, such as an expiry: `edit` logs its effects, and
    /// the running command is logged, or not, as if this had not happened.
    pub(crate) fn edit_aside(
        &mut self,
        slot: SlotId,
        key: &[u8],
        edit: impl FnOnce(&mut Entry<'_>) -> Change,
    ) {
        let (running, located, held) =
            (self.running, Located::new(key, slot), self.held_index(slot));
        let place = self.table_mut(held).find(located.hash, key);
        self.apply(held, located, key, place, |entry| Ok(edit(entry)))
            .expect("the edit cannot fail");
        self.running = running;
    }

    /// Adds an item from a snapshot, or returns its key if that exists.
    pub(crate) fn load(&mut self, slot: SlotId, item: Item) -> std::result::Result<(), Box<[u8]>> {
        let key = smallvec::SmallVec::<u8, 64>::from(item.key());
        let mut duplicate = false;
        self.edit_aside(slot, &key, |entry| {
            duplicate = entry.exists();
            if duplicate {
                return Change::NONE;
            }
            entry.keeps_access = item.access() != 0;
            entry.keeps_label = true;
            entry.put(item);
            Change { weight: 0, ..Change::SILENT }
        });
        if duplicate { Err(key[..].into()) } else { Ok(()) }
    }

    #[inline]
    fn apply(
        &mut self,
        held: usize,
        Located { slot, hash, .. }: Located,
        key: &[u8],
        place: keelkv_types::table::Place,
        edit: impl FnOnce(&mut Entry<'_>) -> Result<Change>,
    ) -> Result {
        let logs = self.logs();
        let keys = self.locks.held[held].slot.keys.get_mut(self.id);
        let old = keys.table.at(place);
        let (old_kind, old_size) = (old.map(Item::kind), DbSize::of(old));
        let old_access = old.map(Item::access);
        let marks = keys.preserve(hash, place, |lane, db, item| {
            let sink = self.gate.regime().and_then(|regime| regime.sinks[lane].as_ref());
            crate::snapshot::rescue(&**sink.expect("a walk has a sink"), db, item);
            self.saved_for_snapshot = true;
        });
        let mut entry = Entry {
            table: &mut keys.table,
            key,
            hash,
            place,
            limits: &self.settings.limits,
            now: self.now,
            fitted_input: self.fitted_input,
            log: logs.then_some((&mut self.records, self.id)),
            changed_fields: (self.settings.key_events.intersects(Class::WITH_FIELDS))
                .then_some(&mut self.changed_fields),
            logged_effects: false,
            overwritten: false,
            keeps_access: false,
            forgets_reads: false,
            keeps_label: false,
        };
        let result = edit(&mut entry);
        let change = result.as_ref().map_or(Change::NONE, |change| *change);
        let emptied = entry.item().is_some_and(Item::is_emptied);
        if emptied || (old_kind.is_none() && !change.changed) {
            entry.delete();
        }

        let forgets_reads = entry.forgets_reads;
        let Entry { table, place, logged_effects, overwritten, keeps_access, keeps_label, .. } =
            entry;
        let (mut new_kind, mut new_size) = (None, DbSize::default());
        if let Some(item) = table.at_mut(place) {
            (new_kind, new_size) = (Some(item.kind()), DbSize::of(Some(item)));
            item.set_marks(marks);
            if let Some(label) = item.label().filter(|_| change.changed && !keeps_label) {
                item.set_label(Some(Label { cas: 0, ..label }));
            }
            if !keeps_access {
                let policy = self.settings.memory.policy;
                let used = change.changed || policy.order != Order::LeastRecentlyModified;
                let was_evicted =
                    || self.ghosts.as_ref().is_some_and(|ghosts| ghosts.contains(hash));
                policy.note_edit(item, old_access, used && self.touches, was_evicted, self.now);
                if policy.weighs_reuse() {
                    if old_kind.is_none() {
                        self.engine.eviction.evicted.note_missed(hash);
                    } else if forgets_reads {
                        crate::eviction::Policy::forget_reads(item);
                    }
                }
            }
            if let Some(due) = item.due() {
                table.note_due(place, due);
                self.engine.keyspace.note_due(slot, due);
            }
            if old_kind.is_none() {
                self.engine.keyspace.database(self.id).set_occupied(slot, true);
            }
        }
        self.growth = self.growth + new_size - old_size;
        self.running.logged_effects |= logged_effects;
        if change.changed && (old_kind.is_some() || !emptied) {
            self.running.changed = true;
            self.counters.changes.add(change.weight.into());
            self.locks.held[held].written = true;
            if self.has_audience(held) {
                self.announce(
                    held,
                    key,
                    change,
                    Outcome { old_kind, new_kind, overwritten, emptied },
                );
            }
        }
        result.map(drop)
    }
}
