//! Files, DUMP payloads and settings of Redis 8.10 and 8.12, and of Valkey 9.2.

use std::fs;

use super::rdb_builder::{FUTURE_MS, Rdb, build_unsupported_values};
use crate::harness::{Client, Launch, Node, Reply};

fn spawn_with_dump(file: &[u8]) -> Node {
    let mut node = Launch::keelkv().prepare();
    fs::write(node.dir().join("dump.rdb"), file).unwrap();
    node.spawn();
    node
}

fn start_with_dump(file: &[u8]) -> Node {
    let mut node = spawn_with_dump(file);
    node.wait_ready();
    node
}

/// Returns what a node prints as it refuses `file`.
fn capture_load_error(file: &[u8]) -> String {
    let mut node = spawn_with_dump(file);
    assert!(!node.wait_exit().success());
    assert!(fs::read(node.dir().join("dump.rdb")).unwrap() == file);
    node.log()
}

fn restore_payload(client: &mut Client, payload: &[u8]) -> Reply {
    client.call(&[b"RESTORE".as_slice(), b"key", b"0", payload, b"REPLACE"])
}

#[track_caller]
fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "no {expected:?} in: {text}");
}

#[test]
fn current_versions_load_and_later_ones_are_refused() {
    let server = Node::start(&[]);
    let mut client = server.client();
    for version in [15, 17, 81] {
        let file = Rdb::new().string_key("key", "from a file").into_file(version);
        assert_eq!(start_with_dump(&file).client().run("GET key"), "from a file");
        let payload = Rdb::new().into_payload(0, &Rdb::new().string("restored"), version);
        assert_eq!(restore_payload(&mut client, &payload), "OK");
        assert_eq!(client.run("GETDEL key"), "restored");
    }
    for version in [18, 82] {
        let error = capture_load_error(&Rdb::new().into_file(version));
        assert_contains(&error, &format!("RDB version {version} is not supported"));
    }
    assert_contains(&capture_load_error(b"VCS\x01\x01\0\x01 and LZ4 data"), "rdbcompression yes");

    let timed_hash = Rdb::new().raw(&[1]).strings(&["field", "value"]).raw(&FUTURE_MS);
    assert_eq!(restore_payload(&mut client, &Rdb::new().into_payload(22, &timed_hash, 81)), "OK");
    assert_eq!(client.run("HPEXPIRETIME key FIELDS 1 field").items()[0], 9_999_999_999_999);
}

#[test]
fn restore_accepts_a_payload_without_checksum_and_logs_a_common_version() {
    let node = Node::start(&[]);
    let mut payload = Rdb::new().into_payload(0, &Rdb::new().string("value"), 17);
    payload.last_chunk_mut::<8>().unwrap().fill(0);
    assert_eq!(restore_payload(&mut node.client(), &payload), "OK");
    let expected = node.client().run("DUMP key");
    let aof = fs::read(node.dir().join("appendonlydir/appendonly.aof.1.incr.aof")).unwrap();
    assert!(aof.windows(expected.bytes().len()).any(|logged| logged == expected.bytes()));
}

#[test]
fn template_hashes_and_sets_without_ttls_load_as_ordinary_values() {
    let (names, expected) = (["age", "name"], ["age", "33", "name", "ann"]);
    let packed_values = Rdb::new().listpack(&["5", "33", "ann"]);
    let plain_values = Rdb::new().raw(&[5]).strings(&["33", "ann"]);
    let declared = Rdb::new().raw(&[242, 5, 2]).strings(&names);
    // The long string puts the last hash into another block than its template.
    let file = declared.clone().key("packed", 30, &packed_values);
    let file = file.string_key("long", &"x".repeat(1 << 20)).key("plain", 32, &plain_values);
    let node = start_with_dump(&file.into_file(15));
    let mut client = node.client();
    assert_eq!(client.run("HGETALL packed").texts(), expected);
    assert_eq!(client.run("HGETALL plain").texts(), expected);

    for names in [Rdb::new().raw(&[0]).listpack(&names), Rdb::new().raw(&[1, 2]).strings(&names)] {
        let packed = names.clone().listpack(&["5", "33", "ann"]);
        for (value_type, value) in [(29, packed), (31, names.strings(&["33", "ann"]))] {
            let payload = Rdb::new().into_payload(value_type, &value, 17);
            assert_eq!(restore_payload(&mut client, &payload), "OK");
            assert_eq!(client.run("HGETALL key").texts(), expected);
        }
    }
    let set = Rdb::new().raw(&[0; 8]).listpack(&["a", "0", "b", "0"]);
    assert_eq!(restore_payload(&mut client, &Rdb::new().into_payload(34, &set, 17)), "OK");
    assert_eq!(client.run("SMEMBERS key").texts(), ["a", "b"]);

    let undeclared = Rdb::new().key("plain", 32, &plain_values).into_file(15);
    assert_contains(&capture_load_error(&undeclared), "a template that is not declared");
    let short = declared.key("short", 30, &Rdb::new().listpack(&["5", "33"])).into_file(15);
    assert_contains(&capture_load_error(&short), "differ in length");
}

