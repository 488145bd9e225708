//! Runs a connection's requests together: one look at the clock, overlapping cache misses, and
//! one append to the log.

use bytes::Bytes;
use keelkv_wire::{Reply, Requests, key_slot};

use crate::db::Located;
use crate::dispatch::{Errand, Errands, Plan};
use crate::{Command, Ctx, Db, DbId, Engine, Seen, Session};

/// The most requests in a batch. It bounds how long locks are held.
pub const WINDOW: usize = 64;
/// A batch ends early once this much is waiting to be sent or logged, while that is still in the cache.
const MAX_BUFFERED_BYTES: usize = 256 << 10;
/// The most keys that a batch prefetches besides each request's first.
const MAX_OTHER_KEYS: usize = 256;
const MAX_PREFETCH_ROUNDS: u8 = 8;

/// Holds locks until it is finished or dropped, so it never lives across an `await`.
pub struct Batch<'a> {
    pub(crate) cx: Ctx<'a>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// How many of the requests have run. The rest need another batch.
    pub requests: usize,
    /// The next one could not run yet; see [`Engine::before_retry`].
    pub stalled: bool,
}

impl Engine {
    #[inline]
    pub fn batch<'a>(&'a self, session: &'a mut Session, reply: &'a mut Reply) -> Batch<'a> {
        self.refresh_login(session);
        let db = Db::new(self, session);
        Batch {
            cx: Ctx {
                engine: self,
                db,
                session,
                reply,
                command: None,
                depth: 0,
                in_exec: false,
                has_deferred_effect: false,
                waived: crate::Conditions::empty(),
                reply_start: 0,
                last_tick: 0,
                untimed: 0,
            },
        }
    }

    /// Withdraws a session that has ended from everything it waits for or listens to.
    pub async fn close_session(&self, mut session: Session) {
        session.client.close();
        if session.is_transaction_suspended() {
            Box::pin(self.finish_suspended_transaction(&mut session)).await;
        }
        for attempt in 1.. {
            let is_withdrawn = {
                let _deferred = self.clients.account.defer_growth();
                self.batch(&mut session, &mut Reply::default()).withdraw()
            };
            if is_withdrawn {
                break;
            }
            self.before_retry(attempt).await;
        }
        self.clients.remove(session.client.id);
    }
}

impl<'a> Batch<'a> {
    /// Lets a long string keep `input`, of which it is nearly all, in place of a copy.
    pub fn offer_input(&mut self, input: &'a Bytes) {
        self.cx.db.fitted_input = Some(input);
    }

    /// Runs requests that were scanned from `input`, until one stalls or interrupts the session.
    #[inline]
    pub fn run(&mut self, input: &[u8], requests: &Requests<'_>) -> Progress {
        self.run_each(input, requests, |_, _| {})
    }

    /// As [`Self::run`], calling `after` with the index of each request that has run.
    #[inline]
    pub fn run_each(
        &mut self,
        input: &[u8],
        requests: &Requests<'_>,
        mut after: impl FnMut(&mut Self, usize),
    ) -> Progress {
        self.cx.db.make_room();
        // The invalidation of a key that was evicted just now comes before the replies.
        self.cx.session.collect_mail(self.cx.reply);
        let mut plans = self.plan(input, requests);
        let input_bytes = requests.spans.last().map_or(0, |span| span.bytes.end);
        self.cx.db.records.expected_bytes = input_bytes.min(16 << 10);
        if plans.len() + self.cx.db.planned.len() > 1 {
            self.prefetch(&mut plans);
        }
        self.cx.last_tick = self.cx.engine.stats.ticks();
        let reply_start = self.cx.reply.bytes.len();
        for (index, plan) in plans.iter().enumerate() {
            let next = plans.get(index + 1).and_then(|next| next.command);
            if !self.cx.dispatch_before(plan, next) {
                return Progress { requests: index, stalled: true };
            }
            self.cx.session.commands += 1;
            after(self, index);
            let pushes = self.cx.db.outbox.as_ref().map_or(0, |outbox| outbox.len_bytes());
            let buffered = self.cx.reply.bytes.len() + self.cx.db.records.bytes.len() + pushes;
            if self.cx.session.is_interrupted() || buffered > reply_start + MAX_BUFFERED_BYTES {
                self.cx.end_run(plan.request);
                return Progress { requests: index + 1, stalled: false };
            }
        }
        Progress { requests: plans.len(), stalled: false }
    }

