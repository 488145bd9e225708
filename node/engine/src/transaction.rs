//! MULTI and EXEC: commands that are queued, and then run with all their locks taken at once.

use std::mem;
use std::ops::Range;

use keelkv_memory::get_allocation_size;
use keelkv_wire::Reply;
use smallvec::SmallVec;

use crate::db::Located;
use crate::dispatch::Plan;
use crate::spec::Flags;
use crate::suspension::Suspension;
use crate::{Command, Conditions, Ctx, Engine, Error, Footprint, Mode, Origin, Result, Session};

/// A transaction has what these flags allow only if all its commands have it.
const PERMISSIONS: Flags = Flags::LOADING.union(Flags::STALE).union(Flags::PUBSUB);
/// Buffers up to this size are kept for the client's next transaction.
const MAX_KEPT_BYTES: usize = 2048;

#[derive(Default)]
pub(crate) struct Transaction {
    /// The requests, one after another.
    bytes: Vec<u8>,
    args: Vec<Range<usize>>,
    queue: Vec<Queued>,
    footprint: Footprint,
    /// The flags that any command has, and those that any lacks.
    present: u32,
    absent: u32,
    /// A command was refused, so EXEC will be.
    spoiled: bool,
    /// The indexes from the first to the last command that accesses keys, which run atomically.
    /// After WATCH they start at 0.
    atomic_range: Option<Range<usize>>,
    suspension: Option<Box<Suspension>>,
}

struct Queued {
    command: usize,
    args: Range<usize>,
    /// Empty for an inline request.
    encoded: Range<usize>,
    first_key: Option<Located>,
}

/// Whether a request may read or write keys, or add to the log.
fn accesses_keys(command: &Command, request: &[&[u8]], engine: &Engine) -> bool {
    command.spec.flags.intersects(Flags::READONLY | Flags::WRITE | Flags::MAY_REPLICATE)
        || !command.spec.keys.is_empty()
        || command.spec.scope.is_whole_keyspace(request, engine)
}

impl Transaction {
    fn push(&mut self, command: &Command, plan: &Plan<'_, '_>) {
        let (start, first_arg) = (self.bytes.len(), self.args.len());
        let mut encoded = 0..0;
        if let Some(whole) = plan.encoded {
            self.bytes.extend_from_slice(whole);
            encoded = start..self.bytes.len();
            self.args.extend(plan.request.iter().map(|arg| {
                let at = start + (arg.as_ptr().addr() - whole.as_ptr().addr());
                at..at + arg.len()
            }));
        } else {
            for arg in plan.request {
                self.args.push(self.bytes.len()..self.bytes.len() + arg.len());
                self.bytes.extend_from_slice(arg);
            }
        }
        let args = first_arg..self.args.len();
        self.queue.push(Queued { command: command.id, args, encoded, first_key: plan.first_key });
        self.present |= command.spec.flags.bits();
        self.absent |= !command.spec.flags.bits();
    }

    fn memory_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&self.args[..]) + size_of_val(&self.queue[..])
    }

    /// What is allocated beyond [`Self::memory_bytes`].
    fn get_spare_bytes(&self) -> usize {
        let capacities = [
            self.bytes.capacity(),
            self.args.capacity() * size_of::<Range<usize>>(),
            self.queue.capacity() * size_of::<Queued>(),
        ];
        capacities.into_iter().map(get_allocation_size).sum::<usize>() - self.memory_bytes()
    }

    fn flags(&self) -> Flags {
        let present = Flags::from_bits_retain(self.present) - PERMISSIONS;
        present | (PERMISSIONS - Flags::from_bits_retain(self.absent))
    }

    /// Whether other clients may run between the command at `next_index` and the one before it.
    fn can_suspend_before(&self, next_index: usize) -> bool {
        let is_inside = |range: &Range<usize>| range.start < next_index && next_index < range.end;
        next_index < self.queue.len() && !self.atomic_range.as_ref().is_some_and(is_inside)
    }

    fn clear(&mut self) {
        if self.bytes.capacity() > MAX_KEPT_BYTES {
            return *self = Self::default();
        }
        self.bytes.clear();
        self.args.clear();
        self.queue.clear();
        (self.footprint, self.present, self.absent) = Default::default();
        (self.spoiled, self.atomic_range, self.suspension) = (false, None, None);
    }
}

