//! `keelkv cluster backup` and `restore`.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use super::feed::{self, Feed};
use super::job::Job;
use super::rebalance::steady_primaries;
use super::status::Shard;
use super::verify::{Contents, verify_distinct_keys, verify_libraries};
use crate::client::Client;
use crate::local_path::ensure_local_path;

const MANIFEST: &str = "manifest.json";
const FORMAT: &str = "keelkv-backup-1";
/// The longest that writes wait, should this tool die in the middle.
const PAUSE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: String,
    taken_at: String,
    shards: Vec<Part>,
}

#[derive(Serialize, Deserialize)]
struct Part {
    file: PathBuf,
    slots: Vec<(u16, u16)>,
    keys: u64,
}

#[derive(clap::Args)]
pub struct Backup {
    /// Any node, as HOST:PORT
    address: String,
    /// Where to add a dated backup
    folder: PathBuf,
    /// Afterwards, delete all but this many of the latest backups there
    #[arg(long, value_name = "N")]
    keep: Option<std::num::NonZero<usize>>,
    /// Only say what would happen
    #[arg(long)]
    dry_run: bool,
}

pub async fn backup(options: Backup, job: &mut Job) -> Result<()> {
    ensure_local_path(&options.folder)?;
    let shards = job.shards(&options.address).await?;
    let primaries = steady_primaries(job, &shards).await?;
    let taken_at = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let folder = options.folder.join(taken_at.replace(':', "-"));
    let earlier = generations(&options.folder);
    job.say(format!("Save {} shards in {}", primaries.len(), folder.display()));
    job.note("folder", folder.to_string_lossy());
    if !options.dry_run {
        let partial = folder.with_added_extension("partial");
        let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(&partial);
        created.with_context(|| format!("cannot create {}", partial.display()))?;
        let saved = save(job, &options.address, primaries, &partial, taken_at).await;
        let keys = saved
            .inspect_err(|_| drop(fs::remove_dir_all(&partial)))
            .context("no backup was made")?;
        fs::rename(&partial, &folder)?;
        File::open(&options.folder)?.sync_all()?;
        job.say(format!("Saved {keys} keys."));
        job.note("keys", keys);
    }
    for old in earlier.iter().rev().skip(options.keep.map_or(usize::MAX, |keep| keep.get() - 1)) {
        job.say(format!("Delete {}", old.display()));
        if !options.dry_run {
            fs::remove_dir_all(old)?;
        }
    }
    Ok(())
}

/// The complete backups in a folder that still have their dated names, oldest first.
fn generations(folder: &Path) -> Vec<PathBuf> {
    let is_dated = |path: &PathBuf| {
        read_manifest(path)
            .is_ok_and(|manifest| path.ends_with(manifest.taken_at.replace(':', "-")))
    };
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<_> = paths.filter(is_dated).collect();
    found.sort();
    found
}

fn read_manifest(folder: &Path) -> Result<Manifest> {
    let path = folder.join(MANIFEST);
    let read = || {
        anyhow::Ok(serde_json::from_str::<Manifest>(
            fs::read_to_string(&path)?.trim_start_matches('\u{feff}'),
        )?)
    };
    let manifest = read().with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        manifest.format == FORMAT,
        "{} has the unknown format {}",
        path.display(),
        manifest.format
    );
    Ok(manifest)
}

