//! The keys that tracking clients have read, kept in each key's slot.

use std::sync::atomic::Ordering::Relaxed;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use keelkv_memory::get_allocation_size;
use keelkv_wire::{Reply, SLOTS, SlotId, key_slot};
use smallvec::SmallVec;

use super::{Outbox, Tracking};
use crate::keyspace::Slot;
use crate::spec::{Flags, Group};
use crate::{ClientId, Command, Conditions, Ctx, Db, Engine, Mode, Session};

/// The most keys that one step of trimming forgets.
const TRIM_STEP: usize = 256;

/// Each key's readers, in ascending order. As in Redis, a name stands for that key in any database.
pub(crate) type CachedKeys = IndexMap<Box<[u8]>, SmallVec<ClientId, 2>, RandomState>;

impl Tracking {
    fn remember(&self, keys: &mut CachedKeys, key: &[u8], reader: ClientId) {
        let index = keys.get_index_of(key).unwrap_or_else(|| {
            self.keys.fetch_add(1, Relaxed);
            let previous_bytes = estimate_map_bytes(keys);
            let index = keys.insert_full(key.into(), SmallVec::new()).0;
            let bytes = estimate_map_bytes(keys) + get_allocation_size(key.len());
            self.key_bytes.fetch_add(bytes.wrapping_sub(previous_bytes), Relaxed);
            index
        });
        let readers = &mut keys[index];
        if readers.binary_search(&reader).is_ok() {
            return;
        }
        // A key that never changes would otherwise collect every client that there has been.
        if readers.spilled() && readers.len() == readers.capacity() {
            readers.retain(|&other| self.is_tracking(other));
            self.readers.fetch_sub(readers.capacity() - readers.len(), Relaxed);
            readers.reserve(readers.len());
        }
        readers.insert(readers.partition_point(|&other| other < reader), reader);
        self.readers.fetch_add(1, Relaxed);
    }

    /// Forgets the key that `choose` gives the index of, and invalidates it. False if it gave none.
    fn forget(
        &self,
        slot: &mut Slot,
        choose: impl FnOnce(&CachedKeys) -> Option<usize>,
        author: Option<ClientId>,
        outbox: &mut Option<Box<Outbox>>,
    ) -> bool {
        let Some(keys) = slot.listeners.as_mut().map(|all| &mut all.cached) else { return false };
        let previous_bytes = estimate_map_bytes(keys);
        let Some((key, readers)) = choose(keys).and_then(|index| keys.swap_remove_index(index))
        else {
            return false;
        };
        self.keys.fetch_sub(1, Relaxed);
        if keys.capacity() > 4 * keys.len() {
            keys.shrink_to_fit();
        }
        let bytes = previous_bytes + get_allocation_size(key.len());
        self.key_bytes.fetch_sub(bytes.wrapping_sub(estimate_map_bytes(keys)), Relaxed);
        self.readers.fetch_sub(readers.len(), Relaxed);
        outbox.get_or_insert_default().add_invalidations(&readers, &key, author);
        slot.drop_empty_listeners();
        true
    }

    fn is_over(&self, limit: usize) -> bool {
        let max_bytes = self.max_table_bytes.load(Relaxed);
        (limit != 0 && self.keys() > limit)
            || (max_bytes != 0 && self.estimate_table_bytes() > max_bytes)
    }
}

/// Estimates the memory of `keys` without the names: its entries and index, with the allocator's
/// rounding, and the slot's `Listeners`.
fn estimate_map_bytes(keys: &CachedKeys) -> usize {
    const SLOT_BYTES: usize = 256;
    const ENTRY_BYTES: usize = 80;
    if keys.is_empty() { 0 } else { SLOT_BYTES + keys.capacity() * ENTRY_BYTES }
}

fn any_key(keys: &CachedKeys) -> Option<usize> {
    fastrand::choice(0..keys.len())
}

/// The gate is exclusive, and no slot is locked.
pub(super) fn forget_slots(
    engine: &Engine,
    has_left: impl Fn(SlotId) -> bool,
    outbox: &mut Option<Box<Outbox>>,
) {
    let tracking = &engine.pushes.tracking;
    for slot in (0..SLOTS as SlotId).take_while(|_| tracking.keys() > 0).filter(|&s| has_left(s)) {
        let slot = &mut engine.keyspace.lock(slot);
        while tracking.forget(slot, any_key, None, outbox) {}
    }
}

