//! `keelkv cluster import`, `restore` and `backup` never report a success that they did not have,
//! and delete nothing before their input is checked.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Output, Stdio};

use super::cluster_tool::{refuse, succeed, tool};
use super::mock_source::{MockData, MockSource};
use super::rdb_builder::{FUTURE_MS, Rdb, build_unsupported_values};
use crate::harness::{Cluster, Node, encode_command, wait_until};

const COMPLETE: &str = "has every write";

fn start_target(settings: &[&str]) -> Node {
    Cluster::start(1, 0, settings).nodes.remove(0)
}

fn start_replica(primary: &Node) -> Node {
    let replica = Node::start(&["--replicaof", "127.0.0.1", &primary.port().to_string()]);
    wait_until("the link is up", || replica.client().info("master_link_status") == "up");
    replica
}

fn wait_for_replica(replica: &Node, primary: &Node) {
    let get_offset = |node: &Node| node.client().info("master_repl_offset");
    wait_until("the replica has caught up", || get_offset(replica) == get_offset(primary));
}

/// Runs `before_cut_over` once the snapshot is copied. The output has only the lines after that.
fn run_import(target: &Node, source: &Node, before_cut_over: impl FnOnce()) -> Output {
    let mut command = tool(&format!("import {} --from {}", target.address(), source.address()));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut import = command.spawn().unwrap();
    let mut lines = BufReader::new(import.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("To cut over")));
    before_cut_over();
    import.stdin.take().unwrap().write_all(b"\n").ok();
    import.wait_with_output().unwrap()
}

/// Encodes `command` for database 0.
fn encode_stream(command: &[&str]) -> Vec<u8> {
    let mut stream = Vec::new();
    encode_command(&mut stream, &["SELECT", "0"]);
    encode_command(&mut stream, command);
    stream
}

#[track_caller]
fn assert_failed(output: &Output, cause: &str) {
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && error.contains(cause), "{output:?}");
}

#[test]
fn a_url_is_refused_wherever_a_path_is_expected() {
    let (target, directory) = (start_target(&[]), tempfile::tempdir().unwrap());
    let seed = target.address();
    let run_tool = |line: &str| tool(line).current_dir(&directory).output().unwrap();
    for line in [
        format!("backup {seed} s3://bucket/x"),
        format!("backup {seed} S3://bucket/x --dry-run"),
        format!("backup {seed} s3:/bucket"),
        format!("backup {seed} S3:/bucket"),
        format!("restore {seed} gs://bucket/x"),
        format!("status {seed} --password-file vault://secret"),
        format!("status {seed} --tls --cacert file:///ca.crt"),
        format!("import {seed} --from {seed} --from-tls --from-cacertdir s3://bucket"),
    ] {
        assert_failed(&run_tool(&line), "URLs are not supported");
    }
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    assert!(run_tool(&format!("backup {seed} ./s3://bucket")).status.success());
}

#[test]
fn import_from_a_replica_follows_the_selected_database() {
    let (primary, target) = (Node::start(&[]), start_target(&["--cluster-databases", "4"]));
    let (replica, mut writer) = (start_replica(&primary), primary.client());
    writer.pipeline(["SELECT 3", "SET changed old", "SET deleted old"]);
    wait_for_replica(&replica, &primary);
    let output = run_import(&target, &replica, || {
        writer.pipeline(["SET changed new", "DEL deleted", "SET added new"]);
        wait_for_replica(&replica, &primary);
    });
    assert!(String::from_utf8_lossy(&output.stdout).contains(COMPLETE), "{output:?}");
    let replies = target.client().pipeline(["SELECT 3", "MGET changed", "MGET added", "DBSIZE"]);
    assert_eq!([replies[1].texts(), replies[2].texts()], [["new"], ["new"]]);
    assert_eq!(replies[3], 2);
}

