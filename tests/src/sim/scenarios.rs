//! Single stories, with the outcome that each must have. Times are simulated, and so exact.

use keelkv_control::{Cause, Command, FailoverMode, Millis, Refusal, Request, Shard};

use super::machine::{Aof, NODE_TIMEOUT};
use super::network::Lane;
use super::world::{Plan, World};

pub fn cluster(seed: u64, shards: usize, replicas: usize) -> World {
    let mut world = World::new(seed, Plan { client_pause: 5, ..Plan::new(shards, replicas) });
    world.settle();
    world.run_for(1_000);
    world.operator_is_away = true;
    world
}

impl World {
    pub fn kill(&mut self, at: usize) {
        self.machines[at].kill(&mut self.rng);
    }

    pub fn shard(&self, group: usize) -> &Shard {
        self.checker.books[group].latest.as_ref().expect("the shard exists")
    }

    pub fn ask(&mut self, at: usize, request: Request) -> Result<(), Refusal> {
        let id = self.request(at, request);
        self.run_until("the request is answered", 10_000, |world| world.answers.contains_key(&id));
        self.answers[&id].clone().map(drop)
    }

    /// The longest wait for a write during the next `duration`.
    pub fn longest_pause(&mut self, group: usize, duration: Millis) -> Millis {
        let end = self.now + duration;
        std::iter::from_fn(|| (self.now < end).then(|| self.time_to_write(group)))
            .max()
            .unwrap_or(0)
    }

    pub fn voters(&self) -> Vec<usize> {
        let topology = self.topology().expect("a node runs");
        (0..self.machines.len())
            .filter(|&at| self.machines[at].files.node.is_some_and(|n| topology.is_voter(n)))
            .collect()
    }
}

#[test]
fn a_dead_primary_is_replaced_in_little_more_than_the_timeout_even_if_it_led_raft() {
    for seed in 0..4 {
        let mut world = cluster(seed, 3, 1);
        let leader = world.leader().unwrap();
        let group = leader % 3;
        if world.primary(group) != Some(leader) {
            world.ask(leader, Request::Failover(FailoverMode::Planned)).unwrap();
            world.run_until("the leader is a primary", 500, |world| {
                world.primary(group) == Some(leader)
            });
            world.run_for(500);
        }
        world.kill(leader);
        assert!(world.longest_pause(group, 1_000) < NODE_TIMEOUT + 100);
        world.start(leader);
        world.settle();
        assert_eq!(world.replicas(group), [leader]);
    }
}

#[test]
fn planned_changes_of_primary_barely_pause_writes() {
    let mut world = cluster(1, 3, 1);
    let (first, second) = (world.primary(0).unwrap(), world.replicas(0)[0]);
    world.request(second, Request::Failover(FailoverMode::Planned));
    assert!(world.longest_pause(0, 1_000) < 120);
    assert_eq!(world.primary(0), Some(second));
    world.request(second, Request::Stop);
    assert!(world.longest_pause(0, 1_000) < 60);
    assert_eq!((world.primary(0), world.shard(0).cause), (Some(first), Cause::Handover));

    let replica = world.replicas(1)[0];
    world.request(replica, Request::Stop);
    assert!(world.longest_pause(1, 1_000) < 60);
    assert_eq!(world.controls().count(), 4);
}

#[test]
fn busy_workers_and_a_pause_of_everyone_cause_no_failover() {
    let mut world = cluster(2, 3, 1);
    let primary = world.primary(0).unwrap();
    world.machines[primary].busy_until = world.now + 2_000;
    world.run_for(4_000);
    let until = world.now + 5_000;
    world.machines.iter_mut().for_each(|machine| machine.paused_until = until);
    world.run_for(7_000);
    world.settle();
    assert_eq!(world.checker.promotions, 0);
}

#[test]
fn a_sick_primary_gives_way_and_priority_picks_the_heir() {
    let mut world = World::new(3, Plan::new(1, 3));
    for (at, priority) in [(1, 0), (2, 10)] {
        world.machines[at].wipe();
        world.machines[at].settings.priority = priority;
        world.start(at);
    }
    world.settle();
    world.machines[0].process.as_mut().unwrap().data.sick = true;
    world.run_until("the preferred replica serves", 300, |world| world.primary(0) == Some(2));
}

