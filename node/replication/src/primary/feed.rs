//! The log as one replica reads it, in bounded memory however far behind the replica is.

use std::io;
use std::pin::pin;
use std::time::Duration;

use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::spool::{CHUNK_BYTES, Spool};
use crate::Reader;
use crate::gather::Gatherer;

/// Beyond this lag, the log's bytes move to the spool.
const MAX_LAG_IN_MEMORY: u64 = 8 << 20;
const LAG_CHECK_PERIOD: Duration = Duration::from_millis(10);

pub struct Feed {
    reader: Reader,
    /// What has been read from the log and not yet sent.
    spool: Option<Spool>,
    max_spool_bytes: u64,
}

impl Feed {
    pub fn new(reader: Reader, max_spool_bytes: u64) -> Self {
        Self { reader, spool: None, max_spool_bytes }
    }

    pub async fn send_for_ever(
        &mut self,
        socket: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let (mut bytes, mut gatherer) = (Vec::new(), Gatherer::default());
        loop {
            bytes.clear();
            if let Some(spool) = &self.spool {
                match spool.pop().await? {
                    Some(spooled) => bytes = spooled,
                    None => self.spool = None,
                }
            } else {
                self.reader.readable_first().await.map_err(io::Error::other)?;
                gatherer.wait(self.reader.log()).await;
                self.reader.read(&mut bytes, CHUNK_BYTES).map_err(io::Error::other)?;
            }
            self.during(async { socket.write_all(&bytes).await.and(socket.flush().await) }).await?;
            if bytes.len() >= CHUNK_BYTES {
                self.spill().await?;
            }
        }
    }

    /// Awaits `work`, and meanwhile keeps the log from piling up in memory.
    pub async fn during<T>(&mut self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let mut work = pin!(work);
        loop {
            match timeout(LAG_CHECK_PERIOD, &mut work).await {
                Ok(result) => return result,
                Err(_) => self.spill().await?,
            }
        }
    }

    async fn spill(&mut self) -> io::Result<()> {
        let mut excess = self.reader.lag().saturating_sub(MAX_LAG_IN_MEMORY) as usize;
        while excess > 0 {
            let mut bytes = Vec::new();
            self.reader.read(&mut bytes, 8 * CHUNK_BYTES).map_err(io::Error::other)?;
            excess = excess.saturating_sub(bytes.len());
            let spool = self.spool.get_or_insert_default().clone();
            if spawn_blocking(move || spool.push(&bytes)).await?? > self.max_spool_bytes {
                return Err(io::Error::other("it is further behind than repl-spool-size"));
            }
        }
        Ok(())
    }
}
