//! `keelkv cluster`, from creating a cluster to importing into one.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use serde_json::Value;
use tempfile::TempDir;

use super::tls::{authority, start as start_with_tls};
use crate::harness::{Cluster, Node, Reply, SHARD_TAGS, keelkv_binary, wait_until};

pub(super) fn tool(line: &str) -> Command {
    let mut command = Command::new(keelkv_binary());
    command.arg("cluster").args(line.split(' '));
    command
}

/// What the tool prints with `--json`, which has an error exactly if it fails.
fn outcome(line: String) -> Value {
    let output = tool(&line).arg("--json").output().unwrap();
    let printed: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{line}: {output:?}"));
    assert_eq!(output.status.success(), printed["error"].is_null(), "{line}: {printed}");
    printed
}

#[track_caller]
pub(super) fn succeed(line: String) -> Value {
    let printed = outcome(line);
    assert_eq!(printed["error"], Value::Null);
    printed
}

#[track_caller]
pub(super) fn refuse(line: String, cause: &str) {
    let printed = outcome(line);
    assert!(printed["error"].as_str().is_some_and(|error| error.contains(cause)), "{printed}");
}

/// Each key's value and deadline.
fn contents<'a>(primaries: impl IntoIterator<Item = &'a Node>) -> BTreeMap<String, [Reply; 2]> {
    let mut all = BTreeMap::new();
    for mut client in primaries.into_iter().map(Node::client) {
        for key in client.run("KEYS *").texts() {
            let facts = ["DEBUG DIGEST-VALUE", "PEXPIRETIME"]
                .map(|name| client.run(&format!("{name} {key}")));
            assert!(facts[0].error().is_none() && all.insert(key, facts).is_none());
        }
    }
    all
}

const DEBUG: &[&str] = &["--enable-debug-command", "yes"];
const LIBRARY: &str = "#!lua name=lib\nredis.register_function('seven', function() return 7 end)";

fn samples() -> impl Iterator<Item = String> {
    let large = (0..600).map(|n| format!(" f{n} {n}")).collect::<String>();
    let others =
        [format!("HSET large{large}"), "EXPIRE large 1000".into(), "XADD stream 1-1 a b".into()];
    (0..200).map(|n| format!("SET key{n} {n} EX {}", 1000 + n)).chain(others)
}

#[test]
fn a_cluster_is_created_grown_and_shrunk() {
    let start = |zone| {
        Node::start(&[DEBUG, &["--cluster-enabled", "yes", "--availability-zone", zone]].concat())
    };
    let mut cluster = Cluster { nodes: ["a", "a", "b", "b", "c", "c"].map(start).into() };
    let addresses: Vec<_> = cluster.nodes.iter().map(|node| node.address().to_string()).collect();
    let (seed, first_four) = (&addresses[0], addresses[..4].join(" "));
    succeed(format!("create {first_four} --dry-run"));
    succeed(format!("create {first_four}"));
    refuse(format!("create {first_four}"), "belongs to a cluster");
    let status = succeed(format!("status {seed}"));
    assert_eq!(status["attention"], Value::Array(vec![]));
    let shards = status["shards"].as_array().unwrap();
    assert!(
        shards.len() == 2
            && shards.iter().all(|shard| shard["nodes"][0]["zone"] != shard["nodes"][1]["zone"])
    );

    let mut client = cluster.client();
    samples().for_each(|line| assert_eq!(client.run(&line).error(), None));
    let primaries = |cluster: &Cluster| {
        let leads = |node: &&Node| {
            node.try_client().is_ok_and(|mut client| client.info("role") == "master")
        };
        contents(cluster.nodes.iter().filter(leads))
    };
    let before = primaries(&cluster);
    succeed(format!("add-node {seed} {}", addresses[4]));
    assert_eq!(succeed(format!("rebalance {seed} --dry-run"))["slots"], 5461);
    assert_eq!(succeed(format!("rebalance {seed}"))["slots"], 5461);
    wait_until("the seed knows", || succeed(format!("rebalance {seed} --dry-run"))["slots"] == 0);
    succeed(format!("rebalance {seed} --by keys"));
    assert!((65..=70).contains(&cluster.nodes[4].client().run("DBSIZE").int()));
    succeed(format!("add-node {seed} {} --replica-of {}", addresses[5], addresses[4]));
    cluster.wait_healthy();
    succeed(format!("failover {}", addresses[4]));
    assert_eq!(cluster.nodes[5].client().info("role"), "master");
    cluster.wait_healthy();

    // The first hands over to its replica, and the second gives its slots away.
    succeed(format!("remove-node {seed} {}", addresses[5]));
    succeed(format!("remove-node {seed} {:.8}", cluster.nodes[4].id()));
    cluster.nodes[3].kill();
    let concerns = || outcome(format!("status {seed}"))["attention"].to_string();
    wait_until("it is down, and its shard served", || {
        concerns().contains("is down") && !concerns().contains("not served")
    });
    succeed(format!("remove-node {seed} {}", addresses[3]));
    assert!(primaries(&cluster) == before);
    wait_until("three nodes are left", || {
        cluster.nodes[0].client().run("CLUSTER NODES").text().lines().count() == 3
    });
}

