//! Tells those who listen that a key has changed.

use keelkv_store::DbId;
use keelkv_types::Kind;
use keelkv_wire::SlotId;

use super::Db;
use crate::{Change, Conditions, Event};

/// What an edit did besides what its [`Change`] says.
#[derive(Clone, Copy)]
pub(super) struct Outcome {
    pub old_kind: Option<Kind>,
    pub new_kind: Option<Kind>,
    pub overwritten: bool,
    pub emptied: bool,
}

impl Db<'_> {
    /// Whether anyone may want to hear of a change in this slot.
    #[inline]
    pub(super) fn has_audience(&self, held: usize) -> bool {
        self.locks.held[held].slot.listeners.is_some()
            | self.engine.conditions().intersects(Conditions::NOTIFYING | Conditions::BROADCASTING)
    }

    #[inline(never)]
    pub(super) fn announce(&mut self, held: usize, key: &[u8], change: Change, outcome: Outcome) {
        if let Some(listeners) = self.locks.held[held].slot.listeners_of(self.id, key) {
            if !listeners.waiters.is_empty()
                && self.ready.back().is_none_or(|(db, last)| (*db, &**last) != (self.id, key))
            {
                self.ready.push_back((self.id, key.into()));
            }
            if change.invalidates {
                listeners
                    .watchers
                    .retain(|watcher| watcher.note_change(outcome.new_kind.is_none()));
            }
        }
        if change.invalidates {
            let unasked = change.events[0].is_some_and(|event| event.is_unasked());
            self.invalidate(held, key, (!unasked).then_some(self.author));
        }
        let replaced = outcome.overwritten && outcome.old_kind.is_some();
        let before = [
            outcome.old_kind.is_none().then_some(Event::NEW),
            replaced.then_some(Event::OVERWRITTEN),
            (replaced && outcome.new_kind != outcome.old_kind).then_some(Event::TYPE_CHANGED),
        ];
        let after = outcome.emptied.then_some(Event::DEL);
        for event in before.into_iter().chain(change.events).chain([after]).flatten() {
            self.notify(event, key);
        }
        self.changed_fields.clear();
    }

    /// Tells the listeners of every key that exists in this slot and database that it changes.
    pub(super) fn announce_all(&mut self, slot: SlotId, id: DbId) {
        self.locks.visit(slot, |slot| {
            let (Some(listeners), Some(keys)) = (&mut slot.listeners, slot.keys.get(id)) else {
                return;
            };
            for (key, listeners) in listeners.in_database(id).into_iter().flatten() {
                let Some(item) = keys.table.get(key) else { continue };
                if item.deadline().is_none_or(|deadline| deadline >= self.now) {
                    listeners.watchers.retain(|watcher| watcher.note_change(false));
                }
                self.ready.push_back((id, key.clone()));
            }
        });
    }
}
