//! A busy slot goes to another shard and back, while the source, the target or the Raft leader dies.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;

use crate::harness::{
    Client, PATIENCE, Reply, SHARD_TAGS, entry, key_slot, move_outcome, try_move_in_steps,
    wait_until,
};
use crate::world::World;

const ROLES: [&str; 3] = ["source", "target", "leader"];

pub struct Mover {
    steps: &'static [&'static str],
    /// Moves a slot, and gives up at any failure. It sends word when it comes to the step.
    run: fn(u16, [SocketAddr; 2], &str, &mpsc::Sender<()>),
    /// Each role dies at each step in turn.
    turn: AtomicUsize,
}

pub static ATOMICALLY: Mover = Mover {
    steps: &["copying", "holding", "cleaning"],
    run: atomically,
    turn: AtomicUsize::new(0),
};

pub static BY_KEYS: Mover = Mover {
    steps: &["MIGRATE", "NODE", "STABLE", "MIGRATING", "IMPORTING"],
    run: |slot, ends, step, reached| {
        let before = |name: &str| _ = (name == step).then(|| reached.send(()));
        let _ = try_move_in_steps(slot, ends, step == "STABLE", before);
    },
    turn: AtomicUsize::new(0),
};

fn atomically(slot: u16, [_, to]: [SocketAddr; 2], step: &str, _: &mpsc::Sender<()>) {
    let Ok(mut target) = Client::try_connect(to, PATIENCE) else { return };
    let begun = target.try_run(&format!("CLUSTER MIGRATION IMPORT {slot} {slot}"));
    let Some(id) = begun.ok().filter(|reply| reply.error().is_none()) else { return };
    let earlier: Vec<_> = ATOMICALLY.steps.iter().take_while(|name| **name != step).collect();
    // Returning is the word here, since the servers go on by themselves.
    while let Ok(Reply::Array(listed)) =
        target.try_run(&format!("CLUSTER MIGRATION STATUS ID {}", id.text()))
        && listed.iter().any(|found| earlier.iter().any(|name| *entry(found, "state") == **name))
    {
    }
}

pub fn round_trip(
    world: &mut World,
    tag: &str,
    mover: &'static Mover,
    outage: impl Fn(&mut World, &[usize]),
) {
    let (slot, home) = (key_slot(tag), world.cluster.key_on(world.cluster.primary_of(tag)));
    let others: Vec<_> = SHARD_TAGS.into_iter().filter(|other| *other != tag).collect();
    let away = others[world.rng.usize(..others.len())];
    // Keys that stay put name the shards, whoever their primaries are.
    for (from, to) in [(home.as_str(), away), (away, home.as_str())] {
        let ends = |world: &World| [from, to].map(|key| world.cluster.primary_of(key));
        let addresses =
            |world: &World| ends(world).map(|index| world.cluster.nodes[index].address());
        let [source, target] = ends(world);
        let leader = world.node(source).client().run("CLUSTER INFO").field("cluster_raft_leader");
        let leader = world.cluster.nodes.iter().position(|node| Some(node.id()) == leader);
        let turn = mover.turn.fetch_add(1, Relaxed);
        let (step, role) = (mover.steps[turn / 3 % mover.steps.len()], turn % 3);
        let victim = [source, target, leader.unwrap_or(source)][role];
        let plan = format!("the {} dies at {step} of slot {slot}'s move from, to", ROLES[role]);
        world.tell(&plan, &[source, target]);
        let (between, (reached, word)) = (addresses(world), mpsc::channel());
        let moving = thread::spawn(move || (mover.run)(slot, between, step, &reached));
        word.recv().ok();
        outage(world, &[victim]);
        moving.join().expect("run a move");
        world.wait_healed();
        wait_until("the slot has moved", || {
            let between = addresses(world);
            let has_moved = world.cluster.primary_of(tag) == ends(world)[1];
            if !has_moved {
                (mover.run)(slot, between, "", &mpsc::channel().0);
            }
            has_moved
        });
        let mut target = world.cluster.nodes[ends(world)[1]].client();
        if let Reply::Array(listed) = target.run("CLUSTER MIGRATION STATUS ALL") {
            listed.iter().for_each(|entry| _ = move_outcome(&mut target, &entry.items()[1].text()));
        }
    }
}
