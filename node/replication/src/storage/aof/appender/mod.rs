//! Copies the log into increments. A task on the workers writes, and a thread syncs.
//!
//! A new increment is written to at once, but the manifest lists it only when the one before it
//! is synced. So no write waits for the change, and the listed files never have a gap.
//!
//! The log is written in blocks, each of which ends where the log's head was, and with a checksum.
//! Only whole blocks are acknowledged, because a start cannot verify any other.

mod sync;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, Write};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;
use std::{mem, thread};

use arc_swap::ArcSwap;
use keelkv_engine::{Conditions, Engine, Journal, Offset};
use keelkv_persist::disk::DiskFile;
use keelkv_persist::manifest::{Manifest, Part};
use parking_lot::{Condvar, Mutex};
use tokio::runtime::Handle;

use super::{Checksum, Folder, Header};
use crate::gather::Gatherer;
use crate::storage::stamp::Stamp;
use crate::{Fsync, Gone, HighWaterMark, Id, Log, Reader, boot_millis};

/// The most that one write holds up its worker for.
const WRITE_BYTES: usize = 512 * 1024;
/// The task lets other work run between writes, unless it is this far behind.
const HURRY_BYTES: u64 = 8 << 20;
/// Under `everysec`, how long after a write its sync starts, and by when that must have ended
/// for later writes to be acknowledged.
const SYNC_AFTER_MS: u64 = 500;
const MAX_UNSYNCED_MS: u64 = 1000;
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// With this much that the disk will not take, starting again from an image is the cheaper way.
const MAX_REFUSED_BYTES: u64 = 256 << 20;

/// What outlasts one appender.
pub struct Shared {
    pub engine: Arc<Engine>,
    pub log: Arc<Log>,
    pub folder: Folder,
    pub fsync: ArcSwap<Fsync>,
    pub gauges: Gauges,
    pub high_water_mark: OnceLock<HighWaterMark>,
}

/// These are read without a lock, which a stuck disk may keep held.
#[derive(Default)]
pub struct Gauges {
    /// A start now would find the files that are being written.
    pub is_live: AtomicBool,
    pub synced: AtomicU64,
    pub bytes: AtomicU64,
    pub delayed_syncs: AtomicU64,
    /// When the running write and the running sync began; 0 for none.
    busy_since_ms: [AtomicU64; 2],
}

impl Gauges {
    pub fn stuck_for(&self) -> Duration {
        let since =
            self.busy_since_ms.iter().map(|since| since.load(Relaxed)).filter(|&since| since > 0);
        Duration::from_millis(since.min().map_or(0, |since| boot_millis().saturating_sub(since)))
    }
}

pub struct Appender {
    shared: Arc<Shared>,
    /// Whoever syncs holds this. It is `None` until there is a base.
    manifest: Mutex<Option<Manifest>>,
    /// `None` once the appender has ended.
    tail: Mutex<Option<Tail>>,
    has_ended: AtomicBool,
    switches: Mutex<Switches>,
    sync_wanted: Condvar,
    ended: tokio::sync::Notify,
}

struct Switches {
    waiting: VecDeque<(Part, Header)>,
    next_number: u64,
}

struct Tail {
    reader: Reader,
    /// What has been read from the log and not written, with the checksum if it ends a block.
    buffer: Vec<u8>,
    /// The log's id and offset at the end of the last whole block, and of the block being written.
    written: (Id, Offset),
    block_end: Option<(Id, Offset)>,
    /// That of the last file; `None` if a new increment has to come first.
    checksum: Option<Checksum>,
    /// The last is written to. The others have yet to be synced.
    files: Vec<Arc<DiskFile>>,
    unlisted: Vec<Part>,
    is_live: bool,
    is_failing: bool,
    is_closing: bool,
    synced: Offset,
    reported: Offset,
    /// When the oldest write was made that no sync covers, and that the running sync covers.
    dirty_since_ms: Option<u64>,
    syncing_since_ms: Option<u64>,
}

impl Tail {
    fn written(&self) -> Offset {
        self.written.1
    }

    /// Reads more of the block that ends at `end`, unless a failed write has left some in the buffer.
    fn fill_buffer(&mut self, end: Offset) -> Result<(), Gone> {
        if !self.buffer.is_empty() {
            return Ok(());
        }
        self.reader.read_until(&mut self.buffer, WRITE_BYTES, end)?;
        if !self.buffer.is_empty() {
            let checksum = self.checksum.as_mut().expect("an increment was begun");
            checksum.update(&self.buffer);
            if self.reader.offset() == end {
                self.buffer.extend(checksum.end_block());
            }
        }
        Ok(())
    }
}