impl Session {
    /// Whether MULTI has been sent, and its EXEC or DISCARD has not.
    #[inline]
    pub fn in_transaction(&self) -> bool {
        self.mode.contains(Mode::TRANSACTION)
    }

    /// Whether EXEC has run some of the queue, and has to be run again for the rest.
    pub(crate) fn is_transaction_suspended(&self) -> bool {
        self.transaction.as_ref().is_some_and(|open| open.suspension.is_some())
    }

    /// The slot of the first key that is queued.
    pub(crate) fn queued_slot(&self) -> Option<keelkv_wire::SlotId> {
        self.transaction.as_ref()?.footprint.slots.first().copied()
    }

    /// The capacity of the transaction's buffers that [`Self::queued`] leaves out.
    #[inline]
    pub fn get_spare_queue_bytes(&self) -> usize {
        self.transaction.as_ref().map_or(0, |open| open.get_spare_bytes())
    }

    /// How many commands are queued, and the memory that they take.
    pub fn queued(&self) -> (usize, usize) {
        self.transaction.as_ref().map_or((0, 0), |open| (open.queue.len(), open.memory_bytes()))
    }
}

impl Engine {
    /// Runs the rest of a suspended transaction whose client has disconnected.
    pub(crate) async fn finish_suspended_transaction(&self, session: &mut Session) {
        let mut attempts = 0;
        while let Some(suspension) =
            session.transaction.as_ref().and_then(|open| open.suspension.as_ref())
        {
            let work = suspension.run_deferred();
            session.deferred.clear();
            work.await;
            attempts += 1;
            self.before_retry(attempts).await;
            let mut reply = Reply::default();
            let mut batch = self.batch(session, &mut reply);
            batch.run_one(&[b"EXEC"]);
            batch.finish();
        }
        for deferred in mem::take(&mut session.deferred) {
            deferred.reply.await;
        }
    }
}

