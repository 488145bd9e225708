//! Writes an image while commands go on.

use std::io::{self, Write};
use std::mem;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use keelkv_engine::{DbId, Engine, REDIS_VERSION, Sink, Snapshot, memory};
use keelkv_persist::rdb::{Drain, Encoder, Version, Writer};
use keelkv_types::Item;

use super::survey::Survey;
use super::{Encoding, Rescued, snapshot};
use crate::{Log, Point, Reader};

/// How much the walk encodes between writes.
const STRIDE_BYTES: usize = 192 * 1024;
const LONGEST_RUN: Duration = Duration::from_micros(300);

#[derive(Clone, Copy)]
pub(crate) struct Style {
    pub compress: bool,
    pub is_aof_base: bool,
}

/// Blocks until `out` has the whole image. `at_barrier` runs while no command does, and gets the
/// image's point and a reader of what follows it.
pub fn write_image<T>(
    engine: &Arc<Engine>,
    log: &Arc<Log>,
    out: &mut dyn Write,
    at_barrier: impl FnOnce(Point, Reader) -> T,
) -> io::Result<T> {
    let style = Style { compress: engine.settings().rdb_compression, is_aof_base: false };
    write_styled_image(engine, log, out, style, |point, reader, _| at_barrier(point, reader))
}

/// As [`write_image`], with the function libraries and no keys.
pub(crate) fn write_libraries<T>(
    engine: &Arc<Engine>,
    log: &Arc<Log>,
    out: &mut dyn Write,
    at_barrier: impl FnOnce(Point, Reader) -> T,
) -> io::Result<T> {
    let mut encoder = Encoder::new(engine.settings().rdb_compression, ());
    let result = engine.barrier(|| {
        encode_libraries(&mut encoder, engine);
        let (point, reader) = log.read_from_head();
        at_barrier(point, reader)
    });
    let mut writer = Writer::start(out, Version::COMMON)?;
    writer.write(encoder.take())?;
    writer.finish().map(|()| result)
}

/// `at_barrier` may add aux fields.
pub(crate) fn write_styled_image<T>(
    engine: &Arc<Engine>,
    log: &Arc<Log>,
    out: &mut dyn Write,
    style: Style,
    at_barrier: impl FnOnce(Point, Reader, &mut Encoder) -> T,
) -> io::Result<T> {
    // The long values that are kept for the image, and their encodings, come and go in bursts.
    let _purging = engine.is_small_and_full().then(memory::EagerPurging::start);
    let (survey, mut encoder) = (Survey::take(engine), Encoder::new(style.compress, ()));
    let rescued = Arc::new(Rescued::new(Encoder::new(style.compress, ())));
    let (mut snapshot, (version, result)) = snapshot(engine, rescued.clone(), || {
        let (point, reader) = log.read_from_head();
        encode_fields(&mut encoder, engine, &point, style);
        let result = at_barrier(point, reader, &mut encoder);
        encode_libraries(&mut encoder, engine);
        encode_sizes(&mut encoder, engine);
        (survey.version_now(), result)
    });
    let written = Writer::start(out, version).and_then(|mut writer| {
        writer.write(encoder.take())?;
        walk(&mut snapshot, &rescued, &mut writer, style).map(|()| writer)
    });
    rescued.close();
    drop(snapshot);
    written?.finish().map(|()| result)
}

fn walk(
    snapshot: &mut Snapshot,
    rescued: &Rescued<Encoder>,
    writer: &mut Writer<'_>,
    style: Style,
) -> io::Result<()> {
    let mut encoder = Encoder::new(style.compress, Outlet { writer, result: Ok(()) });
    let (mut more, mut rested) = (true, Instant::now());
    while more {
        while more && encoder.buffered_bytes() < STRIDE_BYTES && !rescued.is_congested() {
            more = snapshot.walk(|db, item| {
                encoder.item(db, item);
                encoder.buffered_bytes() < STRIDE_BYTES
            });
            // A worker that shares this core would otherwise wait for the end of a time slice.
            if rested.elapsed() > LONGEST_RUN {
                thread::yield_now();
                rested = Instant::now();
            }
        }
        let (small, big) = rescued.take();
        big.into_iter().for_each(|(db, item)| encoder.item(db, &item));
        let (walked, outlet) = (encoder.take(), encoder.drain());
        outlet.write(walked);
        outlet.write(small);
        mem::replace(&mut outlet.result, Ok(()))?;
    }
    Ok(())
}

/// Writes a big value out as it is encoded. No slot is locked meanwhile.
struct Outlet<'w, 'a> {
    writer: &'w mut Writer<'a>,
    result: io::Result<()>,
}

impl Outlet<'_, '_> {
    fn write(&mut self, pieces: Vec<Vec<u8>>) {
        if self.result.is_ok() {
            self.result = self.writer.write(pieces);
        }
    }
}

impl Drain for Outlet<'_, '_> {
    fn drain(&mut self, pieces: &mut Vec<Vec<u8>>) {
        self.write(mem::take(pieces));
    }
}

fn encode_fields(encoder: &mut Encoder, engine: &Engine, point: &Point, style: Style) {
    encoder.aux("redis-ver", REDIS_VERSION);
    encoder.aux("redis-bits", usize::BITS.to_string());
    encoder.aux("ctime", (engine.clock.now() / 1000).to_string());
    encoder.aux("used-mem", memory::used_bytes().to_string());
    encoder.aux("aof-base", u8::from(style.is_aof_base).to_string());
    point.fields().into_iter().for_each(|(name, value)| encoder.aux(name, value));
}

fn encode_libraries(encoder: &mut Encoder, engine: &Engine) {
    for source in engine.libraries().map(|libraries| libraries.sources()).unwrap_or_default() {
        encoder.library(&source);
    }
}

fn encode_sizes(encoder: &mut Encoder, engine: &Engine) {
    let sizes = (0..engine.databases()).map(|db| (db, engine.db_size(db)));
    for (db, size) in sizes.filter(|(_, size)| size.keys > 0) {
        encoder.db_size(db, size.keys as u64, size.volatile as u64);
    }
}

impl Encoding for Encoder {
    type Taken = Vec<Vec<u8>>;

    fn add(&mut self, db: DbId, item: &Item) -> usize {
        self.item(db, item);
        self.buffered_bytes()
    }

    fn take_all(&mut self) -> Self::Taken {
        self.take()
    }
}
