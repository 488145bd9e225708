//! The one log: the latest writes in memory, for the AOF and the replicas to read.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Poll, Waker};
use std::{iter, mem};

use crossbeam_utils::CachePadded;
use keelkv_engine::{DbId, Journal, Offset, Records, Term};
use keelkv_wire::encode_command;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use crate::pieces::{HANDED_BYTES, PIECE_BYTES, Pieces};
use crate::{Commit, History, Id, Point, Position, boot_millis};

/// About the most that a reader copies while writers wait.
const READ_BYTES: usize = 32 << 10;

/// The log was replaced, or the reader was cut off.
#[derive(Debug, thiserror::Error)]
#[error("the log no longer continues from here")]
pub struct Gone;

pub struct Log {
    tail: CachePadded<Mutex<Tail>>,
    /// Whether the latest write had a reader or a backlog to be kept for.
    was_kept: AtomicBool,
    pub commit: Commit,
}

#[derive(Default)]
struct Tail {
    history: History,
    pieces: Pieces,
    db: DbId,
    /// The next write names its database even if that is selected, for a reader that starts here.
    must_select: bool,
    /// How much is kept that every reader has read.
    backlog_bytes: u64,
    cursors: Vec<Cursor>,
    next_reader: u64,
}

struct Cursor {
    reader: u64,
    offset: Offset,
    waker: Option<Waker>,
    /// It may be woken alone, and then wakes the others.
    goes_first: bool,
}

impl Default for Log {
    fn default() -> Self {
        let tail =
            Tail { history: History::new(Id::random(), 0), must_select: true, ..Tail::default() };
        Self { tail: Mutex::new(tail).into(), was_kept: false.into(), commit: Commit::default() }
    }
}

impl Journal for Log {
    fn append(&self, records: &mut Records, last: &[u8]) -> Offset {
        let (mut short, mut last) = (&records.bytes[..], last);
        let mut handed = SmallVec::<Vec<u8>, 2>::new();
        if self.was_kept.load(Relaxed) && short.len() + last.len() >= HANDED_BYTES {
            if short.len() > PIECE_BYTES || short.len() < records.bytes.capacity() / 8 * 7 {
                handed.extend(short.chunks(PIECE_BYTES).map(Vec::from));
            } else {
                handed.push(mem::take(&mut records.bytes));
            }
            handed.extend(last.chunks(PIECE_BYTES).map(Vec::from));
            (short, last) = (&[], &[]);
        }
        let mut tail = self.tail.lock();
        if let Some(db) = records.first_db.filter(|&db| tail.must_select || db != tail.db) {
            let mut select = Vec::new();
            encode_command(&mut select, &["SELECT", &db.to_string()]);
            tail.copy(&select);
            tail.must_select = false;
        }
        tail.db = records.last_db;
        tail.copy(short);
        tail.copy(last);
        handed.into_iter().for_each(|piece| tail.pieces.adopt(piece));
        self.announce(tail)
    }

    fn head(&self) -> Offset {
        self.tail.lock().pieces.head()
    }

    fn unread_bytes(&self) -> usize {
        let tail = self.tail.lock();
        tail.pieces.memory_bytes().saturating_sub(tail.backlog_bytes as usize)
    }

    fn end_term(&self, term: Term) {
        self.commit.update(|ledger| ledger.end_term(term, boot_millis()));
    }
}

impl Log {
    pub fn point(&self) -> Point {
        self.tail.lock().point()
    }

    pub fn position(&self) -> Position {
        let tail = self.tail.lock();
        Position { reign: tail.history.reign, offset: tail.pieces.head() }
    }

    /// Returns the log's id and its head, which is never inside a command or a transaction.
    pub(crate) fn get_end(&self) -> (Id, Offset) {
        let tail = self.tail.lock();
        (tail.history.id, tail.pieces.head())
    }

    /// The offset from which the log is still in memory.
    pub fn start(&self) -> Offset {
        self.tail.lock().pieces.start()
    }

    pub fn memory_bytes(&self) -> usize {
        self.tail.lock().pieces.memory_bytes()
    }

    pub fn set_backlog_bytes(&self, bytes: u64) {
        let mut tail = self.tail.lock();
        tail.backlog_bytes = bytes;
        trim(tail);
    }

    /// A reader of what comes next. At a snapshot's barrier, the point is the snapshot's.
    pub fn read_from_head(self: &Arc<Self>) -> (Point, Reader) {
        let mut tail = self.tail.lock();
        tail.must_select = true;
        let head = tail.pieces.head();
        (tail.point(), self.reader(&mut tail, head))
    }

    /// A reader for a copy that has the log `id` up to `offset`, if the rest is still here.
    pub fn read_after(self: &Arc<Self>, id: Id, offset: Offset) -> Option<Reader> {
        let mut tail = self.tail.lock();
        let possible =
            tail.history.continues(id, offset, tail.pieces.head()) && offset >= tail.pieces.start();
        possible.then(|| self.reader(&mut tail, offset))
    }

