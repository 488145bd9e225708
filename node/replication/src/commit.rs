//! The commit point, where replies wait.

use std::cell::LazyCell;
use std::pin::pin;

use crossbeam_utils::CachePadded;
use crossbeam_utils::atomic::AtomicCell;
use keelkv_engine::Seen;
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::{Notify, oneshot};

use crate::{Horizon, Ledger, Verdict};

/// The replies will never be safe to send.
#[derive(Debug, thiserror::Error)]
#[error("this node stopped being the primary before the replies were committed")]
pub struct Abandoned;

pub struct Commit {
    state: CachePadded<Mutex<State>>,
    /// The ledger's, kept so that replies which need not wait take no lock.
    horizon: CachePadded<AtomicCell<Horizon>>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    ledger: Ledger,
    /// Each is woken once, with its verdict.
    waiting: Vec<(Seen, oneshot::Sender<Verdict>)>,
}

impl Default for Commit {
    fn default() -> Self {
        let state = State::default();
        Self {
            horizon: AtomicCell::new(state.ledger.horizon()).into(),
            state: Mutex::new(state).into(),
            changed: Notify::new(),
        }
    }
}

impl Commit {
    #[inline]
    pub fn verdict(&self, seen: Seen) -> Verdict {
        self.horizon.load().verdict(seen, boot_millis)
    }

    pub async fn wait(&self, seen: Seen) -> Result<(), Abandoned> {
        let (tell, told) = oneshot::channel();
        {
            let mut state = self.state.lock();
            match self.verdict(seen) {
                Verdict::Wait => state.waiting.push((seen, tell)),
                verdict => _ = tell.send(verdict),
            }
        }
        (told.await == Ok(Verdict::Send)).then_some(()).ok_or(Abandoned)
    }

    /// Waits until `check` finds something, which it looks for after each update.
    pub async fn until<T>(&self, mut check: impl FnMut(&Ledger) -> Option<T>) -> T {
        loop {
            let changed = pin!(self.changed.notified());
            if let Some(found) = self.read(&mut check) {
                return found;
            }
            changed.await;
        }
    }

    pub fn read<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        read(&self.state.lock().ledger)
    }

    pub fn update<T>(&self, update: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut state = self.state.lock();
        let result = update(&mut state.ledger);
        let (horizon, now) = (state.ledger.horizon(), LazyCell::new(boot_millis));
        self.horizon.store(horizon);
        let verdict = |seen| horizon.verdict(seen, || *now);
        let is_over = |(seen, tell): &mut (Seen, oneshot::Sender<Verdict>)| {
            verdict(*seen) != Verdict::Wait || tell.is_closed()
        };
        let decided: Vec<_> = state.waiting.extract_if(.., is_over).collect();
        drop(state);
        decided.into_iter().for_each(|(seen, tell)| _ = tell.send(verdict(seen)));
        self.changed.notify_waiters();
        result
    }
}

/// The clock of leases: it never jumps, and it goes on while the machine is suspended.
pub fn boot_millis() -> u64 {
    #[cfg(target_os = "linux")]
    let now = clock_gettime(ClockId::Boottime);
    #[cfg(not(target_os = "linux"))]
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}
