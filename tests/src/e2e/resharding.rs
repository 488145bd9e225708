//! Slots move between real processes, key by key and atomically, while clients write and nodes die.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::thread;

use crate::harness::{
    Cluster, ClusterClient, Node, Reply, Signal, entry, key_slot, move_outcome, try_move_by_keys,
    wait_for, wait_until,
};

/// The slot of `{b}`, which the first shard has.
const SLOT: u16 = 3300;
const DEBUG: &[&str] = &["--enable-debug-command", "yes"];

fn run(node: &Node, line: impl AsRef<str>) -> Reply {
    node.client().run(line.as_ref())
}

/// Unlike DBSIZE, INFO also counts the keys in other shards' slots.
fn has_stored_keys(node: &Node) -> bool {
    run(node, "INFO keyspace").field("db0").is_some()
}

fn open_slot(cluster: &Cluster) {
    let [source, target] = [&cluster.nodes[0], &cluster.nodes[1]];
    assert_eq!(run(target, format!("CLUSTER SETSLOT {SLOT} IMPORTING {}", source.id())), "OK");
    assert_eq!(run(source, format!("CLUSTER SETSLOT {SLOT} MIGRATING {}", target.id())), "OK");
}

fn migrate(key: &str, to: &Node, timeout_ms: u32) -> String {
    format!("MIGRATE 127.0.0.1 {} {key} 0 {timeout_ms}", to.port())
}

/// Increments counters in [`SLOT`] throughout `work`, and checks that every acknowledged increment
/// stays. Returns the requests that failed.
fn under_load(cluster: &mut Cluster, work: impl FnOnce(&mut Cluster)) -> Vec<String> {
    let seeds: Vec<_> = cluster.nodes.iter().map(Node::address).collect();
    let (counters, done) = ([(); 16].map(|()| AtomicI64::new(0)), AtomicBool::new(false));
    let load = || {
        let (mut client, mut failures) = (ClusterClient::new(seeds.clone()), Vec::new());
        for (index, highest) in
            counters.iter().enumerate().cycle().take_while(|_| !done.load(Relaxed))
        {
            let floor = highest.load(Relaxed);
            match client.try_run(&format!("INCR {{b}}counter{index}")) {
                Ok(Reply::Int(value)) => {
                    assert!(value > floor, "a counter went back from {floor} to {value}");
                    highest.fetch_max(value, Relaxed);
                }
                failure => failures.push(format!("{failure:?}")),
            }
        }
        failures
    };
    let progress = || {
        for counter in &counters {
            let before = counter.load(Relaxed);
            wait_until("writes are acknowledged", || counter.load(Relaxed) > before);
        }
    };
    thread::scope(|scope| {
        let clients = [scope.spawn(load), scope.spawn(load)];
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            progress();
            work(cluster);
            progress();
        }));
        done.store(true, Relaxed);
        let failures = clients.map(|client| client.join().unwrap()).concat();
        outcome.map_or_else(|panic| std::panic::resume_unwind(panic), |()| failures)
    })
}

#[test]
fn a_client_that_follows_a_recalled_ask_is_sent_back() {
    let cluster = Cluster::start(3, 0, &[]);
    let [source, target] = [&cluster.nodes[0], &cluster.nodes[1]];
    let migrating = format!("CLUSTER SETSLOT {SLOT} MIGRATING {}", target.id());
    assert_eq!(run(source, &migrating), "OK");
    assert!(run(source, "SET {b} v").is_error("ASK"));
    assert_eq!(run(source, format!("CLUSTER SETSLOT {SLOT} STABLE")), "OK");
    assert_eq!(run(target, format!("CLUSTER SETSLOT {SLOT} IMPORTING {}", source.id())), "OK");
    let follow = || target.client().pipeline(["ASKING", "SET {b} v"]).remove(1);
    assert!(follow().is_error("MOVED"));
    assert_eq!(run(source, &migrating), "OK");
    wait_until("the target serves it", || follow() == "OK");
}

