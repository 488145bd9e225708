//! Gives a node its data: from its own files, or from the image that a primary sent.

use std::convert::identity;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use keelkv_engine::{Conditions, Journal, Offset};
use keelkv_persist::manifest::Manifest;
use tokio::runtime::Handle;

use super::aof::{Appender, Durability, Header, Replayed, Shared, replay};
use super::choice::{Dump, Newer};
use super::retained::{keep_diverged_records, move_damaged_dump, move_damaged_files};
use super::{Damage, Files, Storage};
use crate::image::{check_image, clear, read_image, read_point};
use crate::{History, Id, Integrity, LoadError, Point};

/// A longer tail is not cut off without a copy, in case it is really a damaged length and all that
/// followed it. A shorter one must not keep a node with a full disk from starting.
const MAX_DROPPED_TAIL_BYTES: u64 = 4096;

impl Storage {
    /// Loads the newest data, leaves the log at its point, and starts to keep the files. It
    /// blocks. No file changes unless the load succeeds.
    ///
    /// If a file cannot be loaded and `has_other_copies`, the node starts empty and
    /// [`Integrity::Damaged`], so that a full resync can repair it.
    pub fn open(self: &Arc<Self>, runtime: Handle, has_other_copies: bool) -> io::Result<()> {
        self.runtime.get_or_init(|| runtime);
        let (mut files, policy) = (self.files.lock(), self.policy());
        if policy.aof || self.shared.folder.has_aof() {
            self.lock_aof(&mut files)?;
        }
        if !policy.schedule.is_empty() {
            // A folder that cannot be written to can still be loaded from.
            match self.lock_dump(&mut files) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => return Err(error),
                Err(error) => tracing::warn!(%error, "Saves will fail"),
                Ok(()) => self.shared.folder.discard(self.dump_path().with_added_extension("next")),
            }
        }
        match self.load_newest(&mut files).map_err(io::Error::downcast::<LoadError>) {
            Err(Ok(error)) if has_other_copies => self.mark_damaged_files(&error),
            loaded => loaded.map_err(|error| error.map_or_else(identity, io::Error::from))?,
        }
        self.shared.folder.discard(self.incoming_path());
        self.start_keeper()
    }

    /// Makes the received image the node's data, and `point` its place in the log. It blocks.
    /// If the image is damaged, the node goes back to its own files.
    ///
    /// Records that the primary lacks are kept in a file; those of an unrelated log only if
    /// `keeps_unrelated`.
    pub fn replace_with_incoming(&self, point: Point, keeps_unrelated: bool) -> io::Result<()> {
        let (mut files, path) = (self.seize_files(), self.incoming_path());
        // The image knows more about its point than the primary's reply does.
        let point = match read_point(&path) {
            Some(own) if (own.history.id, own.offset) == (point.history.id, point.offset) => own,
            own => Point { db: own.map_or(point.db, |own| own.db), ..point },
        };
        let Shared { folder, log, engine, .. } = &*self.shared;
        // Without an AOF to go back to, a load that fails would cost the data in memory.
        if self.synced_offset().is_none() && !engine.is_empty() {
            check_image(&path).inspect_err(|_| folder.discard(path.clone()))?;
        }
        self.retire_appender();
        keep_diverged_records(folder, log, &point, keeps_unrelated && !engine.is_empty());
        self.forget_data();
        // Syncing takes the disk's time, and loading the cores'.
        let (synced, loaded) = std::thread::scope(|scope| {
            let syncing = scope.spawn(|| self.disk().append_to(&path)?.sync());
            let loaded = self.load_image(&path);
            (syncing.join().expect("a panic ends the process"), loaded)
        });
        if let Err(error) = loaded {
            folder.discard(path);
            self.forget_data();
            self.restart_unrelated();
            self.damage.store(None);
            self.load_newest(&mut files).unwrap_or_else(|error| self.mark_damaged_files(&error));
            return Err(error.into());
        }
        log.restart_at(point);
        self.note_loaded();
        let kept = self.clear_damage().and(synced);
        if let Err(error) = kept.and_then(|()| self.keep_image(&mut files, &path)) {
            tracing::error!(%error, "Cannot keep the primary's data on disk");
            engine.set_condition(Conditions::AOF_FAILING, self.policy().aof);
            self.retire_appender();
        }
        folder.discard(path);
        Ok(())
    }

    /// Call at a promotion, while no command runs. Data that the log does not describe becomes the
    /// start of a new log, and writes wait until the AOF has been rewritten from it.
    pub(crate) fn accept_unlogged_data(&self) {
        let Shared { engine, log, .. } = &*self.shared;
        if !(engine.take_unlogged_writes() || self.is_damaged()) {
            return;
        }
        tracing::warn!(
            is_damaged = self.is_damaged(),
            "Promoted with data that differs from the log; starting a new log and AOF"
        );
        log.restart_at(Point { history: History::new(Id::random(), 0), offset: log.head(), db: 0 });
        if let Err(error) = self.clear_damage() {
            tracing::error!(%error, "Cannot move the damaged files");
        }
        self.wake_keeper();
    }

    fn mark_damaged_files(&self, error: &dyn Display) {
        tracing::error!(%error, "The files are damaged; they stay until a primary's data replaces them");
        self.damage.store(Some(Damage::Files));
        self.forget_data();
        self.restart_unrelated();
    }

    fn clear_damage(&self) -> io::Result<()> {
        self.integrity.store(Integrity::Incomplete);
        let moved = match self.damage.load() {
            Some(Damage::Files) => move_damaged_files(&self.shared.folder, &self.dump_path()),
            _ => Ok(()),
        };
        self.damage.store(None);
        moved
    }

    /// Saves a dump and loads it again. No command may change the data meanwhile.
    pub fn reload_dump(&self, save: bool) -> io::Result<()> {
        let mut files = self.seize_files();
        if save {
            self.save_with(&mut files, &|| false)?;
            clear(&self.shared.engine);
            self.load_image(&self.dump_path())
                .unwrap_or_else(|error| panic!("the data is gone: {error}"));
            self.note_loaded();
            return Ok(());
        }
        Dump::inspect(&self.dump_path())?;
        self.forget_data();
        self.restart_unrelated();
        self.load_image(&self.dump_path())
            .unwrap_or_else(|error| panic!("the data is gone: {error}"));
        self.resume(&mut files, None)
    }

    /// Loads the AOF again. No command may change the data meanwhile.
    pub fn reload_aof(&self) -> io::Result<()> {
        let mut files = self.seize_files();
        self.lock_aof(&mut files)?;
        self.appender().map_or(Ok(()), |appender| appender.sync_all())?;
        let manifest = self.shared.folder.read_manifest()?.ok_or(io::ErrorKind::NotFound)?;
        self.forget_data();
        self.restart_unrelated();
        let replayed =
            self.replay(manifest).unwrap_or_else(|error| panic!("the data is gone: {error}"));
        self.resume(&mut files, Some(replayed))?;
        self.shared.log.begin_reign(self.shared.log.position().reign);
        Ok(())
    }

    fn forget_data(&self) {
        self.retire_appender();
        self.hold_replies_at(self.policy().aof.then_some(0));
        clear(&self.shared.engine);
        self.shared.engine.take_unlogged_writes();
    }

    fn restart_unrelated(&self) {
        self.shared.log.restart_at(Point {
            history: History::new(Id::random(), 0),
            offset: 0,
            db: 0,
        });
    }

    fn load_newest(&self, files: &mut Files) -> io::Result<()> {
        let (folder, dump_path) = (&self.shared.folder, self.dump_path());
        let manifest = folder.read_manifest()?;
        let dump = match dump_path.try_exists()?.then(|| Dump::inspect(&dump_path)).transpose() {
            // Only an AOF that was being written has a state file, so this member's dump is not newer.
            Err(error)
                if self.shared.high_water_mark.get().is_some()
                    && manifest.is_some()
                    && folder.read_durability(Offset::MAX) != Durability::Unknown =>
            {
                tracing::warn!(%error, "The dump is damaged, so the AOF is loaded");
                move_damaged_dump(folder, &dump_path)?;
                None
            }
            dump => dump?,
        };
        let newer = match (&dump, &manifest) {
            (Some(dump), Some(manifest)) => dump.compare(folder, manifest)?,
            (Some(_), None) => Newer::Dump,
            (None, _) => Newer::Aof,
        };
        let mut replayed = manifest
            .filter(|_| newer != Newer::Dump)
            .map(|manifest| self.replay(manifest))
            .transpose()?;
        if let Newer::Unknown(reason) = newer {
            let engine = &self.shared.engine;
            if !engine.is_empty()
                || engine.libraries().is_some_and(|libraries| !libraries.sources().is_empty())
            {
                let (dump, aof) = (dump_path.display(), folder.own("*"));
                return Err(io::Error::other(format!(
                    "cannot tell whether {dump} or the AOF ({}) is newer, since {reason}; move away the one that you do not want",
                    aof.display()
                )));
            }
            tracing::warn!("The AOF holds no data, so the dump is loaded");
            replayed = None;
            self.forget_data();
            self.restart_unrelated();
        }
        if replayed.is_none() && dump.is_some() {
            self.load_image(&dump_path)?
                .into_iter()
                .for_each(|point| self.shared.log.restart_at(point));
        }
        let aof_stamp = replayed.as_ref().and_then(|replayed| replayed.stamp);
        aof_stamp.or(dump.map(|dump| dump.stamp)).inspect(|&stamp| *self.stamp.lock() = stamp);
        self.integrity.store(self.check_integrity(aof_stamp.is_some()));
        self.resume(files, replayed)
    }

    /// Compares the log that was loaded with what the previous process left about it.
    fn check_integrity(&self, is_own_aof: bool) -> Integrity {
        let end = self.shared.log.point();
        let durability = self.shared.folder.read_durability(end.offset);
        match self.shared.high_water_mark.get().and_then(|mark| mark.check(&end)) {
            Some(Err(acknowledged_offset)) => {
                tracing::warn!(
                    acknowledged_offset,
                    loaded_offset = end.offset,
                    "The files lack writes that this node has acknowledged: they were truncated or \
                     replaced. It will not be elected before its shard's in-sync nodes are back"
                );
                Integrity::Truncated
            }
            Some(Ok(())) if is_own_aof && durability != Durability::Unknown => Integrity::Complete,
            None if is_own_aof && durability == Durability::Synced => Integrity::Unproven,
            _ => Integrity::Incomplete,
        }
    }

    fn load_image(&self, path: &Path) -> Result<Option<Point>, LoadError> {
        self.progress.start(path.metadata().map_or(0, |file| file.len()));
        let loaded = read_image(&self.shared.engine, path, &self.progress)?;
        self.log_load(path);
        Ok(loaded.point())
    }

    fn replay(&self, manifest: Manifest) -> Result<Replayed, LoadError> {
        let replayed = replay(&self.shared, manifest, &self.progress)?;
        if let ((path, whole), 1.., false) =
            (&replayed.last, replayed.torn_bytes, self.policy().cut_torn_tail)
        {
            let reason = format!(
                "at offset {whole}: it ends in the middle of a command, and aof-load-truncated is no"
            );
            return Err(LoadError::new(path, reason));
        }
        self.log_load(&self.shared.folder.path);
        Ok(replayed)
    }

    fn log_load(&self, from: &Path) {
        tracing::info!(from = %from.display(), keys = self.keys(), took = ?self.progress.elapsed(), "Loaded the data");
    }

    fn keys(&self) -> u64 {
        let engine = &self.shared.engine;
        (0..engine.databases()).map(|db| engine.db_size(db).keys as u64).sum()
    }

    fn note_loaded(&self) {
        let mut status = self.status.lock();
        (status.saved_changes, status.loaded_keys) = (self.changes(), self.keys());
    }

    /// Makes the files follow the data that was just loaded.
    fn resume(&self, files: &mut Files, replayed: Option<Replayed>) -> io::Result<()> {
        self.note_loaded();
        if !self.policy().aof {
            self.stamp.lock().generation += 1;
            return self.switch_aof_off(files);
        }
        match replayed {
            Some(replayed) => self.continue_aof(replayed)?,
            None => self.rewrite_with(files, &|| false)?,
        }
        self.apply_fsync_policy()
    }

    fn continue_aof(
        &self,
        Replayed { manifest, stamp, last: (path, whole), torn_bytes, checksum }: Replayed,
    ) -> io::Result<()> {
        let folder = &self.shared.folder;
        let last = self.disk().append_to(&path)?;
        if torn_bytes > 0 {
            tracing::warn!(file = %path.display(), offset = whole, bytes = torn_bytes, "Cutting an unfinished write off the AOF");
            match self.keep_tail(&path, whole) {
                Err(error) if torn_bytes <= MAX_DROPPED_TAIL_BYTES => {
                    tracing::warn!(%error, "Cannot keep a copy of what is cut off");
                }
                kept => kept?,
            }
            last.truncate(whole)?;
        }
        // The manifest may list a file only when the ones before it are synced.
        if folder.read_manifest()?.as_ref() != Some(&manifest) {
            manifest
                .increments
                .iter()
                .try_for_each(|part| self.disk().append_to(&folder.path_of(part))?.sync())?;
            folder.write_manifest(&manifest)?;
        }
        folder.move_in(&manifest)?;
        folder.remove_unlisted(&manifest, u64::MAX);
        folder.discard(folder.own("base.next"));
        let (point, reader) = self.shared.log.read_from_head();
        let appender = Appender::new(self.shared.clone(), reader, Some((manifest, last)), checksum);
        if stamp != Some(*self.stamp.lock()) || checksum.is_none() {
            appender.begin_with(Header::new(point, *self.stamp.lock()));
        }
        self.install(&appender);
        appender.sync_all()?;
        self.status.lock().aof_base_bytes = self.aof_bytes();
        Ok(())
    }

    fn keep_tail(&self, path: &Path, from: u64) -> io::Result<()> {
        let (mut file, copy_path) = (File::open(path)?, self.shared.folder.own("torn"));
        let copy = self.disk().create(&copy_path)?;
        file.seek(SeekFrom::Start(from))?;
        io::copy(&mut file, &mut &copy)?;
        tracing::warn!(file = %copy_path.display(), "Kept a copy of what is cut off");
        copy.sync()
    }

    /// Makes a synced image of the data the AOF's base, or else the dump.
    fn keep_image(&self, files: &mut Files, image: &Path) -> io::Result<()> {
        if self.policy().aof {
            self.lock_aof(files)?;
            self.shared.folder.announce_files()?;
            let (point, reader) = self.shared.log.read_from_head();
            let (appender, number) = self.begin_aof(point, reader);
            // The AOF's folder may be on another file system.
            return match self.rebase(&appender, image, number) {
                Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
                    self.rewrite_with(files, &|| false)
                }
                rebased => rebased,
            };
        }
        if self.shared.folder.has_aof() {
            return self.save_with(files, &|| false); // only a stamp makes it newer than that AOF
        }
        self.lock_dump(files)?;
        self.disk().rename(image, &self.dump_path())?;
        *self.stamp.lock() = Dump::inspect(&self.dump_path())?.stamp;
        Ok(())
    }
}
