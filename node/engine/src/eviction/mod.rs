//! Keeps memory within `maxmemory`. Each batch makes room before it runs, in a bounded slice.

mod aging;
mod client_budget;
mod compaction;
mod ghosts;
mod hand;
mod policy;
mod pool;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use aging::Evicted;
use arc_swap::ArcSwapOption;
pub use client_budget::ClientBudget;
use compaction::Compaction;
pub(crate) use ghosts::Ghosts;
use keelkv_store::free;
use keelkv_wire::Reply;
use parking_lot::Mutex;
pub use policy::{Order, Policy, Victims};
use pool::Pool;

use crate::{Conditions, Db, Engine, Error, Origin, Session, memory};

/// While memory is still growing, a slice may take this many times its usual length.
const MAX_OVERTIME: u32 = 20;
/// Up to this far over the limit, a worker leaves eviction to another that is at it.
const SLACK_BYTES: usize = 256 * 1024;
/// Resident memory is looked at whenever this share of the limit has been evicted.
const CHECKS_PER_TURNOVER: usize = 128;
const MAX_UNCHECKED_BYTES: usize = 4 << 20;
/// Compaction goes round the keys this often while eviction replaces them once.
const COMPACTION_ROUNDS_PER_TURNOVER: usize = 48;
/// The writes on their way to the AOF count up to this share of the limit, and this size. More
/// than that is a slow disk's doing, and each eviction would add to it.
const COUNTED_LOG: (usize, usize) = (8, 16 << 20);
const SMALL_LIMIT_BYTES: usize = 128 << 20;

impl Error {
    pub const OUT_OF_MEMORY: Self =
        Self::new("OOM command not allowed when used memory > 'maxmemory'.");
}

#[derive(Clone, Copy, Debug, Default)]
pub struct MemorySettings {
    /// No limit if 0.
    pub limit_bytes: usize,
    /// Clients' memory does not count towards `limit_bytes`, and has its own limit.
    pub excludes_clients: bool,
    pub policy: Policy,
    pub samples: usize,
    /// How long requests wait for eviction.
    pub slice: Duration,
}

#[derive(Default)]
pub(crate) struct Eviction {
    work: Mutex<Work>,
    /// `None` until an LFU policy has had to evict.
    ghosts: ArcSwapOption<Ghosts>,
    /// What an LRU policy learns from.
    pub(crate) evicted: Evicted,
    /// What was in use when a swing last led to a look at resident memory.
    swung_to_bytes: AtomicUsize,
    /// When memory went over the limit; 0 if it is not.
    over_since: AtomicI64,
    over_millis: AtomicU64,
}

#[derive(Default)]
struct Work {
    pool: Pool,
    compaction: Compaction,
    /// How far over the limit the latest slice left memory.
    debt_bytes: usize,
    /// What has been evicted since resident memory was looked at.
    unchecked_bytes: usize,
}

impl Engine {
    /// Memory that does not count towards the limit.
    pub fn uncounted_bytes(&self) -> usize {
        self.get_uncounted_server_bytes() + self.get_uncounted_client_bytes()
    }

    /// Memory that evicting would not free, and might add to.
    fn get_uncounted_server_bytes(&self) -> usize {
        let (share, most) = COUNTED_LOG;
        let counted = match self.clients.has_replicas() {
            true => 0, // the backlog counts, and has the writes that are under way
            false => (self.settings.load().memory.limit_bytes / share).min(most),
        };
        self.journal.unread_bytes().saturating_sub(counted) + free::pending_bytes()
    }

    /// Whether the pages of a few long values would take this cache well over its limit.
    pub fn is_small_and_full(&self) -> bool {
        let limit = self.settings.load().memory.limit_bytes;
        (1..=SMALL_LIMIT_BYTES).contains(&limit) && is_near(limit)
    }

    /// Whether commands that need memory are refused.
    #[inline]
    pub fn is_out_of_memory(&self) -> bool {
        self.conditions().contains(Conditions::OUT_OF_MEMORY)
            && self.excess_bytes(self.settings.load().memory.limit_bytes) > 0
    }

    /// For how many milliseconds memory has been over the limit: now, and in all.
    pub fn millis_over_limit(&self) -> (u64, u64) {
        let since = self.eviction.over_since.load(Relaxed);
        let current = if since == 0 { 0 } else { (self.clock.now() - since).max(0) as u64 };
        (current, current + self.eviction.over_millis.load(Relaxed))
    }