    /// Makes this the log that goes on from a snapshot. Every reader is cut off.
    pub fn restart_at(&self, point: Point) {
        let mut tail = self.tail.lock();
        tail.cursors.drain(..).filter_map(|cursor| cursor.waker).for_each(Waker::wake);
        (tail.history, tail.pieces) = (point.history, Pieces::starting_at(point.offset));
        (tail.db, tail.must_select) = (point.db, true);
    }

    /// Gives the log a new name and a reign record, as this node starts to write it.
    pub fn begin_reign(&self, reign: u64) {
        let id = Id::random();
        self.append_reign(reign, id, &History::reign_record(reign, id));
    }

    pub(crate) fn append_reign(&self, reign: u64, id: Id, record: &[u8]) {
        let mut tail = self.tail.lock();
        let head = tail.pieces.head();
        tail.history.rename(id, head);
        (tail.history.reign, tail.must_select) = (reign, true);
        tail.copy(record);
        self.announce(tail);
    }

    pub fn rename(&self, id: Id) {
        let mut tail = self.tail.lock();
        let head = tail.pieces.head();
        tail.history.rename(id, head);
    }

    /// Appends a command that touches no key.
    pub fn append_note(&self, command: &[u8]) -> Offset {
        let mut tail = self.tail.lock();
        tail.copy(command);
        self.announce(tail)
    }

    /// Ends an append, and returns the head.
    fn announce(&self, mut tail: MutexGuard<'_, Tail>) -> Offset {
        if self.was_kept.load(Relaxed) != tail.is_kept() {
            self.was_kept.store(tail.is_kept(), Relaxed);
        }
        let mut first = tail.cursors.iter_mut().filter(|cursor| cursor.goes_first);
        let readers = match first.find_map(|cursor| cursor.waker.take()) {
            Some(first) => SmallVec::from_iter([first]),
            None => tail.take_wakers(),
        };
        let head = tail.pieces.head();
        trim(tail);
        readers.into_iter().for_each(Waker::wake);
        head
    }

    fn reader(self: &Arc<Self>, tail: &mut Tail, offset: Offset) -> Reader {
        tail.next_reader += 1;
        tail.cursors.push(Cursor {
            reader: tail.next_reader,
            offset,
            waker: None,
            goes_first: false,
        });
        Reader { log: self.clone(), id: tail.next_reader, offset }
    }
}

impl Tail {
    fn point(&self) -> Point {
        Point { history: self.history.clone(), offset: self.pieces.head(), db: self.db }
    }

    fn is_kept(&self) -> bool {
        !self.cursors.is_empty() || self.backlog_bytes != 0
    }

    fn copy(&mut self, bytes: &[u8]) {
        if self.is_kept() {
            bytes.chunks(PIECE_BYTES).for_each(|piece| self.pieces.copy(piece));
        } else {
            self.pieces = Pieces::starting_at(self.pieces.head() + bytes.len() as Offset);
        }
    }

    /// Of the readers that wait, and have something to read.
    fn take_wakers(&mut self) -> SmallVec<Waker, 4> {
        let head = self.pieces.head();
        let behind = self.cursors.iter_mut().filter(|cursor| cursor.offset < head);
        behind.filter_map(|cursor| cursor.waker.take()).collect()
    }

    fn cursor(&mut self, reader: u64) -> Result<&mut Cursor, Gone> {
        self.cursors.iter_mut().find(|cursor| cursor.reader == reader).ok_or(Gone)
    }
}

/// Unlocks the log, and then frees what no reader and no backlog needs.
fn trim(mut tail: MutexGuard<'_, Tail>) {
    let backlog_start = tail.pieces.head().saturating_sub(tail.backlog_bytes);
    let needed = tail.cursors.iter().map(|cursor| cursor.offset).fold(backlog_start, Offset::min);
    let _unneeded: SmallVec<_, 4> = iter::from_fn(|| tail.pieces.pop_before(needed)).collect();
    drop(tail);
}

/// The log keeps everything that a reader has not read, so its owner bounds [`Reader::lag`].
pub struct Reader {
    log: Arc<Log>,
    id: u64,
    offset: Offset,
}

impl Reader {
    /// The end of what has been read.
    pub fn offset(&self) -> Offset {
        self.offset
    }

    pub(crate) fn log(&self) -> &Log {
        &self.log
    }

    pub fn lag(&self) -> u64 {
        self.log.head().saturating_sub(self.offset)
    }

    /// Appends what the log has to `out`, until that holds about `max_bytes`.
    pub fn read(&mut self, out: &mut Vec<u8>, max_bytes: usize) -> Result<(), Gone> {
        self.read_until(out, max_bytes, Offset::MAX)
    }

