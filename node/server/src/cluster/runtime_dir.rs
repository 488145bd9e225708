//! The files with which a restarted node proves that it has all that it acknowledged.
//!
//! They are the high-water mark of its log and a mirror of its Raft file. They lie in
//! `cluster-runtime-dir`, so they do not move, shrink or go back in time with the data directory.
//! A lock file there keeps a second process on this machine from a node id.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use keelkv_control::NodeId;
use keelkv_persist::disk::Lock;
use keelkv_replication::{HighWaterMark, Storage};

use crate::config::Config;

pub(super) const CONFLICT_ADVICE: &str = "One of the two was started from a copy of the other's \
    files; give this server an empty dir to start it as a new node";

const MARK_FILE: &str = "high-water-mark";
const MIRROR_FILE: &str = "raft";
/// A symbolic link to the node's data directory.
const OWNER_LINK: &str = "dir";
/// A younger lock file is never removed, because a starting node may be about to lock it.
const MIN_UNUSED_LOCK_AGE: Duration = Duration::from_hours(1);

/// Gives `storage` its high-water mark, and returns the path of the mirror. A node has both or neither.
pub(super) fn open(config: &Config, storage: &Storage) -> Option<PathBuf> {
    let opened = create_directory(config).and_then(|directory| {
        storage.set_high_water_mark(HighWaterMark::open(&directory.join(MARK_FILE))?);
        Ok(directory.join(MIRROR_FILE))
    });
    let log_error = |error: &io::Error| {
        tracing::warn!(
            directory = config.cluster_runtime_dir,
            %error,
            "Cannot use cluster-runtime-dir; after a restart this node will wait for its shard's in-sync nodes"
        );
    };
    opened.inspect_err(log_error).ok()
}

/// Fails if a process on this machine runs as `node`. Unlike a probe, this also finds a frozen one.
pub(super) fn lock_node_id(config: &Config, node: NodeId) -> anyhow::Result<Option<Lock>> {
    // `open` has logged why the directory cannot be used.
    let Ok(parent) = create_user_directory(config) else { return Ok(None) };
    match Lock::take(&parent.join(format!("{node}.lock"))) {
        Ok(None) => {
            anyhow::bail!("node {node} is already running on this machine. {CONFLICT_ADVICE}")
        }
        locked => Ok(locked.ok().flatten()),
    }
}

fn create_user_directory(config: &Config) -> io::Result<PathBuf> {
    // The server's working directory is `dir`, and an empty path is that too.
    let (runtime_path, data_path) =
        (Path::new(".").join(&config.cluster_runtime_dir), Path::new("."));
    let existing =
        runtime_path.ancestors().find_map(|path| path.canonicalize().ok()).unwrap_or_default();
    if existing.starts_with(data_path.canonicalize()?)
        && existing.metadata()?.dev() == data_path.metadata()?.dev()
    {
        return Err(io::Error::other("it is inside dir, so it would be restored with the data"));
    }
    let user_id = rustix::process::geteuid().as_raw();
    let path = Path::new(&config.cluster_runtime_dir).join(format!("keelkv-{user_id}"));
    DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    // Any user may create it first, and the Raft file holds secrets.
    let metadata = path.symlink_metadata()?;
    if !metadata.is_dir() || metadata.uid() != user_id || metadata.mode() & 0o077 != 0 {
        return Err(io::Error::other(format!("{} is not private to this user", path.display())));
    }
    Ok(path)
}

/// Returns the directory of this node, whose name follows from the path of its identity file.
fn create_directory(config: &Config) -> io::Result<PathBuf> {
    let parent = create_user_directory(config)?;
    for entry in fs::read_dir(&parent)? {
        // Another node may be removing the same entry.
        remove_if_unused(&entry?.path()).ok();
    }
    let identity_path = Path::new(&config.dir).join(&config.cluster_config_file);
    let hash = xxhash_rust::xxh3::xxh3_64(identity_path.as_os_str().as_bytes());
    let directory = parent.join(format!("{hash:016x}"));
    if !directory.exists() {
        fs::create_dir(&directory)?;
        symlink(&config.dir, directory.join(OWNER_LINK))?;
    }
    Ok(directory)
}

/// Removes an old lock file that nobody holds, or the directory of a node that is not running and
/// whose data directory is gone.
fn remove_if_unused(path: &Path) -> io::Result<()> {
    let (metadata, owner) = (path.metadata()?, path.join(OWNER_LINK));
    if metadata.is_file() {
        let is_old = metadata.modified()?.elapsed().is_ok_and(|age| age > MIN_UNUSED_LOCK_AGE);
        if is_old && let Some(_lock) = Lock::take(path)? {
            fs::remove_file(path)?;
        }
    } else if owner.is_symlink() && !owner.try_exists()? {
        let _lock = HighWaterMark::open(&path.join(MARK_FILE))?;
        fs::remove_dir_all(path)?;
    }
    Ok(())
}
