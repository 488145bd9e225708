//! A node's files are truncated, rolled back, corrupted or copied, and no acknowledged write is lost.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{
    Cluster, Node, SHARD_TAGS, Signal, copy_directory, keelkv_binary, key_slot, wait_for,
    wait_until,
};

const TAG: &str = SHARD_TAGS[0];
/// The nodes of the first shard. The other three keep a Raft majority.
const PRIMARY: usize = 0;
const REPLICA: usize = 3;

fn start_cluster() -> Cluster {
    let cluster = Cluster::start(3, 1, &[]);
    wait_for_in_sync_count(&cluster.nodes[PRIMARY], 2);
    wait_until("the cluster has five voters", || {
        cluster.nodes[1].client().run("CLUSTER INFO").field("cluster_raft_voters").unwrap() == "5"
    });
    cluster
}

fn wait_for_in_sync_count(node: &Node, count: usize) {
    wait_until(&format!("{count} nodes are in sync"), || {
        let info = node.client().run("CLUSTER INFO");
        info.field("cluster_shard_in_sync_copies") == Some(count.to_string())
    });
}

/// Freezes both nodes first, so that neither sees the other die.
fn kill_shard(cluster: &mut Cluster) {
    [PRIMARY, REPLICA].into_iter().for_each(|index| cluster.nodes[index].signal(Signal::STOP));
    [PRIMARY, REPLICA].into_iter().for_each(|index| cluster.nodes[index].kill());
}

fn write_keys(cluster: &Cluster, indexes: Range<usize>) {
    let mut client = cluster.client();
    for index in indexes {
        assert_eq!(client.run(&format!("SET {TAG}{index} balance={index:06}")), "OK");
    }
}

#[track_caller]
fn assert_has_keys(cluster: &Cluster, count: usize) {
    let mut client = cluster.client();
    wait_until("the shard serves", || {
        client.try_run(&format!("GET {TAG}0")).is_ok_and(|reply| reply.error().is_none())
    });
    for index in 0..count {
        assert_eq!(client.run(&format!("GET {TAG}{index}")).text(), format!("balance={index:06}"));
    }
}

pub(super) fn find_last_increment(node: &Node) -> PathBuf {
    let directory = node.dir().join("appendonlydir");
    let manifest = fs::read_to_string(directory.join("appendonly.aof.manifest")).unwrap();
    directory.join(manifest.lines().last().unwrap().split(' ').nth(1).unwrap())
}

pub(super) fn replace_in_file(path: &Path, from: &str, to: &str) {
    let mut bytes = fs::read(path).unwrap();
    let index = bytes.windows(from.len()).position(|window| window == from.as_bytes());
    let index = index.unwrap_or_else(|| panic!("{} lacks {from:?}", path.display()));
    bytes.splice(index..index + from.len(), to.bytes());
    fs::write(path, bytes).unwrap();
}

