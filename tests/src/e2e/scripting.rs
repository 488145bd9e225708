//! Scripts that are slow, greedy or concurrent, and functions across restarts.

use std::thread;

use crate::harness::{Client, Cluster, Node, Reply, wait_until};

const ONE_WORKER: &[&str] = &["--io-threads", "1", "--busy-reply-threshold", "30"];
const LIBRARY: &str = "#!lua name=lib\n\
    redis.register_function('spin', function() while true do end end)\n\
    redis.register_function('bump', function(keys) return redis.call('incr', keys[1]) end)";

fn eval(client: &mut Client, script: &str) -> Reply {
    client.call(&["EVAL", script, "0"])
}

/// Sends a request that does not end, and waits until `other` is turned away.
fn make_busy(node: &Node, other: &mut Client, request: &[&str]) -> Client {
    let mut client = node.client();
    client.try_send(request).unwrap();
    wait_until("the node is busy", || other.run("PING").is_error("BUSY"));
    client
}

#[test]
fn every_kind_of_endless_script_can_be_killed() {
    let node = Node::start(ONE_WORKER);
    let mut other = node.client();
    for script in [
        "while true do end",
        "while true do redis.call('get', 'k') end",
        "while true do pcall(function() while true do end end) end",
        "local function spin() while true do end end return xpcall(spin, spin)",
        "while true do coroutine.resume(coroutine.create(function() while true do end end)) end",
        "local function fork(n) if n > 0 then for _ = 1, 9 do coroutine.wrap(fork)(n - 1) end end end fork(40)",
        "return ('a'):rep(60):find(('a*'):rep(40) .. 'b')",
        "local t = {} for _ = 1, 60 do t = {t, t} end return #cjson.encode(t)",
        "local t = {} for _ = 1, 60 do t = {t, t} end return t",
        "return load(function() return ' ' end)",
    ] {
        let mut client = make_busy(&node, &mut other, &["EVAL", script, "0"]);
        assert!(other.run("FUNCTION KILL").is_error("BUSY"), "{script}");
        assert_eq!(other.run("SCRIPT KILL"), "OK", "{script}");
        assert!(client.read().is_error("ERR Script killed by user"), "{script}");
        assert_eq!(eval(&mut client, "return 1").int(), 1);
    }
    assert_eq!(other.call(&["FUNCTION", "LOAD", LIBRARY]), "lib");
    let mut client = make_busy(&node, &mut other, &["FCALL", "spin", "0"]);
    assert_eq!(other.run("FUNCTION STATS").items()[1].items()[1], "spin");
    assert_eq!(other.run("FUNCTION KILL"), "OK");
    assert!(client.read().is_error("ERR Script killed by user"));
    assert_eq!(client.run("FCALL bump 1 n").int(), 1);
}

#[test]
fn a_script_that_has_written_ends_only_with_the_process_and_leaves_no_trace() {
    let mut node = Node::start(ONE_WORKER);
    let mut other = node.client();
    assert_eq!(other.run("SET k before"), "OK");
    let script = "redis.call('set', 'k', 'during') while true do end";
    let _client = make_busy(&node, &mut other, &["EVAL", script, "0"]);
    assert!(other.run("SCRIPT KILL").is_error("UNKILLABLE"));
    assert!(other.run("SHUTDOWN").is_error("BUSY"));
    other.send("SHUTDOWN NOSAVE");
    assert!(node.wait_exit().success());
    node.restart();
    assert_eq!(node.client().run("GET k"), "before");
}

#[test]
fn a_greedy_script_gets_an_error() {
    let node = Node::start(&["--lua-memory-limit", "2mb"]);
    let mut client = node.client();
    for script in [
        "local t = {} while true do t[#t + 1] = {} end",
        "local s = 'a' while true do s = s .. s end",
        "return ('a'):rep(2e9)",
        "local t = {} while true do t[#t + 1] = redis.call('time') end",
        "local t = {} for _ = 1, 60 do t = {t, t} end return t",
        "local t = {} for _ = 1, 60 do t = {t, t} end return cjson.encode(t)",
        "local t = {} for _ = 1, 15 do t = {t, t, t, t, t, t} end return cmsgpack.pack(t)",
        "local s = ('a'):rep(1e4) return s:gsub('.', s)",
    ] {
        assert!(eval(&mut client, script).is_error("ERR not enough memory"), "{script}");
        assert_eq!(eval(&mut client, "return 1").int(), 1);
    }
}

/// These have no transcript, since Redis crashes on some and takes minutes over others.
#[test]
fn input_past_a_limit_gets_an_error() {
    let node = Node::start(&[]);
    let mut client = node.client();
    for (script, reason) in [
        ("return ('a'):rep(300000):find(('a?'):rep(300000))", "pattern too complex"),
        ("table.insert({}, -2147483000, 1)", "position out of bounds"),
        ("assert(loadstring(string.dump(function() end)))", "precompiled code"),
        ("assert(loadstring(('='):rep(2^16):rep(1025)))", "longer than 64 MB"),
        ("return cmsgpack.unpack(('\\145'):rep(9000))", "nests too deep"),
        ("return cmsgpack.unpack('\\221\\255\\255\\255\\255')", "Missing bytes"),
        ("cjson.decode_max_depth(1e9) return cjson.decode(('['):rep(1e6))", "too many nested"),
        (
            "cjson.encode_max_depth(1e9) local t = {} t.t = t return cjson.encode(t)",
            "excessive nesting",
        ),
        (
            "local t = {} t.t = t local function deep() pcall(cjson.encode, t) return (('a'):gsub('.', deep)) end deep()",
            "stack overflow",
        ),
    ] {
        let reply = eval(&mut client, script);
        assert!(reply.error().is_some_and(|error| error.contains(reason)), "{script}: {reply:?}");
    }
}

