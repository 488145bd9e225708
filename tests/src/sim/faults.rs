//! What goes wrong in a seeded run.

use clap::ValueEnum;
use keelkv_control::{Command, FailoverMode, Millis, Request};

use super::machine::{Aof, ip};
use super::network::{Lane, Network};
use super::storage_faults::{FileFault, OriginalState};
use super::world::World;

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Fault {
    Kill,
    CutPower,
    CutPowerToShard,
    Stop,
    Wipe,
    Move,
    Pause,
    BusyWorkers,
    SlowDisk,
    Sicken,
    LoseBacklog,
    Isolate,
    Split,
    CutOneWay,
    CutLane,
    Failover,
    ForceFailover,
    Forget,
    Reset,
    DamageFiles,
    /// All nodes of the shard are killed, and the one with the damaged files starts first.
    DamageFilesInStoppedShard,
    FailRecord,
    StartCopy,
}

pub struct Faults {
    /// Each run has only some kinds, so that rare combinations get their turn.
    kinds: Vec<Fault>,
    /// The longest time between faults.
    pub pace: Millis,
    addresses_used: usize,
    /// No member is removed until then: the last removal may still be under way.
    next_removal: Millis,
}

impl Faults {
    pub fn new(world: &mut World) -> Self {
        let rng = &mut world.rng;
        let pick = |rng: &mut fastrand::Rng, values: [u32; 4]| values[rng.usize(..4)];
        world.network = Network {
            lost: pick(rng, [0, 0, 10, 100]),
            repeated: pick(rng, [0, 0, 10, 100]),
            stragglers: pick(rng, [0, 0, 5, 50]),
            jitter: pick(rng, [0, 2, 10, 40]).into(),
            ..Network::default()
        };
        world.disk_time = pick(rng, [0, 3, 10, 60]).into();
        world.duty_time = pick(rng, [0, 2, 10, 60]).into();
        let aof = [Aof::Off, Aof::EverySecond, Aof::EverySecond, Aof::Always][rng.usize(..4)];
        let all = Fault::value_variants();
        let mut kinds: Vec<_> = all.iter().copied().filter(|_| rng.u8(..5) < 2).collect();
        kinds.push(all[rng.usize(..all.len())]);
        let pace = pick(rng, [200, 600, 1_500, 3_000]).into();
        for at in 0..world.machines.len() {
            let machine = &mut world.machines[at];
            machine.wipe();
            machine.aof = aof;
            machine.set_clock_rate(world.now, world.rng.u64(960..=1_040));
            machine.settings.priority = [100, 100, 50][world.rng.usize(..3)];
            world.start(at);
        }
        Self { kinds, pace, addresses_used: world.machines.len(), next_removal: 0 }
    }

    /// Repairs some of what is broken, and breaks something else.
    pub fn strike(&mut self, world: &mut World) {
        let count = world.machines.len();
        for at in 0..count {
            if world.rng.u8(..3) == 0 {
                heal(world, at);
            }
        }
        if world.rng.u8(..3) == 0 {
            world.network.cuts.clear();
        }
        let copied = &mut world.machines[world.rng.usize(..count)];
        if copied.control().is_some_and(|control| control.topology().members.len() == count) {
            copied.older_files = Some(copied.files.clone());
        }
        let group = world.rng.usize(..world.plan.shards);
        let target = [world.primary(group), world.leader(), None][world.rng.usize(..3)];
        let (at, other) = (target.unwrap_or(world.rng.usize(..count)), world.rng.usize(..count));
        let fault = self.kinds[world.rng.usize(..self.kinds.len())];
        let until = world.now + world.rng.u64(..2_500);
        world.note(at, format_args!("{fault:?} (other {other}, until {until})"));
        let (machine, rng) = (&mut world.machines[at], &mut world.rng);
        machine.reads_only = rng.bool();
        let (file_fault, reboots) = (FileFault::ALL[rng.usize(..FileFault::ALL.len())], rng.bool());
        match fault {
            Fault::Kill => machine.kill(rng),
            Fault::CutPower => machine.cut_power(rng),
            Fault::CutPowerToShard => {
                world
                    .machines
                    .iter_mut()
                    .skip(group)
                    .step_by(world.plan.shards)
                    .for_each(|m| m.cut_power(rng));
            }
            Fault::Move => {
                machine.kill(rng);
                if reboots {
                    machine.reboot();
                }
                world.addresses.remove(&machine.ip);
                machine.ip = ip(self.addresses_used);
                self.addresses_used += 1;
                world.addresses.insert(machine.ip, at);
            }
            Fault::Pause => machine.paused_until = until,
            Fault::BusyWorkers => machine.busy_until = until,
            Fault::SlowDisk => machine.synced_at = machine.synced_at.max(until),
            Fault::Sicken => {
                machine.process.iter_mut().for_each(|process| process.data.sick = true)
            }
            Fault::LoseBacklog => {
                machine.process.iter_mut().for_each(|p| p.data.backlog_lost = true)
            }
            Fault::Isolate => world.network.isolate(&[at], count),
            Fault::Split => {
                let side: Vec<_> = (0..count).filter(|_| rng.bool()).collect();
                world.network.isolate(&side, count);
            }
            Fault::CutOneWay if rng.bool() => world.network.cut(at, other),
            Fault::CutOneWay => (0..count).for_each(|from| world.network.cut(from, at)),
            Fault::CutLane => {
                let lane = if rng.bool() { Lane::Bus } else { Lane::Data };
                world.network.cuts.extend([(at, other, lane), (other, at, lane)]);
            }
            Fault::Stop => _ = world.request(at, Request::Stop),
            Fault::Failover => _ = world.request(other, Request::Failover(FailoverMode::Planned)),
            Fault::ForceFailover => {
                _ = world.request(other, Request::Failover(FailoverMode::Force))
            }
            Fault::DamageFiles => world.damage_files(at, file_fault, reboots),
            Fault::DamageFilesInStoppedShard => {
                let shards = world.plan.shards;
                (at % shards..count).step_by(shards).for_each(|at| world.kill(at));
                world.damage_files(at, file_fault, reboots);
                world.start(at);
            }
            Fault::FailRecord => machine.process.iter_mut().for_each(|p| p.data.fail_record()),
            Fault::StartCopy => start_copy(world, at),
            Fault::Wipe | Fault::Forget | Fault::Reset => self.remove(world, fault, at, other),
        }
        // Often a process is back before anyone has missed it.
        if world.rng.u8(..3) == 0 {
            world.start(at);
        }
    }

