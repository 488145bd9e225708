//! Saving a dump, rewriting the AOF, and ending it. All of these block.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use keelkv_engine::{Conditions, Offset};
use keelkv_persist::disk::DiskFile;
use keelkv_persist::rdb::Encoder;

use super::aof::{Appender, Durability, Header};
use super::stamp::STAMP_FIELD;
use super::{Files, Fsync, Storage};
use crate::image::{Style, write_styled_image};
use crate::{Point, Reader};

/// An image is sent on to the disk in steps of this size, so that the AOF's syncs never queue
/// behind all of it.
const WRITE_BACK_BYTES: u64 = 8 << 20;

impl Storage {
    /// Saves a dump, after whatever is running in the background.
    pub fn save(&self) -> io::Result<()> {
        self.status.lock().save.started += 1;
        self.save_with(&mut self.files.lock(), &|| false)
    }

    /// Leaves the files ready for the process to end: nothing more is acknowledged through the
    /// AOF. On an error the node goes on as before, unless `force` is set.
    pub fn close(&self, save: bool, force: bool) -> io::Result<()> {
        let (save, force) = (save && !self.is_damaged(), force || self.is_damaged());
        let lacks_aof = || self.policy().aof && self.synced_offset().is_none() && !force;
        // Without these, nothing may wait for a command: a script could be running forever.
        let mut files = (save || lacks_aof()).then(|| self.seize_files());
        if let Some(files) = &mut files {
            if lacks_aof() {
                self.rewrite_with(files, &|| false)?;
            }
            match save.then(|| self.save_with(files, &|| false)) {
                Some(Err(error)) if force => tracing::warn!(%error, "Stopping without a dump"),
                Some(saved) => saved?,
                None => {}
            }
        }
        let _marked = self.marked.lock();
        self.is_closed.store(true, Relaxed);
        let Some(appender) = self.appender().filter(|_| self.synced_offset().is_some()) else {
            return Ok(());
        };
        if let Err(error) =
            appender.close().and_then(|end| self.shared.folder.mark(Durability::Synced, end))
        {
            tracing::warn!(%error, "Cannot close the AOF");
        }
        Ok(())
    }

    pub(super) fn save_with(
        &self,
        files: &mut Files,
        give_way: &dyn Fn() -> bool,
    ) -> io::Result<()> {
        self.lock_dump(files)?;
        let next = self.dump_path().with_added_extension("next");
        let changes = self.write_file(&next, false, give_way, |_, _, encoder| {
            encoder.aux(STAMP_FIELD, self.stamp.lock().to_string());
            self.changes()
        });
        let saved = changes.and_then(|changes| {
            // The next start prefers the AOF, so it must have all that the dump has.
            self.appender().map(|appender| appender.sync_all());
            self.disk().rename(&next, &self.dump_path()).map(|()| changes)
        });
        self.note_saved(saved.inspect_err(|_| self.shared.folder.discard(next))?);
        Ok(())
    }

    /// Also starts the AOF, if none is being written.
    pub(super) fn rewrite_with(
        &self,
        files: &mut Files,
        give_way: &dyn Fn() -> bool,
    ) -> io::Result<()> {
        let folder = &self.shared.folder;
        self.lock_aof(files)?;
        folder.announce_files()?;
        let running = self.appender().filter(|appender| !appender.has_ended());
        if running.is_none() {
            self.retire_appender();
        }
        let next = folder.own("base.next");
        let rewritten = self.write_file(&next, true, give_way, |point, reader, _| match &running {
            Some(appender) => (appender.clone(), appender.switch(*self.stamp.lock())),
            None => self.begin_aof(point, reader),
        });
        let rebased =
            rewritten.and_then(|(appender, number)| self.rebase(&appender, &next, number));
        rebased.inspect_err(|_| {
            folder.discard(next);
            if running.is_none() {
                self.retire_appender();
            }
        })
    }

    /// Starts an AOF that needs a base, whose number is returned.
    pub(super) fn begin_aof(&self, point: Point, reader: Reader) -> (Arc<Appender>, u64) {
        let appender = Appender::new(self.shared.clone(), reader, None, None);
        let number = appender.begin_with(Header::new(point, *self.stamp.lock()));
        self.install(&appender);
        (appender, number)
    }

