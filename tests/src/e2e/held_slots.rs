//! A primary holds a slot while Raft decides on its hand-over, or on the end of its IMPORTING mark.
//! Here the decision is late, and the slot must end up served by exactly one node.

use std::time::Duration;

use crate::harness::{
    Client, Cluster, Launch, Node, Reply, Signal, key_slot, move_outcome, wait_for, wait_until,
};

const SHARDS: usize = 5;
/// The source is node 0, and only it has a replica.
const REPLICA: usize = SHARDS;
const SILENCE: Duration = Duration::from_millis(200);

fn run(node: &Node, line: impl AsRef<str>) -> Reply {
    node.client().run(line.as_ref())
}

/// A slot that the source is about to hand over, and one that it has marked as IMPORTING.
struct Scene {
    cluster: Cluster,
    target: usize,
    leaving: String,
    marked: String,
}

impl Scene {
    fn new() -> Self {
        let launch =
            Launch::keelkv().with(&["--cluster-enabled", "yes", "--cluster-node-timeout", "2000"]);
        let cluster =
            Cluster::form((0..=SHARDS).map(|_| launch.clone().prepare()).collect(), SHARDS);
        let info = |at: usize, name| run(&cluster.nodes[at], "CLUSTER INFO").field(name).unwrap();
        wait_until("five nodes vote", || {
            (0..=SHARDS).all(|at| info(at, "cluster_raft_voters") == "5")
        });
        // The source, its replica and the target must be no majority.
        let target = (1..SHARDS).find(|&at| info(at, "cluster_raft_voter") == "0").unwrap_or(1);
        let [leaving, marked] = [0, target].map(|at| cluster.key_on(at));
        let (from, to) = (&cluster.nodes[0], &cluster.nodes[target]);
        let [slot, other] = [&leaving, &marked].map(key_slot);
        for (node, line) in [
            (from, format!("SET {leaving} 1")),
            (to, format!("SET {marked} 1")),
            (to, format!("CLUSTER SETSLOT {slot} IMPORTING {}", from.id())),
            (from, format!("CLUSTER SETSLOT {slot} MIGRATING {}", to.id())),
            (from, format!("MIGRATE 127.0.0.1 {} {leaving} 0 30000", to.port())),
            (from, format!("CLUSTER SETSLOT {other} IMPORTING {}", to.id())),
        ] {
            assert_eq!(run(node, line), "OK");
        }
        let scene = Self { cluster, target, leaving, marked };
        scene.wait_in_sync();
        scene
    }

    fn wait_in_sync(&self) {
        wait_until("the source's shard has two copies", || {
            [0, REPLICA].iter().all(|&at| {
                let info = run(&self.cluster.nodes[at], "CLUSTER INFO");
                info.field("cluster_shard_in_sync_copies").is_some_and(|count| count == "2")
            })
        });
    }

    fn signal_the_majority(&mut self, signal: Signal) {
        for at in (1..SHARDS).filter(|&at| at != self.target) {
            self.cluster.nodes[at].signal(signal);
        }
    }

    fn assignment(&self) -> String {
        let target = self.cluster.nodes[self.target].id();
        format!("CLUSTER SETSLOT {} NODE {target}", key_slot(&self.leaving))
    }

    /// Asks for both decisions, and returns the connections that wait for them.
    fn ask(&self) -> [Client; 2] {
        let unmark = format!("CLUSTER SETSLOT {} STABLE", key_slot(&self.marked));
        [(self.target, self.assignment()), (0, unmark)].map(|(at, line)| {
            let mut client = self.cluster.nodes[at].client();
            client.send(&line);
            client
        })
    }

    /// A client of the source for each slot, whose request waits.
    fn held_clients(&self) -> [Client; 2] {
        [&self.leaving, &self.marked].map(|key| {
            wait_for("the slot is held", || {
                let mut client = self.cluster.nodes[0].client();
                assert_eq!(client.run("ASKING"), "OK");
                client.send(&format!("GET {key}"));
                client.read_within(SILENCE).is_none().then_some(client)
            })
        })
    }

