//! Several databases in a cluster, and the statistics of slots. The replies are those of Valkey 9.1
//! for the first, and of Redis 8.8 for the second.

use super::cluster_tool::{refuse, succeed};
use crate::harness::{Cluster, Node, Reply, entry, move_outcome, wait_until};

const FLAGS: &[&str] = &["--cluster-databases", "4"];

fn values(node: &Node, key: &str) -> Vec<Reply> {
    let read =
        |db| node.client().pipeline([format!("SELECT {db}"), format!("GET {key}")]).remove(1);
    (0..4).map(read).collect()
}

fn is_empty(node: &Node) -> bool {
    !node.client().run("INFO keyspace").text().contains("keys=")
}

#[test]
fn every_database_moves_with_its_slot() {
    let cluster = Cluster::start(2, 1, FLAGS);
    let [first, second] = [&cluster.nodes[0], &cluster.nodes[1]];
    let (mut client, mut other) = (first.client(), second.client());
    assert!(client.run("SELECT 4").is_error("ERR DB index is out of range"));
    assert!(client.run("SWAPDB 0 1").is_error("ERR SWAPDB is not allowed"));
    client.pipeline(["SELECT 3", "SET b one", "MOVE b 1", "SET b three", "COPY b b DB 2"]);
    let before = values(first, "b");
    assert!(before[0] == Reply::Nil && before[1] == "one" && before[2] == "three");

    other.run(&format!("CLUSTER SETSLOT 3300 IMPORTING {}", first.id()));
    client.run(&format!("CLUSTER SETSLOT 3300 MIGRATING {}", second.id()));
    assert!(client.run("MOVE b 0").is_error("TRYAGAIN"));
    assert!(client.run("COPY b b DB 0").is_error("TRYAGAIN"));
    let migrate = |db| format!("MIGRATE 127.0.0.1 {} b {db} 5000", second.port());
    assert_eq!(client.pipeline(["SELECT 1", &migrate(1), "SELECT 3"])[1], "OK");
    let replies = client.pipeline(["MULTI", "SELECT 1", "SET b lost", "EXEC"]);
    assert!(replies[3].is_error("ASK"), "{replies:?}");
    let assign = format!("CLUSTER SETSLOT 3300 NODE {}", second.id());
    assert!(other.run(&assign).is_error("ERR Can't assign hashslot"));
    client.pipeline([&migrate(3), "SELECT 2", &migrate(2)]);
    assert_eq!(other.run(&assign), "OK");
    assert_eq!(values(second, "b"), before);

    let library = "#!lua name=lib\nredis.register_function('seven', function() return 7 end)";
    assert_eq!(other.call(&["FUNCTION", "LOAD", library]), "lib");
    other.run("SELECT 2");
    let (id, mut count) = (client.run("CLUSTER MIGRATION IMPORT 3300 3300").text(), 0);
    wait_until("the slot has left", || match other.run("INCR {b}n") {
        Reply::Int(now) => std::mem::replace(&mut count, now) < 0,
        reply => reply.is_error("MOVED"),
    });
    assert_eq!(move_outcome(&mut other, &id), "completed");
    assert_eq!(values(first, "b"), before);
    assert_eq!(client.run("INCR {b}n"), count + 1);
    assert_eq!(client.run("FCALL seven 0"), 7);
    assert!(is_empty(second) && is_empty(&cluster.nodes[3]));
    let sizes = |at: usize| cluster.nodes[at].client().run("INFO keyspace");
    assert_eq!(sizes(2), sizes(0));
}

#[test]
fn backup_restore_and_import_keep_the_databases_apart() {
    let (source, cluster, narrow) =
        (Node::start(&[]), Cluster::start(2, 0, FLAGS), Cluster::start(1, 0, &[]));
    let (seed, folder) = (cluster.nodes[0].address(), tempfile::tempdir().unwrap());
    source.client().pipeline(["SET b zero", "SELECT 3", "SET b three", "SET a three"]);
    let (from, path, narrow) =
        (source.address(), folder.path().display(), narrow.nodes[0].address());
    refuse(format!("import {narrow} --from {from} --once"), "cluster-databases 4");
    succeed(format!("import {seed} --from {from} --once"));
    assert_eq!(succeed(format!("backup {seed} {path}"))["keys"], 3);
    refuse(format!("restore {narrow} {path}"), "cluster-databases 4");
    cluster.nodes[0].client().run("FLUSHALL");
    refuse(format!("restore {seed} {path}"), "--replace");
    succeed(format!("restore {seed} {path} --replace"));
    assert_eq!(values(&cluster.nodes[0], "b"), values(&source, "b"));
    assert_eq!(values(&cluster.nodes[1], "a"), values(&source, "a"));
}

#[test]
fn slots_are_measured_and_rebalanced_by_memory_and_by_load() {
    let cluster = Cluster::start(2, 0, &[]);
    let (seed, mut client) = (cluster.nodes[0].address(), cluster.nodes[0].client());
    refuse(format!("rebalance {seed} --by memory"), "cluster-slot-stats-enabled");
    assert!(client.run("CLUSTER SLOT-STATS ORDERBY cpu-usec").is_error("ERR Unrecognized sort"));
    for node in &cluster.nodes {
        assert_eq!(node.client().run("CONFIG SET cluster-slot-stats-enabled yes"), "OK");
    }
    client.pipeline(["SET b 1", "GET b", "MULTI", "GET b", "EXEC", "GET a"]);
    let mut stats = |line| client.run(line).items()[0].items()[1].clone();
    let busiest = stats("CLUSTER SLOT-STATS ORDERBY cpu-usec LIMIT 1");
    assert!(
        *entry(&busiest, "network-bytes-in") == 81 && *entry(&busiest, "network-bytes-out") == 32
    );
    assert!(entry(&busiest, "cpu-usec").int() > 0 && entry(&busiest, "memory-bytes").int() > 0);

    // All three are in the first shard, the large one in its lowest slot.
    client.pipeline(["DEL b", "SETRANGE b 200000 x", "SETRANGE s 100000 x", "SETRANGE c 100000 x"]);
    succeed(format!("rebalance {seed} --by memory"));
    assert!(client.run("DBSIZE") == 1 && client.run("EXISTS b") == 1);

    let mut load = cluster.client();
    std::thread::scope(|scope| {
        let tool = scope.spawn(|| succeed(format!("rebalance {seed} --by load --watch 300ms")));
        while !tool.is_finished() {
            assert_eq!(["STRLEN s", "STRLEN c"].map(|line| load.run(line)), [100_001; 2]);
        }
    });
    wait_until("each shard has one of the busy keys", || client.run("DBSIZE") == 2);
}