#[test]
fn without_a_majority_healthy_shards_serve_and_recovery_fences_the_rest() {
    let mut world = cluster(4, 3, 1);
    let spared = (0..3).find(|&g| [g, g + 3].iter().all(|at| world.voters().contains(at))).unwrap();
    let lost: Vec<_> = (0..6).filter(|at| at % 3 != spared).collect();
    world.network.isolate(&lost, 6);
    lost.iter().for_each(|&at| world.kill(at));
    assert!(world.longest_pause(spared, 3_000) < 60);
    assert_eq!(world.ask(spared, Request::CatchUp), Err(Refusal::NoMajority));

    let survivors = world.controls().map(|(_, control)| control.me()).collect();
    world.ask(spared, Request::Recover { survivors }).unwrap();
    world.ask(spared + 3, Request::Change(Command::BumpConfigEpoch)).unwrap();
    world.network.cuts.clear();
    lost.iter().for_each(|&at| world.start(at));
    world.run_until("the old members know", 3_000, |world| {
        lost.iter().all(|&at| !world.machines[at].control().unwrap().is_member())
    });
    assert!(world.longest_pause(spared, 1_000) < 60);
}

#[test]
fn an_empty_primary_believes_that_a_replica_is_empty_only_once_that_has_stopped_following() {
    let mut world = World::new(5, Plan::new(3, 1));
    [0, 3].into_iter().for_each(|at| world.machines[at].aof = Aof::Off);
    world.settle();
    world.network.cuts.insert((0, 3, Lane::Data));
    world.kill(3);
    world.start(3);
    world.run_until("the replica is out", 5_000, |world| world.shard(0).in_sync.len() == 1);
    world.machines[3].busy_until = world.now + 2_000;
    world.kill(0);
    world.start(0);
    world.run_for(1_900);
    assert_eq!(world.primary(0), None);
    world.network.cuts.clear();
    world.settle();
}

#[test]
fn an_empty_primary_waits_for_the_copy_that_has_data() {
    let mut world = World::new(5, Plan::new(3, 1));
    world.machines[0].aof = Aof::Off;
    world.settle();
    world.kill(3);
    world.run_until("the replica is out", 2_000, |world| world.shard(0).in_sync.len() == 1);
    world.kill(0);
    world.start(0);
    world.run_for(6_000);
    assert_eq!(world.primary(0), None);
    let obstacle = world.machines[0].control().unwrap().view(None).obstacle.unwrap();
    assert!(obstacle.contains(&world.machines[3].files.node.unwrap().to_string()), "{obstacle}");
    world.start(3);
    world.settle();
    assert_eq!((world.primary(0), world.shard(0).cause), (Some(3), Cause::BestRemaining));
}

#[test]
fn a_node_that_was_reset_never_wins_by_the_record_of_its_own_reign() {
    for seed in 0..8 {
        let mut world = cluster(seed, 3, 1);
        let node = world.machines[3].files.node.unwrap();
        world.ask(1, Request::Change(Command::Forget(node))).unwrap();
        // Its AOF gets that record, and its Raft file nothing more.
        world.disk_time = 200;
        world.request(3, Request::Reset { hard: false });
        world.run_until("it leads by itself", 2_000, |world| world.machines[3].log().len() == 1);
        world.machines[3].write_aof(true);
        world.machines[3].lose_unsynced(&mut world.rng);
        world.disk_time = 3;
        world.machines[0].cut_power(&mut world.rng);
        world.start(3);
        // A sick node does not take office again.
        let set_sick = |world: &mut World, sick| {
            world.machines[3].process.as_mut().unwrap().data.sick = sick;
        };
        set_sick(&mut world, true);
        world.operator_is_away = false;
        world.run_until("it is back in the shard", 5_000, |world| world.shard(0).nodes.len() == 2);
        set_sick(&mut world, false);
        world.start(0);
        world.settle();
        assert_eq!(world.primary(0), Some(0), "seed {seed}");
    }
}

