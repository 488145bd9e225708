//! Single faults of a node's files, with the outcome that each must have.

use keelkv_control::{Cause, FailoverMode, Request};

use super::machine::{Aof, NODE_TIMEOUT};
use super::scenarios::cluster;
use super::storage_faults::{FileFault, OriginalState};
use super::world::World;

/// Returns a cluster whose machines have older copies of their files, with the primary and the
/// replica of its first shard.
fn start_cluster(seed: u64) -> (World, [usize; 2]) {
    let mut world = cluster(seed, 3, 1);
    for machine in &mut world.machines {
        machine.older_files = Some(machine.files.clone());
    }
    world.run_for(500);
    let nodes = [world.primary(0).unwrap(), world.replicas(0)[0]];
    (world, nodes)
}

#[test]
fn a_node_with_changed_files_waits_for_the_intact_copy() {
    let faults = [
        FileFault::TruncateAof,
        FileFault::CorruptAof,
        FileFault::RollBackAof,
        FileFault::RollBackDirectory,
    ];
    for (seed, fault) in (0..).zip(faults) {
        for (damaged_index, reboots) in [(0, false), (0, true), (1, false), (1, true)] {
            let (mut world, nodes) = start_cluster(seed);
            let (damaged, intact) = (nodes[damaged_index], nodes[1 - damaged_index]);
            world.kill(intact);
            world.damage_files(damaged, fault, reboots);
            world.start(damaged);
            world.run_for(3_000);
            assert_eq!(world.primary(0), None, "{fault:?}");
            world.start(intact);
            world.settle();
            assert_eq!((world.primary(0), world.checker.lost), (Some(intact), 0), "{fault:?}");
        }
    }
}

#[test]
fn an_intact_node_serves_alone_after_its_whole_shard_was_killed() {
    for survivor_index in 0..2 {
        let (mut world, nodes) = start_cluster(1);
        nodes.into_iter().for_each(|at| world.kill(at));
        // Its mirror repairs this.
        world.damage_files(nodes[survivor_index], FileFault::CorruptRaftFile, false);
        world.start(nodes[survivor_index]);
        assert!(world.time_to_write(0) < 2 * NODE_TIMEOUT);
        assert!(!world.shard(0).cause.waives_guarantees());
    }
}

#[test]
fn after_a_reboot_of_all_nodes_synced_files_waive_nothing() {
    let (mut world, [primary, replica]) = start_cluster(2);
    world.machines.iter_mut().for_each(|machine| machine.aof = Aof::Always);
    world.run_for(200);
    (0..6).for_each(|at| world.machines[at].cut_power(&mut world.rng));
    (0..6).filter(|&at| at != primary).for_each(|at| world.start(at));
    world.run_for(4_000);
    assert_eq!(world.primary(0), None, "machine {replica} may have an older copy of its files");
    world.start(primary);
    world.settle();
    assert_eq!((world.shard(0).cause, world.checker.waivers), (Cause::HighestPosition, 0));
}

#[test]
fn a_copy_of_a_running_node_exits_and_changes_nothing() {
    for seed in 0..6 {
        let (mut world, nodes) = start_cluster(seed);
        let (at, epoch) = (nodes[seed as usize % 2], world.shard(0).epoch);
        let files = world.machines[at].older_files.clone().unwrap();
        for state in [OriginalState::Running, OriginalState::UnreachableByCopy] {
            assert!(!world.start_copy(at, files.clone(), state), "seed {seed}, {state:?}");
        }
        assert!(world.longest_pause(0, 1_000) < 60, "seed {seed}");
        assert_eq!(world.shard(0).epoch, epoch, "seed {seed}");
    }
}

#[test]
fn a_copy_replaces_a_silent_node_as_an_incomplete_member() {
    let states = [OriginalState::Paused, OriginalState::Isolated, OriginalState::Killed];
    for state in states {
        let replace = |seed| {
            let (mut world, nodes) = start_cluster(seed);
            let at = nodes[seed as usize % 2];
            let files = world.machines[at].older_files.clone().unwrap();
            let is_replaced = world.start_copy(at, files, state);
            world.settle();
            assert_eq!(
                (world.checker.lost, world.checker.waivers),
                (0, 0),
                "{state:?}, seed {seed}"
            );
            is_replaced
        };
        assert!((0..4).filter(|&seed| replace(seed)).count() > 0, "{state:?}");
    }
}

