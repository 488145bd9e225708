//! What moving keys between nodes needs of the keyspace.
//!
//! Keys in slots that are not ours change only under the round that the routes name. That is
//! checked under the gate, so nothing from an earlier step of a move can arrive late.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use keelkv_types::table::{END, Position};
use keelkv_types::{Item, KeyHash};
use keelkv_wire::{Requests, SlotId, key_slot};

use crate::snapshot::BIG_BYTES;
use crate::spec::Flags;
use crate::{
    Batch, Change, Conditions, Ctx, Db, DbId, Engine, Error, Footprint, Progress, Result, Round,
    Route, Routes,
};

const OVER: Error = Error::new("ERR This step of the slot's move is over");
/// How many keys a sweep deletes under one lock.
const SWEEP_KEYS: usize = 256;
/// How many keys of a slot are shown under one lock.
const SCAN_KEYS: usize = 256;

/// A database, and a place among a slot's keys there.
pub type SlotCursor = (DbId, Position);

/// The slot and round for which a connection carries another member's MIGRATE.
#[derive(Default)]
pub struct Sender(pub Option<(SlotId, Round)>);

/// While this lives, requests for its slots wait.
pub struct Transit {
    engine: Arc<Engine>,
    slots: Vec<SlotId>,
    /// The round of the slot's MIGRATING mark, if it has one.
    pub round: Option<Round>,
}

impl Transit {
    /// To keep keys as it has read them, the running command must have the slots locked.
    pub fn begin(engine: Arc<Engine>, mut slots: Vec<SlotId>, round: Option<Round>) -> Self {
        slots.sort_unstable();
        slots.dedup();
        let mut transits = engine.transits.lock();
        transits.extend(&slots);
        engine.set_condition(Conditions::SENDING_KEYS, true);
        drop(transits);
        Self { engine, slots, round }
    }
}

impl Drop for Transit {
    fn drop(&mut self) {
        let mut transits = self.engine.transits.lock();
        for slot in &self.slots {
            let at = transits.iter().position(|other| other == slot);
            transits.swap_remove(at.expect("it was added"));
        }
        self.engine.set_condition(Conditions::SENDING_KEYS, !transits.is_empty());
        self.engine.wake_stalled();
    }
}

impl Engine {
    /// How often a database has been emptied.
    pub fn flushes(&self) -> u64 {
        self.barrier(|| self.keyspace.flushes.load(Relaxed))
    }

    /// Adds up the memory of a slot's keys, a few hundred under each lock. It blocks, so it must
    /// not be called from a command.
    pub fn slot_memory_bytes(&self, slot: SlotId) -> usize {
        let (mut bytes, mut database, mut next) = (0, 0, 0);
        loop {
            let _gate = self.gate.share();
            let mut held = self.keyspace.lock(slot);
            let Some((_, keys)) = held.keys.databases().nth(database) else { return bytes };
            next = keys.table.scan(next, SCAN_KEYS, |item| bytes += item.memory_bytes());
            if next == END {
                (bytes, database, next) = (bytes + keys.table.memory_bytes(), database + 1, 0);
            }
        }
    }
}

impl Db<'_> {
    /// `None` outside a cluster, and without the gate.
    #[inline]
    pub fn routes(&self) -> Option<&Routes> {
        self.gate.regime()?.routes.as_ref()
    }

    /// Whether the slot's keys are a move's. Its source decides when they expire or are evicted.
    pub fn is_in_custody(&self, slot: SlotId) -> bool {
        self.routes().is_some_and(|routes| {
            !routes.owns(slot)
                && routes.custody(slot).is_some()
                && !matches!(routes.get(slot), Route::Importing(_))
        })
    }

    /// See [`Routes::set_hidden`].
    #[inline]
    pub fn is_slot_hidden(&self, slot: SlotId) -> bool {
        self.routes().is_some_and(|routes| routes.is_hidden(slot))
    }

    /// The lowest database from `first` on that has keys in a slot that is acquired.
    fn database_with_keys(&mut self, slot: SlotId, first: DbId) -> Option<DbId> {
        let all = self.slot_mut(slot).keys.databases();
        all.filter(|(id, keys)| *id >= first && !keys.table.is_empty()).map(|(id, _)| id).min()
    }

    /// A share of a key's value if that is big, to read once the slot is unlocked.
    pub fn share_if_big(&mut self, key: &[u8]) -> Option<Item> {
        self.peek(key).filter(|item| item.memory_bytes() > BIG_BYTES)?;
        let id = self.id();
        let table = &mut self.slot_mut(key_slot(key)).keys.get_mut(id).table;
        table.at_mut(table.find(KeyHash::of(key), key)).map(Item::share)
    }

    /// How many keys a slot has in all databases. The command has the whole keyspace.
    pub fn slot_keys(&mut self, slot: SlotId) -> usize {
        self.locks.visit(slot, |slot| slot.keys.databases().map(|(_, keys)| keys.table.len()).sum())
    }

    pub(crate) fn has_live_key(&mut self, slot: SlotId, id: DbId, key: &[u8]) -> bool {
        let now = self.now();
        let item = self.slot_mut(slot).keys.get(id).and_then(|keys| keys.table.get(key));
        item.is_some_and(|item| item.deadline().is_none_or(|deadline| deadline >= now))
    }
}

