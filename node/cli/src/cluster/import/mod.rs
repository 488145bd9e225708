//! `keelkv cluster import`: follows a live Redis or Valkey until the user cuts over.
//!
//! The replication stream says only which keys have changed, and those are then read again. Running
//! its commands instead would go wrong where they span slots, or where a key has expired here
//! before the command that extends its life arrives.

mod source;
mod stream;
mod topology;

use std::collections::BTreeSet;
use std::fs::File;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use keelkv_engine::Clock;
use keelkv_persist::rdb::QuotedKey;
use keelkv_server::Node;
use keelkv_server::config::Config;
use keelkv_wire::SlotId;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinSet, spawn_blocking};

use self::source::Source;
use self::stream::{SharedChanges, follow_stream};
use self::topology::{SourceShard, find_shards};
use super::access::{Access, SourceAccess};
use super::feed::{self, Feed};
use super::job::{Job, pause};
use super::verify::{Contents, verify_libraries};

/// After this many rounds of a cut-over in which keys kept changing, the user is told.
const CUT_OVER_ROUNDS: usize = 20;

#[derive(clap::Args)]
pub struct Options {
    /// Any node of the cluster to fill, as HOST:PORT
    address: String,
    /// A standalone Redis or Valkey, or any node of a cluster of them, as HOST:PORT
    #[arg(long)]
    from: String,
    /// Cut over as soon as the data is copied, without waiting to be told
    #[arg(long)]
    once: bool,
    /// Delete the cluster's keys first
    #[arg(long)]
    replace: bool,
    /// Only check the source's data, and say what would happen
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    access: SourceAccess,
}

/// The tasks that read the sources' streams. Each ends only with an error.
type Followers = JoinSet<Result<()>>;

pub async fn run(options: Options, job: &mut Job) -> Result<()> {
    let access = Access::from(options.access);
    let shards = find_shards(&access, &options.from).await?;
    let mut feed = Feed::open(job, &options.address).await?;
    let (mut sources, mut streams) = (Vec::new(), Vec::new());
    for shard in &shards {
        let (mut client, changes) =
            (access.connect(&shard.address).await?, SharedChanges::default());
        for (db, _) in feed::key_counts(&mut client).await? {
            feed.check_database(db).await?;
        }
        sources.push(Source::open(client, changes.clone(), &mut feed).await?);
        streams.push((shard.address.clone(), changes));
    }
    feed.count_keys_to_delete(options.replace).await?;
    let addresses: Vec<_> = shards.iter().map(|shard| shard.address.as_str()).collect();
    job.say(format!("Follow {}", addresses.join(", ")));
    if sources.iter().any(Source::is_replica) {
        job.say(
            "The source is a replica. Before you cut over, let it catch up with its primary."
                .into(),
        );
    }

    // With --once too, SIGUSR1 must not end the process.
    let signals = (!options.dry_run).then(cut_over_signal).transpose()?;
    let cut_over = signals.filter(|_| !options.once);
    let engine = Node::new(Config::default(), Clock::System).engine.clone();
    let (mut followers, mut pending) = (Followers::new(), Vec::new());
    for (address, changes) in streams {
        let (saved, snapshot) = oneshot::channel();
        let follow = follow_stream(access.connect(&address).await?, engine.clone(), changes, saved);
        followers.spawn(async move {
            follow.await.with_context(|| format!("cannot follow {address} any more"))
        });
        pending.push(snapshot);
    }
    let verify = verify_snapshots(job, &mut feed, &shards, pending);
    let snapshots =
        run_while_following(&mut followers, verify).await.context("the cluster is unchanged")?;
    feed.make_room(job, options.replace, options.dry_run).await?;
    if options.dry_run {
        return Ok(());
    }

    let copy = async {
        let mut key_count = 0;
        for (shard, snapshot) in shards.iter().zip(snapshots) {
            let advance = |keys| {
                key_count += keys;
                job.show(&format!("Copied {key_count} keys"));
            };
            feed.load(snapshot, |slot| shard.owns_slot(slot), advance).await?;
        }
        job.say(format!("Copied {key_count} keys. To cut over, stop the writers, and then press Enter or send SIGUSR1."));
        let unstable_key = copy_until_cut_over(job, &mut feed, &mut sources, cut_over).await?;
        ensure!(
            find_shards(&access, &options.from).await? == shards,
            "the source's primaries have changed, or its slots have moved"
        );
        let mut libraries = BTreeSet::new();
        for source in &mut sources {
            source.verify_role().await?;
            libraries.extend(source.fetch_libraries().await?);
        }
        feed.replace_libraries(&libraries).await?;
        feed.ensure_no_evictions().await.map(|()| unstable_key)
    };
    let unstable_key = run_while_following(&mut followers, copy)
        .await
        .context("the import is incomplete; run it again with --replace")?;
    job.say(match unstable_key {
        None => "Cut over: the cluster has every write that the source had by then.".into(),
        Some(key) => format!(
            "Stopped while the source is being written to. Keys that were changing, such as {}, may be stale or missing.",
            QuotedKey(&key)
        ),
    });
    Ok(())
}

