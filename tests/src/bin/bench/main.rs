//! Measures keelkv beside Redis and Valkey; docs/performance.md gives the method. `scripts/bench` runs this.

mod cache;
mod cases;
mod commands;
mod failover;
mod latency;
mod link;
mod load;
mod memory;
mod options;
mod partition;
mod persistence;
mod process;
mod profiler;
mod replicated;
mod replies;
mod requests;
mod reshard;
mod servers;
mod table;
mod throughput;
mod workers;

use std::path::Path;

use clap::Parser;

use crate::options::Options;

/// The server's, for the suite that runs the engine in this process.
#[global_allocator]
static ALLOCATOR: keelkv_server::Allocator = keelkv_server::Allocator;

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    match options.suite.as_str() {
        "memcached" => cache::speed::run(&options),
        "eviction" => cache::eviction::run(&options),
        "commands" => commands::run(&options, Path::new(commands::FOLDER)),
        "memory" => memory::run(&options),
        "persistence" => persistence::run(&options),
        "failover" => failover::run(&options),
        "partition" => partition::run(&options),
        "latency" => latency::run(&options),
        "replicated" => replicated::run(&options),
        "workers" => workers::run(&options),
        "reshard" => reshard::run(&options),
        path if path.ends_with('/') => commands::run(&options, Path::new(path)),
        _ => throughput::run(&options),
    }
}