#[test]
fn a_script_leaves_no_settings_to_the_next() {
    let node = Node::start(&[]);
    let mut client = node.client();
    let seeded = "math.randomseed(1) cjson.encode_max_depth(1) collectgarbage('setpause', 900)";
    let probe =
        "return {math.random(2^30), cjson.encode_max_depth(), collectgarbage('setpause', 200)}";
    let [first, second] = [(); 2].map(|()| {
        eval(&mut client, seeded);
        eval(&mut client, probe).items().iter().map(Reply::int).collect::<Vec<_>>()
    });
    assert_ne!(first[0], second[0]);
    assert_eq!(first[1..], [1000, 200]);
}

#[test]
fn only_scripts_from_eval_are_evicted_and_the_least_used_go_first() {
    let node = Node::start(&[]);
    let mut client = node.client();
    let mut digest =
        |script| client.call(&["EVAL", "return redis.sha1hex(ARGV[1])", "0", script]).text();
    let [loaded, used, unused] =
        ["return 'loaded'", "return 'used'", "return 'unused'"].map(&mut digest);
    client.call(&["SCRIPT", "LOAD", "return 'loaded'"]);
    eval(&mut client, "return 'used'");
    eval(&mut client, "return 'unused'");
    for number in 0..600 {
        assert_eq!(eval(&mut client, &format!("return {number}")).int(), number);
        assert_eq!(client.run(&format!("EVALSHA {used} 0")), "used");
    }
    assert_eq!(client.run(&format!("EVALSHA {loaded} 0")), "loaded");
    assert!(client.run(&format!("EVALSHA {unused} 0")).is_error("NOSCRIPT"));
    assert_eq!(client.info("number_of_cached_scripts"), "501");
    assert_eq!(client.info("evicted_scripts"), "103");
}

#[test]
fn functions_survive_a_crash_a_rewrite_and_a_dump() {
    let mut node = Node::start(&[]);
    assert_eq!(node.client().call(&["FUNCTION", "LOAD", LIBRARY]), "lib");
    node.kill();
    node.restart();
    let mut client = node.client();
    assert_eq!(client.run("FCALL bump 1 n").int(), 1);
    let payload = client.run("FUNCTION DUMP");
    let restore = [b"FUNCTION", &b"RESTORE"[..], payload.bytes()];
    assert!(client.call(&restore).is_error("ERR Library lib already exists"));
    assert_eq!(client.run("FUNCTION FLUSH"), "OK");
    assert_eq!(client.call(&restore), "OK");
    client.run("BGREWRITEAOF");
    wait_until("the AOF is rewritten", || client.info("aof_rewrite_in_progress") == "0");
    node.kill();
    node.restart();
    assert_eq!(node.client().run("FCALL bump 1 n").int(), 2);
}

#[test]
fn scripts_that_cross_slots_stay_atomic_on_many_workers() {
    let cluster = Cluster::start(1, 0, &["--io-threads", "4"]);
    let node = &cluster.nodes[0];
    let script = "return redis.call('incr', KEYS[1]) + redis.call('decr', ARGV[1])";
    let digest = node.client().call(&["SCRIPT", "LOAD", script]).text();
    assert_eq!(node.client().run(&format!("EVALSHA {digest} 1 a b")).int(), 0);
    thread::scope(|scope| {
        for keys in ["a b", "b a", "a b", "b a"] {
            let request = format!("EVALSHA {digest} 1 {keys}");
            scope.spawn(move || {
                let mut client = node.client();
                (0..200).for_each(|_| assert_eq!(client.run(&request).int(), 0));
            });
        }
    });
    let declared = format!("#!lua\n{script}");
    assert_eq!(node.client().call(&["EVAL", &declared, "1", "{x}a", "{x}b"]).int(), 0);
    let refused = node.client().call(&["EVAL", &declared, "1", "a", "b"]);
    assert!(refused.is_error("ERR Script attempted to access keys that do not hash to the same"));
}

#[test]
fn a_slow_script_causes_no_failover() {
    let cluster = Cluster::start(1, 2, ONE_WORKER);
    let primary = cluster.primary_of("k");
    let (node, replica) = (&cluster.nodes[primary], &cluster.nodes[cluster.replicas_of("k")[0]]);
    let mut other = node.client();
    assert_eq!(other.call(&["FUNCTION", "LOAD", LIBRARY]), "lib");
    let epoch = || replica.client().run("CLUSTER INFO").field("cluster_current_epoch").unwrap();
    let before = epoch();
    // It runs for at least four node timeouts.
    let script = "redis.call('set', 'k', 1) local start = os.clock() \
                  while os.clock() < start + 2 do end return redis.call('incr', 'k')";
    let mut client = make_busy(node, &mut other, &["EVAL", script, "0"]);
    assert_eq!(client.read_within(std::time::Duration::from_secs(60)).unwrap().int(), 2);
    assert_eq!((cluster.primary_of("k"), epoch()), (primary, before));
    assert_eq!(other.run("FCALL bump 1 k").int(), 3);
    assert_eq!(replica.client().info("number_of_functions"), "2");
}
