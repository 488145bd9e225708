//! Counters that each thread keeps for itself, and that INFO adds up.

mod histogram;
mod redaction;
mod slots;
mod slowlog;
mod spikes;

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use histogram::Buckets;
pub use histogram::Histogram;
use parking_lot::Mutex;
pub(crate) use redaction::shown_arguments;
pub use slots::{SlotUse, SlotUses};
pub use slowlog::{SlowCommand, Slowlog, SlowlogSettings};
use smallvec::SmallVec;
pub use spikes::{Spike, SpikeHistory, Spikes};
use thread_local::ThreadLocal;

/// Scripts can make up error codes without end.
const MAX_ERROR_CODES: usize = 128;

/// Only one thread adds to a counter, so adding needs no locked instruction.
#[derive(Default)]
pub struct Counter {
    total: AtomicU64,
    /// The total at the latest reset, which any thread may make.
    base: AtomicU64,
}

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.total.store(self.total.load(Relaxed).wrapping_add(amount), Relaxed);
    }

    pub fn get(&self) -> u64 {
        let base = self.base.load(Relaxed);
        self.total.load(Relaxed).saturating_sub(base)
    }

    fn reset(&self) {
        self.base.store(self.total.load(Relaxed), Relaxed);
    }
}

#[derive(Default)]
#[repr(C, align(64))] // what every call touches is in one cache line
pub struct CommandCounters {
    pub calls: Counter,
    /// In the units of [`Stats::ticks`].
    pub ticks: Counter,
    durations: OnceLock<Box<Buckets>>,
    pub failed: Counter,
    pub rejected: Counter,
}

impl CommandCounters {
    #[inline]
    pub(crate) fn record_durations(&self, ticks: u64, calls: u64) {
        self.durations.get_or_init(Box::default).record(ticks, calls);
    }

    fn reset(&self) {
        if self.calls.get() + self.rejected.get() + self.ticks.get() + self.failed.get() == 0 {
            return;
        }
        [&self.calls, &self.ticks, &self.failed, &self.rejected]
            .into_iter()
            .for_each(Counter::reset);
        self.durations.get().inspect(|buckets| buckets.reset());
    }
}

macro_rules! counters {
    ($($name:ident),+ $(,)?) => {
        #[derive(Default)]
        #[repr(align(64))]
        pub struct Counters {
            /// Saving goes by this one, so it is never reset.
            pub changes: Counter,
            $(pub $name: Counter,)+
            /// By [`Command::id`](crate::Command::id).
            pub commands: Box<[CommandCounters]>,
        }

        impl Counters {
            fn reset(&self) {
                $(self.$name.reset();)+
                self.commands.iter().for_each(CommandCounters::reset);
            }
        }
    };
}

counters! {
    hits,
    misses,
    expired_keys,
    expired_fields,
    error_replies,
    input_bytes,
    output_bytes,
    reads,
    connections,
    rejected_connections,
    denied_logins,
    denied_commands,
    denied_keys,
    denied_channels,
    input_limit_disconnections,
    output_limit_disconnections,
    evicted_keys,
    evicted_clients,
    evicted_scripts,
}

/// Adds up counters, without looking for the threads again for each.
pub struct Totals<'a> {
    stats: &'a Stats,
    threads: SmallVec<&'a Counters, 8>,
}

impl Totals<'_> {
    pub fn of(&self, counter: impl Fn(&Counters) -> &Counter) -> u64 {
        self.threads.iter().map(|counters| counter(counters).get()).sum()
    }

    /// Of all commands.
    pub fn calls(&self) -> u64 {
        self.threads
            .iter()
            .map(|all| all.commands.iter().map(|one| one.calls.get()).sum::<u64>())
            .sum()
    }

    /// How long the calls of a command took.
    pub fn histogram(&self, command: usize) -> Histogram {
        let threads = self.threads.iter().filter_map(|all| all.commands[command].durations.get());
        Histogram::sum(threads.map(AsRef::as_ref), |ticks| self.stats.nanos(ticks))
    }
}

pub struct Stats {
    pub slowlog: Slowlog,
    pub spikes: Spikes,
    pub slots: SlotUses,
    threads: ThreadLocal<Counters>,
    commands: usize,
    timer: quanta::Clock,
    errors: Mutex<BTreeMap<String, u64>>,
}

impl Stats {
    pub(crate) fn new(commands: usize) -> Self {
        Self {
            slowlog: Slowlog::default(),
            spikes: Spikes::default(),
            slots: SlotUses::default(),
            threads: ThreadLocal::new(),
            commands,
            timer: quanta::Clock::new(),
            errors: Mutex::default(),
        }
    }

    /// The calling thread's counters.
    #[inline]
    pub fn local(&self) -> &Counters {
        self.threads.get_or(|| Counters {
            commands: (0..self.commands).map(|_| CommandCounters::default()).collect(),
            ..Counters::default()
        })
    }

    pub fn total(&self, counter: impl Fn(&Counters) -> &Counter) -> u64 {
        self.totals().of(counter)
    }

    pub fn totals(&self) -> Totals<'_> {
        Totals { stats: self, threads: self.threads.iter().collect() }
    }

    pub fn reset(&self) {
        self.threads.iter().for_each(Counters::reset);
        self.errors.lock().clear();
        self.slots.reset(|_| true);
    }

    /// Counts an error reply under its first word.
    #[cold]
    pub fn count_error(&self, text: &[u8]) {
        self.local().error_replies.add(1);
        let end = text.iter().take(32).position(|&byte| byte == b' ');
        let code = String::from_utf8_lossy(end.map_or(b"ERR", |end| &text[..end]));
        let mut errors = self.errors.lock();
        if let Some(count) = errors.get_mut(&*code) {
            *count += 1;
        } else if errors.len() < MAX_ERROR_CODES {
            errors.insert(code.into_owned(), 1);
        }
    }

    pub fn errors(&self) -> BTreeMap<String, u64> {
        self.errors.lock().clone()
    }

    /// The processor's own clock, which is cheaper to read than the system's.
    #[inline]
    pub fn ticks(&self) -> u64 {
        self.timer.raw()
    }

    #[inline]
    pub fn nanos(&self, ticks: u64) -> u64 {
        self.timer.delta_as_nanos(0, ticks)
    }

    /// A little less than `micros`, in ticks.
    pub(crate) fn ticks_under(&self, micros: u64) -> u64 {
        let ticks_per_micro = (1 << 30) * 1000 / self.nanos(1 << 30).max(1);
        micros.saturating_mul(ticks_per_micro)
    }
}
