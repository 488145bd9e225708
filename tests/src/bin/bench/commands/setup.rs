//! The servers that a file's cases run on.

use std::ffi::OsString;
use std::path::Path;
use std::thread;

use keelkv_tests::harness::{Cluster, Node};

use crate::options::Options;
use crate::servers::{self, NO_PERSISTENCE, Product};
use crate::throughput::Subject;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Setup {
    /// One node that owns every slot.
    Lone,
    /// For what cluster mode refuses.
    Standalone,
    /// Three primaries and three replicas, for the commands that describe a cluster. The first is measured.
    SixNodes,
}

impl Setup {
    pub fn of_file(path: &Path) -> Self {
        match path.file_stem().and_then(|stem| stem.to_str()) {
            Some("standalone") => Self::Standalone,
            Some("six-nodes") => Self::SixNodes,
            _ => Self::Lone,
        }
    }
}

pub struct Servers {
    pub subjects: Vec<Subject>,
    _others: Vec<Vec<Node>>,
}

impl Servers {
    pub fn start(setup: Setup, options: &Options, cpu: &str) -> Self {
        let mut options = options.clone();
        options.standalone |= setup == Setup::Standalone;
        let mut others = Vec::new();
        let nodes = if setup == Setup::SixNodes {
            others = start_clusters(&options, cpu);
            others.iter_mut().map(|nodes| nodes.remove(0)).collect()
        } else {
            servers::start_pinned(&options, cpu, 1).remove(0)
        };
        Self { subjects: nodes.into_iter().map(Subject::new).collect(), _others: others }
    }
}

fn start_clusters(options: &Options, cpu: &str) -> Vec<Vec<Node>> {
    let start = |product: Product| {
        let mut launch =
            product.launch(options, &NO_PERSISTENCE).with(&["--repl-diskless-sync-delay", "0"]);
        launch.command.splice(..0, ["taskset", "--cpu-list", cpu].map(OsString::from));
        Cluster::launch(&launch, 3, 1).nodes
    };
    thread::scope(|scope| {
        let starting: Vec<_> =
            options.servers.iter().map(|&product| scope.spawn(move || start(product))).collect();
        starting.into_iter().map(|nodes| nodes.join().expect("start a cluster")).collect()
    })
}
