//! Gets and sets per CPU-second over the Memcached port, and what forwarding costs.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use keelkv_tests::harness::{Cluster, Node};

use super::{Cache, Client};
use crate::options::Options;
use crate::process;
use crate::servers::Product;
use crate::table::{Better, Cell, Table, median, round};

const KEYS: u64 = 500_000;
const VALUE: &[u8] = &[b'v'; 32];
const CONNECTIONS: usize = 50;
const MEGABYTES: usize = 1024;
const CASES: [(&str, Option<&[u8]>, usize); 4] = [
    ("get-pipelined", None, 32),
    ("set-pipelined", Some(VALUE), 32),
    ("get", None, 1),
    ("set", Some(VALUE), 1),
];

/// The connections to one server, and every process that works for them.
struct Rig<'a>(Vec<Client>, Vec<&'a Node>);

pub fn run(options: &Options) -> Result<()> {
    let cpu = process::split_cpus()?;
    let start = |product, settings: &[&str]| {
        Cache::start(product, options, Some(&cpu), MEGABYTES, settings)
    };
    let [keelkv, memcached, behind] =
        [Product::Keelkv, Product::Memcached, Product::Keelkv].map(|product| start(product, &[]));
    let port = behind.memcached_port.as_ref().map_or(0, |port| port.number());
    let pool = start(Product::Keelkv, &["--memcached-pool", &format!("127.0.0.1:{port}")]);
    let [owner, other] = [(); 2].map(|()| start(Product::Keelkv, &["--cluster-enabled", "yes"]));
    // Forming restarts the nodes, so their clients connect afterwards.
    let entrance = owner.address();
    let cluster = Cluster::form(vec![owner.node, other.node], 2);
    let mut rigs = [
        Rig(connect(keelkv.address())?, vec![&keelkv.node]),
        Rig(connect(memcached.address())?, vec![&memcached.node]),
        Rig(connect(entrance)?, cluster.nodes.iter().collect()),
        Rig(connect(pool.address())?, vec![&pool.node, &behind.node]),
    ];
    rigs.iter_mut().try_for_each(Rig::fill)?;
    let caption = "Thousands of operations per second of server CPU. Forwarding is through one node of \
        a two-shard cluster, and through a pool's front; it counts both processes.";
    let mut table = Table::new(caption, &[Product::Keelkv, Product::Memcached]);
    for (name, value, depth) in CASES.into_iter().filter(|case| options.selects(case.0)) {
        let turn = Duration::from_secs_f64(options.seconds) / options.rounds;
        let mut rates = [const { Vec::new() }; 4];
        for _ in 0..options.rounds {
            for (rig, rates) in rigs.iter_mut().zip(&mut rates) {
                rates.push(rig.measure(value, depth, turn)?);
            }
        }
        let [ours, theirs, cluster, pool] = rates.map(|rates| median(rates.into_iter()));
        let remarks = format!("cluster {}, pool {}", round(cluster), round(pool));
        table.add(name, Better::Higher, vec![Ok(Cell { value: ours, remarks }), Ok(theirs.into())]);
    }
    table.finish()
}

fn connect(address: SocketAddr) -> Result<Vec<Client>> {
    (0..CONNECTIONS).map(|_| Client::connect(address, false)).collect()
}

impl Rig<'_> {
    fn fill(&mut self) -> Result<()> {
        let mut keys = (0..KEYS).cycle();
        (0..KEYS.div_ceil(CONNECTIONS as u64 * 100))
            .try_for_each(|_| self.pass(&mut keys, Some(VALUE), 100))
    }

    /// Gives each connection one pipeline.
    fn pass(
        &mut self,
        keys: &mut impl Iterator<Item = u64>,
        value: Option<&[u8]>,
        depth: usize,
    ) -> Result<()> {
        for client in &mut self.0 {
            keys.take(depth).for_each(|key| client.queue(key, value));
            client.send()?;
        }
        for client in &mut self.0 {
            for _ in 0..depth {
                ensure!(client.receive()?, "a key is missing");
            }
        }
        Ok(())
    }

    fn measure(&mut self, value: Option<&[u8]>, depth: usize, turn: Duration) -> Result<f64> {
        let cpu = |nodes: &[&Node]| {
            nodes.iter().copied().map(process::cpu_time).sum::<Result<Duration>>()
        };
        let (before, started, mut passes) = (cpu(&self.1)?, Instant::now(), 0);
        let mut keys = std::iter::repeat_with(|| fastrand::u64(..KEYS));
        while started.elapsed() < turn {
            self.pass(&mut keys, value, depth)?;
            passes += 1;
        }
        Ok((passes * CONNECTIONS * depth) as f64 / (cpu(&self.1)? - before).as_secs_f64() / 1000.0)
    }
}
