//! A command's effect is visible to the next command, in a pipeline and in a transaction.

use std::fs;
use std::io::Write;

use tempfile::TempDir;

use crate::harness::{
    Client, Cluster, Launch, Node, Reply, Signal, encode_command, keelkv_binary, wait_until,
};

/// Runs `lines` in one write, and returns a reply for each.
#[track_caller]
fn run_together(client: &mut Client, is_transaction: bool, lines: &[&str]) -> Vec<Reply> {
    if !is_transaction {
        return client.pipeline(lines);
    }
    client.pipeline([&["MULTI"], lines, &["EXEC"]].concat()).pop().unwrap().items().to_vec()
}

/// A replica of `primary` with a config file in the returned directory.
fn start_replica(primary: &Node) -> (Node, TempDir) {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("node.conf");
    fs::write(&path, format!("replicaof 127.0.0.1 {}\n", primary.port())).unwrap();
    let replica = Launch::program([keelkv_binary().as_os_str(), path.as_os_str()]).start();
    wait_until("the link is up", || replica.client().info("master_link_status") == "up");
    (replica, directory)
}

#[test]
fn sentinels_transaction_saves_the_new_role() {
    let primary = Node::start(&[]);
    let (mut node, _directory) = start_replica(&primary);
    let promotion = ["REPLICAOF NO ONE", "CONFIG REWRITE", "CLIENT KILL TYPE normal"];
    assert_eq!(run_together(&mut node.client(), true, &promotion)[..2], ["OK", "OK"]);
    assert_eq!(node.client().run("SET key value"), "OK");
    node.restart();
    assert_eq!(node.client().info("role"), "master");
    assert_eq!(node.client().run("GET key"), "value");

    let demotion = format!("REPLICAOF 127.0.0.1 {}", primary.port());
    let lines = ["SET a 1", &demotion, "CONFIG REWRITE", "SET b 2", "CONFIG GET replicaof"];
    let replies = run_together(&mut node.client(), true, &lines);
    assert_eq!(replies[..4], ["OK", "OK", "OK", "OK"]);
    assert_eq!(replies[4].texts()[1], format!("127.0.0.1 {}", primary.port()));
    node.restart();
    assert_eq!(node.client().info("role"), "slave");
}

#[test]
fn a_transaction_runs_to_its_end_after_its_client_is_killed() {
    let primary = Node::start(&[]);
    let (node, directory) = start_replica(&primary);
    let (mut client, mut requests) = (node.client(), Vec::new());
    let kill = format!("CLIENT KILL ID {} SKIPME no", client.run("CLIENT ID").int());
    for line in ["MULTI", &kill, "REPLICAOF NO ONE", "CONFIG REWRITE", "EXEC"] {
        encode_command(&mut requests, &Vec::from_iter(line.split(' ')));
    }
    client.stream().write_all(&requests).unwrap();
    drop(client);
    wait_until("the role is saved", || {
        !fs::read_to_string(directory.path().join("node.conf")).unwrap().contains("replicaof")
    });
}

#[test]
fn commands_after_replicaof_run_in_the_new_role() {
    let primary = Node::start(&[]);
    let (mut node, _directory) = start_replica(&primary);
    let mut client = node.client();
    assert_eq!(client.run("CONFIG SET replica-read-only no"), "OK");
    let lines = ["REPLICAOF NO ONE", "SET key value", "HELLO 2", "CONFIG REWRITE"];
    assert!(
        run_together(&mut client, true, &lines)[2].items().iter().any(|item| *item == "master")
    );
    node.restart();
    let mut client = node.client();
    assert_eq!(client.run("GET key"), "value", "the write is in the AOF");

    let demotion = format!("REPLICAOF 127.0.0.1 {}", primary.port());
    let lines = ["CONFIG SET replica-read-only yes", &demotion, "SET key lost", "ECHO last"];
    let replies = run_together(&mut client, true, &lines);
    assert!(replies[2].is_error("READONLY") && replies[3] == "last", "{replies:?}");
}

