//! A machine: its clock, its disk, and the process that may be running on it.

use std::collections::VecDeque;
use std::mem;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use keelkv_control::{
    Control, Integrity, Millis, NodeId, Position, Profile, Record, RestartError, Saved, Settings,
    Write, WriteId,
};

use super::data::{Data, Entry};

pub const NODE_TIMEOUT: Millis = 500;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Aof {
    Off,
    EverySecond,
    Always,
}

pub struct Machine {
    pub ip: IpAddr,
    pub settings: Settings,
    pub aof: Aof,
    /// Its clock's milliseconds in a thousand true ones.
    clock_rate: u64,
    /// A true time, and what its clock showed then.
    clock_origin: (Millis, Millis),
    pub paused_until: Millis,
    /// Until then the workers are busy, while the control plane goes on.
    pub busy_until: Millis,
    /// Its clients do not write. A write that cannot commit would hold back every later read.
    pub reads_only: bool,
    /// Where its log ended when it was last in no shard. An operator has given that data up.
    pub disowned: Option<Position>,
    pub process: Option<Process>,
    /// Counts process starts, so that one's events do not reach the next.
    pub starts: u64,
    /// The highest incarnation under which a process of this machine was registered.
    pub last_registered: u64,
    /// The last such incarnation whose data was damaged.
    pub last_damaged: u64,
    pub files: Files,
    /// A copy that was taken earlier.
    pub older_files: Option<Files>,
    /// The mirror of the Raft file, and the length and last entry of the log that was acknowledged.
    /// A reboot drops both.
    mirror: Vec<Record>,
    high_water_mark: Option<(usize, Option<Entry>)>,
    unsynced: VecDeque<Write>,
    pub synced_at: Millis,
}

/// The data directory.
#[derive(Clone, Default)]
pub struct Files {
    pub node: Option<NodeId>,
    pub records: Vec<Record>,
    /// The AOF, and how much of it would survive a power cut.
    pub aof: Vec<Entry>,
    synced_len: usize,
    /// How much of it is a snapshot, which cannot be truncated and still load.
    base_len: usize,
    pub is_aof_corrupt: bool,
    /// The state file says that the AOF has all that was acknowledged.
    shows_no_loss: bool,
}

impl Files {
    pub fn truncate_aof(&mut self, rng: &mut fastrand::Rng) {
        self.aof.truncate(rng.usize(self.base_len..=self.aof.len()));
        self.synced_len = self.aof.len();
    }

    pub fn restore_aof(&mut self, older: Self) {
        *self = Self { node: self.node, records: std::mem::take(&mut self.records), ..older };
    }
}

fn apply_write(records: &mut Vec<Record>, write: &Write) {
    if write.replace {
        records.clear();
    }
    records.extend_from_slice(&write.records);
}

pub struct Process {
    pub control: Control,
    pub data: Data,
    pub loaded_at: Millis,
    pub next_tick: Millis,
    /// The last directive that is on its way to the data plane.
    pub announced: u64,
}

pub fn ip(number: usize) -> IpAddr {
    Ipv4Addr::from_bits(0x0a00_0000 + number as u32).into()
}

impl Machine {
    pub fn new(index: usize) -> Self {
        let profile = Profile {
            port: 6379,
            bus_port: 16379,
            name: format!("node-{index}"),
            zone: format!("zone-{}", index % 3),
            migration_barrier: Some(1),
            ..Profile::default()
        };
        Self {
            ip: ip(index),
            settings: Settings {
                node_timeout: NODE_TIMEOUT,
                asynchronous: false,
                priority: 100,
                has_seeds: false,
                profile,
            },
            aof: Aof::EverySecond,
            clock_rate: 1000,
            clock_origin: (0, index as u64 * 7_919),
            paused_until: 0,
            busy_until: 0,
            reads_only: false,
            disowned: None,
            process: None,
            starts: 0,
            last_registered: 0,
            last_damaged: 0,
            files: Files::default(),
            older_files: None,
            mirror: Vec::new(),
            high_water_mark: None,
            unsynced: VecDeque::new(),
            synced_at: 0,
        }
    }

    /// Returns another machine with the same settings, whose data directory is `files`.
    pub fn with_files(&self, files: Files) -> Self {
        Self { settings: self.settings.clone(), aof: self.aof, files, ..Self::new(0) }
    }

    pub fn bus_address(&self) -> SocketAddr {
        SocketAddr::new(self.ip, self.settings.profile.bus_port)
    }

    /// Machines' clocks have nothing in common.
    pub fn clock(&self, now: Millis) -> Millis {
        self.clock_origin.1 + (now - self.clock_origin.0) * self.clock_rate / 1000
    }

    pub fn set_clock_rate(&mut self, now: Millis, rate: u64) {
        (self.clock_origin, self.clock_rate) = ((now, self.clock(now)), rate);
    }

    pub fn control(&self) -> Option<&Control> {
        self.process.as_ref().map(|process| &process.control)
    }

