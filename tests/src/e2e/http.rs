//! The HTTP port's probes and guards, and the formats of the log.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustix::fs::{CWD, Mode, mkfifoat};

use super::tls;
use crate::harness::{Cluster, Launch, Node, PATIENCE, Port, Signal, wait_until};

/// Gives a node an HTTP port, from its next start.
fn add_http(node: &mut Node) -> Port {
    let port = Port::reserve();
    node.launch.settings.extend(["--http-port".into(), port.number().to_string()]);
    port
}

/// The status, a space, and the body.
fn exchange(port: &Port, head: &str) -> io::Result<String> {
    let (mut stream, mut response) =
        (TcpStream::connect((Ipv4Addr::LOCALHOST, port.number()))?, String::new());
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("{head}\r\n\r\n").as_bytes())?;
    stream.read_to_string(&mut response)?;
    let (head, body) = response.split_once("\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(format!("{} {}", &head[9..12], body.trim_end()))
}

fn get(port: &Port, path: &str) -> String {
    exchange(port, &format!("GET {path} HTTP/1.1")).unwrap_or_else(|error| error.to_string())
}

#[track_caller]
fn wait_for_readyz(port: &Port, answer: &str) {
    wait_until(&format!("/readyz says {answer}"), || get(port, "/readyz").ends_with(answer));
}

struct Watched {
    node: Node,
    http: Port,
}

impl Watched {
    fn start(settings: &[&str]) -> Self {
        let mut node = Launch::keelkv().with(settings).prepare();
        let http = add_http(&mut node);
        node.restart();
        Self { node, http }
    }

    fn status_with(&self, path: &str, header: &str) -> String {
        exchange(&self.http, &format!("GET {path} HTTP/1.1\r\n{header}")).unwrap()[..3].into()
    }

    fn status_as(&self, path: &str, login: &str) -> String {
        self.status_with(path, &format!("Authorization: Basic {}", BASE64_STANDARD.encode(login)))
    }
}

#[test]
fn busy_workers_and_idle_connections_do_not_fail_a_probe() {
    let watched = Watched::start(&["--io-threads", "1", "--enable-debug-command", "yes"]);
    let (mut sleeper, mut other) = (watched.node.client(), watched.node.client());
    sleeper.send("DEBUG SLEEP 600");
    wait_until("commands wait", || {
        other.send("GET k");
        other.read_within(std::time::Duration::from_millis(100)).is_none()
    });
    let connect = |_| TcpStream::connect((Ipv4Addr::LOCALHOST, watched.http.number())).unwrap();
    let mut idle: Vec<_> = (0..200).map(connect).collect();
    assert_eq!(get(&watched.http, "/healthz"), "200 ok");
    assert_eq!(get(&watched.http, "/readyz"), "200 ready");
    assert!(get(&watched.http, "/metrics").contains("keelkv_connected_clients 2"));
    idle[0].set_nonblocking(true).unwrap();
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0, "the oldest connection was closed");

    assert!(exchange(&watched.http, "POST /metrics HTTP/1.1").unwrap().starts_with("405"));
    assert!(get(&watched.http, "/../nodes.conf").starts_with("404"));
    let long = get(&watched.http, &format!("/healthz?{}", "x".repeat(60_000)));
    assert!(!long.starts_with("200"), "{long}");
}

#[test]
fn a_node_that_is_loading_is_alive_but_not_ready() {
    let mut node = Launch::keelkv().prepare();
    let http = add_http(&mut node);
    // Reading it never ends.
    mkfifoat(CWD, node.dir().join("dump.rdb"), Mode::RWXU).unwrap();
    node.spawn();
    wait_for_readyz(&http, "503 not ready: loading its data");
    assert_eq!(get(&http, "/healthz"), "200 ok");
    assert!(get(&http, "/metrics").contains("\nkeelkv_loading 1\n"));
}