fn list_file_names(node: &Node) -> Vec<String> {
    let entries = fs::read_dir(node.dir().join("appendonlydir")).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// Returns once the node serves as its shard's primary, or reports why the shard has none.
fn wait_for_election_result(node: &Node) -> Result<(), String> {
    wait_for("the node is elected or blocked", || {
        let blocked = node.client().run("CLUSTER INFO").field("cluster_shard_obstacle");
        let is_elected = node.client().info("role") == "master";
        blocked.filter(|text| !text.is_empty()).map(Err).or(is_elected.then_some(Ok(())))
    })
}

/// Kills the shard, has `damage` change the files of the node `damaged`, and starts that one first.
/// `damage` also gets a copy of the node's directory from half-way through the writes.
fn check_damaged_node_waits(damaged: usize, damage: impl FnOnce(&mut Node, &Path)) -> String {
    let (mut cluster, older) = (start_cluster(), tempfile::tempdir().unwrap());
    let intact = PRIMARY + REPLICA - damaged;
    let intact_id = cluster.nodes[intact].id();
    write_keys(&cluster, 0..100);
    copy_directory(cluster.nodes[damaged].dir(), older.path());
    write_keys(&cluster, 100..200);
    kill_shard(&mut cluster);

    damage(&mut cluster.nodes[damaged], older.path());
    cluster.nodes[damaged].restart();
    let reason = wait_for_election_result(&cluster.nodes[damaged]).expect_err("it was elected");
    assert!(reason.contains(&intact_id), "{reason}");
    cluster.nodes[intact].restart();
    assert_has_keys(&cluster, 200);

    wait_for_in_sync_count(&cluster.nodes[intact], 2);
    cluster.nodes[intact].kill();
    assert_has_keys(&cluster, 200);
    cluster.nodes[damaged].log()
}

fn truncate_aof(node: &mut Node, _: &Path) {
    let file = fs::File::options().write(true).open(find_last_increment(node)).unwrap();
    file.set_len(file.metadata().unwrap().len() / 2).unwrap();
}

fn restore_directory(node: &mut Node, older: &Path) {
    node.wipe();
    copy_directory(older, node.dir());
}

#[test]
fn a_node_with_a_truncated_aof_waits_for_the_intact_copy() {
    for damaged in [REPLICA, PRIMARY] {
        let log = check_damaged_node_waits(damaged, truncate_aof);
        assert!(log.contains("lack writes that this node has acknowledged"), "{log}");
    }
}

#[test]
fn a_node_with_older_files_waits_for_the_intact_copy() {
    check_damaged_node_waits(REPLICA, restore_directory);
}

#[test]
fn a_node_with_older_files_waits_also_without_its_high_water_mark() {
    let runtime_directory = tempfile::tempdir().unwrap();
    check_damaged_node_waits(PRIMARY, |node, older| {
        restore_directory(node, older);
        let setting = ["--cluster-runtime-dir", runtime_directory.path().to_str().unwrap()];
        node.launch = node.launch.clone().with(&setting);
    });
}

#[test]
fn a_runtime_directory_inside_the_data_directory_is_not_used() {
    for path in ["", ".", "runtime/files"] {
        let node = Node::start(&["--cluster-enabled", "yes", "--cluster-runtime-dir", path]);
        assert!(node.log().contains("it is inside dir"), "{path:?}");
    }
}

#[test]
fn older_files_from_before_a_slot_migration_need_an_operators_decision() {
    let (mut cluster, older) = (Cluster::start(2, 0, &[]), tempfile::tempdir().unwrap());
    write_keys(&cluster, 0..10);
    let copies = [0, 1].map(|index| older.path().join(index.to_string()));
    cluster.nodes.iter().zip(&copies).for_each(|(node, copy)| copy_directory(node.dir(), copy));
    let slot = key_slot(TAG);
    let request = format!("CLUSTER MIGRATION IMPORT {slot} {slot}");
    assert!(cluster.nodes[1].client().run(&request).error().is_none());
    wait_until("the slot has moved", || cluster.nodes[0].client().run("DBSIZE").int() == 0);
    cluster.nodes.iter_mut().for_each(Node::kill);

    for (node, copy) in cluster.nodes.iter_mut().zip(&copies) {
        restore_directory(node, copy);
        node.spawn();
        assert!(!node.wait_exit().success());
        let log = node.log();
        let (_, advice) = log.split_once("all nodes of the cluster, delete ").unwrap();
        fs::remove_file(advice.split_once(". If only").unwrap().0).unwrap();
    }
    cluster.nodes.iter_mut().for_each(Node::restart);
    assert_has_keys(&cluster, 10);
}

#[test]
fn a_damaged_dump_does_not_disqualify_an_intact_aof() {
    let mut cluster = start_cluster();
    write_keys(&cluster, 0..10);
    kill_shard(&mut cluster);
    fs::write(cluster.nodes[REPLICA].dir().join("dump.rdb"), "").unwrap();
    cluster.nodes[REPLICA].restart();
    assert_has_keys(&cluster, 10);
}

#[test]
fn a_damaged_replica_serves_no_reads_and_is_reported() {
    let mut cluster = start_cluster();
    write_keys(&cluster, 0..10);
    kill_shard(&mut cluster);
    replace_in_file(&find_last_increment(&cluster.nodes[REPLICA]), "=000005", "=800005");
    cluster.nodes[REPLICA].restart();
    let node = &cluster.nodes[REPLICA];
    wait_for_election_result(node).expect_err("it was elected");
    let replies = node.client().pipeline(["READONLY", &format!("GET {TAG}0"), "BGSAVE"]);
    assert!(replies[1].error().is_some() && replies[2].error().is_some(), "{replies:?}");
    let arguments = ["cluster", "status", &cluster.nodes[1].address().to_string()];
    let output = Command::new(keelkv_binary()).args(arguments).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("is damaged") && text.contains("waiting for"), "{text}");
}

#[test]
fn an_intact_node_serves_alone_after_its_whole_shard_was_killed() {
    for survivor in [PRIMARY, REPLICA] {
        let mut cluster = start_cluster();
        write_keys(&cluster, 0..50);
        kill_shard(&mut cluster);
        fs::write(cluster.nodes[survivor].dir().join("nodes.conf.raft"), "damaged").unwrap();
        cluster.nodes[survivor].restart();
        assert_has_keys(&cluster, 50);
        assert!(!cluster.nodes[survivor].log().contains("waived"));
    }
}

