//! Faults of a node's files: truncation, rollback, corruption and a second process on a copy.

use keelkv_control::{Control, Millis};

use super::machine::{Files, Machine};
use super::world::World;

/// Long enough for a process to register, or to find that another holds its node id.
const REGISTRATION_TIMEOUT: Millis = 20_000;

#[derive(Clone, Copy, Debug)]
pub enum FileFault {
    TruncateAof,
    CorruptAof,
    RollBackAof,
    /// Also the Raft file.
    RollBackDirectory,
    CorruptRaftFile,
}

/// The state of a process while a copy of its files starts elsewhere.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OriginalState {
    Running,
    Paused,
    Isolated,
    Killed,
    /// It runs, and the network of the copy comes up late.
    UnreachableByCopy,
}

impl FileFault {
    pub const ALL: [Self; 5] = [
        Self::TruncateAof,
        Self::CorruptAof,
        Self::RollBackAof,
        Self::RollBackDirectory,
        Self::CorruptRaftFile,
    ];
}

impl World {
    /// Kills the machine's process and changes its files. The machine may also reboot, unless the
    /// mirror is needed to repair its Raft file: then the process starts at once.
    pub fn damage_files(&mut self, at: usize, fault: FileFault, reboots: bool) {
        self.note(at, format_args!("{fault:?}, reboots: {reboots}"));
        self.checker.has_file_faults = true;
        self.kill(at);
        let (machine, rng) = (&mut self.machines[at], &mut self.rng);
        let older = machine.older_files.clone().filter(|files| files.node == machine.files.node);
        match (fault, older) {
            (FileFault::TruncateAof, _) => machine.files.truncate_aof(rng),
            (FileFault::CorruptAof, _) => machine.files.is_aof_corrupt = true,
            (FileFault::RollBackAof, Some(older)) => machine.files.restore_aof(older),
            (FileFault::RollBackDirectory, Some(older)) if machine.has_mirror() => {
                machine.restore_files(older);
                return self.start(at);
            }
            (FileFault::CorruptRaftFile, _) if machine.has_mirror() => {
                machine.files.records.clear();
                return self.start(at);
            }
            _ => {}
        }
        if reboots {
            machine.reboot();
        }
    }

    /// Whether Raft can bear a member that forgets its votes and entries: every process runs and
    /// has applied the same log, and the member is not the only voter.
    pub fn may_lose_raft_state(&self, at: usize) -> bool {
        let Some((topology, node)) = self.topology().zip(self.machines[at].files.node) else {
            return false;
        };
        let status = self.machines[at].control().map(Control::raft);
        let is_steady = |machine: &Machine| {
            machine.control().is_some_and(|control| {
                control.is_registered()
                    && control.topology() == topology
                    && Some(control.raft()) == status
            }) && machine.paused_until.max(machine.synced_at) <= self.now
        };
        self.network.cuts.is_empty()
            && status.is_some_and(|status| status.leader.is_some())
            && topology.roster.len() == self.machines.len()
            && (topology.voters.len() >= 3 || !topology.is_voter(node))
            && self.machines.iter().all(is_steady)
    }

    /// Starts a process from `files` on a new machine, and runs until only one process holds the
    /// node id. That one is then the machine `at`. Returns whether it is the copy.
    pub fn start_copy(&mut self, at: usize, files: Files, original: OriginalState) -> bool {
        self.note(at, format_args!("is {original:?} while a copy of its files starts"));
        self.checker.has_file_faults = true;
        let was_away = std::mem::replace(&mut self.operator_is_away, true);
        let copy = self.add_machine(self.machines[at].with_files(files));
        let duration = self.rng.u64(..2_500);
        match original {
            OriginalState::Running => {}
            OriginalState::Paused => self.machines[at].paused_until = self.now + duration,
            OriginalState::Isolated => self.network.isolate(&[at], copy + 1),
            OriginalState::UnreachableByCopy => self.network.isolate(&[copy], copy + 1),
            OriginalState::Killed => self.kill(at),
        }
        self.start(copy);
        self.run_for(duration);
        self.network.cuts.clear();
        // A copy whose topology has only outdated addresses never reaches the cluster.
        let deadline = self.now + REGISTRATION_TIMEOUT / 2;
        self.run_until("one process holds the node id", REGISTRATION_TIMEOUT, |world| {
            match [at, copy].map(|at| world.machines[at].control()) {
                [_, Some(copy)] if world.now > deadline && !copy.is_registered() => true,
                [Some(_), Some(_)] => false,
                [Some(control), None] | [None, Some(control)] => {
                    control.is_registered() || !control.is_member()
                }
                [None, None] => true,
            }
        });
        let get_incarnation = |at: usize| self.machines[at].last_registered;
        let is_replaced = get_incarnation(copy) > get_incarnation(at);
        self.remove_last_machine(is_replaced.then_some(at));
        self.operator_is_away = was_away;
        is_replaced
    }
}
