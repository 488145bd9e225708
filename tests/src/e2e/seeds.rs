//! Clusters that form, heal and scale by `cluster-seeds`.

use std::net::Ipv4Addr;

use super::cluster_tool::{refuse, succeed};
use crate::harness::{ClusterClient, Launch, Node, wait_for, wait_until};

const KEYS: usize = 200;

/// Nodes named `kv-0` and up, each at a loopback address of its own.
fn prepare(count: u8) -> Vec<Node> {
    let at = |index| Launch { ip: Ipv4Addr::new(127, 0, 1, index + 1).into(), ..Launch::keelkv() };
    (0..count).map(|index| at(index).prepare()).collect()
}

/// Gives all nodes the same settings for their next start, but for the name.
fn configure(nodes: &mut [Node], shards: usize) {
    let seeds: Vec<_> = nodes[..2 * shards].iter().map(|node| node.address().to_string()).collect();
    for (index, node) in nodes.iter_mut().enumerate() {
        let flags = format!(
            "--cluster-enabled yes --cluster-seeds {} --cluster-shards {shards} \
             --cluster-replicas 1 --cluster-announce-human-nodename kv-{index}",
            seeds.join(",")
        );
        node.launch.settings = flags.split(' ').map(String::from).collect();
    }
}

fn info(node: &Node, field: &str) -> String {
    let reply = node.try_client().and_then(|mut client| client.try_run("CLUSTER INFO"));
    reply.ok().and_then(|reply| reply.field(field)).unwrap_or_default()
}

#[track_caller]
fn wait_whole(nodes: &[Node]) {
    let (count, shards) = (nodes.len().to_string(), (nodes.len() / 2).to_string());
    let wanted = [
        ("cluster_state", "ok"),
        ("cluster_known_nodes", &count),
        ("cluster_size", &shards),
        ("cluster_scaling", "0"),
        ("cluster_shard_in_sync_copies", "2"),
        ("cluster_slots_ok", "16384"),
    ];
    let is_whole = |node: &Node| {
        wanted.iter().all(|(field, value)| info(node, field) == *value)
            && info(node, "cluster_id") == info(&nodes[0], "cluster_id")
    };
    wait_until("the nodes are one whole cluster", || nodes.iter().all(is_whole));
}

/// Repeats a request while the cluster refuses it.
fn expect(client: &mut ClusterClient, request: &str, wanted: &str) {
    let answer = || client.try_run(request).ok().filter(|reply| reply.error().is_none());
    assert_eq!(wait_for(request, answer), wanted);
}

/// Checks the keys of the last round, and writes them for the next.
fn advance(nodes: &[Node], round: usize) {
    let mut client = ClusterClient::new(nodes.iter().map(Node::address).collect());
    for key in 0..KEYS {
        if round > 0 {
            expect(&mut client, &format!("GET key{key}"), &(round - 1).to_string());
        }
        expect(&mut client, &format!("SET key{key} {round}"), "OK");
    }
}

#[test]
fn six_nodes_form_and_heal_on_new_addresses_and_empty_disks() {
    let mut nodes = prepare(6);
    configure(&mut nodes, 3);
    nodes[..5].iter_mut().for_each(Node::spawn);
    let waiting = "waiting to form the cluster: 5 of 6 nodes are seen";
    wait_until("a node says why it waits", || {
        info(&nodes[0], "cluster_waiting") == waiting && nodes[0].log().contains(waiting)
    });
    nodes[5].spawn();
    wait_whole(&nodes);
    advance(&nodes, 0);

    for (index, node) in (1..).zip(&mut nodes) {
        node.kill();
        node.launch.ip = Ipv4Addr::new(127, 0, 2, index).into();
    }
    configure(&mut nodes, 3);
    nodes.iter_mut().for_each(Node::spawn);
    wait_whole(&nodes);
    advance(&nodes, 1);
    let listed = nodes[0].client().run("CLUSTER NODES").text();
    assert_eq!(listed.matches(" 127.0.2.").count(), 6, "{listed}");

    wait_whole(&nodes);
    let leader = info(&nodes[0], "cluster_raft_leader");
    let victim = nodes.iter().position(|node| node.id() == leader).expect("a node leads");
    nodes[victim].wipe();
    nodes[victim].restart();
    wait_whole(&nodes);
    advance(&nodes, 2);
    let line =
        format!("kv-{victim} ({leader}) left the cluster, because it returned with an empty disk");
    wait_until("the log says why", || nodes[(victim + 1) % 6].log().contains(&line));
}

#[test]
fn a_cluster_grows_by_its_settings_shrinks_by_the_tool_and_grows_again() {
    let mut nodes = prepare(4);
    configure(&mut nodes, 1);
    nodes[..2].iter_mut().for_each(Node::spawn);
    wait_whole(&nodes[..2]);
    advance(&nodes[..2], 0);
    let library = "#!lua name=lib\nredis.register_function('one', function() return 1 end)";
    assert_eq!(nodes[0].client().call(&["FUNCTION", "LOAD", library]), "lib");
    let libraries = |node: &Node| node.client().run("FUNCTION LIST").items().len();

    configure(&mut nodes, 2);
    nodes[2..].iter_mut().for_each(Node::spawn);
    wait_whole(&nodes);
    advance(&nodes, 1);
    assert!(nodes[0].log().contains("because they were moved from"));
    assert_eq!(libraries(&nodes[3]), 1);

    let scale = format!("scale {} --shards 1", nodes[3].address());
    refuse(format!("{scale} --check"), "still has 4 nodes");
    assert_eq!(succeed(scale)["retired"], serde_json::json!(["kv-2", "kv-3"]));
    succeed(format!("scale {} --shards 1 --check", nodes[0].address()));
    nodes[3].restart();
    wait_until("a retired node stays out", || {
        info(&nodes[3], "cluster_waiting").contains("has no place for kv-3")
    });
    wait_until("it keeps nothing", || {
        nodes[3].client().run("DBSIZE").int() == 0 && libraries(&nodes[3]) == 0
    });
    nodes[2..].iter_mut().for_each(Node::kill);
    advance(&nodes[..2], 2);

    // A member that starts with the lower value and then the higher shows that this is meant.
    for shards in [1, 2] {
        configure(&mut nodes, shards);
        nodes[1].stop();
        nodes[1].restart();
        // With the higher, the two that were stopped a moment ago may be taken in at once.
        if shards == 1 {
            wait_whole(&nodes[..2]);
        }
        advance(&nodes[..2], 2 + shards);
    }
    nodes[2..].iter_mut().for_each(Node::spawn);
    wait_whole(&nodes);
    advance(&nodes, 5);
}