#[test]
fn a_copy_of_a_running_node_is_refused() {
    let (mut cluster, runtime_directory) = (start_cluster(), tempfile::tempdir().unwrap());
    write_keys(&cluster, 0..20);
    let other_machine = ["--cluster-runtime-dir", runtime_directory.path().to_str().unwrap()];
    let get_epoch = |node: &Node| node.client().run("CLUSTER INFO").field("cluster_shard_epoch");
    let epoch = get_epoch(&cluster.nodes[PRIMARY]).unwrap();
    for original in [REPLICA, PRIMARY] {
        for (settings, expected) in
            [(&[][..], "on this machine"), (&other_machine, "cluster bus at")]
        {
            let mut copy = cluster.nodes[original].launch.clone().with(settings).prepare();
            copy_directory(cluster.nodes[original].dir(), copy.dir());
            copy.spawn();
            assert!(!copy.wait_exit().success());
            let log = copy.log();
            assert!(log.contains("is already running") && log.contains(expected), "{log}");
        }
    }
    assert_has_keys(&cluster, 20);
    assert_eq!(get_epoch(&cluster.nodes[PRIMARY]).unwrap(), epoch);
    assert!(cluster.nodes.iter_mut().all(Node::is_running));
}

#[test]
fn a_frozen_node_exits_once_a_copy_on_another_machine_has_replaced_it() {
    let (mut cluster, runtime_directory) = (start_cluster(), tempfile::tempdir().unwrap());
    let other_machine = ["--cluster-runtime-dir", runtime_directory.path().to_str().unwrap()];
    let mut copy = cluster.nodes[PRIMARY].launch.clone().with(&other_machine).prepare();
    write_keys(&cluster, 0..20);
    copy_directory(cluster.nodes[PRIMARY].dir(), copy.dir());
    write_keys(&cluster, 20..40);
    cluster.nodes[PRIMARY].signal(Signal::STOP);
    copy.restart();
    wait_until("the copy follows the new primary", || {
        copy.client().run("INFO replication").field("master_link_status").is_some_and(|s| s == "up")
    });
    cluster.nodes[PRIMARY].signal(Signal::CONT);
    assert!(!cluster.nodes[PRIMARY].wait_exit().success());
    assert_has_keys(&cluster, 40);
    assert!(copy.is_running());
}

#[test]
fn a_replica_with_a_corrupt_aof_keeps_it_and_copies_its_primary() {
    let mut cluster = start_cluster();
    write_keys(&cluster, 0..20);
    cluster.nodes[REPLICA].stop();
    let increment = find_last_increment(&cluster.nodes[REPLICA]);
    replace_in_file(&increment, "balance=000010", "balance=800010");
    let damaged_bytes = fs::read(&increment).unwrap();
    cluster.nodes[REPLICA].restart();
    wait_for_in_sync_count(&cluster.nodes[PRIMARY], 2);
    cluster.nodes[PRIMARY].kill();
    assert_has_keys(&cluster, 20);

    let directory = increment.with_file_name("appendonly.aof.damaged");
    assert!(fs::read(directory.join(increment.file_name().unwrap())).unwrap() == damaged_bytes);
    cluster.nodes[REPLICA].restart();
    assert_has_keys(&cluster, 20);
}

#[test]
fn the_only_in_sync_copy_keeps_a_corrupt_aof_until_it_is_repaired() {
    let mut cluster = start_cluster();
    write_keys(&cluster, 0..10);
    cluster.nodes[REPLICA].stop();
    write_keys(&cluster, 10..20);
    cluster.nodes[PRIMARY].stop();
    let increment = find_last_increment(&cluster.nodes[PRIMARY]);
    replace_in_file(&increment, "balance=000015", "balance=800015");
    [PRIMARY, REPLICA].into_iter().for_each(|index| cluster.nodes[index].restart());
    for index in [PRIMARY, REPLICA] {
        let reason = wait_for_election_result(&cluster.nodes[index]).expect_err("it was elected");
        assert!(reason.contains("is damaged"), "{reason}");
    }
    cluster.nodes[PRIMARY].stop();
    replace_in_file(&increment, "balance=800015", "balance=000015");
    cluster.nodes[PRIMARY].restart();
    assert_has_keys(&cluster, 20);
}

#[test]
fn a_node_keeps_the_records_that_a_forced_failover_discards() {
    let mut cluster = start_cluster();
    write_keys(&cluster, 0..10);
    cluster.nodes[REPLICA].stop();
    write_keys(&cluster, 10..20);
    cluster.nodes[PRIMARY].kill();
    cluster.nodes[REPLICA].restart();
    assert_eq!(cluster.nodes[REPLICA].client().run("CLUSTER FAILOVER FORCE"), "OK");
    assert_has_keys(&cluster, 10);
    cluster.nodes[PRIMARY].restart();
    wait_for_in_sync_count(&cluster.nodes[REPLICA], 2);

    let node = &cluster.nodes[PRIMARY];
    let name = list_file_names(node).into_iter().find(|name| name.contains("discarded-")).unwrap();
    let records = fs::read_to_string(node.dir().join("appendonlydir").join(&name)).unwrap();
    assert_eq!(records.matches("balance=00001").count(), 10, "{records}");
    assert!(!records.contains("balance=000009"));
    assert!(node.log().lines().any(|line| line.contains("from_offset=") && line.contains(&name)));
}
