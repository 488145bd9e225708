//! By default a client's memory costs that client its connection, and costs the cache no keys.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Barrier;

use crate::harness::{
    Client, MemcachedClient, Node, PATIENCE, Port, encode_command, start_with_memcached, wait_until,
};

const MB: usize = 1 << 20;
const KEY_COUNT: i64 = 2000;
const VALUE_BYTES: usize = 100_000;
/// What the cache leaves free, for memory that is not charged to clients.
const FREE_BYTES: usize = 2 * MB;

/// A nearly full `allkeys-lru` cache, in which `value` has `VALUE_BYTES`.
struct Cache {
    node: Node,
    memcached_port: Port,
    admin: Client,
}

impl Cache {
    fn start() -> Self {
        let (node, memcached_port) =
            start_with_memcached(&["--appendonly", "no", "--save", "", "--io-threads", "2"]);
        let mut admin = node.client();
        admin.pipeline((1..KEY_COUNT).map(|index| format!("SET key:{index} {index}")));
        admin.call(&["SET", "value", &"v".repeat(VALUE_BYTES)]);
        let mut cache = Self { node, memcached_port, admin };
        let limit = cache.get_number("used_memory") + FREE_BYTES;
        let request = format!("CONFIG SET maxmemory-policy allkeys-lru maxmemory {limit}");
        assert_eq!(cache.admin.run(&request), "OK");
        cache
    }

    /// A cache of 100 MB that has had to evict keys.
    fn start_large() -> Self {
        let mut cache = Self::start();
        let request = "CONFIG SET maxmemory 100mb memcached-max-item-size 64mb";
        assert_eq!(cache.admin.run(request), "OK");
        cache.admin.pipeline((0..110).map(|index| format!("SETRANGE filler:{index} {MB} x")));
        assert!(cache.get_number("evicted_keys") > 0);
        cache
    }

    /// Has `client_count` clients send `request` twice, and read `expected` after each.
    fn run_concurrently(&self, port: u16, client_count: usize, request: &str, expected: &str) {
        let barrier = Barrier::new(client_count);
        let run_client = || {
            let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
            stream.set_write_timeout(Some(PATIENCE)).unwrap();
            let mut reply = vec![0; expected.len()];
            // In two parts, so that all requests are incomplete at the same time.
            let (head, tail) = request.as_bytes().split_at(request.len().min(2000) / 2);
            stream.write_all(head).unwrap();
            barrier.wait();
            for bytes in [tail, request.as_bytes()] {
                stream.write_all(bytes).unwrap();
                stream.read_exact(&mut reply).unwrap();
                assert!(reply == expected.as_bytes(), "wrong reply to {request:.20}");
            }
        };
        std::thread::scope(|scope| (0..client_count).for_each(|_| drop(scope.spawn(run_client))));
    }

    fn get_number(&mut self, field: &str) -> usize {
        self.admin.info(field).parse().unwrap()
    }

    /// Sends `requests` from another thread without reading, until a client is evicted. Meanwhile
    /// this thread's requests make another worker check `maxmemory`.
    fn send_until_evicted(
        &mut self,
        mut stream: TcpStream,
        description: &str,
        mut requests: impl Iterator<Item = String> + Send,
    ) {
        let previous_count = self.get_number("evicted_clients");
        std::thread::scope(|scope| {
            let writer = scope
                .spawn(|| requests.try_for_each(|request| stream.write_all(request.as_bytes())));
            while !writer.is_finished() {
                self.assert_keys_intact(description);
            }
        });
        wait_until(description, || {
            self.assert_keys_intact(description);
            self.get_number("evicted_clients") > previous_count
        });
        wait_until("it is freed", || self.get_number("mem_not_counted_for_evict") < MB);
        self.assert_keys_intact(description);
    }

    #[track_caller]
    fn assert_keys_intact(&mut self, description: &str) {
        assert_eq!(self.admin.run("DBSIZE"), KEY_COUNT, "{description}");
    }
}

fn clone_stream(client: &mut Client) -> TcpStream {
    client.stream().try_clone().unwrap()
}

#[test]
fn a_client_that_does_not_read_is_disconnected_and_no_key_is_evicted() {
    let mut cache = Cache::start();
    let stream = clone_stream(&mut cache.node.client());
    cache.send_until_evicted(stream, "GET", ["GET value\r\n".repeat(1000)].into_iter());
    let stream = MemcachedClient::connect(&cache.memcached_port).0.into_inner();
    cache.send_until_evicted(stream, "Memcached get", ["get value\r\n".repeat(1000)].into_iter());
}

