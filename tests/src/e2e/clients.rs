//! Connections: what CLIENT, MONITOR and INFO say of them, and the limits that end them.

use std::io::{Read, Write};
use std::time::Duration;

use crate::harness::{Client, Node, Reply, wait_until};

const MOMENT: Duration = Duration::from_millis(100);

fn is_disconnected(client: &mut Client) -> bool {
    client.try_run("PING").is_err()
}

#[test]
fn client_list_describes_other_connections() {
    let node = Node::start(&[]);
    let (mut admin, mut busy, mut waiting) = (node.client(), node.client(), node.client().resp3());
    busy.pipeline(["CLIENT SETNAME busy", "SELECT 2", "WATCH a b", "MULTI", "GET a"]);
    let id = waiting.run("CLIENT ID").int();
    waiting.pipeline(["CLIENT TRACKING ON", "SUBSCRIBE news"]);
    waiting.send("BLPOP queue 100");
    let mut has_line = |fields: &[&str]| {
        let list = admin.run("CLIENT LIST").text();
        list.lines()
            .any(|line| fields.iter().all(|field| line.split(' ').any(|word| word == *field)))
    };
    assert!(has_line(&[
        "name=busy",
        "flags=x",
        "db=2",
        "multi=1",
        "watch=2",
        "cmd=get",
        "tot-cmds=5"
    ]));
    wait_until("it blocks", || has_line(&["flags=Pbt", "sub=1", "cmd=blpop", "resp=3", "redir=0"]));
    for field in ["blocked_clients", "tracking_clients", "watching_clients", "total_blocking_keys"]
    {
        assert_eq!(admin.info(field), "1", "{field}");
    }

    assert_eq!(admin.run(&format!("CLIENT UNBLOCK {id} ERROR")), 1);
    assert!(waiting.read().is_error("UNBLOCKED"));
    assert_eq!(admin.info("errorstat_UNBLOCKED"), "count=1");
    assert_eq!(admin.run("CLIENT KILL TYPE pubsub"), 1);
    assert!(is_disconnected(&mut waiting));
    assert_eq!(admin.run("CLIENT KILL SKIPME no"), 2);
    assert!(is_disconnected(&mut busy) && is_disconnected(&mut admin));
    let mut admin = node.client();
    wait_until("their listening ends", || {
        admin.info("pubsub_channels") == "0" && admin.info("tracking_clients") == "0"
    });
}

#[test]
fn replication_links_are_clients() {
    let primary = Node::start(&[]);
    let replica = Node::start(&["--replicaof", "127.0.0.1", &primary.port().to_string()]);
    let (mut up, mut down, mut subscriber) = (primary.client(), replica.client(), replica.client());
    wait_until("the link is up", || down.run("CLIENT LIST TYPE master").text().contains("flags=M"));
    assert!(up.run("CLIENT LIST TYPE replica").text().contains("flags=S"));
    subscriber.run("SUBSCRIBE news");
    assert_eq!(up.run("PUBLISH news hello"), 0);
    assert_eq!(subscriber.read().texts(), ["message", "news", "hello"]);
    assert_eq!(down.run("CLIENT KILL TYPE master"), 1);
    wait_until("it connects again", || up.info("sync_partial_ok") == "1");
}

