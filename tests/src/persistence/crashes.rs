//! Crashes at every step of a save, a rewrite, a switch and a full resync; and disks that fail.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::{fs, io, thread};

use keelkv_engine::Seen;
use keelkv_persist::disk::{Disk, Observer, Step};
use keelkv_replication::{Fsync, Integrity, Point, Policy, Storage, Verdict, write_image};

use super::rig::Rig;
use super::wreckage::{Promise, Wreck, Wreckage};
use crate::harness::{wait_for, wait_until};

fn policy(aof: bool, fsync: Fsync) -> Policy {
    Policy { aof, fsync, cut_torn_tail: true, ..Policy::default() }
}

/// Counts in two databases at once, and ends in the second, so that an increment needs a SELECT.
fn count(rig: &Rig) -> u64 {
    rig.run(["MULTI", "INCR count", "SELECT 1", "INCR count", "EXEC"]);
    counted(rig)
}

fn counted(rig: &Rig) -> u64 {
    let [first, second] = [0, 1].map(|db| rig.run([&format!("SELECT {db}"), "GET count"]));
    assert_eq!(first, second, "a transaction is whole or absent");
    first.lines().nth(1).map_or(0, |count| count.parse().unwrap())
}

fn settle(storage: &Storage) {
    wait_until("the keeper has nothing to do", || {
        let status = storage.status();
        [status.save, status.rewrite]
            .iter()
            .all(|job| !job.is_requested && job.running_since.is_none())
            && status.policy.aof == storage.synced_offset().is_some()
    });
}

struct Story {
    rig: Rig,
    storage: Arc<Storage>,
    promise: Arc<Mutex<Promise>>,
    fsync: Fsync,
    /// Where the log was after each count.
    points: BTreeMap<u64, Point>,
}

impl Story {
    fn write(&mut self, has_aof: bool) {
        let count = count(&self.rig);
        self.points.insert(count, self.rig.0.log.point());
        if has_aof {
            let synced = self.storage.synced_offset().unwrap();
            let synced = self.points.iter().rfind(|(_, point)| point.offset <= synced);
            let synced = if self.fsync == Fsync::Always {
                count
            } else {
                synced.map_or(0, |(&count, _)| count)
            };
            self.keep(count, synced);
        }
    }

    fn keep(&self, after_kill: u64, after_power_cut: u64) {
        let mut promise = self.promise.lock().unwrap();
        *promise =
            Promise { after_kill, after_power_cut: promise.after_power_cut.max(after_power_cut) };
    }

    /// Writes go on during the job, after which all that came before it is safe.
    fn meanwhile(&mut self, has_aof: bool, job: impl FnOnce(&Storage)) {
        let before = counted(&self.rig);
        job(&self.storage);
        (0..3).for_each(|_| self.write(has_aof));
        settle(&self.storage);
        let after_kill = self.promise.lock().unwrap().after_kill.max(before);
        self.keep(after_kill, before);
    }

    fn resync(&mut self) {
        let primary = Rig::new();
        primary.run(["SET count 1000", "SELECT 1", "SET count 1000"]);
        let mut image = Vec::new();
        let point =
            write_image(&primary.0.engine, &primary.0.log, &mut image, |point, _| point).unwrap();
        fs::write(self.storage.incoming_path(), image).unwrap();
        self.storage.replace_with_incoming(point.clone(), false).unwrap();
        self.points.insert(1000, point);
        self.keep(1000, 1000);
    }
}

fn crash_everywhere(aof: bool, fsync: Fsync, tell: impl FnOnce(&mut Story)) {
    let (folder, rig, promise) =
        (tempfile::tempdir().unwrap(), Rig::new(), Arc::<Mutex<Promise>>::default());
    let promised = promise.clone();
    let wreckage = Arc::new(Wreckage::new(folder.path(), move || *promised.lock().unwrap()));
    let storage =
        rig.open(folder.path(), policy(aof, fsync), Disk::observed_by(wreckage.clone())).unwrap();
    let mut story = Story { rig, storage, promise, fsync, points: BTreeMap::new() };
    story.write(aof);
    tell(&mut story);
    story.storage.close(!story.storage.status().policy.aof, false).unwrap();
    let last = counted(&story.rig);
    story.keep(last, last);

    let wrecks = wreckage.take();
    assert!(wrecks.len() > 10);
    for (wreck, promised) in wrecks {
        let sizes: Vec<_> = wreck.iter().map(|(path, bytes)| (path, bytes.len())).collect();
        let (count, point) =
            restart(&wreck).unwrap_or_else(|error| panic!("{error} with {sizes:?}"));
        assert!(count >= promised, "only {count} of {promised} writes are in {sizes:?}");
        if count > 0 {
            // The SELECT before a transaction is whole even if the transaction is not.
            let (last, next) = (&story.points[&count], story.points.get(&(count + 1)));
            let is_between =
                point.offset > last.offset && next.is_some_and(|next| point.offset < next.offset);
            assert!(
                point == *last || is_between && point.history == last.history,
                "{point:?} in {sizes:?}"
            );
        }
    }
}

fn restart(wreck: &Wreck) -> io::Result<(u64, Point)> {
    let (folder, rig) = (tempfile::tempdir()?, Rig::new());
    fs::create_dir(folder.path().join("aof"))?;
    wreck.iter().try_for_each(|(path, bytes)| fs::write(folder.path().join(path), bytes))?;
    let _storage = rig.open(folder.path(), policy(true, Fsync::Never), Disk::default())?;
    Ok((counted(&rig), rig.0.log.point()))
}