    /// The data that it has, or would start with.
    pub fn log(&self) -> &[Entry] {
        match &self.process {
            Some(Process { data, .. }) if data.is_damaged => &[],
            Some(Process { data, .. }) => &data.log,
            None if self.files.is_aof_corrupt => &[],
            None => &self.files.aof,
        }
    }

    pub fn has_mirror(&self) -> bool {
        !self.mirror.is_empty()
    }

    pub fn start(&mut self, now: Millis, loading_time: Millis, rng: &mut fastrand::Rng) {
        self.sync(WriteId::MAX);
        let (stored, mirrored) = (mem::take(&mut self.files.records), mem::take(&mut self.mirror));
        let saved = match self.files.node {
            None => Saved::new(NodeId::random(rng), &self.settings, rng),
            node => match Saved::restart(node, stored, mirrored.clone(), rng) {
                // The operator deletes the Raft file, as the error says.
                Err(RestartError::Outdated) => Saved::restart(node, Vec::new(), mirrored, rng),
                restarted => restarted,
            }
            .expect("the records make sense"),
        };
        (self.files.node, self.files.records) = (Some(saved.node()), saved.records());
        self.mirror = saved.records();
        let mut data = Data::new(self.log().to_vec(), self.check_integrity());
        data.is_damaged = self.files.is_aof_corrupt;
        self.files.shows_no_loss = true;
        let control = Control::new(self.settings.clone(), saved, self.clock(now), rng.u64(..));
        self.starts += 1;
        (self.paused_until, self.busy_until) = (0, 0);
        self.process = Some(Process {
            control,
            data,
            loaded_at: now + loading_time,
            next_tick: now,
            announced: 0,
        });
    }

    fn check_integrity(&self) -> Integrity {
        let is_reached = |(len, last): (usize, Option<Entry>)| {
            self.files.aof.get(..len).is_some_and(|prefix| prefix.last() == last.as_ref())
        };
        match self.high_water_mark.map(is_reached) {
            Some(true) if self.files.shows_no_loss => Integrity::Complete,
            None if self.files.shows_no_loss && self.aof == Aof::Always => Integrity::Unproven,
            Some(false) => Integrity::Truncated,
            _ => Integrity::Incomplete,
        }
    }

    /// Writes that the process had not yet handed to the kernel are lost. The mirror gets each last.
    pub fn kill(&mut self, rng: &mut fastrand::Rng) {
        if self.process.take().is_some() {
            self.files.shows_no_loss &= self.aof != Aof::Off;
            self.unsynced.truncate(rng.usize(..=self.unsynced.len()));
            self.mirror.clone_from(&self.files.records);
            let mirrored = self.unsynced.iter().take(rng.usize(..=self.unsynced.len()));
            mirrored.for_each(|write| apply_write(&mut self.mirror, write));
            self.sync(WriteId::MAX);
        }
    }

    /// A kill after which none of those has reached the disk.
    pub fn lose_unsynced(&mut self, rng: &mut fastrand::Rng) {
        self.unsynced.clear();
        self.kill(rng);
    }

    /// Drops what is not in the data directory. The process must have ended.
    pub fn reboot(&mut self) {
        (self.mirror, self.high_water_mark) = Default::default();
    }

    pub fn cut_power(&mut self, rng: &mut fastrand::Rng) {
        self.kill(rng);
        self.reboot();
        let files = &mut self.files;
        files.aof.truncate(rng.usize(files.synced_len..=files.aof.len()));
        files.synced_len = files.aof.len();
        files.shows_no_loss &= self.aof == Aof::Always;
    }

    pub fn wipe(&mut self) {
        (self.process, self.older_files) = (None, None);
        self.restore_files(Files::default());
    }

    pub fn restore_files(&mut self, files: Files) {
        self.files = files;
        self.unsynced.clear();
    }

    pub fn write(&mut self, write: Write) {
        self.unsynced.push_back(write);
    }

    pub fn is_synced(&self) -> bool {
        self.unsynced.iter().all(|write| !write.sync)
    }

    pub fn sync(&mut self, through: WriteId) {
        while let Some(write) = self.unsynced.pop_front_if(|write| write.id <= through) {
            apply_write(&mut self.files.records, &write);
        }
    }

    /// Hands the log to the kernel, and with `sync` to the disk.
    pub fn write_aof(&mut self, sync: bool) {
        let (Some(Process { data, .. }), files) = (&mut self.process, &mut self.files) else {
            return;
        };
        if data.is_damaged {
            return;
        }
        files.is_aof_corrupt = false;
        if self.aof == Aof::Off {
            return;
        }
        let replaced = mem::take(&mut data.replaced);
        if replaced {
            files.aof.clear();
            files.base_len = data.log.len();
        }
        files.aof.extend(&data.log[files.aof.len()..]);
        if data.may_acknowledge {
            self.high_water_mark = Some((data.log.len(), data.log.last().copied()));
        }
        data.ledger.set_disk(Some(data.head()));
        if sync || replaced || self.aof == Aof::Always {
            files.synced_len = files.aof.len();
        }
    }
}
