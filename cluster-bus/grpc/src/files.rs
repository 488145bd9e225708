//! The node's identity file, and the thread that writes the Raft log beside it.

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use keelkv_control::{NodeId, RestartError, Saved, Settings, Write};

use crate::driver::Event;
use crate::log_file::{self, Damage, LogFile};
use crate::mirror::Mirror;

const IDENTITY_HEADER: &str = "keelkv-node 1";

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot use {0}: {1}")]
    File(PathBuf, io::Error),
    #[error("{0} is in use by another node; give each node its own cluster-config-file")]
    Locked(PathBuf),
    #[error("{0} was not written by this version of keelkv; delete it to start as a new node")]
    Foreign(PathBuf),
    #[error("cannot read {log}: {why}; delete {identity} to start as a new node")]
    Log { log: PathBuf, identity: PathBuf, why: String },
    #[error(
        "{log} is an older copy, and slots or nodes have moved since. If you are restoring all nodes \
         of the cluster, delete {mirror}. If only this node, delete {log}, and it will rejoin and \
         copy its shard"
    )]
    Outdated { log: PathBuf, mirror: PathBuf },
    #[error("cannot start the cluster bus: {0}")]
    Thread(#[from] io::Error),
}

pub(crate) struct Files {
    /// Locked for as long as the process runs.
    identity: File,
    log: LogFile,
    mirror: Mirror,
}

/// Reads the node's state, or makes a new node, and notes this start on disk.
pub(crate) fn open(
    path: &Path,
    mirror_path: Option<PathBuf>,
    settings: &Settings,
) -> Result<(Files, Saved), OpenError> {
    let failed = |error| OpenError::File(path.to_owned(), error);
    let options = File::options().read(true).write(true).create(true).truncate(false).clone();
    let mut identity = options.open(path).map_err(failed)?;
    identity.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => OpenError::Locked(path.to_owned()),
        TryLockError::Error(error) => failed(error),
    })?;
    let mut text = Vec::new();
    identity.read_to_end(&mut text).map_err(failed)?;
    let text = String::from_utf8_lossy(&text);

    let (log_path, mut mirror) = (path.with_added_extension("raft"), Mirror::new(mirror_path));
    let mut random = [0; 28];
    File::open("/dev/urandom").and_then(|mut source| source.read_exact(&mut random))?;
    let seed = u64::from_le_bytes(std::array::from_fn(|at| random[20 + at]));
    let mut rng = fastrand::Rng::with_seed(seed);
    let saved = if text.trim().is_empty() {
        // Deleting the identity is how scripts make a new node, so a log left behind is nobody's.
        Saved::new(NodeId(std::array::from_fn(|at| random[at])), settings, &mut rng)
    } else if text.lines().any(|line| line.trim() == IDENTITY_HEADER) {
        let stored = log_file::read(&log_path);
        let error = stored.as_ref().err().map(ToString::to_string);
        let node = text.lines().find_map(|line| line.trim().strip_prefix("id ")?.parse().ok());
        let saved = Saved::restart(node, stored.unwrap_or_default(), mirror.read(), &mut rng);
        saved.map_err(|kind| match (kind, mirror.path()) {
            (RestartError::Outdated, Some(mirror)) => {
                OpenError::Outdated { log: log_path.clone(), mirror: mirror.into() }
            }
            _ => OpenError::Log {
                log: log_path.clone(),
                identity: path.to_owned(),
                why: error.unwrap_or(Damage::Contradictory.to_string()),
            },
        })?
    } else {
        return Err(OpenError::Foreign(path.to_owned()));
    };
    if let Some(mirror) = mirror.path().filter(|_| saved.is_from_mirror()) {
        tracing::warn!(
            file = %log_path.display(),
            mirror = %mirror.display(),
            "The Raft file is older than its mirror, or damaged; restored it from the mirror"
        );
    }
    let mut log = LogFile::new(log_path.clone());
    log.push(&saved.records(), true);
    log.flush(true).map_err(|error| OpenError::File(log_path, error))?;
    mirror.push(&saved.records(), true);
    mirror.flush();
    if text != identity_text(saved.node()) {
        write_identity(&identity, saved.node()).map_err(failed)?;
    }
    Ok((Files { identity, log, mirror }, saved))
}

fn identity_text(node: NodeId) -> String {
    format!(
        "# This node's view of the cluster is in the .raft file of the same name.\n\
         # Without this file, the server starts as a new node.\n{IDENTITY_HEADER}\nid {node}\n"
    )
}

/// In place, since the lock belongs to the open file.
fn write_identity(file: &File, node: NodeId) -> io::Result<()> {
    let text = identity_text(node);
    file.write_all_at(text.as_bytes(), 0)?;
    file.set_len(text.len() as u64)?;
    file.sync_all()
}

