//! Quick seeded runs of the checks that `cargo fuzz` drives: real input, cut and changed.

#[path = "../../../fuzz/src/lib.rs"]
mod checks;

use keelkv_persist::dump::value_payload;
use keelkv_persist::rdb::Splitter;
use keelkv_replication::write_image;
use keelkv_types::Limits;
use keelkv_wire::inline::split_words;

use super::every_type;
use super::rig::Rig;

/// Keys of every type, apart from the large ones, which would only slow each round down.
fn small_data() -> (Vec<u8>, Vec<u8>) {
    let rig = Rig::new();
    let (_, mut reader) = rig.0.log.read_from_head();
    let is_small = |line: &String| line.len() < 100 && !line.contains("big-");
    rig.run(
        every_type().into_iter().filter(|line| is_small(line) && !line.contains(&"v".repeat(25))),
    );
    let (mut image, mut log) = (Vec::new(), Vec::new());
    write_image(&rig.0.engine, &rig.0.log, &mut image, |_, _| ()).unwrap();
    reader.read(&mut log, usize::MAX).unwrap();
    (image, log)
}

fn mutate(rng: &mut fastrand::Rng, original: &[u8]) -> Vec<u8> {
    const TELLING: &[&[u8]] = &[
        b"\0",
        b"\xff",
        b"\x80\xff\xff\xff\xff",
        b"\x81\x7f\xff\xff\xff\xff\xff\xff\xff",
        b"\xc3",
        b"\r\n",
        b"-",
        b"99999999999999999999",
    ];
    let mut bytes = original.to_vec();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..=bytes.len());
        let end = bytes.len().min(at + rng.usize(1..4));
        match rng.u8(..10) {
            0 => bytes.truncate(at),
            1 => drop(bytes.drain(at..end)),
            2 | 3 => {
                bytes.splice(at..end, rng.choice(TELLING).unwrap().iter().copied()).for_each(drop)
            }
            4..7 => bytes[at..end].iter_mut().take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
            _ => bytes[at..end].iter_mut().take(1).for_each(|byte| *byte = rng.u8(..)),
        }
    }
    bytes
}

/// `check` says whether its input was accepted: the originals are, and some of the others.
fn fuzz(originals: &[Vec<u8>], rounds: u64, check: fn(&[u8]) -> bool) {
    assert!(originals.iter().all(|original| check(original)));
    let rounds = std::env::var("FUZZ_SCALE").map_or(1, |scale| scale.parse().unwrap()) * rounds;
    let accepted = (0..rounds).filter(|&seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let original = rng.choice(originals).unwrap();
        let input = mutate(&mut rng, original);
        std::panic::catch_unwind(|| check(&input))
            .unwrap_or_else(|_| panic!("with {}", input.escape_ascii()))
    });
    assert!((1..rounds).contains(&(accepted.count() as u64)));
}

#[test]
fn rdb_files() {
    let (mut image, _) = small_data();
    assert!((0..image.len()).step_by(7).all(|len| !checks::rdb(&image[..len])));
    image.splice(image.len() - 8.., [0; 8]); // no checksum
    fuzz(&[image], 1500, checks::rdb);
}

#[test]
fn restore_payloads() {
    let transcript = include_str!("../../transcripts/generic/dump.txt");
    let legacy = transcript.lines().skip_while(|line| !line.contains("only read"));
    let restores = legacy.filter(|line| line.contains(" RESTORE "));
    let mut payloads: Vec<_> =
        restores.map(|line| split_words(line.as_bytes()).unwrap()[4].to_vec()).collect();
    let (image, _) = small_data();
    let block = Splitter::new(&image[..]).unwrap().next_block().unwrap().unwrap();
    block
        .items(&Limits::DEFAULT, |_, item| {
            payloads.push(value_payload(&item, true));
            Ok(())
        })
        .unwrap();
    payloads.iter_mut().for_each(|payload| payload.truncate(payload.len() - 8));
    fuzz(&payloads, 40_000, checks::restore);
}

#[test]
fn aof_files() {
    fuzz(&[small_data().1], 100, checks::aof);
}

#[test]
fn requests() {
    let (_, log) = small_data();
    fuzz(&[log[..300].to_vec(), b"SET \"a\\x00\" 'b c'\r\n\r\nPING\n".into()], 3000, checks::resp);
}
