//! The Memcached port of a lone node, a cluster and a pool. scripts/interop runs real clients.

use std::io::Read;

use crate::harness::{
    Cluster, MemcachedClient, Node, Port, key_slot, move_outcome, start_with_memcached,
    try_move_by_keys, wait_until,
};

const BAD_FORMAT: &str = "CLIENT_ERROR bad command line format";

/// Requests, and the replies that Memcached 1.6 gives them.
const DIALOGUE: &[(&str, &str)] = &[
    (
        "set a 4294967295 0 2|hi|get a b  a ",
        "STORED|VALUE a 4294967295 2|hi|VALUE a 4294967295 2|hi|END",
    ),
    ("add a 0 0 1|x|replace b 0 0 1|x|append b 0 0 1|x", "NOT_STORED|NOT_STORED|NOT_STORED"),
    ("append a 1 9 1|!|prepend a 1 9 1 noreply|<|mg a v f t", "STORED|VA 4 f4294967295 t-1|<hi!"),
    ("cas a 0 0 1 7|x|cas b 0 0 1 7|x|cas a 0 0 1 0|x", "EXISTS|NOT_FOUND|EXISTS"),
    ("incr a 1", "CLIENT_ERROR cannot increment or decrement non-numeric value"),
    ("set n 3 0 20|18446744073709551615|incr n 2|decr n 9|mg n f", "STORED|1|0|HD f3"),
    ("incr b 1|incr n -1", "NOT_FOUND|CLIENT_ERROR invalid numeric delta argument"),
    ("touch a 100|mg a t|gat 0 b n|touch b 1", "TOUCHED|HD t100|VALUE n 3 1|0|END|NOT_FOUND"),
    ("touch a -1|get a|set a 0 2592001 1|x|get a", "TOUCHED|END|STORED|END"),
    ("delete n|delete n|delete n noreply|get|bogus", "DELETED|NOT_FOUND|ERROR|ERROR"),
    ("ms m 2 T100 F7 k Oab|hi|mg m s v t f h|mg m h", "HD km Oab|VA 2 s2 t100 f7 h0|hi|HD h1"),
    ("mg b k Oa s v|mg b q|mg m v v", "EN kb Oa|CLIENT_ERROR duplicate flag"),
    ("ms m 1 ME|a|ms m 1 MA q|a|md m C1 k|md m q|md m q", "NS|EX km|NF"),
    ("ma c|ma c N0 J5 v t|ma c q|ma c MD D2 v", "NF|VA 1 t-1|5|VA 1|4"),
    ("mg v N30 s|mg v N30 s|ms v 1 T100|x|mg v R200|mg v R200", "HD s0 W|HD s0 Z|HD|HD W|HD Z"),
    ("md v I T30|mg v t|mg v|ms v 1 I C1|y|mg v v t", "HD|HD t30 X W|HD Z X|HD|VA 1 t30 Z X|y"),
    ("ms YSBi 1 b k|x|mg YSBi b v|mg ! b", "HD kYSBi b|VA 1|x|CLIENT_ERROR error decoding key"),
    ("flush_all|get v c|version|verbosity 1", "OK|END|VERSION 1.6.18|OK"),
];

fn hold_dialogue(client: &mut MemcachedClient) {
    for (requests, replies) in DIALOGUE {
        assert_eq!(client.run(requests), *replies, "{requests}");
    }
    let (long, huge) = ("k".repeat(251), "x".repeat((1 << 20) + 1));
    assert_eq!(client.run(&format!("get a {long}")), BAD_FORMAT);
    assert_eq!(client.run(&format!("set {long} 0 0 9|flush_all")), BAD_FORMAT);
    assert_eq!(client.run("set a 0 0 1|xyz|set a 0 0 1|x"), "CLIENT_ERROR bad data chunk|STORED");
    let replies = client.run(&format!("set a 0 0 {}|{huge}|get a", huge.len()));
    assert_eq!(replies, "SERVER_ERROR object too large for cache|END");
    store_many(client, 300);
    assert_holds_many(client, 300);
}

fn store_many(client: &mut MemcachedClient, count: usize) {
    let sets: Vec<_> = (0..count).map(|index| format!("set key{index} {index} 0 1|x")).collect();
    assert_eq!(client.run(&sets.join("|")), vec!["STORED"; count].join("|"));
}

fn assert_holds_many(client: &mut MemcachedClient, count: usize) {
    let keys: String = (0..count).map(|index| format!(" key{index}")).collect();
    let values: String = (0..count).map(|index| format!("VALUE key{index} {index} 1|x|")).collect();
    assert_eq!(client.run(&format!("get{keys}")), values + "END");
}

