//! Commands that wait for a key.
//!
//! A handler that finds nothing calls [`Ctx::block`]. When a command changes one of the keys, the
//! thread that ran it runs the blocked commands again, oldest first, before anything else.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use keelkv_memory::get_allocation_size;
use keelkv_store::DbId;
use keelkv_types::number::parse_f64;
use keelkv_types::{Item, Kind, UnixMs};
use keelkv_wire::{Protocol, Reply, key_slot};
use parking_lot::Mutex;

use crate::gate::Regime;
use crate::listeners::estimate_listener_bytes;
use crate::spec::Flags;
use crate::{Client, Ctx, Engine, Error, Footprint, Origin, Result, Role, Seen, Session};

pub struct Block<'a> {
    pub keys: &'a [&'a [u8]],
    /// The command runs again when one of the keys changes and holds this type.
    pub kind: Kind,
    /// It also runs again when one of them is gone or holds another type.
    pub wake_on_loss: bool,
    /// `None` waits for ever.
    pub deadline: Option<UnixMs>,
    /// The request to run again, with the command's name.
    pub request: &'a [&'a [u8]],
}

/// Parses a timeout in seconds, as BLPOP takes it, into a deadline.
pub fn deadline_from_seconds(text: &[u8], now: UnixMs) -> Result<Option<UnixMs>> {
    let seconds =
        parse_f64(text).ok_or(Error::new("ERR timeout is not a float or out of range"))?;
    let millis = (seconds * 1000.0).ceil();
    if millis >= i64::MAX as f64 {
        return Err(TIMEOUT_OUT_OF_RANGE);
    }
    deadline_from_millis(millis as i64, now)
}

pub fn deadline_from_millis(millis: i64, now: UnixMs) -> Result<Option<UnixMs>> {
    match millis {
        ..0 => Err(Error::new("ERR timeout is negative")),
        0 => Ok(None),
        _ => now.checked_add(millis).map(Some).ok_or(TIMEOUT_OUT_OF_RANGE),
    }
}

pub const DEMOTED: Error = Error::new(
    "UNBLOCKED force unblock from blocking operation, instance state changed (master -> replica?)",
);
const TIMEOUT_OUT_OF_RANGE: Error = Error::new("ERR timeout is out of range");

/// From when on the command would get something from the key with this index, as its item stands.
type Prospect = dyn Fn(usize, &Item) -> Option<UnixMs> + Send + Sync;

pub(crate) struct Waiter {
    db: DbId,
    keys: Vec<Box<[u8]>>,
    kind: Kind,
    wake_on_loss: bool,
    deadline: Option<UnixMs>,
    prospect: Option<Box<Prospect>>,
    /// When to look at the keys again although none has changed.
    retry_at: AtomicI64,
    request: Vec<Box<[u8]>>,
    command: usize,
    writes: bool,
    footprint: Footprint,
    protocol: Protocol,
    /// Locked after the slots.
    state: Mutex<State>,
}

enum State {
    Waiting(Box<Session>),
    Answered { reply: Vec<u8>, seen: Seen },
}

impl Waiter {
    fn estimate_memory_bytes(&self) -> usize {
        let keys = self.keys.iter().map(|key| estimate_listener_bytes(key));
        let args =
            self.request.iter().map(|arg| size_of::<Box<[u8]>>() + get_allocation_size(arg.len()));
        keys.chain(args).sum()
    }

    /// Whether running the command again is worth it now. If it will be later, this sets the time.
    fn is_due(&self, key: &[u8], item: Option<&Item>, now: UnixMs, client: &Client) -> bool {
        let Some(item) = item.filter(|item| item.kind() == self.kind) else {
            return self.wake_on_loss;
        };
        let Some(prospect) = &self.prospect else { return true };
        let indexes = (0..self.keys.len()).filter(|&index| *self.keys[index] == *key);
        let Some(at) = indexes.filter_map(|index| prospect(index, item)).min() else {
            return false;
        };
        if at > now && at < self.retry_at.fetch_min(at, Relaxed) {
            client.ring();
        }
        at <= now
    }

    /// Gives the waiter its reply, unless it has one.
    fn answer(&self, write: impl FnOnce(&mut Reply)) -> bool {
        let mut state = self.state.lock();
        let State::Waiting(session) = &*state else { return false };
        let (client, mut reply) = (session.client.clone(), Reply::new(self.protocol));
        write(&mut reply);
        *state = State::Answered { reply: reply.bytes, seen: Seen::default() };
        client.ring();
        true
    }
}

impl Client {
    pub fn is_blocked(&self) -> bool {
        self.waiter
            .lock()
            .as_ref()
            .is_some_and(|waiter| matches!(*waiter.state.lock(), State::Waiting(_)))
    }

    /// Ends the client's wait with `error`, or else as a timeout. False if it was not waiting.
    pub fn unblock(&self, error: Option<&Error>) -> bool {
        self.answer_waiter(error) || self.interrupt_wait(error)
    }

