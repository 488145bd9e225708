//! A connection's part in `maxmemory-clients auto`: charging its memory, and backpressure.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use keelkv_engine::{MemorySize, Mode};
use tokio::time::timeout;

use super::{Connection, killed};
use crate::net::patrol;

/// Backpressure starts when all clients together use the allowance divided by this.
const BACKPRESSURE_DIVISOR: usize = 4;
/// Requests that are held back run again once the input has grown by this many times what the
/// previous ones added to the buffers. The next ones may be writes, which free their input.
const INPUT_TO_GROWTH_RATIO: usize = 4;
/// A client that neither reads nor writes for this long may never read, so its requests run again.
const READER_TIMEOUT: Duration = Duration::from_secs(2);

impl Connection {
    /// Runs `work`, and charges the client for what that allocates before other workers see it.
    #[inline(always)]
    pub(super) fn track_memory<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let deferred = self.node.engine.clients.account.defer_growth();
        let result = work(self);
        if deferred.is_some() {
            self.update_memory_charge();
        }
        result
    }

    fn update_memory_charge(&mut self) {
        if self.session.mode.contains(Mode::NO_EVICT) {
            return self.session.client.clear_memory_charge();
        }
        let mut buffers = self.pump.get_memory_size();
        buffers.used_bytes -= self.claim_exempt_bytes(buffers.used_bytes);
        let client = &self.session.client;
        let spare = MemorySize {
            allocated_bytes: self.session.get_spare_queue_bytes(),
            ..MemorySize::default()
        };
        client.update_memory_charge(buffers + spare);
        if client.get_memory_charge() != MemorySize::default() {
            patrol::enforce_client_budget(&self.node);
        }
    }

    #[inline]
    pub(super) fn get_buffered_bytes(&self) -> usize {
        self.pump.pending_input() + self.pump.pending_output()
    }

    /// Holds back the next requests while clients are short of memory and this one has replies to
    /// read. Input is still received, since a client may write a whole pipeline before it reads.
    ///
    /// `growth_bytes` is by how much the latest replies exceed their requests. If it is 0, holding
    /// requests back would take more memory than running them.
    pub(super) async fn wait_for_reader(&mut self, growth_bytes: usize) -> io::Result<()> {
        self.is_reader_stalled &= self.pump.pending_output() > 0;
        let max_input_bytes = self.pump.pending_input() + growth_bytes * INPUT_TO_GROWTH_RATIO;
        while !self.is_reader_stalled
            && self.pump.pending_input() < max_input_bytes
            && self.needs_backpressure()
        {
            self.session.client.set_delayed(true);
            match timeout(READER_TIMEOUT, poll_fn(|task| self.poll_progress(task))).await {
                Ok(result) => result?,
                Err(_) => self.is_reader_stalled = true,
            }
        }
        Ok(())
    }

    fn needs_backpressure(&self) -> bool {
        let engine = &self.node.engine;
        self.pump.pending_output() > 0
            && engine.get_client_budget().is_some_and(|budget| {
                let total = engine.clients.account.get_total();
                self.throttle.has_permit()
                    || total.used_bytes + total.borrowed_bytes
                        > budget.allowance_bytes / BACKPRESSURE_DIVISOR
            })
    }

    /// Ready when any bytes have been sent or received.
    fn poll_progress(&mut self, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        let previous_output_bytes = self.pump.pending_output();
        if self.poll_transfer(task)?.is_ready()
            || self.pump.pending_output() < previous_output_bytes
        {
            return Poll::Ready(Ok(()));
        }
        self.session.client.poll_closed(task).map(|()| Err(killed()))
    }
}
