//! The thread that saves and rewrites in the background, and switches the AOF on and off.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, thread};

use keelkv_engine::{Conditions, Engine};
use keelkv_types::UnixMs;

use super::{Files, Fsync, Policy, Storage};
use crate::Ledger;

const TICK: Duration = Duration::from_millis(100);
/// The pause after a failure doubles from one tick up to this.
const MAX_PAUSE: Duration = Duration::from_secs(5);

/// The saves, or the rewrites, that run in the background.
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub is_requested: bool,
    pub running_since: Option<Instant>,
    pub last_duration: Option<Duration>,
    pub started: u64,
    /// Since the last success.
    pub failures: u32,
    retry_at: Option<Instant>,
}

impl Job {
    fn may_retry(&self) -> bool {
        self.retry_at.is_none_or(|time| time <= Instant::now())
    }
}

#[derive(Clone, Debug)]
pub struct Status {
    pub policy: Policy,
    pub save: Job,
    pub rewrite: Job,
    pub saved_at: UnixMs,
    /// The engine's count of changes, as of the last dump or load.
    pub(super) saved_changes: u64,
    pub loaded_keys: u64,
    /// The AOF's size after the last rewrite or load.
    pub aof_base_bytes: u64,
}

impl Status {
    pub(super) fn new(policy: Policy, engine: &Engine) -> Self {
        let (save, rewrite, saved_at) = (Job::default(), Job::default(), engine.clock.now());
        Self {
            policy,
            save,
            rewrite,
            saved_at,
            saved_changes: 0,
            loaded_keys: 0,
            aof_base_bytes: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Task {
    Save,
    Rewrite,
}

impl Task {
    fn job(self, status: &mut Status) -> &mut Job {
        match self {
            Self::Save => &mut status.save,
            Self::Rewrite => &mut status.rewrite,
        }
    }
}

impl Storage {
    pub fn status(&self) -> Status {
        self.status.lock().clone()
    }

    pub fn unsaved_changes(&self) -> u64 {
        self.changes().saturating_sub(self.status.lock().saved_changes)
    }

    /// None of these three waits, so a command may call them.
    pub fn set_policy(&self, policy: Policy) {
        let mut status = self.status.lock();
        // Syncing less has to wait until the note for the next start no longer promises it.
        if policy.fsync == Fsync::Always {
            self.shared.fsync.store(policy.fsync.into());
        }
        status.policy = policy;
        self.judge_saves(&status);
        self.wake_keeper();
    }

    pub fn request_save(&self) {
        self.status.lock().save.is_requested = true;
        self.wake_keeper();
    }

    pub fn request_rewrite(&self) {
        self.status.lock().rewrite.is_requested = true;
        self.wake_keeper();
    }

    pub(super) fn policy(&self) -> Policy {
        self.status.lock().policy.clone()
    }

    pub(super) fn changes(&self) -> u64 {
        self.shared.engine.stats.total(|counters| &counters.changes)
    }

    pub(super) fn note_saved(&self, changes: u64) {
        let mut status = self.status.lock();
        (status.saved_at, status.saved_changes) = (self.shared.engine.clock.now(), changes);
        (status.save.failures, status.save.retry_at) = (0, None);
        self.judge_saves(&status);
    }

    pub(super) fn start_keeper(self: &Arc<Self>) -> io::Result<()> {
        let storage = Arc::downgrade(self);
        let keeper = thread::Builder::new().name("keeper".into()).spawn(move || {
            while let Some(pause) = storage.upgrade().and_then(|storage| storage.tend()) {
                thread::park_timeout(pause);
            }
        })?;
        self.keeper.get_or_init(|| keeper.thread().clone());
        Ok(())
    }

    /// Returns how long to rest, or `None` once the files are closed.
    fn tend(&self) -> Option<Duration> {
        let mut files = self.files.lock();
        if self.is_closed.load(Relaxed) {
            return None;
        }
        if self.is_damaged() {
            return Some(TICK);
        }
        let is_awaited = self.shared.log.commit.read(Ledger::disk).is_some();
        let adjusted = match self.policy().aof {
            true if files.aof_lock.is_some() => self.apply_fsync_policy(),
            false if is_awaited => self.switch_aof_off(&files),
            _ => Ok(()),
        };
        let task = self.begin_task();
        if let Some(task) = task {
            self.run(task, &mut files);
        }
        Some(match adjusted {
            _ if task.is_some() && self.urgent.load(Relaxed) == 0 => Duration::ZERO,
            Ok(()) => TICK,
            Err(error) => {
                tracing::error!(%error, "Cannot change the AOF's state");
                10 * TICK
            }
        })
    }

    fn begin_task(&self) -> Option<Task> {
        let (changes, now) = (self.unsaved_changes(), self.shared.engine.clock.now());
        let mut status = self.status.lock();
        let Status { policy, save, rewrite, .. } = &*status;
        let is_passed = |&[seconds, needed]: &[u64; 2]| {
            changes >= needed && (now - status.saved_at).max(0) as u64 / 1000 >= seconds
        };
        let growth_percent =
            (self.aof_bytes() * 100 / status.aof_base_bytes.max(1)).saturating_sub(100);
        let has_grown = self.aof_bytes() > policy.rewrite_min_bytes
            && (1..=growth_percent).contains(&policy.rewrite_growth_percent);
        // Writes are refused after a failed save, so no schedule would call for the next one.
        let is_due = policy.schedule.iter().any(is_passed)
            || save.failures > 0 && !policy.schedule.is_empty();
        let wanted = [
            (Task::Rewrite, policy.aof && self.synced_offset().is_none() && rewrite.may_retry()),
            (Task::Save, save.is_requested),
            (Task::Rewrite, rewrite.is_requested),
            (Task::Save, is_due && save.may_retry()),
            (Task::Rewrite, policy.aof && has_grown && rewrite.may_retry()),
        ];
        let (task, _) =
            wanted.into_iter().find(|&(_, wanted)| wanted && self.urgent.load(Relaxed) == 0)?;
        let job = task.job(&mut status);
        (job.is_requested, job.running_since, job.started) =
            (false, Some(Instant::now()), job.started + 1);
        Some(task)
    }

    fn run(&self, task: Task, files: &mut Files) {
        let had_aof = self.policy().aof;
        let give_way = || {
            self.urgent.load(Relaxed) > 0
                || self.is_closed.load(Relaxed)
                || task == Task::Rewrite && had_aof && !self.status.lock().policy.aof
        };
        let result = match task {
            Task::Save => self.save_with(files, &give_way),
            Task::Rewrite => {
                self.rewrite_with(files, &give_way).and_then(|()| match self.policy().aof {
                    true => self.apply_fsync_policy(),
                    false => self.switch_aof_off(files),
                })
            }
        };
        let mut status = self.status.lock();
        let job = task.job(&mut status);
        job.last_duration = job.running_since.take().map(|since| since.elapsed());
        match result {
            Ok(()) => {
                (job.failures, job.retry_at) = (0, None);
                tracing::info!(took = ?job.last_duration.unwrap_or_default(), "{task:?} in the background finished");
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                job.failures += 1;
                job.retry_at =
                    Some(Instant::now() + MAX_PAUSE.min(TICK * (1 << job.failures.min(8))));
                tracing::error!(%error, "{task:?} in the background failed");
            }
        }
        self.judge_saves(&status);
    }

    fn judge_saves(&self, status: &Status) {
        let matters =
            status.policy.refuse_writes_after_failed_save && !status.policy.schedule.is_empty();
        self.shared
            .engine
            .set_condition(Conditions::SAVE_FAILING, matters && status.save.failures > 0);
    }
}
