//! Syncs the increments, and lists them in the manifest.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, mem, thread};

use keelkv_engine::Conditions;
use keelkv_persist::manifest::{Manifest, Part};

use super::{Appender, MAX_UNSYNCED_MS, RETRY_AFTER, SYNC_AFTER_MS, has_ended};
use crate::{Fsync, boot_millis};

impl Appender {
    pub(super) fn keep_syncing(&self) {
        let mut guard = self.tail.lock();
        while let Some(tail) = &*guard {
            let delay_ms = match **self.shared.fsync.load() {
                _ if tail.is_live && !tail.unlisted.is_empty() => 0,
                Fsync::Always => 0,
                Fsync::EverySecond => SYNC_AFTER_MS,
                Fsync::Never => u64::MAX,
            };
            let due_ms =
                tail.dirty_since_ms.map_or(u64::MAX, |since| since.saturating_add(delay_ms));
            match due_ms.saturating_sub(boot_millis()) {
                0 => parking_lot::MutexGuard::unlocked(&mut guard, || {
                    if self.sync(None).is_err() {
                        thread::sleep(RETRY_AFTER);
                    }
                }),
                // The policy may change meanwhile.
                wait_ms => drop(
                    self.sync_wanted
                        .wait_for(&mut guard, Duration::from_millis(wait_ms.min(SYNC_AFTER_MS))),
                ),
            }
        }
    }

    /// Syncs what has been written, and then lists the new increments and the new base.
    pub(super) fn sync(&self, base: Option<&Part>) -> io::Result<()> {
        let mut listed = self.manifest.lock();
        let (files, unlisted, written) = {
            let mut guard = self.tail.lock();
            let tail = guard.as_mut().ok_or_else(has_ended)?;
            tail.syncing_since_ms = tail.syncing_since_ms.or(tail.dirty_since_ms.take());
            tail.dirty_since_ms = None;
            (tail.files.clone(), tail.unlisted.clone(), tail.written())
        };
        let (gauges, started_ms) = (&self.shared.gauges, boot_millis());
        gauges.busy_since_ms[1].store(started_ms, Relaxed);
        let synced = files.iter().try_for_each(|file| file.sync());
        gauges.busy_since_ms[1].store(0, Relaxed);
        // After a failed sync the kernel may have dropped the data, and would not say so again.
        synced.inspect_err(|error| self.break_off(&mut self.tail.lock(), error))?;

        let Some(mut manifest) = listed.clone().or(base.map(|_| Manifest::default())) else {
            self.tail.lock().iter_mut().for_each(|tail| tail.syncing_since_ms = None);
            return Ok(());
        };
        manifest.increments.extend_from_slice(&unlisted);
        if let Some(base) = base {
            manifest.base = Some(base.clone());
            manifest.increments.retain(|increment| increment.number >= base.number);
        }
        let changed = listed.as_ref() != Some(&manifest);
        if changed {
            let written = self.shared.folder.write_manifest(&manifest);
            written.inspect_err(|error| self.break_off(&mut self.tail.lock(), error))?;
        }

        let mut guard = self.tail.lock();
        let tail = guard.as_mut().ok_or_else(has_ended)?;
        tail.files.drain(..files.len().saturating_sub(1));
        tail.unlisted.drain(..unlisted.len());
        let now_ms = boot_millis();
        let was_late =
            tail.syncing_since_ms.take().is_some_and(|since| now_ms >= since + MAX_UNSYNCED_MS);
        gauges.delayed_syncs.fetch_add(was_late.into(), Relaxed);
        if changed || !tail.is_live {
            gauges.bytes.store(
                manifest.parts().map(|part| self.shared.folder.size_of(part)).sum(),
                Relaxed,
            );
        }
        (*listed, tail.synced) = (Some(manifest), written);
        gauges.synced.store(written, Relaxed);
        if !mem::replace(&mut tail.is_live, true) {
            gauges.is_live.store(true, Relaxed);
            self.shared.engine.set_condition(Conditions::AOF_FAILING, tail.is_failing);
        }
        self.release(tail, tail.reported.max(written));
        self.report(tail, now_ms);
        Ok(())
    }
}
