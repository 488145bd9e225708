//! The command line.

use std::path::PathBuf;

use clap::Parser;

use crate::servers::Product;

/// Measures keelkv beside Redis and Valkey. `scripts/bench --build-only` installs and builds what a run needs.
#[derive(Clone, Parser)]
#[command(name = "scripts/bench")]
pub struct Options {
    /// core, types, commands, apps, modes, security, replicated, latency, workers, memory, persistence, failover, partition, reshard, memcached, eviction, full, or the path of a file of throughput cases, or of a folder/ of them
    #[arg(default_value = "core")]
    pub suite: String,
    /// Run only the cases whose names contain one of these; ^ and $ match the start and the end of the name
    filters: Vec<String>,
    #[arg(long, value_delimiter = ',', default_value = "keelkv,redis,valkey")]
    pub servers: Vec<Product>,
    /// Measuring time for each case and server
    #[arg(long, default_value_t = 0.6, default_value_if("suite", "commands", "0.05"))]
    pub seconds: f64,
    /// How many turns each server gets in a case; the median is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    pub rounds: u32,
    /// Leave cluster mode off
    #[arg(long)]
    pub standalone: bool,
    /// A setting for every server, such as appendonly=yes
    #[arg(long = "set", value_name = "NAME=VALUE")]
    pub settings: Vec<String>,
    /// The number of keys in the persistence suite
    #[arg(long, default_value_t = 3_000_000)]
    pub keys: u64,
    /// The size of the caches in the eviction suite
    #[arg(long, default_value_t = 48, value_parser = clap::value_parser!(u32).range(16..))]
    pub megabytes: u32,
    /// Record the first server with `perf record` while a throughput case runs; the last case's profile is kept
    #[arg(long, value_name = "FILE")]
    pub perf: Option<PathBuf>,
}

impl Options {
    pub fn selects(&self, case: &str) -> bool {
        let case = format!("^{case}$");
        self.filters.is_empty() || self.filters.iter().any(|filter| case.contains(filter))
    }
}
