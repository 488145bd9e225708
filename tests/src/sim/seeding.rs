//! Clusters that form, heal and scale by themselves, with a directory of names that may lag.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use keelkv_control::{
    ClusterId, Command, Input, Lookup, Millis, Profile, Request, SLOT_COUNT, Size, Topology,
};

use super::machine::{Aof, Machine, ip};
use super::network::Network;
use super::world::{Plan, World};

/// The most machines that a cluster grows to.
const MACHINES: usize = 9;

/// What the seeds' name resolves to.
#[derive(Default)]
pub struct Directory {
    listed: Vec<SocketAddr>,
    /// The chance in a hundred that an answer lacks an address.
    gaps: u8,
    /// Machines that ask for another name, and get this answer by mistake.
    strangers: Vec<usize>,
    /// The ids of the clusters that were formed.
    clusters: BTreeSet<ClusterId>,
}

impl World {
    /// Takes the place of the operator.
    pub fn look_up_seeds(&mut self, at: usize) {
        let mut seeds = self.directory.listed.clone();
        seeds.retain(|_| self.rng.u8(..100) >= self.directory.gaps);
        let name = Some(if self.directory.strangers.contains(&at) { "other" } else { "kv" }.into());
        self.step(at, Input::Lookup(Lookup { seeds, name, unix_ms: 0, secret: [0; 20] }));
        let Some(topology) = self.machines[at].control().map(|control| control.topology()) else {
            return;
        };
        let clusters = &mut self.directory.clusters;
        // A founder may die before its cluster is on its disk or known to anyone, and start anew.
        let has_formed = !topology.assigned_slots().is_empty() && self.machines[at].is_synced();
        if has_formed && clusters.iter().all(|&cluster| !topology.includes(cluster)) {
            clusters.insert(topology.cluster);
        }
        // One that goes on after losing its voters has a new id, and includes the old one.
        if let Some(&first) = clusters.iter().find(|&&cluster| topology.includes(cluster)) {
            clusters.retain(|&cluster| cluster == first || !topology.includes(cluster));
        }
    }
}

/// A StatefulSet: the first machines run, and each reads the size when it starts.
struct Set {
    world: World,
    size: Size,
    addresses_used: usize,
}

const fn size(shards: u16, replicas: u16) -> Size {
    Size { shards, replicas }
}

impl Set {
    fn new(seed: u64, size: Size) -> Self {
        let machines = MACHINES.max(size.nodes());
        let plan = Plan { machines, shard_ids: Some(Vec::new()), ..Plan::new(0, 0) };
        let mut world = World::new(seed, plan);
        world.traveller.has_clients = true;
        for machine in &mut world.machines {
            machine.wipe();
            machine.settings.has_seeds = true;
        }
        Self { world, size, addresses_used: machines }
    }

    fn formed(seed: u64, size: Size) -> Self {
        let mut set = Self::new(seed, size);
        set.start_all();
        set.settle(size);
        set
    }

    fn start(&mut self, at: usize) {
        if self.world.machines[at].process.is_none() {
            self.world.machines[at].settings.profile.size = Some(self.size);
            self.world.start(at);
        }
    }

    fn start_all(&mut self) {
        (0..self.size.nodes()).for_each(|at| self.start(at));
        self.publish();
    }

    fn publish(&mut self) {
        let running = self.world.machines.iter().filter(|machine| machine.process.is_some());
        self.world.directory.listed = running.map(Machine::bus_address).collect();
    }

    /// Gives a machine a new address, or that of another, which gets its old one.
    fn readdress(&mut self, at: usize, other: Option<usize>) {
        let world = &mut self.world;
        let old = world.machines[at].ip;
        self.addresses_used += 1;
        world.machines[at].ip = other.map_or(ip(self.addresses_used), |o| world.machines[o].ip);
        world.kill(at);
        if let Some(other) = other {
            world.machines[other].ip = old;
            world.kill(other);
        }
        world.addresses = world.machines.iter().enumerate().map(|(at, m)| (m.ip, at)).collect();
    }

    /// Changes the setting, and the number of machines. Those that stay have yet to restart.
    fn upgrade(&mut self, size: Size) {
        self.size = size;
        (size.nodes()..MACHINES).for_each(|at| self.world.kill(at));
        self.start_all();
    }