#[test]
fn a_suspended_transaction_has_one_reply_and_serves_blocked_clients() {
    let node = Node::start(&[]);
    let (mut client, mut blocked) = (node.client().resp3(), node.client());
    blocked.send("BLPOP list 0");
    wait_until("the client blocks", || client.info("blocked_clients") == "1");
    client.run("SUBSCRIBE channel");
    let lines = ["RPUSH list element", "PUBLISH channel message", "REPLICAOF NO ONE", "ECHO last"];
    client.pipeline([&["MULTI"], &lines[..]].concat());
    let mut replies = [client.run("EXEC"), client.read()];
    replies.sort();
    let [Reply::Array(results), Reply::Push(message)] = &replies else { panic!("{replies:?}") };
    assert!(results[..2] == [1, 1] && results[2..] == ["OK", "last"], "{results:?}");
    assert_eq!(message[2], "message");
    assert_eq!(blocked.read().texts(), ["list", "element"]);
}

#[test]
fn failover_abort_has_ended_the_failover_for_the_next_command() {
    let primary = Node::start(&[]);
    let (mut replica, _directory) = start_replica(&primary);
    let mut client = primary.client();
    wait_until("the replica is online", || client.info("slave0").contains("online"));
    replica.signal(Signal::STOP);
    assert_eq!(client.run("SET key unreplicated"), "OK");
    for is_transaction in [false, true] {
        assert_eq!(client.run("FAILOVER"), "OK");
        let replies = run_together(&mut client, is_transaction, &["FAILOVER ABORT", "INFO"]);
        assert_eq!(replies[1].field("master_failover_state").unwrap(), "no-failover");
    }
}

#[test]
fn a_pipeline_sees_its_own_offset_and_memory_limit() {
    let node = Node::start(&["--maxmemory-policy", "allkeys-random"]);
    let mut client = node.client();
    let replies = client.pipeline(["SET a 1", "INFO replication"]);
    assert_eq!(replies[1].field("master_repl_offset").unwrap(), client.info("master_repl_offset"));
    let replies = client.pipeline(["SET b 1", "ROLE"]);
    assert_eq!(replies[1].items()[1], client.run("ROLE").items()[1]);
    let lines = ["CONFIG SET maxmemory-eviction-tenacity 100 maxmemory 1", "DBSIZE"];
    assert_eq!(client.pipeline(lines)[1], 0);
}

#[test]
fn cluster_settings_are_in_force_for_the_next_command() {
    let mut cluster = Cluster::start(2, 0, &["--cluster-node-timeout", "20000"]);
    let (mut client, port) = (cluster.nodes[0].client(), cluster.nodes[1].port());
    // CONFIG SET must not need a Raft majority.
    cluster.nodes[1].signal(Signal::STOP);
    for (is_transaction, announced_port) in [(false, 1234), (true, 2345)] {
        let set = format!("CONFIG SET cluster-announce-port {announced_port}");
        let nodes = run_together(&mut client, is_transaction, &[&set, "CLUSTER NODES"])[1].text();
        assert!(nodes.contains(&format!(":{announced_port}@")), "{nodes}");
    }
    let set = "CONFIG SET cluster-preferred-endpoint-type unknown-endpoint";
    assert_eq!(
        client.pipeline([set, "GET {a}"])[1].error(),
        Some(&*format!("MOVED 15495 :{port}"))
    );
}

#[test]
fn cluster_changes_are_in_force_for_the_next_command() {
    let cluster = Cluster::start(1, 0, &[]);
    let mut client = cluster.nodes[0].client();
    let lines = [
        "INCR counter",
        "CLUSTER DELSLOTS 5",
        "CLUSTER INFO",
        "CLUSTER DELSLOTS 5",
        "CLUSTER ADDSLOTS 5",
        "CLUSTER INFO",
    ];
    let replies = run_together(&mut client, true, &lines);
    let get_assigned = |index: usize| replies[index].field("cluster_slots_assigned").unwrap();
    assert_eq!([get_assigned(2), get_assigned(5)], ["16383", "16384"]);
    assert!(replies[0] == 1 && replies[3].is_error("ERR Slot 5") && replies[4] == "OK");

    let script = "return redis.call('CLUSTER', 'DELSLOTS', 6)";
    assert!(client.call(&["EVAL", script, "0"]).error().is_some());
    assert_eq!(client.run("CLUSTER DELSLOTS 6"), "OK", "a refused command has no effect");

    for is_transaction in [false, true] {
        let lines = ["SET counter 1", "CLUSTER FLUSHSLOTS"];
        assert_eq!(client.run("FLUSHALL"), "OK");
        let replies = run_together(&mut client, is_transaction, &lines);
        assert!(replies[1].is_error("ERR DB must be empty"), "{replies:?}");
    }
}