#[test]
fn unsupported_values_are_refused_by_key_and_type_name() {
    let server = Node::start(&[]);
    let (mut client, mut file, mut expected) = (server.client(), Rdb::new(), Vec::new());
    for (value_type, value, name) in build_unsupported_values() {
        let reply = restore_payload(&mut client, &Rdb::new().into_payload(value_type, &value, 17));
        let message = format!("key \"key\": keelkv does not support its type ({name})");
        assert_contains(reply.error().unwrap(), &message);
        file = file.key(&format!("key{value_type}"), value_type, &value);
        file = file.string_key(&format!("long{value_type}"), &"x".repeat(200_000));
        expected.push(format!("\"key{value_type}\" ({name})"));
    }
    let file = file.raw(&[254, 3]).key_metadata("ACLS", false).string_key("a\nb", "value");
    expected.push("\"a\\nb\" in database 3 (value with module metadata ACLS)".into());
    assert_contains(&capture_load_error(&file.into_file(17)), &expected.join(", "));

    // To Redis, this type is a hash.
    let path_hash = Rdb::new().raw(&[1]).string("a/b").raw(&[1]).strings(&["field", "value"]);
    let file =
        (0..25).fold(Rdb::new(), |file, index| file.key(&format!("p{index}"), 23, &path_hash));
    let error = capture_load_error(&file.into_file(81));
    assert_contains(&error, "\"p19\" (pathhash), and 5 more (keys by type: pathhash: 25)");
}

#[test]
fn module_records_and_key_attributes_are_skipped_with_a_warning() {
    let start_aux_record = |file: Rdb, name| file.raw(&[247]).module_id(name).raw(&[2, 1]);
    // A count of zero, and no elements at all.
    let file = start_aux_record(Rdb::new(), "ft_index0").raw(&[2, 0, 0]).string_key("key", "value");
    let node = start_with_dump(&start_aux_record(file, "scdtype00").raw(&[0]).into_file(11));
    assert_eq!(node.client().run("GET key"), "value");
    assert!(!node.log().contains("Not loaded"));

    let stream = Rdb::new().raw(&[0; 10]).raw(&[60, 60, 1]).string("producer").raw(&[0, 0, 0]);
    let file =
        start_aux_record(Rdb::new(), "ft_index0").module_elements().key("stream", 26, &stream);
    let file = file.raw(&[252]).raw(&FUTURE_MS).raw(&[241]).key_metadata("D-ID", true);
    let node = start_with_dump(&file.string_key("key", "value").into_file(17));
    let mut client = node.client();
    assert_eq!(client.run("PEXPIRETIME key"), 9_999_999_999_999);
    assert_eq!(client.run("TYPE stream"), "stream");
    for omission in ["module type ft_index0", "metadata D-ID", "NO-EVICT", "idempotent producer"] {
        assert_contains(&node.log(), omission);
    }

    let build_payload = |is_optional| {
        Rdb::new().key_metadata("D-ID", is_optional).into_payload(0, &Rdb::new().string("new"), 17)
    };
    assert_contains(restore_payload(&mut client, &build_payload(false)).error().unwrap(), "D-ID");
    assert_eq!(restore_payload(&mut client, &build_payload(true)), "OK");
    assert_eq!(client.run("GET key"), "new");
}

#[test]
fn new_settings_are_accepted_only_with_their_defaults() {
    let settings = [
        ("backupdirname", "backupdir", "elsewhere"),
        ("backup-sealed-ttl", "0", "60"),
        ("off-cpu-tracking", "yes", "maybe"),
        ("hash-min-template-entries", "0", "4"),
        ("hash-rdb-load-template-disassembly-threshold", "0", "4"),
        ("repl-compression", "no", "lz4"),
        ("repl-compression", "0", "3"),
        ("repl-throttling-enabled", "no", "yes"),
        ("cluster-bus-port-protected-mode", "no", "yes"),
        ("tls-expected-peer-name", "", "node.example"),
        ("preload-file", "", "rdb:/old.rdb"),
    ];
    let assignments = settings.map(|(name, default, _)| format!("{name}={default}"));
    let node = Launch::keelkv().with_assignments(&assignments).start();
    for (name, _, other) in settings {
        let reply = node.client().call(&["CONFIG", "SET", name, other]);
        assert_contains(reply.error().unwrap(), "keelkv ");
    }
}