#[test]
fn monitor_and_slowlog_show_commands_without_secrets() {
    let node = Node::start(&["--slowlog-log-slower-than", "0", "--slowlog-entry-max-argc", "5"]);
    let (mut client, mut monitor) = (node.client(), node.client());
    assert_eq!(monitor.run("MONITOR"), "OK");
    assert_eq!(client.call(&["SET", "k", "a'\"\r\n\x07é"]), "OK");
    client.pipeline([
        "CONFIG GET hz",
        "MULTI",
        "SELECT 1",
        "GET k",
        "EXEC",
        "HELLO 2 AUTH default pw SETNAME x",
    ]);
    let address = client.stream().local_addr().unwrap();
    for (db, command) in [
        (0, r#""SET" "k" "a'\"\r\n\a\xc3\xa9""#),
        (0, r#""MULTI""#),
        (1, r#""SELECT" "1""#),
        (1, r#""GET" "k""#),
        (1, r#""EXEC""#),
        (1, r#""HELLO" "2" "AUTH" "(redacted)" "(redacted)" "SETNAME" "x""#),
    ] {
        assert_eq!(
            monitor.read().text().split_once(' ').unwrap().1,
            format!("[{db} {address}] {command}")
        );
    }
    let log = client.run("SLOWLOG GET 1");
    let entry = log.items()[0].items();
    assert_eq!(entry[3].texts(), ["HELLO", "2", "AUTH", "(redacted)", "... (3 more arguments)"]);
    assert_eq!(entry[5], "x");
    assert!(monitor.run("GET k").is_error("ERR Replica can't"));
}

#[test]
fn statistics_count_what_happened() {
    let node =
        Node::start(&["--enable-debug-command", "local", "--latency-monitor-threshold", "20"]);
    let mut client = node.client();
    client.pipeline([
        "GET old",
        "CONFIG RESETSTAT",
        "SET a 1 EX 100",
        "SET b 1 EX 300",
        "GET a",
        "GET c",
        "GET",
    ]);
    client.pipeline(["LPUSH a x", "DEBUG SLEEP 0.03"]);
    assert_eq!([client.info("keyspace_hits"), client.info("keyspace_misses")], ["1", "1"]);
    let ttl =
        client.info("db0").strip_prefix("keys=2,expires=2,avg_ttl=").unwrap().parse().unwrap();
    assert!((150_000..=200_000).contains(&ttl), "{ttl}");
    let all = client.run("INFO all");
    let [get, push] = ["cmdstat_get", "cmdstat_lpush"].map(|name| all.field(name).unwrap());
    assert!(
        get.starts_with("calls=2,") && get.ends_with("rejected_calls=1,failed_calls=0"),
        "{get}"
    );
    assert!(push.ends_with("rejected_calls=0,failed_calls=1"), "{push}");
    let latency = all.field("latency_percentiles_usec_debug").unwrap();
    assert!(latency[4..latency.find(',').unwrap()].parse::<f64>().unwrap() > 29_000.0, "{latency}");
    assert_eq!(client.run("LATENCY HISTOGRAM get").items()[1].items()[1], 2);
    assert!(client.run("LATENCY LATEST").items()[0].items()[3].int() >= 29);
    assert!(
        Node::start(&[]).client().run("DEBUG SLEEP 0").is_error("ERR DEBUG command not allowed")
    );
}

#[test]
fn a_pause_holds_writes_and_expiry_until_it_ends() {
    let node = Node::start(&[]);
    let (mut admin, mut writer) = (node.client(), node.client());
    writer.pipeline(["MULTI", "INCR n"]);
    admin.pipeline(["MULTI", "SET short 1 PX 1", "CLIENT PAUSE 100000 WRITE", "EXEC"]);
    writer.send("EXEC");
    wait_until("the writer waits", || admin.info("blocked_clients") == "1");
    assert_eq!(writer.read_within(MOMENT), None);
    assert_eq!(
        admin.pipeline(["GET n", "GET short", "DBSIZE"]),
        [Reply::Nil, Reply::Nil, Reply::Int(1)]
    );
    admin.run("CLIENT UNPAUSE");
    assert_eq!(writer.read().items()[0], 1);
    assert_eq!(admin.run("CLIENT PAUSE 50"), "OK");
    assert_eq!(writer.run("GET n"), "1");
    assert_eq!(admin.info("blocked_clients"), "0");
}

#[test]
fn a_subscriber_that_does_not_read_is_dropped() {
    for limit in ["pubsub 1mb 0 0", "pubsub 0 1mb 0"] {
        let node = Node::start(&["--client-output-buffer-limit", limit]);
        let (mut publisher, mut deaf) = (node.client(), node.client());
        deaf.run("SUBSCRIBE news");
        let message = "x".repeat(1 << 18);
        (0..64).for_each(|_| drop(publisher.call(&["PUBLISH", "news", &message])));
        wait_until("it is dropped", || publisher.run("PUBLISH news x") == 0);
        assert_eq!(publisher.info("client_output_buffer_limit_disconnections"), "1", "{limit}");
    }
}

#[test]
fn a_burst_does_not_drop_a_subscriber_that_waits_for_the_same_worker() {
    let node =
        Node::start(&["--io-threads", "1", "--client-output-buffer-limit", "pubsub 400kb 0 0"]);
    let (mut admin, mut publisher, mut subscriber) = (node.client(), node.client(), node.client());
    subscriber.run("SUBSCRIBE news");
    // The whole burst waits in the server, behind a blocked command.
    publisher.send("BLPOP start 0");
    let message = "x".repeat(1000);
    (0..500).for_each(|_| publisher.send(&format!("PUBLISH news {message}")));
    wait_until("it has arrived", || {
        admin.info("client_recent_max_input_buffer").parse::<usize>().unwrap() > 500_000
    });
    admin.run("RPUSH start now");
    assert!((0..500).all(|_| subscriber.read().items()[2] == message));
}

#[test]
fn the_largest_client_is_evicted_unless_it_is_exempt() {
    let node = Node::start(&["--maxmemory-clients", "3mb"]);
    let (mut exempt, mut large, mut small) = (node.client(), node.client(), node.client());
    exempt.run("CLIENT NO-EVICT ON");
    for (client, bytes) in [(&mut exempt, 2 << 20), (&mut large, 3 << 19)] {
        client.run("MULTI");
        client.try_call(&["SET", "k", &"x".repeat(bytes)]).ok();
    }
    wait_until("one is evicted", || small.info("evicted_clients") == "1");
    assert!(is_disconnected(&mut large) && !is_disconnected(&mut exempt));
}

#[test]
fn idle_and_surplus_clients_are_disconnected() {
    let node = Node::start(&["--timeout", "1"]);
    let [mut admin, mut idle, mut subscriber, mut blocked] = [(); 4].map(|()| node.client());
    subscriber.run("SUBSCRIBE news");
    blocked.send("BLPOP queue 0");
    idle.run("PING");
    wait_until("the idle one goes", || admin.info("connected_clients") == "3");
    assert!(is_disconnected(&mut idle));
    assert_eq!(admin.pipeline(["PUBLISH news x", "RPUSH queue x"]), [Reply::Int(1), Reply::Int(1)]);
    assert_eq!(admin.run("CONFIG SET maxclients 3 timeout 0"), "OK");
    assert!(node.client().read().is_error("ERR max number of clients reached"));
    assert_eq!(blocked.read().texts(), ["queue", "x"]);
}

#[test]
fn a_web_request_runs_nothing() {
    let node = Node::start(&[]);
    for start in ["POST / HTTP/1.1\r\n", "PUT / HTTP/1.1\r\nhost: example\r\n"] {
        let (mut browser, mut answer) = (node.client(), Vec::new());
        browser.stream().write_all(format!("{start}\r\nSET planted 1\r\n").as_bytes()).unwrap();
        browser.stream().read_to_end(&mut answer).unwrap();
        assert_eq!(answer, b"");
    }
    assert_eq!(node.client().run("DBSIZE"), 0);
}

#[test]
fn the_port_moves_only_to_a_free_one() {
    let [node, other] = [(); 2].map(|()| Node::start(&[]));
    let (mut client, free) = (node.client(), crate::harness::Port::reserve());
    let refused = client.run(&format!("CONFIG SET hz 20 port {}", other.port()));
    assert!(refused.error().is_some_and(|text| text.contains("Unable to listen on this port")));
    assert_eq!(node.client().run("CONFIG GET hz").texts(), ["hz", "10"]);
    assert_eq!(client.run(&format!("CONFIG SET port {}", free.number())), "OK");
    let mut moved = crate::harness::Client::connect((node.address().ip(), free.number()).into());
    assert_eq!(moved.run("PING"), "PONG");
    wait_until("the old port closes", || node.try_client().is_err());
}
