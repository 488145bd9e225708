//! `keelkv cluster scale`: the cluster does the work, and this waits for it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};
use tokio::time::sleep;

use super::job::{Job, members};
use super::status::{get, items, number, text};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// For how long no member may answer.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Options {
    /// Any node of a cluster with cluster-seeds, as HOST:PORT
    address: String,
    /// The number of shards
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    shards: u16,
    /// Replicas in each shard; by default, as many as now
    #[arg(long)]
    replicas: Option<u16>,
    /// Change nothing, and fail if the cluster still needs more nodes than this size has
    #[arg(long)]
    check: bool,
    /// Start the change, and leave the cluster to finish it
    #[arg(long, conflicts_with = "check")]
    no_wait: bool,
}

/// The reply to CLUSTER SCALE.
struct State {
    size: (i64, i64),
    nodes: i64,
    is_scaling: bool,
    waiting: String,
    retired: Vec<String>,
}

impl State {
    async fn ask(job: &Job, address: &str, size: &[i64]) -> Result<Self> {
        let mut request = vec!["CLUSTER".to_owned(), "SCALE".to_owned()];
        request.extend(size.iter().map(i64::to_string));
        let reply = job.access.connect(address).await?.call(&request).await?;
        Self::read(&reply).context("CLUSTER SCALE has an unknown form")
    }

    fn read(reply: &OwnedFrame) -> Option<Self> {
        let count = |name| get(reply, name).and_then(number);
        Some(Self {
            size: (count("shards")?, count("replicas")?),
            nodes: count("nodes")?,
            is_scaling: count("scaling")? != 0,
            waiting: text(reply, "waiting")?.to_owned(),
            retired: items(get(reply, "retired")?)?.iter().filter_map(|n| n.to_string()).collect(),
        })
    }
}

pub async fn run(options: Options, job: &mut Job) -> Result<()> {
    let address = &options.address;
    let before = State::ask(job, address, &[]).await?;
    let (shards, replicas) =
        (options.shards.into(), options.replicas.map_or(before.size.1, i64::from));
    let wanted = shards * (1 + replicas);
    if options.check {
        ensure!(
            before.nodes <= wanted,
            "the cluster still has {} nodes, so none may be stopped yet; first run `keelkv cluster \
             scale {address} --shards {shards} --replicas {replicas}`",
            before.nodes
        );
        job.say(format!("The cluster needs no more than {wanted} nodes."));
        return Ok(());
    }

    let addresses = addresses(job, address).await?;
    let mut state = State::ask(job, address, &[shards, replicas]).await?;
    job.say(format!("Scaling from {} nodes to {wanted}, in {shards} shards.", before.nodes));
    if options.no_wait {
        return Ok(());
    }
    let (mut answered_at, mut said) = (Instant::now(), Vec::new());
    while state.is_scaling {
        sleep(POLL_INTERVAL).await;
        // The node that we began with may be one that leaves.
        let mut answer = Err(anyhow::anyhow!("no node was asked"));
        for address in [address].into_iter().chain(&addresses) {
            answer = State::ask(job, address, &[]).await;
            if answer.is_ok() {
                break;
            }
        }
        match answer {
            Ok(answer) => (state, answered_at) = (answer, Instant::now()),
            Err(_) if answered_at.elapsed() < SILENCE_LIMIT => {}
            Err(error) => bail!("{error:#}. Stop no node; the change goes on, so run this again"),
        }
        ensure!(state.size == (shards, replicas), "the size was changed again meanwhile");
        if state.is_scaling
            && state.waiting.starts_with("scaling")
            && !said.contains(&state.waiting)
        {
            job.say(state.waiting.clone());
            said.push(state.waiting.clone());
        }
    }
    job.note("retired", state.retired.clone());
    job.say(format!(
        "Done. Set cluster-shards {shards} and cluster-replicas {replicas} on all nodes."
    ));
    if !state.retired.is_empty() {
        job.say(format!("These nodes may go: {}", state.retired.join(" ")));
    }
    Ok(())
}

async fn addresses(job: &Job, seed: &str) -> Result<Vec<String>> {
    let shards = job.shards(seed).await?;
    let alive = members(&shards).filter(|member| !member.has_failed);
    Ok(alive.map(|member| member.address.clone()).collect())
}
