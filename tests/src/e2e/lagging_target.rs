//! A move's target that is behind in Raft would send clients back, so its source must not send them yet.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, RwLock};
use std::thread;
use std::time::Duration;

use crate::harness::{Cluster, Launch, Node, Reply, Signal, key_slot, wait_until};

const SILENCE: Duration = Duration::from_millis(300);

fn run(node: &Node, line: impl AsRef<str>) -> Reply {
    node.client().run(line.as_ref())
}

/// Stands before a node's bus port. While the lock is taken, Raft's messages do not get through.
fn put_behind_a_valve(node: &mut Node) -> Arc<RwLock<()>> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let announced = listener.local_addr().unwrap().port().to_string();
    node.launch.settings.extend(["--cluster-announce-bus-port".into(), announced]);
    let (valve, bus_port) = (Arc::<RwLock<()>>::default(), node.port() + 10_000);
    let shared = valve.clone();
    thread::spawn(move || {
        for caller in listener.incoming().flatten() {
            let valve = shared.clone();
            thread::spawn(move || relay(&caller, bus_port, &valve));
        }
    });
    valve
}

fn relay(mut caller: &TcpStream, bus_port: u16, valve: &RwLock<()>) -> io::Result<()> {
    let mut node = &TcpStream::connect((Ipv4Addr::LOCALHOST, bus_port))?;
    [caller, node].iter().try_for_each(|stream| stream.set_nodelay(true))?;
    let (mut answers, mut back) = (node.try_clone()?, caller.try_clone()?);
    thread::spawn(move || io::copy(&mut answers, &mut back).and(back.shutdown(Shutdown::Both)));
    // The greeting's eighth byte names the lane.
    let (mut bytes, mut count) = ([0; 4096], 8);
    caller.read_exact(&mut bytes[..count])?;
    let is_control = bytes[7] == 0;
    while count > 0 {
        drop(is_control.then(|| valve.read()));
        node.write_all(&bytes[..count])?;
        count = caller.read(&mut bytes)?;
    }
    node.shutdown(Shutdown::Both)
}

/// Reads a key as a client would, starting at the source. `None` if a node makes it wait.
fn follow(source: &Node, target: &Node, key: &str) -> Option<Reply> {
    let ask = |node: &Node, is_asking| {
        let mut client = node.client();
        if is_asking {
            assert_eq!(client.run("ASKING"), "OK");
        }
        client.send(&format!("GET {key}"));
        client.read_within(SILENCE)
    };
    let first = ask(source, false)?;
    let reply = if first.error().is_some() { ask(target, first.is_error("ASK"))? } else { first };
    assert_eq!(reply.error(), None, "the target of {key} sent a client back");
    Some(reply)
}

#[test]
fn no_kind_of_move_sends_clients_to_and_fro() {
    let launch =
        Launch::keelkv().with(&["--cluster-enabled", "yes", "--cluster-node-timeout", "20000"]);
    let mut nodes = Vec::from_iter((0..4).map(|_| launch.clone().prepare()));
    let valves = Vec::from_iter(nodes[..2].iter_mut().map(put_behind_a_valve));
    let mut cluster = Cluster::form(nodes, 2);
    let info = |node: &Node, name| run(node, "CLUSTER INFO").field(name).unwrap();
    wait_until("the voters and the in-sync sets are complete", || {
        cluster.nodes.iter().all(|node| {
            info(node, "cluster_raft_voters") == "3"
                && info(node, "cluster_shard_in_sync_copies") == "2"
        })
    });
    // Raft must go on without either node of the target's shard.
    let leader = info(&cluster.nodes[0], "cluster_raft_leader");
    let from = cluster.nodes.iter().position(|node| node.id() == leader).unwrap() % 2;
    let (primaries, replicas) = cluster.nodes.split_at_mut(2);
    let (source, target) = (&primaries[from], &primaries[1 - from]);
    let (valve, targets_replica) = (&valves[1 - from], &mut replicas[1 - from]);
    let mut keys =
        (0..).map(|n| format!("key{n}")).filter(|key| usize::from(key_slot(key) / 8192) == from);
    let [atomic, released, handed, reopened] = [(); 4].map(|()| keys.next().unwrap());
    let set_slot = |key: &str, action: &str| format!("CLUSTER SETSLOT {} {action}", key_slot(key));
    let (importing, migrating) =
        (format!("IMPORTING {}", source.id()), format!("MIGRATING {}", target.id()));
    let assign = format!("NODE {}", target.id());

    // The target's replica holds up the copying until the target is deaf.
    assert_eq!(run(source, format!("SET {atomic} v")), "OK");
    targets_replica.signal(Signal::STOP);
    let (slot, mut client) = (key_slot(&atomic), target.client());
    assert_eq!(client.run(&format!("CLUSTER MIGRATION IMPORT {slot} {slot}")).error(), None);
    wait_until("the key arrives", || client.run("INFO keyspace").field("db0").is_some());
    let shut = valve.write();
    targets_replica.signal(Signal::CONT);
    wait_until("clients wait", || follow(source, target, &atomic).is_none());
    drop(shut);
    wait_until("the slot has moved", || run(target, format!("GET {atomic}")) == "v");

    for (node, key, action) in [
        (target, &handed, importing.as_str()),
        (source, &handed, &migrating),
        (source, &reopened, &migrating),
        (source, &reopened, "STABLE"),
        (target, &reopened, &importing),
    ] {
        assert_eq!(run(node, set_slot(key, action)), "OK");
    }
    for (node, key, action) in
        [(source, &released, &assign), (target, &handed, &assign), (source, &reopened, &migrating)]
    {
        let (shut, mut operator) = (valve.write(), node.client());
        operator.send(&set_slot(key, action));
        wait_until("clients wait", || follow(source, target, key).is_none());
        drop(shut);
        assert_eq!(operator.read(), "OK");
        wait_until("the target answers", || follow(source, target, key) == Some(Reply::Nil));
    }
}
