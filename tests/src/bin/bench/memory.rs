//! Resident memory per stored item.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use keelkv_tests::harness::Node;

use crate::options::Options;
use crate::table::{Better, Cell, Table, round};
use crate::{cases, load, process, servers};

/// Time for a server to finish growing its tables and to return the old ones.
const SETTLE: Duration = Duration::from_secs(1);

pub fn run(options: &Options) -> Result<()> {
    let cases = cases::selected(options)?;
    let rows = servers::start_pinned(options, &process::split_cpus()?, cases.len());
    let mut fills = Vec::new();
    for (case, nodes) in cases.iter().zip(&rows) {
        let fill = |node| Ok((process::memory_bytes(node)?, load::fill(node, &case.data)?));
        fills.push(nodes.iter().map(fill).collect::<Vec<Result<_>>>());
    }
    thread::sleep(SETTLE);
    let caption = "Growth of resident memory, in bytes per key or element (the whole process).";
    let mut table = Table::new(caption, &options.servers);
    for ((case, nodes), fills) in cases.iter().zip(&rows).zip(fills) {
        table.add(
            &case.name,
            Better::Lower,
            nodes.iter().zip(fills).map(|(node, fill)| growth(node, fill?)).collect(),
        );
    }
    table.finish()
}

fn growth(node: &Node, (empty_bytes, items): (f64, u64)) -> Result<Cell> {
    let bytes = process::memory_bytes(node)?;
    Ok(Cell {
        value: (bytes - empty_bytes) / items as f64,
        remarks: format!("{} MB", round(bytes / 1e6)),
    })
}
