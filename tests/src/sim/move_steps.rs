//! The source, the target and the Raft leader each die at each step of each kind of move.

use keelkv_control::{Closing, Command, MoveCommand, Phase, Request, ShardId, Topology};

use super::scenarios::cluster;
use super::world::World;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Importing,
    Migrating,
    InDoubt,
    Releasing,
    Closing(Closing),
    Copying,
    Holding,
    Sweeping,
}

/// The step that the moving slot is at, with its source and its target.
fn step_of(topology: &Topology) -> Option<(Step, [ShardId; 2])> {
    let moves = &topology.moves;
    if let Some(entry) = moves.open().next() {
        let step = match entry.phase {
            Phase::Copying => Step::Copying,
            Phase::Holding if entry.pass.is_some() => Step::Holding,
            Phase::Holding => Step::Releasing,
            _ => Step::Sweeping,
        };
        return Some((step, [entry.source.shard, entry.target.shard]));
    }
    if let Some(out) = moves.migrating.values().next() {
        let open = if out.in_doubt { Step::InDoubt } else { Step::Migrating };
        return Some((out.closing.map_or(open, Step::Closing), [out.source.shard, out.target]));
    }
    let (&(_, target), &source) = moves.importing.iter().next()?;
    Some((Step::Importing, [source, target]))
}

/// The machines of the source's primary, the target's and the leader, if the leader is at `step`.
fn parties(world: &World, step: Step) -> Option<[usize; 3]> {
    let leader = world.leader()?;
    let topology = world.machines[leader].control()?.topology();
    let (_, sides) = step_of(topology).filter(|(now, _)| *now == step)?;
    let [source, target] = sides.map(|side| {
        world
            .machines
            .iter()
            .position(|machine| machine.files.node == topology.shards[&side].primary)
    });
    Some([source?, target?, leader])
}

/// Left to chance, a doubt is too rare.
fn cut_a_migrate_short(world: &mut World) {
    world.run_until("a slot is open", 120_000, |world| parties(world, Step::Migrating).is_some());
    let [source, _, leader] = parties(world, Step::Migrating).unwrap();
    let moves = &world.machines[leader].control().unwrap().topology().moves;
    let (&slot, out) = moves.migrating.first_key_value().unwrap();
    let doubt = MoveCommand::Doubt { slot, round: out.round };
    world.ask(source, Request::Change(Command::Move(doubt))).unwrap();
}

#[test]
fn no_write_is_lost_when_any_party_dies_at_any_step_of_a_move() {
    use Step::{Copying, Holding, Importing, InDoubt, Migrating, Releasing, Sweeping};
    let closing = [Closing::Forward, Closing::BeforeBack, Closing::Back].map(Step::Closing);
    let steps = [Importing, Migrating, InDoubt, Releasing, Copying, Holding, Sweeping];
    let mut world = cluster(1, 2, 1);
    (world.traveller.has_clients, world.traveller.has_operator) = (true, true);
    // Only the moving key is written, which keeps the logs short.
    world.machines.iter_mut().for_each(|machine| machine.reads_only = true);
    world.plan.client_pause = 15;
    for party in 0..3 {
        let mut left = [&steps[..], &closing].concat();
        while !left.is_empty() {
            if left.contains(&InDoubt) {
                cut_a_migrate_short(&mut world);
            }
            let reached =
                |world: &World| left.iter().position(|&step| parties(world, step).is_some());
            let what = format!("a move is at one of {left:?}");
            world.run_until(&what, 120_000, |world| reached(world).is_some());
            let step = reached(&world).map(|at| left.swap_remove(at)).unwrap();
            let victim = parties(&world, step).unwrap()[party];
            world.kill(victim);
            let outage = world.rng.u64(..1_200);
            world.run_for(outage);
            world.start(victim);
            let replies = world.traveller.replies;
            world.run_until("the slot is served", 30_000, |world| {
                let is_whole = |topology: &Topology| {
                    topology.shards.values().all(|shard| shard.in_sync.len() == 2)
                };
                world.traveller.replies > replies + 2 && world.topology().is_some_and(is_whole)
            });
        }
    }
    world.settle_moves();
    assert_eq!(world.checker.waivers, 0);
}
