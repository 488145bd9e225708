//! The copy of the Raft file that lies outside the data directory.
//!
//! It gets each write before that counts as synced. So it has every vote, fence and log entry of the
//! node, even if the data directory is replaced by an older copy.

use std::fs;
use std::path::{Path, PathBuf};

use keelkv_control::Record;

use crate::log_file::{self, LogFile};

/// `None` if there is no mirror, or a write to it has failed.
pub(crate) struct Mirror(Option<LogFile>);

impl Mirror {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self(path.map(LogFile::new))
    }

    pub fn path(&self) -> Option<&Path> {
        self.0.as_ref().map(LogFile::path)
    }

    /// Returns no records if the mirror is missing or damaged.
    pub fn read(&self) -> Vec<Record> {
        self.path().and_then(|path| log_file::read(path).ok()).unwrap_or_default()
    }

    pub fn push(&mut self, records: &[Record], replace: bool) {
        self.0.iter_mut().for_each(|file| file.push(records, replace));
    }

    /// After an error the mirror is removed, because the next start would take it for the latest state.
    pub fn flush(&mut self) {
        let Some(file) = &mut self.0 else { return };
        if let Err(error) = file.flush(true) {
            let removal_error = fs::remove_file(file.path()).err().map(|error| error.to_string());
            tracing::warn!(
                file = %file.path().display(),
                %error,
                removal_error,
                "Cannot write the mirror of the Raft file; the next start will wait for its shard's in-sync nodes"
            );
            self.0 = None;
        }
    }
}