impl Ctx<'_> {
    pub fn begin_transaction(&mut self) {
        self.session.transaction.get_or_insert_default();
        self.session.mode.insert(Mode::TRANSACTION);
    }

    /// Forgets the queue and the watched keys.
    pub fn discard_transaction(&mut self) {
        self.session.mode.remove(Mode::TRANSACTION);
        if let Some(transaction) = &mut self.session.transaction {
            transaction.clear();
        }
        self.unwatch();
    }

    /// Runs the queue, and ends the transaction unless it stalls.
    pub fn execute_transaction(&mut self) -> Result {
        let mut transaction = self.session.transaction.take().unwrap_or_default();
        let result = match transaction.suspension {
            None => self.start_queue(&mut transaction),
            Some(_) => self.resume_queue(&mut transaction),
        };
        if result != Err(Error::Stalled) {
            transaction.clear();
        }
        self.session.transaction = Some(transaction);
        result
    }

    fn start_queue(&mut self, transaction: &mut Transaction) -> Result {
        let admitted = self.admit_transaction(transaction, aborted);
        if admitted == Err(Error::Stalled) {
            return admitted;
        }
        let intact = admitted.is_ok() && self.watched_keys_are_intact();
        self.discard_transaction();
        admitted?;
        if !intact {
            self.reply.null_array();
            return Ok(());
        }
        self.reply.array(transaction.queue.len());
        self.run_queue(transaction, 0, None)
    }

    /// Commands that access keys are admitted again, since the role or the routes may have changed.
    #[cold]
    fn resume_queue(&mut self, transaction: &mut Transaction) -> Result {
        let suspension = transaction.suspension.as_ref().expect("the transaction is suspended");
        let next_index = suspension.next_index;
        let admitted = match &transaction.atomic_range {
            Some(range) if next_index < range.end => {
                self.admit_transaction(transaction, |error| error)
            }
            _ => self.db.enter(),
        };
        if admitted == Err(Error::Stalled) {
            return admitted;
        }
        suspension.restore_reply(self)?;
        self.discard_transaction();
        self.run_queue(transaction, next_index, admitted.err())
    }

    /// Queues a command that has been admitted.
    pub(crate) fn enqueue(&mut self, command: &Command, plan: &Plan<'_, '_>) {
        let transaction = self.session.transaction.get_or_insert_default();
        if !transaction.spoiled {
            let index = transaction.queue.len();
            transaction.push(command, plan);
            if accesses_keys(command, plan.request, self.engine) {
                let start = if self.session.watch.is_some() { 0 } else { index };
                transaction.atomic_range.get_or_insert(start..index).end = index + 1;
            }
            if let Some(script_flags) = command.spec.script_flags {
                transaction.present |= script_flags(plan.request, self.engine).bits();
            }
            match plan.first_key {
                Some(key) if command.single_key => transaction.footprint.add_slot(key.slot),
                _ => transaction.footprint.add_command(command, plan.request, self.engine),
            }
        }
        self.reply.raw(b"+QUEUED\r\n");
    }

    /// A refused EXEC ends the transaction; any other refused command dooms it.
    pub(crate) fn refuse_in_transaction(
        &mut self,
        command: Option<&Command>,
        error: Error,
    ) -> Error {
        if command.is_some_and(|command| command.name == "exec") {
            self.discard_transaction();
            return aborted(error);
        }
        if self.session.in_transaction() {
            self.session.transaction.get_or_insert_default().spoiled = true;
        }
        error
    }

    /// `describe` converts an error that the node's state causes.
    fn admit_transaction(
        &mut self,
        transaction: &Transaction,
        describe: fn(Error) -> Error,
    ) -> Result {
        if transaction.spoiled {
            return Err(Error::new("EXECABORT Transaction discarded because of previous errors."));
        }
        let footprint = &transaction.footprint;
        match &self.session.watch {
            Some(watch) => self.db.acquire(&watch.widen(footprint.clone()))?,
            None => self.db.acquire(footprint)?,
        }
        if self.session.origin == Origin::Log {
            return Ok(());
        }
        self.route(&footprint.slots, transaction.flags())?;
        if !self.is_settled(&footprint.slots) {
            let Transaction { bytes, args, queue, .. } = transaction;
            let args: Vec<_> = args.iter().map(|arg| &bytes[arg.clone()]).collect();
            let commands = &self.engine.commands;
            let request =
                |queued: &Queued| (commands.by_id(queued.command), &args[queued.args.clone()]);
            self.admit_keys(&footprint.slots, &queue.iter().map(request).collect::<Vec<_>>())?;
        }
        self.admit_in_state(transaction.flags()).map_err(describe)
    }

    /// Runs the commands from `first_index` on, and stalls if it suspends the transaction. With a
    /// `refusal`, that is the reply of each command that accesses keys.
    fn run_queue(
        &mut self,
        transaction: &mut Transaction,
        first_index: usize,
        refusal: Option<Error>,
    ) -> Result {
        let Transaction { bytes, args, queue, .. } = &*transaction;
        let args: SmallVec<_, 32> = args.iter().map(|arg| &bytes[arg.clone()]).collect();
        let outer = (mem::replace(&mut self.in_exec, true), self.last_tick);
        // It was admitted as a whole; a condition that arises now must not cut it in two.
        self.waived = Conditions::all();
        self.has_deferred_effect = false;
        let mut suspension = None;
        for (index, queued) in queue.iter().enumerate().skip(first_index) {
            let (command, request) =
                (self.engine.commands.by_id(queued.command), &args[queued.args.clone()]);
            let plan = Plan {
                request,
                encoded: Some(&bytes[queued.encoded.clone()]).filter(|bytes| !bytes.is_empty()),
                command: Some(command),
                other_keys: (0, 0),
                first_key: (queued.first_key.zip(command.first_key))
                    .map(|(located, index)| located.copied_to(request[index])),
            };
            if let Some(error) = &refusal
                && accesses_keys(command, request, self.engine)
            {
                self.reply_error(error);
            } else if let Err(error) = self.call_planned(&plan) {
                self.reply_error(&error);
            }
            if self.has_deferred_effect && transaction.can_suspend_before(index + 1) {
                suspension = Some(Box::new(Suspension::new(self, index + 1)));
                break;
            }
        }
        (self.in_exec, self.last_tick) = outer;
        self.waived = Conditions::empty();
        drop(args);
        transaction.suspension = suspension;
        if transaction.suspension.is_none() {
            return Ok(());
        }
        self.session.mode.insert(Mode::TRANSACTION);
        Err(Error::Stalled)
    }
}

fn aborted(error: Error) -> Error {
    let Error::Reply(text) = &error else { return error };
    let reason = text.strip_prefix(b"ERR ").unwrap_or(text);
    Error::join(&[b"EXECABORT Transaction discarded because of: ", reason])
}
