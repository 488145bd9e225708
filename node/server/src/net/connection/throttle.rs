//! Slows clients down while they are short of memory under `maxmemory-clients auto`.
//!
//! The node has one permit, which connections get in FIFO order. Under memory pressure only its
//! holder receives more of a large request, and under higher pressure only its holder runs
//! requests. The holder's buffers are exempt from the clients' limit, so it can always finish.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use keelkv_engine::{BoxFuture, Mode};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Sleep, sleep, timeout};

use super::{Connection, killed};
use crate::net::pump::READ_BYTES;

/// Input is throttled while clients use more than their limit divided by this.
const INPUT_DIVISOR: usize = 4;
/// Running requests is throttled while clients use more than their limit divided by this.
const RUN_DIVISOR: usize = 2;
/// No limit is so low that clients that use less than this are throttled.
const MIN_PRESSURE_BYTES: usize = 4 << 20;
/// A holder with no request in progress releases the permit once its buffers are this small.
const IDLE_BUFFER_BYTES: usize = 4 * READ_BYTES;
const TIME_SLICE: Duration = Duration::from_secs(2);
/// A holder that transfers less than this in a [`TIME_SLICE`] has stalled.
const MIN_PROGRESS_BYTES: usize = 1 << 20;
/// How often a connection that waits for the permit checks whether the pressure has ended.
const RECHECK_INTERVAL: Duration = Duration::from_millis(10);
/// The holder may be running a script that only another client's request can end.
const RUN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) enum Throttle {
    #[default]
    Idle,
    Waiting(Box<Waiter>),
    Holding(Box<Holder>),
    /// The time slice has ended. The connection queues again only after it has received more.
    Expired,
}

pub(super) struct Waiter {
    permit: BoxFuture<Option<OwnedSemaphorePermit>>,
    recheck_timer: Pin<Box<Sleep>>,
}

pub(super) struct Holder {
    _permit: OwnedSemaphorePermit,
    slice_timer: Pin<Box<Sleep>>,
    transferred_bytes: usize,
}

impl Throttle {
    fn from_permit(permit: OwnedSemaphorePermit) -> Self {
        let slice_timer = Box::pin(sleep(TIME_SLICE));
        Self::Holding(Box::new(Holder { _permit: permit, slice_timer, transferred_bytes: 0 }))
    }

    #[inline]
    pub(super) fn has_permit(&self) -> bool {
        matches!(self, Self::Holding(_))
    }

    pub(super) fn cancel_wait(&mut self) {
        if matches!(self, Self::Waiting(_)) {
            *self = Self::Idle;
        }
    }

    fn record_progress(&mut self, bytes: usize) {
        if let Self::Holding(holder) = self {
            holder.transferred_bytes += bytes;
        }
    }
}

impl Connection {
    /// Whether clients' memory plus `extra_bytes` exceeds their limit divided by `divisor`.
    #[inline]
    fn exceeds_limit_share(&self, extra_bytes: usize, divisor: usize) -> bool {
        let engine = &self.node.engine;
        let total = engine.clients.account.get_total();
        let used_bytes = total.used_bytes + extra_bytes;
        used_bytes + total.borrowed_bytes > MIN_PRESSURE_BYTES
            && engine.get_client_budget().is_some_and(|budget| {
                used_bytes + budget.retained_bytes > budget.limit_bytes / divisor
            })
    }

    /// A client that has not logged in has small limits of its own, and must not delay others.
    fn can_hold_permit(&self) -> bool {
        !self.session.mode.contains(Mode::NO_EVICT) && !self.session.needs_auth()
    }

    /// Returns how much of `buffer_bytes` does not count towards the clients' limit. A reply that
    /// would cause pressure takes the permit if that is free.
    #[inline]
    pub(super) fn claim_exempt_bytes(&mut self, buffer_bytes: usize) -> usize {
        if buffer_bytes > MIN_PRESSURE_BYTES
            && matches!(self.throttle, Throttle::Idle)
            && self.pump.pending_output() > MIN_PRESSURE_BYTES
            && let Some(budget) = self.node.engine.get_client_budget()
            && buffer_bytes > budget.limit_bytes / RUN_DIVISOR
            && let Ok(permit) = self.node.buffer_permit.clone().try_acquire_owned()
        {
            self.throttle = Throttle::from_permit(permit);
        }
        if !self.throttle.has_permit() {
            return 0;
        }
        self.node
            .engine
            .get_client_budget()
            .map_or(0, |budget| buffer_bytes.min(budget.exempt_bytes))
    }

