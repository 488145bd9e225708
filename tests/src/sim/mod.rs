//! A deterministic simulation of a whole cluster.
//!
//! It runs the real control plane and the real commit ledger. Only what lies around them is made
//! up: the network, clocks, disks, the copying of the log, clients and an operator. `SEED=17` replays
//! one run and prints what happens; `SEEDS=0..10000` widens the sweep, as scripts/simulate does.

mod checker;
mod data;
mod faults;
mod fencing;
mod machine;
mod move_steps;
mod moves;
mod network;
mod operator;
mod scenarios;
mod seeding;
mod storage_faults;
mod storage_scenarios;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;

use self::faults::Faults;
use self::world::{Plan, World};

pub(crate) fn seeds(default: Range<u64>) -> Range<u64> {
    if let Ok(seed) = std::env::var("SEED") {
        let seed: u64 = seed.parse().expect("SEED is a number");
        return seed..seed + 1;
    }
    let Ok(range) = std::env::var("SEEDS") else { return default };
    let bound = |text: &str| text.parse().expect("SEEDS is a range, such as 0..100");
    range.split_once("..").map(|(first, end)| bound(first)..bound(end)).expect("SEEDS is a range")
}

/// The seed chooses the cluster and the rates of faults, as well as the faults.
fn run(seed: u64) -> World {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (shards, replicas) = rng
        .choice([(1, 1), (1, 2), (1, 2), (1, 3), (2, 1), (2, 2), (3, 1), (3, 1), (3, 0)])
        .unwrap();
    let mut world = World::new(seed, Plan::new(shards, replicas));
    let mut faults = Faults::new(&mut world);
    let reshards = shards > 1 && !seed.is_multiple_of(3);
    (world.traveller.has_clients, world.traveller.has_operator) = (reshards, reshards);
    if rng.bool() {
        world.settle();
    }
    let end = world.now + 20_000;
    while world.now < end {
        world.run_for(rng.u64(1..faults.pace));
        faults.strike(&mut world);
    }
    faults::repair(&mut world);
    world.settle_moves();
    world.settle();
    world
}

#[test]
fn no_acknowledged_write_is_lost_and_the_cluster_heals() {
    sweep(0..12, run);
}

fn sweep(default: Range<u64>, run: fn(u64) -> World) {
    let seeds = seeds(default);
    let (mut replies, mut promotions, mut waivers, mut moves) = (0, 0, 0, 0);
    let mut passes = |seed| {
        let World { checker, traveller, .. } =
            catch_unwind(|| run(seed)).inspect_err(|_| println!("seed {seed} failed")).ok()?;
        replies += checker.replies;
        moves += traveller.finishes.len();
        promotions += checker.promotions;
        waivers += checker.waivers;
        Some(())
    };
    let failed: Vec<_> = seeds.clone().filter(|&seed| passes(seed).is_none()).take(10).collect();
    assert!(failed.is_empty(), "these seeds failed; replay one with SEED=n: {failed:?}");
    println!(
        "seeds {seeds:?}: {replies} replies checked, {promotions} promotions, {waivers} with a waiver, {moves} slot moves"
    );
    assert!(replies > 0);
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(run(3).fingerprint(), run(3).fingerprint());
}
