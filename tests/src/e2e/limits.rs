//! A client that is over a limit is refused, and the others are served.

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::net::TcpStream;

use crate::harness::{Launch, Node, keelkv_binary, wait_until};

#[test]
fn an_oversized_request_ends_only_its_own_connection() {
    let node = Node::start(&["--proto-max-bulk-len", "1mb", "--client-query-buffer-limit", "2mb"]);
    let mut other = node.client();
    for (request, error) in [
        ("*1\r\n$1048577\r\n".into(), "invalid bulk length"),
        ("*2147483648\r\n".into(), "invalid multibulk length"),
        ("*1\r\n".repeat(100), "expected '$', got '*'"),
        ("x".repeat(64 * 1024 + 1), "too big inline request"),
    ] {
        let mut client = node.client();
        client.stream().write_all(request.as_bytes()).unwrap();
        assert!(client.read().is_error(&format!("ERR Protocol error: {error}")), "{error}");
        assert!(client.try_run("PING").is_err());
        assert_eq!(other.run("PING"), "PONG");
    }
    let queued = format!("*2\r\n$4\r\nECHO\r\n$1000\r\n{}\r\n", "x".repeat(1000));
    for (start, more) in [("*2147483647\r\n", "$1\r\nx\r\n"), ("MULTI\r\n", &queued)] {
        let (mut client, more) = (node.client(), more.repeat(65536 / more.len()));
        client.stream().write_all(start.as_bytes()).unwrap();
        assert!((0..1000).any(|_| client.stream().write_all(more.as_bytes()).is_err()));
    }
    assert_eq!(other.info("client_query_buffer_limit_disconnections"), "2");
}

#[cfg(target_os = "linux")]
#[test]
fn small_requests_cannot_take_much_more_memory_than_the_limits() {
    let mget = format!("MGET{}\r\n", " big".repeat(1000));
    for (limit, request) in [
        ("--client-output-buffer-limit normal 8mb 0 0", mget.clone()),
        ("--maxmemory-clients 8mb", mget),
        ("--maxmemory-clients 8mb", format!("MULTI\r\n{}EXEC\r\n", "GET big\r\n".repeat(1000))),
        ("--client-query-buffer-limit 8mb", format!("MULTI\r\n{}", "PING\r\n".repeat(1_500_000))),
        (
            "--client-query-buffer-limit 8mb",
            format!("*1000001\r\n$6\r\nEXISTS\r\n{}", "$0\r\n\r\n".repeat(1_000_000)),
        ),
    ] {
        let node = Node::start(&[limit]);
        let peak_kibibytes = || {
            let status = fs::read_to_string(format!("/proc/{}/status", node.pid())).unwrap();
            let peak = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next();
            peak.unwrap().parse::<usize>().unwrap()
        };
        let (mut other, mut greedy) = (node.client(), node.client());
        other.run("SETRANGE big 1000000 x");
        let before = peak_kibibytes();
        greedy.stream().write_all(request.as_bytes()).ok();
        wait_until("it is disconnected", || other.info("connected_clients") == "1");
        let growth = peak_kibibytes() - before;
        assert!(growth < 100 << 10, "{growth} KiB under {limit}");
    }
}

#[test]
fn an_idle_client_takes_less_than_two_kibibytes() {
    let node = Node::start(&[]);
    let mut admin = node.client();
    let mut used = || admin.info("used_memory").parse::<usize>().unwrap();
    let connect = |_| {
        let mut client = node.client();
        assert_eq!(client.run("PING"), "PONG");
        client
    };
    // The first ones also pay for what each worker sets up once.
    let _first = Vec::from_iter((0..50).map(connect));
    let before = used();
    let crowd = Vec::from_iter((0..400).map(connect));
    wait_until("their buffers are gone", || used().saturating_sub(before) < crowd.len() * 2048);
}

fn start_with_few_descriptors(settings: &[&str]) -> Node {
    let shell = ["sh", "-c", "ulimit -n 160 && exec \"$0\" \"$@\""].map(OsString::from);
    let launch = Launch::program(shell.into_iter().chain([keelkv_binary().into()]));
    launch.with(&["--io-threads", "2"]).with(settings).start()
}

#[test]
fn clients_leave_descriptors_for_the_files() {
    let node = start_with_few_descriptors(&[]);
    assert!(node.log().contains("fewer clients than maxclients"));
    let mut crowd = Vec::from_iter((0..200).map(|_| node.client()));
    assert!(crowd[199].read().is_error("ERR max number of clients reached"));
    assert_eq!(crowd[0].pipeline(["SET k v", "SAVE"]), ["OK"; 2]);
}

#[test]
fn running_out_of_descriptors_only_delays_new_clients() {
    let node = start_with_few_descriptors(&["--cluster-enabled", "yes"]);
    let mut early = node.client();
    early.run("CLUSTER ADDSLOTSRANGE 0 16383");
    wait_until("it serves", || early.run("SET k old") == "OK");
    let connect = |port| TcpStream::connect(("127.0.0.1", port)).unwrap();
    let mut crowd = Vec::from_iter((0..200).map(|_| connect(node.port() + 10_000)));
    wait_until("it cannot accept", || {
        crowd.push(connect(node.port()));
        node.log().contains("Cannot accept a connection")
    });
    assert_eq!(early.run("SET k v"), "OK");
    drop(crowd);
    wait_until("it serves newcomers", || {
        node.client().try_run("GET k").is_ok_and(|reply| reply == "v")
    });
}
