//! `keelkv cluster rebalance`, and the atomic moves that it and `remove-node` make.

use anyhow::{Context, Result, bail, ensure};
use keelkv_wire::SLOTS;

use super::job::{Job, pause};
use super::plan::{self, Transfer};
use super::status::{Shard, get, items, number, show_ranges, text};
use crate::client::Client;

/// The most slots in one move, which bounds what a failure undoes.
const SLOTS_AT_ONCE: usize = 1024;

#[derive(clap::Args)]
pub struct Options {
    /// Any node, as HOST:PORT
    address: String,
    /// What to even out
    #[arg(long, value_enum, default_value = "slots")]
    by: Measure,
    /// How long to measure the load for
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    watch: humantime::Duration,
    /// Only say what would happen
    #[arg(long)]
    dry_run: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Measure {
    Slots,
    Keys,
    /// The memory of the keys; needs `cluster-slot-stats-enabled mem` or `yes`
    Memory,
    /// The CPU time of commands; needs `cluster-slot-stats-enabled cpu` or `yes`
    Load,
}

pub async fn run(options: Options, job: &mut Job) -> Result<()> {
    let shards = job.shards(&options.address).await?;
    let amounts = match options.by {
        Measure::Slots => vec![0; SLOTS],
        Measure::Keys => measure(job, &shards, "key-count").await?,
        Measure::Memory => measure(job, &shards, "memory-bytes").await?,
        Measure::Load => {
            let before = measure(job, &shards, "cpu-usec").await?;
            job.say(format!("Watch the load for {}", options.watch));
            tokio::time::sleep(*options.watch).await;
            let after = measure(job, &shards, "cpu-usec").await?;
            let load =
                Vec::from_iter(after.iter().zip(before).map(|(to, from)| (to - from).max(0)));
            ensure!(
                load.iter().any(|&micros| micros > 0),
                "no command ran, so there is no load to go by"
            );
            load
        }
    };
    // Among slots with nothing, their number decides.
    let weights = Vec::from_iter(amounts.iter().map(|amount| 1 + amount * SLOTS as i64));
    shift(job, &shards, &vec![true; shards.len()], &weights, options.dry_run).await
}

/// One of CLUSTER SLOT-STATS' metrics, for every slot.
async fn measure(job: &Job, shards: &[Shard], metric: &str) -> Result<Vec<i64>> {
    let mut amounts = vec![0; SLOTS];
    for shard in shards {
        let mut primary = job.reach_primary(shard).await?;
        let stats = primary.call(&["CLUSTER", "SLOT-STATS", "SLOTSRANGE", "0", "16383"]).await?;
        for entry in items(&stats).unwrap_or_default() {
            let Some([slot, stats]) = items(entry) else { continue };
            let place = number(slot).and_then(|slot| amounts.get_mut(slot as usize));
            *place.context("SLOT-STATS has an unknown form")? =
                get(stats, metric).and_then(number).with_context(|| {
                    let hint = "run CONFIG SET cluster-slot-stats-enabled yes on every node";
                    format!("{} does not give {metric}; {hint}", primary.address)
                })?;
        }
    }
    Ok(amounts)
}

/// Evens out the shards that stay, and empties the others.
pub async fn shift(
    job: &mut Job,
    shards: &[Shard],
    stays: &[bool],
    weights: &[i64],
    dry_run: bool,
) -> Result<()> {
    let owned: Vec<Vec<u16>> =
        shards.iter().map(|shard| shard.ranges.iter().cloned().flatten().collect()).collect();
    let transfers = plan::balance(&owned, stays, |slot| weights[usize::from(slot)]);
    let (total, mut done) = (transfers.iter().map(|transfer| transfer.slots.len() as u64).sum(), 0);
    job.note("slots", total);
    for Transfer { from, to, slots } in transfers {
        let (source, target) = (shards[from].primary()?, shards[to].primary()?);
        job.say(format!(
            "Move slots {} from {} to {}",
            show_ranges(&plan::ranges(&slots)),
            source.address,
            target.address
        ));
        if dry_run {
            continue;
        }
        let mut client = job.reach(target).await?;
        for part in slots.chunks(SLOTS_AT_ONCE) {
            job.progress(done, total, "slots");
            let hint = "a move did not finish, and no data was lost; run this again to go on";
            import(&mut client, part).await.context(hint)?;
            done += part.len() as u64;
        }
    }
    job.say(format!("{} {total} slots.", if dry_run { "That would move" } else { "Moved" }));
    Ok(())
}

async fn import(target: &mut Client, slots: &[u16]) -> Result<()> {
    let ends = plan::ranges(slots).into_iter().flat_map(|range| [*range.start(), *range.end()]);
    let words = ["CLUSTER", "MIGRATION", "IMPORT"].map(String::from).into_iter();
    let id = target.text(&Vec::from_iter(words.chain(ends.map(|slot| slot.to_string())))).await?;
    loop {
        let listed = target.call(&["CLUSTER", "MIGRATION", "STATUS", "ID", &id]).await?;
        let entry =
            items(&listed).and_then(<[_]>::first).context("the target no longer lists the move")?;
        match text(entry, "state").unwrap_or_default() {
            "completed" => return Ok(()),
            "failed" | "canceled" => bail!("{}", text(entry, "last_error").unwrap_or_default()),
            _ => pause().await,
        }
    }
}

/// Describes the moves that a primary has open.
pub async fn open_moves(primary: &mut Client) -> Result<Vec<String>> {
    let nodes = primary.text(&["CLUSTER", "NODES"]).await?;
    let marks = nodes.split_whitespace().filter_map(|word| word.strip_prefix('[')?.split_once('-'));
    let mut open: Vec<_> = marks
        .map(|(slot, _)| format!("slot {slot} is open; `redis-cli --cluster fix` closes it"))
        .collect();
    let listed = primary.call(&["CLUSTER", "MIGRATION", "STATUS", "ALL"]).await?;
    for entry in items(&listed).unwrap_or_default() {
        if let (Some(slots), Some(state @ ("copying" | "holding" | "cleaning"))) =
            (text(entry, "slots"), text(entry, "state"))
        {
            open.push(format!("slots {slots} are moving ({state})"));
        }
    }
    Ok(open)
}

/// Connects to the primaries that have slots. Fails unless all slots are served, and none is moving.
pub async fn steady_primaries<'a>(
    job: &Job,
    shards: &'a [Shard],
) -> Result<Vec<(&'a Shard, Client)>> {
    let mut primaries = Vec::new();
    for shard in shards.iter().filter(|shard| !shard.ranges.is_empty()) {
        let mut client = job.reach_primary(shard).await?;
        let open = open_moves(&mut client).await?;
        ensure!(open.is_empty(), "{}. Try again when no slot is moving", open.join("; "));
        primaries.push((shard, client));
    }
    let missing = SLOTS - shards.iter().map(Shard::slot_count).sum::<usize>();
    ensure!(missing == 0, "{missing} slots have no owner; assign them first");
    Ok(primaries)
}