#[test]
fn outside_a_cluster_a_replica_needs_its_link_and_a_stopping_node_is_not_ready() {
    let mut primary = Watched::start(&["--shutdown-timeout", "600"]);
    let mut replica =
        Watched::start(&["--replicaof", "127.0.0.1", &primary.node.port().to_string()]);
    wait_for_readyz(&replica.http, "200 ready");
    replica.node.signal(Signal::STOP);
    assert_eq!(primary.node.client().run("SET k v"), "OK");
    primary.node.signal(Signal::TERM);
    wait_for_readyz(&primary.http, "503 not ready: stopping");
    primary.node.kill();
    replica.node.signal(Signal::CONT);
    wait_for_readyz(&replica.http, "503 not ready: no link to its primary");
}

fn cluster(shards: usize, settings: &[&str]) -> (Cluster, Vec<Port>) {
    let launch = Launch::keelkv().with(&["--cluster-enabled", "yes"]).with(settings);
    let mut nodes: Vec<_> = (0..2 * shards).map(|_| launch.clone().prepare()).collect();
    let ports: Vec<_> = nodes.iter_mut().map(add_http).collect();
    let cluster = Cluster::form(nodes, shards);
    ports.iter().for_each(|port| wait_for_readyz(port, "200 ready"));
    (cluster, ports)
}

#[test]
fn a_restarted_replica_is_not_ready_on_the_strength_of_its_former_place() {
    let (mut cluster, ports) = cluster(1, &["--cluster-node-timeout", "3000"]);
    // Without its primary, nothing can change the in-sync set.
    cluster.nodes[0].signal(Signal::STOP);
    cluster.nodes[1].restart();
    assert_eq!(
        cluster.nodes[1].client().run("CLUSTER INFO").field("cluster_in_sync").unwrap(),
        "1"
    );
    assert!(get(&ports[1], "/metrics").contains("\nkeelkv_in_sync 0\n"));
    assert!(get(&ports[1], "/readyz").starts_with("503"));
    cluster.nodes[0].signal(Signal::CONT);
    wait_for_readyz(&ports[1], "200 ready");
}

#[test]
fn a_spare_is_ready_and_so_is_a_working_shard_without_a_majority() {
    let (mut cluster, ports) = cluster(3, &[]);
    let spare = Watched::start(&["--cluster-enabled", "yes"]);
    assert_eq!(get(&spare.http, "/readyz"), "503 not ready: not in a cluster that has slots");
    let meet = format!("CLUSTER MEET 127.0.0.1 {}", cluster.nodes[0].port());
    assert_eq!(spare.node.client().run(&meet), "OK");
    wait_for_readyz(&spare.http, "200 ready");

    let has = |index: usize, line| get(&ports[index], "/metrics").contains(line);
    // The first shard has two of them at most.
    wait_until("there are five voters", || has(0, "\nkeelkv_raft_voters 5\n"));
    drop(spare);
    [1, 2, 4, 5].into_iter().for_each(|index| cluster.nodes[index].kill());
    wait_until("Raft has no leader", || {
        has(0, "\nkeelkv_raft_leader 0\n") && has(3, "\nkeelkv_raft_leader 0\n")
    });
    [0, 3].into_iter().for_each(|index| wait_for_readyz(&ports[index], "200 ready"));
    cluster.nodes[0].kill();
    wait_until("the replica is not ready", || get(&ports[3], "/readyz").starts_with("503"));
}