    /// As [`Self::unblock`], only for a wait for keys.
    pub(crate) fn answer_waiter(&self, error: Option<&Error>) -> bool {
        let waiter = self.waiter.lock().clone();
        waiter.is_some_and(|waiter| {
            waiter.answer(|reply| match error {
                Some(error) => reply.error(error.text()),
                None => reply.null_array(),
            })
        })
    }
}

/// What the blocked clients wait for.
pub struct Waits {
    pub clients_with_timeout: usize,
    pub keys: usize,
    pub keys_awaiting_loss: usize,
}

impl Engine {
    pub fn waits(&self) -> Waits {
        let clients = self.clients.all();
        let timed_waits = clients.iter().filter(|client| client.has_interruptible_timeout());
        let blocked = clients.iter().filter(|client| client.is_blocked());
        let waiters: Vec<_> = blocked.filter_map(|client| client.waiter.lock().clone()).collect();
        let keys_of = |counts: fn(&Waiter) -> bool| {
            let counted = waiters.iter().filter(|waiter| counts(waiter));
            let keys = counted.flat_map(|waiter| waiter.keys.iter().map(|key| (waiter.db, key)));
            keys.collect::<foldhash::HashSet<_>>().len()
        };
        Waits {
            clients_with_timeout: timed_waits.count()
                + waiters.iter().filter(|waiter| waiter.deadline.is_some()).count(),
            keys: keys_of(|_| true),
            keys_awaiting_loss: keys_of(|waiter| waiter.wake_on_loss),
        }
    }
}

impl Session {
    pub fn is_blocked(&self) -> bool {
        self.waiter.is_some()
    }

    /// When the blocked command times out, or is to be tried again.
    pub fn block_deadline(&self) -> Option<UnixMs> {
        let waiter = self.waiter.as_ref()?;
        let retry_at = Some(waiter.retry_at.load(Relaxed)).filter(|&at| at < UnixMs::MAX);
        waiter.deadline.into_iter().chain(retry_at).min()
    }
}