    fn roll(&mut self) {
        for at in (0..self.size.nodes()).rev() {
            self.world.request(at, Request::Stop);
            self.world.run_for(300);
            self.readdress(at, None);
            self.start_all();
            self.world.run_for(1_500);
        }
    }

    fn scale(&mut self, size: Size) {
        let resize = Request::Change(Command::Resize(size));
        self.world.ask(0, resize).expect("the cluster takes the new size");
    }

    fn topology(&self) -> &Topology {
        self.world.topology().expect("a node runs")
    }

    fn are_copies_apart(&self, place: fn(&Profile) -> &String) -> bool {
        let topology = self.topology();
        topology.shards.values().all(|shard| {
            let places = shard.nodes.iter().map(|node| place(&topology.members[node].profile));
            places.collect::<BTreeSet<_>>().len() == shard.nodes.len()
        })
    }

    /// Runs until the first machines are a healthy cluster of this size, and the rest are out of it.
    #[track_caller]
    fn settle(&mut self, size: Size) {
        let is_even = |topology: &Topology| {
            let share = usize::from(SLOT_COUNT / size.shards);
            !topology.layout.is_changing()
                && topology.size() == size
                && topology.shards.len() == usize::from(size.shards)
                && topology.shards.values().all(|shard| {
                    shard.nodes.len() == size.copies() && shard.slots.len().abs_diff(share) <= 1
                })
        };
        self.world.run_until("the cluster has its size", 120_000, |world| {
            world.topology().is_some_and(is_even)
                && world.is_whole(size.nodes())
                && world
                    .controls()
                    .filter(|(at, _)| *at >= size.nodes())
                    .all(|(_, control)| control.view(None).seeding.retired)
        });
        assert!(self.topology().is_consistent());
        self.world.run_until("it is on disk", 5_000, |world| !world.directory.clusters.is_empty());
        self.world.look_up_seeds(0);
        assert_eq!(self.world.directory.clusters.len(), 1, "exactly one cluster forms");
        let ids = self.world.plan.shard_ids.clone().unwrap_or_default();
        for (group, id) in ids.iter().enumerate() {
            if self.topology().shards.contains_key(id) {
                self.world.time_to_write(group);
            }
        }
        let replies = self.world.traveller.replies;
        self.world.run_until("the key is served", 30_000, |w| w.traveller.replies > replies + 2);
    }

    /// Faults that lose no disk, and their repair.
    fn storm(&mut self, duration: Millis) {
        let (end, count) = (self.world.now + duration, self.size.nodes());
        let pick = |rng: &mut fastrand::Rng, values: [u32; 3]| values[rng.usize(..3)];
        let rng = &mut self.world.rng;
        self.world.network = Network {
            lost: pick(rng, [0, 10, 100]),
            repeated: pick(rng, [0, 10, 100]),
            stragglers: pick(rng, [0, 5, 50]),
            jitter: pick(rng, [0, 5, 40]).into(),
            ..Network::default()
        };
        self.world.directory.gaps = pick(rng, [0, 20, 70]) as u8;
        let pace = pick(rng, [150, 600, 2_000]).into();
        while self.world.now < end {
            let rng = &mut self.world.rng;
            let (pause, fault) = (rng.u64(1..pace), rng.u8(..12));
            let (any, other, side) = (rng.usize(..count), rng.usize(..count), rng.u16(..));
            let at = [self.world.leader(), Some(0), None][self.world.rng.usize(..3)];
            let at = at.filter(|&at| at < count).unwrap_or(any);
            self.world.note(at, format_args!("fault {fault} (other {other})"));
            let world = &mut self.world;
            match fault {
                0 => world.kill(at),
                1 if world.machines[at].aof == Aof::Always => {
                    world.machines[at].cut_power(&mut world.rng);
                }
                2 => world.machines[at].paused_until = world.now + 2 * pause,
                3 => self.readdress(at, None),
                4 => self.readdress(at, Some(other)),
                5 => {
                    let side: Vec<_> = (0..MACHINES).filter(|at| side >> at & 1 == 1).collect();
                    world.network.isolate(&side, MACHINES);
                }
                6 => world.network.cut(at, other),
                7 | 8 => world.network.cuts.clear(),
                9 => self.publish(),
                _ => (0..count).for_each(|at| self.start(at)),
            }
            if self.world.rng.bool() {
                self.start(at);
            }
            self.world.run_for(pause);
        }
        (self.world.network, self.world.directory.gaps) = (Network::default(), 0);
        self.start_all();
    }

