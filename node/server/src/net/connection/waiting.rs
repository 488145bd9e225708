//! A connection's waits, during which its bytes keep moving.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use keelkv_engine::BoxFuture;
use keelkv_wire::Reply;
use tokio::time::{sleep, timeout};

use super::{Connection, HALF_CLOSED_PATIENCE, Need, TURN_BYTES, UNAUTHENTICATED_BYTES, killed};
use crate::net::{listener, patrol};

/// About what an argument takes while its request runs, besides its own bytes.
const ARGUMENT_BYTES: usize = 64;
/// How often a wait past the end of the input checks [`Connection::has_half_close_expired`], and
/// how long it may last when the node is near `maxclients`.
const HALF_CLOSE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

impl Connection {
    /// Called when the input has ended. As in Redis, a blocked or paused client is disconnected at
    /// once, and its remaining requests do not run.
    pub(super) fn should_close_at_end_of_input(&mut self, need: &Need) -> bool {
        match need {
            Need::Input | Need::Answer => true,
            Need::Nothing => false,
            Need::Retry => {
                self.half_closed_since.take_if(|_| self.stalls == 0);
                let since = *self.half_closed_since.get_or_insert_with(Instant::now);
                self.session.client.is_held() || self.has_half_close_expired(since)
            }
        }
    }

    /// A client that has closed its socket cannot be told from one that has only shut down its
    /// sending side and still reads. Such clients must not use up `maxclients` during a stall.
    fn has_half_close_expired(&self, since: Instant) -> bool {
        let is_near_limit = || {
            self.node.engine.clients.count() * 10 >= listener::client_limit(&self.node.config()) * 9
        };
        let elapsed = since.elapsed();
        elapsed >= HALF_CLOSED_PATIENCE || (elapsed >= HALF_CLOSE_CHECK_INTERVAL && is_near_limit())
    }

    /// Returns `None` if `reply` belongs to a blocking command and the input ends first.
    pub(super) async fn wait_for_deferred(
        &mut self,
        reply: BoxFuture<Reply>,
    ) -> io::Result<Option<Reply>> {
        let is_blocking = self.session.client.is_interruptible();
        self.await_with_io(reply, is_blocking).await
    }

    /// `growth_bytes` is for [`Self::wait_for_reader`].
    pub(super) async fn wait_for(&mut self, need: Need, growth_bytes: usize) -> io::Result<()> {
        match need {
            Need::Retry => {
                let engine = self.node.engine.clone();
                self.stalls += 1;
                self.meanwhile(engine.before_retry(self.stalls)).await
            }
            Need::Nothing => {
                let _still_sending = poll_fn(|task| Poll::Ready(self.poll_send(task))).await?;
                self.wait_for_reader(growth_bytes).await?;
                if self.ran_bytes > TURN_BYTES {
                    self.ran_bytes = 0;
                    tokio::task::yield_now().await;
                }
                tokio::task::coop::consume_budget().await;
                Ok(())
            }
            Need::Input | Need::Answer => {
                let event = |deadline: i64| {
                    Duration::from_millis(
                        (deadline - self.node.engine.clock.now()).max(0) as u64 + 1,
                    )
                };
                match self.session.block_deadline().map(event) {
                    Some(limit) => timeout(limit, poll_fn(|task| self.poll_event(task)))
                        .await
                        .unwrap_or(Ok(())),
                    None => poll_fn(|task| self.poll_event(task)).await,
                }
            }
        }
    }

    /// Sends replies. Ready when there is new input, or the client has been rung.
    pub(super) fn poll_event(&mut self, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.session.client.set_delayed(false);
        if self.poll_transfer(task)?.is_ready() {
            return Poll::Ready(Ok(()));
        }
        self.session.client.poll_rung(task).map(Ok)
    }

    /// Sends replies. Ready when there is new input, or its end.
    pub(super) fn poll_transfer(&mut self, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.track_memory(|this| this.poll_send_and_receive(task))
    }

    pub(super) fn poll_send(&mut self, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.track_memory(|this| this.poll_send_throttled(task))
    }

    #[inline]
    fn poll_send_and_receive(&mut self, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        let _still_sending = self.poll_send_throttled(task)?;
        self.session.client.traffic.pending_output.set(self.pump.pending_output());
        let Poll::Ready(read) = self.poll_receive_throttled(task)?.map(|read| read as u64) else {
            self.ran_bytes = 0;
            return Poll::Pending;
        };
        let counters = self.node.engine.stats.local();
        counters.reads.add(1);
        counters.input_bytes.add(read);
        let traffic = &self.session.client.traffic;
        traffic.received.add(read);
        traffic.pending_input.set(self.pump.pending_input());
        let waiting = self.pump.pending_input() + self.session.queued().1;
        patrol::note_buffer(&self.node, waiting);
        if waiting + self.scanner.waiting_args() * ARGUMENT_BYTES
            > self.node.config().client_query_buffer_limit.0
            || (waiting > UNAUTHENTICATED_BYTES && self.session.needs_auth())
        {
            counters.input_limit_disconnections.add(1);
            tracing::warn!(
                client = self.session.client.endpoints.remote,
                "Closing a client that is over client-query-buffer-limit"
            );
            return Poll::Ready(Err(io::ErrorKind::OutOfMemory.into()));
        }
        Poll::Ready(Ok(()))
    }

    /// Awaits `work` while bytes keep moving. Fails if the client is killed or goes away.
    pub(super) async fn meanwhile<T>(&mut self, work: impl Future<Output = T>) -> io::Result<T> {
        self.await_with_io(work, false).await?.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    /// Returns `None` if the input has ended, and either `stops_at_end_of_input` is set or
    /// [`Self::has_half_close_expired`].
    async fn await_with_io<T>(
        &mut self,
        work: impl Future<Output = T>,
        stops_at_end_of_input: bool,
    ) -> io::Result<Option<T>> {
        let mut work = pin!(work);
        let mut half_close = None;
        self.session.client.set_delayed(true);
        poll_fn(|task| {
            if let Poll::Ready(done) = work.as_mut().poll(task) {
                return Poll::Ready(Ok(Some(done)));
            }
            while !self.session.client.is_closed() && self.poll_transfer(task)?.is_ready() {}
            if self.session.client.poll_closed(task).is_ready() {
                return Poll::Ready(Err(killed()));
            }
            if !self.pump.at_end {
                return Poll::Pending;
            }
            if stops_at_end_of_input {
                return Poll::Ready(Ok(None));
            }
            let start_timer = || Box::pin(sleep(HALF_CLOSE_CHECK_INTERVAL));
            let (since, timer) = half_close.get_or_insert_with(|| (Instant::now(), start_timer()));
            while timer.as_mut().poll(task).is_ready() {
                if self.has_half_close_expired(*since) {
                    return Poll::Ready(Ok(None));
                }
                *timer = start_timer();
            }
            Poll::Pending
        })
        .await
    }

    pub(super) async fn send_the_rest(&mut self) -> io::Result<()> {
        self.throttle.cancel_wait();
        self.session.client.set_delayed(false);
        poll_fn(|task| match self.session.client.poll_closed(task) {
            Poll::Ready(()) => Poll::Ready(Err(killed())),
            Poll::Pending => self.poll_send(task),
        })
        .await
    }
}
