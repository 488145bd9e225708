//! Takes RDB files from servers, and puts their keys into a cluster.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Seek, Write};

use anyhow::{Context, Result, bail, ensure};
use keelkv_engine::{DbId, Origin};
use keelkv_persist::dump::libraries_payload;
use keelkv_persist::rdb::{Splitter, VALKEY_RELEASE};
use keelkv_replication::moves::Commands;
use keelkv_types::Limits;
use keelkv_wire::{SLOTS, SlotId, key_slot};
use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};

use super::job::Job;
use super::rebalance::steady_primaries;
use super::verify::convert_database;
use crate::client::{Client, field};

const MARK_BYTES: usize = 40;

/// The databases that have keys, with how many.
pub async fn key_counts(client: &mut Client) -> Result<Vec<(DbId, i64)>> {
    let info = client.text(&["INFO", "keyspace"]).await?;
    let count = |line: &str| {
        let (db, rest) = line.split_once(":keys=")?;
        Some((db.parse().ok()?, rest.split(',').next()?.parse().ok()?))
    };
    let counts = info.lines().filter_map(|line| line.strip_prefix("db")).map(count);
    counts.collect::<Option<_>>().context("INFO keyspace has an unknown form")
}

pub async fn key_count(client: &mut Client) -> Result<i64> {
    Ok(key_counts(client).await?.iter().map(|(_, keys)| keys).sum())
}

pub async fn copy_functions(from: &mut Client, to: &mut Client) -> Result<()> {
    let dump = from.call(&["FUNCTION", "DUMP"]).await?;
    to.call(&[b"FUNCTION", b"RESTORE".as_slice(), dump.as_bytes().unwrap_or_default(), b"FLUSH"])
        .await
        .map(drop)
}

/// Asks for a snapshot as a replica does. Returns its replication ID and offset once the server has
/// fixed those.
pub async fn request_snapshot(server: &mut Client) -> Result<(String, u64)> {
    // Redis answers this with an error.
    server.send(&["REPLCONF", "version", VALKEY_RELEASE]).await?;
    server.reply().await?;
    server.call(&["REPLCONF", "capa", "eof", "capa", "psync2"]).await?;
    server.send(&["PSYNC", "?", "-1"]).await?;
    let answer = server.line().await?;
    let position = answer.strip_prefix("+FULLRESYNC ").and_then(|rest| {
        let mut words = rest.split(' ');
        Some((words.next()?.to_owned(), words.next()?.parse().ok()?))
    });
    position.with_context(|| format!("PSYNC was answered with {answer}"))
}

/// Writes the snapshot that was requested to `file`, and returns its size.
pub async fn receive_snapshot(server: &mut Client, file: &mut File) -> Result<u64> {
    let header = server.line().await?;
    let (length, mark) = match header.strip_prefix("$EOF:") {
        Some(mark) if mark.len() == MARK_BYTES => (u64::MAX, mark.as_bytes()),
        _ => (
            header
                .strip_prefix('$')
                .and_then(|length| length.parse().ok())
                .with_context(|| format!("no snapshot came, but {header}"))?,
            &[][..],
        ),
    };
    let mut written = 0;
    loop {
        let input = &mut server.input;
        let is_marked = !mark.is_empty() && input.ends_with(mark);
        // The last bytes stay, since they may be the start of the mark.
        let count = (input.len().saturating_sub(mark.len()) as u64).min(length - written);
        file.write_all(input.drain(..count as usize).as_slice())?;
        written += count;
        if is_marked || written == length {
            input.drain(..mark.len());
            return Ok(written);
        }
        server.read_more().await?;
    }
}

/// Pipelines commands to the primaries of their slots.
pub struct Feed {
    /// Each with the commands that wait for it.
    pub primaries: Vec<(Client, Commands)>,
    owners: Vec<usize>,
    /// The primaries' total of evicted keys before loading began.
    initial_evictions: u64,
}

impl Feed {
    pub async fn open(job: &Job, seed: &str) -> Result<Self> {
        let (shards, mut feed) = (
            job.shards(seed).await?,
            Self { primaries: Vec::new(), owners: vec![0; SLOTS], initial_evictions: 0 },
        );
        for (shard, client) in steady_primaries(job, &shards).await? {
            shard
                .ranges
                .iter()
                .cloned()
                .flatten()
                .for_each(|slot| feed.owners[usize::from(slot)] = feed.primaries.len());
            feed.primaries.push((client, Commands::default()));
        }
        Ok(feed)
    }

