//! The latency of single requests at a fixed rate, also while the server has other work.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail, ensure};
use keelkv_tests::harness::{Node, PATIENCE, wait_until};

use crate::cases::Case;
use crate::link::{self, Link};
use crate::load::{self, Load};
use crate::options::Options;
use crate::requests::Requests;
use crate::table::{Better, Cell, Table, median, round};
use crate::{process, servers};

const CONNECTIONS: usize = 50;
const DATA: &str = "SET key:{1000000} {*32}";
const READ: &str = "GET key:{1000000}";

/// Gets a server ready and measures it at a rate.
type Scene = fn(&Node, f64) -> Result<Vec<Duration>>;

const SCENES: [(&str, Scene); 4] =
    [("steady", steady), ("snapshot", snapshot), ("mass-expiry", expiry), ("table-growth", growth)];

pub fn run(options: &Options) -> Result<()> {
    let nodes = servers::start_pinned(options, &process::split_cpus()?, 1).remove(0);
    let mut peak: f64 = 0.0;
    for (node, &product) in nodes.iter().zip(&options.servers) {
        load::fill(node, &[DATA.into()])?;
        if !product.is_keelkv() || nodes.len() == 1 {
            peak = peak.max(peak_rate(node)?);
        }
    }
    let caption = format!(
        "p99.9 in ms (p50; worst) at {} thousand requests a second, half of the better peer's peak.",
        round(peak / 2e3)
    );
    let mut table = Table::new(&caption, &options.servers);
    for (name, scene) in SCENES.into_iter().filter(|(name, _)| options.selects(name)) {
        let mut rounds: Vec<_> = nodes.iter().map(|_| Vec::new()).collect();
        for _ in 0..options.rounds {
            for (node, results) in nodes.iter().zip(&mut rounds) {
                results.push(scene(node, peak / 2.0).map(percentiles));
            }
        }
        table.add(name, Better::Lower, rounds.into_iter().map(summary).collect());
    }
    table.finish()
}

fn peak_rate(node: &Node) -> Result<f64> {
    let case = |run: &str| Case { run: vec![run.into()], pipeline: 1, ..Case::new("", Vec::new()) };
    let rate = |run| {
        let outcome = Load::connect(node, &case(run))?.run_for(Duration::from_millis(300))?;
        anyhow::Ok(outcome.commands as f64 / outcome.elapsed.as_secs_f64())
    };
    Ok((rate(READ)? + rate(DATA)?) / 2.0)
}

fn percentiles(mut latencies: Vec<Duration>) -> [f64; 3] {
    latencies.sort();
    [999, 500, 1000].map(|rank| latencies[(latencies.len() - 1) * rank / 1000].as_secs_f64() * 1e3)
}

fn summary(rounds: Vec<Result<[f64; 3]>>) -> Result<Cell> {
    let rounds = rounds.into_iter().collect::<Result<Vec<_>>>()?;
    let [value, p50, worst] = [0, 1, 2].map(|at| median(rounds.iter().map(|round| round[at])));
    Ok(Cell { value, remarks: format!("{p50:.3}; {worst:.1}") })
}

fn lasting(seconds: f64) -> impl FnMut() -> Result<bool> {
    let end = Instant::now() + Duration::from_secs_f64(seconds);
    move || Ok(Instant::now() < end)
}

fn steady(node: &Node, rate: f64) -> Result<Vec<Duration>> {
    Traffic::connect(node, [READ, DATA], None)?.offer(rate, lasting(1.0))
}

/// From BGSAVE until its file is in place.
fn snapshot(node: &Node, rate: f64) -> Result<Vec<Duration>> {
    let (mut client, file) = (node.client(), node.dir().join("dump.rdb"));
    let traffic = Traffic::connect(node, [READ, DATA], None)?;
    client.send("BGSAVE");
    let latencies = traffic.offer(rate, || Ok(!file.try_exists()?))?;
    ensure!(client.try_read()?.error().is_none(), "BGSAVE failed");
    wait_until("the save has ended", || client.info("rdb_bgsave_in_progress") == "0");
    std::fs::remove_file(file)?;
    Ok(latencies)
}