#[test]
fn a_node_that_waits_for_its_seeds_says_so_and_speaks_for_no_cluster() {
    let silent = Port::reserve();
    let seeds = format!("127.0.0.1:{}", silent.number());
    let watched = Watched::start(&["--cluster-enabled", "yes", "--cluster-seeds", &seeds]);
    wait_for_readyz(&watched.http, "503 not ready: waiting to form or join a cluster");
    wait_until("the page says why", || {
        get(&watched.http, "/status.json").contains(r#""attention":["waiting to "#)
    });
    let metrics = get(&watched.http, "/metrics");
    assert!(metrics.contains("\nkeelkv_ready 0\n") && !metrics.contains("keelkv_raft_leader"));
}

#[test]
fn all_but_the_probes_need_a_user_who_may_run_info() {
    let watched = Watched::start(&[]);
    let mut admin = watched.node.client();
    assert_eq!(admin.run("ACL SETUSER watcher on >a:b +info"), "OK");
    assert_eq!(admin.run("ACL SETUSER app on >app +@all -info ~*"), "OK");
    assert_eq!(admin.run("CONFIG SET requirepass secret"), "OK");
    for path in ["/", "/metrics", "/status.json", "/page.js"] {
        assert!(get(&watched.http, path).starts_with("401"));
        let logins =
            ["default:secret", ":secret", "watcher:a:b", "app:app", "watcher:wrong", "secret"];
        let statuses = logins.map(|login| watched.status_as(path, login));
        assert_eq!(statuses, ["200", "200", "200", "403", "401", "401"], "{path}");
    }
    assert_eq!(
        [get(&watched.http, "/healthz"), get(&watched.http, "/readyz")],
        ["200 ok", "200 ready"]
    );
    let log = admin.run("ACL LOG");
    let describe = |entry: &crate::harness::Reply| {
        let [_, count, _, reason, _, _, _, object, _, user, ..] = entry.items() else { panic!() };
        format!("{} {} {} {}", count.int(), reason.text(), object.text(), user.text())
    };
    let entries: Vec<_> = log.items().iter().map(describe).collect();
    assert_eq!(entries, ["4 auth auth watcher", "4 command info app"]);
    assert_eq!(admin.run("ACL SETUSER watcher off"), "OK");
    assert_eq!(watched.status_as("/metrics", "watcher:a:b"), "401");
}

#[test]
fn without_a_password_a_public_host_name_must_be_listed() {
    let watched = Watched::start(&[]);
    let status = |host| watched.status_with("/status.json", &format!("Host: {host}"));
    for host in ["127.0.0.1:1", "[::1]:1", "LOCALHOST", "kv-0.kv.prod.svc.cluster.local.:9121"] {
        assert_eq!(status(host), "200", "{host}");
    }
    for host in ["kv.example.com:80", "127.0.0.1.example.com", "localhost.example.com", "a b"] {
        assert_eq!(status(host), "403", "{host}");
    }
    assert_eq!(watched.status_with("/healthz", "Host: kv.example.com"), "200");
    assert_eq!(watched.node.client().run("CONFIG SET http-allowed-hosts kv.example.com"), "OK");
    assert_eq!(status("KV.example.com:80"), "200");
}

#[test]
fn where_clients_need_tls_only_the_probes_go_without() {
    let (folder, tls_port) = (tls::authority(), Port::reserve());
    let settings = ["--tls-port", &tls_port.number().to_string(), "--port", "0"];
    let mut node = Launch::keelkv().with_certificates(folder.path()).with(&settings).prepare();
    let http = add_http(&mut node);
    node.spawn();
    wait_for_readyz(&http, "200 ready");
    assert!(get(&http, "/metrics").starts_with("403 clients need TLS"));
    let scrape = |certificate| {
        let client = tls::client(folder.path(), certificate);
        tls::converse(&client, http.number(), "GET /metrics HTTP/1.1\r\n\r").unwrap_or_default()
    };
    assert!(scrape(Some(folder.path())).contains("\nkeelkv_ready 1\n"));
    assert_eq!(scrape(None), "");
}

#[test]
fn the_log_is_json_from_its_first_line_until_that_is_changed() {
    let node = Node::start(&["--log-format", "json"]);
    wait_until("it is ready", || node.log().contains("Ready to accept"));
    let parse = |line| serde_json::from_str::<serde_json::Value>(line).unwrap();
    let log = node.log();
    let lines: Vec<_> = log.lines().map(parse).collect();
    assert!(lines.iter().any(|line| line["level"] == "notice" && line["port"] == node.port()));
    assert_eq!(node.client().run("CONFIG SET log-format logfmt"), "OK");
    node.client().call(&["EVAL", "redis.log(3, 'hello')", "0"]);
    assert!(node.log().contains(r#" level=warning message="Script: hello""#));
}
