//! The high-water mark: how far this node may have acknowledged the log.
//!
//! It lies outside the data directory, in a file that survives the process and not the machine's
//! boot. So it shows when the AOF has been truncated, or replaced by an older copy.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Release, Ordering::SeqCst};

use keelkv_engine::Offset;
use memmap2::MmapRaw;

use crate::{Id, Point};

/// A prefix of the log's id, or 0 for no mark; then the offset.
type Words = [AtomicU64; 2];

pub struct HighWaterMark {
    /// Mapped, because the mark moves before every acknowledgement and a system call would slow that.
    memory: MmapRaw,
    is_enabled: AtomicBool,
    _locked_file: File,
}

fn get_id_prefix(id: Id) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|index| id.0[index])).max(1)
}

impl HighWaterMark {
    /// Opens or creates the file at `path`. Fails if another process has it open.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.try_lock()?;
        if file.metadata()?.len() != size_of::<Words>() as u64 {
            // Writing allocates the page, so a store cannot fault when the file system is full.
            file.set_len(0)?;
            file.write_all_at(&[0; size_of::<Words>()], 0)?;
        }
        Ok(Self { memory: MmapRaw::map_raw(&file)?, is_enabled: false.into(), _locked_file: file })
    }

    #[expect(unsafe_code)]
    fn words(&self) -> &Words {
        // SAFETY: The mapping is page-aligned, as long as `Words`, and lives as long as `self`. Every
        // bit pattern is valid, and the file lock keeps other instances from the memory.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    /// Until this is called, [`Self::set`] does nothing. So a start that finds a loss and dies leaves
    /// the evidence for the next.
    pub(super) fn enable(&self) {
        self.is_enabled.store(true, SeqCst);
    }

    /// Call when the AOF has the log `id` up to `offset`, and before that is acknowledged.
    pub(super) fn set(&self, id: Id, offset: Offset) {
        if !self.is_enabled.load(SeqCst) {
            return;
        }
        // A kill between the stores leaves the new id, and a log with that id has all that came before.
        let [id_word, offset_word] = self.words();
        id_word.store(get_id_prefix(id), Release);
        offset_word.store(offset, Release);
    }

    /// Call before anything is acknowledged that the AOF does not have.
    pub(super) fn clear(&self) {
        self.words()[0].store(0, SeqCst);
    }

    /// Returns `None` if there is no mark, and the marked offset as the error if `end` lacks it.
    pub(super) fn check(&self, end: &Point) -> Option<Result<(), Offset>> {
        let [id_prefix, offset] = self.words().each_ref().map(|word| word.load(SeqCst));
        let mut logs = end.history.iter_ends(end.offset);
        let is_reached = logs.any(|(id, end)| get_id_prefix(id) == id_prefix && offset <= end);
        (id_prefix != 0).then_some(is_reached.then_some(()).ok_or(offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::History;

    #[test]
    fn the_next_process_reads_the_last_mark() {
        let directory = tempfile::tempdir().unwrap();
        let (path, mut rng) = (directory.path().join("mark"), fastrand::Rng::with_seed(1));
        std::fs::write(&path, "of another length").unwrap();
        assert_eq!(HighWaterMark::open(&path).unwrap().check(&Point::default()), None);
        for _ in 0..200 {
            let mark = HighWaterMark::open(&path).unwrap();
            assert!(HighWaterMark::open(&path).is_err());
            let (id, offset, is_cleared) = (Id::random(), rng.u64(1..1 << 62), rng.u8(..4) == 0);
            mark.enable();
            mark.set(id, offset);
            if is_cleared {
                mark.clear();
            }
            drop(mark);

            let mark = HighWaterMark::open(&path).unwrap();
            mark.set(Id::random(), 0);
            let check = |history: &History, offset| {
                mark.check(&Point { history: history.clone(), offset, db: 0 })
            };
            let expect = |result| (!is_cleared).then_some(result);
            let mut history = History::new(id, 0);
            assert_eq!(check(&history, offset), expect(Ok(())));
            assert_eq!(check(&history, offset - 1), expect(Err(offset)));
            history.rename(Id::random(), offset - 1);
            assert_eq!(check(&history, offset + 9), expect(Err(offset)), "a diverged log");
        }
    }
}
