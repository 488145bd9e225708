//! What happens in a 3+3 cluster when a primary is cut off from the other nodes, but not from its clients.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use keelkv_tests::harness::{Cluster, PATIENCE, SHARD_TAGS, Sandbox, poll};

use crate::failover::{pause_before_fault, tuned, write};
use crate::options::Options;
use crate::table::{Better, Cell, Table, median, round};

pub fn run(options: &Options) -> Result<()> {
    let sandbox = Sandbox::enter()?;
    let measure = |&product| {
        let launch = tuned(product, options).with(&["--cluster-enabled", "yes"]);
        let prepare = |index| {
            let mut node = launch.clone().prepare();
            sandbox.give_address(&mut node, index);
            node
        };
        let shards = SHARD_TAGS.len();
        let cluster = Cluster::form((0..2 * shards).map(prepare).collect(), shards);
        let tags = SHARD_TAGS.iter().cycle().take(options.rounds as usize);
        let rounds = tags.map(|tag| cut_off(&cluster, tag, &sandbox));
        let (millis, lost): (Vec<_>, Vec<_>) = rounds.collect::<Result<_>>()?;
        let worst = millis.iter().copied().fold(0.0, f64::max);
        let remarks = format!("{}; {} lost", round(worst), lost.iter().sum::<usize>());
        Ok(Cell { value: median(millis.into_iter()), remarks })
    };
    let caption =
        "Median time until the replica takes a write, in ms (the worst; acknowledged writes lost).";
    let mut table = Table::new(caption, &options.servers);
    table.add("partition", Better::Lower, options.servers.iter().map(measure).collect());
    table.finish()
}

/// Returns the milliseconds until the replica takes a write, and how many writes were lost.
fn cut_off(cluster: &Cluster, tag: &str, sandbox: &Sandbox) -> Result<(f64, usize)> {
    let (victim, heir) = (cluster.primary_of(tag), cluster.replicas_of(tag)[0]);
    let ip = cluster.nodes[victim].launch.ip;
    let others = cluster.nodes.iter().map(|node| node.launch.ip).filter(|&other| other != ip);
    let links: Vec<_> = others.flat_map(|other| [(ip, other), (other, ip)]).collect();
    let (mut client, is_over) = (cluster.nodes[heir].client(), AtomicBool::new(false));
    thread::scope(|scope| {
        let writer = scope.spawn(|| write(cluster.client(), &format!("{tag}list"), &is_over));
        pause_before_fault();
        // The rules take effect at some point of this call, so all of it counts.
        let started = Instant::now();
        sandbox.cut(&links);
        let mut takes_a_write =
            || client.try_run(&format!("SET {tag} 1")).is_ok_and(|reply| reply == "OK");
        let pause = poll(PATIENCE, || takes_a_write().then(|| started.elapsed()));
        sandbox.mend();
        let is_replica = || cluster.nodes[victim].client().info("role") == "slave";
        let has_yielded = poll(PATIENCE, || is_replica().then_some(()));
        is_over.store(true, Ordering::Relaxed);
        let lost = writer.join().expect("run the writer")?.lost;
        let pause = has_yielded.and(pause).context("the shard did not recover")?;
        cluster.wait_healthy();
        Ok((pause.as_secs_f64() * 1e3, lost))
    })
}
