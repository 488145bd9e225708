//! The target's end of a link.

use std::io;
use std::sync::Arc;

use keelkv_engine::{Error, Link, Origin, Round, Session, WINDOW};
use keelkv_wire::{Reply, RequestLimits, Requests, Scanner, SlotId};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::{spawn_blocking, yield_now};

use super::CHECKPOINT;
use crate::Replication;

const READ_BYTES: usize = 256 << 10;

pub(super) async fn flushes(node: &Replication) -> io::Result<u64> {
    let engine = node.engine.clone();
    Ok(spawn_blocking(move || engine.flushes()).await?)
}

impl Replication {
    /// Serves a link until it ends. `fresh` are the slots to empty first.
    pub async fn import(&self, mut link: Link, round: Round, fresh: &[SlotId]) {
        if let Err(error) = self.take_in(&mut link, round, fresh).await {
            tracing::warn!(%error, "Stopped taking in slots");
            let mut reply = Reply::default();
            reply.error(error.to_string());
            link.stream.write_all(&reply.bytes).await.and(link.stream.flush().await).ok();
        }
    }

    async fn take_in(&self, link: &mut Link, round: Round, fresh: &[SlotId]) -> io::Result<()> {
        let flushed_before = flushes(self).await?;
        self.sweep(fresh, round).await?;
        let (mut session, mut scanner) =
            (Session::new(Arc::default(), Origin::Log), Scanner::default());
        let (Link { stream, input }, mut used) = (link, 0);
        loop {
            let (rest, mut requests) = (&input[used..], Requests::with_capacity(WINDOW));
            scanner.scan(rest, RequestLimits::LOG, WINDOW, &mut requests);
            match requests.spans.iter().position(|span| rest[span.bytes.clone()] == *CHECKPOINT) {
                Some(0) => {
                    used += CHECKPOINT.len();
                    self.committed(session.seen).await?;
                    if flushes(self).await? != flushed_before {
                        return Err(io::Error::other("ERR The target was flushed"));
                    }
                    stream.write_all(b"+OK\r\n").await.and(stream.flush().await)?;
                    continue;
                }
                Some(at) => requests.spans.truncate(at),
                None if requests.spans.is_empty() => {
                    requests.error.map_or(Ok(()), |error| Err(io::Error::other(error)))?;
                    input.drain(..std::mem::take(&mut used));
                    input.reserve(READ_BYTES);
                    if stream.read_buf(input).await? == 0 {
                        return Ok(());
                    }
                    continue;
                }
                None => {}
            }
            let run = self.in_batch(&mut session, |batch| {
                match batch.import(round, rest, &requests)?.requests {
                    0 => Err(Error::Stalled),
                    count => Ok(requests.spans[count - 1].bytes.end),
                }
            });
            used += run.await?;
            yield_now().await;
        }
    }
}