#[test]
fn a_dead_voter_is_replaced_and_a_spare_replica_moves() {
    let mut world = cluster(6, 3, 2);
    let zones = |world: &World| {
        (0..3).map(|zone| world.voters().iter().filter(|&&at| at % 3 == zone).count()).max()
    };
    assert_eq!(zones(&world), Some(2));
    let group = world.voters()[0] % 3;
    let mut doomed = vec![world.voters()[0]];
    doomed.extend(world.replicas(group).into_iter().find(|at| *at != doomed[0]));
    doomed.iter().for_each(|&at| world.kill(at));
    world.run_until("the shard has two copies and five voters live", 10_000, |world| {
        let voters = world.voters();
        let shard = world.shard(group);
        (shard.nodes.len(), shard.in_sync.len(), voters.len()) == (4, 2, 5)
            && voters.iter().all(|at| !doomed.contains(at))
    });
}

#[test]
fn a_node_that_missed_a_compacted_log_gets_a_snapshot() {
    let mut world = cluster(7, 3, 0);
    world.plan.client_pause = 1_000;
    world.kill(2);
    for _ in 0..300 {
        world.ask(0, Request::Change(Command::BumpConfigEpoch)).unwrap();
    }
    world.kill(1);
    (1..3).for_each(|at| world.start(at));
    world.settle();
}

#[test]
fn clusters_that_own_the_same_slot_do_not_merge() {
    let mut world = World::new(8, Plan::new(2, 0));
    world.operator_is_away = true;
    for at in 0..2 {
        world.ask(at, Request::Change(Command::AddSlots(world.plan.slots(at)))).unwrap();
    }
    world.ask(1, Request::Change(Command::AddSlots((100..=100).into()))).unwrap();
    world.request(0, Request::Meet(world.machines[1].bus_address()));
    world.run_for(2_000);
    assert!(world.controls().all(|(_, control)| control.topology().members.len() == 1));
}

#[test]
fn a_meeting_that_was_answered_does_not_pass_to_the_next_owner_of_the_address() {
    for (seed, wiped_after) in (0..4).flat_map(|seed| [10, 30, 60].map(|delay| (seed, delay))) {
        let mut world = World::new(seed, Plan::new(1, 1));
        world.operator_is_away = true;
        world.ask(0, Request::Meet(world.machines[1].bus_address())).unwrap();
        world.run_for(wiped_after);
        world.kill(1);
        world.machines[1].wipe();
        world.start(1);
        world.run_for(2_000);
        let members = world.machines[1].control().unwrap().topology().members.len();
        assert_eq!(members, 1, "seed {seed}, wiped after {wiped_after} ms");
    }
}

/// Forms a cluster, and returns the most messages a second that an idle node other than the leader
/// sends. Then it fails over.
fn exercise(nodes: usize) -> u64 {
    let mut world = World::new(9, Plan { client_pause: 200, ..Plan::new(nodes / 2, 1) });
    world.settle();
    let formed_at = world.now;
    let entries = world.controls().map(|(_, control)| control.raft().applied).max().unwrap();
    world.operator_is_away = true;
    world.run_for(2_000);
    world.sent.fill((0, 0));
    world.run_for(2_000);
    let leader = world.leader().unwrap();
    let of_leader = std::mem::take(&mut world.sent[leader]).0 / 2;
    let (messages, bytes) =
        world.sent.iter().map(|(messages, bytes)| (messages / 2, bytes / 2)).max().unwrap();

    let victim = world.primary(0).unwrap();
    world.kill(victim);
    let outage =
        world.run_until("a replica serves", NODE_TIMEOUT + 200, |world| world.primary(0).is_some());
    world.start(victim);
    world.settle();
    println!(
        "{nodes} nodes: formed in {formed_at} ms and {entries} Raft entries, failover in {outage} ms; idle, a node sends at most \
         {messages} messages and {bytes} bytes a second, and the leader {of_leader} messages"
    );
    messages
}

#[test]
fn idle_traffic_does_not_grow_with_the_cluster() {
    assert!(exercise(30) <= exercise(6) + 5);
}

#[test]
#[ignore = "takes minutes without optimisation; scripts/simulate runs it"]
fn a_thousand_nodes_form_and_fail_over() {
    let few = exercise(6);
    assert!([100, 1_000].into_iter().all(|nodes| exercise(nodes) <= few + 5));
}
