//! A logged command that fails stops a replica and an AOF load. It is never skipped.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use super::damaged_copies::{find_last_increment, replace_in_file};
use super::rdb_builder::Rdb;
use crate::harness::{Cluster, Launch, Node, PATIENCE, encode_command, wait_for, wait_until};

const FAILING_UNITS: [&[&str]; 3] = [
    &["SET key value NEWOPTION"],
    &["RESTORE key 0 unreadable"],
    &["MULTI", "INCR counter", "SET key value NEWOPTION", "EXEC"],
];

fn encode_lines(lines: &[&str]) -> Vec<u8> {
    let mut bytes = Vec::new();
    lines.iter().for_each(|line| encode_command(&mut bytes, &Vec::from_iter(line.split(' '))));
    bytes
}

/// Plays a primary that sends given bytes.
struct MockPrimary(TcpListener);

impl MockPrimary {
    fn attach(replica: &Node) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        assert_eq!(replica.client().run(&format!("REPLICAOF 127.0.0.1 {port}")), "OK");
        Self(listener)
    }

    /// Accepts the next link, and returns it with the log id that its PSYNC names.
    fn accept_psync(&self) -> (TcpStream, String) {
        let (mut stream, _) = wait_for("the replica connects", || self.0.accept().ok());
        stream.set_nonblocking(false).and(stream.set_read_timeout(Some(PATIENCE))).unwrap();
        let mut lines = BufReader::new(stream.try_clone().unwrap()).lines().map(Result::unwrap);
        loop {
            let word_count: usize = lines.next().unwrap()[1..].parse().unwrap();
            let words = Vec::from_iter(lines.by_ref().take(2 * word_count).skip(1).step_by(2));
            if words[0] == "PSYNC" {
                return (stream, words[1].clone());
            }
            stream.write_all(b"+OK\r\n").unwrap();
        }
    }

    fn serve_full_resync(&self, rdb: &[u8], log: &[u8]) -> TcpStream {
        let (mut stream, _) = self.accept_psync();
        let reply = format!("+FULLRESYNC {} 0\r\n${}\r\n", "a".repeat(40), rdb.len());
        stream.write_all(&[reply.as_bytes(), rdb, log].concat()).unwrap();
        stream
    }
}

#[test]
fn a_replica_stops_at_a_record_that_fails() {
    for unit in FAILING_UNITS {
        let mut replica = Node::start(&[]);
        let (primary, before) = (MockPrimary::attach(&replica), encode_lines(&["SET counter 1"]));
        let log = [&before[..], &encode_lines(unit), &encode_lines(&["SET after 1"])].concat();
        let _link = primary.serve_full_resync(&Rdb::new().into_file(11), &log);

        let (_next_link, log_id) = primary.accept_psync();
        assert_eq!(log_id, "?", "a partial resync would repeat the record");
        let mut client = replica.client();
        assert_eq!(client.info("master_link_status"), "down");
        assert_eq!(client.info("slave_repl_offset"), before.len().to_string());
        assert_eq!(client.run("EXISTS key after").int(), 0);
        assert!(replica.log().contains("cannot be applied after offset"));

        // No part of the unit reaches the files.
        replica.stop();
        replica.restart();
        assert_eq!(replica.client().run("GET counter"), "1");
    }
}

#[test]
fn a_replica_that_is_promoted_after_a_partial_transaction_keeps_what_it_shows() {
    let mut replica = Node::start(&[]);
    let primary = MockPrimary::attach(&replica);
    let _link =
        primary.serve_full_resync(&Rdb::new().into_file(11), &encode_lines(FAILING_UNITS[2]));
    let _next_link = primary.accept_psync();
    assert_eq!(replica.client().run("REPLICAOF NO ONE"), "OK");
    assert_eq!(replica.client().run("INCR counter").int(), 2);
    replica.restart();
    assert_eq!(replica.client().run("GET counter"), "2");
}

#[test]
fn a_promoted_replica_keeps_the_writes_of_its_own_clients() {
    let mut replica = Node::start(&["--replica-read-only", "no"]);
    let _link = MockPrimary::attach(&replica).serve_full_resync(&Rdb::new().into_file(11), &[]);
    wait_until("the link is up", || replica.client().info("master_link_status") == "up");
    let replies =
        replica.client().pipeline(["SET local 1", "REPLICAOF NO ONE", "RENAME local key"]);
    assert!(replies.iter().all(|reply| *reply == "OK"), "{replies:?}");
    replica.restart();
    assert_eq!(replica.client().run("GET key"), "1");
}

#[test]
fn a_replica_keeps_its_data_and_backs_off_when_it_cannot_load_the_rdb() {
    let replica = Node::start(&["--appendonly", "no", "--save", ""]);
    assert_eq!(replica.client().run("SET own 1"), "OK");
    let primary = MockPrimary::attach(&replica);
    let rdb = Rdb::new().raw(b"\xfe\x00\x07\x05bloom\x00").into_file(11);
    for delay in ["retry_in=1s", "retry_in=2s"] {
        let _link = primary.serve_full_resync(&rdb, &[]);
        wait_until("the replica backs off", || replica.log().contains(delay));
    }
    assert!(replica.log().contains("bloom"));
    assert_eq!(replica.client().run("GET own"), "1");
}

#[test]
fn an_aof_load_stops_at_a_record_that_fails() {
    for unit in FAILING_UNITS {
        let mut node = Launch::keelkv().prepare();
        let aof = [encode_lines(&["SET counter 1"]), encode_lines(unit)].concat();
        fs::write(node.dir().join("appendonly.aof"), &aof).unwrap();
        node.spawn();
        assert!(!node.wait_exit().success());
        let log = node.log();
        assert!(log.contains("appendonly.aof: at offset") && log.contains("failed: ERR"), "{log}");
        assert!(fs::read(node.dir().join("appendonly.aof")).unwrap() == aof);

        node.launch = node.launch.clone().with(&["--propagation-error-behavior", "ignore"]);
        node.restart();
        assert!(
            node.client().run("EXISTS counter key").int() == 1 && node.log().contains("Skipped")
        );
    }
}

#[test]
fn a_member_that_fails_inside_a_transaction_copies_its_primary_again() {
    let mut cluster = Cluster::start(1, 1, &[]);
    let mut client = cluster.nodes[0].client();
    assert_eq!(client.run("SET {a}counter 12345"), "OK");
    assert_eq!(client.run("WAIT 1 0").int(), 1);
    cluster.nodes[1].stop();
    // The replica's data now differs from its primary's, and no checksum shows that.
    let increment = find_last_increment(&cluster.nodes[1]);
    replace_in_file(&increment, "\n12345\r", "\nwords\r");
    let mut bytes = fs::read(&increment).unwrap();
    bytes["#KEELKV:".len()] = b'1';
    fs::write(&increment, bytes).unwrap();
    cluster.nodes[1].restart();
    cluster.wait_healthy();

    let replies = client.pipeline(["MULTI", "INCR {a}other", "INCR {a}counter", "EXEC"]);
    assert_eq!(replies[3].items()[1].int(), 12346);
    wait_until("the replica has the primary's data", || {
        let replies = cluster.nodes[1].client().pipeline(["READONLY", "MGET {a}other {a}counter"]);
        replies[1].error().is_none() && replies[1].items().iter().eq(&["1", "12346"])
    });
}
