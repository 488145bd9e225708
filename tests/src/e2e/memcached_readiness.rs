//! Memcached requests for a server that cannot run them: one that is loading, or a pool server that is too old.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;
use std::thread;

use rustix::fs::{Mode, OFlags};

use crate::harness::{
    Cluster, MemcachedClient, Node, Port, start_with_memcached, wait_for, wait_until,
};

/// Restarts `node`, and keeps it loading until the returned closure is called: its AOF manifest is a FIFO.
fn restart_with_blocked_load(node: &mut Node) -> impl FnOnce() + use<> {
    node.kill();
    let path = node.dir().join("appendonlydir/appendonly.aof.manifest");
    let manifest = fs::read(&path).unwrap();
    fs::remove_file(&path).unwrap();
    assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
    node.spawn();
    // A non-blocking open for writing succeeds once the node has opened the FIFO for reading.
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut fifo = File::from(wait_for("the node opens its manifest", || {
        rustix::fs::open(&path, flags, Mode::empty()).ok()
    }));
    move || {
        fs::remove_file(&path).unwrap();
        fs::write(&path, &manifest).unwrap();
        fifo.write_all(&manifest).unwrap();
    }
}

/// Sends `requests` after `version`, whose reply shows that the node has parsed them.
fn send_requests(port: &Port, requests: &str) -> MemcachedClient {
    let mut client = MemcachedClient::connect(port);
    client.send(format!("version|{requests}|mn|").replace('|', "\r\n").as_bytes());
    let mut line = String::new();
    client.0.read_line(&mut line).unwrap();
    assert!(line.starts_with("VERSION "), "{line}");
    client
}

#[test]
fn requests_wait_until_the_data_is_loaded() {
    let (mut node, port) = start_with_memcached(&[]);
    assert_eq!(MemcachedClient::connect(&port).run("set old 5 0 1|x"), "STORED");
    let finish_load = restart_with_blocked_load(&mut node);
    let mut reader = send_requests(&port, "get old");
    let mut writer = send_requests(&port, "set new 0 0 1|7|incr new 1");
    assert!(node.client().run("GET old").is_error("LOADING"));
    finish_load();
    assert_eq!(reader.replies(), "VALUE old 5 1|x|END");
    assert_eq!(writer.replies(), "STORED|8");

    let finish_load = restart_with_blocked_load(&mut node);
    let mut client = send_requests(&port, "flush_all|get old new");
    finish_load();
    assert_eq!(client.replies(), "OK|END");
}

#[test]
fn first_forwarded_write_waits_for_a_node_that_is_starting() {
    let (nodes, ports): (_, Vec<Port>) =
        (0..3).map(|_| start_with_memcached(&["--cluster-enabled", "yes"])).unzip();
    let mut cluster = Cluster::form(nodes, 3);
    let key = cluster.key_on(2);
    cluster.nodes[2].kill();
    let mut client = send_requests(&ports[0], &format!("add {key} 0 0 1|x"));
    cluster.nodes[2].restart();
    assert_eq!(client.replies(), "STORED");
}

fn start_front(server_ports: &[&Port]) -> (Node, Port) {
    let pool =
        Vec::from_iter(server_ports.iter().map(|port| format!("127.0.0.1:{}", port.number())));
    start_with_memcached(&["--memcached-pool", &pool.join(",")])
}

/// Enough keys that each server of a pool of two owns some.
const KEY_COUNT: usize = 64;

fn assert_stores_all_keys(port: &Port) {
    let requests =
        Vec::from_iter((0..KEY_COUNT).map(|index| format!("set key{index} 0 0 9|flush_all")));
    let replies = MemcachedClient::connect(port).run(&requests.join("|"));
    assert_eq!(replies, ["STORED"; KEY_COUNT].join("|"));
}

#[test]
fn pool_excludes_a_server_until_it_has_loaded() {
    let (mut loading, loading_port) = start_with_memcached(&[]);
    let (_healthy, healthy_port) = start_with_memcached(&[]);
    let (front, front_port) = start_front(&[&loading_port, &healthy_port]);
    let finish_load = restart_with_blocked_load(&mut loading);
    assert_stores_all_keys(&front_port);
    finish_load();
    wait_until("the server is back in the pool", || front.log().contains("is back"));
}

/// Answers one connection as Memcached 1.6.9 does, and returns the lines that it parsed as commands.
///
/// That version expects the length of an `ms` value in an `S` flag. It rejects the line without consuming the value.
fn serve_as_old_memcached(listener: TcpListener) -> Vec<String> {
    let (mut stream, _) = listener.accept().unwrap();
    let mut commands = Vec::new();
    for line in BufReader::new(stream.try_clone().unwrap()).lines().map_while(Result::ok) {
        let reply = match line.split(' ').next().unwrap() {
            "version" => "VERSION 1.6.9",
            "mn" => "MN",
            "ms" => "CLIENT_ERROR invalid flag",
            "flush_all" => "OK",
            _ => "ERROR",
        };
        commands.push(line);
        stream.write_all(format!("{reply}\r\n").as_bytes()).ok();
    }
    commands
}

#[test]
fn pool_sends_no_value_to_a_server_older_than_1_6_10() {
    let old_port = Port::reserve();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, old_port.number())).unwrap();
    let old_server = thread::spawn(move || serve_as_old_memcached(listener));
    let (healthy, healthy_port) = start_with_memcached(&[]);
    let (mut front, front_port) = start_front(&[&old_port, &healthy_port]);
    assert_stores_all_keys(&front_port);
    assert_eq!(healthy.client().run("DBSIZE"), KEY_COUNT as i64);
    let log = front.log();
    assert!(log.contains("VERSION 1.6.9") && log.contains("1.6.13 or later"), "{log}");
    front.kill();
    let commands = old_server.join().unwrap();
    assert!(
        commands.iter().all(|line| line == "version" || line.starts_with("mn ")),
        "{commands:?}"
    );
}
