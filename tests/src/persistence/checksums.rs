//! No change to an AOF's bytes gives other data.

use std::fs;
use std::path::Path;

use keelkv_persist::disk::Disk;
use keelkv_replication::Policy;

use super::rig::Rig;
use crate::harness::copy_directory;

const INCREMENT: &str = "aof/log.1.incr.aof";
const WRITES: [&[&str]; 4] = [
    &["SET balance 001000"],
    &["MULTI", "RPUSH list #CRC:0000000000000000", "INCR counter", "EXEC"],
    &["SELECT 1", "SET other 1"],
    &["SELECT 1", "APPEND other .50"],
];

/// Writes an AOF in `directory`, and returns the digest after each write, the empty one first.
fn write_aof(directory: &Path) -> Vec<String> {
    let (rig, policy) = (Rig::new(), Policy { aof: true, ..Policy::default() });
    let storage = rig.open(directory, policy, Disk::default()).unwrap();
    let mut digests = vec![rig.run(["DEBUG DIGEST"])];
    for lines in WRITES {
        rig.run(lines);
        digests.push(rig.run(["DEBUG DIGEST"]));
    }
    storage.close(false, false).unwrap();
    digests
}

/// Loads a copy of `directory` whose increment is `bytes`, and returns the digest of the data.
fn load_digest(rig: &Rig, directory: &Path, bytes: &[u8]) -> Option<String> {
    let (copy, policy) =
        (tempfile::tempdir().unwrap(), Policy { cut_torn_tail: true, ..Policy::default() });
    copy_directory(directory, copy.path());
    fs::write(copy.path().join(INCREMENT), bytes).unwrap();
    rig.open(copy.path(), policy, Disk::default()).ok().map(|_| rig.run(["DEBUG DIGEST"]))
}

#[test]
fn a_changed_byte_is_refused_or_changes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let expected = write_aof(directory.path()).pop();
    let original = fs::read(directory.path().join(INCREMENT)).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    for index in 0..original.len() {
        let mut bytes = original.clone();
        bytes[index] ^= 1 << rng.u8(..8);
        let digest = load_digest(&Rig::new(), directory.path(), &bytes);
        assert!(digest.is_none() || digest == expected, "byte {index} became {}", bytes[index]);
    }
    assert_eq!(load_digest(&Rig::new(), directory.path(), &original), expected);
}

#[test]
fn a_missing_range_is_refused_and_a_missing_end_gives_a_prefix() {
    let directory = tempfile::tempdir().unwrap();
    let digests = write_aof(directory.path());
    let original = fs::read(directory.path().join(INCREMENT)).unwrap();
    let text = String::from_utf8(original.clone()).unwrap();
    let record_start = &text[text.find("#CRC:").unwrap()..][..13];
    let block_ends = Vec::from_iter(text.match_indices(record_start).map(|(index, _)| index + 23));
    assert_eq!(block_ends.len(), digests.len());
    for (ends, digests) in block_ends.windows(2).zip(digests.windows(2)) {
        let (start, end) = (ends[0], ends[1]);
        for (len, index) in [(start, 0), (start + 1, 0), (end - 24, 0), (end - 23, 1), (end - 1, 1)]
        {
            let digest = load_digest(&Rig::new(), directory.path(), &original[..len]);
            assert_eq!(digest.as_ref(), Some(&digests[index]), "cut at {len}");
        }
    }
    for ends in block_ends[..block_ends.len() - 1].windows(2) {
        let without_block = [&original[..ends[0]], &original[ends[1]..]].concat();
        assert_eq!(load_digest(&Rig::new(), directory.path(), &without_block), None);
    }
}

#[test]
fn a_manifest_that_lacks_a_file_is_refused_or_changes_nothing() {
    let (directory, policy) =
        (tempfile::tempdir().unwrap(), Policy { aof: true, ..Policy::default() });
    let rig = Rig::new();
    let storage = rig.open(directory.path(), policy, Disk::default()).unwrap();
    for key in ["first", "second", "third"] {
        rig.run([format!("SET {key} 1")]);
        storage.note_renamed_log();
    }
    let expected = Some(rig.run(["DEBUG DIGEST"]));
    storage.close(false, false).unwrap();
    let increment = fs::read(directory.path().join(INCREMENT)).unwrap();
    let path = directory.path().join("aof/log.manifest");
    let manifest = fs::read_to_string(&path).unwrap();
    assert_eq!(manifest.lines().count(), 5);
    for line in manifest.split_inclusive('\n') {
        fs::write(&path, manifest.replace(line, "")).unwrap();
        let digest = load_digest(&Rig::new(), directory.path(), &increment);
        assert!(digest.is_none() || digest == expected, "without {line}");
    }
}

#[test]
fn after_a_reboot_a_block_without_its_checksum_is_cut_off() {
    let directory = tempfile::tempdir().unwrap();
    let digests = write_aof(directory.path());
    fs::write(directory.path().join("aof/log.state"), "keelkv 1 another-boot 0\n").unwrap();
    let mut bytes = fs::read(directory.path().join(INCREMENT)).unwrap();
    // The end of the last value is a hole, and the checksum was not written.
    bytes.truncate(bytes.len() - 23);
    bytes.splice(bytes.len() - 5.., *b"\0\0\0\r\n");
    let digest = load_digest(&Rig::new(), directory.path(), &bytes);
    assert_eq!(digest.as_ref(), Some(&digests[WRITES.len() - 1]));
}