#[test]
fn import_fails_for_a_replica_whose_stream_is_incomplete() {
    let (mut primary, target) = (Node::start(&[]), start_target(&[]));
    let replica = start_replica(&primary);
    let line = format!("import {} --from {} --once", target.address(), replica.address());
    assert_eq!(replica.client().run("CONFIG SET replica-read-only no"), "OK");
    refuse(line, "writable replica");
    assert_eq!(replica.client().run("CONFIG SET replica-read-only yes"), "OK");
    let output = run_import(&target, &replica, || {
        primary.kill();
        wait_until("the link is down", || replica.client().info("master_link_status") == "down");
    });
    assert_failed(&output, "no link to its primary");
}

#[test]
fn import_refuses_a_replica_of_its_target() {
    let target = start_target(&[]);
    assert_eq!(target.client().run("SET key value"), "OK");
    let replica = start_replica(&target);
    let line = format!("import {} --from {} --once --replace", target.address(), replica.address());
    refuse(line, "a replica of it");
    assert_eq!(target.client().run("GET key"), "value");
}

#[test]
fn import_copies_a_key_that_is_renamed_during_the_cut_over() {
    let source = MockSource::start(MockData {
        snapshot: Rdb::new().into_file(11),
        stream: encode_stream(&["SET", "old", "value"]),
        write_before_dump: Some(("old", encode_stream(&["RENAME", "old", "new"]))),
        payloads: vec![("new", Rdb::new().into_payload(0, &Rdb::new().string("value"), 11))],
        ..MockData::default()
    });
    let target = start_target(&[]);
    succeed(format!("import {} --from {} --once", target.address(), source.address));
    assert_eq!(target.client().run("GET new"), "value");
}

#[test]
fn import_once_names_a_key_that_keeps_changing() {
    let write = encode_stream(&["INCR", "counter"]);
    let source = MockSource::start(MockData {
        snapshot: Rdb::new().into_file(11),
        stream: write.clone(),
        write_before_dump: Some(("counter", write)),
        repeats_write: true,
        ..MockData::default()
    });
    let target = start_target(&[]);
    let line = format!("import {} --from {} --once", target.address(), source.address);
    let steps = succeed(line)["steps"].to_string();
    assert!(steps.contains("counter") && !steps.contains(COMPLETE), "{steps}");
}

#[test]
fn import_fails_on_a_command_that_does_not_name_its_keys() {
    let target = start_target(&[]);
    for (command, cause) in [
        (
            &["EVAL", "redis.call('SET', 'undeclared', 1)", "0"][..],
            "instead of the script's effects",
        ),
        (&["DEBUG", "POPULATE", "10"], "does not name the keys"),
    ] {
        let (snapshot, stream) = (Rdb::new().into_file(11), encode_stream(command));
        let source = MockSource::start(MockData { snapshot, stream, ..MockData::default() });
        refuse(format!("import {} --from {} --once", target.address(), source.address), cause);
    }
}

#[test]
fn import_copies_the_functions_of_every_shard_and_refuses_any_open_slot() {
    let (source, target) = (Cluster::start(3, 0, &[]), start_target(&[]));
    for (index, node) in source.nodes.iter().enumerate() {
        let library = format!(
            "#!lua name=lib{index}\nredis.register_function('f{index}', function() return {index} end)"
        );
        assert_eq!(node.client().call(&["FUNCTION", "LOAD", &library]).error(), None);
    }
    let line = format!("import {} --from {} --once", target.address(), source.nodes[0].address());
    succeed(line.clone());
    for index in 0..3 {
        assert_eq!(target.client().run(&format!("FCALL f{index} 0")), index);
    }
    let open_slot = format!("CLUSTER SETSLOT 16383 IMPORTING {}", source.nodes[2].id());
    assert_eq!(source.nodes[1].client().run(&open_slot), "OK");
    refuse(line, "open slots");
}

