//! Moves a connection's bytes in both directions while it waits for something.
//!
//! Reading goes on while replies are stuck, because a client may send a whole pipeline before it
//! reads any. Buffers are given up when they are empty, so an idle connection has none. The
//! next ones start as large as those grew, since growing copies them.
//!
//! Long strings are not copied. A request that is nearly all one gets a buffer that fits it, which
//! the key can keep, and a reply borrows one from its key.

use std::cell::RefCell;
use std::io;
use std::mem::take;
use std::ops::Range;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use bytes::{BufMut, Bytes};
use keelkv_engine::{Link, MemorySize, Stream};
use keelkv_types::Str;
use keelkv_wire::{Reply, Scanner};
use tokio::io::{AsyncReadExt, AsyncWrite};

pub const READ_BYTES: usize = 16 * 1024;
const MAX_READ_BYTES: usize = 256 * 1024;
/// Up to this much input is copied out of the spare buffer; for more, the connection takes that.
const COPIED_BYTES: usize = 1024;
/// The room that is made for a reply at first.
const REPLY_BYTES: usize = 128;
/// The most room that is made on the strength of earlier traffic.
const MAX_FORESEEN_BYTES: usize = 4 << 20;
/// The most that a fitted buffer holds before its long string, and the room for options after it.
const HEAD_BYTES: usize = 2048;
const TAIL_BYTES: usize = 256;
/// The most by which a long string's allocation exceeds its length: the rest of a fitted buffer,
/// and the allocator's rounding.
const LOAN_OVERHEAD_BYTES: usize = HEAD_BYTES + TAIL_BYTES + (64 << 10);

