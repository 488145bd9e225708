//! The source's end of a link: a snapshot of some slots, and then the log's writes to them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use keelkv_engine::{DbId, Journal, Origin, Round, WINDOW};
use keelkv_types::Item;
use keelkv_wire::{RequestLimits, Requests, SLOTS, Scanner, SlotId, key_slot};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{spawn_blocking, yield_now};
use tokio::time::timeout;

use super::{CHECKPOINT, Commands, LINK_COMMAND};
use crate::image::Rescued;
use crate::replica::Socket;
use crate::{Id, Point, Reader, Replication};

const CHUNK_BYTES: usize = 256 << 10;
/// The most memory for writes that wait behind the snapshot.
const MAX_BACKLOG_BYTES: usize = 1 << 30;
/// How long a target may make no progress.
const PATIENCE: Duration = Duration::from_secs(10);
/// Requests are held once a round of catching up is this small, or after this many rounds.
const CAUGHT_UP_BYTES: usize = 64 << 10;
const MAX_CATCH_UPS: usize = 16;

/// An open link.
pub struct Outlet(Socket);

impl Outlet {
    pub async fn open(
        node: &Replication,
        address: &str,
        pass: Id,
        round: Round,
    ) -> io::Result<Self> {
        let mut socket = Socket::connect(address, &node.settings()).await?;
        socket.patience = PATIENCE;
        let [command, subcommand] = LINK_COMMAND;
        socket.demand(&[command, subcommand, &pass.to_string(), &round.to_string()]).await?;
        Ok(Self(socket))
    }

    /// Has the target delete its copies of our keys in a held slot, and commit that.
    pub async fn delete_copies(&mut self, node: &Replication, slot: SlotId) -> io::Result<()> {
        self.for_each_item(node, slot, |out, db, item| out.push(db, &[b"DEL", item.key()])).await
    }

    /// Has the target store and commit our keys in a held slot. A key goes whole, so that it does no
    /// harm if an earlier attempt is still arriving.
    pub async fn store_copies(&mut self, node: &Replication, slot: SlotId) -> io::Result<()> {
        let store = |out: &mut Commands, db, item: &Item| {
            out.whole(db, item, Origin::Log, &[b"REPLACE"]);
        };
        self.for_each_item(node, slot, store).await
    }

    async fn for_each_item(
        &mut self,
        node: &Replication,
        slot: SlotId,
        encode: impl Fn(&mut Commands, DbId, &Item),
    ) -> io::Result<()> {
        let mut cursor = Some((0, 0));
        while let Some(from) = cursor {
            let mut out = Commands::default();
            cursor = node.scan_slot(slot, from, |db, item| encode(&mut out, db, item)).await?;
            self.send(&out.take()).await?;
        }
        self.checkpoint().await
    }

    async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        for chunk in bytes.chunks(CHUNK_BYTES) {
            if let Err(error) = timeout(PATIENCE, self.0.send_bytes(chunk)).await? {
                // A target that gives up says why.
                return Err(self.0.line().await.map_or(error, |answer| refusal(&answer)));
            }
        }
        Ok(())
    }

    async fn checkpoint(&mut self) -> io::Result<()> {
        self.send(CHECKPOINT).await?;
        let answer = self.0.line().await?;
        if answer == "+OK" { Ok(()) } else { Err(refusal(&answer)) }
    }
}

fn refusal(answer: &str) -> io::Error {
    io::Error::other(format!("the target answered: {}", answer.trim_start_matches('-')))
}

/// Slots whose target has their snapshot, and follows their writes.
pub struct Export {
    node: Arc<Replication>,
    outlet: Outlet,
    covered: Arc<[bool]>,
    reader: Reader,
    flushes: u64,
    scanner: Scanner,
    /// Read from the log, and not yet a whole command.
    unread: Vec<u8>,
    /// The database that the log has selected there.
    db: DbId,
    backlog: Commands,
}

impl Export {
    /// Returns once the target lacks only the last moment's writes.
    pub async fn copy(
        node: Arc<Replication>,
        outlet: Outlet,
        slots: &[SlotId],
    ) -> io::Result<Self> {
        let mut covered = vec![false; SLOTS];
        slots.iter().for_each(|&slot| covered[usize::from(slot)] = true);
        let covered: Arc<[bool]> = covered.into();
        let ((began, start), (chunks, mut snapshot)) = (oneshot::channel(), mpsc::channel(4));
        let (walker, walked) = (node.clone(), covered.clone());
        let walk = spawn_blocking(move || walk(&walker, &walked, began, &chunks));
        let ((Point { db, .. }, reader), flushes) = start.await.map_err(io::Error::other)?;
        let (scanner, unread, backlog) = Default::default();
        let mut export =
            Self { node, outlet, covered, reader, flushes, scanner, unread, db, backlog };
        while let Some(chunk) = snapshot.recv().await {
            for piece in chunk.chunks(CHUNK_BYTES) {
                export.outlet.send(piece).await?;
                export.read_log().await?;
            }
        }
        walk.await?;
        export.outlet.checkpoint().await?;
        for _ in 0..MAX_CATCH_UPS {
            if export.catch_up().await? < CAUGHT_UP_BYTES {
                break;
            }
        }
        Ok(export)
    }

