//! Starts the servers that are compared.

use std::ffi::OsString;
use std::{env, thread};

use clap::ValueEnum;
use keelkv_tests::harness::{Cluster, Launch, Node};

use crate::options::Options;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Product {
    Keelkv,
    /// Another build of keelkv, which KEELKV_BASELINE_BIN names
    Baseline,
    Redis,
    Valkey,
    #[value(skip)]
    Memcached,
}

impl Product {
    pub fn name(self) -> &'static str {
        match self {
            Self::Keelkv => "keelkv",
            Self::Baseline => "baseline",
            Self::Redis => "redis",
            Self::Valkey => "valkey",
            Self::Memcached => "memcached",
        }
    }

    pub fn is_keelkv(self) -> bool {
        matches!(self, Self::Keelkv | Self::Baseline)
    }

    /// `--set` comes last, so it overrides `settings`.
    pub fn launch(self, options: &Options, settings: &[&str]) -> Launch {
        let launch = match self {
            Self::Keelkv => Launch::keelkv(),
            Self::Baseline => Launch::program([
                env::var_os("KEELKV_BASELINE_BIN").expect("KEELKV_BASELINE_BIN names a binary")
            ]),
            _ => Launch::peer(self.name()),
        };
        launch.with(settings).with_assignments(&options.settings)
    }
}

pub const NO_PERSISTENCE: [&str; 4] = ["--appendonly", "no", "--save", ""];

/// `copies` rows of one lone server per product, pinned to `cpu`. In cluster mode each owns every slot.
/// They start together because a peer's cluster takes two seconds to come up.
pub fn start_pinned(options: &Options, cpu: &str, copies: usize) -> Vec<Vec<Node>> {
    start_adjusted(options, cpu, copies, &|launch| launch)
}

pub fn start_adjusted(
    options: &Options,
    cpu: &str,
    copies: usize,
    adjust: &(dyn Fn(Launch) -> Launch + Sync),
) -> Vec<Vec<Node>> {
    let start = |product: Product| {
        let mut launch = adjust(product.launch(options, &NO_PERSISTENCE));
        launch.command.splice(..0, ["taskset", "--cpu-list", cpu].map(OsString::from));
        if options.standalone {
            launch.start()
        } else {
            Cluster::launch(&launch, 1, 0).nodes.remove(0)
        }
    };
    thread::scope(|scope| {
        let start_row = |_| {
            options.servers.iter().map(|&product| scope.spawn(move || start(product))).collect()
        };
        let rows: Vec<Vec<_>> = (0..copies).map(start_row).collect();
        rows.into_iter()
            .map(|row| row.into_iter().map(|node| node.join().expect("start a server")).collect())
            .collect()
    })
}