#[test]
fn a_crash_during_a_save_or_a_rewrite_keeps_what_the_policy_promised() {
    for fsync in [Fsync::EverySecond, Fsync::Always] {
        crash_everywhere(true, fsync, |story| {
            story.meanwhile(true, Storage::request_save);
            story.meanwhile(true, Storage::request_rewrite);
        });
    }
}

#[test]
fn a_crash_while_the_aof_is_switched_finds_the_newer_files() {
    crash_everywhere(true, Fsync::Never, |story| {
        story.meanwhile(false, |storage| storage.set_policy(policy(false, Fsync::Never)));
        story.meanwhile(false, Storage::request_save);
        story.meanwhile(false, |storage| storage.set_policy(policy(true, Fsync::Never)));
        story.write(true);
    });
}

#[test]
fn a_crash_during_a_full_resync_leaves_the_old_data_or_the_new() {
    for aof in [true, false] {
        crash_everywhere(aof, Fsync::Always, |story| {
            story.meanwhile(aof, Storage::request_save);
            story.resync();
            story.write(aof);
        });
    }
}

#[derive(Default)]
struct BadDisk {
    syncs_fail: AtomicBool,
    syncs_hang: AtomicBool,
}

impl Observer for BadDisk {
    fn step(&self, step: Step<'_>, run: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
        if let Step::Sync(_) = step {
            wait_until("the disk is back", || !self.syncs_hang.load(SeqCst));
            if self.syncs_fail.load(SeqCst) {
                return Err(io::Error::other("a bad block"));
            }
        }
        run()
    }
}

fn on_bad_disk(fsync: Fsync, test: impl FnOnce(&Rig, &Storage, &BadDisk)) {
    let (folder, rig, disk) = (tempfile::tempdir().unwrap(), Rig::new(), Arc::<BadDisk>::default());
    let storage =
        rig.open(folder.path(), policy(true, fsync), Disk::observed_by(disk.clone())).unwrap();
    test(&rig, &storage, &disk);
    let expected = count(&rig);
    storage.close(false, false).unwrap();
    drop(storage);
    let copy = Rig::new();
    let reopened = wait_for("the files are unlocked", || {
        copy.open(folder.path(), policy(false, fsync), Disk::default()).ok()
    });
    assert_eq!((counted(&copy), reopened.get_integrity()), (expected, Integrity::Unproven));
}

fn is_held(rig: &Rig, seen: Seen) -> bool {
    rig.0.log.commit.verdict(seen) == Verdict::Wait
}

#[test]
fn after_a_failed_sync_nothing_is_acknowledged_until_the_aof_is_written_anew() {
    on_bad_disk(Fsync::Always, |rig, storage, disk| {
        count(rig);
        disk.syncs_fail.store(true, SeqCst);
        let (_, seen) = rig.start(["SET k v"]);
        wait_until("a rewrite has failed too", || storage.status().rewrite.failures > 0);
        assert!(storage.is_sick() && is_held(rig, seen));
        assert!(rig.run(["SET other v"]).starts_with("-MISCONF"));
        disk.syncs_fail.store(false, SeqCst);
        wait_until("the write is acknowledged", || !is_held(rig, seen));
        settle(storage);
        assert!(!storage.is_sick());
    });
}

#[test]
fn everysec_stops_acknowledging_when_a_sync_is_a_second_late() {
    on_bad_disk(Fsync::EverySecond, |rig, storage, disk| {
        disk.syncs_hang.store(true, SeqCst);
        let (_, first) = rig.start(["SET k v"]);
        wait_until("the first write is acknowledged", || !is_held(rig, first));
        // The passing of time is what is tested.
        thread::sleep(std::time::Duration::from_millis(1100));
        let bytes = storage.aof_bytes();
        let (_, late) = rig.start(["SET k w"]);
        wait_until("the late write is in the file", || storage.aof_bytes() > bytes);
        assert!(is_held(rig, late));
        disk.syncs_hang.store(false, SeqCst);
        wait_until("the late write is acknowledged", || !is_held(rig, late));
        assert_eq!(storage.delayed_syncs(), 1);
    });
}

#[test]
fn the_state_file_tells_whether_a_write_can_have_been_lost() {
    let complete_after = |fsync, is_closed, is_rebooted| {
        let (folder, rig) = (tempfile::tempdir().unwrap(), Rig::new());
        let storage = rig.open(folder.path(), policy(true, fsync), Disk::default()).unwrap();
        assert_eq!(
            storage.get_integrity(),
            Integrity::Incomplete,
            "an empty folder may be a lost disk"
        );
        count(&rig);
        if is_closed {
            storage.close(false, false).unwrap();
        }
        drop(storage);
        let note = folder.path().join("aof/log.state");
        if let (Ok(boot), true) =
            (fs::read_to_string("/proc/sys/kernel/random/boot_id"), is_rebooted)
        {
            fs::write(&note, fs::read_to_string(&note).unwrap().replace(boot.trim(), "another"))
                .unwrap();
        }
        let reopen = |aof| {
            let open = || Rig::new().open(folder.path(), policy(aof, fsync), Disk::default()).ok();
            wait_for("the files are unlocked", open).get_integrity() == Integrity::Unproven
        };
        let is_complete = reopen(false);
        assert!(!reopen(true), "it has run without the AOF");
        is_complete
    };
    assert!(!complete_after(Fsync::EverySecond, false, false), "a boot id is no proof");
    assert!(!complete_after(Fsync::EverySecond, false, true));
    assert!(complete_after(Fsync::EverySecond, true, true));
    assert!(complete_after(Fsync::Always, false, true));
}