    pub fn reset_millis_over_limit(&self) {
        self.eviction.over_millis.store(0, Relaxed);
    }

    /// Does a slice of the eviction or compaction that no request is there to do. True if there is
    /// more. `look` asks for a look at resident memory.
    pub fn tidy_memory(&self, look: bool) -> bool {
        let limit = self.settings.load().memory.limit_bytes;
        let (mut session, mut reply) = (Session::default(), Reply::default());
        let mut batch = self.batch(&mut session, &mut reply);
        let db = batch.db();
        db.make_room();
        let Some(mut work) = self.eviction.work.try_lock() else { return false };
        if look {
            work.compaction.check(limit);
        }
        if work.compaction.is_running() && db.try_enter() {
            work.compaction.advance(db);
        }
        let is_over = self.eviction.over_since.load(Relaxed) != 0;
        let can_evict = db.may_expire() && !self.conditions().contains(Conditions::OUT_OF_MEMORY);
        work.compaction.is_running() || (is_over && can_evict && work.debt_bytes > 0)
    }

    /// Lets a new limit apply to the rest of the batch that has set it.
    pub(crate) fn apply_memory_limit(&self, settings: &MemorySettings) {
        if settings.limit_bytes != 0 {
            memory::adapt_to_limit(settings.limit_bytes);
        }
        self.configure_client_account(settings);
        let needs_ghosts = settings.limit_bytes != 0 && settings.policy.counts_uses();
        if !needs_ghosts && self.eviction.ghosts.load().is_some() {
            self.eviction.ghosts.store(None);
        }
        let is_over = self.excess_bytes(settings.limit_bytes) > 0 && !self.is_replica();
        self.note_pressure(is_over, is_over && !self.has_victims(settings.policy));
    }

    fn excess_bytes(&self, limit: usize) -> usize {
        // Read on both sides of `used_bytes`, because a client may free or grow a buffer meanwhile.
        let client_bytes = self.get_uncounted_client_bytes();
        match memory::used_bytes().checked_sub(limit) {
            Some(excess) if limit != 0 => excess
                .saturating_sub(client_bytes.max(self.get_uncounted_client_bytes()))
                .saturating_sub(self.get_uncounted_server_bytes()),
            _ => 0,
        }
    }

    /// A snapshot or the log may let go of much at once. Nothing is evicted while that room fills
    /// again, so nothing else would notice that the new values are not taking its pages.
    fn follow_swings(&self, limit: usize) {
        let (used, last) = (memory::used_bytes(), &self.eviction.swung_to_bytes);
        if is_near(limit)
            && used.abs_diff(last.load(Relaxed)) > (limit / CHECKS_PER_TURNOVER).max(SLACK_BYTES)
            && let Some(mut work) = self.eviction.work.try_lock()
        {
            last.store(used, Relaxed);
            work.compaction.check(limit);
        }
    }

    fn key_count(&self) -> usize {
        (0..self.databases()).map(|db| self.db_size(db).keys.max(0) as usize).sum()
    }

    fn has_victims(&self, policy: Policy) -> bool {
        let mut sizes = (0..self.databases()).map(|db| self.db_size(db));
        match policy.victims {
            Victims::None => false,
            Victims::WithDeadline => sizes.any(|size| size.volatile > 0),
            Victims::All => sizes.any(|size| size.keys > 0),
        }
    }

    fn note_pressure(&self, is_over: bool, is_stuck: bool) {
        if self.conditions().contains(Conditions::OUT_OF_MEMORY) != is_stuck {
            self.set_condition(Conditions::OUT_OF_MEMORY, is_stuck);
        }
        let Eviction { over_since, over_millis, .. } = &self.eviction;
        if (over_since.load(Relaxed) != 0) != is_over {
            let now = self.clock.now();
            let since = over_since.swap(if is_over { now } else { 0 }, Relaxed);
            over_millis
                .fetch_add(if since == 0 { 0 } else { (now - since).max(0) as u64 }, Relaxed);
        }
    }
}

fn is_near(limit: usize) -> bool {
    memory::used_bytes() > limit / 4 * 3
}