    /// Increments the key that has moved, as a client that follows ASK does.
    fn increment_at_the_target(&self) -> Reply {
        let lines = ["ASKING".to_owned(), format!("INCR {}", self.leaving)];
        self.cluster.nodes[self.target].client().pipeline(lines).remove(1)
    }

    /// No node may hold the slots, and no other may serve them, even after ASKING.
    fn expect_served_by(&self, owner: usize) {
        for (key, value) in [(&self.leaving, "2"), (&self.marked, "1")] {
            let moved = format!("MOVED {} {}", key_slot(key), self.cluster.nodes[owner].address());
            for (at, node) in self.cluster.nodes.iter().enumerate() {
                wait_until(&format!("node {at} knows that node {owner} serves {key}"), || {
                    let reply = &node.client().pipeline(["ASKING", &format!("GET {key}")])[1];
                    assert!(reply.error().is_some() || at == owner && *reply == value, "{reply:?}");
                    if at == owner { *reply == value } else { reply.is_error(&moved) }
                });
            }
        }
    }
}

#[test]
fn a_hold_outlasts_its_command_and_ends_when_the_majority_is_back() {
    let mut scene = Scene::new();
    scene.signal_the_majority(Signal::STOP);
    for mut operator in scene.ask() {
        assert!(operator.read().is_error("CLUSTERDOWN"));
    }
    // The commands have timed out and their connections are closed, but either may yet commit.
    let held = scene.held_clients();
    let mut keys = (0..).map(|n| format!("other{n}"));
    let is_plain = |key: &String| key_slot(key) < 3000 && key_slot(key) != key_slot(&scene.leaving);
    assert_eq!(run(&scene.cluster.nodes[0], format!("INCR {}", keys.find(is_plain).unwrap())), 1);
    assert_eq!(scene.increment_at_the_target(), 2);

    scene.signal_the_majority(Signal::CONT);
    for mut client in held {
        assert!(client.read().is_error("MOVED"));
    }
    scene.expect_served_by(scene.target);
}

#[test]
fn a_hold_ends_on_a_primary_that_has_lost_its_office_meanwhile() {
    let mut scene = Scene::new();
    scene.signal_the_majority(Signal::STOP);
    let (_operators, held) = (scene.ask(), scene.held_clients());
    assert_eq!(scene.increment_at_the_target(), 2);
    scene.cluster.nodes[0].signal(Signal::STOP);
    scene.signal_the_majority(Signal::CONT);
    let leads = |node: &Node| node.client().info("role") == "master";
    wait_until("the replica takes over", || leads(&scene.cluster.nodes[REPLICA]));
    scene.cluster.nodes[0].signal(Signal::CONT);
    for mut client in held {
        let reply = client.try_read().ok();
        assert!(reply.as_ref().is_none_or(|reply| reply.error().is_some()), "{reply:?}");
    }

    // The old primary's proposals may or may not have reached the Raft leader in time.
    let nodes = &scene.cluster.nodes;
    let unmark = format!("CLUSTER SETSLOT {} STABLE", key_slot(&scene.marked));
    for (at, line) in [(scene.target, scene.assignment()), (REPLICA, unmark)] {
        wait_until(&line, || run(&nodes[at], &line) == "OK");
    }
    scene.expect_served_by(scene.target);

    // A hold that was left behind would show once the node has the slots again.
    scene.wait_in_sync();
    wait_until("the old primary is back in office", || {
        run(&nodes[0], "CLUSTER FAILOVER");
        leads(&nodes[0])
    });
    let [slot, other] = [&scene.leaving, &scene.marked].map(key_slot);
    let id = run(&nodes[0], format!("CLUSTER MIGRATION IMPORT {slot} {slot} {other} {other}"));
    assert_eq!(move_outcome(&mut nodes[0].client(), &id.text()), "completed");
    scene.expect_served_by(0);
}
