//! A slot's keys in every database.

use std::{iter, mem};

use keelkv_types::Item;

use crate::{DbId, Keys, Lane, free};

#[derive(Default)]
pub struct SlotKeys {
    first: Keys,
    rest: Option<Box<Rest>>,
}

#[derive(Default)]
struct Rest {
    databases: Vec<(DbId, Keys)>,
    /// Flushed keys that a snapshot has yet to save.
    retired: Vec<Keys>,
}

impl SlotKeys {
    #[inline]
    pub fn get(&self, db: DbId) -> Option<&Keys> {
        if db == 0 {
            return Some(&self.first);
        }
        self.rest.as_ref()?.databases.iter().find(|(id, _)| *id == db).map(|(_, keys)| keys)
    }

    #[inline]
    pub fn get_mut(&mut self, db: DbId) -> &mut Keys {
        if db == 0 { &mut self.first } else { self.other_mut(db) }
    }

    fn other_mut(&mut self, db: DbId) -> &mut Keys {
        let databases = &mut self.rest.get_or_insert_default().databases;
        let index = databases.iter().position(|(id, _)| *id == db).unwrap_or_else(|| {
            databases.reserve_exact(1);
            databases.push((db, Keys::default()));
            databases.len() - 1
        });
        &mut databases[index].1
    }

    pub fn databases(&mut self) -> impl Iterator<Item = (DbId, &mut Keys)> {
        let rest = self.rest.iter_mut().flat_map(|rest| &mut rest.databases);
        iter::once((0, &mut self.first)).chain(rest.map(|(db, keys)| (*db, keys)))
    }

    /// Empties a database at once, and returns its keys unless a snapshot still needs them.
    pub fn flush(&mut self, db: DbId) -> Option<Keys> {
        let keys = mem::take(self.get_mut(db));
        if !keys.is_walked() {
            return Some(keys);
        }
        self.rest.get_or_insert_default().retired.push(keys);
        None
    }

    /// Gives each database the number that a permutation makes of its own.
    pub fn renumber(&mut self, number: impl Fn(DbId) -> DbId) {
        let others = self.rest.as_mut().map_or(&mut [][..], |rest| &mut rest.databases);
        others.iter_mut().for_each(|(db, _)| *db = number(*db));
        let moved_to = number(0);
        if let Some((db, keys)) = others.iter_mut().find(|(db, _)| *db == 0) {
            *db = moved_to;
            mem::swap(keys, &mut self.first);
        } else if moved_to != 0 && (!self.first.table.is_empty() || self.first.is_walked()) {
            *self.other_mut(moved_to) = mem::take(&mut self.first);
        }
    }

    /// Fixes the keys that the snapshot in `lane` will see in this slot.
    pub fn begin_walk(&mut self, lane: Lane) {
        self.databases().for_each(|(db, keys)| keys.begin_walk(lane, db));
    }

    /// Saves the next few items, fewer if `save` returns false. False if none were left.
    pub fn walk(&mut self, lane: Lane, mut save: impl FnMut(DbId, &mut Item) -> bool) -> bool {
        if self.databases().any(|(_, keys)| keys.walk(lane, &mut save)) {
            return true;
        }
        let Some(rest) = &mut self.rest else { return false };
        let walked = rest.retired.iter_mut().any(|keys| keys.walk(lane, &mut save));
        rest.retired.extract_if(.., |keys| !keys.is_walked()).for_each(free::in_background);
        walked
    }
}
