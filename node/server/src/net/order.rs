//! Serves connections in the order in which they became ready.
//!
//! tokio runs the task that it woke last before the others. Redis does not, and programs that
//! send on one connection and then on another without waiting rely on that.

use std::cell::Cell;
use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

thread_local! {
    /// How many connections this thread has woken since it last ran one, and the latest of them.
    static WOKEN: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
    static CROWDED: Cell<bool> = const { Cell::new(false) };
}

/// With this many connections ready at once, it pays to read them all before running any.
const CROWD: usize = 8;

/// Whether this worker has had a crowd of connections to serve since it was last idle. It stays so
/// until then, because a connection that did not wait for the others' reads would overtake them.
pub fn is_crowded() -> bool {
    CROWDED.get()
}

pub fn note_idle() {
    CROWDED.set(false);
}

struct Noting(Waker);

impl Wake for Noting {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let woken = WOKEN.get().0 + 1;
        WOKEN.set((woken, Arc::as_ptr(self).addr()));
        if woken == CROWD {
            CROWDED.set(true);
        }
        self.0.wake_by_ref();
    }
}

/// Runs `connection`, which the current task must await directly.
pub async fn in_turn(mut connection: Pin<Box<impl Future<Output = ()>>>) {
    let noting = Arc::new(Noting(poll_fn(|task| Poll::Ready(task.waker().clone())).await));
    let (own, waker) = (Arc::as_ptr(&noting).addr(), Waker::from(noting));
    poll_fn(|task| match WOKEN.take() {
        (2.., latest) if latest == own => {
            task.waker().wake_by_ref(); // which puts the task at the back of the queue
            Poll::Pending
        }
        _ => connection.as_mut().poll(&mut Context::from_waker(&waker)),
    })
    .await;
}

/// Lets the tasks that are ready run first. Unlike `yield_now`, this costs no system call.
pub async fn go_last() {
    let mut waited = false;
    poll_fn(|task| {
        if mem::replace(&mut waited, true) {
            return Poll::Ready(());
        }
        task.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
