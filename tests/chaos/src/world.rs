//! The cluster under test, and the small steps that faults are made of.

use std::net::SocketAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use fastrand::Rng;

use crate::clock::say;
use crate::clones::Machine;
use crate::harness::{
    Cluster, Launch, Node, SHARD_TAGS, Sandbox, Signal, copy_directory, wait_until,
};
use crate::runtime_directories::RuntimeDirectories;

const NO_RUNTIME_DIRECTORY: &str = "this fault needs cluster-runtime-dir";

pub struct World {
    pub cluster: Cluster,
    pub rng: Rng,
    sandbox: Option<Sandbox>,
    /// `None` for a server that lacks `cluster-runtime-dir`.
    runtime_directories: Option<RuntimeDirectories>,
    /// Stopped nodes outside the cluster. They keep their ports reserved, since clients may still connect to them.
    retired_nodes: Vec<Node>,
    failure_count: usize,
    out: PathBuf,
}

impl World {
    pub fn start(
        launch: &Launch,
        replicas: usize,
        sandbox: Option<Sandbox>,
        mut runtime_directories: Option<RuntimeDirectories>,
        rng: Rng,
        out: PathBuf,
    ) -> Self {
        let prepare = |index: usize| {
            let mut node = launch.clone().with(&["--cluster-enabled", "yes"]).prepare();
            if let Some(directories) = &mut runtime_directories {
                directories.assign_directory(&mut node.launch);
            }
            if let Some(sandbox) = &sandbox {
                sandbox.give_address(&mut node, index);
                sandbox.mount_small_disk(node.dir());
            }
            node
        };
        let nodes = (0..SHARD_TAGS.len() * (1 + replicas)).map(prepare).collect();
        Self {
            cluster: Cluster::form(nodes, SHARD_TAGS.len()),
            rng,
            sandbox,
            runtime_directories,
            retired_nodes: Vec::new(),
            failure_count: 0,
            out,
        }
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.cluster.nodes.iter().map(Node::address).collect()
    }

    pub fn all(&self) -> Vec<usize> {
        (0..self.cluster.nodes.len()).collect()
    }

    pub fn node(&mut self, index: usize) -> &mut Node {
        &mut self.cluster.nodes[index]
    }

    pub fn sandbox(&self) -> &Sandbox {
        self.sandbox.as_ref().expect("this fault needs namespaces")
    }

    pub fn hold(&mut self, millis: Range<u64>) {
        thread::sleep(Duration::from_millis(self.rng.u64(millis)));
    }

    pub fn tell(&self, action: &str, indexes: &[usize]) {
        let names: Vec<_> =
            indexes.iter().map(|&index| self.cluster.nodes[index].address().to_string()).collect();
        say(&format!("  {action} {}", names.join(" ")));
    }

    pub fn kill(&mut self, indexes: &[usize]) {
        self.tell("kill", indexes);
        indexes.iter().for_each(|&index| self.node(index).kill());
    }

    /// Freezes the nodes first, so that none of them reacts to the death of another.
    pub fn kill_simultaneously(&mut self, indexes: &[usize]) {
        indexes.iter().for_each(|&index| self.node(index).signal(Signal::STOP));
        self.kill(indexes);
    }

    /// Simulates a reboot of stopped nodes.
    pub fn reset_runtime_directories(&mut self, indexes: &[usize]) {
        self.tell("reset the runtime directory of", indexes);
        let directories = self.runtime_directories.as_mut().expect(NO_RUNTIME_DIRECTORY);
        for &index in indexes {
            directories.assign_directory(&mut self.cluster.nodes[index].launch);
        }
    }

    /// Returns a stopped node with a new port and a copy of the files of the node at `index`.
    pub fn copy_node(&mut self, index: usize, machine: Machine) -> Node {
        let original = &self.cluster.nodes[index];
        let mut copy = original.launch.clone().prepare();
        if machine == Machine::Other {
            let directories = self.runtime_directories.as_mut().expect(NO_RUNTIME_DIRECTORY);
            directories.assign_directory(&mut copy.launch);
        }
        if let Some(sandbox) = &self.sandbox {
            sandbox.mount_small_disk(copy.dir());
        }
        copy_directory(original.dir(), copy.dir());
        copy
    }