#[test]
fn each_kind_of_client_memory_costs_only_the_connection() {
    let mut cache = Cache::start();
    let padding = "x".repeat(10_000);
    let mget = format!("MGET{}\r\n", " value".repeat(1000));
    for (first, repeated) in [
        (mget.as_str(), ""),
        ("*2\r\n$4\r\nECHO\r\n$500000000\r\n", "NAME"),
        ("BLPOP queue 0\r\n", "ECHO NAME\r\n"),
        ("MULTI\r\n", "GET NAME\r\n"),
        ("", "WATCH NAME\r\n"),
        ("", "SUBSCRIBE NAME\r\n"),
        ("", "PSUBSCRIBE NAME\r\n"),
    ] {
        let create_request = |index| repeated.replace("NAME", &format!("{index}:{padding}"));
        let requests = [first.to_owned()].into_iter().chain((0..5000).map(create_request));
        let stream = clone_stream(&mut cache.node.client());
        cache.send_until_evicted(stream, &format!("{first:.20}{repeated}"), requests);
    }
}

#[test]
fn many_clients_share_one_limit() {
    let mut cache = Cache::start();
    // The slow log must not keep the names either.
    cache.admin.run("CONFIG SET slowlog-log-slower-than 0");
    let name = "n".repeat(MB);
    let mut clients = Vec::from_iter((0..50).map(|_| cache.node.client()));
    for client in &mut clients {
        client.try_call(&["CLIENT", "SETNAME", &name]).ok();
    }
    cache.assert_keys_intact("names");
    assert!((10..40).contains(&cache.get_number("evicted_clients")));
}

#[test]
fn unread_messages_of_many_subscribers_evict_no_key() {
    let mut cache = Cache::start();
    let mut subscribers = Vec::from_iter((0..8).map(|_| cache.node.client()));
    subscribers.iter_mut().for_each(|subscriber| drop(subscriber.run("SUBSCRIBE news")));
    let message = "m".repeat(VALUE_BYTES);
    for _ in 0..200 {
        cache.admin.call(&["PUBLISH", "news", &message]);
    }
    cache.assert_keys_intact("messages");
    assert!(cache.get_number("evicted_clients") > 0);
}

#[test]
fn tracked_names_are_invalidated_and_evict_no_key() {
    let mut cache = Cache::start();
    let (mut client, padding) = (cache.node.client(), "x".repeat(10_000));
    client.run("CLIENT TRACKING ON");
    for index in 0..3000 {
        client.run(&format!("GET {index}:{padding}"));
    }
    wait_until("the table is trimmed", || cache.get_number("tracking_total_keys") < 2000);
    cache.assert_keys_intact("long names");
    client.pipeline((0..40_000).map(|index| format!("GET {index}")));
    cache.assert_keys_intact("short names");
    assert_eq!(client.run("PING"), "PONG");
}

#[test]
fn pipelines_that_are_written_in_full_and_then_read_exceed_the_limit_safely() {
    const REQUEST_COUNT: usize = 1000;
    let mut cache = Cache::start();
    let reply_bytes = format!("${VALUE_BYTES}\r\n\r\n").len() + VALUE_BYTES;
    let mut client = cache.node.client();
    client.stream().write_all("GET value\r\n".repeat(REQUEST_COUNT).as_bytes()).unwrap();
    wait_until("replies are queued", || {
        cache.get_number("client_recent_max_output_buffer") > 4 * MB
    });
    let expected_bytes = (REQUEST_COUNT * reply_bytes) as u64;
    let received = io::copy(&mut client.stream().take(expected_bytes), &mut io::sink());
    assert_eq!(received.unwrap(), expected_bytes);

    // One large reply fits too.
    let values = client.run(&format!("MGET{}", " value".repeat(200)));
    assert_eq!(values.items().len(), 200);
    cache.assert_keys_intact("pipeline");
    assert_eq!(cache.get_number("evicted_clients"), 0);
}

#[test]
fn long_pipelines_need_memory_for_only_their_requests_or_their_replies() {
    let mut cache = Cache::start();
    let key = "k".repeat(1000);
    let mut client = cache.node.client();
    // 17 MB of requests with 170 MB of replies, and then 55 MB with 20 MB.
    for (request, request_count, value_bytes, other_reply) in [
        (format!("GET {key}\r\n"), 17_000, 10_000, ""),
        (format!("GET {key}\r\nEXISTS {}\r\n", key.repeat(10)), 5000, 4000, ":0\r\n"),
    ] {
        assert_eq!(cache.admin.call(&["SET", &key, &"v".repeat(value_bytes)]), "OK");
        let reply_bytes = format!("${value_bytes}\r\n\r\n{other_reply}").len() + value_bytes;
        client.stream().write_all(request.repeat(request_count).as_bytes()).unwrap();
        let expected_bytes = (request_count * reply_bytes) as u64;
        let received = io::copy(&mut client.stream().take(expected_bytes), &mut io::sink());
        assert_eq!(received.unwrap(), expected_bytes);
    }
    assert_eq!(cache.get_number("evicted_keys"), 0);
}

