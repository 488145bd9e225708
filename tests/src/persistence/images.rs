//! What an image holds.

use std::fs;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use keelkv_engine::{Loader, Sink};
use keelkv_replication::{Point, Replay, load_image, write_image};
use keelkv_types::{Item, Label, Str, Type};

use super::every_type;
use super::rig::Rig;

fn image(rig: &Rig) -> Vec<u8> {
    let mut image = Vec::new();
    write_image(&rig.0.engine, &rig.0.log, &mut image, |_, _| ()).unwrap();
    image
}

fn load(image: &[u8]) -> (Rig, Option<Point>) {
    let (file, rig) = (tempfile::NamedTempFile::new().unwrap(), Rig::new());
    fs::write(&file, image).unwrap();
    let point = load_image(&rig.0.engine, file.path()).unwrap();
    (rig, point)
}

fn random_write(rng: &mut fastrand::Rng) -> Vec<String> {
    let (key, other, number) = (rng.u32(..1500), rng.u32(..1500), rng.u32(..50));
    // Half of the keys share a slot, whose table then splits and merges under the walk.
    let [key, other] =
        [key, other].map(|key| format!("{}{key}", if key % 2 == 0 { "{one}" } else { "" }));
    let write = match rng.u32(..1000) {
        0 => "FLUSHALL".into(),
        1..3 => "FLUSHDB".into(),
        3..10 => format!("SWAPDB {} {}", rng.u8(..3), rng.u8(..3)),
        10..100 => format!("DEL {key}"),
        100..150 => format!("RENAME {key} {other}"),
        150..200 => format!("MOVE {key} {}", rng.u8(..3)),
        200..300 => format!("RPUSH {key} {number}"),
        300..400 => format!("HINCRBY {key} {number} 1"),
        400..500 => format!("ZADD {key} {number} {other}"),
        500..550 => format!("MSET {key} a {other} b"),
        550..600 => format!("PEXPIREAT {key} 9999999999999"),
        _ => format!("APPEND {key} {number}"),
    };
    vec![format!("SELECT {}", rng.u8(..3)), write]
}

/// Takes each piece only after more writes have run.
struct Slow<'a> {
    rig: &'a Rig,
    rng: fastrand::Rng,
    bytes: Vec<u8>,
}

impl Write for Slow<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (0..150).for_each(|_| drop(self.rig.start(random_write(&mut self.rng))));
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn overlapping_images_under_writes_each_equal_the_log_up_to_their_offset() {
    let (rig, done) = (&Rig::new(), &AtomicBool::new(false));
    let (_, mut reader) = rig.0.log.read_from_head();
    let images = thread::scope(|scope| {
        scope.spawn(move || {
            let mut rng = fastrand::Rng::with_seed(0);
            for _ in (0..20_000).take_while(|_| !done.load(Relaxed)) {
                rig.start(random_write(&mut rng));
            }
        });
        let savers = [1, 2, 3, 4, 5].map(|saver| {
            scope.spawn(move || {
                [0, 10, 20].map(|round| {
                    let mut out = Slow {
                        rig,
                        rng: fastrand::Rng::with_seed(saver + round),
                        bytes: Vec::new(),
                    };
                    let point = write_image(&rig.0.engine, &rig.0.log, &mut out, |point, _| point);
                    (point.unwrap(), out.bytes)
                })
            })
        });
        let images = savers.map(|saver| saver.join());
        done.store(true, Relaxed);
        images
    });
    let mut images: Vec<_> = images.into_iter().flat_map(Result::unwrap).collect();
    images.sort_by_key(|(point, _)| point.offset);

    let (mut log, mut replayed, model) = (Vec::new(), 0, Rig::new());
    reader.read(&mut log, usize::MAX).unwrap();
    let mut replay = Replay::new(model.0.engine.clone(), model.0.log.clone());
    let mut digests = Vec::new();
    for (point, image) in images {
        while replayed < point.offset as usize {
            replayed += replay.feed(&log[replayed..point.offset as usize]).unwrap().bytes;
        }
        let (copy, loaded_point) = load(&image);
        digests.push(copy.run(["DEBUG DIGEST"]));
        assert_eq!(
            digests.last(),
            Some(&model.run(["DEBUG DIGEST"])),
            "at offset {}",
            point.offset
        );
        assert_eq!(loaded_point, Some(point));
    }
    digests.dedup();
    assert!(digests.len() >= 3, "the data changed between the images");
}

#[test]
fn the_version_is_the_lowest_that_holds_the_data() {
    let rig = Rig::new();
    rig.run(every_type());
    assert!(image(&rig).starts_with(b"REDIS0014"));
    // Other tests in this process make such values too, which can only raise the version.
    let falls_to = |header: &[u8]| {
        crate::harness::wait_until("the version falls", || image(&rig).starts_with(header))
    };
    rig.run(["XACK stream g 2-0 3-0"]);
    falls_to(b"REDIS0012");
    rig.run(["DEL big-fields", "HPERSIST fields FIELDS 2 a c"]);
    falls_to(b"REDIS0011");
}

#[test]
fn labels_expired_keys_and_large_values_survive() {
    let (rig, label) = (Rig::new(), Some(Label { flags: 7, cas: u64::MAX }));
    let mut rng = fastrand::Rng::with_seed(1);
    let large: Vec<u8> = (0..2 << 20).map(|_| rng.u8(..)).collect();
    let mut items = vec![Str::item(b"expired", b"v", Some(1)), Str::item(b"large", &large, None)];
    items[0].set_label(label);
    Loader::new(&rig.0.engine).insert(0, items).unwrap();

    struct NoWriters;
    impl Sink for NoWriters {
        fn save(&self, _: u16, _: &Item) {
            unreachable!("nothing writes");
        }

        fn is_congested(&self) -> bool {
            false
        }
    }
    let (copy, mut found) = (load(&image(&rig)).0, Vec::new());
    let (mut snapshot, ()) = copy.0.engine.snapshot(Arc::new(NoWriters), |_| true, || ()).unwrap();
    while snapshot.walk(|_, item| {
        (found.push((item.deadline(), item.label(), Str::view(item).to_vec())), true).1
    }) {}
    found.sort_by_key(|(deadline, ..)| *deadline);
    assert!(found == [(None, None, large), (Some(1), label, b"v".to_vec())]);
}
