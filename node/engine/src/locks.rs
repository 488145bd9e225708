//! The locks that a batch holds.
//!
//! Slots are locked only under the gate, which nearly every batch shares. A batch keeps its
//! slots until its writes are in the log. It waits for a slot only in ascending order, after
//! giving up the rest, and never for long; with the gate to itself it may take any slot.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use keelkv_wire::{SlotId, key_slot};
use parking_lot::MutexGuard;
use smallvec::SmallVec;

use crate::db::Located;
use crate::keyspace::{Keyspace, Slot};
use crate::{Command, Engine};

/// What must be locked for one or more commands to run.
#[derive(Clone, Debug, Default)]
pub struct Footprint {
    pub slots: SmallVec<SlotId, 8>,
    pub whole_keyspace: bool,
}

impl Footprint {
    pub fn add_slot(&mut self, slot: SlotId) {
        if self.slots.last() != Some(&slot) {
            self.slots.push(slot);
        }
    }

    pub fn add_command(&mut self, command: &Command, args: &[&[u8]], engine: &Engine) {
        command.spec.for_each_key(args, |index, _| self.add_slot(key_slot(args[index])));
        self.whole_keyspace |= command.spec.scope.is_whole_keyspace(args, engine);
    }
}

pub(crate) struct Held<'a> {
    pub id: SlotId,
    /// A command has looked at it; it was not just locked ahead of time.
    pub used: bool,
    pub written: bool,
    pub slot: MutexGuard<'a, Slot>,
}

pub(crate) struct SlotLocks<'a> {
    keyspace: &'a Keyspace,
    pub held: Vec<Held<'a>>,
}

impl<'a> SlotLocks<'a> {
    pub fn new(keyspace: &'a Keyspace) -> Self {
        Self { keyspace, held: Vec::new() }
    }

    /// The slot's index in `held`.
    #[inline]
    pub fn find(&self, slot: SlotId) -> Option<usize> {
        let index = usize::from(self.keyspace.slot(slot).guard_index.load(Relaxed));
        self.held.get(index).is_some_and(|held| held.id == slot).then_some(index)
    }

    /// The key's slot, if it is still where prefetching put it.
    #[inline(always)]
    pub fn hinted(&self, key: &Located) -> Option<&Held<'a>> {
        self.held.get(key.held as usize).filter(|held| held.id == key.slot)
    }

    #[inline]
    pub fn try_lock(&mut self, slot: SlotId) -> Option<usize> {
        self.find(slot).or_else(|| Some(self.keep(slot, self.keyspace.try_lock(slot)?)))
    }

    pub fn lock_within(&mut self, slot: SlotId, patience: Duration) -> Option<usize> {
        self.try_lock(slot)
            .or_else(|| Some(self.keep(slot, self.keyspace.lock_within(slot, patience)?)))
    }

    /// Runs `work` on a slot without keeping its lock. The gate must be exclusive, or the slot held.
    pub fn visit<T>(&mut self, slot: SlotId, work: impl FnOnce(&mut Slot) -> T) -> T {
        match self.find(slot) {
            Some(index) => work(&mut self.held[index].slot),
            None => work(&mut self.keyspace.lock(slot)),
        }
    }

    #[inline]
    fn keep(&mut self, id: SlotId, slot: MutexGuard<'a, Slot>) -> usize {
        let index = self.held.len();
        self.keyspace.slot(id).guard_index.store(index as u16, Relaxed);
        self.held.push(Held { id, used: false, written: false, slot });
        index
    }
}
