//! One connection's requests, run in the engine's batches.

use std::sync::Arc;

use keelkv_engine::{Batch, Deferred, Error, Session, WINDOW};
use keelkv_wire::Reply;
use smallvec::SmallVec;

use crate::operation::{Failure, Operation, Outcome, Verb};
use crate::protocol::{Action, Form, GetFailure, Parser, Request, State, upstream};
use crate::stats::Tally;
use crate::{Service, forward, items};

/// A batch ends early once its replies have grown by this much.
const MAX_REPLY_BYTES: usize = 1 << 20;
/// The extras and key of a binary request that is refused after its header.
const MAX_LOOKAHEAD_BYTES: usize = 512;
const FLUSH: &[&[u8]] = &[b"flushdb", b"async"];

pub struct Conversation {
    service: Arc<Service>,
    state: State,
    searched: usize,
    get_failure: Arc<GetFailure>,
    /// The requests come from a router, so none is passed on.
    is_relayed: bool,
    /// The client is a pool's front. If this node is one too, passing its requests on could send
    /// them round in a circle.
    is_fronted: bool,
}

/// What one call of [`Conversation::run`] has done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Turn {
    /// If 0 without a stall, more input is needed.
    pub consumed: usize,
    pub stalled: bool,
    pub saved_for_snapshot: bool,
}

enum Step {
    Done,
    Stalled,
    /// The operation is for another server.
    Elsewhere,
}

impl Operation<'_> {
    /// The Redis request that this is admitted and counted as, and how many words that has.
    #[inline]
    fn stand_in(&self) -> ([&[u8]; 3], usize) {
        let key = &*self.key;
        match self.verb {
            Verb::Get | Verb::Examine { .. } if self.create.is_some() => ([b"getset", key, b""], 3),
            Verb::Get | Verb::Examine { .. } if self.expiry.is_some() => ([b"getex", key, b""], 2),
            Verb::Get | Verb::Examine { .. } => ([b"get", key, b""], 2),
            Verb::Store { value, .. } => ([b"set", key, value], 3),
            Verb::Delete => ([b"del", key, b""], 2),
            Verb::Count { down, .. } => ([if down { b"decr" } else { b"incr" }, key, b""], 2),
        }
    }
}

impl Request<'_> {
    #[inline]
    pub(crate) fn operation(&self) -> Option<&Operation<'_>> {
        if let Action::Key(operation) = &self.action { Some(operation) } else { None }
    }
}

impl Conversation {
    pub fn new(service: Arc<Service>) -> Self {
        let (state, searched, get_failure, is_relayed, is_fronted) = Default::default();
        Self { service, state, searched, get_failure, is_relayed, is_fronted }
    }

    pub(crate) fn relayed(service: Arc<Service>) -> Self {
        Self { is_relayed: true, ..Self::new(service) }
    }

    /// Runs one batch of the requests at the start of `input`. It may interrupt the session.
    pub fn run(
        &mut self,
        session: &mut Session,
        input: &[u8],
        max_value_bytes: usize,
        reply: &mut Reply,
    ) -> Turn {
        let mut parser = Parser { state: self.state, max_value_bytes, searched: self.searched };
        let requests = parser.parse(input, WINDOW);
        self.searched = if requests.is_empty() { parser.searched } else { 0 };
        if requests.is_empty() {
            return Turn::default();
        }
        let (mut done, stopped_by, saved_for_snapshot) =
            self.run_here(session, &requests, max_value_bytes, reply);
        if let Step::Elsewhere = stopped_by {
            done += self.pass_on(session, input, (&requests, done), max_value_bytes, reply);
        }
        let last = requests[..done].last();
        self.is_fronted |= last.is_some_and(|last| matches!(last.action, Action::Greeting(_)));
        self.state = last.map_or(self.state, |last| last.next);
        let stalled = matches!(stopped_by, Step::Stalled);
        Turn { consumed: last.map_or(0, |last| last.end), stalled, saved_for_snapshot }
    }

