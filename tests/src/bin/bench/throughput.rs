//! Commands per second of server CPU.

use std::time::Duration;

use anyhow::{Result, ensure};
use keelkv_tests::harness::Node;

use crate::cases::{self, Case};
use crate::link::{TlsPorts, UNIX_SOCKET};
use crate::load::{self, Load, Outcome};
use crate::options::Options;
use crate::profiler::Profiler;
use crate::table::{Better, Cell, Table, median};
use crate::{process, servers};

const WARM_UP: Duration = Duration::from_millis(40);

pub fn run(options: &Options) -> Result<()> {
    let cases = cases::selected(options)?;
    process::allow_descriptors()?;
    let tls = cases.iter().any(|case| case.tls).then(TlsPorts::new).transpose()?;
    let adjust = |launch: keelkv_tests::harness::Launch| {
        let launch = launch.with(&["--unixsocket", UNIX_SOCKET]);
        tls.iter().fold(launch, |launch, tls| tls.add_to(launch))
    };
    let nodes = servers::start_adjusted(options, &process::split_cpus()?, 1, &adjust).remove(0);
    let mut subjects: Vec<_> = nodes.into_iter().map(Subject::new).collect();
    let caption = "Thousands of commands per second of server CPU (server busy; p50/p99/p99.9 of a batch, in ms).";
    let mut table = Table::new(caption, &options.servers);
    for case in &cases {
        let trials = subjects.iter_mut().map(|subject| subject.prepare(case, WARM_UP)).collect();
        let trials = take_turns(options, &subjects, trials)?;
        table.add(
            &case.name,
            Better::Higher,
            trials.into_iter().map(|trial| trial.map(Trial::summary)).collect(),
        );
    }
    table.finish()
}

/// Taking turns spreads the machine's slow moments over all the servers.
pub fn take_turns(
    options: &Options,
    subjects: &[Subject],
    mut trials: Vec<Result<Trial>>,
) -> Result<Vec<Result<Trial>>> {
    let _profiler =
        options.perf.as_ref().map(|file| Profiler::attach(&subjects[0].node, file)).transpose()?;
    let duration = Duration::from_secs_f64(options.seconds) / options.rounds;
    for _ in 0..options.rounds {
        let turn =
            |(trial, subject): (Result<Trial>, &Subject)| trial?.round(&subject.node, duration);
        trials = trials.into_iter().zip(subjects).map(turn).collect();
    }
    Ok(trials)
}

pub struct Subject {
    pub node: Node,
    /// The templates that it was last filled from.
    data: Option<Vec<String>>,
}

impl Subject {
    pub fn new(node: Node) -> Self {
        Self { node, data: None }
    }

    pub fn fill(&mut self, case: &Case) -> Result<()> {
        ensure!(
            self.node.is_running(),
            "the server died: {}",
            self.node.log().lines().last().unwrap_or_default()
        );
        if self.data.take().as_ref() != Some(&case.data) {
            ensure!(self.node.client().try_run("FLUSHALL SYNC")? == "OK", "FLUSHALL failed");
            load::fill(&self.node, &case.data)?;
        }
        self.data = Some(case.data.clone());
        Ok(())
    }

    pub fn prepare(&mut self, case: &Case, warm_up: Duration) -> Result<Trial> {
        self.fill(case)?;
        let mut load = Load::connect(&self.node, case)?;
        load.run_for(warm_up)?;
        Ok(Trial { load, rounds: Vec::new() })
    }
}

/// One server's part in one case.
pub struct Trial {
    load: Load,
    /// Each with the CPU time that the server spent.
    rounds: Vec<(Outcome, Duration)>,
}

impl Trial {
    fn round(mut self, node: &Node, duration: Duration) -> Result<Self> {
        let before = process::cpu_time(node)?;
        let outcome = self.load.run_for(duration)?;
        self.rounds.push((outcome, process::cpu_time(node)?.saturating_sub(before)));
        Ok(self)
    }

    /// Commands per second of CPU, in the median round.
    pub fn rate(&self) -> f64 {
        median(self.rounds.iter().map(|(outcome, cpu)| outcome.commands as f64 / cpu.as_secs_f64()))
    }

    fn summary(self) -> Cell {
        let rate = self.rate();
        let busy =
            median(self.rounds.iter().map(|(outcome, cpu)| cpu.div_duration_f64(outcome.elapsed)));
        let mut latencies: Vec<_> =
            self.rounds.into_iter().flat_map(|(outcome, _)| outcome.latencies).collect();
        latencies.sort();
        let [p50, p99, p999] = [500, 990, 999]
            .map(|rank| latencies[latencies.len() * rank / 1000].as_secs_f64() * 1e3);
        Cell {
            value: rate / 1e3,
            remarks: format!("{:.0}%; {p50:.2}/{p99:.1}/{p999:.1}", busy * 100.0),
        }
    }
}
