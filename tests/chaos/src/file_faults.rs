//! Truncates, rolls back and corrupts the files of one node, while its shard has an intact in-sync copy.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use tempfile::TempDir;

use crate::clock::say;
use crate::harness::copy_directory;
use crate::world::World;

const AOF_DIRECTORY: &str = "appendonlydir";
const MANIFEST_FILE: &str = "appendonlydir/appendonly.aof.manifest";
const STATE_FILE: &str = "appendonlydir/appendonly.aof.state";
const RAFT_FILE: &str = "nodes.conf.raft";

/// How long clients write after a copy of the files is made.
pub const COPY_AGE_MS: Range<u64> = 200..1_500;
const RESTART_DELAY_MS: Range<u64> = 0..1_500;
/// Long enough for an election that wrongly accepts the damaged node.
const INTACT_NODE_DELAY_MS: Range<u64> = 2_000..4_000;

/// The node that a fault is applied to.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub index: usize,
    /// All nodes of its shard, in random order.
    pub shard: &'a [usize],
}

#[derive(Clone, Copy, Debug)]
pub enum FileKind {
    Increment,
    Base,
    Manifest,
    State,
    Raft,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RollbackScope {
    Aof,
    Directory,
}

pub fn truncate_aof(world: &mut World, target: Target<'_>) {
    restart_with_damage(world, target, |world, directory| {
        let path = list_aof_files(directory, ".incr.aof").pop().expect("the AOF has an increment");
        let file = fs::File::options().write(true).open(&path).expect("open the increment");
        let old_length = file.metadata().expect("get the increment's length").len();
        // Half of the truncations remove only the last few records.
        let max_removed_bytes = if world.rng.bool() { old_length } else { old_length.min(2_000) };
        let new_length = old_length.saturating_sub(world.rng.u64(1..=max_removed_bytes.max(1)));
        file.set_len(new_length).expect("truncate the increment");
        say(&format!("  truncate {} from {old_length} to {new_length} bytes", path.display()));
    });
}

pub fn roll_back_files(
    world: &mut World,
    target: Target<'_>,
    scope: RollbackScope,
    is_rebooted: bool,
) {
    let older_copy = TempDir::with_prefix("keelkv-").expect("create a temporary directory");
    copy_directory(world.node(target.index).dir(), older_copy.path());
    world.hold(COPY_AGE_MS);
    // A Raft file that is rolled back without its mirror is safe only while the other voters run.
    let loses_raft_state = is_rebooted && scope == RollbackScope::Directory;
    let shard = if loses_raft_state { &[target.index] } else { target.shard };
    restart_with_damage(world, Target { shard, ..target }, |world, directory| {
        world.tell(&format!("roll back the {scope:?} of"), &[target.index]);
        match scope {
            RollbackScope::Aof => {
                let aof_directory = directory.join(AOF_DIRECTORY);
                fs::remove_dir_all(&aof_directory).expect("remove the AOF");
                copy_directory(&older_copy.path().join(AOF_DIRECTORY), &aof_directory);
            }
            RollbackScope::Directory => {
                world.node(target.index).wipe();
                copy_directory(older_copy.path(), directory);
            }
        }
        if is_rebooted {
            world.reset_runtime_directories(&[target.index]);
        }
    });
}

pub fn corrupt_file(world: &mut World, target: Target<'_>, kind: FileKind) {
    if matches!(kind, FileKind::Base) {
        // The first base holds no keys.
        let reply = world.node(target.index).client().run("BGREWRITEAOF");
        world.tell(&format!("BGREWRITEAOF gave {reply:?} on"), &[target.index]);
        world.hold(COPY_AGE_MS);
    }
    restart_with_damage(world, target, |world, directory| {
        let mut paths = match kind {
            FileKind::Increment => list_aof_files(directory, ".incr.aof"),
            FileKind::Base => list_aof_files(directory, ".base.rdb"),
            FileKind::Manifest => vec![directory.join(MANIFEST_FILE)],
            FileKind::State => vec![directory.join(STATE_FILE)],
            FileKind::Raft => vec![directory.join(RAFT_FILE)],
        };
        paths.retain(|path| path.metadata().is_ok_and(|metadata| metadata.len() > 0));
        let path = world.rng.choice(&paths);
        let path = path.unwrap_or_else(|| panic!("{} has no {kind:?} file", directory.display()));
        change_random_byte(path, &mut world.rng);
    });
}

/// Kills the target, alone or with its shard, calls `damage` with its data directory, and starts it first.
fn restart_with_damage(
    world: &mut World,
    Target { index, shard }: Target<'_>,
    damage: impl FnOnce(&mut World, &Path),
) {
    let kills_shard = world.rng.bool();
    let intact_nodes: Vec<_> =
        shard.iter().copied().filter(|&other| kills_shard && other != index).collect();
    world.wait_until_in_sync();
    world.kill_simultaneously(&[&[index], intact_nodes.as_slice()].concat());
    let directory = world.node(index).dir().to_owned();
    damage(world, &directory);
    world.hold(RESTART_DELAY_MS);
    world.start_nodes(&[index]);
    if !intact_nodes.is_empty() {
        world.hold(INTACT_NODE_DELAY_MS);
        world.start_nodes(&intact_nodes);
    }
}

/// Returns the files in the manifest whose names end with `suffix`, oldest first.
fn list_aof_files(directory: &Path, suffix: &str) -> Vec<PathBuf> {
    let manifest = fs::read_to_string(directory.join(MANIFEST_FILE)).expect("read the manifest");
    let names = manifest.split_whitespace().filter(|word| word.ends_with(suffix));
    names.map(|name| directory.join(AOF_DIRECTORY).join(name)).collect()
}

fn change_random_byte(path: &Path, rng: &mut Rng) {
    let mut bytes = fs::read(path).expect("read the file to corrupt");
    // Most of a Raft file is zeros that are allocated ahead of its records.
    let last_offset = bytes.iter().rposition(|&byte| byte != 0).unwrap_or(0);
    let offset = rng.usize(..=last_offset);
    let old_byte = bytes[offset];
    // A change of the lowest bit turns a digit into a digit, which a parser accepts.
    let new_byte = old_byte ^ if rng.bool() { 1 } else { rng.u8(1..) };
    bytes[offset] = new_byte;
    fs::write(path, &bytes).expect("write the corrupt file");
    say(&format!(
        "  change byte {offset} of {} in {} from {old_byte:#04x} to {new_byte:#04x}",
        bytes.len(),
        path.display()
    ));
}