    pub(super) fn install(&self, appender: &Arc<Appender>) {
        appender.run(self.runtime.get().expect("the files are open"));
        *self.appender.lock() = Some(appender.clone());
    }

    /// Makes a synced image the AOF's base.
    pub(super) fn rebase(&self, appender: &Appender, image: &Path, number: u64) -> io::Result<()> {
        let folder = &self.shared.folder;
        let base = folder.base(number);
        self.disk().rename(image, &folder.path_of(&base))?;
        appender.rebase(&base)?;
        *self.marked.lock() = None; // its offset may be that of another log
        self.status.lock().aof_base_bytes = self.aof_bytes();
        Ok(())
    }

    /// Stops writing the AOF. From here on, dumps are newer than it.
    pub(super) fn retire_appender(&self) {
        let Some(appender) = self.appender.lock().take() else { return };
        if self.synced_offset().is_some()
            && let Err(error) = appender.close()
        {
            tracing::warn!(%error, "Cannot close the AOF");
        }
        appender.end();
        self.stamp.lock().generation += 1;
    }

    /// Lets writes be acknowledged without an AOF.
    pub(super) fn switch_aof_off(&self, files: &Files) -> io::Result<()> {
        self.retire_appender();
        self.shared.high_water_mark.get().inspect(|mark| mark.clear());
        if files.aof_lock.is_some() {
            self.mark(Durability::Unknown)?;
        }
        self.hold_replies_at(None);
        self.shared.engine.set_condition(Conditions::AOF_FAILING, false);
        Ok(())
    }

    pub(super) fn hold_replies_at(&self, offset: Option<Offset>) {
        self.shared.log.commit.update(|ledger| ledger.set_disk(offset));
    }

    /// Brings the note for the next start, and then the way of syncing, in line with the policy.
    pub(super) fn apply_fsync_policy(&self) -> io::Result<()> {
        let fsync = self.policy().fsync;
        self.mark(match (self.synced_offset().is_some(), fsync) {
            (false, _) => Durability::Unknown,
            (true, Fsync::Always) => Durability::Synced,
            (true, _) => Durability::Written,
        })?;
        let status = self.status.lock();
        if status.policy.fsync == fsync && **self.shared.fsync.load() != fsync {
            self.shared.fsync.store(fsync.into());
        }
        Ok(())
    }

    fn mark(&self, durability: Durability) -> io::Result<()> {
        let mut marked = self.marked.lock();
        if *marked != Some(durability) && !self.is_closed.load(Relaxed) {
            if let (Durability::Synced, Some(appender)) = (durability, self.appender()) {
                appender.sync_all()?;
            }
            *marked = None;
            self.shared.folder.mark(durability, self.synced_offset().unwrap_or(0))?;
            *marked = Some(durability);
        }
        Ok(())
    }

    fn write_file<T>(
        &self,
        path: &Path,
        is_aof_base: bool,
        give_way: &dyn Fn() -> bool,
        at_barrier: impl FnOnce(Point, Reader, &mut Encoder) -> T,
    ) -> io::Result<T> {
        let (engine, file) = (&self.shared.engine, self.disk().create(path)?);
        let mut out = ImageFile { file: &file, give_way, len: 0, sent_on: 0 };
        let style = Style { compress: engine.settings().rdb_compression, is_aof_base };
        let result = write_styled_image(engine, &self.shared.log, &mut out, style, at_barrier)?;
        file.sync()?;
        match self.is_damaged() {
            true => Err(io::Error::other("the data is damaged, and must not replace the files")),
            false => Ok(result),
        }
    }
}

struct ImageFile<'a> {
    file: &'a DiskFile,
    give_way: &'a dyn Fn() -> bool,
    len: u64,
    sent_on: u64,
}

impl Write for ImageFile<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if (self.give_way)() {
            return Err(io::Error::new(io::ErrorKind::ConnectionAborted, "it was cancelled"));
        }
        let count = self.file.write(bytes)?;
        self.len += count as u64;
        if self.len - self.sent_on >= WRITE_BACK_BYTES {
            self.file.start_sync(std::mem::replace(&mut self.sent_on, self.len));
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