#[test]
fn import_and_restore_fail_if_the_cluster_evicts_keys() {
    let target = start_target(&["--maxmemory-policy", "allkeys-random"]);
    let used_bytes: usize = target.client().info("used_memory").parse().unwrap();
    let limit = format!("CONFIG SET maxmemory {}", used_bytes + (4 << 20));
    assert_eq!(target.client().run(&limit), "OK");
    let value = "x".repeat(10_000);
    let file =
        (0..1000).fold(Rdb::new(), |file, index| file.string_key(&index.to_string(), &value));
    let (snapshot, directory) = (file.into_file(11), tempfile::tempdir().unwrap());
    let (path, seed) = (directory.path().join("dump.rdb"), target.address());
    fs::write(&path, &snapshot).unwrap();
    let source = MockSource::start(MockData { snapshot, ..MockData::default() });
    refuse(format!("import {seed} --from {} --once", source.address), "evicted");
    refuse(format!("restore {seed} {} --replace", path.display()), "evicted");
}

#[test]
fn unusable_data_is_named_before_any_key_is_deleted() {
    let (target, directory) = (start_target(&[]), tempfile::tempdir().unwrap());
    let (path, seed) = (directory.path().join("dump.rdb"), target.address());
    assert_eq!(target.client().run("SET kept value"), "OK");
    let [(module_type, module, _), (array_type, array, _), ..] = build_unsupported_values();
    let unsupported = Rdb::new().key("doc", module_type, &module).key("cells", array_type, &array);
    for (file, cause) in [
        (unsupported, "\"doc\" (module type ReJSON-RL), \"cells\" (array)"),
        (Rdb::new().raw(&[245]).string("#!js name=lib\n"), "a library does not load"),
        (Rdb::new().raw(&[254, 2]).string_key("key", "value"), "cluster-databases 3"),
    ] {
        let snapshot = file.into_file(14);
        fs::write(&path, &snapshot).unwrap();
        let source = MockSource::start(MockData { snapshot, ..MockData::default() });
        for options in ["--replace --dry-run", "--replace"] {
            refuse(format!("import {seed} --from {} --once {options}", source.address), cause);
            refuse(format!("restore {seed} {} {options}", path.display()), cause);
            assert_eq!(target.client().run("GET kept"), "value");
        }
    }
}

#[test]
fn restore_refuses_a_key_that_is_in_two_files() {
    let (target, directory) = (start_target(&[]), tempfile::tempdir().unwrap());
    assert_eq!(target.client().run("SET kept value"), "OK");
    let write_file = |name: &str, key: &str| {
        let path = directory.path().join(name);
        fs::write(&path, Rdb::new().string_key(key, name).into_file(11)).unwrap();
        path.display().to_string()
    };
    let line = format!("restore {} --replace {}", target.address(), write_file("a.rdb", "{t}1"));
    refuse(format!("{line} {}", write_file("b.rdb", "{t}1")), "the key \"{t}1\" is in both");
    assert_eq!(target.client().run("GET kept"), "value");
    assert_eq!(succeed(format!("{line} {}", write_file("b.rdb", "{t}2")))["keys"], 2);
}

#[test]
fn import_and_replicas_announce_a_valkey_release() {
    let hash = Rdb::new().raw(&[1]).strings(&["field", "value"]).raw(&FUTURE_MS);
    let snapshot = Rdb::new().key("hash", 22, &hash).raw(&[250]).strings(&["repl-stream-db", "0"]);
    let snapshot = snapshot.into_file(81);
    let data = MockData { snapshot, requires_version: true, ..MockData::default() };
    let (source, target) = (MockSource::start(data), start_target(&[]));
    succeed(format!("import {} --from {} --once", target.address(), source.address));
    let replica = Node::start(&["--replicaof", "127.0.0.1", &source.address.port().to_string()]);
    wait_until("the link is up", || replica.client().info("master_link_status") == "up");
    for node in [target, replica] {
        let expires_at = node.client().run("HPEXPIRETIME hash FIELDS 1 field");
        assert_eq!(expires_at.items()[0], 9_999_999_999_999);
    }
}
