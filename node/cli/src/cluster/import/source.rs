//! One server of the source: checks it, and copies the keys that its stream has named.

use std::mem;

use anyhow::{Context, Result, bail, ensure};
use keelkv_engine::DbId;
use keelkv_persist::dump::read_libraries;
use keelkv_persist::rdb::QuotedKey;
use keelkv_wire::encode_command;
use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};

use super::stream::{DbKey, SharedChanges};
use crate::client::{Client, field};
use crate::cluster::feed::Feed;
use crate::cluster::job::pause;

const KEYS_AT_ONCE: usize = 256;
/// What is asked about each key that has changed.
const READ_COMMANDS: [&str; 2] = ["DUMP", "PEXPIRETIME"];

pub struct Source {
    client: Client,
    /// The database that `client` has selected.
    db: DbId,
    is_replica: bool,
    changes: SharedChanges,
    /// The keys that the latest [`Self::copy_changes`] read.
    last_copied: Vec<DbKey>,
}

impl Source {
    /// Fails if the server cannot be followed, or depends on the cluster of `feed`.
    pub async fn open(mut client: Client, changes: SharedChanges, feed: &mut Feed) -> Result<Self> {
        let (address, info) = (client.address, client.text(&["INFO"]).await?);
        for (target, _) in &mut feed.primaries {
            let target_info = target.text(&["INFO"]).await?;
            ensure!(
                field(&target_info, "master_replid") != field(&info, "master_replid"),
                "{address} is part of the cluster to fill, or a replica of it"
            );
        }
        for command in READ_COMMANDS {
            // Errors about the key itself, such as MOVED, do not matter.
            client.send(&[command, "keelkv-import-probe"]).await?;
            if let OwnedFrame::Error(error) = client.reply().await? {
                ensure!(
                    !error.contains("unknown command") && !error.contains("permissions to run"),
                    "{address} must be version 7.0 or later and allow {command}, but answered {error}"
                );
            }
        }
        let is_replica = field(&info, "role") != Some("master");
        let mut source = Self { client, db: 0, is_replica, changes, last_copied: Vec::new() };
        source.verify_role().await?;
        source.fetch_libraries().await?;
        Ok(source)
    }

    pub fn is_replica(&self) -> bool {
        self.is_replica
    }

    /// Fails if the server may have writes that its stream lacks, or lack writes of its primary.
    pub async fn verify_role(&mut self) -> Result<()> {
        let (address, info) =
            (self.client.address, self.client.text(&["INFO", "replication"]).await?);
        let is_replica = field(&info, "role") != Some("master");
        ensure!(is_replica == self.is_replica, "the role of {address} has changed");
        ensure!(
            !is_replica || field(&info, "master_link_status") == Some("up"),
            "{address} is a replica that has no link to its primary"
        );
        ensure!(
            field(&info, "slave_read_only") != Some("0"),
            "{address} is a writable replica, whose own writes are not replicated; \
             set replica-read-only yes there, or import from its primary"
        );
        Ok(())
    }

    pub async fn fetch_libraries(&mut self) -> Result<Vec<Vec<u8>>> {
        let payload = self.client.call(&["FUNCTION", "DUMP"]).await?;
        read_libraries(payload.as_bytes().unwrap_or_default())
            .with_context(|| format!("cannot read the functions of {}", self.client.address))
    }

    /// Copies every key that had changed when this began. Returns how many it copied.
    pub async fn copy_changes(&mut self, feed: &mut Feed) -> Result<usize> {
        self.wait_for_stream().await?;
        let mut keys = Vec::from_iter(mem::take(&mut self.changes.lock().keys));
        keys.sort_unstable_by_key(|(db, _)| *db);
        for batch in keys.chunk_by(|a, b| a.0 == b.0).flat_map(|keys| keys.chunks(KEYS_AT_ONCE)) {
            self.copy_batch(batch, feed).await?;
        }
        self.last_copied = keys;
        Ok(self.last_copied.len())
    }

    /// Returns a key that has changed again since the latest [`Self::copy_changes`] began.
    ///
    /// If there is none, the cluster equals the source as it was then. Otherwise that copy may
    /// have missed data: a key that was renamed before it was read is under neither name.
    pub async fn find_unstable_key(&mut self) -> Result<Option<Vec<u8>>> {
        self.wait_for_stream().await?;
        let changes = self.changes.lock();
        let found = self.last_copied.iter().find(|key| changes.keys.contains(key));
        Ok(found.map(|(_, key)| key.clone()))
    }

    /// Waits until the stream has been read up to the server's present offset.
    async fn wait_for_stream(&mut self) -> Result<()> {
        let info = self.client.text(&["INFO", "replication"]).await?;
        ensure!(
            field(&info, "master_replid") == Some(&self.changes.lock().replication_id),
            "the replication ID of {} has changed",
            self.client.address
        );
        let head: u64 =
            field(&info, "master_repl_offset").context("INFO has no offset")?.parse()?;
        while self.changes.lock().offset < head {
            pause().await;
        }
        Ok(())
    }

    /// All of `keys` are in one database.
    async fn copy_batch(&mut self, keys: &[DbKey], feed: &mut Feed) -> Result<()> {
        let (db, address) = (keys[0].0, self.client.address);
        if mem::replace(&mut self.db, db) != db {
            feed.check_database(db).await?;
            self.client.call(&["SELECT", &db.to_string()]).await?;
        }
        let mut requests = Vec::new();
        for (_, key) in keys {
            for command in READ_COMMANDS {
                encode_command(&mut requests, &[command.as_bytes(), key]);
            }
        }
        self.client.send_bytes(&requests).await?;
        for (_, key) in keys {
            // A key that changes between the two replies is in the stream again.
            match (self.client.reply().await?, self.client.reply().await?) {
                (OwnedFrame::Error(error), _) | (_, OwnedFrame::Error(error)) => {
                    bail!("cannot read the key {}: {address} answered {error}", QuotedKey(key))
                }
                (OwnedFrame::Null, _) | (_, OwnedFrame::Integer(-2)) => {
                    feed.queue(key).push(db, &[b"DEL", &key[..]]);
                }
                (OwnedFrame::BulkString(payload), OwnedFrame::Integer(expires_at @ -1..)) => {
                    let expires_at = expires_at.max(0).to_string();
                    let restore = [
                        b"RESTORE",
                        &key[..],
                        expires_at.as_bytes(),
                        &payload,
                        b"REPLACE",
                        b"ABSTTL",
                    ];
                    feed.queue(key).push(db, &restore);
                }
                _ => bail!("{address} sent an unexpected reply for the key {}", QuotedKey(key)),
            }
        }
        feed.flush().await
    }
}