impl Appender {
    /// Goes on with an AOF that ends where `reader` starts. Without one, it needs a
    /// [`Self::switch`] at once, and acknowledges nothing before a [`Self::rebase`].
    pub fn new(
        shared: Arc<Shared>,
        reader: Reader,
        aof: Option<(Manifest, DiskFile)>,
        checksum: Option<Checksum>,
    ) -> Arc<Self> {
        let (manifest, file) = aof.unzip();
        let next_number =
            manifest.as_ref().map_or_else(|| shared.folder.next_number(), Manifest::next_number);
        let tail = Tail {
            written: (shared.log.get_end().0, reader.offset()),
            block_end: None,
            checksum,
            reader,
            buffer: Vec::new(),
            files: file.into_iter().map(Arc::new).collect(),
            unlisted: Vec::new(),
            is_live: false,
            is_failing: false,
            is_closing: false,
            synced: 0,
            reported: 0,
            dirty_since_ms: None,
            syncing_since_ms: None,
        };
        Arc::new(Self {
            shared,
            manifest: Mutex::new(manifest),
            tail: Mutex::new(Some(tail)),
            has_ended: false.into(),
            switches: Mutex::new(Switches { waiting: VecDeque::new(), next_number }),
            sync_wanted: Condvar::new(),
            ended: tokio::sync::Notify::new(),
        })
    }

    pub fn run(self: &Arc<Self>, runtime: &Handle) {
        runtime.spawn(self.clone().keep_writing());
        let this = self.clone();
        let syncer =
            thread::Builder::new().name("aof-sync".into()).spawn(move || this.keep_syncing());
        syncer.expect("a thread can be started");
    }

    /// Starts a new increment at the log's head, and returns its number. It does no I/O.
    pub fn switch(&self, stamp: Stamp) -> u64 {
        let mut switches = self.switches.lock();
        let point = self.shared.log.point();
        self.queue(&mut switches, Header::new(point, stamp))
    }

    /// As [`Self::switch`], at the point where the reader started, before [`Self::run`].
    pub fn begin_with(&self, header: Header) -> u64 {
        self.queue(&mut self.switches.lock(), header)
    }

    /// Writes and syncs the log up to its head.
    pub fn sync_all(&self) -> io::Result<()> {
        self.write_all()?;
        self.sync(None)
    }

