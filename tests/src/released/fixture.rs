//! Locates fixtures, and copies data directories to and from them.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::copy_directory;

/// Replaces the boot id of the machine that wrote a fixture.
const PLACEHOLDER_BOOT_ID: &str = "00000000-0000-0000-0000-000000000000";

/// Whether the machine rebooted between writing a fixture and opening it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boot {
    Same,
    Different,
}

pub fn get_root_directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("released")
}

/// The directory of the fixture `name` in each release.
pub fn list_fixtures(name: &str) -> Vec<PathBuf> {
    let releases = fs::read_dir(get_root_directory()).unwrap().map(|entry| entry.unwrap().path());
    let fixtures =
        Vec::from_iter(releases.filter(|path| path.is_dir()).map(|path| path.join(name)));
    assert!(!fixtures.is_empty(), "tests/released has no release");
    fixtures
}

/// Copies a node's data directory into a fixture, without this machine's boot id.
pub fn export_directory(source: &Path, target: &Path) {
    copy_with_boot_id(source, target, [&read_boot_id(), PLACEHOLDER_BOOT_ID]);
}

/// Copies a fixture's data directory to a node.
pub fn import_directory(source: &Path, target: &Path, boot: Boot) {
    let boot_id = if boot == Boot::Same { read_boot_id() } else { PLACEHOLDER_BOOT_ID.into() };
    copy_with_boot_id(source, target, [PLACEHOLDER_BOOT_ID, &boot_id]);
}

/// The placeholder on a system without a boot id.
fn read_boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .map_or_else(|_| PLACEHOLDER_BOOT_ID.into(), |text| text.trim().into())
}

fn copy_with_boot_id(source: &Path, target: &Path, [old_id, new_id]: [&str; 2]) {
    copy_directory(source, target);
    let path = target.join("appendonlydir/appendonly.aof.state");
    if path.exists() {
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(old_id, new_id)).unwrap();
    }
}