#[test]
fn an_open_slot_sends_each_request_to_its_keys() {
    let cluster = Cluster::start(2, 0, &[]);
    let [source, target] = [&cluster.nodes[0], &cluster.nodes[1]];
    assert_eq!(run(source, "MSET {b}1 one {b}2 two"), "OK");
    open_slot(&cluster);
    assert!(run(source, "CLUSTER NODES").text().contains(&format!("[{SLOT}->-{}]", target.id())));
    assert!(run(target, "CLUSTER NODES").text().contains(&format!("[{SLOT}-<-{}]", source.id())));
    assert_eq!(run(source, migrate("{b}1", target, 5000)), "OK");
    assert_eq!(run(source, migrate("{b}1", target, 5000)), "NOKEY");

    let ask = format!("ASK {SLOT} {}", target.address());
    assert!(run(source, "GET {b}1").is_error(&ask) && run(source, "SET {b}new v").is_error(&ask));
    assert_eq!(run(source, "GET {b}2"), "two");
    assert!(run(source, "MGET {b}1 {b}2").is_error("TRYAGAIN"));
    let replies = target.client().pipeline([
        "GET {b}1",
        "ASKING",
        "GET {b}1",
        "GET {b}1",
        "ASKING",
        "MGET {b}1 {b}2",
    ]);
    assert!(replies[0].is_error("MOVED") && replies[2] == "one" && replies[3].is_error("MOVED"));
    assert!(replies[5].is_error("TRYAGAIN"));
    let replies =
        target.client().pipeline(["ASKING", "MULTI", "GET {b}1", "GET {b}1", "EXEC", "GET {b}1"]);
    assert!(replies[4].texts() == ["one", "one"] && replies[5].is_error("MOVED"));

    let assign = format!("CLUSTER SETSLOT {SLOT} NODE {}", target.id());
    assert!(run(target, &assign).is_error("ERR Can't assign hashslot"));
    let mut queued = source.client();
    queued.pipeline(["MULTI", "SET {b}2 lost"]);
    assert_eq!(run(source, migrate("{b}2", target, 5000)), "OK");
    assert!(queued.run("EXEC").is_error(&ask));
    assert_eq!([run(target, &assign), run(source, &assign)], ["OK", "OK"]);
    assert_eq!(run(target, "MGET {b}1 {b}2").texts(), ["one", "two"]);
    assert!(run(source, "GET {b}1").is_error("MOVED"));
    assert!(cluster.nodes.iter().all(|node| !run(node, "CLUSTER NODES").text().contains('[')));
}

#[test]
fn migrate_works_between_standalone_servers() {
    let [source, target] = [(); 2].map(|()| Node::start(&[]));
    let (mut client, port) = (source.client(), target.port().to_string());
    client.pipeline(["SET a 1 EX 100", "RPUSH b x y", "SETRANGE c 999999 3"]);
    target.client().pipeline(["SELECT 2", "SET c taken"]);
    let mut send = |options: &[&str]| {
        client.call(&[&["MIGRATE", "127.0.0.1", &port, "", "2", "5000"], options].concat())
    };
    assert_eq!(send(&["COPY", "KEYS", "b"]), "OK");
    assert!(
        send(&["KEYS", "a", "missing", "c"])
            .is_error("ERR Target instance replied with error: BUSYKEY")
    );
    assert_eq!(run(&source, "EXISTS a b c"), 2);
    assert_eq!(send(&["REPLACE", "KEYS", "b", "c"]), "OK");
    assert_eq!(run(&source, "DBSIZE"), 0);
    let replies = target.client().pipeline(["SELECT 2", "TTL a", "LLEN b", "GETRANGE c 999999 -1"]);
    assert!((50..=100).contains(&replies[1].int()) && replies[2] == 2 && replies[3] == "3");
}

#[test]
fn a_key_that_migrate_left_on_both_sides_does_not_come_back() {
    let mut cluster = Cluster::start(2, 1, &["--cluster-node-timeout", "5000"]);
    let mut source = cluster.nodes[0].client();
    assert_eq!(source.run("SET {b}1 old"), "OK");
    open_slot(&cluster);
    // The target takes the key, but cannot commit it and so does not answer.
    cluster.nodes[3].signal(Signal::STOP);
    assert!(source.run(&migrate("{b}1", &cluster.nodes[1], 200)).is_error("IOERR"));
    cluster.nodes[3].signal(Signal::CONT);
    assert_eq!(source.run("DEL {b}1"), 1);
    assert_eq!(cluster.client().run("GET {b}1"), Reply::Nil);
}