    /// Makes `base` the AOF's base. It is a synced image of the data at the start of the
    /// increment with the same number.
    pub fn rebase(&self, base: &Part) -> io::Result<()> {
        self.write_all()?;
        self.sync(Some(base))?;
        let manifest = self.manifest.lock().clone().expect("there is a base");
        self.shared.folder.remove_unlisted(&manifest, base.number);
        Ok(())
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    /// Stops with everything that was acknowledged synced, and returns how far that is.
    pub fn close(&self) -> io::Result<Offset> {
        self.tail.lock().iter_mut().for_each(|tail| tail.is_closing = true);
        self.write_all().ok(); // what the disk refuses was never acknowledged
        let synced = self.sync(None).map(|()| self.shared.gauges.synced.load(Relaxed));
        self.end();
        synced
    }

    /// Stops at once. Replies go on waiting for the AOF until the ledger is told otherwise.
    pub fn end(&self) {
        self.end_with(&mut self.tail.lock());
        drop(self.manifest.lock()); // a running sync may yet write one
    }

    fn end_with(&self, tail: &mut Option<Tail>) {
        if tail.take().is_some_and(|tail| tail.is_live) {
            self.shared.gauges.is_live.store(false, Relaxed);
        }
        self.has_ended.store(true, Relaxed);
        self.sync_wanted.notify_all();
        self.ended.notify_one();
    }

    /// Gives up on these files.
    fn break_off(&self, tail: &mut Option<Tail>, error: &io::Error) {
        tracing::error!(%error, "The AOF has to be written anew");
        if tail.as_ref().is_some_and(|tail| tail.is_live) {
            self.shared.engine.set_condition(Conditions::AOF_FAILING, true);
        }
        self.end_with(tail);
    }

    fn queue(&self, switches: &mut Switches, header: Header) -> u64 {
        let number = switches.next_number;
        switches.next_number += 1;
        switches.waiting.push_back((self.shared.folder.increment(number), header));
        number
    }

    async fn keep_writing(self: Arc<Self>) {
        let (mut ended, mut gatherer) = (pin!(self.ended.notified()), Gatherer::default());
        loop {
            let readable = poll_fn(|task| match &*self.tail.lock() {
                Some(tail) if !tail.buffer.is_empty() || tail.is_failing => Poll::Ready(true),
                Some(tail) => match pin!(tail.reader.readable()).poll(task) {
                    Poll::Pending => ended.as_mut().poll(task).map(|()| false),
                    Poll::Ready(_) => Poll::Ready(true),
                },
                None => Poll::Ready(false),
            });
            if !readable.await {
                return;
            }
            gatherer.wait(&self.shared.log).await;
            let mut lag = self.write_some();
            while lag.as_ref().is_ok_and(|&lag| lag > HURRY_BYTES) {
                lag = self.write_some();
            }
            if lag.is_err() {
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
    }

    fn write_all(&self) -> io::Result<()> {
        let head = self.shared.log.head();
        let is_behind = || {
            let written = self.tail.lock().as_ref().map(Tail::written);
            let switch =
                self.switches.lock().waiting.front().map(|(_, header)| header.point.offset);
            written.is_none_or(|written| written < head)
                || switch.is_some_and(|switch| switch <= head)
        };
        while is_behind() {
            self.write_some()?;
        }
        Ok(())
    }

    /// Returns about how much is left to write.
    fn write_some(&self) -> io::Result<u64> {
        let mut guard = self.tail.lock();
        let tail = guard.as_mut().ok_or_else(has_ended)?;
        // Under this lock, a switch is never before the end of the block.
        let switches = self.switches.lock();
        let switch = switches.waiting.front().cloned();
        let (_, end) = *tail.block_end.get_or_insert_with(|| match &switch {
            Some((_, Header { point, .. })) => (point.history.id, point.offset),
            None => self.shared.log.get_end(),
        });
        drop(switches);
        if let Err(gone) = tail.fill_buffer(end) {
            self.end_with(&mut guard);
            return Err(io::Error::other(gone));
        }

        let (now, was_full) = (boot_millis(), tail.buffer.len() >= WRITE_BYTES);
        self.shared.gauges.busy_since_ms[0].store(now, Relaxed);
        let written = self.write_buffer(tail, switch);
        self.shared.gauges.busy_since_ms[0].store(0, Relaxed);
        self.shared.engine.note_latency("aof-write", boot_millis() - now);
        if tail.dirty_since_ms.is_none() || !tail.unlisted.is_empty() {
            tail.dirty_since_ms.get_or_insert(now);
            self.sync_wanted.notify_one();
        }
        self.report(tail, now);
        if mem::replace(&mut tail.is_failing, written.is_err()) != written.is_err() && tail.is_live
        {
            self.shared.engine.set_condition(Conditions::AOF_FAILING, written.is_err());
            match &written {
                Ok(()) => tracing::warn!("The AOF can be written again"),
                Err(error) => tracing::error!(%error, "Cannot write the AOF; writes are refused"),
            }
        }
        let lag = if was_full || written.is_err() { tail.reader.lag() } else { 0 };
        if let Some(error) = written.as_ref().err().filter(|_| lag > MAX_REFUSED_BYTES) {
            self.break_off(&mut guard, error);
        }
        written.map(|()| lag)
    }

    fn write_buffer(&self, tail: &mut Tail, switch: Option<(Part, Header)>) -> io::Result<()> {
        while !tail.buffer.is_empty() {
            let mut file: &DiskFile = tail.files.last().expect("an increment was begun");
            let count = file.write(&tail.buffer)?;
            tail.buffer.drain(..count);
            self.shared.gauges.bytes.fetch_add(count as u64, Relaxed);
        }
        if let Some(end) = tail.block_end.take_if(|(_, end)| *end == tail.reader.offset()) {
            tail.written = end;
        }
        if let Some((part, header)) =
            switch.filter(|(_, header)| header.point.offset == tail.written())
        {
            let file = self.shared.folder.disk.create(&self.shared.folder.path_of(&part))?;
            let (bytes, checksum) = header.encode();
            (&file).write_all(&bytes)?;
            tail.checksum = checksum;
            tail.files.push(Arc::new(file));
            tail.unlisted.push(part);
            self.switches.lock().waiting.pop_front();
        }
        Ok(())
    }

    /// Lets the replies go that the policy allows.
    fn report(&self, tail: &mut Tail, now_ms: u64) {
        let oldest = tail.syncing_since_ms.or(tail.dirty_since_ms).unwrap_or(now_ms);
        let safe = match **self.shared.fsync.load() {
            Fsync::Always => {
                self.sync_wanted.notify_one();
                tail.synced
            }
            _ if tail.is_closing => tail.synced,
            Fsync::EverySecond if now_ms >= oldest + MAX_UNSYNCED_MS => tail.synced,
            _ => tail.written(),
        };
        if tail.is_live && safe > tail.reported {
            self.release(tail, safe);
        }
    }

    /// Brings the high-water mark up to what has been written.
    pub fn update_mark(&self) {
        self.tail.lock().iter().filter(|tail| tail.is_live).for_each(|tail| self.set_mark(tail));
    }

    fn set_mark(&self, Tail { written: (id, offset), .. }: &Tail) {
        self.shared.high_water_mark.get().inspect(|mark| mark.set(*id, *offset));
    }

    /// Lets the log be acknowledged up to `offset`.
    fn release(&self, tail: &mut Tail, offset: Offset) {
        self.set_mark(tail);
        tail.reported = offset;
        self.shared.log.commit.update(|ledger| ledger.set_disk(Some(offset)));
    }
}

fn has_ended() -> io::Error {
    io::Error::other("the AOF is no longer being written")
}
