//! Blocking commands that wait for something other than a key, such as WAIT.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;

use tokio::sync::oneshot;

use super::Client;
use crate::{Ctx, Error};

/// The end of an [`Interrupt`] that other threads reach through the [`Client`].
pub(super) struct InterruptHandle {
    /// Takes the error to reply with; `None` asks for the reply of a timeout.
    sender: oneshot::Sender<Option<Error>>,
    has_timeout: bool,
}

/// Lets CLIENT UNBLOCK and a demotion end a deferred reply's wait. While it exists, the client is
/// blocked: its connection closes as soon as its input ends.
pub struct Interrupt(oneshot::Receiver<Option<Error>>);

impl Interrupt {
    /// Awaits `work`. Returns `Ok(None)` if the wait is interrupted as a timeout, and `Err` if it
    /// is interrupted with an error.
    pub async fn run_until_interrupted<T>(
        mut self,
        work: impl Future<Output = T>,
    ) -> Result<Option<T>, Error> {
        let mut work = pin!(work);
        let outcome = poll_fn(|task| {
            if let Poll::Ready(Ok(error)) = Pin::new(&mut self.0).poll(task) {
                return Poll::Ready(Err(error));
            }
            let output = std::task::ready!(work.as_mut().poll(task));
            // An interrupt that was accepted must take effect, even if `work` finished meanwhile.
            self.0.close();
            Poll::Ready(self.0.try_recv().map_or(Ok(output), Err))
        });
        outcome.await.map(Some).or_else(|error| error.map_or(Ok(None), Err))
    }
}

impl Ctx<'_> {
    /// Call before [`Self::defer`], and only if [`Self::can_block`].
    pub fn register_interrupt(&mut self, has_timeout: bool) -> Interrupt {
        let (sender, receiver) = oneshot::channel();
        *self.session.client.interrupt.lock() = Some(InterruptHandle { sender, has_timeout });
        Interrupt(receiver)
    }
}

impl Client {
    /// Whether the client is in a wait that has an [`Interrupt`].
    pub fn is_interruptible(&self) -> bool {
        self.interrupt.lock().as_ref().is_some_and(|handle| !handle.sender.is_closed())
    }

    pub(crate) fn has_interruptible_timeout(&self) -> bool {
        let handle = self.interrupt.lock();
        handle.as_ref().is_some_and(|handle| handle.has_timeout && !handle.sender.is_closed())
    }

    /// Returns false if the client is not in a wait that has an [`Interrupt`].
    pub(crate) fn interrupt_wait(&self, error: Option<&Error>) -> bool {
        let handle = self.interrupt.lock().take();
        handle.is_some_and(|handle| handle.sender.send(error.cloned()).is_ok())
    }
}
