//! Long strings, which are neither copied out of their requests nor into their replies.

use std::io::Write;

use crate::harness::{Client, Node, Reply, encode_command, wait_until};

const MB: usize = 1 << 20;

fn value(seed: usize, bytes: usize) -> String {
    let mut text = format!("{seed:09},").repeat(bytes / 10 + 1);
    text.truncate(bytes);
    text
}

fn encode(requests: &[&[&str]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    requests.iter().for_each(|request| encode_command(&mut bytes, request));
    bytes
}

fn send(client: &mut Client, requests: &[&[&str]]) {
    client.stream().write_all(&encode(requests)).unwrap();
}

#[test]
fn they_stay_whole_however_their_requests_are_cut() {
    let mut node = Node::start(&[]);
    let (mut client, mut rng) = (node.client(), fastrand::Rng::with_seed(1));
    let mut last = String::new();
    for round in 0..24 {
        let [a, b] = [0, 1].map(|n| value(2 * round + n, rng.usize(MB / 2 - 3000..MB)));
        let (key, old) = ("k".repeat(if round % 6 == 0 { 3000 } else { 1 }), "x".repeat(300));
        let input = encode(&[
            &["SET", &key, &a],
            &["GET", &key],
            &["APPEND", &key, "!"],
            &["SET", "option", &b, "IFNE", &old, "EX", "1000"],
            &["MSET", "one", &a, "two", &b],
            &["GET", &key],
            &["SET", "last", &b, "EX", "1000"],
            &["GET", "option"],
            &["GET", "two"],
        ]);
        let mut rest = &input[..];
        while !rest.is_empty() {
            let piece = rest.split_off(..rest.len().min(1 << rng.u32(..21))).unwrap();
            client.stream().write_all(piece).unwrap();
        }
        let replies = Vec::from_iter((0..9).map(|_| client.read()));
        assert_eq!(replies[2], a.len() as i64 + 1);
        for (index, expected) in [(1, &a), (5, &format!("{a}!")), (7, &b), (8, &b)] {
            assert!(replies[index] == *expected, "reply {index} of round {round}");
        }
        last = b;
    }
    node.restart();
    assert!(node.client().run("GET last").text() == last);
}

#[test]
fn slow_readers_share_one_copy_and_get_it_as_it_was() {
    let node = Node::start(&["--appendonly", "no"]);
    let (mut writer, long) = (node.client(), value(1, 32 * MB));
    assert_eq!(writer.call(&["SET", "k", &long]), "OK");
    let mut readers = Vec::from_iter((0..6).map(|_| node.client()));
    readers.iter_mut().for_each(|reader| send(reader, &[&["GET", "k"], &["PING"]]));
    wait_until("all have asked", || writer.info("keyspace_hits") == "6");
    assert_eq!(writer.run("SETRANGE k 30000000 changed"), long.len() as i64);
    assert!(writer.info("used_memory").parse::<usize>().unwrap() < 3 * long.len());
    for reader in &mut readers {
        assert!(reader.read().text() == long);
        assert_eq!(reader.read(), "PONG");
    }
    assert_eq!(writer.run("GETRANGE k 30000000 30000006"), "changed");
}

#[test]
fn they_reach_transactions_scripts_and_no_muted_client() {
    let node = Node::start(&["--appendonly", "no"]);
    let (mut client, long) = (node.client(), value(1, MB));
    assert_eq!(client.call(&["SET", "k", &long]), "OK");
    send(&mut client, &[&["CLIENT", "REPLY", "SKIP"], &["GET", "k"]]);
    assert_eq!(client.call(&["EVAL", "return #redis.call('GET', 'k')", "0"]), MB as i64);
    let replies = client.pipeline(["MULTI", "GET k", "GET none", "EXEC"]);
    assert!(matches!(replies[3].items(), [first, Reply::Nil] if first.text() == long));
}