impl Ctx<'_> {
    /// Refuses a key that a member sent in a step of its slot's move that is over.
    pub fn check_sender(&mut self, key: &[u8]) -> Result {
        match self.session.extension::<Sender>().0 {
            Some((slot, round)) if slot == key_slot(key) => {
                let custody = self.db.routes().and_then(|routes| routes.custody(slot));
                (custody == Some(round)).then_some(()).ok_or(OVER)
            }
            _ => Ok(()),
        }
    }

    /// Locks slots that are in custody, for a write.
    fn take_custody(&mut self, footprint: &Footprint, round: Round, flags: Flags) -> Result {
        self.db.acquire(footprint)?;
        let is_kept = |slot: &SlotId| {
            self.db.routes().and_then(|routes| routes.custody(*slot)) == Some(round)
        };
        if footprint.slots.is_empty() || !footprint.slots.iter().all(is_kept) {
            return Err(OVER);
        }
        self.admit_in_state(flags | Flags::WRITE)
    }
}

fn only(slot: SlotId) -> Footprint {
    Footprint { slots: [slot][..].into(), whole_keyspace: false }
}

impl Batch<'_> {
    /// Runs and logs commands from a move's source, in a session whose origin is a log.
    pub fn import(
        &mut self,
        round: Round,
        input: &[u8],
        requests: &Requests<'_>,
    ) -> Result<Progress> {
        let mut plans = self.plan(input, requests);
        self.prefetch(&mut plans);
        let cx = &mut self.cx;
        for (index, (span, plan)) in requests.spans.iter().zip(&plans).enumerate() {
            let request = plan.request;
            let command = plan.command.filter(|command| command.spec.arity.allows(request.len()));
            let command = command.filter(|_| !span.inline).ok_or(Error::SYNTAX)?;
            let mut footprint = Footprint::default();
            footprint.add_command(command, request, cx.engine);
            let (selects, loads) = (command.name == "select", command.name == "function|load");
            if loads {
                if cx.db.enter().is_err() {
                    return Ok(Progress { requests: index, stalled: true });
                }
                footprint.slots.extend(cx.db.routes().and_then(|routes| routes.kept_in(round)));
            }
            let flags = command.spec.flags;
            match if selects { Ok(()) } else { cx.take_custody(&footprint, round, flags) } {
                Err(Error::Stalled) => return Ok(Progress { requests: index, stalled: true }),
                taken => taken?,
            }
            cx.reply.bytes.clear();
            cx.last_tick = cx.engine.stats.ticks();
            if !cx.dispatch(plan) {
                return Ok(Progress { requests: index, stalled: true });
            }
            match cx.reply.bytes.strip_prefix(b"-") {
                Some(error) if loads && error.ends_with(b"already exists\r\n") => continue,
                Some(error) => return Err(Error::join(&[error])),
                None if selects => continue,
                None => {}
            }
            cx.db.records.push_encoded(cx.db.id(), &input[span.bytes.clone()]);
            cx.db.records.end_unit();
        }
        Ok(Progress { requests: requests.spans.len(), stalled: false })
    }

    /// Deletes some of the keys in a slot that is in custody. False if there were none.
    pub fn sweep(&mut self, slot: SlotId, round: Round) -> Result<bool> {
        self.cx.take_custody(&only(slot), round, Flags::empty())?;
        let (db, mut keys) = (&mut self.cx.db, Vec::<Box<[u8]>>::new());
        let Some(id) = db.database_with_keys(slot, 0) else { return Ok(false) };
        db.with_database(id, |db| {
            keys.extend(db.items_in_slot(slot).take(SWEEP_KEYS).map(|item| item.key().into()));
            for key in &keys {
                db.edit_aside(slot, key, |entry| {
                    entry.delete();
                    Change::SILENT
                });
            }
            keys.insert(0, b"DEL".as_slice().into());
            db.records.push(id, &keys);
            db.records.end_unit();
        });
        Ok(true)
    }

    /// Shows the next few keys of a slot as the primary has them, expired or not, and returns where
    /// to go on. From `(0, 0)` it shows a key unless there is none.
    pub fn scan_slot(
        &mut self,
        slot: SlotId,
        (from_db, from): SlotCursor,
        mut visit: impl FnMut(DbId, &Item),
    ) -> Result<Option<SlotCursor>> {
        let db = &mut self.cx.db;
        db.acquire(&only(slot))?;
        if db.is_replica() {
            return Err(OVER);
        }
        let Some(id) = db.database_with_keys(slot, from_db) else { return Ok(None) };
        let (table, mut shown) = (&db.slot_mut(slot).keys.get_mut(id).table, false);
        let mut next = if id == from_db { from } else { 0 };
        while !shown && next < END {
            next = table.scan(next, SCAN_KEYS, |item| {
                shown = true;
                visit(id, item);
            });
        }
        Ok(Some(if next < END { (id, next) } else { (id + 1, 0) }))
    }

    /// Deletes keys that MIGRATE has delivered, if `unchanged` still holds once they are locked.
    pub fn delete_sent(
        &mut self,
        transit: &Transit,
        keys: &[Box<[u8]>],
        unchanged: impl Fn() -> bool,
    ) -> Result {
        let (cx, mut footprint) = (&mut self.cx, Footprint::default());
        keys.iter().for_each(|key| footprint.add_slot(key_slot(key)));
        cx.db.acquire(&footprint)?;
        if !unchanged() || cx.db.is_replica() {
            return Err(Error::new("ERR This node stopped being the primary"));
        }
        let route = cx.db.routes().zip(footprint.slots.first()).map(|(all, &slot)| all.get(slot));
        route.map_or(Ok(()), |route| route.admit(footprint.slots[0], false, true))?;
        cx.admit_in_state(Flags::WRITE)?;
        // In a later round the target may have deleted its copies.
        if transit.round.is_some() && route.and_then(Route::round) != transit.round {
            return Err(OVER);
        }
        for key in keys {
            if cx.db.delete(key) {
                cx.db.log(&[b"DEL", key]);
            }
        }
        cx.db.wrote = true;
        cx.end_command();
        Ok(())
    }
}
