//! SET with a replica and the AOF, per second of both nodes' CPU.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::Result;
use keelkv_tests::harness::{Cluster, wait_until};

use crate::cases::Case;
use crate::load::{self, Load};
use crate::options::Options;
use crate::process;
use crate::servers::Product;
use crate::table::{Better, Cell, Table, median};

const WRITE: &str = "SET key:{1000000} {*32}";

struct Mode {
    name: &'static str,
    pipeline: usize,
    /// keelkv's `replication-mode`.
    ours: &'static str,
    /// The peers follow each SET with `WAIT 1 0`, in the same round trip.
    peers_wait: bool,
}

const MODES: [Mode; 4] = [
    Mode { name: "sync", pipeline: 32, ours: "sync", peers_wait: false },
    Mode { name: "sync-unpipelined", pipeline: 1, ours: "sync", peers_wait: true },
    Mode { name: "async", pipeline: 32, ours: "async", peers_wait: false },
    Mode { name: "async-unpipelined", pipeline: 1, ours: "async", peers_wait: false },
];

pub fn run(options: &Options) -> Result<()> {
    let cpu = process::split_cpus()?;
    let shards = options.servers.iter().map(|&product| start(product, options, &cpu));
    let shards = shards.collect::<Result<Vec<_>>>()?;
    let caption = "Thousands of SETs per second of the primary's and the replica's CPU together.";
    let mut table = Table::new(caption, &options.servers);
    for mode in MODES.iter().filter(|mode| options.selects(mode.name)) {
        let mut rates: Vec<_> = shards.iter().map(|_| Vec::new()).collect();
        for _ in 0..options.rounds {
            let duration = Duration::from_secs_f64(options.seconds) / options.rounds;
            for ((shard, &product), rates) in shards.iter().zip(&options.servers).zip(&mut rates) {
                rates.push(measure(shard, product, mode, duration));
            }
        }
        let cell = |rates: Vec<Result<f64>>| {
            Ok(Cell::from(median(rates.into_iter().collect::<Result<Vec<_>>>()?.into_iter()) / 1e3))
        };
        table.add(mode.name, Better::Higher, rates.into_iter().map(cell).collect());
    }
    table.finish()
}

fn start(product: Product, options: &Options, cpu: &str) -> Result<Cluster> {
    // A peer rewrites its AOF in a child process, whose CPU would not be counted.
    let settings = ["--appendonly", "yes", "--save", "", "--auto-aof-rewrite-percentage", "0"];
    let mut launch = product.launch(options, &settings);
    launch.command.splice(..0, ["taskset", "--cpu-list", cpu].map(OsString::from));
    let shard = Cluster::launch(&launch, 1, 1);
    load::fill(&shard.nodes[0], &[WRITE.into()])?;
    Ok(shard)
}

fn measure(shard: &Cluster, product: Product, mode: &Mode, duration: Duration) -> Result<f64> {
    let mut run = vec![WRITE.to_owned()];
    if product.is_keelkv() {
        for node in &shard.nodes {
            assert_eq!(node.client().call(&["CONFIG", "SET", "replication-mode", mode.ours]), "OK");
        }
    } else if mode.peers_wait {
        run.push("WAIT 1 0".into());
    }
    let case = Case { run, pipeline: mode.pipeline, ..Case::new(mode.name, Vec::new()) };
    let mut load = Load::connect(&shard.nodes[0], &case)?;
    load.run_for(duration / 5)?;
    let before = cpu_once_replicated(shard)?;
    let writes = load.run_for(duration)?.commands / case.run.len() as u64;
    Ok(writes as f64 / (cpu_once_replicated(shard)? - before).as_secs_f64())
}

fn cpu_once_replicated(shard: &Cluster) -> Result<Duration> {
    let offset =
        |index: usize| shard.nodes[index].client().info("master_repl_offset").parse::<u64>();
    let head = offset(0)?;
    wait_until("the replica catches up", || offset(1).is_ok_and(|offset| offset >= head));
    shard.nodes.iter().map(process::cpu_time).sum()
}