fn cluster(shards: usize, nodes: usize) -> (Cluster, Vec<Port>) {
    let (nodes, ports) =
        (0..nodes).map(|_| start_with_memcached(&["--cluster-enabled", "yes"])).unzip();
    (Cluster::form(nodes, shards), ports)
}

#[test]
fn a_lone_node_answers_as_memcached_does_however_the_input_is_cut() {
    let (_node, port) = start_with_memcached(&[]);
    let client = &mut MemcachedClient::connect(&port);
    for (requests, replies) in DIALOGUE {
        format!("{requests}|mn|")
            .replace('|', "\r\n")
            .bytes()
            .for_each(|byte| client.send(&[byte]));
        assert_eq!(client.replies(), *replies, "{requests}");
    }
    hold_dialogue(client);
}

#[test]
fn random_input_harms_no_other_client() {
    let (_node, port) = start_with_memcached(&[]);
    let mut rng = fastrand::Rng::with_seed(1);
    let script: String = DIALOGUE.iter().map(|(requests, _)| format!("{requests}|")).collect();
    let binary = (0..0x25).flat_map(|opcode| {
        let header = [&[0x80, opcode, 0, 1, 8, 0, 0, 0, 0, 0, 0, 10][..], &[0; 20]].concat();
        [header, b"k1".into()].concat()
    });
    let samples = [script.replace('|', "\r\n").into_bytes(), binary.collect()];
    for round in 0..400 {
        let mut input = samples[round % 2].clone();
        for _ in 0..rng.usize(1..30) {
            let at = rng.usize(1..input.len());
            input[at] = [rng.u8(..), rng.u8(..25), b' ', b'\n', b'9'][rng.usize(..5)];
        }
        let mut client = MemcachedClient::connect(&port);
        client.send(&input);
        client.0.get_ref().shutdown(std::net::Shutdown::Write).ok();
        client.0.read_to_end(&mut Vec::new()).ok();
    }
    assert_eq!(MemcachedClient::connect(&port).run("set k 0 0 1|x"), "STORED");
}

#[test]
fn items_are_strings_and_any_change_voids_their_token() {
    let (node, port) = start_with_memcached(&[]);
    let (client, redis) = (&mut MemcachedClient::connect(&port), &mut node.client());
    for change in ["SET k 1", "APPEND k 1", "INCR k", "SETBIT k 7 0", "COPY other k REPLACE"] {
        client.run("set k 5 0 1|1");
        let token = client.token("k");
        redis.run("COPY k other REPLACE");
        assert!(redis.run(change).error().is_none());
        assert_eq!(client.run(&format!("cas k 0 0 1 {token}|x")), "EXISTS", "{change}");
        assert_eq!(client.run("mg k f"), if change == "SET k 1" { "HD f0" } else { "HD f5" });
    }
    let token = client.token("k");
    let replies = client.run(&format!("touch k 99|cas k 0 0 1 {token}|x|cas k 0 0 1 {token}|y"));
    assert_eq!(replies, "TOUCHED|STORED|EXISTS");
    assert_eq!(redis.run("GET k"), "x");
    redis.run("RPUSH list a");
    assert_eq!(client.run("get list|add list 0 0 1|x|set list 0 0 1|x"), "END|NOT_STORED|STORED");
}

#[test]
fn flags_and_tokens_survive_a_crash_and_a_rewrite() {
    let (mut node, port) = start_with_memcached(&[]);
    let client = &mut MemcachedClient::connect(&port);
    client.run("set k 77 0 1|x");
    let token = client.token("k");
    client.run("touch k 5000");
    for _ in 0..2 {
        node.restart();
        assert_eq!(MemcachedClient::connect(&port).run("mg k f c"), format!("HD f77 c{token}"));
        let redis = &mut node.client();
        redis.run("BGREWRITEAOF");
        wait_until("the rewrite ends", || redis.info("aof_rewrite_in_progress") == "0");
    }
}

#[test]
fn a_password_and_acl_rules_guard_the_port() {
    let (node, port) = start_with_memcached(&[]);
    node.client()
        .pipeline(["ACL SETUSER reader on >pw ~open* +get", "CONFIG SET requirepass secret"]);
    let client = &mut MemcachedClient::connect(&port);
    let (unknown, forbidden) =
        ("CLIENT_ERROR unauthenticated", "CLIENT_ERROR this user may not do that");
    assert_eq!(client.run("get k|mg k|flush_all|stats"), [unknown; 4].join("|"));
    assert_eq!(client.run("set k 0 0 9|default x"), "CLIENT_ERROR authentication failure");
    assert_eq!(client.run("set k 0 0 9|reader pw|get open"), "STORED|END");
    assert_eq!(client.run("get k|set open 0 0 1|x|flush_all"), [forbidden; 3].join("|"));
    let client = &mut MemcachedClient::connect(&port);
    assert_eq!(client.run("set k 0 0 14|default secret|get k"), "STORED|END");
}