#[test]
fn marks_survive_failovers_and_stray_copies_do_not() {
    let mut cluster = Cluster::start(2, 1, &[]);
    assert_eq!(run(&cluster.nodes[0], "MSET {b}moved 1 {b}both 2"), "OK");
    open_slot(&cluster);
    assert_eq!(run(&cluster.nodes[0], migrate("{b}moved", &cluster.nodes[1], 5000)), "OK");
    // As if the source died before it deleted the key.
    assert_eq!(run(&cluster.nodes[0], migrate("{b}both", &cluster.nodes[1], 5000) + " COPY"), "OK");
    for victim in [0, 1] {
        cluster.nodes[victim].kill();
        wait_until("its replica takes over", || {
            cluster.nodes[victim + 2].client().info("role") == "master"
        });
        cluster.nodes[victim].restart();
        cluster.wait_healthy();
    }
    let mut client = cluster.client();
    assert_eq!(client.run("GET {b}moved"), "1");
    assert_eq!(client.run("DEL {b}both"), 1);
    assert_eq!(client.run("GET {b}both"), Reply::Nil);
    try_move_by_keys(SLOT, cluster.nodes[2].address(), cluster.nodes[3].address()).unwrap();
    assert_eq!(run(&cluster.nodes[3], "GET {b}moved"), "1");
}

#[test]
fn both_kinds_of_move_show_clients_no_error() {
    let mut cluster = Cluster::start(2, 1, &["--cluster-node-timeout", "5000"]);
    let failures = under_load(&mut cluster, |cluster| {
        let [first, second] = [&cluster.nodes[0], &cluster.nodes[1]];
        for _ in 0..3 {
            try_move_by_keys(SLOT, first.address(), second.address()).unwrap();
            let id = run(first, format!("CLUSTER MIGRATION IMPORT {SLOT} {SLOT}")).text();
            assert_eq!(move_outcome(&mut second.client(), &id), "completed");
            assert!(!has_stored_keys(second));
        }
    });
    assert_eq!(failures, [""; 0]);
}

#[test]
fn closing_an_open_slot_brings_its_keys_together() {
    let mut cluster = Cluster::start(2, 1, &["--cluster-node-timeout", "5000"]);
    let failures = under_load(&mut cluster, |cluster| {
        for closer in [0, 1] {
            open_slot(cluster);
            for key in ["{b}counter1", "{b}counter2"] {
                assert_eq!(run(&cluster.nodes[0], migrate(key, &cluster.nodes[1], 5000)), "OK");
            }
            let copy = migrate("{b}counter3", &cluster.nodes[1], 5000) + " COPY";
            assert_eq!(run(&cluster.nodes[0], copy), "OK");
            assert_eq!(run(&cluster.nodes[closer], format!("CLUSTER SETSLOT {SLOT} STABLE")), "OK");
            assert_eq!(cluster.primary_of("{b}"), closer);
            assert_eq!(run(&cluster.nodes[closer], "DBSIZE"), 16);
            assert!(!has_stored_keys(&cluster.nodes[1 - closer]));
            assert!(
                cluster.nodes.iter().all(|node| !run(node, "CLUSTER NODES").text().contains('['))
            );
        }
    });
    assert_eq!(failures, [""; 0]);
}

#[test]
fn a_new_target_for_an_open_slot_leaves_no_key_at_the_old_one() {
    let cluster = Cluster::start(3, 0, &["--cluster-node-timeout", "5000"]);
    let [source, first, second] = &cluster.nodes[..] else { unreachable!() };
    assert_eq!(run(source, "MSET {b}sent 1 {b}kept 2"), "OK");
    open_slot(&cluster);
    assert_eq!(run(source, migrate("{b}sent", first, 5000)), "OK");
    assert_eq!(cluster.client().run("SET {b}new 3"), "OK");
    assert_eq!(run(second, format!("CLUSTER SETSLOT {SLOT} IMPORTING {}", source.id())), "OK");
    assert_eq!(run(source, format!("CLUSTER SETSLOT {SLOT} MIGRATING {}", second.id())), "OK");
    assert_eq!(run(source, "MGET {b}sent {b}kept {b}new").texts(), ["1", "2", "3"]);
    assert!(!has_stored_keys(first));
    assert!(run(source, "GET {b}none").is_error(&format!("ASK {SLOT} {}", second.address())));
}

/// Fills slots of the first of two shards with values of every type, small and large.
fn fill(node: &Node) -> Vec<String> {
    let mut lines =
        vec!["XADD {b}stream 1-1 a b".to_owned(), "XGROUP CREATE {b}stream group 0".into()];
    for (name, count) in [("small", 3), ("large", 1500)] {
        for n in 0..count {
            lines.push(format!("RPUSH {{b}}list{name} {n}"));
            lines.push(format!("SADD {{b}}set{name} {n}"));
            lines.push(format!("ZADD {{b}}zset{name} {} m{n}", f64::from(n) / 7.0));
            lines.push(format!("HSET {{b}}hash{name} f{n} {n}"));
        }
        lines.push(format!("ZADD {{b}}zset{name} -inf least"));
        lines.push(format!("HEXPIRE {{b}}hash{name} 1000 FIELDS 1 f1"));
        lines.push(format!("EXPIRE {{b}}list{name} 1000"));
    }
    let keys = (0..4000).map(|n| format!("key{n}")).filter(|key| key_slot(key) < 8192);
    lines.extend(keys.map(|key| format!("SET {key} {key}")));
    assert!(node.client().pipeline(&lines).iter().all(|reply| reply.error().is_none()));
    run(node, "KEYS *").texts()
}

