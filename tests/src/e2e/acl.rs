//! Passwords and ACL rules, where they need real connections, files or several nodes.

use std::fs;
use std::io::{Read, Write};
use std::time::Duration;

use crate::harness::{Client, Cluster, Launch, Node, PATIENCE, wait_until};

fn login(node: &Node, credentials: &str) -> Client {
    let mut client = node.client();
    assert_eq!(client.run(&format!("AUTH {credentials}")), "OK");
    client
}

#[track_caller]
fn assert_closed(client: &mut Client) {
    let mut rest = Vec::new();
    let ended = client.stream().read_to_end(&mut rest);
    assert!(ended.is_ok() || ended.is_err_and(|e| e.kind() == std::io::ErrorKind::ConnectionReset));
}

#[test]
fn a_change_reaches_idle_blocked_and_subscribed_clients() {
    let node = Node::start(&[]);
    let mut admin = node.client();
    assert_eq!(admin.run("ACL SETUSER ann on >pw ~* &* +@all"), "OK");
    let [mut busy, mut blocked, mut news, mut sport] = [(); 4].map(|()| login(&node, "ann pw"));
    assert!(busy.pipeline(["SET k v"; 50]).iter().all(|reply| *reply == "OK"));
    blocked.send("BLPOP queue 0");
    news.run("SUBSCRIBE news");
    sport.run("SUBSCRIBE sport");
    wait_until("the client blocks", || admin.info("blocked_clients") == "1");

    assert_eq!(admin.run("ACL SETUSER ann resetkeys ~mine resetchannels &news"), "OK");
    let replies = busy.pipeline(["SET mine v", "SET k v"].repeat(20));
    assert!(replies.chunks(2).all(|pair| pair[0] == "OK" && pair[1].is_error("NOPERM")));
    admin.run("RPUSH queue job");
    assert!(blocked.read().is_error("NOPERM"));
    assert_eq!(admin.run("LLEN queue").int(), 1);
    assert_closed(&mut sport);
    assert_eq!(admin.run("PUBLISH news hello").int(), 1);
    assert_eq!(news.read().texts(), ["message", "news", "hello"]);

    blocked.send("BLPOP none 0");
    // A new user of the same name is another user.
    admin.pipeline(["ACL DELUSER ann", "ACL SETUSER ann on nopass ~* &* +@all"]);
    [busy, blocked, news].iter_mut().for_each(assert_closed);
}

#[test]
fn a_stranger_can_send_only_small_requests() {
    let node = Node::start(&["--requirepass", "pw"]);
    for (request, error) in [
        ("*11\r\n", "unauthenticated multibulk length"),
        ("*1\r\n$16385\r\n", "unauthenticated bulk length"),
    ] {
        let mut stranger = node.client();
        stranger.stream().write_all(request.as_bytes()).unwrap();
        assert!(stranger.read().is_error(&format!("ERR Protocol error: {error}")));
        assert_closed(&mut stranger);
    }
    let big = format!("SET k {}", "v".repeat(3 << 20));
    assert!(node.client().pipeline(["AUTH pw", &big]).iter().all(|reply| *reply == "OK"));

    let (mut deaf, mut admin) = (node.client(), login(&node, "pw"));
    deaf.stream().set_write_timeout(Some(PATIENCE)).unwrap();
    assert!((0..1000).any(|_| deaf.stream().write_all(&b"PING\r\n".repeat(10_000)).is_err()));
    assert_eq!(admin.info("client_output_buffer_limit_disconnections"), "1");
}

#[test]
fn secrets_are_not_shown() {
    let node = Node::start(&["--loglevel", "debug", "--slowlog-log-slower-than", "0"]);
    let (mut client, mut monitor) = (node.client(), node.client());
    monitor.run("MONITOR");
    client.pipeline([
        "CONFIG SET requirepass hunter1 masterauth hunter2 cluster-secret hunter3",
        "ACL SETUSER ann on >hunter4 +@all",
        "AUTH hunter5",
        "AUTH ann hunter4",
        "HELLO 2 AUTH default hunter1",
        "ECHO last",
    ]);
    let mut shown = format!("{:?} {:?}", client.run("SLOWLOG GET -1"), client.run("ACL LOG"));
    while !shown.ends_with("\"last\"") {
        shown += &monitor.read().text();
    }
    shown += &node.log();
    assert!(shown.contains("(redacted)") && !shown.contains("hunter"), "{shown}");
}

