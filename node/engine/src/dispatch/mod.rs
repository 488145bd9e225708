//! Takes one request from its name to its reply and its log record.

mod admission;
mod errand;
mod metered;
mod modes;
mod observe;
mod open_slots;
mod pause;
mod renamed;
mod script;

pub use errand::{Errand, Errands};
use keelkv_wire::key_slot;

use crate::db::{Located, Running};
use crate::spec::Flags;
use crate::{Args, Command, Conditions, Ctx, Error, Footprint, Mode, Origin, Result};

/// A request, with what can be worked out before it runs.
#[derive(Clone, Copy)]
pub(crate) struct Plan<'a, 'r> {
    pub request: &'r [&'r [u8]],
    /// The request in the form that the log holds, if it arrived so.
    pub encoded: Option<&'r [u8]>,
    pub command: Option<&'a Command>,
    pub first_key: Option<Located>,
    /// Where all its other keys are among the batch's, unless that range is empty.
    pub other_keys: (u16, u16),
}

impl<'a> Ctx<'a> {
    #[inline]
    pub(crate) fn plan<'r>(
        &self,
        request: &'r [&'r [u8]],
        encoded: Option<&'r [u8]>,
    ) -> Plan<'a, 'r> {
        Self::plan_for(self.engine.commands.find(request), request, encoded)
    }

    #[inline(always)]
    pub(crate) fn plan_for<'r>(
        command: Option<&'a Command>,
        request: &'r [&'r [u8]],
        encoded: Option<&'r [u8]>,
    ) -> Plan<'a, 'r> {
        let first_key = command.and_then(|command| request.get(command.first_key?));
        Plan {
            request,
            encoded,
            command,
            first_key: first_key.map(|key| Located::new(key, key_slot(key))),
            other_keys: (0, 0),
        }
    }

    /// As [`Self::dispatch`], for a request of a batch, which may be empty. `next` is the command
    /// of the request after it.
    #[inline(always)]
    pub(crate) fn dispatch_before(&mut self, plan: &Plan<'a, '_>, next: Option<&Command>) -> bool {
        let (Some(command), Some(first_key)) = (plan.command, &plan.first_key) else {
            self.end_run(&[]);
            return plan.request.is_empty() || self.dispatch(plan);
        };
        if !self.is_routine(command, plan.request, first_key) {
            self.end_run(&[]);
            return self.dispatch(plan);
        }
        self.reply_start = self.reply.bytes.len();
        let running = Running {
            first_key: *first_key,
            only_slot: Some(first_key.slot),
            ..Running::default()
        };
        if let Err(error) = self.run_handler(command, plan, running) {
            self.db.counters.commands[command.id].failed.add(1);
            self.reply_error(&error);
        }
        self.observe_in_run(command, plan, next.filter(|_| self.db.ready.is_empty()));
        self.end_command();
        true
    }

    /// Runs a client's request and writes its reply. False if it stalled, and has not run.
    #[inline]
    pub(crate) fn dispatch(&mut self, plan: &Plan<'a, '_>) -> bool {
        if self.engine.conditions().contains(Conditions::METERED) {
            return self.dispatch_metered(plan);
        }
        self.dispatch_unmetered(plan)
    }

    #[inline]
    fn dispatch_unmetered(&mut self, plan: &Plan<'a, '_>) -> bool {
        if self.engine.commands.has_renames() && self.session.login.is_some() {
            self.dispatch_renamed(plan)
        } else {
            self.dispatch_named(plan)
        }
    }

    #[inline(never)]
    fn dispatch_named(&mut self, plan: &Plan<'a, '_>) -> bool {
        self.reply_start = self.reply.bytes.len();
        let result = match self.prepare(plan) {
            Ok((command, running)) if self.session.mode.is_empty() => {
                self.invoke(command, plan, running)
            }
            Ok((command, running)) => self.submit_in_mode(command, plan, running),
            Err(_) if self.is_web_request(plan) => Ok(()),
            Err(error) => self.reject_request(plan, error),
        };
        match result {
            Ok(()) => {}
            Err(Error::Stalled) => {
                // A transaction that is suspended may have written.
                self.end_command();
                return false;
            }
            Err(error) => self.reply_error(&error),
        }
        self.end_command();
        if !self.session.mode.is_empty() {
            self.conclude_in_mode(plan.command);
        }
        true
    }

    /// The command's duration counts from `last_tick`, which it moves on.
    pub(crate) fn call_planned(&mut self, plan: &Plan<'a, '_>) -> Result {
        self.depth += 1;
        let result = match self.prepare(plan) {
            Ok((command, running)) => {
                let outer = (self.db.running, self.command);
                let result = self.invoke_in_mode(command, plan, running);
                (self.db.running, self.command) = outer;
                result
            }
            Err(error) => Err(self.reject(plan, error)),
        };
        self.depth -= 1;
        result
    }

    /// Runs a blocked command again, whose slots are locked. It writes no reply if it blocks again.
    pub(crate) fn run_blocked(&mut self, request: &[&[u8]]) {
        let plan = self.plan(request, None);
        let command = plan.command.expect("a blocked command is known");
        let mut footprint = Footprint::default();
        footprint.add_command(command, request, self.engine);
        let waker = (self.db.id(), self.db.origin, self.db.author, self.command);
        (self.db.origin, self.db.author) = (self.session.origin, self.session.client.id);
        self.db.select(self.session.db);
        let running =
            Running { first_key: plan.first_key.unwrap_or_default(), ..Running::default() };
        self.engine.refresh_login(self.session);
        let result = self
            .authorize(command, request)
            .and_then(|()| self.admit(command, &footprint.slots))
            .and_then(|()| self.admit_keys(&footprint.slots, &[(command, request)]))
            .and_then(|()| self.run_handler(command, &plan, running));
        match result {
            Err(error @ Error::Reply(_)) => self.reply.error(error.text()),
            Err(Error::Stalled) => self.retry_blocked_soon(),
            Ok(()) if self.session.mode.contains(Mode::TRACKING) => {
                self.track_reads(command, request)
            }
            _ => {}
        }
        if !self.reply.bytes.is_empty() {
            self.observe_served(command, request);
        }
        self.db.records.end_unit();
        self.db.select(waker.0);
        (_, self.db.origin, self.db.author, self.command) = waker;
    }

    /// Closes a top-level command: its records become one unit, and blocked clients are served.
    #[inline]
    pub(crate) fn end_command(&mut self) {
        self.db.running.forget_keys();
        self.db.records.end_unit();
        if !self.db.ready.is_empty() {
            self.serve_ready_keys();
            self.db.running.forget_keys();
        }
    }

    /// Checks a request, and locks what it needs.
    #[inline]
    fn prepare(&mut self, plan: &Plan<'a, '_>) -> Result<(&'a Command, Running)> {
        let command = plan.command.ok_or_else(|| self.engine.commands.unknown(plan.request))?;
        if !command.spec.arity.allows(plan.request.len()) {
            return Err(Error::arity(&command.name));
        }
        if self.session.mode.intersects(Mode::GUARDED) {
            self.authorize(command, plan.request)?;
        }
        self.admit_beside_scripts(command)?;
        let mut running =
            Running { first_key: plan.first_key.unwrap_or_default(), ..Running::default() };
        let slot = running.first_key.slot;
        // A nested command must give up no lock, and does not if it has its slot already.
        if command.single_key && (self.depth == 0 || self.db.locks.find(slot).is_some()) {
            self.db.acquire_slot(slot)?;
            self.admit(command, &[slot])?;
            self.admit_keys(&[slot], &[(command, plan.request)])?;
            running.only_slot = Some(slot);
        } else {
            running.other_keys = plan.other_keys;
            running.only_slot = self.prepare_footprint(command, plan)?;
        }
        Ok((command, running))
    }

    /// Returns the slot of the command's keys, if there is exactly one.
    #[inline(never)]
    fn prepare_footprint(&mut self, command: &Command, plan: &Plan<'a, '_>) -> Result<Option<u16>> {
        let (mut footprint, other_keys) = (Footprint::default(), self.db.planned(plan.other_keys));
        match plan.first_key {
            Some(key) if command.has_one_key(plan.request) || !other_keys.is_empty() => {
                std::iter::once(&key)
                    .chain(other_keys)
                    .for_each(|key| footprint.add_slot(key.slot));
            }
            _ => footprint.add_command(command, plan.request, self.engine),
        }
        let needs_gate =
            !command.spec.flags.contains(Flags::ALLOW_BUSY) || !footprint.slots.is_empty();
        if self.depth > 0 {
            self.admit(command, &footprint.slots)?;
            self.db.extend_locks(&footprint)?;
        } else {
            if needs_gate {
                self.db.acquire(&footprint)?;
            }
            self.admit(command, &footprint.slots)?;
        }
        self.admit_keys(&footprint.slots, &[(command, plan.request)])?;
        Ok(match footprint.slots[..] {
            [slot] if !footprint.whole_keyspace => Some(slot),
            _ => None,
        })
    }

    /// As [`Self::reject`], for a client's request. A suspended EXEC was accepted before, so it goes on.
    #[cold]
    fn reject_request(&mut self, plan: &Plan<'a, '_>, error: Error) -> Result {
        if self.session.is_transaction_suspended() {
            return self.execute_transaction();
        }
        Err(self.reject(plan, error))
    }

    #[cold]
    fn reject(&mut self, plan: &Plan<'a, '_>, error: Error) -> Error {
        if error == Error::Stalled {
            return error;
        }
        if let Some(command) = plan.command {
            self.db.counters.commands[command.id].rejected.add(1);
        }
        if self.depth > 0 { error } else { self.refuse_in_transaction(plan.command, error) }
    }

    /// A web page can make a browser send requests to this port, with commands in their body.
    /// Such a connection is closed at its first line, or at its `Host:` header.
    #[cold]
    fn is_web_request(&mut self, plan: &Plan<'a, '_>) -> bool {
        let is_named = |name: &str| plan.request[0].eq_ignore_ascii_case(name.as_bytes());
        let found =
            self.session.origin == Origin::Client && (is_named("post") || is_named("host:"));
        if found {
            let client = &self.session.client;
            tracing::warn!(client = client.endpoints.remote, "Closing a client that speaks HTTP");
            client.close();
            self.session.closing = true;
        }
        found
    }

    #[inline]
    fn invoke(&mut self, command: &'a Command, plan: &Plan<'a, '_>, running: Running) -> Result {
        let result = self.run_handler(command, plan, running);
        if !matches!(result, Err(Error::Stalled)) {
            self.observe(command, plan.request, result.is_err());
        }
        result
    }

    #[inline(always)]
    fn run_handler(
        &mut self,
        command: &'a Command,
        plan: &Plan<'a, '_>,
        running: Running,
    ) -> Result {
        let is_write = command.spec.flags.contains(Flags::WRITE);
        (self.command, self.db.running) = (Some(command), Running { is_write, ..running });
        let (reply_start, db) = (self.reply.bytes.len(), self.db.id());
        let result = (command.spec.handler)(self, Args::new(plan.request, command.words));
        let Running { changed, logged_effects, .. } = self.db.running;
        if changed && !logged_effects && self.db.logs() {
            match plan.encoded {
                Some(encoded) => self.db.log_encoded(db, encoded, !self.is_nested()),
                None => self.db.records.push(db, plan.request),
            }
        }
        self.db.wrote |= changed | logged_effects;
        if result.is_err() {
            self.reply.bytes.truncate(reply_start);
        }
        result
    }
}