    /// In the middle of a change, wipes a machine whose shard has another complete copy.
    fn lose_a_disk_soon(&mut self) {
        let (delay, at) = (self.world.rng.u64(..3_000), self.world.rng.usize(..self.size.nodes()));
        self.world.run_for(delay);
        let shard =
            self.world.machines[at].files.node.and_then(|node| self.topology().shard_of(node));
        if shard.is_some_and(|(_, shard)| shard.in_sync.len() > 1) {
            self.world.note(at, format_args!("loses its disk"));
            self.world.machines[at].wipe();
        }
    }

    /// Wipes some machines at once, but leaves each shard a copy.
    fn lose_disks(&mut self) {
        // The last fault may have started a failover that shows only now.
        let (count, mut spared) = (self.size.nodes(), BTreeSet::new());
        self.world.run_until("every copy is in sync", 60_000, |world| world.is_whole(count));
        let (topology, mut order) = (self.topology().clone(), Vec::from_iter(0..count));
        self.world.rng.shuffle(&mut order);
        for at in order {
            let node = self.world.machines[at].files.node.expect("it has run");
            if !spared.insert(topology.members[&node].shard) && self.world.rng.u8(..4) != 0 {
                self.world.note(at, format_args!("loses its disk"));
                self.world.machines[at].wipe();
            }
        }
    }
}

fn run(seed: u64) -> World {
    const SIZES: [Size; 8] = [
        size(1, 1),
        size(1, 2),
        size(2, 1),
        size(2, 2),
        size(3, 0),
        size(3, 1),
        size(3, 1),
        size(4, 1),
    ];
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut set = Set::new(seed, SIZES[rng.usize(..SIZES.len())]);
    set.world.traveller.slot = rng.u16(..SLOT_COUNT);
    set.world.disk_time = [0, 3, 60][rng.usize(..3)];
    let (aof, zones) = (if rng.bool() { Aof::Always } else { Aof::EverySecond }, rng.u8(1..4));
    for machine in &mut set.world.machines {
        (machine.aof, machine.settings.profile.zone) = (aof, rng.u8(..zones).to_string());
    }
    set.start_all();
    set.storm(rng.u64(..5_000));
    set.settle(set.size);
    for _ in 0..3 {
        let (now, next) = (set.size, SIZES[rng.usize(..SIZES.len())]);
        set.world.note(0, format_args!("the next size may be {next}"));
        let is_unlucky = rng.bool() && next.replicas > 0;
        if rng.u8(..3) == 0 || next == now {
            set.lose_disks();
            set.storm(rng.u64(..8_000));
        } else if next.shards >= now.shards && next.replicas >= now.replicas {
            set.upgrade(next);
            if is_unlucky {
                set.lose_a_disk_soon();
            }
            set.storm(rng.u64(..5_000));
            set.roll();
        } else {
            set.scale(next);
            if next.nodes() > now.nodes() {
                set.upgrade(next);
            }
            if is_unlucky {
                set.lose_a_disk_soon();
            }
            set.storm(rng.u64(..8_000));
            set.settle(next);
            set.upgrade(next);
            set.roll();
        }
        set.settle(set.size);
    }
    assert_eq!(set.world.checker.lost, 0, "every shard kept a copy of all its writes");
    set.world
}

#[test]
fn no_acknowledged_write_is_lost_while_clusters_form_heal_and_scale() {
    super::sweep(0..2, run);
}

#[test]
fn a_founder_that_crashes_before_its_disk_has_the_cluster_has_acknowledged_nothing() {
    let mut set = Set::new(7, size(3, 0));
    set.start_all();
    set.world.run_until("it has a role", 5_000, |world| world.machines[0].log().len() == 1);
    set.world.machines[0].synced_at = 60_000;
    set.world.run_for(3_000);
    assert_eq!((set.topology().members.len(), set.world.checker.replies), (3, 0));
}

#[test]
fn nothing_forms_until_all_are_seen_and_then_copies_are_in_different_zones() {
    let mut set = Set::new(1, size(3, 1));
    set.start_all();
    set.world.network.isolate(&[0], MACHINES);
    set.world.run_for(6_000);
    assert!(set.world.directory.clusters.is_empty());
    let waiting = |at: usize| set.world.machines[at].control().unwrap().view(None).seeding.waiting;
    assert_eq!(waiting(0).unwrap(), "waiting to form the cluster: 1 of 6 nodes are seen");
    assert_eq!(waiting(4).unwrap(), "waiting to form the cluster: 5 of 6 nodes are seen");
    set.world.network.cuts.clear();
    set.settle(set.size);
    assert!(set.are_copies_apart(|profile| &profile.zone));
}