thread_local! {
    /// What a connection without any input reads into.
    static SPARE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub struct Pump {
    stream: Box<dyn Stream>,
    input: Vec<u8>,
    /// How much of the input has been run.
    consumed: usize,
    /// The client will send nothing more.
    pub at_end: bool,
    pub reply: Reply,
    /// How much of the reply has been written, and how much may be.
    sent: usize,
    released: usize,
    needs_flush: bool,
    /// How full each buffer got last time.
    usual_input: usize,
    usual_output: usize,
    was_full: bool,
    /// The input's buffer, or the last one, is just large enough for a request with a long string.
    is_fitted: bool,
}

impl Pump {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        let reply = Reply { takes_loans: true, ..Reply::default() };
        Self {
            stream,
            input: Vec::new(),
            consumed: 0,
            at_end: false,
            reply,
            sent: 0,
            released: 0,
            needs_flush: false,
            usual_input: 0,
            usual_output: 0,
            was_full: false,
            is_fitted: false,
        }
    }

    /// The input that has not been run, and the place for its replies.
    #[inline]
    pub fn buffers(&mut self) -> (&[u8], &mut Reply) {
        (&self.input[self.consumed..], &mut self.reply)
    }

    /// Takes the input away if it is a long string and little else, until [`Self::put_back`].
    #[inline]
    pub fn take_fitted_input(&mut self) -> Option<Bytes> {
        let is_whole = || {
            self.pending_input()
                > self.input.capacity().saturating_sub(TAIL_BYTES).max(Str::LONG_BYTES)
        };
        (self.is_fitted && self.consumed == 0 && is_whole()).then(|| take(&mut self.input).into())
    }

    pub fn put_back(&mut self, input: Bytes) {
        self.usual_input = input.len();
        self.input = match take(&mut self.consumed) {
            0 => input.into(),
            consumed => input[consumed..].to_vec(),
        };
    }

    /// Makes room for the replies to the input, and returns about how many requests that may hold.
    #[inline]
    pub fn expect_requests(&mut self, most: usize) -> usize {
        let requests = self.pending_input().div_ceil(16).min(most);
        if self.reply.bytes.is_empty() {
            self.reply.bytes.reserve(foreseen(self.usual_output).max(requests * REPLY_BYTES));
        }
        requests
    }

    /// Whether the input is small enough to stay in the processor's cache while others are read.
    #[inline]
    pub fn has_little_input(&self) -> bool {
        self.pending_input() < READ_BYTES
    }

    #[inline]
    pub fn pending_input(&self) -> usize {
        self.input.len() - self.consumed
    }

    #[inline]
    pub fn pending_output(&self) -> usize {
        self.reply.len_bytes() - self.sent
    }

    #[inline]
    pub fn get_memory_size(&self) -> MemorySize {
        let Reply { bytes, loans, .. } = &self.reply;
        MemorySize::from_buffer(self.pending_input(), self.input.capacity())
            + MemorySize::from_buffer(bytes.len() - self.sent, bytes.capacity())
            + loans.as_ref().map_or_default(|loans| MemorySize {
                borrowed_bytes: loans.get_retained_bytes(LOAN_OVERHEAD_BYTES),
                ..MemorySize::from_buffer(0, loans.get_list_bytes())
            })
    }

    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        self.consumed += bytes;
    }

    /// Lets the replies so far go out, and returns how many bytes that adds.
    #[inline]
    pub fn release(&mut self) -> usize {
        let lent = self.reply.loans.as_mut().map_or(0, |loans| loans.take_count());
        let before = std::mem::replace(&mut self.released, self.reply.bytes.len());
        self.released - before + lent
    }

    /// Writes what has been released. Ready once that is all out.
    #[inline]
    pub fn poll_send(&mut self, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.sent < self.released {
            let (stream, Reply { bytes, loans, .. }) =
                (Pin::new(&mut self.stream), &mut self.reply);
            let own = self.sent..self.released;
            let written = match loans {
                None => stream.poll_write(task, &bytes[own])?,
                Some(loans) => stream.poll_write_vectored(task, &loans.slices(bytes, own))?,
            };
            self.sent = match (written, loans) {
                (Poll::Pending, _) => break,
                (Poll::Ready(0), _) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                (Poll::Ready(written), None) => self.sent + written,
                (Poll::Ready(written), Some(loans)) => loans.advance(self.sent, written),
            };
            self.needs_flush = true;
        }
        if self.sent == self.reply.bytes.len() {
            if self.sent > 0 {
                self.usual_output = self.sent;
            }
            (self.reply.bytes, self.reply.loans) = (Vec::new(), None);
            (self.sent, self.released) = (0, 0);
        } else if self.sent > self.reply.bytes.len() / 2 {
            self.reply.bytes.drain(..self.sent);
            self.reply.loans.iter_mut().for_each(|loans| loans.shift(self.sent));
            (self.sent, self.released) = (0, self.released - self.sent);
        }
        if self.needs_flush {
            self.needs_flush = Pin::new(&mut self.stream).poll_flush(task)?.is_pending();
        }
        if self.sent < self.released || self.needs_flush {
            Poll::Pending
        } else {
            Poll::Ready(Ok(()))
        }
    }

    /// Ready with the number of bytes read, which is 0 once, at the end of the input.
    /// `max_bytes` limits a read that could continue far past the current request.
    #[inline]
    pub fn poll_receive(
        &mut self,
        task: &mut Context<'_>,
        scanner: &Scanner,
        max_bytes: usize,
    ) -> Poll<io::Result<usize>> {
        if self.at_end {
            return Poll::Pending;
        }
        let is_long_string = |arg: &Range<usize>| {
            arg.len() >= Str::LONG_BYTES
                && arg.start <= HEAD_BYTES
                && arg.end + "\r\n".len() > self.pending_input()
        };
        let awaited = scanner.awaited_arg(&self.input[self.consumed..]).filter(is_long_string);
        self.drop_consumed();
        let read = if let Some(string) = awaited {
            self.fit_input(string.end + TAIL_BYTES);
            pin!(self.stream.read_buf(&mut self.input)).poll(task)?
        } else if self.input.is_empty() && (self.usual_input < READ_BYTES || self.is_fitted) {
            SPARE.with_borrow_mut(|spare| {
                spare.clear();
                spare.reserve(READ_BYTES);
                let read = pin!(self.stream.read_buf(spare)).poll(task);
                self.input = if spare.len() <= COPIED_BYTES { spare.clone() } else { take(spare) };
                self.is_fitted &= read.is_pending();
                read
            })?
        } else {
            let room = match self.input.len() {
                0 => foreseen(self.usual_input),
                // A full buffer means that more was waiting.
                _ if self.was_full => (2 * self.usual_input).min(MAX_READ_BYTES),
                _ => 0,
            };
            self.is_fitted = false;
            self.input.reserve(room.max(READ_BYTES / 2));
            let mut buffer = (&mut self.input).limit(max_bytes);
            let read = pin!(self.stream.read_buf(&mut buffer)).poll(task)?;
            if self.input.len() < room / 64 && self.consumed == 0 {
                self.input.shrink_to_fit();
            }
            read
        };
        self.was_full = self.input.len() == self.input.capacity();
        self.at_end = read == Poll::Ready(0);
        read.map(Ok)
    }

    /// Frees an input buffer's capacity if most of it is unused, and resets the size of the next.
    #[cold]
    pub fn shrink_input(&mut self) {
        if self.input.capacity() > 2 * self.pending_input().max(READ_BYTES) {
            self.input = self.input[take(&mut self.consumed)..].to_vec();
            self.is_fitted = false;
        }
        self.usual_input = 0;
    }

    /// Grows the buffer to exactly `bytes`, but no faster than the client sends or has sent.
    #[cold]
    fn fit_input(&mut self, bytes: usize) {
        let (left, capacity) = (self.pending_input(), self.input.capacity());
        let has_room = capacity < bytes && capacity - self.input.len() >= READ_BYTES / 2;
        if self.consumed > 0 || (capacity != bytes && !has_room) {
            let earned = (2 * left).max(foreseen(self.usual_input)).max(READ_BYTES);
            let mut fitted = Vec::with_capacity(bytes.min(earned));
            fitted.extend_from_slice(&self.input[take(&mut self.consumed)..]);
            self.input = fitted;
        }
        self.is_fitted = self.input.capacity() == bytes;
    }

    /// Moves the input that has not been run to the front, if that is cheap or makes needed room.
    #[inline]
    fn drop_consumed(&mut self) {
        let (left, room) = (self.pending_input(), self.input.capacity() - self.input.len());
        if self.consumed > 0 && self.consumed >= left && (left < READ_BYTES || room < left) {
            self.usual_input = self.input.len().max(self.usual_input / 2);
            self.input.drain(..take(&mut self.consumed));
        }
    }

    pub fn into_link(mut self) -> Link {
        Link { stream: self.stream, input: self.input.split_off(self.consumed) }
    }
}

fn foreseen(usual_bytes: usize) -> usize {
    (usual_bytes + usual_bytes / 4).min(MAX_FORESEEN_BYTES)
}
