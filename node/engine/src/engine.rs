//! The state that all workers share.

use std::any::{Any, type_name};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;
use keelkv_store::DbId;
use keelkv_types::UnixMs;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::eviction::Eviction;
use crate::expiry::Sweep;
use crate::gate::{Gate, Regime};
use crate::keyspace::Keyspace;
use crate::push::{self, Pushes};
use crate::stats::Stats;
use crate::{Clients, CommandTable, DbSize, Journal, Routes, Settings, Term, blocking};

pub enum Clock {
    System,
    /// For tests, which move it themselves.
    Manual(AtomicI64),
}

impl Clock {
    #[inline]
    pub fn now(&self) -> UnixMs {
        (self.now_micros() / 1000) as UnixMs
    }

    #[inline]
    pub fn now_micros(&self) -> u64 {
        match self {
            Self::System => {
                SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64)
            }
            Self::Manual(now) => now.load(Relaxed) as u64 * 1000,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Primary,
    /// The data changes only by another node's log, or by this node's files.
    Replica,
}

bitflags::bitflags! {
    /// Unusual states that keep some commands from running, or give them more to do.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Conditions: u32 {
        const LOADING = 1;
        /// A replica has no link to its primary.
        const STALE = 1 << 1;
        const TOO_FEW_REPLICAS = 1 << 2;
        /// A command will hold its locks for long, so waiting for a lock is pointless.
        const SLOW_COMMAND = 1 << 3;
        /// Writes wait while this node hands over to a replica.
        const HANDING_OVER = 1 << 4;
        /// Memory is over the limit, and no key may be evicted.
        const OUT_OF_MEMORY = 1 << 12;
        /// MIGRATE is sending keys, whose slots wait.
        const SENDING_KEYS = 1 << 8;
        /// What commands cost is counted by slot.
        const METERED = 1 << 9;
        const WRITES_PAUSED = 1 << 16;
        const ALL_PAUSED = 1 << 17;
        const MONITORED = 1 << 18;
        /// Keyspace events are published.
        const NOTIFYING = 1 << 19;
        /// A client tracks keys by their prefix.
        const BROADCASTING = 1 << 20;
        /// The disk does not take the AOF's writes.
        const AOF_FAILING = 1 << 24;
        /// The latest snapshot could not be saved, and that is to stop writes.
        const SAVE_FAILING = 1 << 25;
        /// Writes wait while the process tries to end.
        const STOPPING = 1 << 26;
        /// A script, or a function, has run for longer than `busy-reply-threshold`.
        const BUSY_SCRIPT = 1 << 29;
        const BUSY_FUNCTION = 1 << 30;
    }
}

pub struct Engine {
    pub commands: CommandTable,
    pub acl: crate::acl::Acl,
    pub clients: Clients,
    pub clock: Clock,
    pub stats: Stats,
    pub pushes: Pushes,
    pub(crate) keyspace: Keyspace,
    pub(crate) gate: Gate,
    pub(crate) journal: Arc<dyn Journal>,
    pub(crate) settings: ArcSwap<Settings>,
    pub(crate) sweep: Sweep,
    pub(crate) eviction: Eviction,
    /// A command that takes this long needs more than counting.
    pub(crate) attention_ticks: AtomicU64,
    pub(crate) times_runs: AtomicBool,
    pub(crate) refreshing_attention: Mutex<()>,
    pub(crate) pause_end: Mutex<UnixMs>,
    /// The slots that MIGRATE is sending from.
    pub(crate) transits: Mutex<Vec<keelkv_wire::SlotId>>,
    cluster: bool,
    replica: AtomicBool,
    pub(crate) has_unlogged_writes: AtomicBool,
    conditions: AtomicU32,
    changed: Notify,
    services: [OnceLock<Box<dyn Any + Send + Sync>>; 16],
}

impl Engine {
    /// A primary with no keys; in a cluster, with no slots.
    pub fn new(
        commands: CommandTable,
        journal: Arc<dyn Journal>,
        clock: Clock,
        databases: DbId,
        cluster: bool,
    ) -> Self {
        let routes = cluster.then(Routes::default);
        Self {
            stats: Stats::new(commands.all().count()),
            commands,
            acl: Default::default(),
            clients: Clients::default(),
            clock,
            keyspace: Keyspace::new(databases),
            gate: Gate::new(Regime {
                role: Role::Primary,
                term: 0,
                routes,
                sinks: Default::default(),
            }),
            journal,
            settings: ArcSwap::default(),
            sweep: Sweep::default(),
            eviction: Eviction::default(),
            pushes: Pushes::default(),
            attention_ticks: AtomicU64::new(0),
            times_runs: AtomicBool::new(false),
            refreshing_attention: Mutex::new(()),
            pause_end: Mutex::new(0),
            transits: Mutex::default(),
            cluster,
            replica: AtomicBool::new(false),
            has_unlogged_writes: AtomicBool::new(false),
            conditions: AtomicU32::new(0),
            changed: Notify::new(),
            services: Default::default(),
        }
    }

