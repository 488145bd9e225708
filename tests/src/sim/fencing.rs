//! The narrow moments that fences and leases exist for. The checker fails them on a stale read.

use keelkv_control::{Duty, FailoverMode, Request};

use super::scenarios::cluster;
use super::world::World;

/// A cluster in which a primary whose clients only read is cut off, and the index of it and of
/// its replica. Neither leads Raft.
fn cut_off_primary(
    seed: u64,
    prepare: impl FnOnce(&mut World, usize, usize),
) -> (World, usize, usize) {
    let mut world = cluster(seed, 3, 1);
    let group = (world.leader().unwrap() + 1) % 3;
    let (primary, replica) = (world.primary(group).unwrap(), world.replicas(group)[0]);
    world.machines[primary].reads_only = true;
    prepare(&mut world, primary, replica);
    world.run_for(200 + 20 * seed);
    world.network.isolate(&[primary], 6);
    (world, primary, replica)
}

fn expect_takeover(mut world: World, replica: usize) {
    world.run_until("the replica serves", 3_000, |world| {
        world.primary(replica % 3) == Some(replica)
    });
    world.run_for(1_000);
}

#[test]
fn a_forced_replica_waits_out_its_grant_even_across_a_restart() {
    for restarts in [false, true] {
        let (mut world, _, replica) = cut_off_primary(1, |_, _, _| {});
        if restarts {
            world.kill(replica);
            world.start(replica);
            world.run_for(30);
        }
        world.ask(replica, Request::Failover(FailoverMode::Force)).unwrap();
        expect_takeover(world, replica);
    }
}

#[test]
fn a_lease_ends_in_time_on_a_slow_clock() {
    for seed in 0..3 {
        let (world, _, replica) = cut_off_primary(seed, |world, primary, replica| {
            (world.disk_time, world.duty_time) = (0, 0);
            let now = world.now;
            world.machines[primary].set_clock_rate(now, 955);
            world.machines[replica].set_clock_rate(now, 1_045);
        });
        expect_takeover(world, replica);
    }
}

#[test]
fn a_replica_that_has_bid_grants_nothing_more_even_across_a_restart() {
    for restarts in [false, true] {
        let (mut world, primary, replica) = cut_off_primary(2, |_, _, _| {});
        world.run_until("the replica fences itself", 1_000, |world| {
            world.machines[replica].control().unwrap().directive().duty == Duty::Fenced
        });
        // The bid is slow to commit, and meanwhile the primary reaches its replica again.
        for at in (0..6).filter(|&at| at != replica) {
            world.machines[at].synced_at = world.now + 300;
        }
        world.run_for(50);
        if restarts {
            world.kill(replica);
            world.start(replica);
        }
        world.network.cuts.retain(|&(from, to, _)| {
            ![(primary, replica), (replica, primary)].contains(&(from, to))
        });
        expect_takeover(world, replica);
    }
}

#[test]
fn a_blip_without_a_majority_does_not_stop_the_shard() {
    let mut world = cluster(3, 3, 1);
    let (primary, replica) = (world.primary(0).unwrap(), world.replicas(0)[0]);
    (0..6).filter(|at| at % 3 != 0).for_each(|at| world.kill(at));
    world.network.cut(primary, replica);
    world.run_for(1_500);
    world.network.cuts.clear();
    assert!(world.longest_pause(0, 1_000) < 200);
}
