//! Commands differ in cost by a factor of 100,000, so each case gets as much load as fits a short round.

use std::time::Duration;

use anyhow::Result;
use keelkv_tests::harness::Node;

use crate::cases::Case;
use crate::load::{self, Load};
use crate::process;
use crate::requests::Requests;
use crate::throughput::Subject;

const PROBES: usize = 4;
/// The slowest server's work on all the commands that are in flight at once.
const WORK_IN_FLIGHT: Duration = Duration::from_millis(5);
const MOST_CONNECTIONS: usize = 20;
/// The peers read this much at a time. Another connection could come between the commands of a longer batch.
const READ_LEN: usize = 16 * 1024;

/// Of one command.
pub struct Cost {
    cpu: Duration,
    request_len: usize,
}

pub fn probe(subject: &mut Subject, case: &Case) -> Result<Cost> {
    subject.fill(case)?;
    let node = &subject.node;
    let request_len = Requests::new(&load::templates_for(node, case)?)?.pass_len() / case.run.len();
    let mut cpu = cheapest_batch(node, case, 1)?;
    let pipeline = WORK_IN_FLIGHT.div_duration_f64(cpu) as usize;
    if pipeline > case.run.len() {
        cpu = cheapest_batch(node, case, pipeline.min(case.pipeline))?;
    }
    Ok(Cost { cpu, request_len })
}

/// The CPU time of a command. The first batches meet cold caches, and any may meet another process.
fn cheapest_batch(node: &Node, case: &Case, pipeline: usize) -> Result<Duration> {
    let mut load = Load::connect(node, &Case { connections: 1, pipeline, ..case.clone() })?;
    let (mut cheapest, mut spent) = (Duration::MAX, Duration::ZERO);
    for _ in 0..PROBES {
        let (before, mut batches) = (process::cpu_time(node)?, 0..1);
        let commands = load.run_while(|| batches.next().is_some())?.commands as u32;
        let cpu = process::cpu_time(node)?.saturating_sub(before);
        // The kernel may not have counted a running thread's time yet.
        if !cpu.is_zero() {
            (cheapest, spent) = (cheapest.min(cpu / commands), spent + cpu);
        }
        if spent > WORK_IN_FLIGHT / 2 {
            break;
        }
    }
    Ok(cheapest.min(WORK_IN_FLIGHT))
}

/// The same load for every server. A case that chooses its own keeps it.
pub fn fit<'c>(case: &Case, costs: impl Iterator<Item = &'c Cost>) -> Case {
    let usual = Case::new("", Vec::new());
    let is_usual = (case.connections, case.pipeline) == (usual.connections, usual.pipeline);
    let Some(cost) = costs.max_by_key(|cost| cost.cpu).filter(|_| is_usual) else {
        return case.clone();
    };
    let in_flight = WORK_IN_FLIGHT.div_duration_f64(cost.cpu) as usize;
    let pipeline = in_flight.clamp(1, usual.pipeline);
    let is_read_at_once = cost.request_len * pipeline.next_multiple_of(case.run.len()) <= READ_LEN;
    let most = if is_read_at_once || case.run.len() == 1 { MOST_CONNECTIONS } else { 1 };
    Case { pipeline, connections: (in_flight / pipeline).clamp(1, most), ..case.clone() }
}