    /// Returns how many requests have run, what stopped the next, and whether a snapshot got work.
    fn run_here(
        &self,
        session: &mut Session,
        requests: &[Request<'_>],
        max_value_bytes: usize,
        reply: &mut Reply,
    ) -> (usize, Step, bool) {
        let service = &*self.service;
        let mut stand_ins = SmallVec::<_, 1>::with_capacity(requests.len());
        if self.is_relayed || self.is_fronted || !self.has_pool() {
            stand_ins
                .extend(requests.iter().filter_map(Request::operation).map(Operation::stand_in));
        }
        let (full_at, tally) = (reply.bytes.len() + MAX_REPLY_BYTES, service.stats.local());
        let mut batch = service.engine.batch(session, reply);
        let errands = batch.plan_errands(stand_ins.iter().map(|(words, count)| &words[..*count]));
        let (mut errands, mut done, mut step) = (errands.iter(), 0, Step::Done);
        for request in requests {
            let Action::Key(operation) = &request.action else {
                batch.end_errands();
                step = self.run_keyless(&mut batch, request);
                done += usize::from(matches!(step, Step::Done));
                if !matches!(step, Step::Done) || batch.session().is_interrupted() {
                    break;
                }
                continue;
            };
            let answer = |outcome: &Outcome<'_>, reply: &mut Reply| {
                self.answer(tally, request, operation, outcome, reply);
            };
            let result = match errands.next() {
                Some(errand) => batch.run_errand(errand, |db, reply| {
                    items::run(db, operation, max_value_bytes, |outcome| answer(outcome, reply))
                }),
                None => self.authorize(batch.session(), operation).and(Err(ELSEWHERE)),
            };
            if let Err(error) = result {
                step = self.turn_down(&mut batch, request, operation, &error);
                if !matches!(step, Step::Done) {
                    break;
                }
            }
            done += 1;
            if batch.reply().bytes.len() > full_at || batch.session().closing {
                break;
            }
        }
        batch.end_errands();
        let saved_for_snapshot = batch.saved_for_snapshot();
        batch.finish();
        (done, step, saved_for_snapshot)
    }

    #[inline]
    fn has_pool(&self) -> bool {
        self.service.router.get().is_some_and(|router| !router.keeps_keys())
    }

    #[inline]
    fn answer(
        &self,
        tally: &Tally,
        request: &Request<'_>,
        operation: &Operation<'_>,
        outcome: &Outcome<'_>,
        reply: &mut Reply,
    ) {
        if !self.is_relayed {
            tally.count(operation, outcome.status);
        }
        request.form.answer(operation, outcome, &self.get_failure, &mut reply.bytes);
    }

    fn authorize(&self, session: &Session, operation: &Operation<'_>) -> keelkv_engine::Result {
        let (words, count) = operation.stand_in();
        self.service.engine.authorize(session, &words[..count])
    }

    /// Deals with an operation that the engine has not run.
    #[inline(never)]
    fn turn_down(
        &self,
        batch: &mut Batch<'_>,
        request: &Request<'_>,
        operation: &Operation<'_>,
        error: &Error,
    ) -> Step {
        match (Failure::of(error), operation.verb, request.form) {
            _ if *error == Error::Stalled || error.text().starts_with(b"LOADING ") => {
                return Step::Stalled;
            }
            (Failure::Misplaced, ..) if self.is_relayed => {
                // A later operation on the same key must not overtake this one.
                batch.session().closing = true;
                let line = [Failure::Misplaced.line().as_bytes(), b": ", error.text(), b"\r\n"];
                batch.reply().raw(&line.concat());
            }
            (Failure::Misplaced, ..) if self.service.router.get().is_some() => {
                return Step::Elsewhere;
            }
            // In the text protocol, a client logs in by setting any key to "user password".
            (Failure::Unauthenticated, Verb::Store { value, .. }, Form::Line | Form::Silent) => {
                let mut parts = value.splitn(2, |&byte| byte == b' ');
                let [user, password] = [parts.next(), parts.next()].map(Option::unwrap_or_default);
                self.log_in(batch, request.form, user, password);
            }
            (failure, ..) => {
                let tally = self.service.stats.local();
                self.answer(tally, request, operation, &failure.into(), batch.reply());
            }
        }
        Step::Done
    }

    fn log_in(&self, batch: &mut Batch<'_>, form: Form<'_>, user: &[u8], password: &[u8]) {
        match self.service.engine.authenticate(batch.session(), user, password) {
            Ok(()) => form.confirm("STORED", "Authenticated", &mut batch.reply().bytes),
            Err(_) => form.fail(Failure::WrongPassword, &mut batch.reply().bytes),
        }
    }