    /// Call while the slots are held. Afterwards the target's in-sync copies have all their data.
    pub async fn drain(&mut self) -> io::Result<()> {
        self.catch_up().await?;
        if super::import::flushes(&self.node).await? != self.flushes {
            return Err(io::Error::other("the source was flushed"));
        }
        Ok(())
    }

    /// Returns how many bytes the target lacked.
    async fn catch_up(&mut self) -> io::Result<usize> {
        self.read_log().await?;
        let backlog = self.backlog.take();
        self.outlet.send(&backlog).await?;
        self.outlet.checkpoint().await.map(|()| backlog.len())
    }

    /// Moves the slots' writes so far to the backlog. Nobody sees the target's keys before they are
    /// complete, so transactions need not stay whole.
    async fn read_log(&mut self) -> io::Result<()> {
        let head = self.node.log.head();
        while self.reader.offset() < head {
            let wanted = self.unread.len() + CHUNK_BYTES;
            self.reader.read(&mut self.unread, wanted).map_err(io::Error::other)?;
            self.sift()?;
            if self.backlog.len_bytes() > MAX_BACKLOG_BYTES {
                return Err(io::Error::other(
                    "the slots are written to faster than they can be copied",
                ));
            }
            yield_now().await;
        }
        Ok(())
    }

    fn sift(&mut self) -> io::Result<()> {
        let mut used = 0;
        loop {
            let (input, mut requests) = (&self.unread[used..], Requests::with_capacity(WINDOW));
            self.scanner.scan(input, RequestLimits::LOG, WINDOW, &mut requests);
            let Some(last) = requests.spans.last() else {
                requests.error.map_or(Ok(()), |error| Err(io::Error::other(error)))?;
                break;
            };
            for span in &requests.spans {
                let (request, mut is_covered) = (&requests.args[span.args.clone()], false);
                let command = self.node.engine.commands.find(request);
                let command =
                    command.ok_or_else(|| io::Error::other("the log has an unknown command"))?;
                if let ("select", [_, number]) = (command.spec.name, request) {
                    self.db = String::from_utf8_lossy(number).parse().map_err(io::Error::other)?;
                }
                command.spec.for_each_key(request, |index, _| {
                    is_covered |= self.covered[usize::from(key_slot(request[index]))];
                });
                if is_covered {
                    self.backlog.in_database(self.db).extend_from_slice(&input[span.bytes.clone()]);
                }
            }
            used += last.bytes.end;
        }
        self.unread.drain(..used);
        Ok(())
    }
}

/// Sends the snapshot's commands, until they end or nobody takes them.
fn walk(
    node: &Replication,
    covered: &[bool],
    began: oneshot::Sender<((Point, Reader), u64)>,
    chunks: &mpsc::Sender<Vec<u8>>,
) {
    let (engine, rescued) = (&node.engine, Arc::new(Rescued::new(Commands::default())));
    let (flushes, covers) = (engine.flushes(), |slot| covered[usize::from(slot)]);
    let (mut snapshot, start) = loop {
        match engine.snapshot(rescued.clone(), covers, || node.log.read_from_head()) {
            Some(started) => break started,
            None if chunks.is_closed() => return,
            None => std::thread::sleep(Duration::from_millis(5)),
        }
    };
    let (mut more, mut out) = (began.send((start, flushes)).is_ok(), Commands::default());
    // A shard that has just been added has none of them yet.
    for source in engine.libraries().map(|libraries| libraries.sources()).unwrap_or_default() {
        out.push(0, &[b"FUNCTION".as_slice(), b"LOAD", &source]);
    }
    let mut send_if_full = |out: &mut Commands| {
        if out.len_bytes() >= CHUNK_BYTES {
            chunks.blocking_send(out.take()).ok();
        }
    };
    while more && !chunks.is_closed() {
        let big = snapshot.step(|db, item| {
            out.item(db, item, Origin::Log);
            out.len_bytes() < CHUNK_BYTES
        });
        more = big.is_some();
        let (small, kept) = rescued.take();
        if !small.is_empty() {
            chunks.blocking_send(small).ok();
        }
        for (db, item) in big.into_iter().flatten().chain(kept) {
            out.item_in_steps(db, &item, Origin::Log, &mut send_if_full);
        }
        send_if_full(&mut out);
    }
    chunks.blocking_send(out.take()).ok();
    rescued.close();
}