#[test]
fn users_are_loaded_from_a_file_and_saved_to_it() {
    let mut node =
        Launch::keelkv().with(&["--aclfile", "users.acl", "--requirepass", "pw"]).prepare();
    let path = node.dir().join("users.acl");
    fs::write(
        &path,
        "\u{feff}# Ours\r\n\r\nUSER ann\tON >a ~a:* (+get  ~b) \r\nuser bob on >b +ping",
    )
    .unwrap();
    node.restart();
    assert!(
        node.client().run("PING").is_error("NOAUTH"),
        "a file without `default` leaves it alone"
    );
    let (mut admin, mut ann, mut bob) =
        (login(&node, "pw"), login(&node, "ann a"), login(&node, "bob b"));
    assert!(ann.run("GET b").error().is_none());

    assert_eq!(admin.run("ACL SETUSER cy %R~* %W~* ~x"), "OK");
    assert_eq!(admin.run("ACL SAVE"), "OK");
    let users = admin.run("ACL LIST").texts();
    assert_eq!(fs::read_to_string(&path).unwrap(), users.join("\n") + "\n");
    assert_eq!(admin.run("ACL LOAD"), "OK");

    fs::write(&path, "user ann on >a +ping\nuser bob on <hunter").unwrap();
    let refusal = admin.run("ACL LOAD");
    assert!(
        refusal.is_error("ERR users.acl:2: rule 2 of the user 'bob': The password"),
        "{refusal:?}"
    );
    fs::write(&path, "user ann on >a +ping # ours").unwrap();
    assert!(admin.run("ACL LOAD").is_error("ERR users.acl:1: a comment must have a line"));
    assert_eq!(bob.run("PING"), "PONG");

    fs::write(&path, "user ann on >a +ping").unwrap();
    assert_eq!(admin.run("ACL LOAD"), "OK");
    assert_eq!(ann.run("PING"), "PONG");
    assert_closed(&mut bob);
}

#[test]
fn a_replica_needs_a_user_that_may_replicate() {
    let primary = Node::start(&["--requirepass", "pw"]);
    let mut admin = login(&primary, "pw");
    admin.pipeline(["SET k v", "ACL SETUSER copier on >copy +psync +replconf +ping"]);
    let replica = Node::start(&["--replicaof", "127.0.0.1", &primary.port().to_string()]);
    wait_until("it is refused", || replica.log().contains("NOAUTH"));
    let mut client = replica.client();
    assert_eq!(client.run("DBSIZE").int(), 0);
    client.run("CONFIG SET masteruser copier masterauth copy");
    wait_until("it has the data", || client.run("GET k") == "v");
    admin.run("ACL DELUSER copier");
    wait_until("it loses the link", || client.info("master_link_status") == "down");
}

#[test]
fn a_stranger_cannot_join_the_bus() {
    let start = |password| Node::start(&["--cluster-enabled", "yes", "--requirepass", password]);
    let (home, friend, stranger) = (start("pw"), start("pw"), start(""));
    let meet = format!("CLUSTER MEET 127.0.0.1 {}", home.port());
    let mut outsider = stranger.client();
    outsider.send(&meet);
    wait_until("it is refused", || home.log().contains("it does not have the cluster secret"));
    outsider.read_within(Duration::from_millis(100));
    assert_eq!(login(&friend, "pw").run(&meet), "OK");
    let known = |client: &mut Client| client.run("CLUSTER NODES").text().lines().count();
    wait_until("the friend joins", || known(&mut login(&home, "pw")) == 2);
    assert!(!login(&home, "pw").run("CLUSTER NODES").text().contains(&stranger.id()));
}

#[test]
fn another_cluster_on_a_reused_address_is_turned_away() {
    // A replica that took over would stop calling its old primary.
    let mut ours = Cluster::start(1, 1, &["--cluster-replica-no-failover", "yes"]);
    assert_eq!(ours.client().run("SET ours 1"), "OK");
    let [primary, replica] = &mut ours.nodes[..] else { unreachable!() };
    let members = [primary.id(), replica.id()];
    primary.wipe();
    primary.restart();
    let (stranger, mut outside, mut inside) = (primary.id(), primary.client(), replica.client());
    assert_eq!(outside.run("CLUSTER ADDSLOTSRANGE 0 16383"), "OK");
    wait_until("the stranger serves", || outside.run("SET theirs 1") == "OK");

    let count = |client: &mut Client, field| {
        let text = client.run("INFO stats").text() + &client.run("CLUSTER INFO").text();
        let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.unwrap().parse::<u64>().unwrap()
    };
    for field in ["total_connections_received", "cluster_stats_messages_received"] {
        let before = count(&mut outside, field);
        wait_until("the replica has called it", || count(&mut outside, field) > before + 2);
    }
    let (theirs, ours) = (outside.run("CLUSTER NODES").text(), inside.run("CLUSTER NODES").text());
    assert!(members.iter().all(|id| ours.contains(id) && !theirs.contains(id)), "{theirs}{ours}");
    assert!(!ours.contains(&stranger), "{ours}");
    assert_eq!(inside.info("master_link_status"), "down");
    assert_eq!(inside.run("KEYS *").texts(), ["ours"]);
    assert_eq!(outside.run("KEYS *").texts(), ["theirs"]);
}