    #[inline(never)]
    fn run_keyless(&self, batch: &mut Batch<'_>, request: &Request<'_>) -> Step {
        let (service, form) = (&self.service, request.form);
        let needed: &[&[u8]] = match request.action {
            Action::Flush(_) => FLUSH,
            Action::Stats(b"reset") => &[b"config", b"resetstat"],
            Action::Stats(_) => &[b"info"],
            _ => &[b"quit"],
        };
        if let Err(error) = service.engine.authorize(batch.session(), needed) {
            form.fail(Failure::of(&error), &mut batch.reply().bytes);
            return Step::Done;
        }
        match request.action {
            Action::Flush(_) if service.is_loading() => return Step::Stalled,
            Action::Flush(0) if self.is_relayed || (self.is_fronted && self.has_pool()) => {
                return flush_here(batch, form);
            }
            Action::Flush(delay) => {
                let (flushed, form) = (service.clone().flush(delay), form.detached());
                defer(batch.reply().bytes.len(), batch.session(), async move {
                    let mut out = Vec::new();
                    match flushed.await {
                        Ok(()) => form.confirm("OK", "", &mut out),
                        Err(failure) => form.fail(failure, &mut out),
                    }
                    out
                });
            }
            Action::Stats(b"reset") => {
                service.stats.reset();
                form.confirm("RESET", "", &mut batch.reply().bytes);
            }
            Action::Stats(group) => match service.host.stats(group) {
                Some(mut stats) => {
                    if group.is_empty() {
                        stats.push(("version", crate::version!().into()));
                        stats.extend(service.stats.list());
                    }
                    form.list(&stats, &mut batch.reply().bytes);
                }
                None => form.unknown(&mut batch.reply().bytes),
            },
            Action::Greeting(identity) => {
                let is_own = identity == service.identity.as_bytes();
                // Another front keeps this server out of its ring until it can answer.
                if !is_own && service.is_loading() {
                    return Step::Stalled;
                }
                form.say(if is_own { upstream::ONESELF } else { "MN" }, &mut batch.reply().bytes);
            }
            Action::Login { user, password } => self.log_in(batch, form, user, password),
            Action::Close(last_words) => {
                last_words.inspect(|text| form.say(text, &mut batch.reply().bytes));
                batch.session().closing = true;
            }
            _ => request.answer_alone(&mut batch.reply().bytes),
        }
        Step::Done
    }

    /// Leaves the operations from `first` on to the router, and returns how many requests that is.
    fn pass_on(
        &self,
        session: &mut Session,
        input: &[u8],
        (requests, first): (&[Request<'_>], usize),
        max_value_bytes: usize,
        reply: &mut Reply,
    ) -> usize {
        let may_go = |request: &&Request<'_>| match request.operation() {
            Some(operation) => self.authorize(session, operation).is_ok(),
            None => request.needs_nothing(),
        };
        let count = 1 + requests[first + 1..].iter().take_while(may_go).count();
        let before = requests[..first].last();
        let (start, state) = before.map_or((0, self.state), |before| (before.end, before.next));
        // They are parsed again from a copy. Parsing looks a little past a request, and a line
        // must have its end, even if only some of its keys are taken.
        let end = requests[first + count - 1].end;
        let input = [&input[start..input.len().min(end + MAX_LOOKAHEAD_BYTES)], b"\n"].concat();
        let (service, get_failure) = (self.service.clone(), self.get_failure.clone());
        defer(reply.bytes.len(), session, async move {
            let requests = Parser { state, max_value_bytes, searched: 0 }.parse(&input, count);
            forward::answer_all(&service, &requests, &get_failure).await
        });
        count
    }
}

const ELSEWHERE: Error = Error::new("MOVED");

fn defer(
    position: usize,
    session: &mut Session,
    work: impl Future<Output = Vec<u8>> + Send + 'static,
) {
    let reply = Box::pin(async { Reply { bytes: work.await, ..Reply::default() } });
    session.deferred.push(Deferred { position, reply });
}

fn flush_here(batch: &mut Batch<'_>, form: Form<'_>) -> Step {
    let start = batch.reply().bytes.len();
    if !batch.run_one(FLUSH) {
        return Step::Stalled;
    }
    let out = &mut batch.reply().bytes;
    match out.split_off(start).strip_prefix(b"-") {
        Some(error) => form.fail(Failure::of(&Error::join(&[error])), out),
        None => form.confirm("OK", "", out),
    }
    Step::Done
}