#[test]
fn one_cluster_forms_although_its_founder_loses_its_disk_at_any_moment() {
    for delay in (0..120).step_by(15) {
        let mut set = Set::new(delay, size(2, 1));
        // A write that only the founder has would go with its disk.
        set.world.traveller.has_clients = false;
        set.start_all();
        set.world
            .run_until("it forms", 5_000, |w| w.topology().is_some_and(|t| t.members.len() > 1));
        set.world.run_for(delay);
        set.world.machines[0].wipe();
        set.world.traveller.has_clients = true;
        set.world.directory.clusters.clear();
        set.start_all();
        set.settle(set.size);
    }
}

#[test]
fn empty_nodes_that_see_only_each_other_form_nothing() {
    let mut set = Set::formed(2, size(1, 1));
    set.world.machines[1].wipe();
    set.world.network.isolate(&[0], MACHINES);
    set.upgrade(size(3, 1));
    set.world.run_for(7_000);
    assert_eq!(set.world.directory.clusters.len(), 1);
    set.world.network.cuts.clear();
    set.settle(set.size);
}

#[test]
fn stale_settings_neither_shrink_nor_regrow_the_cluster() {
    let (small, large) = (size(1, 1), size(2, 1));
    let mut set = Set::formed(3, large);
    set.size = small;
    set.roll();
    set.settle(large);
    let advice = set.world.machines[0].control().unwrap().view(None).seeding.waiting;
    assert!(advice.unwrap().contains("keelkv cluster scale HOST:PORT --shards 1 --replicas 1"));

    set.size = large;
    set.roll();
    set.scale(small);
    set.settle(small);
    set.world.machines[3].wipe();
    set.world.machines[1].wipe();
    set.roll();
    set.settle(small);

    for size in [small, large] {
        set.upgrade(size);
        set.roll();
        set.settle(size);
    }
}

#[test]
fn a_shard_whose_nodes_were_stopped_too_soon_is_kept_until_they_return() {
    let (small, large) = (size(3, 0), size(4, 0));
    let mut set = Set::formed(4, large);
    set.upgrade(small);
    set.world.run_for(7_000);
    set.scale(small);
    set.world.run_for(3_000);
    assert_eq!((set.topology().members.len(), set.topology().assigned_slots().len()), (4, 16_384));
    set.start(3);
    set.settle(small);
}

#[test]
fn nodes_that_were_retired_while_stopped_return_with_their_old_disks() {
    let (small, large) = (size(2, 1), size(3, 1));
    let mut set = Set::formed(5, large);
    set.upgrade(small);
    set.scale(small);
    set.settle(small);
    set.upgrade(large);
    set.scale(large);
    set.settle(large);
}

#[test]
fn an_empty_node_of_another_service_does_not_take_the_place_of_its_namesake() {
    let mut set = Set::formed(6, size(1, 2));
    set.world.kill(2);
    set.world.machines[3].settings.profile.name = "node-2".into();
    set.world.directory.strangers.push(3);
    set.start(3);
    set.publish();
    set.world.run_for(3_000);
    set.world.kill(3);
    set.start(2);
    set.settle(set.size);
}

#[test]
fn without_zones_copies_are_on_different_machines() {
    let mut set = Set::new(8, size(2, 1));
    for (at, machine) in set.world.machines.iter_mut().enumerate() {
        let profile = &mut machine.settings.profile;
        (profile.zone, profile.machine) =
            (String::new(), ["a", "b", "a", "b", "c", "c"][at % 6].into());
    }
    for size in [size(2, 1), size(3, 1)] {
        set.upgrade(size);
        set.settle(size);
        assert!(set.are_copies_apart(|profile| &profile.machine));
    }
}

#[test]
#[ignore = "slow; scripts/simulate large runs it"]
fn a_hundred_nodes_form_a_cluster() {
    let mut set = Set::new(9, size(50, 1));
    (set.world.plan.client_pause, set.world.traveller.has_clients) = (1_000, false);
    set.start_all();
    set.world.run_until("all are in one cluster", 10_000, |world| world.is_whole(100));
}