impl Db<'_> {
    /// Evicts keys while memory is over the limit. The batch must not hold any slot yet.
    #[inline]
    pub(crate) fn make_room(&mut self) {
        if self.settings.memory.limit_bytes != 0 && self.origin == Origin::Client {
            self.make_room_within_limit();
        }
    }

    #[inline(never)]
    fn make_room_within_limit(&mut self) {
        let (engine, settings) = (self.engine, self.settings.memory);
        memory::publish();
        // So far the batch has allocated only its client's buffers, which are not yet charged.
        let get_excess_bytes = || {
            engine.excess_bytes(settings.limit_bytes).saturating_sub(memory::get_deferred_bytes())
        };
        if settings.policy.counts_uses() {
            self.ghosts = engine.eviction.ghosts.load_full();
        }
        let excess = get_excess_bytes();
        if excess == 0 || engine.is_replica() {
            engine.follow_swings(settings.limit_bytes);
            return engine.note_pressure(false, false);
        }
        if !engine.has_victims(settings.policy) {
            return engine.note_pressure(true, true);
        }
        let lock = &engine.eviction.work;
        let patience = settings.slice.saturating_mul(MAX_OVERTIME).min(Duration::from_millis(20));
        let waited = || (excess > SLACK_BYTES).then(|| lock.try_lock_for(patience))?;
        let Some(mut work) = lock.try_lock().or_else(waited) else { return };
        if !self.try_enter() || !self.may_expire() {
            return;
        }
        // The client's replies do not depend on these deletions, so they need not wait for them.
        let (seen, start) = (self.seen, Instant::now());
        let excess = get_excess_bytes();
        let (freed, is_stuck) = self.evict_slice(&mut work, excess, start);
        self.release_slots();
        self.seen = seen;
        work.debt_bytes = if is_stuck { 0 } else { excess.saturating_sub(freed) };
        engine.note_pressure(freed < excess, is_stuck);
        self.compact_in_step(&mut work, freed, start);
        engine.note_latency("eviction-cycle", start.elapsed().as_millis() as u64);
    }

    /// Returns the bytes freed, and whether no key was left that may go.
    ///
    /// It adds up the keys' sizes. Measuring again would count what their deletion has put in the
    /// log and in snapshots, and evict more for that.
    fn evict_slice(&mut self, work: &mut Work, excess: usize, start: Instant) -> (usize, bool) {
        let (slice, mut freed) = (self.settings.memory.slice, 0);
        for steps in 1.. {
            if freed >= excess {
                break;
            }
            let Some(bytes) = work.pool.advance(self) else { return (freed, true) };
            freed += bytes;
            let is_growing = excess.saturating_sub(freed) > work.debt_bytes;
            let allowed = slice.saturating_mul(if is_growing { MAX_OVERTIME } else { 1 });
            if steps % 64 == 0 && start.elapsed() > allowed {
                break;
            }
        }
        (freed, false)
    }

    /// Writers pay for compaction, or they would outrun it.
    fn compact_in_step(&mut self, work: &mut Work, freed: usize, start: Instant) {
        let MemorySettings { limit_bytes, slice, policy, .. } = self.settings.memory;
        work.unchecked_bytes += freed;
        if work.unchecked_bytes > (limit_bytes / CHECKS_PER_TURNOVER).min(MAX_UNCHECKED_BYTES) {
            work.unchecked_bytes = 0;
            work.compaction.check(limit_bytes);
            let (old, keys) = (self.ghosts.as_deref(), self.engine.key_count());
            self.engine.eviction.evicted.fit(keys);
            if policy.counts_uses()
                && let Some(ghosts) = Ghosts::refitted(old, keys, memory::used_bytes())
            {
                self.engine.eviction.ghosts.store(Some(Arc::new(ghosts)));
            }
        }
        if !work.compaction.is_running() {
            return;
        }
        let rounds = (freed * COMPACTION_ROUNDS_PER_TURNOVER) as f64 / limit_bytes as f64;
        let mut owed = (rounds * self.engine.key_count() as f64).ceil() as usize;
        let allowed = slice.saturating_mul(2 * MAX_OVERTIME);
        while owed > 0 && work.compaction.is_running() && start.elapsed() < allowed {
            owed = owed.saturating_sub(work.compaction.advance(self));
        }
    }
}
