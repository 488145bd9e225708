//! How the engine scales from one worker to several. It runs in this process, without sockets.

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use keelkv_engine::{Clock, Origin, Session, WINDOW};
use keelkv_replication::Verdict;
use keelkv_server::Node;
use keelkv_server::config::Config;
use keelkv_wire::{Reply, RequestLimits, Scanner};

use crate::cases::{self, Case};
use crate::options::Options;
use crate::requests::Requests;
use crate::table::{median, round};

const BACKLOG_BYTES: u64 = 10 << 20;
/// Each worker goes round this many requests, which are made beforehand.
const REQUESTS: usize = 1 << 19;

pub fn run(options: &Options) -> Result<()> {
    let cores = thread::available_parallelism()?.get();
    ensure!(cores > 1, "this needs two cores");
    println!("Thousands of commands per second.\n");
    println!("| case | ratio | 1 worker | {cores} workers |\n| --- | ---: | ---: | ---: |");
    for case in cases::selected(options)? {
        let node = filled(&case)?;
        let inputs = (0..cores).map(|worker| batches(&case, worker)).collect::<Result<Vec<_>>>()?;
        let duration = Duration::from_secs_f64(options.seconds) / options.rounds;
        let rounds: Vec<_> = (0..options.rounds)
            .map(|_| [1, cores].map(|workers| rate(&node, &inputs[..workers], duration)))
            .collect();
        let [one, all] = [0, 1].map(|column| median(rounds.iter().map(|rates| rates[column])));
        let (name, ratio) = (&case.name, all / one);
        println!("| {name} | {ratio:.2} | {} | {} |", round(one / 1e3), round(all / 1e3));
    }
    Ok(())
}

fn filled(case: &Case) -> Result<Arc<Node>> {
    let node = Node::new(Config::default(), Clock::System);
    node.log.set_backlog_bytes(BACKLOG_BYTES);
    let (mut worker, mut batch) = (Worker::new(&node), Vec::new());
    for template in &case.data {
        let mut requests = Requests::new(std::slice::from_ref(template))?;
        for number in 0..requests.combinations() {
            requests.refill(&mut batch, 1, Some(number));
            worker.serve(&batch);
        }
    }
    Ok(node.clone())
}

fn batches(case: &Case, worker: usize) -> Result<Vec<Vec<u8>>> {
    let mut requests = Requests::new(&case.run)?;
    requests.reseed(worker as u64);
    let passes = case.pipeline.div_ceil(case.run.len());
    let batch = |_| {
        let mut batch = Vec::new();
        requests.refill(&mut batch, passes, None);
        batch
    };
    Ok((0..REQUESTS / case.pipeline).map(batch).collect())
}

fn rate(node: &Node, inputs: &[Vec<Vec<u8>>], duration: Duration) -> f64 {
    let start = Barrier::new(inputs.len());
    let work = |batches: &Vec<Vec<u8>>| {
        let (mut worker, mut commands) = (Worker::new(node), 0);
        start.wait();
        let started = Instant::now();
        for some in batches.chunks(64).cycle().take_while(|_| started.elapsed() < duration) {
            commands += some.iter().map(|batch| worker.serve(batch)).sum::<usize>();
        }
        commands as f64 / started.elapsed().as_secs_f64()
    };
    thread::scope(|scope| {
        let workers: Vec<_> = inputs.iter().map(|batches| scope.spawn(|| work(batches))).collect();
        workers.into_iter().map(|worker| worker.join().expect("run the commands")).sum()
    })
}

/// Does what a connection does between reading and writing.
struct Worker<'a> {
    node: &'a Node,
    session: Session,
    scanner: Scanner,
    reply: Reply,
}

impl<'a> Worker<'a> {
    fn new(node: &'a Node) -> Self {
        let session = Session::new(Arc::default(), Origin::Client);
        Self { node, session, scanner: Scanner::default(), reply: Reply::default() }
    }

    /// Returns the number of commands.
    fn serve(&mut self, mut input: &[u8]) -> usize {
        let mut commands = 0;
        while !input.is_empty() {
            let mut requests = keelkv_wire::Requests::with_capacity(WINDOW);
            self.scanner.scan(input, RequestLimits::LOG, WINDOW, &mut requests);
            self.reply.bytes.clear();
            let mut batch = self.node.engine.batch(&mut self.session, &mut self.reply);
            let done = batch.run(input, &requests).requests;
            assert_eq!(self.node.log.commit.verdict(batch.finish()), Verdict::Send);
            assert!(!self.reply.bytes.starts_with(b"-"), "{}", self.reply.bytes.escape_ascii());
            input = &input[requests.spans[..done].last().map_or(0, |span| span.bytes.end)..];
            commands += done;
        }
        commands
    }
}
