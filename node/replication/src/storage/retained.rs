//! Keeps the data that a full resync would otherwise destroy, for an operator to inspect.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::aof::Folder;
use crate::{Log, Point, Reader};

/// How many files of discarded records are kept. Of whole AOFs, only the latest is.
const MAX_RECORD_FILES: usize = 16;
const COPY_BYTES: usize = 1 << 20;

/// Keeps the records of `log` that the primary's log, which ends at `primary`, does not have. Logs
/// with no common prefix count as diverged only if `keeps_unrelated`.
pub(super) fn keep_diverged_records(
    aof: &Folder,
    log: &Arc<Log>,
    primary: &Point,
    keeps_unrelated: bool,
) {
    let own = log.point();
    let common = own.find_common_prefix(primary);
    let (from_offset, to_offset) = (common.map_or(0, |(_, end)| end), own.offset);
    if from_offset >= to_offset || common.is_none() && !keeps_unrelated {
        return;
    }
    let kept = match common.and_then(|(id, offset)| log.read_after(id, offset)) {
        Some(reader) => write_records(aof, reader, to_offset),
        None if aof.has_aof() => {
            collect_files(aof, "discarded", |from, to| fs::hard_link(from, to))
        }
        None => Err(io::Error::other("they are in neither the backlog nor an AOF")),
    };
    let event = match common {
        Some(_) => "Discarding log records that the primary does not have",
        // The primary remembers only its last few log ids.
        None => "Replacing a log that is unrelated to the primary's, or many failovers older",
    };
    match kept {
        Ok(path) => tracing::warn!(from_offset, to_offset, kept_in = %path.display(), "{event}"),
        Err(error) => tracing::error!(from_offset, to_offset, %error, "{event}, without a copy"),
    }
}

pub(super) fn move_damaged_dump(aof: &Folder, dump_path: &Path) -> io::Result<()> {
    let path = dump_path.with_added_extension("damaged");
    aof.disk.rename(dump_path, &path)?;
    tracing::warn!(kept_in = %path.display(), "Moved the dump of the damaged data");
    Ok(())
}

/// Moves the AOF and `dump_path` out of the way of the files that replace them.
pub(super) fn move_damaged_files(aof: &Folder, dump_path: &Path) -> io::Result<()> {
    if dump_path.exists() {
        move_damaged_dump(aof, dump_path)?;
    }
    if !aof.list_files().is_empty() {
        let path = collect_files(aof, "damaged", |from, to| aof.disk.rename(from, to))?;
        tracing::warn!(kept_in = %path.display(), "Moved the AOF of the damaged data");
    }
    Ok(())
}

/// Puts the AOF's files, by `transfer`, in a directory that replaces the last one with this `suffix`.
fn collect_files(
    aof: &Folder,
    suffix: &str,
    transfer: impl Fn(&Path, &Path) -> io::Result<()>,
) -> io::Result<PathBuf> {
    let directory = aof.own(suffix);
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    aof.disk.create_folder(&directory)?;
    for path in aof.list_files() {
        transfer(&path, &directory.join(path.file_name().expect("a file has a name")))?;
    }
    Ok(directory)
}

fn write_records(aof: &Folder, mut reader: Reader, end: u64) -> io::Result<PathBuf> {
    let prefix = aof.own("discarded-");
    let path = aof.own(&format!("discarded-{}-{end}.aof", reader.offset()));
    aof.disk.create_folder(&aof.path)?;
    let (file, mut buffer) = (aof.disk.create(&path)?, Vec::new());
    let mut copy_records = || {
        while reader.offset() < end {
            reader.read_until(&mut buffer, COPY_BYTES, end).map_err(io::Error::other)?;
            (&file).write_all(&buffer)?;
            buffer.clear();
        }
        file.sync()
    };
    copy_records().inspect_err(|_| aof.discard(path.clone()))?;

    let is_record_file = |file: &fs::DirEntry| {
        file.path()
            .as_os_str()
            .as_encoded_bytes()
            .starts_with(prefix.as_os_str().as_encoded_bytes())
    };
    let files = fs::read_dir(&aof.path)?.flatten().filter(is_record_file);
    let mut files: Vec<_> = files
        .filter_map(|file| Some((file.metadata().ok()?.modified().ok()?, file.path())))
        .collect();
    files.sort();
    files.into_iter().rev().skip(MAX_RECORD_FILES).for_each(|(_, path)| aof.discard(path));
    Ok(path)
}
