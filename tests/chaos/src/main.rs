//! Injects faults into a real cluster and checks its clients' histories. `scripts/chaos` runs this.
//!
//! A run is a series of rounds. In each, clients work on new keys while faults strike one after another, the cluster
//! heals, every key is read once more, and each key's history must be linearizable.

mod clients;
mod clock;
mod clones;
mod faults;
mod file_faults;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../src/harness/mod.rs"]
mod harness;
mod history;
mod moves;
mod runtime_directories;
mod world;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use fastrand::Rng;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::clients::{Key, Kind};
use crate::clock::say;
use crate::faults::Fault;
use crate::harness::{Launch, Sandbox};
use crate::history::Op;
use crate::runtime_directories::RuntimeDirectories;
use crate::world::World;

const ROUND: Duration = Duration::from_secs(20);

/// Injects faults into a real cluster and checks its clients' histories.
#[derive(Parser)]
#[command(name = "scripts/chaos", args_override_self = true)]
struct Options {
    /// How long to go on starting faults
    #[arg(long, default_value_t = 60)]
    seconds: u64,
    /// Chooses the faults and requests, but not their timing [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Run in new network and mount namespaces, which adds partitions and full disks; needs unshare, ip and nft
    #[arg(long)]
    namespaces: bool,
    /// Only these faults
    #[arg(long, value_delimiter = ',')]
    faults: Vec<Fault>,
    /// Only the faults that truncate, roll back, corrupt or clone files, and the simulated reboots
    #[arg(long, conflicts_with = "faults")]
    file_faults: bool,
    /// For a KEELKV_BIN that lacks cluster-runtime-dir; omits the faults that need it
    #[arg(long)]
    no_runtime_dir: bool,
    /// What clients do
    #[arg(long, value_delimiter = ',', default_value = "register,counter,list,multi,script")]
    workloads: Vec<Kind>,
    /// Replicas for each of the three shards
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=4))]
    replicas: u8,
    /// Test real Redis instead, to show that the checks can fail
    #[arg(long)]
    redis: bool,
    /// A setting for every node
    #[arg(long = "set", value_name = "NAME=VALUE")]
    settings: Vec<String>,
    /// Where to leave the nodes' logs and any history that fails
    #[arg(long)]
    out: PathBuf,
}

impl Options {
    fn has_runtime_directory(&self) -> bool {
        !self.redis && !self.no_runtime_dir
    }

    /// Fails if the other options rule out `fault`.
    fn check_fault(&self, fault: Fault) -> Result<()> {
        ensure!(self.namespaces || !fault.needs_namespaces(), "{fault:?} needs --namespaces");
        ensure!(!self.redis || fault.applies_to_redis(), "{fault:?} does not apply to --redis");
        ensure!(
            self.has_runtime_directory() || !fault.needs_runtime_directory(),
            "{fault:?} does not apply with --no-runtime-dir"
        );
        Ok(())
    }

    fn select_faults(&self) -> Result<Vec<Fault>> {
        if !self.faults.is_empty() {
            self.faults.iter().try_for_each(|&fault| self.check_fault(fault))?;
            return Ok(self.faults.clone());
        }
        let is_selected = |fault: &Fault| {
            (!self.file_faults || fault.is_file_fault()) && self.check_fault(*fault).is_ok()
        };
        Ok(Fault::value_variants().iter().copied().filter(is_selected).collect())
    }
}

fn launch(options: &Options) -> Launch {
    let launch = if options.redis {
        // To Redis, only 127.0.0.1 is local. The validity factor would keep a long-cut replica from standing.
        Launch::peer("redis")
            .with(&["--appendonly", "yes", "--cluster-node-timeout", "1000"])
            .with(&["--protected-mode", "no", "--cluster-replica-validity-factor", "0"])
    } else {
        Launch::keelkv()
    };
    launch.with_assignments(&options.settings)
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let sandbox = options.namespaces.then(Sandbox::enter).transpose()?;
    let faults = options.select_faults()?;
    let seed = options.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    let out = options.out.join(seed.to_string());
    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    say(&format!("seed {seed}; logs will be in {}", out.display()));

    // Dying at once would leave frozen nodes and their folders behind.
    let is_interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, is_interrupted.clone())?;
    }
    let go_on_until = |end| Instant::now() < end && !is_interrupted.load(Ordering::Relaxed);

    let mut rng = Rng::with_seed(seed);
    let mut world = World::start(
        &launch(&options),
        options.replicas.into(),
        sandbox,
        options.has_runtime_directory().then(RuntimeDirectories::new),
        rng.fork(),
        out.clone(),
    );
    let end = Instant::now() + Duration::from_secs(options.seconds);
    let (mut settled, mut upcoming) = (BTreeMap::new(), Vec::new());
    let (mut fault_count, mut op_count, mut violations) = (0, 0, 0);
    while go_on_until(end) && violations == 0 {
        let round_end = end.min(Instant::now() + ROUND);
        let mut histories =
            clients::run_during(world.addresses(), &options.workloads, &mut rng.fork(), || {
                while go_on_until(round_end) {
                    if upcoming.is_empty() {
                        upcoming.clone_from(&faults);
                        rng.shuffle(&mut upcoming);
                    }
                    upcoming.pop().expect("there are faults").strike(&mut world);
                    fault_count += 1;
                }
            });
        // Each such write is of unknown fate, and the checker's time doubles with every one of those.
        ensure!(
            clients::unexpected_errors() == 0,
            "{} unexpected errors",
            clients::unexpected_errors()
        );
        let mut client = world.cluster.client();
        for (key, ops) in &mut histories {
            let last_read = clients::read_settled(&mut client, *key);
            settled.insert(*key, last_read.reply.clone());
            ops.push(last_read);
        }
        op_count += histories.values().map(Vec::len).sum::<usize>();
        violations += check_round(&histories, &out)?;
    }
    let mut client = world.cluster.client();
    for (key, value) in &settled {
        let now = clients::read_settled(&mut client, *key).reply;
        if now != *value {
            say(&format!("VIOLATION: {key} changed after its round, from {value:?} to {now:?}"));
            violations += 1;
        }
    }
    let failure_count = world.count_process_failures();
    say(&format!(
        "{fault_count} faults, {op_count} operations: {violations} violations, {failure_count} process failures"
    ));
    ensure!(!is_interrupted.load(Ordering::Relaxed), "interrupted");
    Ok(if violations + failure_count == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns the number of keys whose history is not shown to be linearizable.
fn check_round(histories: &BTreeMap<Key, Vec<Op>>, out: &Path) -> Result<usize> {
    let mut violations = 0;
    for (key, ops) in histories {
        if let Some(explanation) = history::find_violation(ops) {
            violations += 1;
            say(&format!("VIOLATION: {key}: {explanation}"));
            fs::write(
                out.join(format!("{key}.txt")),
                ops.iter().map(|op| format!("{op}\n")).collect::<String>(),
            )?;
        }
    }
    let ops = || histories.values().flatten();
    let unknown = ops().filter(|op| op.reply.is_none()).count();
    let acknowledged = ops().filter(|op| op.reply.is_some() && op.request.is_write()).count();
    ensure!(acknowledged > 0, "no write was acknowledged, so the round shows nothing");
    say(&format!(
        "checked {} operations on {} keys: {acknowledged} acknowledged writes, {unknown} of unknown fate",
        ops().count(),
        histories.len()
    ));
    Ok(violations)
}