    /// Losing a majority of the voters, or all of a shard's nodes, needs an operator's decision.
    fn remove(&mut self, world: &mut World, fault: Fault, at: usize, other: usize) {
        let Some((topology, node)) = world.topology().zip(world.machines[at].files.node) else {
            return;
        };
        let is_whole = topology.roster.len() == world.machines.len()
            && topology.shards.len() == world.plan.shards
            && world.checker.books.iter().all(|book| book.latest.is_some())
            && world.controls().count() == world.machines.len()
            && world.controls().all(|(_, control)| {
                let theirs = control.topology();
                control.is_member()
                    && (&theirs.roster, &theirs.voters) == (&topology.roster, &topology.voters)
            });
        if !is_whole || topology.voters.len() < 3 || world.now < self.next_removal {
            return;
        }
        // It would come back in a shard of its own, and a late request could give that a slot.
        // Nothing would be lost, but the checker knows only the planned shards.
        let may_be_a_target = world.traveller.has_operator
            && (world.controls().any(|(_, control)| control.topology().is_primary(node))
                || world.traveller.named_at.get(&node).is_some_and(|at| world.now < at + 6_000));
        match fault {
            Fault::Wipe => world.machines[at].wipe(),
            _ if topology.is_primary(node) || may_be_a_target || world.machines.len() < 4 => return,
            Fault::Forget => _ = world.request(other, Request::Change(Command::Forget(node))),
            _ => _ = world.request(at, Request::Reset { hard: false }),
        }
        self.next_removal = world.now + 8_000;
    }
}

fn start_copy(world: &mut World, at: usize) {
    use OriginalState::{Isolated, Killed, Paused, Running, UnreachableByCopy};
    let machine = &world.machines[at];
    let older = machine.older_files.clone().filter(|_| world.rng.bool());
    let files = older.unwrap_or_else(|| machine.files.clone());
    if world.may_lose_raft_state(at) && files.node == machine.files.node {
        let original = [Running, Paused, Isolated, Killed, UnreachableByCopy][world.rng.usize(..5)];
        world.start_copy(at, files, original);
    }
}

fn heal(world: &mut World, at: usize) {
    world.machines[at].reads_only = false;
    world.start(at);
    world.machines[at].process.iter_mut().for_each(|process| process.data.sick = false);
}

pub fn repair(world: &mut World) {
    world.network = Network::default();
    // A shard whose only good copy is damaged waits for an operator to repair it.
    for at in 0..world.machines.len() {
        let machine = &mut world.machines[at];
        let is_damaged = machine.process.as_ref().is_some_and(|process| process.data.is_damaged);
        if std::mem::take(&mut machine.files.is_aof_corrupt) || is_damaged {
            world.kill(at);
        }
    }
    // Long enough for the nodes that were told to stop.
    for _ in 0..8 {
        (0..world.machines.len()).for_each(|at| heal(world, at));
        world.run_for(1_000);
    }
    (0..world.machines.len()).for_each(|at| heal(world, at));
}
