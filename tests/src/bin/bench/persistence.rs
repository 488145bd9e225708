//! Saving, restarting and resynchronising a large data set. Servers may use every core here.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use keelkv_tests::harness::{Client, Node, poll};

use crate::cases::Case;
use crate::load::{self, Load};
use crate::options::Options;
use crate::process;
use crate::servers::NO_PERSISTENCE;
use crate::table::{Better, Cell, Table, round};

const LIMIT: Duration = Duration::from_secs(900);
/// Reading a process's memory map costs it time, so this is not done often.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

/// The names of the rows that a measurement gives, and the measurement.
type Measurement = (&'static [&'static str], fn(&mut Node, &str) -> Result<Vec<Cell>>);

const MEASUREMENTS: [Measurement; 4] = [
    (&["save, s"], save),
    (&["restart, s"], restart),
    (&["resync, s"], resync),
    (&["loaded: peak memory, MB", "loaded: worst pause, ms"], save_under_load),
];

pub fn run(options: &Options) -> Result<()> {
    let write = format!("SET key:{{{}}} {{*100}}", options.keys);
    let mut nodes = Vec::new();
    for product in &options.servers {
        let node = product.launch(options, &NO_PERSISTENCE).start();
        load::fill(&node, std::slice::from_ref(&write))?;
        nodes.push(node);
    }
    let caption = format!(
        "{} keys of 100 bytes. \"Loaded\" is a BGSAVE under full write load.",
        options.keys
    );
    let mut table = Table::new(&caption, &options.servers);
    for (rows, measure) in
        MEASUREMENTS.iter().filter(|(rows, _)| rows.iter().any(|row| options.selects(row)))
    {
        let mut results: Vec<_> = nodes.iter_mut().map(|node| measure(node, &write)).collect();
        for row in *rows {
            let next = |result: &mut Result<Vec<Cell>>| {
                result.as_mut().map(|cells| cells.remove(0)).map_err(|error| anyhow!("{error:#}"))
            };
            table.add(row, Better::Lower, results.iter_mut().map(next).collect());
        }
    }
    table.finish()
}

fn start_saving(client: &mut Client) -> Result<()> {
    let reply = client.try_run("BGSAVE")?;
    ensure!(reply.error().is_none(), "{reply:?}");
    Ok(())
}

fn is_saved(client: &mut Client) -> Result<bool> {
    let info = client.try_run("INFO persistence")?;
    ensure!(info.field("rdb_last_bgsave_status").as_deref() == Some("ok"), "the save failed");
    Ok(info.field("rdb_bgsave_in_progress").as_deref() == Some("0"))
}

/// A peer notices only every 100 ms that its child has finished; the file shows it at once.
fn save(node: &mut Node, _: &str) -> Result<Vec<Cell>> {
    let (mut client, file) = (node.client(), node.dir().join("dump.rdb"));
    let started = Instant::now();
    start_saving(&mut client)?;
    let seconds = poll(LIMIT, || file.exists().then(|| started.elapsed().as_secs_f64()))
        .context("no file appeared")?;
    poll(LIMIT, || is_saved(&mut client).map(|is_saved| is_saved.then_some(())).transpose())
        .context("timed out")??;
    Ok(vec![Cell {
        value: seconds,
        remarks: format!("{} MB", round(file.metadata()?.len() as f64 / 1e6)),
    }])
}

fn restart(node: &mut Node, write: &str) -> Result<Vec<Cell>> {
    if !node.dir().join("dump.rdb").exists() {
        save(node, write)?;
    }
    let keys = node.client().try_run("DBSIZE")?;
    node.kill();
    let started = Instant::now();
    node.spawn();
    ensure!(node.try_wait_ready(LIMIT), "it did not start");
    let seconds = started.elapsed().as_secs_f64();
    ensure!(node.client().try_run("DBSIZE")? == keys, "keys are missing");
    Ok(vec![seconds.into()])
}

fn resync(node: &mut Node, _: &str) -> Result<Vec<Cell>> {
    let replica = node.launch.clone().start();
    let mut client = replica.client();
    let started = Instant::now();
    ensure!(
        client.try_run(&format!("REPLICAOF {} {}", node.launch.ip, node.port()))? == "OK",
        "REPLICAOF failed"
    );
    let is_linked = |client: &mut Client| {
        client.run("INFO replication").field("master_link_status").unwrap_or_default() == "up"
    };
    poll(LIMIT, || is_linked(&mut client).then_some(())).context("the replica never linked")?;
    let seconds = started.elapsed().as_secs_f64();
    ensure!(client.try_run("DBSIZE")? == node.client().try_run("DBSIZE")?, "keys are missing");
    Ok(vec![seconds.into()])
}

fn save_under_load(node: &mut Node, write: &str) -> Result<Vec<Cell>> {
    let mut load =
        Load::connect(node, &Case { run: vec![write.into()], ..Case::new("write", Vec::new()) })?;
    load.run_for(SAMPLE_INTERVAL)?;
    let before = process::memory_bytes(node)?;
    let (outcome, peak) = thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let (mut client, mut peak) = (node.client(), before);
            thread::sleep(SAMPLE_INTERVAL);
            start_saving(&mut client)?;
            while !is_saved(&mut client)? {
                peak = peak.max(process::memory_bytes(node)?);
                thread::sleep(SAMPLE_INTERVAL);
            }
            anyhow::Ok(peak)
        });
        (load.run_while(|| !watcher.is_finished()), watcher.join().expect("watch the save"))
    });
    let (outcome, peak) = (outcome?, peak?);
    let seconds = outcome.elapsed.as_secs_f64();
    let pause = outcome.latencies.iter().max().context("no write was answered")?;
    Ok(vec![
        Cell { value: peak / 1e6, remarks: format!("{:.2}x the data", peak / before) },
        Cell {
            value: pause.as_secs_f64() * 1e3,
            remarks: format!(
                "{}k writes/s for {} s",
                round(outcome.commands as f64 / seconds / 1e3),
                round(seconds)
            ),
        },
    ])
}
