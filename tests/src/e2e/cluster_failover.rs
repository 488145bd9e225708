//! Real processes fail under load, and no acknowledged write is lost.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::thread;

use crate::harness::{Client, Cluster, ClusterClient, Launch, Node, Reply, Signal, wait_until};

/// Increments a counter throughout `fault`, and checks that every acknowledged increment stays.
/// Returns the failed requests' outcomes.
fn under_load(cluster: &mut Cluster, fault: impl FnOnce(&mut Cluster)) -> Vec<String> {
    let seeds: Vec<SocketAddr> = cluster.nodes.iter().map(|node| node.address()).collect();
    let (highest, done) = (AtomicI64::new(0), AtomicBool::new(false));
    let load = || {
        let (mut client, mut failures) = (ClusterClient::new(seeds.clone()), Vec::new());
        while !done.load(Relaxed) {
            let floor = highest.load(Relaxed);
            match client.try_run("INCR counter") {
                Ok(Reply::Int(value)) => {
                    assert!(value > floor, "the counter went back from {floor} to {value}");
                    highest.fetch_max(value, Relaxed);
                }
                other => failures.push(format!("{other:?}")),
            }
        }
        failures
    };
    let progress = || {
        let before = highest.load(Relaxed);
        wait_until("writes are acknowledged", || highest.load(Relaxed) > before + 20);
    };
    thread::scope(|scope| {
        let clients = [scope.spawn(load), scope.spawn(load)];
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            progress();
            fault(cluster);
            progress();
        }));
        done.store(true, Relaxed);
        let failures = clients.map(|client| client.join().unwrap()).concat();
        outcome.map_or_else(|panic| std::panic::resume_unwind(panic), |()| failures)
    })
}

fn wait_for_primary(cluster: &Cluster, index: usize) {
    wait_until("it is the primary", || cluster.nodes[index].client().info("role") == "master");
}

#[test]
fn a_killed_primary_is_replaced_and_returns_as_a_replica() {
    let mut cluster = Cluster::start(1, 2, &[]);
    under_load(&mut cluster, |cluster| cluster.nodes[0].kill());
    cluster.nodes[0].restart();
    cluster.wait_healthy();
    assert!(cluster.replicas_of("counter").contains(&0));
    let counter = cluster.client().run("GET counter");
    assert_eq!(cluster.nodes[0].client().pipeline(["READONLY", "GET counter"])[1], counter);
}

#[test]
fn a_primary_that_restarts_empty_wipes_nothing() {
    let mut cluster = Cluster::start(1, 1, &["--appendonly", "no", "--save", ""]);
    under_load(&mut cluster, |cluster| {
        cluster.nodes[0].kill();
        cluster.nodes[0].restart();
    });
    assert_eq!(cluster.nodes[1].client().info("role"), "master");
}

#[test]
fn a_node_that_waits_for_an_election_reports_itself_as_a_replica_without_a_link() {
    let mut cluster = Cluster::start(1, 2, &[]);
    cluster.nodes.iter_mut().for_each(Node::kill);
    cluster.nodes[0].restart();
    let mut client = cluster.nodes[0].client();
    assert_eq!(client.run("ROLE").items()[0], "slave");
    assert_eq!([client.info("role"), client.info("master_link_status")], ["slave", "down"]);
}

#[test]
fn a_frozen_primary_shows_nothing_stale_when_it_wakes() {
    let mut cluster = Cluster::start(1, 2, &[]);
    let mut readers: Vec<Client> = (0..8).map(|_| cluster.nodes[0].client()).collect();
    assert_eq!(readers[0].run("SET k old"), "OK");
    cluster.nodes[0].signal(Signal::STOP);
    wait_until("a replica takes over", || {
        cluster.nodes[1..].iter().any(|node| node.client().run("SET k new") == "OK")
    });
    readers.iter_mut().for_each(|reader| reader.send("GET k"));
    cluster.nodes[0].signal(Signal::CONT);
    for mut reader in readers {
        // It may also close the connection.
        assert!(!reader.try_read().is_ok_and(|reply| reply == "old"));
    }
    cluster.wait_healthy();
}

#[test]
fn a_manual_failover_shows_clients_no_error() {
    let mut cluster = Cluster::start(1, 1, &[]);
    let failures = under_load(&mut cluster, |cluster| {
        for heir in [1, 0] {
            assert_eq!(cluster.nodes[heir].client().run("CLUSTER FAILOVER"), "OK");
            wait_for_primary(cluster, heir);
            cluster.wait_healthy();
        }
    });
    assert!(failures.is_empty(), "{failures:?}");
}

