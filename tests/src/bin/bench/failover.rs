//! What clients of a 3+3 cluster see when a primary goes away.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use keelkv_tests::harness::{
    Cluster, ClusterClient, Launch, PATIENCE, SHARD_TAGS, Signal, poll, wait_for, wait_until,
};

use crate::options::Options;
use crate::servers::Product;
use crate::table::{Better, Cell, Table, median, round};

const WRITERS_PER_SHARD: usize = 4;
const PACE: Duration = Duration::from_millis(1);
/// How long writers run before the fault and after the recovery.
const MARGIN: Duration = Duration::from_millis(300);

/// A name, the signal, and whether the victim leads keelkv's Raft group.
const CASES: [(&str, Signal, bool); 3] = [
    ("kill", Signal::KILL, false),
    ("kill-leader", Signal::KILL, true),
    ("sigterm", Signal::TERM, false),
];

pub fn run(options: &Options) -> Result<()> {
    let start =
        |&product| (product, Cluster::launch(&tuned(product, options), SHARD_TAGS.len(), 1));
    let mut clusters: Vec<_> = options.servers.iter().map(start).collect();
    let caption = "Median pause of the shard's writes, in ms (the worst; acknowledged writes lost; requests that \
                   failed; then the other shards' worst pause and failed requests).";
    let mut table = Table::new(caption, &options.servers);
    for (name, signal, is_leader) in CASES.into_iter().filter(|(name, ..)| options.selects(name)) {
        let measure = |(product, cluster): &mut (Product, Cluster)| {
            let mut rounds = Vec::new();
            for round in 0..options.rounds as usize {
                let shard =
                    if product.is_keelkv() { choose_shard(cluster, is_leader)? } else { round % 3 };
                rounds.push(fail_over(cluster, shard, signal)?);
            }
            Ok(summary(&rounds))
        };
        table.add(name, Better::Lower, clusters.iter_mut().map(measure).collect());
    }
    if options.selects("freeze") {
        let measure = |(_, cluster): &mut (Product, Cluster)| {
            let tags = SHARD_TAGS.iter().cycle().take(options.rounds as usize);
            let millis: Vec<_> = tags.map(|tag| freeze(cluster, tag)).collect();
            let worst = millis.iter().copied().fold(0.0, f64::max);
            Ok(Cell { value: median(millis.into_iter()), remarks: round(worst) })
        };
        table.add("freeze", Better::Lower, clusters.iter_mut().map(measure).collect());
    }
    table.finish()
}

pub fn tuned(product: Product, options: &Options) -> Launch {
    let tuning: &[&str] =
        if product.is_keelkv() { &[] } else { &["--cluster-node-timeout", "1000"] };
    product.launch(options, tuning)
}

/// The random part keeps a fault from falling at the same point between two heartbeats each time.
pub fn pause_before_fault() {
    thread::sleep(MARGIN + MARGIN.mul_f64(fastrand::f64()));
}

/// A frozen primary answers nothing, and closes nothing. How long its own
/// clients wait depends on their timeouts, so this gives the milliseconds until its replica takes a write.
fn freeze(cluster: &mut Cluster, tag: &str) -> f64 {
    let (victim, heir) = (cluster.primary_of(tag), cluster.replicas_of(tag)[0]);
    let mut client = cluster.nodes[heir].client();
    pause_before_fault();
    cluster.nodes[victim].signal(Signal::STOP);
    let frozen = Instant::now();
    wait_until("the replica takes a write", || client.call(&["SET", tag, "1"]) == "OK");
    let pause = frozen.elapsed();
    cluster.nodes[victim].signal(Signal::CONT);
    cluster.wait_healthy();
    pause.as_secs_f64() * 1e3
}

/// A shard whose primary leads the Raft group, or one whose primary does not.
fn choose_shard(cluster: &Cluster, is_leader: bool) -> Result<usize> {
    let leader = wait_for("a node leads the Raft group", || {
        let leader_id =
            cluster.nodes[0].client().run("CLUSTER INFO").field("cluster_raft_leader")?;
        cluster.nodes.iter().position(|node| node.id() == leader_id)
    });
    if is_leader && SHARD_TAGS.iter().all(|tag| cluster.primary_of(tag) != leader) {
        ensure!(
            cluster.nodes[leader].client().run("CLUSTER FAILOVER") == "OK",
            "CLUSTER FAILOVER failed"
        );
        wait_until("the leader is a primary", || {
            SHARD_TAGS.iter().any(|tag| cluster.primary_of(tag) == leader)
        });
        cluster.wait_healthy();
    }
    match SHARD_TAGS.iter().position(|tag| (cluster.primary_of(tag) == leader) == is_leader) {
        Some(shard) => Ok(shard),
        None => bail!("no primary fits"),
    }
}