fn digests(node: &Node, keys: &[String]) -> Vec<Reply> {
    let questions = |key| [format!("DEBUG DIGEST-VALUE {key}"), format!("PEXPIRETIME {key}")];
    let mut replies = node.client().pipeline(keys.iter().flat_map(questions));
    replies.push(run(node, "HPEXPIRETIME {b}hashlarge FIELDS 2 f1 f2"));
    replies
}

#[test]
fn an_atomic_move_carries_every_type_and_leaves_nothing_behind() {
    let cluster = Cluster::start(2, 1, DEBUG);
    let [source, target] = [&cluster.nodes[0], &cluster.nodes[1]];
    let keys = fill(source);
    let (before, mut blocked) = (digests(source, &keys), source.client());
    blocked.send("BLPOP {b}nothing 0");
    assert_eq!(
        run(
            source,
            format!("CLUSTER MIGRATESLOTS SLOTSRANGE 0 4000 4001 8191 NODE {}", target.id())
        ),
        "OK"
    );
    wait_until("it succeeds", || {
        *entry(&run(source, "CLUSTER GETSLOTMIGRATIONS").items()[0], "state") == "success"
    });
    assert!(blocked.read().is_error("MOVED"));
    assert!(digests(target, &keys) == before);
    assert_eq!(run(&cluster.nodes[3], "DEBUG DIGEST"), run(target, "DEBUG DIGEST"));
    assert!(!has_stored_keys(source) && !has_stored_keys(&cluster.nodes[2]));
}

/// Begins a move of the first shard's slots, which cannot end until node 3 is woken.
fn begin_stuck_move(cluster: &mut Cluster) -> String {
    cluster.nodes[3].signal(Signal::STOP);
    let mut target = cluster.nodes[1].client();
    let id = target.run("CLUSTER MIGRATION IMPORT 0 8191").text();
    wait_until("keys arrive", || target.run("INFO keyspace").field("db0").is_some());
    id
}

#[test]
fn a_move_that_is_cancelled_or_flushed_rolls_back() {
    let mut cluster = Cluster::start(2, 1, &["--cluster-node-timeout", "5000"]);
    let count = fill(&cluster.nodes[0]).len() as i64;
    let [mut source, mut target, mut client] = [0, 1, 1].map(|at| cluster.nodes[at].client());
    for (interruption, outcome) in
        [("CLUSTER MIGRATION CANCEL ALL", "canceled"), ("FLUSHALL", "failed")]
    {
        let id = begin_stuck_move(&mut cluster);
        assert!(
            target.run("CLUSTER MIGRATION IMPORT 5 5").is_error("ERR Slot 5 is part of a move")
        );
        client.send(interruption);
        wait_until("it has taken effect", || {
            let info = target.run("INFO everything");
            info.field("db0").is_none() || info.field("cmdstat_flushall").is_some()
        });
        cluster.nodes[3].signal(Signal::CONT);
        assert_eq!(client.read().error(), None);
        assert_eq!(move_outcome(&mut source, &id), outcome);
        wait_until("the target is empty", || !has_stored_keys(&cluster.nodes[1]));
        assert_eq!(source.run("DBSIZE"), count);
    }
}

