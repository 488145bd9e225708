//! While a frozen replica keeps a write from being committed, nothing shows that write.

use std::time::Duration;

use crate::harness::{Client, Cluster, Reply, Signal, key_slot, wait_until};

/// The lease outlasts a test, so only the commit point can hold a reply.
const LONG_LEASE: &[&str] = &["--cluster-node-timeout", "60000"];
const MOMENT: Duration = Duration::from_millis(100);

#[test]
fn a_reply_that_depends_on_an_uncommitted_write_waits_and_no_other() {
    let mut cluster = Cluster::start(1, 1, LONG_LEASE);
    let [primary, replica] = &mut cluster.nodes[..] else { unreachable!() };
    let (mut writer, mut admin) = (primary.client(), primary.client());
    let (mut blocked, mut watcher) = (primary.client(), primary.client());
    assert_eq!(writer.pipeline(["SET {t}gone 1", "SET other 1"]), ["OK"; 2]);
    assert_eq!(watcher.run("WATCH {t}new"), "OK");
    assert_eq!(watcher.run("MULTI"), "OK");
    blocked.send("BLPOP {t}queue 0");
    wait_until("it blocks", || admin.info("blocked_clients") == "1");

    replica.signal(Signal::STOP);
    let writes = "redis.call('DEL', KEYS[1]) redis.call('SETEX', KEYS[2], 1000, 1) \
        redis.call('RPUSH', KEYS[3], 'job')";
    writer.try_send(&["EVAL", writes, "3", "{t}gone", "{t}new", "{t}queue"]).unwrap();
    let slot = key_slot("t");
    let looks = [
        "GET {t}gone",
        "GET {t}new",
        "MGET {t}gone {t}new",
        "EXISTS {t}gone",
        "TYPE {t}new",
        "TTL {t}new",
        "DUMP {t}new",
        "OBJECT ENCODING {t}new",
        "MEMORY USAGE {t}new",
        "SETNX {t}new 2",
        "DEL {t}gone",
        "LLEN {t}new",
        "BLPOP {t}new 0",
        "SORT_RO {t}gone",
        "EVAL_RO return(redis.call('GET',KEYS[1])) 1 {t}new",
        "EVAL return(redis.call('GET','{t}new')) 0",
        "DBSIZE",
        "KEYS *",
        "SCAN 0",
        "RANDOMKEY",
        &format!("CLUSTER COUNTKEYSINSLOT {slot}"),
        &format!("CLUSTER GETKEYSINSLOT {slot} 10"),
    ];
    wait_until("the writes have run", || admin.info("blocked_clients") == "0");
    let ask = |line| {
        let mut reader = primary.client();
        reader.send(line);
        (line, reader)
    };
    watcher.send("EXEC");
    let mut readers = Vec::from(looks.map(ask));
    readers.extend([("the blocked pop", blocked), ("EXEC", watcher), ("the write", writer)]);
    assert_eq!(admin.run("GET other"), "1");
    assert_eq!(readers[0].1.read_within(MOMENT), None);
    for (line, reader) in &mut readers {
        assert_eq!(reader.read_within(Duration::from_millis(1)), None, "{line}");
    }
    replica.signal(Signal::CONT);
    let replies = Vec::from_iter(readers.iter_mut().map(|(_, reader)| reader.read()));
    assert!(replies[0] == Reply::Nil && replies[1] == "1", "{replies:?}");
    assert_eq!(replies.iter().filter_map(Reply::error).count(), 2, "{replies:?}");
}

#[test]
fn no_reply_shows_a_library_before_its_load_has_committed() {
    let mut cluster = Cluster::start(1, 1, LONG_LEASE);
    cluster.nodes[1].signal(Signal::STOP);
    let source = "#!lua name=early\nredis.register_function('f', function() return 1 end)";
    let load = ["FUNCTION", "LOAD", source];
    let mut loader = cluster.nodes[0].client();
    loader.try_send(&load).unwrap();
    wait_until("the load has run", || cluster.nodes[0].client().info("number_of_libraries") == "1");
    let looks: [&[&str]; 6] = [
        &["FUNCTION", "LIST"],
        &["FUNCTION", "DUMP"],
        &["FUNCTION", "STATS"],
        &["FCALL", "f", "0"],
        &["FCALL_RO", "f", "1", "k"],
        &load,
    ];
    let mut readers = looks.map(|request| {
        let mut reader = cluster.nodes[0].client();
        reader.try_send(request).unwrap();
        assert_eq!(reader.read_within(MOMENT), None, "{request:?}");
        reader
    });
    cluster.nodes[1].signal(Signal::CONT);
    assert_eq!(loader.read(), "early");
    let [list, _, _, call, _, again] = readers.each_mut().map(Client::read);
    assert_eq!((list.items().len(), call.int()), (1, 1));
    assert!(again.is_error("ERR Library 'early' already exists"));
}

#[test]
fn pushes_wait_until_their_write_is_committed() {
    let mut cluster = Cluster::start(
        2,
        1,
        &["--cluster-node-timeout", "20000", "--notify-keyspace-events", "E$"],
    );
    let key = cluster.key_on(0);
    let [mut writer, mut caching, mut local, mut remote] =
        [0, 0, 0, 1].map(|index| cluster.nodes[index].client().resp3());
    caching.pipeline(["CLIENT TRACKING ON", &format!("GET {key}")]);
    local.run("SUBSCRIBE __keyevent@0__:set");
    remote.run("SUBSCRIBE news");

    cluster.nodes[2].signal(Signal::STOP);
    ["MULTI", &format!("SET {key} 1"), "PUBLISH news done", "EXEC"]
        .into_iter()
        .for_each(|line| writer.send(line));
    let mut listeners = [caching, local, remote];
    for listener in &mut listeners {
        assert_eq!(listener.read_within(MOMENT), None);
    }
    cluster.nodes[2].signal(Signal::CONT);
    assert!(listeners.iter_mut().all(|listener| matches!(listener.read(), Reply::Push(_))));
}