    #[inline]
    pub fn is_cluster(&self) -> bool {
        self.cluster
    }

    /// For reports. A command that acts on the role asks its [`Db`](crate::Db).
    pub fn is_replica(&self) -> bool {
        self.replica.load(Acquire)
    }

    /// A cluster with one database refuses what needs more in Redis's words.
    pub fn lacks_databases(&self) -> bool {
        self.cluster && self.databases() == 1
    }

    pub fn databases(&self) -> DbId {
        self.keyspace.databases()
    }

    /// As of the batches that have ended.
    pub fn db_size(&self, db: DbId) -> DbSize {
        self.keyspace.database(db).size()
    }

    pub fn is_empty(&self) -> bool {
        (0..self.databases()).all(|db| self.db_size(db).keys == 0)
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.load_full()
    }

    pub fn set_settings(&self, settings: Settings) {
        for (condition, holds) in [
            (Conditions::NOTIFYING, !settings.key_events.is_empty()),
            (Conditions::METERED, self.cluster && settings.meters_slots),
        ] {
            if self.conditions().contains(condition) != holds {
                self.set_condition(condition, holds);
            }
        }
        self.apply_memory_limit(&settings.memory);
        self.settings.store(Arc::new(settings));
        self.refresh_attention();
    }

    #[inline]
    pub fn conditions(&self) -> Conditions {
        Conditions::from_bits_retain(self.conditions.load(Acquire))
    }

    pub fn set_condition(&self, condition: Conditions, holds: bool) {
        if holds {
            self.conditions.fetch_or(condition.bits(), Release);
        } else if self.conditions.fetch_and(!condition.bits(), Release) & condition.bits() != 0 {
            self.changed.notify_waiters();
        }
    }

    /// Waits for the running commands to end, so it must not be called from one.
    pub fn set_routes(&self, routes: Routes) {
        self.stats.slots.reset(|slot| !routes.has_copy(slot));
        self.change_regime(|regime| regime.routes = Some(routes));
    }

    /// Waits as [`Self::set_routes`] does. `at_barrier` runs before any further command,
    /// and is given the term that begins.
    pub fn set_role<T>(&self, role: Role, at_barrier: impl FnOnce(Term) -> T) -> T {
        self.change_regime(|regime| {
            regime.role = role;
            self.replica.store(role == Role::Replica, Release);
            at_barrier(regime.term)
        })
    }

    /// Returns whether a client may have written to this node as a replica since the last call. Such
    /// writes are not in the log.
    pub fn take_unlogged_writes(&self) -> bool {
        self.has_unlogged_writes.swap(false, AcqRel)
    }

    /// Runs `work` while no command is running and every write is in the log.
    pub fn barrier<T>(&self, work: impl FnOnce() -> T) -> T {
        let _gate = self.gate.take();
        work()
    }

    fn change_regime<T>(&self, change: impl FnOnce(&mut Regime) -> T) -> T {
        let mut regime = self.gate.take();
        self.journal.end_term(regime.term);
        let result = regime.change(|regime| {
            regime.term += 1;
            change(regime)
        });
        blocking::turn_away_misplaced(self, &regime);
        push::turn_away_misplaced(self, &regime);
        drop(regime);
        self.changed.notify_waiters();
        result
    }

    pub(crate) fn wake_stalled(&self) {
        self.changed.notify_waiters();
    }

    /// Waits until a request that has stalled `attempts` times is worth trying again.
    pub async fn before_retry(&self, attempts: u32) {
        let pause = Duration::from_millis(u64::from(attempts).clamp(1, 20));
        tokio::time::timeout(pause, self.changed.notified()).await.ok();
    }

    /// Gives handlers in other crates their state, which they find by its type.
    pub fn provide<T: Any + Send + Sync>(&self, service: T) {
        let free = self.services.iter().find(|place| place.get().is_none());
        assert!(
            free.is_some_and(|place| place.set(Box::new(service)).is_ok()),
            "room for a service"
        );
    }

    pub fn try_service<T: Any>(&self) -> Option<&T> {
        self.services.iter().map_while(OnceLock::get).find_map(|service| service.downcast_ref())
    }

    pub fn service<T: Any>(&self) -> &T {
        self.try_service().unwrap_or_else(|| panic!("{} is provided at start-up", type_name::<T>()))
    }
}
