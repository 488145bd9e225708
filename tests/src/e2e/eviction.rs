//! `maxmemory`: which keys go, what is refused, and what replicas and the process are left with.

use std::io::Write;

use crate::harness::{
    Client, MemcachedClient, Node, Reply, encode_command, start_with_memcached, wait_until,
};

const MB: usize = 1 << 20;
/// Each worker has some memory of its own, so their number must not be the machine's.
const IN_MEMORY: &[&str] = &["--appendonly", "no", "--save", "", "--io-threads", "2"];

fn number(client: &mut Client, field: &str) -> usize {
    client.info(field).parse().unwrap()
}

/// Leaves `room` bytes, and returns the limit.
fn limit(client: &mut Client, policy: &str, room: usize) -> usize {
    let limit = number(client, "used_memory") + room;
    let set = format!("CONFIG SET maxmemory-policy {policy} maxmemory {limit}");
    assert_eq!(client.run(&set), "OK");
    limit
}

fn fill(client: &mut Client, prefix: &str, count: usize, bytes: usize, options: &str) {
    let value = "v".repeat(bytes);
    let keys: Vec<_> = (0..count).map(|index| format!("{prefix}{index}")).collect();
    for keys in keys.chunks((64 * 1024 / bytes).clamp(1, 200)) {
        let mut requests = Vec::new();
        for key in keys {
            let args = ["SET", key, &value].into_iter().chain(options.split_whitespace());
            encode_command(&mut requests, &args.collect::<Vec<_>>());
        }
        client.stream().write_all(&requests).unwrap();
        keys.iter().for_each(|_| assert_eq!(client.read(), "OK"));
    }
}

fn each(client: &mut Client, command: &str, prefix: &str, count: usize) -> Vec<Reply> {
    client.pipeline((0..count).map(|index| format!("{command} {prefix}{index}")))
}

fn surviving(client: &mut Client, prefix: &str, count: usize) -> i64 {
    each(client, "EXISTS", prefix, count).iter().map(Reply::int).sum()
}

#[test]
fn every_policy_keeps_the_limit_and_volatile_ones_spare_lasting_keys() {
    let node = Node::start(IN_MEMORY);
    let client = &mut node.client();
    for policy in ["lru", "lfu", "lrm", "random", "ttl"].map(|order| format!("volatile-{order}")) {
        client.pipeline(["CONFIG SET maxmemory 0", "FLUSHALL SYNC"]);
        fill(client, "lasting", 200, 1000, "");
        let limit = limit(client, &policy, MB);
        fill(client, "passing", 3000, 1000, "EX 1000");
        assert!(number(client, "used_memory") < limit + MB / 8, "{policy}");
        assert_eq!(surviving(client, "lasting", 200), 200, "{policy}");
        // The limit may include this client's buffers, as they were after the first keys.
        let left = surviving(client, "passing", 3000);
        assert!((500..1400).contains(&left), "{policy} left {left}");
    }
}

#[test]
fn keys_that_are_valued_outlive_a_flood() {
    for (policy, kept, flood) in [("allkeys-lfu", "", ""), ("volatile-ttl", "EX 9000", "EX 1000")] {
        let node = Node::start(IN_MEMORY);
        let client = &mut node.client();
        client.run("CONFIG SET lfu-decay-time 0");
        limit(client, policy, 2 * MB);
        fill(client, "valued", 300, 1000, kept);
        each(client, "GET", "valued", 300);
        fill(client, "flood", 8000, 1000, flood);
        assert_eq!(surviving(client, "valued", 300), 300, "{policy}");
    }
}

#[test]
fn a_read_saves_a_key_under_lru_and_not_under_lrm() {
    for (policy, survivors) in [("allkeys-lru", 200..=200), ("allkeys-lrm", 0..=20)] {
        let node = Node::start(IN_MEMORY);
        let client = &mut node.client();
        limit(client, policy, 2 * MB);
        fill(client, "seed", 1, 1000, "");
        let payload = client.run("DUMP seed0").bytes().to_vec();
        for (prefix, count, idle) in [("read", 200, "900"), ("other", 1400, "500")] {
            for key in (0..count).map(|index| format!("{prefix}{index}")) {
                client.call(&[
                    b"RESTORE",
                    key.as_bytes(),
                    b"0",
                    &payload,
                    b"IDLETIME",
                    idle.as_bytes(),
                ]);
            }
        }
        each(client, "GET", "read", 200);
        fill(client, "new", 1000, 1000, "");
        let left = surviving(client, "read", 200);
        assert!(survivors.contains(&left), "{policy} left {left}");
    }
}

