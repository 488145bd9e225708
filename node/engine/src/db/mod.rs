//! A batch's view of the keyspace: the slots it has locked, and the writes it has yet to log.

mod announce;
mod edit;
mod entry;
mod expire;
mod locking;
mod read;
mod whole;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
pub use entry::Entry;
use keelkv_store::DbId;
use keelkv_types::table::Guess;
use keelkv_types::{KeyHash, UnixMs};
use keelkv_wire::{SlotId, key_slot};
pub(crate) use read::view;

use crate::gate::Pass;
use crate::keyspace::Slot;
use crate::locks::SlotLocks;
use crate::push::Outbox;
use crate::stats::Counters;
use crate::{
    ClientId, Conditions, DbSize, Engine, Offset, Origin, Records, Role, Seen, Session, Settings,
    Term,
};

/// A key whose slot and hash are known.
#[derive(Clone, Copy, Default)]
pub(crate) struct Located {
    /// The key's address and length in the request, which identify it while its command runs.
    identity: (usize, usize),
    pub slot: SlotId,
    pub hash: KeyHash,
    /// Where prefetching found the slot's lock and the item. Both are checked before use.
    pub held: u32,
    guess: Guess,
}

impl Located {
    #[inline]
    pub fn new(key: &[u8], slot: SlotId) -> Self {
        Self {
            identity: (key.as_ptr().addr(), key.len()),
            slot,
            hash: KeyHash::of(key),
            held: 0,
            guess: Guess::default(),
        }
    }

    /// The same key, where it has been copied to.
    #[inline]
    pub fn copied_to(self, key: &[u8]) -> Self {
        Self { identity: (key.as_ptr().addr(), key.len()), ..self }
    }
}

/// What dispatch knows about the running command, and what that has done so far.
#[derive(Clone, Copy, Default)]
pub(crate) struct Running {
    pub first_key: Located,
    /// The slot of all its keys, if they share one.
    pub only_slot: Option<SlotId>,
    /// Where its other keys are in [`Db::planned`].
    pub other_keys: (u16, u16),
    /// The command has the `WRITE` flag, so it may be logged as it was sent.
    pub is_write: bool,
    pub changed: bool,
    pub logged_effects: bool,
}

impl Running {
    #[inline]
    pub fn forget_keys(&mut self) {
        (self.first_key.identity.0, self.only_slot, self.other_keys) = (0, None, (0, 0));
    }
}

pub struct Db<'a> {
    pub(crate) engine: &'a Engine,
    pub(crate) counters: &'a Counters,
    pub(crate) settings: arc_swap::Guard<Arc<Settings>>,
    // The slots are declared before the gate so that they are released before it.
    pub(crate) locks: SlotLocks<'a>,
    pub(crate) gate: Pass<'a>,
    pub(crate) now: UnixMs,
    pub(crate) origin: Origin,
    /// The client whose command is running.
    pub(crate) author: ClientId,
    /// Looking at a key counts as a use of it.
    pub(crate) touches: bool,
    /// Set when the batch makes room under an LFU policy.
    pub(crate) ghosts: Option<Arc<crate::eviction::Ghosts>>,
    pub(crate) outbox: Option<Box<Outbox>>,
    /// The size of the pushes that have been posted.
    pub(crate) pushed_bytes: usize,
    /// The fields of a hash that the current edit has changed, if events are to name them.
    pub(crate) changed_fields: Vec<Box<[u8]>>,
    pub(crate) running: Running,
    /// The keys of the batch's requests after each one's first.
    pub(crate) planned: Vec<Located>,
    pub(crate) records: Records,
    /// The batch's input, if a long value may keep it as its own allocation.
    pub(crate) fitted_input: Option<&'a Bytes>,
    /// Keys that have changed and that a client waits for.
    pub(crate) ready: VecDeque<(DbId, Box<[u8]>)>,
    pub(crate) seen: Seen,
    /// The client has written, so WAIT has to cover what this batch has seen.
    pub(crate) wrote: bool,
    pub(crate) saved_for_snapshot: bool,
    /// The end of the writes that are in the log already, while their slots are still locked.
    appended: Offset,
    id: DbId,
    /// What this batch has added to the selected database and not yet to its summary.
    growth: DbSize,
    saw_all_slots: bool,
    saw_global_state: bool,
    wrote_all_slots: bool,
}

