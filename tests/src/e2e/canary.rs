//! `keelkv cluster canary` tells a failover from a loss.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::harness::{Cluster, Node, keelkv_binary, wait_until};

fn start(node: &Node, environment: &[(&str, &str)]) -> Child {
    let mut command = Command::new(keelkv_binary());
    command.args(["cluster", "canary", "--json", &node.address().to_string()]);
    command.envs(environment.iter().copied()).stdin(Stdio::piped()).stdout(Stdio::piped());
    command.stderr(Stdio::null()).spawn().unwrap()
}

/// The writes acknowledged, those lost, and the longest pause.
fn report(canary: &mut Child) -> [u64; 3] {
    canary.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    let line = BufReader::new(canary.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let report: Value = serde_json::from_str(&line).unwrap();
    ["acknowledged", "lost", "longest_pause_ms"].map(|name| report[name].as_u64().unwrap())
}

#[test]
fn a_failover_loses_nothing() {
    let mut cluster = Cluster::start(2, 1, &[]);
    let mut canary = start(&cluster.nodes[1], &[]);
    wait_until("it writes", || report(&mut canary)[0] > 20);
    cluster.nodes[0].kill();
    let [before, ..] = report(&mut canary);
    wait_until("it writes again", || report(&mut canary)[0] > before + 20);
    assert!(canary.wait().unwrap().success());
    assert_eq!(cluster.nodes[1].client().run("DBSIZE").int(), 0, "it deletes its keys");
}

#[test]
fn a_loss_is_reported() {
    let node = Node::start(&["--requirepass", "pw"]);
    let secret = node.dir().join("secret");
    fs::write(&secret, "pw\n").unwrap();
    let mut canary = start(&node, &[("KEELKV_PASSWORD_FILE", secret.to_str().unwrap())]);
    wait_until("it writes", || report(&mut canary)[0] >= 20);
    assert_eq!(report(&mut canary)[1], 0);
    node.client().pipeline(["AUTH pw", "FLUSHALL"]);
    assert!(report(&mut canary)[1] >= 20);
    assert!(!canary.wait().unwrap().success());
}