    /// Kills a node that is outside the cluster and deletes its data. Its log is kept.
    pub fn retire_node(&mut self, mut node: Node) {
        node.wipe();
        self.retired_nodes.push(node);
    }

    pub fn signal(&mut self, action: &str, signal: Signal, indexes: &[usize]) {
        self.tell(action, indexes);
        indexes.iter().for_each(|&index| self.node(index).signal(signal));
    }

    pub fn start_nodes(&mut self, indexes: &[usize]) {
        self.tell("start", indexes);
        indexes.iter().for_each(|&index| self.node(index).spawn());
    }

    /// Drops what any of `from` sends to any of `to`.
    pub fn cut_one_way(&self, from: &[usize], to: &[usize]) {
        self.tell("drop packets from", from);
        self.tell("               to", to);
        let ip = |index: &usize| self.cluster.nodes[*index].launch.ip;
        self.sandbox()
            .cut(&from.iter().flat_map(|a| to.iter().map(|b| (ip(a), ip(b)))).collect::<Vec<_>>());
    }

    pub fn cut(&self, side: &[usize], other_side: &[usize]) {
        self.cut_one_way(side, other_side);
        self.cut_one_way(other_side, side);
    }

    /// Waits until every node is back in its shard, starting any that ended by itself.
    pub fn wait_healed(&mut self) {
        let started = Instant::now();
        for index in self.all() {
            if !self.node(index).is_running() {
                let address = self.node(index).address();
                self.record_failure(&format!("unexpected exit of {address}"));
                self.start_nodes(&[index]);
            }
            self.node(index).wait_ready();
        }
        // An acknowledged write shows that the lists of replicas are not left over from before the fault.
        let mut client = self.cluster.client();
        for tag in SHARD_TAGS {
            let write = format!("INCR {tag}healed");
            wait_until(&format!("{tag} takes writes"), || {
                client.try_run(&write).is_ok_and(|reply| reply.error().is_none())
            });
        }
        self.cluster.wait_healthy();
        say(&format!("  healed in {:.1?}", started.elapsed()));
    }

    /// Waits until every node is in its shard's in-sync set. Redis has no such set.
    pub fn wait_until_in_sync(&self) {
        let expected_count = (self.cluster.nodes.len() / SHARD_TAGS.len()).to_string();
        for node in &self.cluster.nodes {
            wait_until(
                &format!("port {} lists {expected_count} in-sync nodes", node.port()),
                || {
                    let info = node.client().run("CLUSTER INFO");
                    info.field("cluster_shard_in_sync_copies")
                        .is_none_or(|count| count == expected_count)
                },
            );
        }
    }

    /// Fails the run because a process exited unexpectedly, or did not exit as expected.
    pub fn record_failure(&mut self, description: &str) {
        say(&format!("  FAILURE: {description}"));
        self.failure_count += 1;
    }

    pub fn count_process_failures(&self) -> usize {
        let nodes = self.cluster.nodes.iter().chain(&self.retired_nodes);
        self.failure_count.max(nodes.map(|node| node.log().matches("panicked").count()).sum())
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.cluster.nodes.append(&mut self.retired_nodes);
        for node in &mut self.cluster.nodes {
            let view = node.try_client().and_then(|mut client| client.try_run("CLUSTER NODES"));
            let view = view
                .ok()
                .filter(|view| view.error().is_none())
                .map(|view| view.text())
                .unwrap_or_default();
            if let Err(error) =
                fs::write(self.out.join(format!("{}.log", node.port())), node.log() + &view)
            {
                eprintln!("cannot keep a log: {error}");
            }
        }
        for node in &mut self.cluster.nodes {
            node.kill();
            if let Some(sandbox) = &self.sandbox {
                sandbox.unmount(node.dir());
            }
        }
    }
}
