//! Carries out a node's duty: it changes the role, and starts and stops the link to a primary.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use keelkv_engine::{Conditions, Engine, Journal, Role};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::primary::{Failover, Followers};
use crate::replica::Upstream;
use crate::{Duty, Ledger, LinkState, Log, Member, Report, Settings, Storage};

pub struct Replication {
    pub(crate) engine: Arc<Engine>,
    pub log: Arc<Log>,
    pub followers: Followers,
    pub failover: Failover,
    pub(crate) storage: OnceLock<Arc<Storage>>,
    pub(crate) member: Mutex<Option<Member>>,
    /// The latest duty, with its number.
    pub(crate) wanted: watch::Sender<(u64, Duty)>,
    in_force: watch::Sender<(u64, Duty)>,
    pub(crate) link: watch::Sender<LinkStatus>,
    settings: Mutex<Arc<Settings>>,
    /// A node that has never had another copy keeps no backlog.
    keeps_backlog: AtomicBool,
    changed: watch::Sender<()>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct LinkStatus {
    pub state: LinkState,
    pub last_heard: Option<Instant>,
    /// When a link that had been streaming broke.
    pub down_since: Option<Instant>,
    /// Attempts to connect that have failed since the duty began.
    pub failures: u64,
}

impl Replication {
    pub fn new(engine: Arc<Engine>, log: Arc<Log>, settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            engine,
            log,
            followers: Followers::default(),
            failover: Failover::default(),
            storage: OnceLock::new(),
            member: Mutex::new(None),
            wanted: watch::Sender::new((0, Duty::STANDALONE)),
            in_force: watch::Sender::new((0, Duty::STANDALONE)),
            link: watch::Sender::default(),
            settings: Mutex::new(Arc::new(settings)),
            keeps_backlog: AtomicBool::new(false),
            changed: watch::Sender::default(),
        })
    }

    /// Starts to carry out duties, once the node's files are loaded. Call it on the workers' runtime.
    pub fn start(self: &Arc<Self>, storage: Arc<Storage>) {
        self.storage.get_or_init(|| storage);
        if self.log.head() > 0 {
            self.keep_backlog(); // replicas from before the restart may want to continue
        }
        tokio::spawn(self.clone().supervise());
        tokio::spawn(self.clone().tend_followers());
    }

    /// Names this node in the links between members of a cluster.
    pub fn set_member(&self, member: Member) {
        *self.member.lock() = Some(member);
    }

    /// Sets the duty, and returns its number. This never waits, so any thread may call it. A
    /// primary stops committing, or changes whom it waits for, before it returns.
    pub fn direct(&self, duty: Duty) -> u64 {
        let mut number = 0;
        self.wanted.send_modify(|wanted| {
            match &duty {
                Duty::Lead { awaited, .. } if wanted.1.continues_as(&duty) => {
                    self.update_ledger(|ledger| ledger.set_awaited(awaited.clone()));
                }
                // Outside a cluster nobody takes over meanwhile, so running commands may finish.
                Duty::ReplicaOf { .. } => {}
                _ => self.update_ledger(|ledger| ledger.fence(self.log.head())),
            }
            number = wanted.0 + 1;
            *wanted = (number, duty);
        });
        number
    }

    /// Waits until the duty with this number, or a later one, is in force.
    pub async fn in_force(&self, number: u64) {
        self.in_force.subscribe().wait_for(|(current, _)| *current >= number).await.ok();
    }

    /// The latest duty, in force or not.
    pub fn duty(&self) -> Duty {
        self.wanted.borrow().1.clone()
    }

    /// The reign in which this node is the primary, once that is in force.
    pub(crate) fn reign(&self) -> Option<u64> {
        let (wanted, in_force) = (self.duty(), self.in_force.borrow().1.clone());
        match in_force {
            Duty::Lead { reign, .. } if in_force.continues_as(&wanted) => Some(reign),
            _ => None,
        }
    }

    /// Replies that looked at data may be sent until this time on [`crate::boot_millis`];
    /// `u64::MAX` if they need no lease.
    pub fn set_lease(&self, until_ms: u64) {
        self.log.commit.update(|ledger| ledger.set_lease(until_ms));
    }

    pub fn link(&self) -> LinkStatus {
        *self.link.borrow()
    }

    pub fn report(&self) -> Report {
        let directive = self.in_force.borrow().0;
        let (position, storage) = (self.log.position(), self.storage.get());
        Report {
            directive,
            position,
            has_data: !self.engine.is_empty(),
            integrity: storage.map(|storage| storage.get_integrity()).unwrap_or_default(),
            committed: self.log.commit.read(Ledger::committed).min(position.offset),
            replicas: self.followers.reports(),
            link: self.link().state,
            sick: storage.is_some_and(|storage| storage.is_sick()),
        }
    }

    /// Signals a change of the duty in force or of a link, but not of an offset. For those, wait
    /// with `log.commit.until`.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.lock().clone()
    }

    pub fn set_settings(&self, settings: Settings) {
        *self.settings.lock() = Arc::new(settings);
        if self.has_backlog() {
            self.keep_backlog();
        }
        self.update_ledger(|_| {});
    }

    pub fn has_backlog(&self) -> bool {
        self.keeps_backlog.load(Relaxed)
    }

    pub(crate) fn keep_backlog(&self) {
        self.keeps_backlog.store(true, Relaxed);
        self.log.set_backlog_bytes(self.settings().backlog_bytes);
    }

    pub(crate) fn announce_change(&self) {
        self.update_ledger(|_| {});
        self.changed.send_replace(());
    }

    /// Updates the ledger, and with it whether there are enough replicas to accept writes.
    pub(crate) fn update_ledger(&self, update: impl FnOnce(&mut Ledger)) {
        let settings = self.settings();
        let (required, good) = match settings.synchronous {
            true => (settings.min_replicas, usize::MAX),
            false if settings.max_lag.is_zero() => (0, usize::MAX),
            false => (0, self.followers.good(settings.max_lag)),
        };
        self.log.commit.update(|ledger| {
            ledger.set_required(required, self.log.head());
            update(ledger);
            let too_few =
                ledger.is_leading() && (ledger.is_short() || good < settings.min_replicas);
            self.engine.set_condition(Conditions::TOO_FEW_REPLICAS, too_few);
        });
    }

    async fn supervise(self: Arc<Self>) {
        let mut wanted = self.wanted.subscribe();
        let (mut current, mut upstream) = (None::<Duty>, None::<Upstream>);
        loop {
            let (number, duty) = wanted.borrow_and_update().clone();
            let leads = matches!(duty, Duty::Lead { .. });
            // A fence that was lifted before it got here has still ended the reign.
            let interrupted = leads && !self.log.commit.read(Ledger::is_leading);
            if interrupted || !current.as_ref().is_some_and(|current| current.continues_as(&duty)) {
                if let Some(upstream) = upstream.take() {
                    upstream.stop().await;
                }
                self.followers.disconnect_all();
                self.link.send_replace(LinkStatus::default());
                let (this, next) = (self.clone(), duty.clone());
                spawn_blocking(move || this.take_role(&next)).await.ok();
                upstream = (!leads && duty != Duty::Fenced)
                    .then(|| Upstream::start(self.clone(), duty.clone()));
            }
            self.in_force.send_replace((number, duty.clone()));
            current = Some(duty);
            self.announce_change();
            wanted.changed().await.expect("the sender is a field of self");
        }
    }

    fn take_role(&self, duty: &Duty) {
        self.engine.set_condition(Conditions::STALE, !matches!(duty, Duty::Lead { .. }));
        let Duty::Lead { reign, .. } = *duty else {
            return self.engine.set_role(Role::Replica, |_| {
                self.update_ledger(|ledger| ledger.fence(self.log.head()))
            });
        };
        self.storage.get().inspect(|storage| storage.enable_high_water_mark());
        self.engine.set_role(Role::Primary, |term| {
            // Holding the latest duty keeps a newer fence from being undone.
            if let Duty::Lead { reign: wanted, awaited } = &self.wanted.borrow().1
                && *wanted == reign
            {
                self.storage.get().inspect(|storage| storage.accept_unlogged_data());
                self.log.begin_reign(reign);
                self.update_ledger(|ledger| ledger.lead(term, awaited.clone(), self.log.head()));
            }
        });
    }

    async fn tend_followers(self: Arc<Self>) {
        let mut last_ping = Instant::now();
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            let settings = self.settings();
            if settings.min_replicas > 0 {
                self.update_ledger(|_| {});
            }
            // Members have the bus to tell them that their primary lives.
            if last_ping.elapsed() >= settings.ping_period {
                last_ping = Instant::now();
                if self.followers.reports().iter().any(|replica| replica.member.is_none()) {
                    self.append_note(&["PING"]);
                }
            }
        }
    }

    /// Adds a command for the replicas to the log, if this node may write to it.
    pub(crate) fn append_note(&self, command: &[&str]) {
        let mut note = Vec::new();
        keelkv_wire::encode_command(&mut note, command);
        self.log.commit.read(|ledger| {
            if ledger.is_leading() && !self.engine.conditions().contains(Conditions::HANDING_OVER) {
                self.log.append_note(&note);
            }
        });
    }
}