/// The second after 300,000 keys expire together.
fn expiry(node: &Node, rate: f64) -> Result<Vec<Duration>> {
    let due = SystemTime::now() + Duration::from_secs(1);
    let millis = due.duration_since(SystemTime::UNIX_EPOCH)?.as_millis();
    load::fill(node, &[format!("SET brief:{{300000}} {{*32}} PXAT {millis}")])?;
    let traffic = Traffic::connect(node, [READ, DATA], None)?;
    std::thread::sleep(due.duration_since(SystemTime::now())?);
    let latencies = traffic.offer(rate, lasting(1.0))?;
    wait_until("the keys are gone", || node.client().run("DBSIZE").int() <= 1_000_000);
    Ok(latencies)
}

/// New keys under one hash tag, from 900,000 until past a size at which each peer's table doubles.
fn growth(node: &Node, rate: f64) -> Result<Vec<Duration>> {
    ensure!(node.client().try_run("FLUSHALL SYNC")? == "OK", "FLUSHALL failed");
    load::fill(node, &["SET {tag}:{900000} {*32}".into()])?;
    let run = ["SET {tag}:new:{1000000} {*32}"; 2];
    Traffic::connect(node, run, Some(0))?.offer(rate, lasting(200_000.0 / rate))
}

struct Connection {
    stream: Box<dyn Link>,
    requests: Requests,
    /// Lines in each reply, and those that have come of the next one.
    lines: (usize, usize),
    /// When each unanswered request was due.
    due: VecDeque<Instant>,
}

/// Sends on a schedule, whether or not replies come, so that a pause counts for every request
/// that it delays.
struct Traffic {
    connections: Vec<Connection>,
    /// The number of the next key, unless keys are random.
    counter: Option<u64>,
}

impl Traffic {
    fn connect(node: &Node, templates: [&str; 2], counter: Option<u64>) -> Result<Self> {
        let connection = |index: usize| {
            let template = templates[index % 2];
            let mut requests = Requests::new(&[template.into()])?;
            requests.reseed(index as u64);
            let (stream, lines) = (link::plain(node.client())?, 1 + usize::from(template == READ));
            Ok(Connection { stream, requests, lines: (lines, 0), due: VecDeque::new() })
        };
        Ok(Self { connections: (0..CONNECTIONS).map(connection).collect::<Result<_>>()?, counter })
    }

    fn offer(
        mut self,
        rate: f64,
        mut go_on: impl FnMut() -> Result<bool>,
    ) -> Result<Vec<Duration>> {
        let mut requests = vec![Vec::new(); CONNECTIONS];
        let mut latencies = Vec::with_capacity(1 << 20);
        let (started, mut sent, mut ended) = (Instant::now(), 0, None);
        while ended.is_none() || latencies.len() < sent {
            let due = started + Duration::from_secs_f64(sent as f64 / rate);
            if ended.is_none() && due <= Instant::now() {
                let turn = sent % CONNECTIONS;
                let (connection, request) = (&mut self.connections[turn], &mut requests[turn]);
                connection.requests.refill(request, 1, self.counter);
                connection.stream.write_all(request)?;
                connection.due.push_back(due);
                self.counter = self.counter.map(|counter| counter + 1);
                sent += 1;
                if sent % 256 == 0 && !go_on()? {
                    ended = Some(Instant::now());
                }
            }
            // The oldest request first; while that has no answer, the others seldom do.
            if let Some(oldest) = self.oldest() {
                oldest.read(&mut latencies)?;
            }
            ensure!(ended.is_none_or(|at| at.elapsed() < PATIENCE), "no answer for {PATIENCE:?}");
        }
        Ok(latencies)
    }

    fn oldest(&mut self) -> Option<&mut Connection> {
        let waiting = self.connections.iter_mut().filter(|connection| !connection.due.is_empty());
        waiting.min_by_key(|connection| connection.due[0])
    }
}

impl Connection {
    fn read(&mut self, latencies: &mut Vec<Duration>) -> Result<()> {
        let mut buffer = [0; 4096];
        let bytes = match self.stream.read(&mut buffer) {
            Ok(0) => bail!("the server closed a connection"),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            read => &buffer[..read?],
        };
        ensure!(!bytes.contains(&b'-'), "an error or a nil: {}", bytes.escape_ascii());
        let (each, so_far) = &mut self.lines;
        *so_far += bytes.iter().filter(|&&byte| byte == b'\n').count();
        latencies.extend(self.due.drain(..*so_far / *each).map(|due| due.elapsed()));
        *so_far %= *each;
        Ok(())
    }
}