impl Ctx<'_> {
    /// False in a transaction, a script or a replay, where a command answers at once.
    pub fn can_block(&self) -> bool {
        self.depth == 0 && self.session.origin == Origin::Client
    }

    /// Makes the client wait instead of getting a reply. On a timeout, or at once if it cannot
    /// block, it gets a null array.
    pub fn block(&mut self, block: Block<'_>) {
        self.wait(block, None);
    }

    /// As [`Self::block`], for a command that not every value satisfies. Given the index of a key
    /// and its item, `prospect` says from when on the command would get something, if ever.
    pub fn block_until(
        &mut self,
        block: Block<'_>,
        prospect: impl Fn(usize, &Item) -> Option<UnixMs> + Send + Sync + 'static,
    ) {
        self.wait(block, Some(Box::new(prospect)));
    }

    fn wait(&mut self, block: Block<'_>, prospect: Option<Box<Prospect>>) {
        if !self.can_block() {
            return self.reply.null_array();
        }
        if self.session.waiter.is_some() {
            return; // run again by a writer, and still without luck
        }
        let (engine, command) = (self.engine, self.command());
        let mut footprint = Footprint::default();
        footprint.add_command(command, block.request, engine);
        let owned = |args: &[&[u8]]| args.iter().map(|&arg| Box::from(arg)).collect();
        let retry_at = prospect.as_ref().and_then(|prospect| {
            let keys = block.keys.iter().enumerate();
            keys.filter_map(|(index, key)| prospect(index, self.db.peek(key)?)).min()
        });
        let waiter = Arc::new(Waiter {
            db: self.session.db,
            keys: owned(block.keys),
            kind: block.kind,
            wake_on_loss: block.wake_on_loss,
            deadline: block.deadline,
            prospect,
            retry_at: AtomicI64::new(retry_at.unwrap_or(UnixMs::MAX)),
            request: owned(block.request),
            command: command.id,
            writes: command.spec.flags.contains(Flags::WRITE),
            footprint,
            protocol: self.reply.protocol,
            state: Mutex::new(State::Waiting(Box::new(self.session.stand_in()))),
        });
        for key in block.keys {
            let waiters = &mut self.db.listen(key_slot(key), waiter.db, key).waiters;
            if !waiters.back().is_some_and(|last| Arc::ptr_eq(last, &waiter)) {
                waiters.push_back(waiter.clone());
            }
        }
        self.session.client.add_state_bytes(waiter.estimate_memory_bytes());
        *self.session.client.waiter.lock() = Some(waiter.clone());
        self.session.waiter = Some(waiter);
    }

    /// Has the blocked command tried again, although none of its keys may change.
    pub(crate) fn retry_blocked_soon(&self) {
        if let Some(waiter) = &self.session.waiter {
            waiter.retry_at.fetch_min(self.db.now() + 10, Relaxed);
            self.session.client.ring();
        }
    }

    /// Ends the session's wait if it has been answered or has timed out.
    pub(crate) fn resume(&mut self) -> Result {
        let Some(waiter) = self.session.waiter.clone() else { return Ok(()) };
        if waiter.retry_at.load(Relaxed) <= self.db.now() {
            self.db.acquire(&waiter.footprint)?;
            waiter.retry_at.store(UnixMs::MAX, Relaxed);
            self.db.ready.extend(waiter.keys.iter().map(|key| (waiter.db, key.clone())));
            self.end_command();
        }
        if waiter.deadline.is_some_and(|deadline| deadline < self.db.now()) {
            waiter.answer(Reply::null_array);
        }
        if matches!(*waiter.state.lock(), State::Waiting(_)) {
            return Ok(());
        }
        // Whoever served the waiter keeps these slots until its writes are in the log, so taking
        // them also makes the reply wait for those writes.
        self.db.acquire(&waiter.footprint)?;
        for key in &waiter.keys {
            self.db.slot_mut(key_slot(key)).unlisten(waiter.db, key, |listeners| {
                if let Some(index) =
                    listeners.waiters.iter().position(|other| Arc::ptr_eq(other, &waiter))
                {
                    listeners.waiters.remove(index);
                }
            });
        }
        if let State::Answered { reply, seen } = &*waiter.state.lock() {
            self.reply_start = self.reply.bytes.len();
            self.reply.raw(reply);
            self.apply_reply_mode(false);
            if let Some(error) = reply.strip_prefix(b"-") {
                self.engine.stats.count_error(error);
                self.db.counters.commands[waiter.command].failed.add(1);
            }
            self.db.seen.merge(*seen);
            self.db.wrote |= waiter.writes;
        }
        self.session.client.subtract_state_bytes(waiter.estimate_memory_bytes());
        *self.session.client.waiter.lock() = None;
        self.session.waiter = None;
        Ok(())
    }

    /// Serves the clients that wait for the keys which the last command changed.
    #[cold]
    pub(crate) fn serve_ready_keys(&mut self) {
        while let Some((db, key)) = self.db.ready.pop_front() {
            let (mut passed, mut popped) = (0, false);
            while let Some(waiter) = self.next_waiter(db, &key, &mut passed, popped) {
                self.db.acquire_patiently(&waiter.footprint);
                let served = self.serve(&waiter);
                passed += usize::from(!served);
                popped |= served && waiter.kind != Kind::Stream;
            }
        }
    }

    /// The oldest waiter that the key could satisfy, after the `passed` ones that it could not.
    /// A key that waiters have `popped` empty has nothing for the rest.
    fn next_waiter(
        &mut self,
        db: DbId,
        key: &[u8],
        passed: &mut usize,
        popped: bool,
    ) -> Option<Arc<Waiter>> {
        let mut footprint = Footprint::default();
        footprint.add_slot(key_slot(key));
        self.db.acquire_patiently(&footprint);
        let now = self.db.now();
        let slot = self.db.slot_mut(footprint.slots[0]);
        // The queue is set aside so that the waiters can look at the item, which is in the slot too.
        let mut waiters = mem::take(&mut slot.listeners_of(db, key)?.waiters);
        let item = slot.keys.get(db).and_then(|keys| keys.table.get(key));
        let mut next = None;
        while next.is_none()
            && let Some(waiter) = waiters.get(*passed)
        {
            let due = match &*waiter.state.lock() {
                State::Waiting(session) => Some(waiter.is_due(key, item, now, &session.client)),
                State::Answered { .. } => None,
            };
            match due {
                None => drop(waiters.remove(*passed)),
                Some(true) => next = Some(waiter.clone()),
                Some(false) if item.is_none() && popped => break,
                Some(false) => *passed += 1,
            }
        }
        slot.unlisten(db, key, |listeners| listeners.waiters = waiters);
        next
    }

    /// Runs the waiter's command in its name. False if it has to wait on.
    fn serve(&mut self, waiter: &Arc<Waiter>) -> bool {
        let mut state = waiter.state.lock();
        let State::Waiting(session) = &mut *state else { return true };
        let mut reply = Reply::new(waiter.protocol);
        session.waiter = Some(waiter.clone());
        mem::swap(self.session, session);
        mem::swap(self.reply, &mut reply);
        self.run_blocked(&waiter.request.iter().map(AsRef::as_ref).collect::<Vec<_>>());
        mem::swap(self.reply, &mut reply);
        mem::swap(self.session, session);
        session.waiter = None;
        if reply.bytes.is_empty() {
            return false;
        }
        session.client.ring();
        *state = State::Answered {
            reply: reply.bytes,
            seen: Seen { offset: 0, terms: self.db.terms() },
        };
        true
    }
}

/// Answers the clients that wait for keys which this node no longer serves.
pub(crate) fn turn_away_misplaced(engine: &Engine, regime: &Regime) {
    for client in engine.clients.all() {
        if regime.role == Role::Replica {
            client.interrupt_wait(Some(&DEMOTED));
        }
        let Some(waiter) = client.waiter.lock().clone() else { continue };
        let admitted = match (&regime.routes, waiter.footprint.slots.first()) {
            (Some(routes), Some(&slot)) => routes.get(slot).admit(slot, !waiter.writes, true),
            _ if regime.role == Role::Replica && waiter.writes => Err(DEMOTED),
            _ => Ok(()),
        };
        if let Err(error @ Error::Reply(_)) = admitted {
            client.answer_waiter(Some(&error));
        }
    }
}
