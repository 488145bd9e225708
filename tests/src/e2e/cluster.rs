//! Forming, showing and changing a cluster of real processes.

use std::process::{Command, Stdio};

use redis::Commands;

use crate::harness::{Cluster, Node, PATIENCE, keelkv_binary, key_slot, slot_ranges, wait_until};

fn lone_node() -> Node {
    Node::start(&["--cluster-enabled", "yes"])
}

fn cluster_info(node: &Node, field: &str) -> String {
    node.client().run("CLUSTER INFO").field(field).expect("a field of CLUSTER INFO")
}

fn meet(from: &Node, to: &Node) {
    assert_eq!(
        from.client().run(&format!("CLUSTER MEET {} {}", to.address().ip(), to.port())),
        "OK"
    );
}

#[test]
fn a_lone_node_serves_the_slots_that_it_is_given_and_keeps_them() {
    let mut node = lone_node();
    let (mut client, id) = (node.client(), node.id());
    assert_eq!(cluster_info(&node, "cluster_state"), "fail");
    assert!(client.run("SET k v").is_error("CLUSTERDOWN Hash slot not served"));
    for (request, error) in [
        ("ADDSLOTS 16384", "ERR Invalid or out of range slot"),
        ("ADDSLOTS 20 20", "ERR Slot 20 specified multiple times"),
        ("ADDSLOTSRANGE 30 20", "ERR start slot number 30 is greater than end slot number 20"),
        ("DELSLOTS 50", "ERR Slot 50 is already unassigned"),
        ("MEET host 1", "ERR Invalid node address specified: host:1"),
        ("MEET 127.0.0.1 60000", "ERR Invalid node address specified: 127.0.0.1:60000"),
        ("REPLICATE 0123456789012345678901234567890123456789", "ERR Unknown node"),
        (&format!("FORGET {id}"), "ERR I tried hard but I can't forget myself"),
        ("FAILOVER", "ERR You should send CLUSTER FAILOVER to a replica"),
    ] {
        let reply = client.run(&format!("CLUSTER {request}"));
        assert!(reply.is_error(error), "{request}: {reply:?}");
    }
    assert_eq!(client.run("CLUSTER ADDSLOTSRANGE 0 100 101 16383"), "OK");
    assert!(client.run("CLUSTER ADDSLOTS 7").is_error("ERR Slot 7 is already busy"));
    assert_eq!(client.run("MSET {k}1 a {k}2 b"), "OK");
    assert!(client.run("MGET a b").is_error("CROSSSLOT"));
    let slot = key_slot("k");
    assert_eq!(client.run("CLUSTER KEYSLOT {k}1").int(), i64::from(slot));
    assert_eq!(client.run(&format!("CLUSTER COUNTKEYSINSLOT {slot}")).int(), 2);
    assert_eq!(client.run(&format!("CLUSTER GETKEYSINSLOT {slot} 1")).items().len(), 1);
    let replies = client.pipeline([
        "MULTI",
        "CLUSTER DELSLOTS 7",
        "CLUSTER ADDSLOTS 7",
        "CLUSTER BUMPEPOCH",
        "EXEC",
    ]);
    assert_eq!(replies[4].texts(), ["OK", "OK", "BUMPED 1"]);

    node.kill();
    node.restart();
    let line = node.client().run("CLUSTER NODES").text();
    assert!(
        line.starts_with(&id) && line.ends_with(" myself,master - 0 0 1 connected 0-16383\n"),
        "{line}"
    );
    wait_until("it serves again", || node.client().run("SET k v") == "OK");
}