    /// Fails unless every primary has this database.
    pub async fn check_database(&mut self, db: DbId) -> Result<()> {
        for (client, _) in &mut self.primaries {
            client.call(&["SELECT", &db.to_string()]).await.with_context(|| {
                let wanted = u32::from(db) + 1;
                format!("there are keys in database {db}; start the nodes with cluster-databases {wanted}")
            })?;
        }
        Ok(())
    }

    /// Returns how many keys the cluster has. Fails if it has any, unless `replace` is set.
    pub async fn count_keys_to_delete(&mut self, replace: bool) -> Result<i64> {
        let mut keys = 0;
        for (client, _) in &mut self.primaries {
            keys += key_count(client).await?;
        }
        ensure!(replace || keys == 0, "the cluster has {keys} keys; --replace deletes them first");
        Ok(keys)
    }

    /// Fails if the cluster has keys, unless they are to be deleted.
    pub async fn make_room(&mut self, job: &mut Job, replace: bool, dry_run: bool) -> Result<()> {
        let keys = self.count_keys_to_delete(replace).await?;
        if keys > 0 {
            job.say(format!("Delete the cluster's {keys} keys"));
            for (client, _) in self.primaries.iter_mut().filter(|_| !dry_run) {
                client.call(&["FLUSHALL"]).await?;
            }
        }
        self.initial_evictions = self.count_evictions().await?;
        Ok(())
    }

    /// Fails if the cluster has evicted a key since [`Self::make_room`].
    pub async fn ensure_no_evictions(&mut self) -> Result<()> {
        let count = self.count_evictions().await?.saturating_sub(self.initial_evictions);
        ensure!(count == 0, "the cluster evicted {count} keys meanwhile; raise its maxmemory");
        Ok(())
    }

    async fn count_evictions(&mut self) -> Result<u64> {
        let mut total = 0;
        for (client, _) in &mut self.primaries {
            let info = client.text(&["INFO", "stats"]).await?;
            total +=
                field(&info, "evicted_keys").context("INFO has no evicted_keys")?.parse::<u64>()?;
        }
        Ok(total)
    }

    /// Adds function libraries to every primary, replacing those with the same names.
    pub async fn add_libraries(&mut self, sources: &[Vec<u8>]) -> Result<()> {
        if sources.is_empty() {
            return Ok(());
        }
        self.restore_libraries(&libraries_payload(sources), "REPLACE").await
    }

    /// Makes these the only function libraries of every primary.
    pub async fn replace_libraries(&mut self, sources: &BTreeSet<Vec<u8>>) -> Result<()> {
        self.restore_libraries(&libraries_payload(sources), "FLUSH").await
    }

    async fn restore_libraries(&mut self, payload: &[u8], policy: &str) -> Result<()> {
        for (client, _) in &mut self.primaries {
            client.call(&[b"FUNCTION", b"RESTORE".as_slice(), payload, policy.as_bytes()]).await?;
        }
        Ok(())
    }

    /// Where to add commands for this key.
    pub fn queue(&mut self, key: &[u8]) -> &mut Commands {
        &mut self.primaries[self.owners[usize::from(key_slot(key))]].1
    }

    /// Returns once every command is acknowledged.
    pub async fn flush(&mut self) -> Result<()> {
        for (client, commands) in &mut self.primaries {
            commands.push(0, &["PING"]);
            client.send_bytes(&commands.take()).await?;
        }
        for (client, _) in &mut self.primaries {
            loop {
                match client.reply().await? {
                    OwnedFrame::Error(error) => bail!(
                        "{} answered {error}. The cluster has only a part of the data",
                        client.address
                    ),
                    OwnedFrame::SimpleString(text) if text == b"PONG" => break,
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Loads an RDB file's keys in the slots that are `wanted`. `advance` is
    /// given the number of keys read, again and again.
    pub async fn load(
        &mut self,
        mut file: File,
        wanted: impl Fn(SlotId) -> bool,
        mut advance: impl FnMut(u64),
    ) -> Result<()> {
        file.rewind()?;
        let mut splitter = Splitter::new(file)?;
        while let Some(block) = splitter.next_block()? {
            let mut keys = 0;
            block.items(&Limits::default(), |db, item| {
                keys += 1;
                if wanted(key_slot(item.key())) {
                    self.queue(item.key()).item(convert_database(db)?, &item, Origin::Client);
                }
                Ok(())
            })?;
            self.flush().await?;
            advance(keys);
        }
        Ok(())
    }
}
