//! Moves 2,000 slots with 200,000 keys and a million-field hash in a 3+3 cluster, under load.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use keelkv_tests::harness::{Cluster, ClusterClient, Launch, Node, Reply, key_slot, poll};

use crate::options::Options;
use crate::servers::Product;
use crate::table::{Better, Cell, Table, round};

/// The first slots, which are also those that redis-cli picks.
const SLOTS: u16 = 2_000;
const KEYS: usize = 200_000;
const FIELDS: usize = 1_000_000;
const WRITERS: usize = 4;
const LIMIT: Duration = Duration::from_secs(300);

pub fn run(options: &Options) -> Result<()> {
    let caption = "Seconds to move the slots (the longest wait of a write to them, in ms).";
    let mut table = Table::new(caption, &options.servers);
    for case in ["atomic", "redis-cli"].into_iter().filter(|case| options.selects(case)) {
        let measure =
            |&product: &Product| measure(&product.launch(options, &[]), product, case == "atomic");
        table.add(case, Better::Lower, options.servers.iter().map(measure).collect());
    }
    table.finish()
}

fn moving_keys(prefix: &str) -> impl Iterator<Item = String> {
    (0..u64::MAX).map(move |n| format!("{prefix}:{n}")).filter(|key| key_slot(key) < SLOTS)
}

fn measure(launch: &Launch, product: Product, is_atomic: bool) -> Result<Cell> {
    let cluster = Cluster::launch(launch, 3, 1);
    let (source, target) = (&cluster.nodes[0], &cluster.nodes[1]);
    let hash = moving_keys("hash").next().expect("keys have no end");
    let fields =
        |first: usize| (first..first + 100).map(|n| format!(" field:{n} {n}")).collect::<String>();
    let mut client = source.client();
    client.pipeline(moving_keys("key").take(KEYS).map(|key| format!("SET {key} {key:-<32}")));
    client.pipeline((0..FIELDS).step_by(100).map(|first| format!("HSET {hash}{}", fields(first))));
    client.run("WAIT 1 30000");

    let is_over = AtomicBool::new(false);
    let (took, waits) = thread::scope(|scope| {
        let start_writer = |index| {
            let (client, is_over) = (cluster.client(), &is_over);
            let prefix = format!("counter{index}");
            let increments = match index {
                0 => vec![format!("HINCRBY {hash} field:0 1")],
                _ => moving_keys(&prefix).take(500).map(|key| format!("INCR {key}")).collect(),
            };
            scope.spawn(move || write(client, &increments, is_over))
        };
        let writers: Vec<_> = (0..WRITERS).map(start_writer).collect();
        let started = Instant::now();
        let moved = if is_atomic {
            move_atomically(product, source, target)
        } else {
            move_by_keys(source, target)
        };
        let took = moved.map(|()| started.elapsed());
        is_over.store(true, Ordering::Relaxed);
        (
            took,
            writers
                .into_iter()
                .map(|writer| writer.join().expect("run a writer"))
                .collect::<Result<Vec<_>>>(),
        )
    });
    let (took, longest) = (took?, waits?.into_iter().max().unwrap_or_default());
    let mut client = target.client();
    ensure!(client.run(&format!("HLEN {hash}")) == FIELDS as i64, "the hash is incomplete");
    ensure!(client.run("KEYS key:*").items().len() == KEYS, "keys are missing");
    Ok(Cell { value: took.as_secs_f64(), remarks: round(longest.as_secs_f64() * 1e3) })
}

fn move_atomically(product: Product, source: &Node, target: &Node) -> Result<()> {
    let last = SLOTS - 1;
    let reply = match product {
        Product::Valkey => source
            .client()
            .run(&format!("CLUSTER MIGRATESLOTS SLOTSRANGE 0 {last} NODE {}", target.id())),
        _ => target.client().run(&format!("CLUSTER MIGRATION IMPORT 0 {last}")),
    };
    ensure!(reply.error().is_none(), "the move was refused: {reply:?}");
    let (mut client, probe) =
        (target.client(), moving_keys("key").next().expect("keys have no end"));
    let is_served = || (client.run(&format!("EXISTS {probe}")) == 1).then_some(());
    ensure!(poll(LIMIT, is_served).is_some(), "the move did not end");
    Ok(())
}

fn move_by_keys(source: &Node, target: &Node) -> Result<()> {
    let server = Launch::peer("redis").command.remove(0);
    let output = Command::new(std::path::Path::new(&server).with_file_name("redis-cli"))
        .args(["--cluster", "reshard", &source.address().to_string(), "--cluster-yes"])
        .args(["--cluster-from", &source.id(), "--cluster-to", &target.id()])
        .args(["--cluster-slots", &SLOTS.to_string()])
        .output()?;
    let printed = String::from_utf8_lossy(&output.stdout);
    ensure!(
        output.status.success(),
        "redis-cli failed: {}",
        printed.lines().last().unwrap_or_default()
    );
    Ok(())
}

/// Increments counters in the moving slots, and fails on any error or loss. Returns the longest wait.
fn write(
    mut client: ClusterClient,
    increments: &[String],
    is_over: &AtomicBool,
) -> Result<Duration> {
    let mut longest = Duration::ZERO;
    for turn in (0..usize::MAX).take_while(|_| !is_over.load(Ordering::Relaxed)) {
        let started = Instant::now();
        let reply = client.try_run(&increments[turn % increments.len()])?;
        ensure!(
            reply == Reply::Int((turn / increments.len()) as i64 + 1),
            "a counter gave {reply:?}"
        );
        longest = longest.max(started.elapsed());
        thread::sleep(Duration::from_millis(1));
    }
    Ok(longest)
}