#[test]
fn meetings_merge_in_any_direction_and_a_stock_client_follows_the_slots() {
    let nodes: Vec<_> = (0..4).map(|_| lone_node()).collect();
    for (at, node) in nodes.iter().enumerate() {
        let (first, last) = (at * 4096, at * 4096 + 4095);
        assert_eq!(node.client().run(&format!("CLUSTER ADDSLOTSRANGE {first} {last}")), "OK");
    }
    for (from, to) in [(0, 1), (1, 0), (3, 2), (1, 2), (3, 3)] {
        meet(&nodes[from], &nodes[to]);
    }
    for node in &nodes {
        wait_until("it knows all slots", || {
            slot_ranges(&mut node.client()).is_some_and(|all| all.len() == 4)
        });
    }
    let moved = format!("MOVED {} {}", key_slot("foo"), nodes[2].address());
    assert_eq!(nodes[0].client().run("GET foo").error(), Some(&*moved));
    wait_until("there are three voters", || cluster_info(&nodes[0], "cluster_raft_voters") == "3");

    let client =
        redis::cluster::ClusterClient::new([format!("redis://{}", nodes[0].address())]).unwrap();
    let mut connection = client.get_connection().unwrap();
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    for number in 0..50 {
        let () = connection.set(format!("key{number}"), number).unwrap();
        assert_eq!(connection.get::<_, u32>(format!("key{number}")).unwrap(), number);
    }
    assert!(nodes.iter().all(|node| node.client().run("DBSIZE").int() > 0));
}

#[test]
fn a_removed_replica_is_reset_and_can_join_again() {
    let cluster = Cluster::start(1, 2, &[]);
    let [primary, stays, leaves] = &cluster.nodes[..] else { unreachable!() };
    assert_eq!(primary.client().run("SET k v"), "OK");
    assert!(primary.client().run("CLUSTER RESET").is_error("ERR CLUSTER RESET can't be called"));
    assert_eq!(
        primary.client().run(&format!("CLUSTER REPLICAS {}", primary.id())).items().len(),
        2
    );
    assert!(!primary.client().run("CLUSTER LINKS").items().is_empty());

    let id = leaves.id();
    for node in [primary, stays] {
        assert_eq!(node.client().run(&format!("CLUSTER FORGET {id}")), "OK");
    }
    assert_eq!(leaves.client().run("CLUSTER RESET SOFT"), "OK");
    assert_eq!((leaves.id(), leaves.client().run("DBSIZE").int()), (id, 0));
    assert_eq!(cluster_info(leaves, "cluster_known_nodes"), "1");
    assert_eq!(cluster_info(primary, "cluster_known_nodes"), "2");

    meet(leaves, stays);
    wait_until("it is let in", || {
        leaves.client().run(&format!("CLUSTER REPLICATE {}", primary.id())) == "OK"
    });
    cluster.wait_healthy();
    assert_eq!(leaves.client().pipeline(["READONLY", "GET k"])[1], "v");
}

#[test]
fn a_lost_majority_is_recovered_from_only_on_request_and_the_old_members_are_fenced() {
    let mut cluster = Cluster::start(1, 2, &[]);
    assert_eq!(cluster.client().run("SET k v"), "OK");
    wait_until("there are three voters", || {
        cluster_info(&cluster.nodes[2], "cluster_raft_voters") == "3"
    });
    let address = cluster.nodes[2].address().to_string();
    let recover = |flags: &[&str]| {
        let mut command = Command::new(keelkv_binary());
        let output = command
            .args(["cluster", "recover", &address])
            .args(flags)
            .stdin(Stdio::null())
            .output()
            .unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    let (done, said) = recover(&["--yes"]);
    assert!(!done && said.contains("nothing to recover"), "{said}");

    cluster.nodes[..2].iter_mut().for_each(Node::kill);
    let (done, said) = recover(&[]);
    assert!(!done && said.contains("Slots 0-16383: an in-sync copy is left"), "{said}");
    assert_eq!(cluster_info(&cluster.nodes[2], "cluster_known_nodes"), "3");
    let (done, said) = recover(&["--yes"]);
    assert!(done, "{said}");
    wait_until("the survivor serves", || cluster.nodes[2].client().run("GET k") == "v");

    cluster.nodes[0].restart();
    wait_until("the old primary knows", || {
        cluster.nodes[0].log().contains("was removed from its cluster")
    });
    assert!(cluster.nodes[0].client().run("GET k").is_error("CLUSTERDOWN"));
}
