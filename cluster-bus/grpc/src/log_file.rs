//! The Raft file: a header, then one checksummed frame for each write.
//!
//! A frame is its length, a CRC-32C of the length, a CRC-32C of the payload, and the payload, all
//! little-endian. The length's top bit says that all earlier frames had been synced. Compaction writes
//! a new file and renames it over the old one.
//!
//! A new file ends in zeros, which frames overwrite: a sync that changes no size is much quicker.

use std::fs::{self, File};
use std::io::{self, Write as _};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crc::{CRC_32_ISCSI, Crc};
use keelkv_control::{Record, decode, encode};

const MAGIC: &[u8] = b"KEELKV-RAFT";
const VERSION: u8 = 1;
const AFTER_SYNC: u32 = 1 << 31;
/// About what is written between two compactions.
const ROOM_BYTES: usize = 64 << 10;
const CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("it is not a keelkv Raft log")]
    Foreign,
    #[error("it has format version {0}, and this build reads {VERSION}")]
    Version(u8),
    #[error("it is damaged at byte {0}")]
    At(usize),
    #[error("its records contradict each other")]
    Contradictory,
}

/// The frame at the start of `bytes`, if it is whole.
fn frame(bytes: &[u8]) -> Option<Frame<'_>> {
    let (head, body) = bytes.split_first_chunk::<12>()?;
    let word = |at: usize| u32::from_le_bytes([head[at], head[at + 1], head[at + 2], head[at + 3]]);
    let length = (word(0) != 0 && CRC.checksum(&head[..4]) == word(4)).then_some(word(0))?;
    let (payload, rest) = body.split_at_checked((length & !AFTER_SYNC) as usize)?;
    let follows_sync = length & AFTER_SYNC != 0;
    (CRC.checksum(payload) == word(8)).then_some(Frame { payload, follows_sync, rest })
}

struct Frame<'a> {
    payload: &'a [u8],
    follows_sync: bool,
    rest: &'a [u8],
}

/// Leaves out the writes after the last sync from where a crash tore them. Their parts may have reached
/// the disk in any order.
pub fn parse(file: &[u8]) -> Result<Vec<Record>, Damage> {
    let mut rest = match file.strip_prefix(MAGIC) {
        Some([VERSION, rest @ ..]) => rest,
        Some([other, ..]) => return Err(Damage::Version(*other)),
        _ => return Err(Damage::Foreign),
    };
    let mut records = Vec::new();
    while let Some(Frame { payload, rest: after, .. }) = frame(rest) {
        records.extend(decode::<Vec<Record>>(payload).ok_or(Damage::At(file.len() - rest.len()))?);
        rest = after;
    }
    // A new file is synced before it gets its name.
    let was_synced = records.is_empty()
        || (0..rest.len()).filter_map(|at| frame(&rest[at..])).any(|later| later.follows_sync);
    if was_synced { Err(Damage::At(file.len() - rest.len())) } else { Ok(records) }
}

pub fn read(path: &Path) -> Result<Vec<Record>, Box<dyn std::error::Error>> {
    Ok(parse(&fs::read(path)?)?)
}

pub struct LogFile {
    path: PathBuf,
    /// `None` while `tail` is a whole new file.
    file: Option<File>,
    synced_length: u64,
    /// All bytes since the last sync. After a failed one the kernel may have dropped them.
    tail: Vec<u8>,
    written: usize,
}

impl LogFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: None, synced_length: 0, tail: Vec::new(), written: 0 }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The first call must replace.
    pub fn push(&mut self, records: &[Record], replace: bool) {
        let flag = if self.tail.is_empty() { AFTER_SYNC } else { 0 };
        if replace {
            (self.file, self.written) = (None, 0);
            self.tail = [MAGIC, &[VERSION]].concat();
        }
        let payload = encode(&records);
        let length = (payload.len() as u32 | flag).to_le_bytes();
        self.tail.extend(length);
        self.tail.extend(CRC.checksum(&length).to_le_bytes());
        self.tail.extend(CRC.checksum(&payload).to_le_bytes());
        self.tail.extend(payload);
    }

    /// May be called again after an error.
    pub fn flush(&mut self, sync: bool) -> io::Result<()> {
        let written = std::mem::take(&mut self.written);
        if let Some(file) = &self.file {
            file.write_all_at(&self.tail[written..], self.synced_length + written as u64)?;
            if !sync {
                self.written = self.tail.len();
                return Ok(());
            }
            file.sync_data()?;
        } else {
            let temporary = self.path.with_added_extension("new");
            let mut file = File::create(&temporary)?;
            file.write_all(&self.tail)?;
            file.write_all(&vec![0; ROOM_BYTES])?;
            file.sync_data()?;
            fs::rename(&temporary, &self.path)?;
            sync_folder_of(&self.path)?;
            (self.file, self.synced_length) = (Some(file), 0);
        }
        self.synced_length += self.tail.len() as u64;
        self.tail.clear();
        Ok(())
    }
}

fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(std::path::absolute(path)?.parent().unwrap_or(path))?.sync_all()
}
