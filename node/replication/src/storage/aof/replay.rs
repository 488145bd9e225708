//! Loads an AOF, which keelkv or Redis may have written. It changes no file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keelkv_engine::{Journal, Offset};
use keelkv_persist::manifest::Manifest;

use super::checksum::Verifier;
use super::{Checksum, Durability, Header, Shared};
use crate::image::{read_image, read_point};
use crate::storage::stamp::Stamp;
use crate::{History, Id, LoadError, LoadProgress, Point, Replay, ReplayError};

const READ_BYTES: u64 = 256 * 1024;

pub struct Replayed {
    /// With the increments that a crash kept from being listed.
    pub manifest: Manifest,
    /// That of the last file, if keelkv began it.
    pub stamp: Option<Stamp>,
    /// The last file, with its length up to the last whole command or transaction.
    pub last: (PathBuf, u64),
    pub torn_bytes: u64,
    /// The state of the last file's checksum, if that covers all of this length.
    pub checksum: Option<Checksum>,
}

/// Loads into an empty engine, and leaves the log at the AOF's end.
pub fn replay(
    shared: &Shared,
    mut manifest: Manifest,
    progress: &LoadProgress,
) -> Result<Replayed, LoadError> {
    let folder = &shared.folder;
    progress.start(manifest.parts().map(|part| folder.size_of(part)).sum());
    let (mut last, mut stamp, mut torn_bytes) = (None::<(PathBuf, u64)>, None, 0);
    let (mut checksum, mut base_point) = (None, None);
    for index in 0.. {
        let listed = manifest.parts().nth(index).map(|part| folder.path_of(part));
        if let (Some(_), Some((path, whole)), 1..) = (&listed, &last, torn_bytes) {
            let reason = format!(
                "at offset {whole}: it ends in the middle of a command, and it is not the last file"
            );
            return Err(LoadError::new(path, reason));
        }
        let Some(path) = listed.or_else(|| adopt_next(shared, &mut manifest, torn_bytes)) else {
            break;
        };
        let header = Header::read(&path)?;
        // An increment of ours follows a base, and starts where the file before it ends.
        if let Some(Header { point, .. }) = &header {
            let Some((previous, whole)) = &last else {
                return Err(LoadError::new(&folder.own("manifest"), "it lists no base file"));
            };
            let end = base_point.take().unwrap_or_else(|| shared.log.point());
            if (stamp.is_some() || end.history.id == point.history.id) && point.offset > end.offset
            {
                let reason = format!("at offset {whole}: it ends before the next file starts");
                return Err(LoadError::new(previous, reason));
            }
        }
        if index == 0 {
            base_point = read_point(&path);
        }
        stamp = header.as_ref().map(|header| header.stamp);
        let (whole, len);
        let is_last = index + 1 >= manifest.parts().count();
        (whole, len, checksum) = replay_file(shared, &path, header, is_last, progress)?;
        (last, torn_bytes) = (Some((path, whole)), len - whole);
    }
    let last = last.expect("a manifest lists a file");
    Ok(Replayed { manifest, stamp, last, torn_bytes, checksum })
}

/// Lists the increment after the last, if it is there and goes on exactly where that ends.
fn adopt_next(shared: &Shared, manifest: &mut Manifest, torn_bytes: u64) -> Option<PathBuf> {
    let part = shared.folder.increment(manifest.next_number());
    let path = shared.folder.path_of(&part);
    let (start, end) = (Header::read(&path).ok()??.point, shared.log.point());
    let continues = start.offset == end.offset
        && start.history.continues(end.history.id, end.offset, end.offset);
    (continues && torn_bytes == 0).then(|| manifest.increments.push(part)).map(|()| path)
}