impl<'a> Db<'a> {
    #[inline]
    pub(crate) fn new(engine: &'a Engine, session: &Session) -> Self {
        Self {
            engine,
            counters: engine.stats.local(),
            settings: engine.settings.load(),
            locks: SlotLocks::new(&engine.keyspace),
            gate: Pass::None,
            now: engine.clock.now(),
            origin: session.origin,
            author: session.client.id,
            touches: true,
            ghosts: None,
            outbox: None,
            pushed_bytes: 0,
            changed_fields: Vec::new(),
            running: Running::default(),
            planned: Vec::new(),
            records: Records::default(),
            fitted_input: None,
            ready: VecDeque::new(),
            seen: Seen::default(),
            wrote: false,
            saved_for_snapshot: false,
            appended: 0,
            id: session.db,
            growth: DbSize::default(),
            saw_all_slots: false,
            saw_global_state: false,
            wrote_all_slots: false,
        }
    }

    /// The time, which stands still while a command, transaction or script runs.
    #[inline]
    pub fn now(&self) -> UnixMs {
        self.now
    }

    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Lets settings that the running command has changed apply to the rest of the batch.
    pub fn reload_settings(&mut self) {
        self.settings = self.engine.settings.load();
    }

    /// The selected database.
    #[inline]
    pub fn id(&self) -> DbId {
        self.id
    }

    /// Runs `work` with another database selected, as MOVE and COPY need.
    pub fn with_database<T>(&mut self, id: DbId, work: impl FnOnce(&mut Self) -> T) -> T {
        let selected = self.id;
        self.select(id);
        let result = work(self);
        self.select(selected);
        result
    }

    /// Whether a key that is given this deadline has to be deleted at once instead.
    #[inline]
    pub fn is_past(&self, deadline: UnixMs) -> bool {
        deadline <= self.now && self.origin == Origin::Client
    }

    #[inline]
    pub fn is_replica(&self) -> bool {
        self.gate.regime().is_some_and(|regime| regime.role == Role::Replica)
    }

    /// Logs one of the running command's effects. A command that logs any is not logged itself;
    /// any other that changed a key is logged as the client sent it.
    #[inline]
    pub fn log(&mut self, command: &[&[u8]]) {
        self.running.logged_effects = true;
        if self.logs() {
            self.records.push(self.id, command);
        }
    }

    /// Logs a request as it came. A long one that `stands_alone` goes straight to the log.
    #[inline]
    pub(crate) fn log_encoded(&mut self, db: DbId, request: &[u8], stands_alone: bool) {
        const LONG_BYTES: usize = 4096;
        if request.len() >= LONG_BYTES
            && stands_alone
            && let Some(end) = self.records.append_with(db, request, &*self.engine.journal)
        {
            self.appended = end;
        } else {
            self.records.push_encoded(db, request);
        }
    }

    /// Has the running command logged although it changes no key, as FUNCTION LOAD is.
    pub fn note_change(&mut self) {
        self.running.changed = true;
        self.counters.changes.add(1);
    }

    /// As [`Self::note_change`], for a change that any later reply may reveal. The command has
    /// the whole keyspace.
    pub fn note_global_change(&mut self) {
        self.note_change();
        self.wrote_all_slots = true;
    }

    /// Comes before a look at what [`Self::note_global_change`] is for, so that the reply waits for
    /// the latest such change to commit.
    #[inline]
    pub fn note_global_read(&mut self) -> crate::Result {
        self.enter()?;
        self.saw_global_state = true;
        Ok(())
    }

    /// Whether this batch has made a write for its client.
    pub fn has_written(&self) -> bool {
        self.wrote
    }

    /// A replica's log is a copy of its primary's, so what its own clients write stays local.
    #[inline]
    pub(crate) fn logs(&self) -> bool {
        self.origin == Origin::Client && !self.is_replica()
    }

    /// Whether a command that only reads may also edit a key, as PFCOUNT does to cache its answer.
    pub fn may_tidy(&self) -> bool {
        self.origin != Origin::Client || self.may_expire()
    }

    /// Whether expired keys may be deleted, and not just hidden.
    pub(crate) fn may_expire(&self) -> bool {
        self.logs()
            && !self.engine.conditions().intersects(
                Conditions::LOADING
                    | Conditions::AOF_FAILING
                    | Conditions::STOPPING
                    | Conditions::HANDING_OVER
                    | Conditions::TOO_FEW_REPLICAS
                    | Conditions::WRITES_PAUSED,
            )
    }

    /// Whether a lookup deletes an expired key or field. A write command always does, even if a
    /// condition was set after its admission: replay sees expired data that was only hidden.
    pub(crate) fn may_expire_on_lookup(&self) -> bool {
        (self.running.is_write && self.logs()) || self.may_expire()
    }