#[test]
fn borrowed_values_cost_a_connection_only_once_their_key_has_changed() {
    let mut cache = Cache::start();
    let value = "v".repeat(MB);
    assert_eq!(cache.admin.call(&["SET", "key:1", &value]), "OK");
    let mut reader = cache.node.client();
    reader
        .stream()
        .write_all(format!("{}PING\r\n", "GET key:1\r\n".repeat(100)).as_bytes())
        .unwrap();
    wait_until("all replies are queued", || cache.get_number("keyspace_hits") == 100);
    assert!((0..100).all(|_| reader.read().bytes().len() == MB));
    assert_eq!(reader.read(), "PONG");

    let mut request = Vec::new();
    encode_command(&mut request, &["SET", "key:1", &value]);
    encode_command(&mut request, &["GET", "key:1"]);
    let requests = std::iter::repeat_n(String::from_utf8(request).unwrap(), 100);
    cache.send_until_evicted(clone_stream(&mut reader), "overwritten values", requests);
}

#[test]
fn large_requests_and_replies_are_throttled_and_no_client_is_disconnected() {
    let mut cache = Cache::start_large();
    let port = cache.admin.stream().peer_addr().unwrap().port();
    let memcached_port = cache.memcached_port.number();
    for (client_count, length) in [(50, 4 * MB), (1, 40 * MB)] {
        let value = "v".repeat(length);
        let bulk = format!("${length}\r\n{value}\r\n");
        for (port, request, expected) in [
            (port, format!("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n{bulk}"), "+OK\r\n".into()),
            (port, "GET k\r\n".into(), bulk.clone()),
            // Unlike GET, this copies the value.
            (port, "GETRANGE k 0 -1\r\n".into(), bulk.clone()),
            (memcached_port, format!("set k 0 0 {length}\r\n{value}\r\n"), "STORED\r\n".into()),
            (
                memcached_port,
                "get k\r\n".into(),
                format!("VALUE k 0 {length}\r\n{value}\r\nEND\r\n"),
            ),
        ] {
            cache.run_concurrently(port, client_count, &request, &expected);
        }
    }
    assert_eq!(cache.get_number("evicted_clients"), 0);
}

#[test]
fn a_stalled_large_request_loses_its_connection_and_others_proceed() {
    let mut cache = Cache::start_large();
    let port = cache.admin.stream().peer_addr().unwrap().port();
    let mut stalled = cache.node.client();
    let partial = format!("*2\r\n$4\r\nECHO\r\n${}\r\n{}", 60 * MB, "v".repeat(50 * MB));
    wait_until("eviction has finished", || cache.get_number("used_memory") <= 101 * MB);
    cache.admin.run(&format!("CONFIG SET maxmemory {}", 101 * MB + FREE_BYTES));
    let key_count = cache.admin.run("DBSIZE").int();
    stalled.stream().write_all(partial.as_bytes()).unwrap();
    let request = format!("*2\r\n$6\r\nEXISTS\r\n${}\r\n{}\r\n", 12 * MB, "k".repeat(12 * MB));
    cache.run_concurrently(port, 4, &request, ":0\r\n");
    wait_until("the stalled client is evicted", || cache.get_number("evicted_clients") == 1);
    assert_eq!(cache.admin.run("DBSIZE"), key_count);
}

#[test]
fn tot_mem_includes_session_state_until_it_is_released() {
    let node = Node::start(&[]);
    let (mut admin, mut client) = (node.client(), node.client());
    let list_request = format!("CLIENT LIST ID {}", client.run("CLIENT ID").int());
    let mut get_total_bytes = || {
        let line = admin.run(&list_request).text();
        let value = line.split(' ').find_map(|field| field.strip_prefix("tot-mem="));
        value.unwrap().parse::<usize>().unwrap()
    };
    let name = "n".repeat(VALUE_BYTES);
    for command in
        ["WATCH", "SUBSCRIBE", "SSUBSCRIBE", "CLIENT SETNAME", "CLIENT TRACKING ON BCAST PREFIX"]
    {
        assert_eq!(client.run(&format!("{command} {name}")).error(), None);
        // By this reply, the previous request and reply no longer count.
        client.run("PING");
        assert!(get_total_bytes() > VALUE_BYTES, "{command}");
        client.run("RESET");
        wait_until(command, || get_total_bytes() < 4096);
    }
}