#[test]
fn with_nothing_to_evict_only_writes_that_need_memory_are_refused() {
    let node = Node::start(IN_MEMORY);
    let client = &mut node.client();
    for policy in ["noeviction", "volatile-lru"] {
        client.pipeline(["SET k v".into(), format!("CONFIG SET maxmemory-policy {policy}")]);
        let replies = client.pipeline(["CONFIG SET maxmemory 1", "SET a b", "GET k", "DEL k"]);
        assert!(replies[1].is_error("OOM"), "{replies:?}");
        assert!(replies[2] == "v" && replies[3].int() == 1, "{replies:?}");
        assert_eq!(client.pipeline(["CONFIG SET maxmemory 0", "SET a b"])[1], "OK");
    }
}

#[test]
fn frequencies_are_counted_and_restored() {
    let node = Node::start(&["--maxmemory-policy", "allkeys-lfu", "--lfu-decay-time", "0"]);
    let client = &mut node.client();
    let longer = format!("SET k {}", "v".repeat(100));
    let replies = client.pipeline(["SET k v", "OBJECT FREQ k", &longer, "OBJECT FREQ k"]);
    assert_eq!([replies[1].int(), replies[3].int()], [5, 6]);
    let payload = client.run("DUMP k").bytes().to_vec();
    client.call(&[&b"RESTORE"[..], b"copy", b"0", &payload, b"FREQ", b"100"]);
    assert_eq!(client.run("OBJECT FREQ copy").int(), 100);
    assert!(client.run("OBJECT IDLETIME k").is_error("ERR An LFU maxmemory policy is selected"));
}

#[test]
fn a_replica_loses_the_keys_that_its_primary_evicts_and_no_others() {
    let primary = Node::start(&["--repl-backlog-size", "64kb"]);
    let upstream = format!("127.0.0.1 {}", primary.port());
    let settings =
        ["--replicaof", &upstream, "--maxmemory", "1", "--maxmemory-policy", "allkeys-lru"];
    let replica = Node::start(&settings);
    let (client, copy) = (&mut primary.client(), &mut replica.client());
    wait_until("the replica is in step", || copy.info("master_link_status") == "up");
    limit(client, "allkeys-random", 4 * MB);
    fill(client, "k", 8000, 1000, "");
    client.run("CONFIG SET maxmemory 0");
    let kept = each(client, "EXISTS", "k", 8000);
    assert!((2000..5000).contains(&client.run("DBSIZE").int()));
    wait_until("the replica has the same keys", || each(copy, "EXISTS", "k", 8000) == kept);
    assert_eq!(number(copy, "evicted_keys"), 0);
}

#[test]
fn resident_memory_follows_the_limit_when_value_sizes_shift() {
    let node = Node::start(IN_MEMORY);
    let client = &mut node.client();
    let (idle, room) = (number(client, "used_memory_rss"), 48 * MB);
    let limit = limit(client, "allkeys-random", room);
    for bytes in [1000, 3000, 30_000] {
        fill(client, &format!("{bytes}:"), room / bytes, bytes, "");
    }
    wait_until("the sparse pages are given back", || {
        number(client, "used_memory_rss") < idle + limit * 115 / 100
    });
    for bytes in [1000, 3000, 30_000] {
        let values = each(client, "GET", &format!("{bytes}:"), 400);
        let values: Vec<_> = values.iter().filter(|value| **value != Reply::Nil).collect();
        assert!(!values.is_empty() && values.iter().all(|value| value.text() == "v".repeat(bytes)));
    }
}

#[test]
fn pages_go_back_at_once_when_values_too_long_for_them_take_their_room() {
    let node = Node::start(IN_MEMORY);
    let client = &mut node.client();
    let (idle, room) = (number(client, "used_memory_rss"), 64 * MB);
    limit(client, "allkeys-random", room);
    fill(client, "short", room / 15_000, 15_000, "");
    for round in 0..room / MB {
        fill(client, &format!("long{round}:"), 1, MB, "");
        assert!(number(client, "used_memory_rss") < idle + room * 13 / 10, "round {round}");
    }
}

#[test]
fn the_memory_of_expired_keys_comes_back_although_nobody_reads_them() {
    let node = Node::start(IN_MEMORY);
    let client = &mut node.client();
    let idle = number(client, "used_memory_rss");
    for round in 0..100 {
        fill(client, &format!("passing{round}:"), 100, 3000, "PX 1500");
        fill(client, &format!("lasting{round}:"), 10, 3000, "");
    }
    wait_until("they are gone", || number(client, "expired_keys") == 10_000);
    wait_until("their pages are", || number(client, "used_memory_rss") < idle + 12 * MB);
    assert_eq!(client.run("DBSIZE").int(), 1000);
}

#[test]
fn under_lru_memcached_still_hears_that_a_rewritten_value_has_not_been_read() {
    let (_node, port) = start_with_memcached(&["--maxmemory-policy", "allkeys-lru"]);
    let replies = MemcachedClient::connect(&port).run("ms k 1|a|mg k h|mg k h|ms k 1|b|mg k h");
    assert_eq!(replies, "HD|HD h0|HD h1|HD|HD h0");
}
