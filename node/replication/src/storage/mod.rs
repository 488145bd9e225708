//! A node's files: the dump and the AOF.

mod aof;
mod choice;
mod high_water;
mod jobs;
mod keeper;
mod options;
mod retained;
mod stamp;
mod start;

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use aof::{Appender, Durability, Folder, Gauges, Shared};
use crossbeam_utils::atomic::AtomicCell;
pub use high_water::HighWaterMark;
use keelkv_engine::{Conditions, Engine, Offset};
use keelkv_persist::disk::{Disk, Lock};
pub use keeper::{Job, Status};
pub use options::{Fsync, Names, Policy};
use parking_lot::{Mutex, MutexGuard};
use stamp::Stamp;
use tokio::runtime::Handle;

use crate::{Integrity, LoadProgress, Log};

/// A write or a sync that takes this long means that the disk is stuck.
const STUCK: Duration = Duration::from_secs(30);

/// Why the data in memory is not what the log describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Damage {
    /// The files could not be loaded. They stay as they are until other data replaces them.
    Files,
    /// A transaction was applied in part. The files have the log before it.
    PartialWrite,
}

pub struct Storage {
    names: Names,
    shared: Arc<Shared>,
    /// Held for the whole of a save, a rewrite or a load, so that only one runs at a time.
    files: Mutex<Files>,
    /// How many want `files` at once. A save or a rewrite in the background gives way to them.
    urgent: AtomicUsize,
    appender: Mutex<Option<Arc<Appender>>>,
    stamp: Mutex<Stamp>,
    status: Mutex<Status>,
    integrity: AtomicCell<Integrity>,
    damage: AtomicCell<Option<Damage>>,
    /// The note for the next start. Changing it waits for the disk.
    marked: Mutex<Option<Durability>>,
    is_closed: AtomicBool,
    runtime: OnceLock<Handle>,
    keeper: OnceLock<Thread>,
    pub progress: LoadProgress,
}

#[derive(Default)]
struct Files {
    dump_lock: Option<Lock>,
    aof_lock: Option<Lock>,
}

impl Storage {
    /// Touches no file before [`Self::open`].
    pub fn new(
        engine: Arc<Engine>,
        log: Arc<Log>,
        names: Names,
        policy: Policy,
        disk: Disk,
    ) -> Arc<Self> {
        let (folder, fsync) = (Folder::new(disk, &names), Arc::new(policy.fsync).into());
        Arc::new(Self {
            names,
            status: Mutex::new(Status::new(policy, &engine)),
            shared: Arc::new(Shared {
                engine,
                log,
                folder,
                fsync,
                gauges: Gauges::default(),
                high_water_mark: OnceLock::new(),
            }),
            files: Mutex::default(),
            urgent: 0.into(),
            appender: Mutex::default(),
            stamp: Mutex::new(Stamp::first(fastrand::u64(..))),
            integrity: AtomicCell::default(),
            damage: AtomicCell::default(),
            marked: Mutex::default(),
            is_closed: false.into(),
            runtime: OnceLock::new(),
            keeper: OnceLock::new(),
            progress: LoadProgress::default(),
        })
    }

    /// Where a replica puts the image that it receives.
    pub fn incoming_path(&self) -> PathBuf {
        self.dump_path().with_added_extension(format!("incoming-{}", self.names.port))
    }

    /// Call before [`Self::open`]. Without a mark, the data is never [`Integrity::Complete`].
    pub fn set_high_water_mark(&self, mark: HighWaterMark) {
        self.shared.high_water_mark.get_or_init(|| mark);
    }

    /// Call before anything is acknowledged, and once the result of the load is on record. It blocks.
    pub(crate) fn enable_high_water_mark(&self) {
        self.shared.high_water_mark.get().inspect(|mark| mark.enable());
        self.appender().inspect(|appender| appender.update_mark());
    }

    pub fn get_integrity(&self) -> Integrity {
        if self.is_damaged() { Integrity::Damaged } else { self.integrity.load() }
    }

    /// Call when the data has changes that the log lacks. It is not saved until it is replaced.
    pub(crate) fn mark_partial_write(&self) {
        self.damage.store(Some(Damage::PartialWrite));
    }

    pub fn is_damaged(&self) -> bool {
        self.damage.load().is_some()
    }

    /// Whether the disk is full, failing or stuck, or the data is damaged.
    pub fn is_sick(&self) -> bool {
        let failing = Conditions::AOF_FAILING | Conditions::SAVE_FAILING;
        self.shared.engine.conditions().intersects(failing)
            || self.shared.gauges.stuck_for() > STUCK
            || self.is_damaged()
    }

    /// How far the AOF is safe from a power cut; `None` without one. The log's commit point
    /// signals each change.
    pub fn synced_offset(&self) -> Option<Offset> {
        let gauges = &self.shared.gauges;
        gauges.is_live.load(Relaxed).then(|| gauges.synced.load(Relaxed))
    }

    pub fn aof_bytes(&self) -> u64 {
        self.shared.gauges.bytes.load(Relaxed)
    }

    /// How often a sync took so long that writes had to wait for it.
    pub fn delayed_syncs(&self) -> u64 {
        self.shared.gauges.delayed_syncs.load(Relaxed)
    }

    /// Call when the log has got another name without a record that says so.
    pub fn note_renamed_log(&self) {
        if let Some(appender) = self.appender() {
            appender.switch(*self.stamp.lock());
        }
    }

    fn dump_path(&self) -> PathBuf {
        self.names.folder.join(&self.names.dump)
    }

    fn disk(&self) -> &Disk {
        &self.shared.folder.disk
    }

    fn appender(&self) -> Option<Arc<Appender>> {
        self.appender.lock().clone()
    }

    /// Stops the save or rewrite that is running in the background.
    fn seize_files(&self) -> MutexGuard<'_, Files> {
        self.urgent.fetch_add(1, Relaxed);
        let files = self.files.lock();
        self.urgent.fetch_sub(1, Relaxed);
        files
    }

    fn lock_dump(&self, files: &mut Files) -> io::Result<()> {
        lock(&mut files.dump_lock, self.dump_path().with_added_extension("lock"), "dbfilename")
    }

    fn lock_aof(&self, files: &mut Files) -> io::Result<()> {
        self.disk().create_folder(&self.shared.folder.path)?;
        lock(&mut files.aof_lock, self.shared.folder.own("lock"), "appendfilename")
    }

    fn wake_keeper(&self) {
        self.keeper.get().inspect(|keeper| keeper.unpark());
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.appender().inspect(|appender| appender.end());
    }
}

fn lock(held: &mut Option<Lock>, path: PathBuf, setting: &str) -> io::Result<()> {
    if held.is_none() {
        *held = Some(Lock::take(&path)?.ok_or_else(|| {
            let files = path.with_extension("");
            let advice = format!("give each node its own dir or {setting}");
            io::Error::new(
                io::ErrorKind::ResourceBusy,
                format!("another process is using {}; {advice}", files.display()),
            )
        })?);
    }
    Ok(())
}