#[test]
fn a_shard_whose_only_in_sync_copy_is_damaged_waits_for_an_operator() {
    let (mut world, [primary, replica]) = start_cluster(3);
    world.kill(replica);
    world.run_until("the replica is out", 2_000, |world| world.shard(0).in_sync.len() == 1);
    world.time_to_write(0);
    world.damage_files(primary, FileFault::CorruptAof, false);
    [primary, replica].into_iter().for_each(|at| world.start(at));
    world.run_for(5_000);
    let obstacle = world.machines[replica].control().unwrap().view(None).obstacle.unwrap();
    assert!(world.primary(0).is_none() && obstacle.contains("is damaged"), "{obstacle}");
    world.ask(replica, Request::Failover(FailoverMode::Force)).unwrap();
    world.settle();
}

#[test]
fn the_highest_position_wins_and_then_hands_over_to_the_preferred_replica() {
    let mut world = World::new(4, super::world::Plan::new(1, 2));
    world.machines[2].wipe();
    world.machines[2].settings.priority = 10;
    world.start(2);
    world.settle();
    world.network.cuts.insert((0, 2, super::network::Lane::Data));
    world.run_until("the other replica is ahead", 400, |world| {
        world.machines[1].log().len() > world.machines[2].log().len()
    });
    let longest_log = world.machines[1].log().to_vec();
    world.kill(0);
    world.run_until("the preferred replica serves", 3_000, |world| world.primary(0) == Some(2));
    assert!(world.machines[2].log().starts_with(&longest_log));
}

#[test]
fn a_replica_with_priority_zero_stands_in_for_a_primary_without_proof() {
    for replica_reboots in [false, true] {
        let (mut world, [primary, replica]) = start_cluster(5);
        world.machines[replica].settings.priority = 0;
        world.kill(replica);
        if replica_reboots {
            world.machines[replica].reboot();
        }
        world.damage_files(primary, FileFault::RollBackAof, true);
        [primary, replica].into_iter().for_each(|at| world.start(at));
        world.run_until("the primary serves again", 5_000, |world| {
            world.primary(0) == Some(primary)
        });
        world.settle();
        assert_eq!(world.checker.lost, 0);
    }
}

#[test]
fn a_start_that_dies_while_it_loads_changes_no_proof() {
    for is_rolled_back in [false, true] {
        let (mut world, [primary, replica]) = start_cluster(6);
        [primary, replica].into_iter().for_each(|at| world.kill(at));
        if is_rolled_back {
            world.damage_files(replica, FileFault::RollBackAof, false);
        }
        for _ in 0..2 {
            world.start(replica);
            world.machines[replica].write_aof(true);
            world.kill(replica);
        }
        world.start(replica);
        world.run_for(2_000);
        assert_eq!(world.primary(0), (!is_rolled_back).then_some(replica));
    }
}

#[test]
fn a_truncated_copy_is_not_elected_over_a_damaged_one() {
    let (mut world, [primary, replica]) = start_cluster(7);
    world.damage_files(primary, FileFault::CorruptAof, false);
    world.damage_files(replica, FileFault::RollBackAof, false);
    [primary, replica].into_iter().for_each(|at| world.start(at));
    world.run_for(3_000);
    assert_eq!(world.primary(0), None);
}

#[test]
fn a_forced_newcomer_keeps_its_own_reign_through_a_power_cut() {
    for seed in 0..4 {
        let mut world = cluster(seed, 1, 3);
        world.machines[3].wipe();
        world.network.cuts.insert((3, 0, super::network::Lane::Data));
        world.start(3);
        world.operator_is_away = false;
        world.run_until("the empty node is in the shard", 20_000, |world| {
            world.replicas(0).contains(&3)
        });
        world.run_for(500);
        // It acknowledges writes before its Raft file says that its data is the shard's.
        world.disk_time = 200;
        world.ask(3, Request::Failover(FailoverMode::Force)).unwrap();
        world.run_until("it is the primary", 5_000, |world| world.primary(0) == Some(3));
        world.machines[3].write_aof(true);
        world.machines[3].lose_unsynced(&mut world.rng);
        world.machines[3].reboot();
        (world.disk_time, world.network.cuts) = (3, Default::default());
        world.start(3);
        world.settle();
        assert_eq!(world.primary(0), Some(3), "seed {seed}");
    }
}