#[test]
fn a_backup_under_load_shows_one_moment_and_restores_into_another_shape() {
    let (old, new, folder) =
        (Cluster::start(3, 0, DEBUG), Cluster::start(5, 0, DEBUG), tempfile::tempdir().unwrap());
    let (from, to, path) =
        (old.nodes[0].address(), new.nodes[0].address(), folder.path().display());
    let mut client = old.client();
    samples().for_each(|line| assert_eq!(client.run(&line).error(), None));
    assert_eq!(old.nodes[0].client().call(&["FUNCTION", "LOAD", LIBRARY]), "lib");
    let (before, done) = (contents(&old.nodes), AtomicBool::new(false));
    let mut count_round =
        || SHARD_TAGS.iter().for_each(|tag| _ = client.run(&format!("INCR {tag}turn")).int());
    count_round();
    let outcomes = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                count_round();
            }
        });
        let outcomes = [(); 3].map(|()| tool(&format!("backup {from} {path} --keep 2")).output());
        done.store(true, Relaxed);
        outcomes
    });
    assert!(
        outcomes.iter().flatten().filter(|output| output.status.success()).count() == 3,
        "{outcomes:?}"
    );
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);

    succeed(format!("restore {to} {path}"));
    let turns = SHARD_TAGS
        .map(|tag| new.client().run(&format!("GET {tag}turn")).text().parse::<i64>().unwrap());
    assert!(turns[0] >= turns[1] && turns[1] >= turns[2] && turns[0] - turns[2] <= 1, "{turns:?}");
    let mut after = contents(&new.nodes);
    after.retain(|key, _| !key.ends_with("turn"));
    assert!(
        after == before && new.nodes.iter().all(|node| node.client().run("FCALL seven 0") == 7)
    );

    refuse(format!("restore {to} {path}"), "--replace");
    let file = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path().join("shard-1.rdb");
    let (bytes, damaged) = (fs::read(&file).unwrap(), folder.path().join("damaged.rdb"));
    fs::write(&damaged, &bytes[..bytes.len() - 20]).unwrap();
    refuse(format!("restore {to} {} --replace", damaged.display()), "cannot use");
    assert_eq!(contents(&new.nodes).len(), before.len() + 3);
    let loaded = succeed(format!("restore {to} {} --replace", file.display()));
    assert_eq!(loaded["keys"], contents(&new.nodes).len());
}

#[test]
fn an_import_follows_its_source_until_it_is_told() {
    let (source, cluster) = (Node::start(DEBUG), Cluster::start(2, 0, DEBUG));
    let (mut client, seed) = (source.client(), cluster.nodes[0].address());
    client.pipeline(samples());
    refuse(format!("import {seed} --from {seed} --replace"), "part of the cluster");
    let mut import = tool(&format!("import {seed} --from {}", source.address()));
    let mut import = import.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(import.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("To cut over")));
    client.pipeline([
        "MSET a 1 b 2 c 3",
        "RENAME key1 renamed",
        "DEL key2",
        "PERSIST key3",
        "HDEL large f1",
    ]);
    client.call(&["FUNCTION", "LOAD", LIBRARY]);
    import.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert!(import.wait().unwrap().success());
    assert!(contents(&cluster.nodes) == contents([&source]));
    assert_eq!(cluster.nodes[1].client().run("FCALL seven 0"), 7);
}

#[test]
fn every_verb_works_with_tls_and_a_password() {
    let (ours, theirs, backups) = (authority(), authority(), tempfile::tempdir().unwrap());
    let flags = "--cluster-enabled yes --tls-cluster yes --tls-replication yes --requirepass pw --masterauth pw";
    let mut nodes: Vec<_> =
        (0..5).map(|_| start_with_tls(ours.path(), &Vec::from_iter(flags.split(' ')))).collect();
    let at: Vec<_> = nodes.iter().map(|(_, port)| format!("localhost:{}", port.number())).collect();
    let tls = |prefix: &str, folder: &TempDir| {
        let (flag, path) = (format!("--{prefix}"), folder.path().display());
        format!(
            "{flag}tls {flag}cacert {path}/ca.crt {flag}cert {path}/node.crt {flag}key {path}/node.key"
        )
    };
    let (seed, access) = (&at[0], format!("{} -a pw", tls("", &ours)));
    refuse(format!("status {seed} -a pw"), "--tls");
    refuse(format!("status {seed} --tls -a pw"), "--cacert");
    refuse(format!("status {seed} --tls --insecure -a pw"), "--cert");
    refuse(format!("status {seed} {} -a pw", tls("", &theirs)), "certificate");
    refuse(format!("status {seed} {}", tls("", &ours)), "--password");
    succeed(format!("create {} {access}", at[..4].join(" ")));
    let mut inherited = tool(&format!("status {seed} --sni node {}", tls("", &ours)));
    assert!(inherited.env("REDISCLI_AUTH", "pw").output().unwrap().status.success());

    let (source, port) = start_with_tls(theirs.path(), &[]);
    source.client().pipeline(samples());
    let from = format!("--from localhost:{} {}", port.number(), tls("from-", &theirs));
    succeed(format!("import {seed} --once {from} {access}"));
    succeed(format!("add-node {seed} {} {access}", at[4]));
    assert_eq!(succeed(format!("rebalance {seed} {access}"))["slots"], 5461);
    succeed(format!("failover {} {access}", at[2]));
    let keys = || -> Option<i64> {
        let status = outcome(format!("status {seed} {access}"));
        status["shards"].as_array()?.iter().map(|shard| shard["keys"].as_i64()).sum()
    };
    nodes[1].0.kill();
    wait_until("its replica has taken over", || keys() == Some(202));
    succeed(format!("backup {seed} {} {access}", backups.path().display()));
    succeed(format!("restore {seed} {} --replace {access}", backups.path().display()));
    succeed(format!("remove-node {seed} {} {access}", at[4]));
    wait_until("every key is there", || keys() == Some(202));
}