/// Returns how much of the file is whole, its length, and its checksum if that covers the whole part.
fn replay_file(
    shared: &Shared,
    path: &Path,
    header: Option<Header>,
    is_last: bool,
    progress: &LoadProgress,
) -> Result<(u64, u64, Option<Checksum>), LoadError> {
    let failed = |error| LoadError::new(path, error);
    let mut file = File::open(path).map_err(failed)?;
    let len = file.metadata().map_err(failed)?.len();
    let mut magic = [0; 5];
    let is_image = file.read_exact(&mut magic).is_ok() && matches!(&magic, b"REDIS" | b"VALKE");
    let encoded = header.as_ref().map(Header::encode);
    let mut checksum = encoded.as_ref().and_then(|(_, checksum)| *checksum);
    let start = match encoded {
        Some((bytes, _)) => bytes.len() as u64,
        None if is_image => read_image(&shared.engine, path, progress)?.bytes,
        None if path.extension().is_some_and(|ending| ending == "rdb") => {
            return Err(LoadError::new(path, "at offset 0: this is not an RDB file"));
        }
        None => 0,
    };
    // Another server's commands are no part of any log that a replica could have.
    let (head, unrelated) = (shared.log.head(), History::new(Id::random(), 0));
    let point = header.map(|header| header.point).filter(|point| point.offset >= head);
    let point = point.unwrap_or(Point { history: unrelated, offset: head, db: 0 });
    if point != shared.log.point() {
        shared.log.restart_at(point);
    }
    let mut end = without_final_zeros(&file, start, len).map_err(failed)?;
    let verified_end = checksum.map(|checksum| checksum.find_last_record_end(&file, start, end));
    let verified_end = verified_end.transpose().map_err(failed)?.unwrap_or(start);
    if checksum.is_some() && is_last && may_be_garbage(shared, &file, verified_end) {
        end = verified_end;
    }
    file.seek(SeekFrom::Start(start)).map_err(failed)?;
    let mut verifier =
        checksum.as_mut().map(|checksum| Verifier::new(checksum, start..verified_end));
    let whole = replay_commands(shared, file.take(end - start), start, &mut verifier, progress);
    match whole.map_err(|reason| LoadError::new(path, reason))? {
        whole if whole < verified_end => {
            Err(LoadError::new(path, format!("at offset {whole}: the command is damaged")))
        }
        whole => Ok((whole, len, checksum.filter(|_| whole == verified_end))),
    }
}

/// Whether the bytes after the last checksum, at `offset`, may be a block that a power cut left with
/// holes. Otherwise they are whole as far as they go, or Redis has appended them.
fn may_be_garbage(shared: &Shared, file: &File, offset: u64) -> bool {
    const REDIS_STARTS: [&[u8]; 2] = [b"*2\r\n$6\r\nSELECT", b"#TS:"];
    let mut first_bytes = [0; 16];
    let count = file.read_at(&mut first_bytes, offset).unwrap_or(0);
    shared.folder.read_durability(Offset::MAX) == Durability::Unknown
        && !REDIS_STARTS.iter().any(|start| first_bytes[..count].starts_with(start))
}

/// After a power cut, a file may have its new length and not yet its new contents.
fn without_final_zeros(file: &File, start: u64, mut end: u64) -> io::Result<u64> {
    while end > start {
        let mut block = vec![0; (end - start).min(4096) as usize];
        end -= block.len() as u64;
        file.read_exact_at(&mut block, end)?;
        if let Some(last) = block.iter().rposition(|&byte| byte != 0) {
            return Ok(end + last as u64 + 1);
        }
    }
    Ok(start)
}

/// `source` starts at `offset` in its file. Returns the offset after its last whole unit.
fn replay_commands(
    shared: &Shared,
    mut source: impl Read,
    mut offset: u64,
    verifier: &mut Option<Verifier<'_>>,
    progress: &LoadProgress,
) -> Result<u64, String> {
    let mut replay = Replay::new(shared.engine.clone(), shared.log.clone());
    let (mut input, mut used) = (Vec::new(), 0);
    // Annotations are not relayed, but may lie inside a transaction.
    let mut open_annotation_bytes = 0;
    loop {
        let rest = &input[used..];
        verifier.take_if(|verifier| verifier.is_done());
        let count = match rest.first() {
            None => 0,
            Some(b'#') if let Some(verifier) = verifier => verifier.check_record(rest)?,
            Some(b'#') => {
                let line = rest.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1);
                open_annotation_bytes += line;
                line
            }
            Some(b'*') => {
                let fed = replay.feed(rest).map_err(|error| match error {
                    ReplayError::Failed { .. } if verifier.is_none() => format!(
                        "at offset {offset}: {error}; propagation-error-behavior ignore would skip it"
                    ),
                    _ => format!("at offset {offset}: {error}"),
                })?;
                if fed.stalled && fed.bytes == 0 {
                    std::thread::sleep(Duration::from_millis(1));
                    continue;
                }
                verifier.iter_mut().for_each(|verifier| verifier.update(&rest[..fed.bytes]));
                fed.bytes
            }
            Some(_) => {
                return Err(format!("at offset {offset}: this is not the start of a command"));
            }
        };
        (used, offset) = (used + count, offset + count as u64);
        if replay.open_bytes() == 0 {
            open_annotation_bytes = 0;
        }
        if count == 0 {
            input.drain(..std::mem::take(&mut used));
            input.reserve(READ_BYTES as usize);
            let read = source.by_ref().take(READ_BYTES).read_to_end(&mut input);
            match read.map_err(|error| error.to_string())? {
                0 => return Ok(offset - (replay.open_bytes() + open_annotation_bytes) as u64),
                read => progress.advance(read as u64),
            }
        }
    }
}