#[test]
fn atomic_moves_lose_nothing_when_the_source_target_or_leader_dies() {
    let mut cluster = Cluster::start(2, 1, DEBUG);
    let keys = fill(&cluster.nodes[0]);
    let before = digests(&cluster.nodes[0], &keys);
    under_load(&mut cluster, |cluster| {
        for (role, state) in ["source", "target", "leader"]
            .into_iter()
            .flat_map(|role| [(role, "copying"), (role, "holding")])
        {
            let source = cluster.primary_of("{b}");
            let leads =
                |at: &usize| *at != source && cluster.nodes[*at].client().info("role") == "master";
            let target = (0..4).find(leads).unwrap();
            let mut client = cluster.nodes[target].client();
            let leader = client.run("CLUSTER INFO").field("cluster_raft_leader").unwrap();
            let leader =
                cluster.nodes.iter().position(|node| node.id() == leader).unwrap_or(source);
            let id = client.run("CLUSTER MIGRATION IMPORT 0 8191").text();
            let status = format!("CLUSTER MIGRATION STATUS ID {id}");
            while state == "holding"
                && *entry(&client.run(&status).items()[0], "state") == "copying"
            {}
            let victim = if role == "source" {
                source
            } else if role == "target" {
                target
            } else {
                leader
            };
            cluster.nodes[victim].kill();
            cluster.nodes[victim].restart();
            for node in &cluster.nodes {
                move_outcome(&mut node.client(), &id);
            }
            wait_until("the cluster is whole", || {
                let shards = run(&cluster.nodes[victim], "CLUSTER STATUS");
                let mut nodes =
                    shards.items().iter().flat_map(|shard| entry(shard, "nodes").items());
                nodes.all(|node| *entry(node, "health") == "online")
                    && cluster
                        .nodes
                        .iter()
                        .all(|node| node.client().info("master_repl_offset") != "0")
                    && cluster.nodes.iter().all(|node| run(node, "DBSIZE").error().is_none())
                    && cluster.client().try_run("SET {b}probe 1").is_ok_and(|reply| reply == "OK")
                    && cluster.client().try_run("DEL {a}probe").is_ok_and(|reply| reply == 0)
            });
        }
    });
    let owner = cluster.primary_of("{b}");
    assert!(digests(&cluster.nodes[owner], &keys) == before);
    wait_until("only one shard has keys", || {
        cluster.nodes.iter().filter(|node| !has_stored_keys(node)).count() == 2
    });
}

#[test]
fn a_cluster_scan_finds_every_key_across_a_move_and_a_failover() {
    let mut cluster = Cluster::start(2, 1, &[]);
    let mut client = cluster.client();
    let keys: BTreeSet<_> =
        (0..300).flat_map(|n| [format!("key{n}"), format!("{{b}}{n}")]).collect();
    keys.iter().for_each(|key| assert_eq!(client.run(&format!("SET {key} v")), "OK"));
    let busiest = run(&cluster.nodes[0], "CLUSTER SLOT-STATS ORDERBY key-count LIMIT 1");
    assert_eq!(format!("{busiest:?}"), r#"[[3300, ["key-count", 300]]]"#);

    let (mut cursor, mut found, mut visits) = ("0".to_owned(), BTreeSet::new(), 0);
    loop {
        let mut scan = || client.try_run(&format!("CLUSTERSCAN {cursor} COUNT 20")).ok();
        let page = wait_for("a page comes", || scan().filter(|reply| reply.error().is_none()));
        cursor = page.items()[0].text();
        found.extend(page.items()[1].texts());
        visits += usize::from(key_slot(&cursor) == SLOT);
        match visits {
            _ if cursor == "0" => break,
            3 => {
                let id = run(&cluster.nodes[1], format!("CLUSTER MIGRATION IMPORT {SLOT} {SLOT}"))
                    .text();
                assert_eq!(move_outcome(&mut cluster.nodes[0].client(), &id), "completed");
            }
            6 => cluster.nodes[1].kill(),
            _ => {}
        }
    }
    assert!(visits > 6 && found == keys);
}

#[test]
fn moves_keep_memcached_flags_and_need_no_password_for_their_link() {
    let cluster = Cluster::start(2, 0, &["--cluster-secret", "s"]);
    let [mut first, mut second] = [0, 1].map(|at| cluster.nodes[at].client());
    first.run("SET {b}plain v");
    let payload = first.run("DUMP {b}plain");
    assert_eq!(
        first.call(&[b"RESTORE".as_slice(), b"{b}", b"0", payload.bytes(), b"MCFLAGS", b"424242"]),
        "OK"
    );
    try_move_by_keys(SLOT, cluster.nodes[0].address(), cluster.nodes[1].address()).unwrap();
    assert_eq!(first.run("CONFIG SET requirepass p"), "OK");
    let id = first.run(&format!("CLUSTER MIGRATION IMPORT {SLOT} {SLOT}")).text();
    assert_eq!(move_outcome(&mut second, &id), "completed");
    assert_eq!(first.run("SAVE"), "OK");
    let saved = std::fs::read(cluster.nodes[0].dir().join("dump.rdb")).unwrap();
    assert!(saved.windows(8).any(|bytes| bytes == b"424242 0"));
}
