//! Loads an image on all cores: this thread cuts the file into blocks, and others build the keys.

use std::fs::File;
use std::io::Read;
use std::mem;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use keelkv_engine::{DbId, Engine, Loader, WINDOW};
use keelkv_persist::rdb::{Block, Damage, Fault, Preamble, ReadError, Splitter};
use keelkv_types::Item;
use parking_lot::Mutex;

use crate::Point;

/// One thread that cuts blocks keeps no more than this many busy.
const MAX_BUILDERS: usize = 16;
const REPORT_EVERY: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("cannot load {}: {reason}", path.display())]
pub struct LoadError {
    pub path: PathBuf,
    pub reason: String,
}

impl LoadError {
    pub(crate) fn new(path: &Path, reason: impl ToString) -> Self {
        Self { path: path.into(), reason: reason.to_string() }
    }
}

impl From<LoadError> for std::io::Error {
    fn from(error: LoadError) -> Self {
        Self::other(error)
    }
}

/// How far the latest load has got.
#[derive(Default)]
pub struct LoadProgress {
    total_bytes: AtomicU64,
    loaded_bytes: AtomicU64,
    /// When it started, and when it was last logged.
    times: Mutex<Option<(Instant, Instant)>>,
}

impl LoadProgress {
    pub fn total_bytes(&self) -> u64 {
        self.total_bytes.load(Relaxed)
    }

    pub fn loaded_bytes(&self) -> u64 {
        self.loaded_bytes.load(Relaxed)
    }

    pub fn elapsed(&self) -> Duration {
        self.times.lock().map_or(Duration::ZERO, |(start, _)| start.elapsed())
    }

    pub(crate) fn start(&self, total_bytes: u64) {
        self.total_bytes.store(total_bytes, Relaxed);
        self.loaded_bytes.store(0, Relaxed);
        *self.times.lock() = Some((Instant::now(), Instant::now()));
    }

    pub(crate) fn advance(&self, bytes: u64) {
        let loaded = self.loaded_bytes.fetch_add(bytes, Relaxed) + bytes;
        if let Some((_, logged)) = &mut *self.times.lock()
            && logged.elapsed() > REPORT_EVERY
        {
            *logged = Instant::now();
            tracing::info!(percent = loaded * 100 / self.total_bytes().max(1), "Loading");
        }
    }
}

pub(crate) struct Loaded {
    pub preamble: Preamble,
    /// The size of the image, which commands may follow in an AOF.
    pub bytes: u64,
}

impl Loaded {
    pub fn point(&self) -> Option<Point> {
        Point::from_fields(|name| self.preamble.aux(name))
    }
}

/// Empties the engine and loads the file, keys that have expired too: only a primary's log
/// removes those. After an error the engine holds a part of the file.
pub fn load_image(engine: &Engine, path: &Path) -> Result<Option<Point>, LoadError> {
    clear(engine);
    Ok(read_image(engine, path, &LoadProgress::default())?.point())
}

pub(crate) fn clear(engine: &Engine) {
    Loader::new(engine).clear();
    if let Some(libraries) = engine.libraries() {
        libraries.replace(&[]).expect("no library can fail to load");
    }
}

/// Adds the file's keys to the engine's.
pub(crate) fn read_image(
    engine: &Engine,
    path: &Path,
    progress: &LoadProgress,
) -> Result<Loaded, LoadError> {
    let file = File::open(path).map_err(|error| LoadError::new(path, error))?;
    let loaded = load_keys(engine, file, progress).map_err(|error| LoadError::new(path, error))?;
    match (engine.libraries(), &loaded.preamble.libraries[..]) {
        (_, []) => Ok(()),
        (Some(libraries), sources) => libraries.replace(sources),
        (None, _) => Err("it has functions, and this server does not run them".into()),
    }
    .map_err(|reason| LoadError::new(path, reason))?;
    for warning in loaded.preamble.omissions.warnings() {
        tracing::warn!(path = %path.display(), "{warning}");
    }
    Ok(loaded)
}

fn load_keys(
    engine: &Engine,
    source: impl Read,
    progress: &LoadProgress,
) -> Result<Loaded, ReadError> {
    let mut splitter = Splitter::new(source)?;
    let builders = thread::available_parallelism().map_or(1, NonZero::get).min(MAX_BUILDERS);
    let (sender, blocks) = sync_channel(2 * builders);
    let (blocks, damage) = (Mutex::new(blocks), Mutex::new(None));
    let split = thread::scope(|scope| {
        let (sender, mut reported) = (sender, 0);
        for _ in 0..builders {
            thread::Builder::new()
                .name("load".into())
                .spawn_scoped(scope, || build(engine, &blocks, &damage))?;
        }
        while damage.lock().is_none()
            && let Some(block) = splitter.next_block()?
        {
            sender.send(block).expect("the receiver outlives this");
            progress.advance(splitter.offset() - mem::replace(&mut reported, splitter.offset()));
        }
        Ok(())
    });
    damage.into_inner().map_or(split, |damage| Err(ReadError::Damage(damage)))?;
    Ok(Loaded { bytes: splitter.offset(), preamble: splitter.preamble })
}

/// Keeps the damage that comes first in the file.
fn build(engine: &Engine, blocks: &Mutex<Receiver<Block>>, first_damage: &Mutex<Option<Damage>>) {
    let mut loader = Loader::new(engine);
    let next = || blocks.lock().recv();
    while let Ok(block) = next() {
        if let Err(damage) = build_block(engine, &mut loader, &block) {
            let mut first = first_damage.lock();
            *first = first.take().into_iter().chain([damage]).min_by_key(|damage| damage.offset);
        }
    }
}

fn build_block(engine: &Engine, loader: &mut Loader<'_>, block: &Block) -> Result<(), Damage> {
    let databases = engine.databases();
    let (mut items, mut items_db, mut repeated) = (Vec::new(), 0, None);
    let mut insert = |db, items: &mut Vec<Item>| {
        let inserted = loader.insert(db, mem::replace(items, Vec::with_capacity(WINDOW)));
        repeated = repeated.take().or(inserted.err());
    };
    block.items(&engine.settings().limits, |db, item| {
        if db >= databases.into() {
            return Err(Fault::Invalid("it is in a database that this node does not have"));
        }
        if db as DbId != items_db || items.len() == WINDOW {
            insert(mem::replace(&mut items_db, db as DbId), &mut items);
        }
        items.push(item);
        Ok(())
    })?;
    insert(items_db, &mut items);
    let fault = Fault::Invalid("the key appears twice, once in the records from here on");
    repeated
        .map_or(Ok(()), |key| Err(Damage { offset: block.offset(), key: Some(key.into()), fault }))
}