/// Runs `work`, but fails as soon as one of `followers` does.
async fn run_while_following<T>(
    followers: &mut Followers,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        Some(ended) = followers.join_next() => Err(ended?.expect_err("a stream has no end")),
        result = work => result,
    }
}

/// Waits for the snapshot of each of `shards`, and returns them if the cluster can load them all.
async fn verify_snapshots(
    job: &mut Job,
    feed: &mut Feed,
    shards: &[SourceShard],
    pending: Vec<oneshot::Receiver<File>>,
) -> Result<Vec<File>> {
    let (mut snapshots, mut libraries, mut errors) = (Vec::new(), BTreeSet::new(), Vec::new());
    for (shard, snapshot) in shards.iter().zip(pending) {
        let address = &shard.address;
        job.show(&format!("Checking the data of {address}"));
        let file = snapshot.await?;
        // This thread keeps reading the streams, or the source would disconnect it.
        let (contents, file) = spawn_blocking(move || (Contents::read(&file), file)).await?;
        let contents = match contents {
            Ok(contents) => contents,
            Err(error) => {
                errors.push(format!("cannot use the data of {address}: {error:#}"));
                continue;
            }
        };
        feed.check_database(contents.last_db).await?;
        for warning in contents.preamble.omissions.warnings() {
            job.say(format!("{address}: {warning}"));
        }
        let counts = contents.key_counts.iter().enumerate();
        let unowned = counts.filter(|&(slot, _)| !shard.owns_slot(slot as SlotId));
        if let count @ 1.. = unowned.map(|(_, count)| count).sum::<u64>() {
            job.say(format!("Skip {count} keys of {address} in slots that it does not own"));
        }
        libraries.extend(contents.preamble.libraries);
        snapshots.push(file);
    }
    ensure!(errors.is_empty(), errors.join("; "));
    verify_libraries(&Vec::from_iter(libraries)).context("cannot use the source's functions")?;
    Ok(snapshots)
}

/// Copies changes until `cut_over` is signalled, and then until a round during which none of its
/// keys changed. Without `cut_over` it may stop before that, and returns a key that was changing.
async fn copy_until_cut_over(
    job: &mut Job,
    feed: &mut Feed,
    sources: &mut [Source],
    cut_over: Option<mpsc::Receiver<()>>,
) -> Result<Option<Vec<u8>>> {
    let mut failed_rounds = 0;
    loop {
        let is_cutting_over = cut_over.as_ref().is_none_or(|signals| !signals.is_empty());
        let (started, mut key_count, mut unstable_key) = (Instant::now(), 0, None);
        for source in sources.iter_mut() {
            key_count += source.copy_changes(feed).await?;
            if is_cutting_over && unstable_key.is_none() {
                unstable_key = source.find_unstable_key().await?;
            }
        }
        job.show(&format!("Lag: {key_count} keys, {} ms", started.elapsed().as_millis()));
        if is_cutting_over {
            let Some(key) = unstable_key else { return Ok(None) };
            failed_rounds += 1;
            match (failed_rounds, &cut_over) {
                (CUT_OVER_ROUNDS, None) => return Ok(Some(key)),
                (CUT_OVER_ROUNDS, Some(_)) => job.say(format!(
                    "Waiting for the writers to stop: the key {} is still changing.",
                    QuotedKey(&key)
                )),
                _ => {}
            }
        }
        pause().await;
    }
}

fn cut_over_signal() -> Result<mpsc::Receiver<()>> {
    let ((typed, told), mut signals) = (mpsc::channel(1), signal(SignalKind::user_defined1())?);
    let signalled = typed.clone();
    tokio::spawn(async move { signalled.send(signals.recv().await?).await.ok() });
    std::thread::spawn(move || {
        std::io::stdin().lines().next()?.ok().and_then(|_| typed.blocking_send(()).ok())
    });
    Ok(told)
}