    /// As [`Self::read`], but not past the offset `end`.
    pub(crate) fn read_until(
        &mut self,
        out: &mut Vec<u8>,
        max_bytes: usize,
        end: Offset,
    ) -> Result<(), Gone> {
        while out.len() < max_bytes {
            let (mut tail, before) = (self.log.tail.lock(), out.len());
            tail.cursor(self.id)?;
            let limit = end.saturating_sub(self.offset).min(READ_BYTES as Offset) as usize;
            for piece in tail.pieces.from(self.offset) {
                let room = limit - (out.len() - before);
                out.extend_from_slice(&piece[..piece.len().min(room)]);
                if piece.len() >= room {
                    break;
                }
            }
            self.offset += (out.len() - before) as Offset;
            tail.cursor(self.id)?.offset = self.offset;
            let is_at_end = self.offset >= end.min(tail.pieces.head());
            trim(tail);
            if is_at_end {
                break;
            }
        }
        Ok(())
    }

    /// Waits until there is something to read.
    pub async fn readable(&self) -> Result<(), Gone> {
        self.wait(false).await
    }

    /// The same, ahead of the other readers, which wait until this returns or the reader is dropped.
    /// Two tasks that are woken at once also wake another worker, and that takes longer than either.
    pub(crate) async fn readable_first(&self) -> Result<(), Gone> {
        self.wait(true).await
    }

    async fn wait(&self, goes_first: bool) -> Result<(), Gone> {
        poll_fn(|task| {
            let mut tail = self.log.tail.lock();
            let head = tail.pieces.head();
            let cursor = tail.cursor(self.id)?;
            if cursor.offset < head {
                cursor.waker = None;
                let others = tail.take_wakers();
                drop(tail);
                others.into_iter().for_each(Waker::wake);
                return Poll::Ready(Ok(()));
            }
            (cursor.waker, cursor.goes_first) = (Some(task.waker().clone()), goes_first);
            Poll::Pending
        })
        .await
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let mut tail = self.log.tail.lock();
        tail.cursors.retain(|cursor| cursor.reader != self.id);
        let others = tail.take_wakers();
        trim(tail);
        others.into_iter().for_each(Waker::wake);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readers_get_every_byte_at_their_own_pace() {
        let mut rng = fastrand::Rng::with_seed(1);
        let log = Arc::new(Log::default());
        let mut readers = [(); 2].map(|()| (log.read_from_head().1, Vec::new()));
        let mut written = Vec::new();
        for _ in 0..200 {
            let mut bytes = || {
                let lengths = [0, rng.usize(..100), HANDED_BYTES, 20_000, PIECE_BYTES + 1];
                vec![rng.u8(..); lengths[rng.usize(..lengths.len())]]
            };
            let (mut records, last) = (Records::default(), bytes());
            records.bytes = bytes();
            written.extend([&records.bytes[..], &last].concat());
            assert_eq!(log.append(&mut records, &last), written.len() as Offset);
            let (reader, out) = &mut readers[rng.usize(..2)];
            reader.read(out, out.len() + rng.usize(..300_000)).unwrap();
        }
        for (reader, out) in &mut readers {
            reader.read(out, usize::MAX).unwrap();
            assert!(*out == written);
        }
        assert!(log.memory_bytes() <= PIECE_BYTES);
    }

    #[test]
    fn a_reader_that_goes_first_wakes_the_others_even_if_it_is_dropped() {
        use std::pin::pin;
        use std::task::{Context, Wake};

        #[derive(Default)]
        struct Flag(AtomicBool);
        impl Wake for Flag {
            fn wake(self: Arc<Self>) {
                self.0.store(true, Relaxed);
            }
        }
        for is_dropped in [false, true] {
            let log = Arc::new(Log::default());
            let [first, other] = [(); 2].map(|()| log.read_from_head().1);
            let flags = [(); 2].map(|()| Arc::new(Flag::default()));
            let poll = |reader: &Reader, at: usize| {
                let waker = Waker::from(flags[at].clone());
                pin!(reader.wait(at == 0)).poll(&mut Context::from_waker(&waker)).is_ready()
            };
            let woken = || flags.each_ref().map(|flag| flag.0.load(Relaxed));
            assert!(!poll(&first, 0) && !poll(&other, 1));
            log.append_note(b"x");
            assert_eq!(woken(), [true, false]);
            if is_dropped {
                drop(first);
            } else {
                assert!(poll(&first, 0));
            }
            assert_eq!(woken(), [true, true]);
        }
    }

    #[test]
    fn only_a_prefix_within_the_backlog_can_continue() {
        let log = Arc::new(Log::default());
        log.set_backlog_bytes(100);
        let old = log.point().history.id;
        let fork = log.append_note(&vec![0; 3 * PIECE_BYTES]);
        log.begin_reign(7);
        let Point { history, offset: head, .. } = log.point();
        assert!(log.read_after(old, fork).is_some() && log.read_after(history.id, head).is_some());
        for (id, offset) in
            [(old, fork + 1), (old, 0), (history.id, head + 1), (Id::random(), fork)]
        {
            assert!(log.read_after(id, offset).is_none());
        }
    }
}