    /// Returns whether the connection holds the permit. If not, `task` is woken to check again.
    fn poll_permit(&mut self, task: &mut Context<'_>) -> bool {
        if matches!(self.throttle, Throttle::Idle) {
            let semaphore = self.node.buffer_permit.clone();
            self.throttle = Throttle::Waiting(Box::new(Waiter {
                permit: Box::pin(async { semaphore.acquire_owned().await.ok() }),
                recheck_timer: Box::pin(sleep(RECHECK_INTERVAL)),
            }));
        }
        if let Throttle::Waiting(waiter) = &mut self.throttle {
            if let Poll::Ready(permit) = waiter.permit.as_mut().poll(task) {
                self.throttle = permit.map_or_default(Throttle::from_permit);
                self.poll_time_slice(task);
            } else {
                while waiter.recheck_timer.as_mut().poll(task).is_ready() {
                    waiter.recheck_timer.set(sleep(RECHECK_INTERVAL));
                }
                self.session.client.set_delayed(true);
            }
        }
        self.throttle.has_permit()
    }

    /// Ends the time slice when it is due. It is renewed for a client that makes progress and
    /// whose buffers need the exemption.
    fn poll_time_slice(&mut self, task: &mut Context<'_>) {
        while let Throttle::Holding(holder) = &mut self.throttle
            && holder.slice_timer.as_mut().poll(task).is_ready()
        {
            // `stalls` counts retries of a request that the server holds back.
            let is_active = holder.transferred_bytes >= MIN_PROGRESS_BYTES || self.stalls > 0;
            holder.transferred_bytes = 0;
            holder.slice_timer.set(sleep(TIME_SLICE));
            let buffer_bytes = self.pump.get_memory_size().used_bytes;
            if !is_active || !self.exceeds_limit_share(buffer_bytes, RUN_DIVISOR) {
                self.throttle = Throttle::Expired;
            }
        }
    }

    /// Sends replies, and releases the permit if the connection is done with it.
    #[inline]
    pub(super) fn poll_send_throttled(&mut self, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.throttle.has_permit() {
            return self.pump.poll_send(task);
        }
        let previous_bytes = self.pump.pending_output();
        let result = self.pump.poll_send(task);
        self.throttle.record_progress(previous_bytes - self.pump.pending_output());
        if self.pump.pending_input() <= READ_BYTES {
            self.pump.shrink_input();
            let size = self.pump.get_memory_size();
            if size.used_bytes + size.borrowed_bytes <= IDLE_BUFFER_BYTES {
                self.throttle = Throttle::Idle;
            }
        }
        self.poll_time_slice(task);
        result
    }

    /// Receives input, unless that has to wait for the permit.
    #[inline]
    pub(super) fn poll_receive_throttled(
        &mut self,
        task: &mut Context<'_>,
    ) -> Poll<io::Result<usize>> {
        if !self.node.engine.clients.account.is_enabled() {
            self.throttle.cancel_wait();
            return self.pump.poll_receive(task, &self.scanner, usize::MAX);
        }
        let is_throttled = self.exceeds_limit_share(0, INPUT_DIVISOR) && self.can_hold_permit();
        if is_throttled {
            self.pump.shrink_input();
        }
        if !is_throttled || self.pump.pending_input() <= READ_BYTES {
            self.throttle.cancel_wait();
        } else if !self.poll_permit(task) && !matches!(self.throttle, Throttle::Expired) {
            return Poll::Pending;
        }
        // Small reads leave little of the next request in the buffer when this one has run.
        let max_bytes = if is_throttled { READ_BYTES } else { usize::MAX };
        let result = self.pump.poll_receive(task, &self.scanner, max_bytes);
        if let Poll::Ready(Ok(bytes)) = result {
            self.throttle.record_progress(bytes);
            if matches!(self.throttle, Throttle::Expired) {
                self.throttle = Throttle::Idle;
            }
        }
        result
    }

    /// The size of a reply is unknown until its request has run, so this applies to all requests.
    #[inline]
    pub(super) fn needs_permit_to_run(&self) -> bool {
        self.node.engine.clients.account.is_enabled()
            && self.exceeds_limit_share(0, RUN_DIVISOR)
            && matches!(self.throttle, Throttle::Idle | Throttle::Waiting(_))
            && self.pump.pending_input() > 0
            && !self.session.is_blocked()
            && self.can_hold_permit()
    }

    pub(super) async fn wait_for_permit(&mut self) -> io::Result<()> {
        let wait = poll_fn(|task| {
            let _still_sending = self.poll_send(task)?;
            if !self.needs_permit_to_run() || self.poll_permit(task) {
                return Poll::Ready(Ok(()));
            }
            self.session.client.poll_closed(task).map(|()| Err(killed()))
        });
        let result = timeout(RUN_TIMEOUT, wait).await.unwrap_or(Ok(()));
        self.throttle.cancel_wait();
        result
    }
}
