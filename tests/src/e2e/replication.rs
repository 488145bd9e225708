//! Standalone replication between real processes.

use std::io::{BufReader, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use rustix::process::Signal;

use crate::harness::{Node, Reply, wait_until};

fn start(settings: &[&str]) -> Node {
    Node::start(&[&["--enable-debug-command", "yes"], settings].concat())
}

fn follow(replica: &Node, primary: &Node) {
    assert_eq!(replica.client().run(&format!("REPLICAOF 127.0.0.1 {}", primary.port())), "OK");
}

#[track_caller]
fn wait_equal(replica: &Node, primary: &Node) {
    let state = |node: &Node| {
        let mut client = node.client();
        (
            client.info("loading"),
            client.info("master_replid"),
            client.info("master_repl_offset"),
            client.run("DEBUG DIGEST"),
            client.info("loading"),
        )
    };
    wait_until("the replica has caught up", || state(replica) == state(primary));
}

/// Full resyncs and partial ones that the node has served.
fn syncs(node: &Node) -> [String; 2] {
    ["sync_full", "sync_partial_ok"].map(|field| node.client().info(field))
}

fn fill(node: &Node, prefix: &str, keys: usize) {
    node.client().pipeline((0..keys).map(|key| format!("SET {prefix}{key} {key:0100}")));
}

#[test]
fn long_writes_keep_their_order_among_short_ones_in_the_log() {
    let [mut primary, replica] = [(); 2].map(|()| start(&[]));
    follow(&replica, &primary);
    wait_equal(&replica, &primary);
    let (mut rng, mut client) = (fastrand::Rng::with_seed(1), primary.client());
    for round in 0..20 {
        let mut requests = Vec::new();
        for _ in 0..rng.usize(1..30) {
            let length = [1, 4_000, 4_100, 70_000, 300_000][rng.usize(..5)];
            let write =
                format!("APPEND k{} {}", round % 3, String::from(rng.lowercase()).repeat(length));
            match rng.u8(..5) {
                0 => requests.extend(["MULTI".into(), write.clone(), write, "EXEC".into()]),
                1 => requests.extend([format!("SELECT {}", rng.u8(..3)), write]),
                2 => requests.extend([format!("GETDEL k{}", round % 3), write]),
                _ => requests.push(write),
            }
        }
        assert!(client.pipeline(requests).iter().all(|reply| reply.error().is_none()));
    }
    wait_equal(&replica, &primary);
    primary.restart();
    assert_eq!(primary.client().run("DEBUG DIGEST"), replica.client().run("DEBUG DIGEST"));
}

#[test]
fn a_chain_of_replicas_gets_the_snapshot_and_the_stream() {
    let [primary, replica, last] = [(); 3].map(|()| start(&[]));
    fill(&primary, "old", 2000);
    replica.client().run("SET stale 1");
    follow(&last, &replica);
    follow(&replica, &primary);
    wait_equal(&replica, &primary);
    let mut client = primary.client();
    client.pipeline(["SELECT 3", "MULTI", "INCR n", "RPUSH l a", "EXEC", "SET t 1 EX 1000"]);
    assert_eq!(client.run("WAIT 1 0"), 1);
    wait_equal(&last, &primary);
    assert!(replica.client().run("SET k v").is_error("READONLY"));
    assert_eq!(client.run("WAIT 2 20"), 1);
    assert_eq!(client.run("WAITAOF 1 1 0"), Reply::Array(vec![Reply::Int(1); 2]));
}

#[test]
fn a_replica_continues_after_either_side_restarts() {
    let mut primary = start(&[]);
    let mut replica = start(&["--replicaof", "127.0.0.1", &primary.port().to_string()]);
    wait_equal(&replica, &primary);
    primary.client().pipeline(["SELECT 2", "SET a 1", "WAIT 1 0"]);
    replica.kill();
    primary.client().pipeline(["SELECT 2", "SET b 2"]);
    replica.restart();
    wait_equal(&replica, &primary);
    assert_eq!(syncs(&primary), ["1", "1"]);

    primary.restart();
    fill(&primary, "new", 10);
    wait_equal(&replica, &primary);
    assert_eq!(syncs(&primary), ["0", "1"]);
}

#[test]
fn after_a_promotion_only_a_diverged_copy_reloads() {
    let [old, new, sibling] = [(); 3].map(|()| start(&[]));
    [&new, &sibling].into_iter().for_each(|replica| follow(replica, &old));
    fill(&old, "shared", 100);
    [&new, &sibling].into_iter().for_each(|replica| wait_equal(replica, &old));
    assert_eq!(new.client().run("REPLICAOF NO ONE"), "OK");
    follow(&sibling, &new);
    old.client().run("SET lost 1");
    fill(&new, "later", 100);
    follow(&old, &new);
    [&old, &sibling].into_iter().for_each(|replica| wait_equal(replica, &new));
    assert_eq!(syncs(&new), ["1", "1"]);
    assert_eq!(old.client().run("GET lost"), Reply::Nil);
}

#[test]
fn failover_swaps_roles_and_loses_no_write() {
    let [primary, replica] = [(); 2].map(|()| start(&[]));
    assert!(primary.client().run("FAILOVER").is_error("ERR FAILOVER requires connected replicas"));
    follow(&replica, &primary);
    wait_equal(&replica, &primary);
    let acknowledged = thread::scope(|scope| {
        let mut writer = primary.client();
        let counting = scope.spawn(move || {
            (0..1_000_000).take_while(|_| !writer.run("INCR n").is_error("READONLY")).count()
        });
        assert_eq!(primary.client().run("FAILOVER"), "OK");
        counting.join().unwrap()
    });
    wait_until("the failover ends", || {
        primary.client().info("master_failover_state") == "no-failover"
    });
    assert_eq!(replica.client().run("INCRBY n 0"), acknowledged as i64);
    wait_equal(&primary, &replica);
    assert_eq!(syncs(&replica), ["0", "1"]);
}

#[test]
fn writes_need_the_minimum_of_good_replicas() {
    let primary = start(&["--min-replicas-to-write", "1", "--min-replicas-max-lag", "1"]);
    let mut client = primary.client();
    assert!(client.run("SET k v").is_error("NOREPLICAS"));
    assert_eq!(client.run("GET k"), Reply::Nil);
    let mut replica = start(&[]);
    follow(&replica, &primary);
    wait_until("writes are accepted", || client.run("SET k v") == "OK");
    replica.signal(Signal::STOP);
    wait_until("writes are refused", || client.run("SET k v").is_error("NOREPLICAS"));
}

#[test]
fn a_frozen_replica_costs_no_memory_and_no_second_resync() {
    let primary = start(&["--appendonly", "no", "--repl-backlog-size", "16kb"]);
    let mut replica = start(&["--appendonly", "no"]);
    follow(&replica, &primary);
    wait_equal(&replica, &primary);
    replica.signal(Signal::STOP);
    let mut client = primary.client();
    for round in 0..100 {
        client.call(&[b"SET", &b"k"[..], &vec![round; 1 << 20]]);
    }
    wait_until("the log has left memory", || {
        client.info("used_memory").parse::<usize>().unwrap() < 40 << 20
    });
    client.call(&[b"SET", &b"larger than any buffer"[..], &vec![7; 30 << 20]]);
    replica.signal(Signal::CONT);
    assert_eq!(client.run("WAIT 1 0"), 1);
    assert_eq!(replica.client().run("GETRANGE k -1 -1"), "c");
    assert_eq!(syncs(&primary), ["1", "0"]);
}

#[test]
fn a_full_resync_under_writes_ends_equal() {
    let [primary, replica] = [(); 2].map(|()| start(&[]));
    fill(&primary, "k", 20_000);
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let (mut writer, done) = (primary.client(), &done);
        scope.spawn(move || {
            for round in (0..100_000).take_while(|_| !done.load(Relaxed)) {
                writer.pipeline(
                    (0..50).map(|step| format!("APPEND k{} x", (round * 50 + step) % 25_000)),
                );
            }
        });
        follow(&replica, &primary);
        wait_until("the link is up", || replica.client().info("master_link_status") == "up");
        done.store(true, Relaxed);
    });
    wait_equal(&replica, &primary);
    assert_eq!(syncs(&primary), ["1", "0"]);
}

#[test]
fn plain_sync_gets_the_length_first() {
    let primary = start(&[]);
    fill(&primary, "k", 10);
    let mut client = primary.client();
    client.stream().write_all(b"SYNC\r\n").unwrap();
    let mut bytes = BufReader::new(client.stream())
        .bytes()
        .map(Result::unwrap)
        .skip_while(|&byte| byte == b'\n');
    let header: Vec<u8> = bytes.by_ref().take_while(|&byte| byte != b'\n').collect();
    let length = str::from_utf8(&header[1..]).unwrap().trim().parse().unwrap();
    let rdb: Vec<u8> = bytes.take(length).collect();
    assert!(rdb.starts_with(b"REDIS0011") && rdb[length - 9] == 0xff);
}
