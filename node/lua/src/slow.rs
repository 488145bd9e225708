//! Scripts that have run for long enough to hold up other clients.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use keelkv_engine::{Conditions, Engine, Error, Result};
use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeFlavor};

const CLEAN: u8 = 0;
const WROTE: u8 = 1;
const KILLED: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Script,
    Function,
}

impl Kind {
    pub fn busy_error(self) -> Error {
        if self == Self::Script { Error::BUSY_SCRIPT } else { Error::BUSY_FUNCTION }
    }
}

pub struct Slow {
    pub kind: Kind,
    pub name: Vec<u8>,
    pub request: Vec<Vec<u8>>,
    pub started: Instant,
    state: AtomicU8,
    is_busy: AtomicBool,
}

impl Slow {
    pub fn new(kind: Kind, name: &[u8], request: &[&[u8]], started: Instant, wrote: bool) -> Self {
        let shown = if kind == Kind::Function { request } else { &[] };
        Self {
            kind,
            name: name.into(),
            request: shown.iter().map(|word| word.to_vec()).collect(),
            started,
            state: AtomicU8::new(if wrote { WROTE } else { CLEAN }),
            is_busy: AtomicBool::new(false),
        }
    }

    pub fn is_killed(&self) -> bool {
        self.state.load(SeqCst) == KILLED
    }

    pub fn is_busy(&self) -> bool {
        self.is_busy.load(Relaxed) && !self.is_killed()
    }

    /// From now on it cannot be killed. False if it has been.
    pub fn begin_writing(&self) -> bool {
        self.state.compare_exchange(CLEAN, WROTE, SeqCst, SeqCst) != Err(KILLED)
    }

    fn kill(&self) -> bool {
        self.state.compare_exchange(CLEAN, KILLED, SeqCst, SeqCst) != Err(WROTE)
    }
}

/// A cluster node can have several, on different slots. The oldest comes first.
#[derive(Default)]
pub struct SlowScripts(Mutex<Vec<Arc<Slow>>>);

impl SlowScripts {
    pub fn add(&self, engine: &Engine, slow: Slow) -> Arc<Slow> {
        let slow = Arc::new(slow);
        self.change(engine, |all| all.push(slow.clone()));
        hand_off_worker();
        slow
    }

    pub fn mark_busy(&self, engine: &Engine, slow: &Slow) {
        self.change(engine, |_| slow.is_busy.store(true, Relaxed));
    }

    pub fn remove(&self, engine: &Engine, slow: &Arc<Slow>) {
        self.change(engine, |all| all.retain(|other| !Arc::ptr_eq(other, slow)));
    }

    pub fn find(&self, kind: Kind) -> Option<Arc<Slow>> {
        self.0.lock().iter().find(|slow| slow.kind == kind).cloned()
    }

    /// Kills those of this kind that have not written.
    pub fn kill(&self, engine: &Engine, kind: Kind) -> Result {
        self.change(engine, |all| {
            let first =
                all.first().ok_or(Error::new("NOTBUSY No scripts in execution right now."))?;
            let chosen = || all.iter().filter(|slow| slow.kind == kind);
            if chosen().count() == 0 {
                return Err(first.kind.busy_error());
            }
            if chosen().filter(|slow| slow.kill()).count() == 0 {
                return Err(Error::new(
                    "UNKILLABLE Sorry the script already executed write commands against the \
                     dataset. You can either wait the script termination or kill the server in a \
                     hard way using the SHUTDOWN NOSAVE command.",
                ));
            }
            Ok(())
        })
    }

    fn change<T>(&self, engine: &Engine, change: impl FnOnce(&mut Vec<Arc<Slow>>) -> T) -> T {
        let mut all = self.0.lock();
        let result = change(&mut all);
        let is_busy = |kind| all.iter().any(|slow| slow.kind == kind && slow.is_busy());
        engine.set_condition(Conditions::SLOW_COMMAND, !all.is_empty());
        engine.set_condition(Conditions::BUSY_SCRIPT, is_busy(Kind::Script));
        engine.set_condition(Conditions::BUSY_FUNCTION, is_busy(Kind::Function));
        result
    }
}

/// Offers this worker's other connections to a new thread, and waits until some thread other than
/// this one is running tasks. This one then carries on with the script alone.
fn hand_off_worker() {
    let Ok(runtime) = Handle::try_current() else { return };
    if runtime.runtime_flavor() == RuntimeFlavor::MultiThread {
        tokio::task::block_in_place(|| {
            let (sender, receiver) = mpsc::channel();
            runtime.spawn(async move { sender.send(()) });
            receiver.recv_timeout(Duration::from_secs(1)).ok();
        });
    }
}