async fn save(
    job: &Job,
    seed: &str,
    mut primaries: Vec<(&Shard, Client)>,
    folder: &Path,
    taken_at: String,
) -> Result<u64> {
    let mut links = Vec::new();
    for (shard, _) in &primaries {
        let mut link = job.reach_primary(shard).await?;
        link.call(&["REPLCONF", "rdb-only", "1"]).await?;
        links.push(link);
    }
    // With every shard's writes paused, their snapshots show one moment.
    let started = Instant::now();
    let begin = async {
        for (_, client) in &mut primaries {
            client.call(&["CLIENT", "PAUSE", &PAUSE.as_millis().to_string(), "WRITE"]).await?;
        }
        for link in &mut links {
            feed::request_snapshot(link).await?;
        }
        anyhow::Ok(())
    };
    let begun = tokio::time::timeout(PAUSE, begin).await;
    let in_time = started.elapsed() < PAUSE * 9 / 10;
    for (_, client) in &mut primaries {
        client.call(&["CLIENT", "UNPAUSE"]).await.ok();
    }
    ensure!(in_time, "the snapshots did not begin within {PAUSE:?}; try again");
    begun??;
    for (shard, client) in &mut primaries {
        let now = super::status::shards(client).await?;
        let is_same =
            now.iter().any(|now| (now.reign, &now.ranges) == (shard.reign, &shard.ranges));
        ensure!(is_same, "a shard failed over or its slots moved meanwhile; try again");
    }
    steady_primaries(job, &job.shards(seed).await?).await?;

    let mut downloads = JoinSet::new();
    for (index, (mut link, (shard, _))) in links.into_iter().zip(&primaries).enumerate() {
        let (file, slots) = (
            PathBuf::from(format!("shard-{index}.rdb")),
            shard.ranges.iter().map(|range| (*range.start(), *range.end())).collect(),
        );
        let path = folder.join(&file);
        downloads.spawn(async move {
            let mut out = File::create_new(&path)?;
            feed::receive_snapshot(&mut link, &mut out).await?;
            let verify = move || out.sync_all().map(|()| Contents::read_path(&path));
            let keys = tokio::task::spawn_blocking(verify).await???.key_count();
            anyhow::Ok(Part { file, slots, keys })
        });
    }
    let mut manifest = Manifest { format: FORMAT.into(), taken_at, shards: Vec::new() };
    job.progress(0, primaries.len() as u64, "shards");
    while let Some(part) = downloads.join_next().await {
        manifest.shards.push(part??);
        job.progress(manifest.shards.len() as u64, primaries.len() as u64, "shards");
    }
    manifest.shards.sort_by_key(|part| part.slots[0]);
    let mut out = File::create_new(folder.join(MANIFEST))?;
    out.write_all(&serde_json::to_vec_pretty(&manifest)?).and_then(|()| out.sync_all())?;
    File::open(folder)?.sync_all()?;
    Ok(manifest.shards.iter().map(|part| part.keys).sum())
}

#[derive(clap::Args)]
pub struct Restore {
    /// Any node, as HOST:PORT
    address: String,
    /// A backup, a folder of backups for its latest, or RDB files
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    /// Delete the cluster's keys first
    #[arg(long)]
    replace: bool,
    /// Only check the files, and say what would happen
    #[arg(long)]
    dry_run: bool,
}

pub async fn restore(options: Restore, job: &mut Job) -> Result<()> {
    options.paths.iter().try_for_each(|path| ensure_local_path(path))?;
    let parts = verify_parts(&options.paths)?;
    let mut feed = Feed::open(job, &options.address).await?;
    feed.count_keys_to_delete(options.replace).await?;
    feed.check_database(parts.iter().map(|(_, contents)| contents.last_db).max().unwrap_or(0))
        .await?;
    for (part, contents) in &parts {
        for warning in contents.preamble.omissions.warnings() {
            job.say(format!("{}: {warning}", part.file.display()));
        }
        // A conflict with one of the cluster's own libraries must show before its keys are deleted.
        if !options.dry_run {
            feed.add_libraries(&contents.preamble.libraries).await?;
        }
    }
    feed.make_room(job, options.replace, options.dry_run).await?;
    let (total, mut done) = (parts.iter().map(|(part, _)| part.keys).sum(), 0);
    job.note("keys", total);
    for (Part { file, slots, keys }, _) in parts {
        job.say(format!("Load {keys} keys from {}", file.display()));
        if !options.dry_run {
            let wanted = |slot| slots.iter().any(|&(first, last)| (first..=last).contains(&slot));
            let advance = |keys| {
                done += keys;
                job.progress(done, total, "keys");
            };
            feed.load(File::open(&file)?, wanted, advance)
                .await
                .context("run this again with --replace")?;
        }
    }
    if options.dry_run { Ok(()) } else { feed.ensure_no_evictions().await }
}

/// Finds the RDB files that `paths` stand for, and fails unless all of them can be loaded.
fn verify_parts(paths: &[PathBuf]) -> Result<Vec<(Part, Contents)>> {
    let mut parts = Vec::new();
    if let Some(path) = paths.iter().find(|path| path.is_dir()) {
        ensure!(
            paths.len() == 1,
            "a backup is a whole cluster's data, so give {} alone",
            path.display()
        );
        let directory = generations(path).pop().unwrap_or_else(|| path.clone());
        for part in read_manifest(&directory)?.shards {
            let file = directory.join(&part.file);
            let contents = Contents::read_path(&file)?;
            ensure!(
                contents.key_count() == part.keys,
                "{} is not the file that was saved",
                file.display()
            );
            parts.push((Part { file, ..part }, contents));
        }
    } else {
        for path in paths {
            let contents = Contents::read_path(path)?;
            let (keys, slots) = (contents.key_count(), vec![(0, u16::MAX)]);
            parts.push((Part { file: path.clone(), slots, keys }, contents));
        }
        let files = parts.iter().map(|(part, contents)| (part.file.as_path(), contents));
        verify_distinct_keys(&Vec::from_iter(files))?;
    }
    for (part, contents) in &parts {
        verify_libraries(&contents.preamble.libraries)
            .with_context(|| format!("cannot use {}", part.file.display()))?;
    }
    Ok(parts)
}