#[test]
fn a_stopping_primary_hands_over_first() {
    let mut cluster = Cluster::start(1, 2, &[]);
    under_load(&mut cluster, |cluster| assert!(cluster.nodes[0].stop().success()));
    let heir = &cluster.nodes[cluster.primary_of("counter")];
    assert!(heir.log().contains("the primary handed over"));
}

#[test]
fn only_sync_mode_waits_for_a_frozen_replica_and_both_fail_over() {
    let timeout = ["--cluster-node-timeout", "60000"];
    let mut cluster =
        Cluster::start(1, 2, &[&timeout[..], &["--replication-mode", "async"]].concat());
    let configure = |nodes: &[Node], setting: &str| {
        nodes
            .iter()
            .for_each(|n| assert_eq!(n.client().run(&format!("CONFIG SET {setting}")), "OK"));
    };
    cluster.nodes[2].signal(Signal::STOP);
    assert_eq!(cluster.nodes[0].client().pipeline(["SET k async", "WAIT 1 0"])[1].int(), 1);

    cluster.nodes[2].signal(Signal::CONT);
    configure(&cluster.nodes, "replication-mode sync");
    wait_until("a write waits for the frozen replica", || {
        cluster.nodes[2].signal(Signal::STOP);
        let reply = cluster.nodes[0].try_client().and_then(|mut client| client.try_run("SET s v"));
        cluster.nodes[2].signal(Signal::CONT);
        reply.is_err()
    });

    let mut cluster = Cluster::start(1, 2, &["--replication-mode", "async"]);
    assert_eq!(cluster.nodes[0].client().pipeline(["SET k async", "WAIT 2 0"])[1].int(), 2);
    cluster.nodes[0].kill();
    let heir = &cluster.nodes[cluster.primary_of("k")];
    wait_until("the heir serves", || heir.client().run("GET k") == "async");
    assert!(heir.log().contains("guarantees were waived"));
}

#[test]
fn a_long_command_causes_no_failover() {
    let cluster = Cluster::start(1, 2, &["--io-threads", "1", "--enable-debug-command", "yes"]);
    assert_eq!(cluster.nodes[0].client().run("DEBUG SLEEP 1.5"), "OK");
    assert_eq!(cluster.nodes[0].client().run("SET k v"), "OK");
}

#[test]
fn a_whole_cluster_restarts_with_its_data_after_a_stop_or_a_kill() {
    let mut cluster = Cluster::start(1, 2, &[]);
    under_load(&mut cluster, |cluster| {
        for signal in [Signal::TERM, Signal::KILL] {
            cluster.nodes.iter_mut().for_each(|node| node.signal(signal));
            cluster.nodes.iter_mut().for_each(|node| _ = node.wait_exit());
            cluster.nodes.iter_mut().for_each(Node::spawn);
            cluster.nodes.iter_mut().for_each(Node::wait_ready);
            wait_until("the shard serves", || {
                cluster.client().try_run("SET k v").is_ok_and(|reply| reply == "OK")
            });
        }
    });
    assert!(cluster.nodes.iter().all(|node| !node.log().contains("guarantees were waived")));
}

#[test]
fn a_wiped_node_takes_the_place_of_its_name() {
    let named = |name| {
        Launch::keelkv().with(&[
            "--cluster-enabled",
            "yes",
            "--cluster-announce-human-nodename",
            name,
        ])
    };
    let mut cluster = Cluster::form(["a", "b", "c"].map(|name| named(name).prepare()).into(), 1);
    under_load(&mut cluster, |cluster| {
        cluster.nodes[0].kill();
        cluster.nodes[0].wipe();
        cluster.nodes[0].restart();
        let meet =
            format!("CLUSTER MEET {} {}", cluster.nodes[1].address().ip(), cluster.nodes[1].port());
        assert_eq!(cluster.nodes[0].client().run(&meet), "OK");
        wait_until("it copies the shard", || {
            cluster.nodes[0]
                .client()
                .run("INFO replication")
                .field("master_link_status")
                .is_some_and(|link| link == "up")
        });
    });
    assert_eq!(cluster.nodes[1].client().run("CLUSTER NODES").text().lines().count(), 3);
}