impl Db<'_> {
    /// `author` is the client whose command changed the key.
    pub(crate) fn invalidate(&mut self, held: usize, key: &[u8], author: Option<ClientId>) {
        let slot = &mut self.locks.held[held].slot;
        let find = |keys: &CachedKeys| keys.get_index_of(key);
        self.engine.pushes.tracking.forget(slot, find, author, &mut self.outbox);
        if self.engine.conditions().contains(Conditions::BROADCASTING) {
            self.outbox().add_changed_key(key, author);
        }
    }

    /// The whole keyspace is locked.
    pub(crate) fn invalidate_all(&mut self) {
        let tracking = &self.engine.pushes.tracking;
        if tracking.keys.swap(0, Relaxed) > 0 {
            tracking.readers.store(0, Relaxed);
            tracking.key_bytes.store(0, Relaxed);
            let take = |slot: &mut Slot| {
                let keys = std::mem::take(&mut slot.listeners.as_mut()?.cached);
                slot.drop_empty_listeners();
                Some(keys)
            };
            let all: Vec<_> =
                (0..SLOTS as SlotId).filter_map(|slot| self.locks.visit(slot, take)).collect();
            crate::free::objects_in_background(all, 0);
        }
        if tracking.clients() > 0 {
            self.outbox().add_invalidation_of_all();
        }
    }
}

impl Ctx<'_> {
    /// Remembers the keys of a command that has just run, if the client may cache its reply.
    pub(crate) fn track_reads(&mut self, command: &Command, request: &[&[u8]]) {
        let (mode, spec) = (self.session.mode, command.spec);
        // CLIENT CACHING makes an exception, whichever the rule is.
        let wanted = mode.contains(Mode::OPT_IN) == mode.contains(Mode::CACHING);
        let reads = spec.flags.contains(Flags::READONLY) && spec.group != Group::Scripting;
        if !wanted || !reads || mode.contains(Mode::BROADCAST) {
            return;
        }
        let (tracking, limit) = (&self.engine.pushes.tracking, self.db.settings.tracking_max_keys);
        spec.for_each_key(request, |index, _| {
            let held = self.db.held_index(key_slot(request[index]));
            let slot = &mut self.db.locks.held[held].slot;
            if tracking.is_over(limit) {
                tracking.forget(slot, any_key, None, &mut self.db.outbox);
            }
            let keys = &mut slot.listeners.get_or_insert_default().cached;
            tracking.remember(keys, request[index], self.session.client.id);
        });
    }
}

impl Engine {
    /// Invalidates a few keys if more than `tracking-table-max-keys` are tracked, or if they take
    /// more than half of [`Self::get_client_budget`]. False if not.
    pub fn trim_tracked_keys(&self) -> bool {
        let (tracking, limit) = (&self.pushes.tracking, self.settings.load().tracking_max_keys);
        let max_bytes = self.get_client_budget().map_or(0, |budget| budget.limit_bytes / 2);
        tracking.max_table_bytes.store(max_bytes, Relaxed);
        if !tracking.is_over(limit) {
            return false;
        }
        let _deferred = self.clients.account.defer_growth();
        let (mut session, mut reply) = (Session::default(), Reply::default());
        let mut batch = self.batch(&mut session, &mut reply);
        let (db, first) = (batch.db(), fastrand::usize(..SLOTS));
        if !db.try_enter() {
            return false;
        }
        let mut budget = TRIM_STEP;
        for slot in (first..SLOTS).chain(0..first) {
            let Some(mut slot) = self.keyspace.try_lock(slot as SlotId) else {
                continue;
            };
            while budget > 0
                && tracking.is_over(limit)
                && tracking.forget(&mut slot, any_key, None, &mut db.outbox)
            {
                budget -= 1;
            }
            if budget == 0 || !tracking.is_over(limit) {
                break;
            }
        }
        budget == 0
    }
}
