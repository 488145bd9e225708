//! Every command of the table, on small and large inputs, sorted by ratio. The cases are in tests/bench/commands.

#[cfg(test)]
mod coverage;
mod setup;
mod sizing;
mod work;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use self::setup::{Servers, Setup};
use crate::cases::{self, Case};
use crate::options::Options;
use crate::process;
use crate::servers::Product;
use crate::table::{self, Better, Cell, Table};
use crate::throughput::{self, Subject};

pub const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/bench/commands");
const WARM_UP: Duration = Duration::from_millis(5);

struct Row {
    name: String,
    ratio: Option<f64>,
    cells: Vec<Result<Cell>>,
}

pub fn run(options: &Options, folder: &Path) -> Result<()> {
    let cpu = process::split_cpus()?;
    let mut rows = Vec::new();
    for (setup, mut cases) in all_cases(folder)? {
        cases.retain(|case| options.selects(&case.name));
        if cases.is_empty() {
            continue;
        }
        let mut servers = Servers::start(setup, options, &cpu);
        for case in cases {
            let cells = measure(options, &mut servers.subjects, &case)?;
            let ratio = table::ratio(&options.servers, Better::Higher, &cells);
            rows.push(Row { name: case.name, ratio, cells });
        }
    }
    ensure!(!rows.is_empty(), "no case matches");
    report(options, rows)
}

fn all_cases(folder: &Path) -> Result<BTreeMap<Setup, Vec<Case>>> {
    let mut paths =
        fs::read_dir(folder)?.map(|file| Ok(file?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    let mut cases = BTreeMap::<_, Vec<_>>::new();
    for path in paths {
        cases.entry(Setup::of_file(&path)).or_default().extend(cases::read(&path)?);
    }
    Ok(cases)
}

/// A case is called `COMMAND/VARIANT/SIZE`, and a subcommand `COMMAND.SUBCOMMAND`.
fn command_of(case_name: &str) -> &str {
    case_name.split_once('/').map_or(case_name, |(command, _)| command)
}

fn measure(options: &Options, subjects: &mut [Subject], case: &Case) -> Result<Vec<Result<Cell>>> {
    let costs: Vec<_> = subjects.iter_mut().map(|subject| sizing::probe(subject, case)).collect();
    let case = sizing::fit(case, costs.iter().flatten());
    let trials = subjects.iter_mut().zip(costs);
    let trials = trials.map(|(subject, cost)| cost.and_then(|_| subject.prepare(&case, WARM_UP)));
    let trials = trials.collect();
    let trials = throughput::take_turns(options, subjects, trials)?;
    let mut cells: Vec<Result<Cell>> = Vec::new();
    for (trial, subject) in trials.into_iter().zip(&*subjects) {
        let rate = trial.map(|trial| trial.rate() / 1e3);
        cells.push(rate.and_then(|rate| work::check(&subject.node, &case).map(|()| rate.into())));
    }
    excuse_a_peer(&options.servers, &mut cells);
    Ok(cells)
}

/// A peer may lack a command or an option, as long as the other has it.
fn excuse_a_peer(products: &[Product], cells: &mut [Result<Cell>]) {
    let is_peer = |product: &Product| *product != Product::Keelkv;
    let is_compared = products.iter().zip(&*cells).any(|(p, cell)| is_peer(p) && cell.is_ok());
    for (_, cell) in products.iter().zip(cells).filter(|(product, _)| is_peer(product)) {
        let Err(error) = cell else { continue };
        let text = error.to_string();
        if ["unknown command", "unknown subcommand", "syntax error"]
            .iter()
            .any(|s| text.contains(s))
        {
            *cell = if is_compared { Ok(Cell::ABSENT) } else { Err(anyhow!("no peer has it")) };
        }
    }
}

fn report(options: &Options, mut rows: Vec<Row>) -> Result<()> {
    rows.sort_by(|a, b| a.ratio.unwrap_or(0.0).total_cmp(&b.ratio.unwrap_or(0.0)));
    let mut by_command = BTreeMap::<String, Vec<f64>>::new();
    let mut table = Table::new("Thousands of commands per second of server CPU.", &options.servers);
    for Row { name, ratio, cells } in rows {
        if let Some(ratio) = ratio {
            by_command.entry(command_of(&name).into()).or_default().push(ratio);
        }
        table.add(&name, Better::Higher, cells);
    }
    let of_cases: Vec<f64> = by_command.values().flatten().copied().collect();
    let of_commands: Vec<f64> = by_command.values().map(|ratios| geometric_mean(ratios)).collect();
    for (what, ratios) in [("commands", of_commands), ("cases", of_cases)] {
        if !ratios.is_empty() {
            let (count, mean) = (ratios.len(), geometric_mean(&ratios));
            let below = ratios.iter().filter(|&&ratio| ratio < 1.0).count();
            println!("\nGeometric mean of {count} {what}: {mean:.2}. Below 1: {below}.");
        }
    }
    table.finish()
}

fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}
