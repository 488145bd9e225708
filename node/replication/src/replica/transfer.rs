//! A full resync. The data stays as it is until the whole RDB is on this node's disk.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, mem};

use keelkv_engine::{Conditions, Offset};
use tokio::fs::File;
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{Follow, Socket, refused};
use crate::{Duty, History, Id, Ledger, Point};

impl Follow {
    pub(super) async fn resync(
        &self,
        socket: &mut Socket,
        id: Id,
        offset: Offset,
    ) -> io::Result<()> {
        let storage = self.node.storage.get().expect("duties start after the storage").clone();
        let path = storage.incoming_path();
        let received = receive(socket, &path).await;
        let bytes = received.inspect_err(|_| drop(std::fs::remove_file(&path)))?;
        tracing::info!(bytes, "Received the primary's data; loading it");

        let (node, replacing) = (self.node.clone(), self.replacing.clone().lock_owned().await);
        let keeps_unrelated = matches!(self.node.duty(), Duty::Follow { has_shard_data: true, .. });
        let mut load = spawn_blocking(move || {
            let _replacing = replacing;
            // The start-up that is about to end would clear the condition in the middle of this load.
            while node.engine.conditions().contains(Conditions::LOADING) {
                std::thread::sleep(Duration::from_millis(1));
            }
            node.followers.disconnect_all();
            node.log.commit.update(Ledger::forget);
            node.engine.set_condition(Conditions::LOADING, true);
            let point = Point { history: History::new(id, 0), offset, db: 0 };
            let loaded = storage.replace_with_incoming(point, keeps_unrelated);
            node.engine.set_condition(Conditions::LOADING, false);
            loaded
        });
        loop {
            match timeout(Duration::from_secs(1), &mut load).await {
                Ok(loaded) => {
                    return loaded?.inspect_err(|_| self.has_unusable_data.store(true, Relaxed));
                }
                // A failure shows again on the next read, when the load is over.
                Err(_) => drop(socket.send_bytes(b"\n").await),
            }
        }
    }
}

/// Reads `$length` or `$EOF:mark` and the RDB after it, and returns the RDB's length.
async fn receive(socket: &mut Socket, path: &Path) -> io::Result<u64> {
    let header = socket.line().await?;
    let (length, mark) = match header.strip_prefix("$EOF:") {
        Some(mark) if mark.len() == 40 => (u64::MAX, mark.as_bytes()),
        _ => (
            header
                .strip_prefix('$')
                .and_then(|length| length.parse().ok())
                .ok_or_else(|| refused("PSYNC", &header))?,
            &[][..],
        ),
    };
    let mut file = File::create(path).await?;
    let mut written = 0;
    loop {
        let marked = !mark.is_empty() && socket.input.ends_with(mark);
        // The last bytes stay in the input, since they may be the start of the mark.
        let count = (socket.input.len().saturating_sub(mark.len()) as u64).min(length - written);
        let rest = socket.input.split_off(count as usize);
        file.write_all(&mem::replace(&mut socket.input, rest)).await?;
        written += count;
        if marked || written == length {
            socket.input.drain(..mark.len());
            file.flush().await?;
            return Ok(written);
        }
        timeout(socket.patience, socket.read()).await??;
    }
}