    /// What [`Seen::terms`] is for a look at the data now.
    pub(crate) fn terms(&self) -> Option<(Term, Term)> {
        let regime = self.gate.regime().filter(|regime| regime.role == Role::Primary)?;
        Some((regime.term, regime.term))
    }

    #[inline]
    pub(crate) fn select(&mut self, id: DbId) {
        if id != self.id {
            self.publish_growth();
            self.id = id;
        }
    }

    #[inline(always)]
    fn locate(&self, key: &[u8]) -> Located {
        if self.running.first_key.identity == (key.as_ptr().addr(), key.len()) {
            return self.running.first_key;
        }
        self.locate_other(key)
    }

    pub(crate) fn is_key_hidden(&self, key: &[u8]) -> bool {
        self.routes().is_some_and(|routes| routes.is_hidden(self.locate(key).slot))
    }

    pub(crate) fn planned(&self, (start, end): (u16, u16)) -> &[Located] {
        &self.planned[start.into()..end.into()]
    }

    fn locate_other(&self, key: &[u8]) -> Located {
        let (planned, identity) =
            (self.planned(self.running.other_keys), (key.as_ptr().addr(), key.len()));
        if let Ok(index) = planned.binary_search_by_key(&identity, |planned| planned.identity) {
            return planned[index];
        }
        Located::new(key, self.running.only_slot.unwrap_or_else(|| key_slot(key)))
    }

    /// As [`Self::held_index`], for a key's slot.
    #[inline(always)]
    fn held_for(&mut self, key: &Located) -> usize {
        match self.locks.held.get_mut(key.held as usize) {
            Some(held) if held.id == key.slot => {
                held.used = true;
                key.held as usize
            }
            _ => self.held_index(key.slot),
        }
    }

    /// The index of a slot that dispatch has locked, or that the exclusive gate covers.
    pub(crate) fn held_index(&mut self, slot: SlotId) -> usize {
        let index = self.locks.find(slot).unwrap_or_else(|| self.lock_under_gate(slot));
        self.locks.held[index].used = true;
        index
    }

    #[cold]
    fn lock_under_gate(&mut self, slot: SlotId) -> usize {
        assert!(self.gate.is_exclusive(), "a command uses only the keys that its spec declares");
        self.locks.try_lock(slot).expect("nobody holds a slot without the gate")
    }

    #[inline]
    pub(crate) fn slot_mut(&mut self, slot: SlotId) -> &mut Slot {
        let index = self.held_index(slot);
        &mut self.locks.held[index].slot
    }

    /// Makes [`Engine::db_size`] include this batch's writes so far.
    pub fn publish_growth(&mut self) {
        if self.growth != DbSize::default() {
            self.engine.keyspace.database(self.id).add(std::mem::take(&mut self.growth));
        }
    }

    /// Appends the writes to the log and posts the pushes, and only then unlocks their slots.
    pub(crate) fn release_slots(&mut self) {
        let (journal, last_flush) = (&self.engine.journal, &self.engine.keyspace.last_flush);
        self.records.end_unit();
        let mut end = std::mem::take(&mut self.appended);
        if !self.records.bytes.is_empty() {
            end = journal.append(&mut self.records, &[]);
        }
        self.records.clear();
        self.publish_growth();
        if std::mem::take(&mut self.wrote_all_slots) {
            last_flush.fetch_max(end, Relaxed);
        }
        let saw_all_slots = std::mem::take(&mut self.saw_all_slots);
        let mut offset = if saw_all_slots { journal.head() } else { end };
        let mut looked = std::mem::take(&mut self.saw_global_state) || saw_all_slots || end != 0;
        let last_flush = last_flush.load(Relaxed);
        let terms = self.terms();
        for held in &mut self.locks.held {
            if held.written {
                held.slot.last_write = held.slot.last_write.max(end);
            }
            if held.used {
                (offset, looked) = (offset.max(held.slot.last_write), true);
            }
        }
        if looked && terms.is_some() {
            self.seen.merge(Seen { offset: offset.max(last_flush), terms });
        }
        if let Some(outbox) = self.outbox.take() {
            self.pushed_bytes += outbox.len_bytes();
            outbox.post(self.engine, self.seen);
        }
        self.locks.held.clear();
    }
}

impl Drop for Db<'_> {
    fn drop(&mut self) {
        self.release_slots();
    }
}
