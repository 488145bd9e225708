//! Answers SYNC and PSYNC, and then serves the replica until its link ends.

use std::future::poll_fn;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use keelkv_engine::{Client, Journal, Link, Offset, Stream};
use keelkv_wire::{RequestLimits, Requests, Scanner};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::{Notify, oneshot, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::feed::Feed;
use super::followers::Follower;
use super::spool::{CHUNK_BYTES, Spool};
use crate::handshake::{Claim, NEEDS_FULL_RESYNC};
use crate::image::write_libraries;
use crate::{Duty, Id, LinkState, Reader, Replication, write_image};

/// What a replica has said of itself with REPLCONF.
#[derive(Clone, Debug, Default)]
pub struct Greeting {
    pub host: Option<String>,
    pub port: u16,
    /// It takes an RDB that ends with a mark instead of starting with its length.
    pub takes_end_mark: bool,
    pub takes_new_name: bool,
    pub acknowledges_at_once: bool,
    /// It wants the RDB and nothing after it.
    pub rdb_only: bool,
    /// It wants only the functions in the RDB.
    pub without_keys: bool,
    pub claim: Option<Claim>,
}

#[derive(Clone, Copy, Debug)]
pub enum SyncRequest {
    /// The old command, whose sender gets no offsets and acknowledges nothing.
    Sync,
    /// With the log that the replica has, if it named one.
    Psync { has: Option<(Id, Offset)>, takeover: bool },
}

type Socket = WriteHalf<Box<dyn Stream>>;

impl Replication {
    /// Fails with the error reply for a replica that cannot be served now.
    pub fn check_sync(
        &self,
        greeting: &Greeting,
        request: SyncRequest,
    ) -> Result<(), &'static str> {
        let leads = matches!(self.duty(), Duty::Lead { .. });
        if let SyncRequest::Psync { has, takeover: true } = request {
            return match has {
                _ if leads || self.engine.is_cluster() => {
                    Err("ERR PSYNC FAILOVER can't be sent to a master.")
                }
                Some((id, _)) if id == self.log.point().history.id => Ok(()),
                _ => Err("ERR PSYNC FAILOVER replid must match my replid."),
            };
        }
        let own_id = self.member.lock().map(|member| member.node);
        match greeting.claim {
            Some(claim) if own_id != Some(claim.primary) => Err("ERR This is another node"),
            Some(claim) if self.reign() != Some(claim.reign) => {
                Err("TRYAGAIN This node is not the primary in that epoch")
            }
            None if !leads && self.link().state != LinkState::Streaming => {
                Err("NOMASTERLINK Can't SYNC while not connected with my master")
            }
            _ => Ok(()),
        }
    }

    pub async fn serve_replica(
        self: Arc<Self>,
        link: Link,
        client: Arc<Client>,
        greeting: Greeting,
        request: SyncRequest,
    ) {
        if let SyncRequest::Psync { takeover: true, .. } = request {
            tracing::info!("Becoming the primary, as the old one asks");
            self.in_force(self.direct(Duty::STANDALONE)).await;
        }
        self.keep_backlog();
        let follower = self.followers.add(client.clone(), greeting);
        let (input, mut output) = tokio::io::split(link.stream);
        let acknowledged = Notify::new();
        let result = tokio::select! {
            result = self.send(&mut output, &follower, request, &acknowledged) => result,
            result = self.receive(input, link.input, &follower, request, &acknowledged) => result,
            () = poll_fn(|task| client.poll_closed(task)) => Ok(()),
        };
        if let Err(error) = result {
            tracing::info!(replica = client.endpoints.remote, %error, "The link to a replica ended");
        }
        self.followers.remove(&follower);
        self.announce_change();
    }

    async fn send(
        self: &Arc<Self>,
        socket: &mut Socket,
        follower: &Follower,
        request: SyncRequest,
        acknowledged: &Notify,
    ) -> io::Result<()> {
        let (greeting, replica) = (&follower.greeting, &follower.client.endpoints.remote);
        // A change of duty from here on disconnects this follower; one before has to be noticed.
        if let Some(claim) = greeting.claim {
            if self.reign() != Some(claim.reign) {
                return Ok(());
            }
            self.log.commit.update(|ledger| ledger.acknowledge(claim.member, 0));
        }
        let has = match request {
            SyncRequest::Psync { has, .. } => has,
            SyncRequest::Sync => None,
        };
        let mut feed =
            if let Some(reader) = has.and_then(|(id, offset)| self.log.read_after(id, offset)) {
                tracing::info!(replica, missing_bytes = reader.lag(), "A replica continues");
                self.followers.counts.lock().partial_accepted += 1;
                let name = if greeting.takes_new_name {
                    format!(" {}", self.log.point().history.id)
                } else {
                    String::new()
                };
                socket.write_all(format!("+CONTINUE{name}\r\n").as_bytes()).await?;
                self.feed(reader)
            } else if greeting.claim.is_some_and(|claim| !claim.may_discard) {
                socket.write_all(format!("-{NEEDS_FULL_RESYNC}\r\n").as_bytes()).await?;
                return socket.flush().await;
            } else {
                tracing::info!(replica, "A replica needs a full resync");
                self.followers.counts.lock().full += 1;
                self.followers.counts.lock().partial_refused += u64::from(has.is_some());
                let mut feed = self.send_image(socket, greeting, request).await?;
                if greeting.rdb_only {
                    return Ok(());
                }
                // A replica looks for the end mark at the end of what it has read, so nothing may follow yet.
                if greeting.takes_end_mark {
                    feed.during(async {
                        acknowledged.notified().await;
                        Ok(())
                    })
                    .await?;
                }
                feed
            };
        socket.flush().await?;
        follower.go_online();
        self.announce_change();
        feed.send_for_ever(socket).await
    }

    fn feed(&self, reader: Reader) -> Feed {
        Feed::new(reader, self.settings().max_spool_bytes)
    }

    /// The snapshot goes through a spool, so that a slow replica does not hold up writers.
    async fn send_image(
        self: &Arc<Self>,
        socket: &mut Socket,
        greeting: &Greeting,
        request: SyncRequest,
    ) -> io::Result<Feed> {
        let (spool, (started, start), (written, mut progress)) =
            (Spool::default(), oneshot::channel(), watch::channel(0));
        let (this, out) = (self.clone(), SpoolWriter { spool: spool.clone(), written });
        let write = if greeting.without_keys { write_libraries } else { write_image };
        let writer = spawn_blocking(move || {
            let mut out = BufWriter::with_capacity(CHUNK_BYTES, out);
            write(&this.engine, &this.log, &mut out, |point, reader| {
                drop(started.send((point, reader)))
            })?;
            out.flush()
        });
        let (point, reader) = start.await.map_err(io::Error::other)?;
        let (mut feed, patience) = (self.feed(reader), self.settings().timeout);
        let transfer = async {
            if let SyncRequest::Psync { .. } = request {
                socket
                    .write_all(
                        format!("+FULLRESYNC {} {}\r\n", point.history.id, point.offset).as_bytes(),
                    )
                    .await?;
            }
            let end_mark =
                if greeting.takes_end_mark { Id::random().to_string() } else { String::new() };
            if greeting.takes_end_mark {
                socket.write_all(format!("$EOF:{end_mark}\r\n").as_bytes()).await?;
            } else {
                while timeout(Duration::from_secs(1), progress.wait_for(|_| false)).await.is_err() {
                    socket.write_all(b"\n").await.and(socket.flush().await)?;
                }
                let length = *progress.borrow();
                socket.write_all(format!("${length}\r\n").as_bytes()).await?;
            }
            let mut finished = false;
            loop {
                match spool.pop().await? {
                    Some(bytes) => timeout(patience, socket.write_all(&bytes)).await??,
                    None if finished => break,
                    None => finished = progress.changed().await.is_err(),
                }
            }
            writer.await??;
            socket.write_all(end_mark.as_bytes()).await?;
            socket.flush().await
        };
        feed.during(transfer).await?;
        Ok(feed)
    }

    /// Reads the replica's acknowledgements.
    async fn receive(
        &self,
        mut socket: ReadHalf<Box<dyn Stream>>,
        mut input: Vec<u8>,
        follower: &Follower,
        request: SyncRequest,
        acknowledged: &Notify,
    ) -> io::Result<()> {
        const LIMITS: RequestLimits = RequestLimits { max_bulk_bytes: 1024, authenticated: false };
        let mut scanner = Scanner::default();
        loop {
            let mut requests = Requests::default();
            scanner.scan(&input, LIMITS, usize::MAX, &mut requests);
            if let Some(error) = requests.error {
                return Err(io::Error::other(error));
            }
            let mut acknowledgements = requests
                .spans
                .iter()
                .filter_map(|span| parse_ack(&requests.args[span.args.clone()]));
            if let Some((offset, synced)) = acknowledgements.next_back() {
                self.acknowledge(follower, offset, synced);
                acknowledged.notify_one();
            }
            let used = requests.spans.last().map_or(0, |span| span.bytes.end);
            input.drain(..used);
            input.reserve(1024);
            let patience = self.settings().timeout;
            match timeout(patience, socket.read_buf(&mut input)).await {
                Ok(Ok(0)) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(read) => drop(read?),
                Err(_) => {
                    let progress = *follower.progress.lock();
                    let expected = progress.online && matches!(request, SyncRequest::Psync { .. });
                    if expected && progress.heard_at.elapsed() >= patience {
                        return Err(io::ErrorKind::TimedOut.into());
                    }
                }
            }
        }
    }

    fn acknowledge(&self, follower: &Follower, offset: Offset, synced: Option<Offset>) {
        let offset = offset.min(self.log.head());
        let first = {
            let mut progress = follower.progress.lock();
            (progress.synced, progress.heard_at) = (synced, Instant::now());
            std::mem::replace(&mut progress.acknowledged, offset) == 0
        };
        self.log.commit.update(|ledger| {
            // A link that was closed belongs to an earlier reign, or to an earlier process.
            if let Some(claim) = follower.greeting.claim.filter(|_| !follower.client.is_closed()) {
                ledger.acknowledge(claim.member, offset);
            }
        });
        if first {
            self.announce_change();
        }
    }
}

/// `REPLCONF ACK offset [FACK offset]`.
fn parse_ack(request: &[&[u8]]) -> Option<(Offset, Option<Offset>)> {
    let number = |index: usize| str::from_utf8(request.get(index)?).ok()?.parse().ok();
    let is_ack = request.first()?.eq_ignore_ascii_case(b"REPLCONF")
        && request.get(1)?.eq_ignore_ascii_case(b"ACK");
    is_ack.then_some((number(2)?, number(4)))
}

struct SpoolWriter {
    spool: Spool,
    /// The bytes written so far. Dropping it says that there will be no more.
    written: watch::Sender<u64>,
}

impl Write for SpoolWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.written.is_closed() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let bytes = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.spool.push(bytes)?;
        self.written.send_modify(|written| *written += bytes.len() as u64);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
