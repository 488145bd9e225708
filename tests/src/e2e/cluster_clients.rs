//! Subscribers, transactions and blocked clients in a cluster.

use std::time::Duration;

use crate::harness::{Cluster, Signal, key_slot, wait_until};

#[test]
fn a_message_published_on_any_node_after_a_subscription_arrives_once() {
    let mut cluster = Cluster::start(2, 1, &[]);
    let mut subscriber = cluster.nodes[2].client();
    let mut publishers: Vec<_> = cluster.nodes.iter().map(|node| node.client()).collect();
    for round in 0..40 {
        let (command, name) = if round % 8 < 4 { ("SUBSCRIBE", "") } else { ("PSUBSCRIBE", "*") };
        subscriber.run(&format!("{command} news:{round}:{name}"));
        assert_eq!(
            publishers[round % 4].run(&format!("PUBLISH news:{round}: {round}")),
            i64::from(round % 4 == 2)
        );
        assert_eq!(*subscriber.read().texts().last().unwrap(), round.to_string());
    }

    // Two subscriptions that match get a copy each, and messages keep their order.
    subscriber.run("PSUBSCRIBE *:0:");
    publishers[1].pipeline((0..500).map(|number| format!("PUBLISH news:0: {number}")));
    for number in 0..1000 {
        assert_eq!(*subscriber.read().texts().last().unwrap(), (number / 2).to_string());
    }

    // A node that is down holds up no subscription, and catches up when it is back.
    cluster.nodes[3].kill();
    subscriber.run("SUBSCRIBE late");
    cluster.nodes[3].restart();
    cluster.wait_healthy();
    cluster.nodes[3].client().run("PUBLISH late hello");
    assert_eq!(subscriber.read().texts(), ["message", "late", "hello"]);
}

#[test]
fn shard_channels_live_on_their_shard_and_end_when_their_slot_leaves() {
    let cluster = Cluster::start(2, 1, &[]);
    let key = cluster.key_on(0);
    let [mut primary, mut other, mut replica] =
        [0, 1, 2].map(|index| cluster.nodes[index].client());
    assert!(other.run(&format!("SSUBSCRIBE {key}")).is_error("MOVED"));
    assert!(other.run(&format!("SPUBLISH {key} x")).is_error("MOVED"));
    replica.run(&format!("SSUBSCRIBE {key}"));
    assert_eq!(primary.run(&format!("SPUBLISH {key} hello")), 0);
    assert_eq!(replica.read().texts(), ["smessage", &key, "hello"]);

    let [mut caching, mut blocked, mut open] = [(); 3].map(|()| cluster.nodes[0].client().resp3());
    caching.pipeline(["CLIENT TRACKING ON", &format!("GET {key}")]);
    open.pipeline(["MULTI", &format!("GET {key}")]);
    blocked.send(&format!("BLPOP {key} 0"));
    wait_until("it blocks", || primary.info("blocked_clients") == "1");
    assert_eq!(primary.run(&format!("CLUSTER DELSLOTS {}", key_slot(&key))), "OK");
    let farewell = replica.read();
    assert!(farewell.items()[0] == "sunsubscribe" && farewell.items()[2] == 0, "{farewell:?}");
    assert_eq!(replica.run("PING"), "PONG");
    assert_eq!(caching.read().items()[1].texts(), [key]);
    assert!(blocked.read().is_error("CLUSTERDOWN") && open.run("EXEC").is_error("CLUSTERDOWN"));
}

#[test]
fn a_demoted_primary_redirects_writers_and_keeps_subscribers() {
    let cluster = Cluster::start(1, 1, &[]);
    let [mut admin, mut open, mut blocked, mut subscriber] =
        [(); 4].map(|()| cluster.nodes[0].client());
    assert!(open.pipeline(["MULTI", "SET a 1", "SET b 1", "EXEC"])[3].is_error("CROSSSLOT"));
    open.pipeline(["MULTI", "SET a 1"]);
    subscriber.run("SSUBSCRIBE news");
    blocked.send("BLPOP queue 0");
    wait_until("it blocks", || admin.info("blocked_clients") == "1");

    let mut successor = cluster.nodes[1].client();
    assert_eq!(successor.run("CLUSTER FAILOVER"), "OK");
    assert!(blocked.read().is_error("MOVED"));
    assert!(open.run("EXEC").is_error("MOVED"));
    let replies = open.pipeline(["MULTI", "SET a 1", "EXEC"]);
    assert!(replies[1].is_error("MOVED") && replies[2].is_error("EXECABORT"), "{replies:?}");
    wait_until("the successor publishes", || successor.run("SPUBLISH news hello") == 0);
    assert_eq!(subscriber.read().texts(), ["smessage", "news", "hello"]);
}

const MB: usize = 1 << 20;
const PATIENT: &[&str] = &["--cluster-node-timeout", "20000"];

#[test]
fn long_messages_arrive_in_order_and_leave_no_memory_behind() {
    let settings = ["--client-output-buffer-limit", "pubsub 0 0 0"];
    let cluster = Cluster::start(2, 0, &[&settings[..], PATIENT].concat());
    let [mut publisher, mut subscriber] = [0, 1].map(|index| cluster.nodes[index].client());
    let used = |index: usize| cluster.nodes[index].client().info("used_memory").parse::<usize>();
    let idle = [0, 1].map(|index| used(index).unwrap());
    subscriber.run("SUBSCRIBE news");
    let lengths = || [24 * MB].into_iter().chain([MB, 10, 200_000].repeat(10));
    for length in lengths() {
        publisher.call(&[&b"PUBLISH"[..], b"news", &vec![length as u8; length]]);
    }
    for length in lengths() {
        assert!(subscriber.read().items()[2].bytes() == vec![length as u8; length], "{length}");
    }
    drop((publisher, subscriber));
    wait_until("the buffers are small again", || {
        [0, 1].into_iter().all(|index| used(index).unwrap() < idle[index] + 12 * MB)
    });
}

#[test]
fn messages_for_a_frozen_node_are_dropped_before_they_evict_keys() {
    let settings = ["--maxmemory", "32mb", "--maxmemory-policy", "allkeys-lru"];
    let mut cluster = Cluster::start(3, 0, &[&settings[..], PATIENT].concat());
    let [mut publisher, mut subscriber] = [0, 1].map(|index| cluster.nodes[index].client());
    let (key, text) = (cluster.key_on(0), "m".repeat(100_000));
    assert_eq!(publisher.run(&format!("SET {key} kept")), "OK");
    subscriber.run("SUBSCRIBE news");
    cluster.nodes[1].signal(Signal::STOP);
    for _ in 0..600 {
        assert_eq!(publisher.call(&["PUBLISH", "news", &text]), 0);
    }
    assert_eq!(publisher.info("evicted_keys"), "0");
    assert!(cluster.nodes[0].log().contains("Dropping published messages"));

    cluster.nodes[1].signal(Signal::CONT);
    wait_until("messages arrive again", || {
        publisher.run("PUBLISH news last");
        let next = || subscriber.read_within(Duration::from_millis(20));
        std::iter::from_fn(next).any(|message| message.texts()[2] == "last")
    });
}
