//! Which of a dump and an AOF has the newer data.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use keelkv_persist::manifest::Manifest;
use keelkv_persist::rdb::Preamble;

use super::aof::{Folder, Header};
use super::stamp::{STAMP_FIELD, Stamp};
use crate::LoadError;
use crate::image::peek;

/// Where files have no time of creation, a dump that seems slower to save than this is a copy.
const SLOWEST_SAVE: Duration = Duration::from_secs(60);
const SLOWEST_BYTES_PER_SECOND: u64 = 5 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Newer {
    Dump,
    Aof,
    /// With the reason.
    Unknown(&'static str),
}

pub struct Dump {
    pub stamp: Stamp,
    /// When its save began; the earliest possible time if that is not known exactly.
    began: Option<SystemTime>,
    /// Its time of last change is that of the save.
    has_own_time: bool,
}

impl Dump {
    pub fn inspect(path: &Path) -> Result<Self, LoadError> {
        let (file, preamble) = peek(path)?;
        let metadata = file.metadata().map_err(|error| LoadError::new(path, error))?;
        let second = start_second(&preamble);
        // Another server's dump starts a lineage, which its checksum names.
        let mut checksum = [0; 8];
        file.read_exact_at(&mut checksum, metadata.len().saturating_sub(8))
            .map_err(|error| LoadError::new(path, error))?;
        let foreign = Stamp::first(u64::from_le_bytes(checksum) ^ metadata.len());
        let slowest = SLOWEST_SAVE + Duration::from_secs(metadata.len() / SLOWEST_BYTES_PER_SECOND);
        let (created, changed) = (metadata.created().ok(), metadata.modified().ok());
        let is_original = |created: &SystemTime| {
            second.is_some_and(|second| *created < second + Duration::from_secs(1))
        };
        // A copy that kept its time was last changed before it was created.
        let has_own_time = match (created, changed) {
            (Some(created), Some(changed)) => is_original(&created) || changed < created,
            _ => changed.zip(second).is_some_and(|(changed, second)| changed < second + slowest),
        };
        Ok(Self {
            stamp: preamble.aux(STAMP_FIELD).and_then(Stamp::parse).unwrap_or(foreign),
            began: created
                .filter(|created| is_original(created) && changed >= Some(*created))
                .max(second),
            has_own_time,
        })
    }

    pub fn compare(&self, folder: &Folder, manifest: &Manifest) -> Result<Newer, LoadError> {
        let last = folder.path_of(manifest.parts().next_back().expect("a manifest lists a file"));
        Ok(match Header::read(&last)?.map(|header| header.stamp) {
            Some(aof) if aof.lineage != self.stamp.lineage => {
                Newer::Unknown("they do not come from the same data")
            }
            Some(aof) if aof.generation < self.stamp.generation => Newer::Dump,
            Some(_) => Newer::Aof,
            None => self.compare_times(folder, manifest),
        })
    }

    /// Another server's AOF has only its files' times to go by, and copying makes those later.
    fn compare_times(&self, folder: &Folder, manifest: &Manifest) -> Newer {
        let paths = || manifest.parts().map(|part| folder.path_of(part));
        let changed = paths().filter_map(|path| path.metadata().ok()?.modified().ok()).max();
        let base_began = paths().next().and_then(|base| start_second(&peek(&base).ok()?.1));
        match self.began {
            None => Newer::Unknown("the dump does not say when it was saved"),
            Some(began) if changed.is_some_and(|changed| changed < began) => Newer::Dump,
            Some(began) if self.has_own_time || base_began > Some(began) => Newer::Aof,
            Some(_) => Newer::Unknown("they were copied without their times"),
        }
    }
}

fn start_second(preamble: &Preamble) -> Option<SystemTime> {
    let second: u32 = preamble.aux("ctime")?.parse().ok()?;
    Some(SystemTime::UNIX_EPOCH + Duration::from_secs(second.into()))
}
