//! What is recorded about a command once it has run.
//!
//! Most commands only add to their counters. Everything else is behind one comparison of the
//! command's duration with a threshold, which is 0 while something wants to see every command.

use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use super::Plan;
use crate::spec::Flags;
use crate::{Command, Conditions, Ctx, Engine};

/// After a command that took this long, the batch reads the time again.
const STALE_CLOCK_MICROS: u64 = 100;
/// A request and reply under this size are small.
const SMALL_BYTES: usize = 2048;
/// With a lower threshold for the slow log, every command is timed by itself.
const MIN_THRESHOLD_FOR_RUNS_MICROS: u64 = 1000;

impl Engine {
    /// Works out the threshold again, after a change of settings or monitors.
    pub(crate) fn refresh_attention(&self) {
        let _one_at_a_time = self.refreshing_attention.lock();
        let slow = self.settings.load().slowlog.threshold_micros.unwrap_or(u64::MAX);
        let monitored = self.conditions().contains(Conditions::MONITORED);
        let micros = if monitored { 0 } else { slow.min(STALE_CLOCK_MICROS) };
        self.times_runs.store(!monitored && slow >= MIN_THRESHOLD_FOR_RUNS_MICROS, Relaxed);
        self.attention_ticks.store(self.stats.ticks_under(micros), Relaxed);
    }
}

impl Ctx<'_> {
    pub(super) fn observe(&mut self, command: &Command, request: &[&[u8]], failed: bool) {
        self.db.counters.commands[command.id].failed.add(failed.into());
        self.observe_calls(command, request, 1);
    }

    /// Reading the clock would add a tenth to a quick command's cost, so a pipeline's run of
    /// small calls of one such command is timed as a whole, and each counts with the mean.
    #[inline(always)]
    pub(super) fn observe_in_run(
        &mut self,
        command: &Command,
        plan: &Plan<'_, '_>,
        next: Option<&Command>,
    ) {
        self.untimed += 1;
        let bytes = plan.encoded.map_or(SMALL_BYTES, <[u8]>::len) + self.reply.bytes.len()
            - self.reply_start;
        let goes_on =
            next.is_some_and(|next| ptr::eq(next, command)) && command.quick && bytes < SMALL_BYTES;
        if !goes_on || !self.engine.times_runs.load(Relaxed) {
            self.end_run(plan.request);
        }
    }

    /// Errands are quick, so a run of them is timed as a whole too.
    #[inline(always)]
    pub(super) fn observe_errand(&mut self, request: &[&[u8]]) {
        self.untimed += 1;
        if !self.engine.times_runs.load(Relaxed) || !self.db.ready.is_empty() {
            self.end_run(request);
        }
    }

    /// `request` is the run's last, which takes the blame if it was slow. It is empty if that is
    /// known to have been small.
    #[inline(always)]
    pub(crate) fn end_run(&mut self, request: &[&[u8]]) {
        if self.untimed > 0 {
            let calls = mem::take(&mut self.untimed);
            self.observe_calls(self.command(), request, calls);
        }
    }

    fn observe_calls(&mut self, command: &Command, request: &[&[u8]], calls: u64) {
        let ticks = self.lap();
        let counters = &self.db.counters.commands[command.id];
        counters.calls.add(calls);
        counters.ticks.add(ticks);
        if self.db.settings.latency_tracking {
            counters.record_durations(if calls == 1 { ticks } else { ticks / calls }, calls);
        }
        let notable = ticks >= self.engine.attention_ticks.load(Relaxed);
        if notable && !request.is_empty() {
            self.attend(command, request, ticks);
        }
    }

    /// For a blocked command that has been served. Its call was counted when it blocked.
    pub(super) fn observe_served(&mut self, command: &Command, request: &[&[u8]]) {
        let ticks = self.lap();
        self.db.counters.commands[command.id].ticks.add(ticks);
        self.note_duration(command, request, ticks);
    }

    #[inline]
    fn lap(&mut self) -> u64 {
        let now = self.engine.stats.ticks();
        now.saturating_sub(mem::replace(&mut self.last_tick, now))
    }

    #[cold]
    fn attend(&mut self, command: &Command, request: &[&[u8]], ticks: u64) {
        if !command.spec.flags.intersects(Flags::ADMIN | Flags::SKIP_MONITOR) {
            self.show_to_monitors(request);
        }
        if !self.session.is_blocked() {
            self.note_duration(command, request, ticks);
        }
        if self.depth == 0 {
            self.db.now = self.engine.clock.now();
        }
        self.lap();
    }

    fn note_duration(&self, command: &Command, request: &[&[u8]], ticks: u64) {
        if self.engine.conditions().contains(Conditions::LOADING) {
            return;
        }
        let (stats, flags) = (&self.engine.stats, command.spec.flags);
        let (micros, settings) = (stats.nanos(ticks) / 1000, &self.db.settings.slowlog);
        if settings.threshold_micros.is_some_and(|threshold| micros >= threshold)
            && !flags.contains(Flags::SKIP_SLOWLOG)
        {
            let seconds = self.engine.clock.now() / 1000;
            stats.slowlog.record(settings, &self.session.client, request, seconds, micros);
        }
        let event = if flags.contains(Flags::FAST) { "fast-command" } else { "command" };
        self.engine.note_latency(event, micros / 1000);
    }
}