    /// Runs one request. False if it stalled.
    pub fn run_one(&mut self, request: &[&[u8]]) -> bool {
        self.cx.last_tick = self.cx.engine.stats.ticks();
        self.cx.dispatch(&self.cx.plan(request, None))
    }

    /// Prepares errands, each of which stands for a request with one key. It comes first in a batch.
    #[inline]
    pub fn plan_errands<'r>(
        &mut self,
        requests: impl Iterator<Item = &'r [&'r [u8]]>,
    ) -> Errands<'a, 'r> {
        self.cx.db.make_room();
        let mut previous: (&[u8], _) = (&[], None);
        let plan = |request: &'r [&'r [u8]]| {
            if previous.0 != request[0] {
                previous = (request[0], self.cx.engine.commands.get(request[0]));
            }
            let plan = Ctx::plan_for(previous.1, request, None);
            plan.first_key.inspect(|key| self.cx.db.prefetch_slot(key.slot));
            plan
        };
        let mut plans: Vec<_> = requests.map(plan).collect();
        if plans.len() > 1 {
            self.prefetch(&mut plans);
        }
        self.cx.last_tick = self.cx.engine.stats.ticks();
        Errands(plans)
    }

    /// Runs `work` if the errand's request may run. An error is neither written nor counted.
    #[inline]
    pub fn run_errand(
        &mut self,
        errand: Errand<'_, 'a, '_>,
        work: impl FnOnce(&mut Db<'a>, &mut Reply) -> crate::Result,
    ) -> crate::Result {
        self.cx.run_errand(errand.0, work)
    }

    /// Counts the errands so far. It comes before anything else that the batch does.
    #[inline]
    pub fn end_errands(&mut self) {
        self.cx.end_run(&[]);
    }

    /// Gives a blocked session its reply, if it has one or has timed out. False if that stalled.
    pub fn resume(&mut self) -> bool {
        self.cx.resume().is_ok()
    }

    /// Copies bytes of another node's log to this one's, after their commands have run in this
    /// batch. `db` is the database that is selected after them.
    pub fn relay(&mut self, bytes: &[u8], db: DbId) {
        self.cx.db.records.bytes.extend_from_slice(bytes);
        self.cx.db.records.last_db = db;
    }

    pub fn session(&mut self) -> &mut Session {
        self.cx.session
    }

    pub fn reply(&mut self) -> &mut Reply {
        self.cx.reply
    }

    /// Whether the batch has given a snapshot work; see [`Engine::snapshots_ready`].
    pub fn saved_for_snapshot(&self) -> bool {
        self.cx.db.saved_for_snapshot
    }

    /// Logs the writes, releases the locks, and returns what the replies have to wait for. That is
    /// added to [`Session::seen`] too.
    #[inline]
    pub fn finish(mut self) -> Seen {
        let db = &mut self.cx.db;
        db.release_all();
        if db.settings.memory.limit_bytes != 0 {
            crate::memory::publish();
        }
        if db.wrote {
            self.cx.session.last_write = db.seen.offset;
        }
        self.cx.publish_status();
        crate::memory::settle();
        self.cx.session.pushed_bytes += self.cx.db.pushed_bytes;
        self.cx.session.seen.merge(self.cx.db.seen);
        self.cx.db.seen
    }

    /// False if a part of that has to wait for a lock.
    fn withdraw(&mut self) -> bool {
        self.cx.discard_transaction();
        self.cx.stop_listening();
        self.resume() && self.cx.withdraw_ended_watches()
    }

    pub(crate) fn db(&mut self) -> &mut Db<'a> {
        &mut self.cx.db
    }

    pub(crate) fn end_command(&mut self) {
        self.cx.end_command();
    }

    pub(crate) fn plan<'r>(
        &mut self,
        input: &'r [u8],
        requests: &'r Requests<'_>,
    ) -> Vec<Plan<'a, 'r>> {
        self.cx.db.planned.clear();
        let mut plans = Vec::with_capacity(requests.spans.len());
        let mut previous: Option<(&[&[u8]], &Command)> = None;
        for span in &requests.spans {
            let (request, bytes) = (&requests.args[span.args.clone()], &input[span.bytes.clone()]);
            let command = match (previous, request) {
                (Some(([name], command)), [same, ..]) if name.iter().eq(*same) => Some(command),
                (Some((names @ [_, _], command)), _) if request.starts_with(names) => Some(command),
                _ => self.cx.engine.commands.find(request),
            };
            previous = command
                .filter(|command| command.spec.subcommands.is_empty())
                .map(|command| (&request[..command.words], command));
            let mut plan = Ctx::plan_for(command, request, (!span.inline).then_some(bytes));
            plan.first_key.inspect(|key| self.cx.db.prefetch_slot(key.slot));
            match command {
                Some(&Command { first_key: Some(first), key_step: Some(step), .. }) => {
                    let keys = request.iter().copied().skip(first + step).step_by(step);
                    plan.other_keys = self.plan_keys(keys);
                }
                // Keys that move, as a script's do, are only prefetched.
                Some(&Command { first_key: None, spec, .. })
                    if spec.arity.allows(request.len()) =>
                {
                    spec.for_each_key(request, |index, _| {
                        self.plan_keys([request[index]].into_iter());
                    });
                }
                _ => {}
            }
            plans.push(plan);
        }
        plans
    }

    fn plan_keys<'r>(&mut self, keys: impl ExactSizeIterator<Item = &'r [u8]>) -> (u16, u16) {
        let db = &mut self.cx.db;
        let start = db.planned.len();
        if keys.len() > 0 && start + keys.len() <= MAX_OTHER_KEYS {
            db.planned.reserve(MAX_OTHER_KEYS - start);
            db.planned.extend(keys.map(|key| Located::new(key, key_slot(key))));
            db.planned[start..].iter().for_each(|key| db.prefetch_slot(key.slot));
        }
        (start as u16, db.planned.len() as u16)
    }

    #[inline]
    pub(crate) fn prefetch(&mut self, plans: &mut [Plan<'a, '_>]) {
        let db = &mut self.cx.db;
        let mut others = std::mem::take(&mut db.planned);
        db.prefetch_cells(plans.iter_mut().filter_map(|plan| plan.first_key.as_mut()));
        db.prefetch_cells(others.iter_mut());
        others.iter_mut().filter_map(|key| db.guess(key)).for_each(|item| item.prefetch());
        db.planned = others;
        let mut deeper = Vec::new();
        for plan in plans {
            let (Some(command), Some(key)) = (plan.command, &mut plan.first_key) else { continue };
            let Some(item) = db.guess(key) else { continue };
            item.prefetch();
            if let Some(prefetch) = command.spec.prefetch
                && command.spec.arity.allows(plan.request.len())
            {
                deeper.reserve(WINDOW.saturating_sub(deeper.len()));
                deeper.push((prefetch, item, plan.request));
            }
        }
        if deeper.is_empty() {
            return;
        }
        deeper.iter().for_each(|(_, item, _)| item.prefetch_value());
        for round in 0..MAX_PREFETCH_ROUNDS {
            deeper.retain(|(prefetch, item, request)| prefetch(item, request, round));
        }
    }
}