enum Job {
    Write(Write),
    Rename(NodeId),
}

pub(crate) struct Writer {
    jobs: mpsc::Sender<Job>,
    failing: Arc<AtomicBool>,
}

impl Writer {
    pub fn write(&self, write: Write) {
        let _ = self.jobs.send(Job::Write(write));
    }

    pub fn rename_node(&self, node: NodeId) {
        let _ = self.jobs.send(Job::Rename(node));
    }

    pub fn is_failing(&self) -> bool {
        self.failing.load(Relaxed)
    }
}

impl Files {
    pub fn spawn_writer(
        mut self,
        events: tokio::sync::mpsc::UnboundedSender<Event>,
    ) -> io::Result<Writer> {
        let (jobs, queue) = mpsc::channel();
        let writer = Writer { jobs, failing: Arc::default() };
        let failing = writer.failing.clone();
        crate::spawn("control-disk", move || {
            while let Ok(first) = queue.recv() {
                let mut synced = None;
                for job in std::iter::once(first).chain(queue.try_iter()) {
                    match job {
                        Job::Write(write) => {
                            self.mirror.push(&write.records, write.replace);
                            self.log.push(&write.records, write.replace);
                            synced = write.sync.then_some(write.id).or(synced);
                        }
                        // The log has the last word, and the next start copies the id from it.
                        Job::Rename(node) => drop(write_identity(&self.identity, node)),
                    }
                }
                while let Err(error) = self.log.flush(synced.is_some()) {
                    if !failing.swap(true, Relaxed) {
                        tracing::error!(
                            "cannot write {}, and will keep trying: {error}",
                            self.log.path().display()
                        );
                    }
                    std::thread::sleep(Duration::from_millis(100));
                }
                self.mirror.flush();
                failing.store(false, Relaxed);
                if let Some(write) = synced {
                    let _ = events.send(Event::Synced(write));
                }
            }
        })?;
        Ok(writer)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use keelkv_control::Profile;

    use super::*;

    fn start(path: &Path) -> Result<(Files, Saved), OpenError> {
        let profile = Profile::default();
        open(
            path,
            None,
            &Settings {
                node_timeout: 500,
                asynchronous: false,
                priority: 100,
                has_seeds: false,
                profile,
            },
        )
    }

    fn refusal(path: &Path) -> String {
        start(path).err().expect("the start should fail").to_string()
    }

    #[test]
    fn a_node_keeps_its_id_until_its_identity_is_deleted() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("nodes.conf");
        let (files, first) = start(&path).unwrap();
        assert!(refusal(&path).contains("in use by another node"));
        drop(files);
        fs::write(&path, fs::read_to_string(&path).unwrap().replace('\n', "\r\n")).unwrap();
        let second = start(&path).unwrap().1;
        assert_eq!(second.node(), first.node());

        fs::remove_file(folder.path().join("nodes.conf.raft")).unwrap();
        assert!(refusal(&path).contains("to start as a new node"));
        fs::write(&path, "vars currentEpoch 0 lastVoteEpoch 0\n").unwrap();
        assert!(refusal(&path).contains("not written by this version"));
        fs::remove_file(&path).unwrap();
        assert_ne!(start(&path).unwrap().1.node(), first.node());
    }

    #[test]
    fn a_torn_last_write_is_dropped_and_other_damage_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let (mut files, saved) = start(&folder.path().join("nodes.conf")).unwrap();
        let path = files.log.path().to_owned();
        let mut write = |sync| {
            let before = fs::read(&path).unwrap();
            files.log.push(&saved.records(), false);
            files.log.flush(sync).unwrap();
            let after = fs::read(&path).unwrap();
            assert_eq!(before.len(), after.len());
            let changed = |at: &usize| before[*at] != after[*at];
            (0..after.len()).find(changed).unwrap()..(0..after.len()).rfind(changed).unwrap() + 1
        };
        let [synced, torn, last] = [true, false, true].map(&mut write);
        let (first, mut whole) = (synced.end, fs::read(&path).unwrap());
        whole.truncate(last.end + 100);
        let count = |bytes: &[u8]| log_file::parse(bytes).map(|records| records.len());
        let one = saved.records().len();
        assert_eq!(count(&whole), Ok(4 * one));
        for cut in torn.start + 1..torn.end {
            assert_eq!(count(&whole[..cut]), Ok(2 * one));
            for lost in [cut..whole.len(), torn.start..cut] {
                let mut left = whole.clone();
                left[lost].fill(0);
                assert_eq!(count(&left), Ok(2 * one));
            }
        }
        for at in 0..first {
            let mut flipped = whole.clone();
            flipped[at] ^= 4;
            assert!(count(&flipped).is_err(), "a flip at byte {at} went unnoticed");
        }
    }
}