/// What the writers of some shards saw.
#[derive(Clone, Copy, Default)]
pub struct Seen {
    pause: Duration,
    failed: usize,
    pub lost: usize,
}

impl Seen {
    fn merge(self, other: Self) -> Self {
        Self {
            pause: self.pause.max(other.pause),
            failed: self.failed + other.failed,
            lost: self.lost + other.lost,
        }
    }
}

/// Returns what the victim's shard saw and what the others saw. Leaves the cluster healthy.
fn fail_over(cluster: &mut Cluster, shard: usize, signal: Signal) -> Result<[Seen; 2]> {
    let victim = cluster.primary_of(SHARD_TAGS[shard]);
    let is_over = AtomicBool::new(false);
    let seen = thread::scope(|scope| {
        let start_writer = |index: usize| {
            let (client, is_over) = (cluster.client(), &is_over);
            scope
                .spawn(move || write(client, &format!("{}{index}", SHARD_TAGS[index % 3]), is_over))
        };
        let writers: Vec<_> = (0..WRITERS_PER_SHARD * 3).map(start_writer).collect();
        pause_before_fault();
        cluster.nodes[victim].signal(signal);
        let (mut client, probe) = (cluster.client(), format!("SET {} 1", SHARD_TAGS[shard]));
        let has_recovered = poll(PATIENCE, || {
            (!cluster.nodes[victim].is_running()
                && client.try_run(&probe).is_ok_and(|reply| reply == "OK"))
            .then_some(())
        });
        thread::sleep(MARGIN);
        is_over.store(true, Ordering::Relaxed);
        ensure!(has_recovered.is_some(), "the shard did not recover");
        let mut seen = [Seen::default(); 2];
        for (index, writer) in writers.into_iter().enumerate() {
            let side = &mut seen[usize::from(index % 3 != shard)];
            *side = side.merge(writer.join().expect("run a writer")?);
        }
        Ok(seen)
    });
    cluster.nodes[victim].restart();
    cluster.wait_healthy();
    seen
}

/// Appends numbers to a list until told to stop, and then checks that the acknowledged ones are there.
pub fn write(mut client: ClusterClient, key: &str, is_over: &AtomicBool) -> Result<Seen> {
    let (mut seen, mut acknowledged) = (Seen::default(), Vec::new());
    let mut last_success = Instant::now();
    for number in (0..u64::MAX).take_while(|_| !is_over.load(Ordering::Relaxed)) {
        let is_acknowledged = client
            .try_run(&format!("RPUSH {key} {number}"))
            .is_ok_and(|reply| reply.error().is_none());
        seen.pause = seen.pause.max(last_success.elapsed());
        if is_acknowledged {
            acknowledged.push(number.to_string());
            last_success = Instant::now();
        } else {
            seen.failed += 1;
        }
        thread::sleep(PACE);
    }
    let read = || {
        client.try_run(&format!("LRANGE {key} 0 -1")).ok().filter(|reply| reply.error().is_none())
    };
    let stored: HashSet<_> = wait_for("the list can be read", read).texts().into_iter().collect();
    seen.lost = acknowledged.iter().filter(|number| !stored.contains(*number)).count();
    client.try_run(&format!("DEL {key}"))?;
    Ok(seen)
}

fn summary(rounds: &[[Seen; 2]]) -> Cell {
    let millis = |seen: Seen| seen.pause.as_secs_f64() * 1e3;
    let [own, others] = [0, 1]
        .map(|side| rounds.iter().map(|round| round[side]).fold(Seen::default(), Seen::merge));
    Cell {
        value: median(rounds.iter().map(|round| millis(round[0]))),
        remarks: format!(
            "{}; {} lost; {} failed; {}, {}",
            round(millis(own)),
            own.lost + others.lost,
            own.failed,
            round(millis(others)),
            others.failed
        ),
    }
}