#[test]
fn any_node_of_a_cluster_takes_any_key_across_a_failover() {
    let (mut cluster, ports) = cluster(3, 6);
    let victim = cluster.primary_of("k");
    let client = &mut MemcachedClient::connect(&ports[cluster.replicas_of("k")[0]]);
    hold_dialogue(client);
    hold_dialogue(&mut MemcachedClient::connect(&ports[victim]));
    client.run("set k 9 0 1|x");
    let outdated = client.token("k");
    client.run("set k 9 0 1|y");
    let token = client.token("k");
    cluster.nodes[victim].kill();
    assert_holds_many(client, 300);
    let replies = client.run(&format!("cas k 0 0 1 {outdated}|z|mg k v f|cas k 0 0 1 {token}|z"));
    assert_eq!(replies, "EXISTS|VA 1 f9|y|STORED");
}

#[test]
fn an_item_is_found_with_its_flags_while_its_slot_moves() {
    let (cluster, ports) = cluster(2, 2);
    let (from, slot) = (cluster.primary_of("k"), key_slot("k"));
    let (source, target) = (&cluster.nodes[from], &cluster.nodes[1 - from]);
    let clients = &mut [0, 1].map(|index| MemcachedClient::connect(&ports[index]));
    clients[0].run("set k 9 0 1|x|set {k}stays 8 0 1|y");
    let steps = [
        (target, format!("CLUSTER SETSLOT {slot} IMPORTING {}", source.id())),
        (source, format!("CLUSTER SETSLOT {slot} MIGRATING {}", target.id())),
        (source, format!("MIGRATE 127.0.0.1 {} k 0 5000", target.port())),
    ];
    steps.iter().for_each(|(node, step)| assert_eq!(node.client().run(step), "OK"));
    let mut assert_all_are_found = || {
        for client in &mut *clients {
            let replies = client.run("set {k}new 1 0 1|z|get k {k}stays {k}new");
            assert_eq!(replies, "STORED|VALUE k 9 1|x|VALUE {k}stays 8 1|y|VALUE {k}new 1 1|z|END");
        }
    };
    assert_all_are_found();
    try_move_by_keys(slot, source.address(), target.address()).unwrap();
    assert_all_are_found();
    let atomic_move =
        source.client().run(&format!("CLUSTER MIGRATION IMPORT {slot} {slot}")).text();
    assert_eq!(move_outcome(&mut source.client(), &atomic_move), "completed");
    assert_all_are_found();
}

#[test]
fn a_pool_spreads_keys_and_leaves_a_dead_server_out_until_it_is_back() {
    let (mut servers, ports): (Vec<Node>, Vec<Port>) =
        (0..2).map(|_| start_with_memcached(&[])).unzip();
    let own = Port::reserve();
    let pool = [&ports[0], &ports[1], &own].map(|port| format!("127.0.0.1:{}", port.number()));
    let port = own.number().to_string();
    servers.push(Node::start(&["--memcached-port", &port, "--memcached-pool", &pool.join(",")]));
    let client = &mut MemcachedClient::connect(&own);
    hold_dialogue(client);
    let spaces = format!("ms {} 9 b|flush_all", "ICAg".repeat(63));
    assert_eq!(client.run(&spaces), "CLIENT_ERROR key too long for the pool");
    let sizes: Vec<_> = servers.iter().map(|node| node.client().run("DBSIZE").int()).collect();
    assert!(sizes.iter().sum::<i64>() == 300 && sizes.iter().all(|&size| size > 40), "{sizes:?}");
    servers[0].kill();
    let keys: String = (0..300).map(|index| format!(" key{index}")).collect();
    assert_eq!(client.run(&format!("get{keys}")).matches("VALUE").count() as i64, 300 - sizes[0]);
    servers[0].restart();
    wait_until("the server is back", || {
        client.run(&format!("get{keys}")).matches("VALUE").count() == 300
    });
}

#[test]
fn fronts_that_are_in_each_others_pools_pass_nothing_on_twice() {
    let ports = [(); 2].map(|()| Port::reserve());
    let [first, second] = [0, 1].map(|index| ports[index].number().to_string());
    // Each would send every key to the other.
    let fronts = [(&first, &second), (&second, &first)].map(|(own, other)| {
        Node::start(&["--memcached-port", own, "--memcached-pool", &format!("127.0.0.1:{other}")])
    });
    let client = &mut MemcachedClient::connect(&ports[0]);
    store_many(client, 100);
    assert_eq!(fronts.each_ref().map(|front| front.client().run("DBSIZE").int()), [0, 100]);
    assert_eq!(client.run("flush_all|get key1"), "OK|END");
}
