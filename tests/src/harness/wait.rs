//! Polling with a deadline.

use std::thread;
use std::time::{Duration, Instant};

/// How long anything may take before a test gives up. Generous, because a busy machine must not fail a test.
pub const PATIENCE: Duration = Duration::from_secs(30);

const INTERVAL: Duration = Duration::from_millis(10);

/// Calls `probe` until it gives a value, or returns `None` once `limit` has passed.
pub fn poll<T>(limit: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + limit;
    loop {
        let value = probe();
        if value.is_some() || Instant::now() >= deadline {
            return value;
        }
        thread::sleep(INTERVAL);
    }
}

/// Calls `probe` until it gives a value; panics, naming `what`, after [`PATIENCE`].
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    let Some(value) = poll(PATIENCE, probe) else {
        panic!("gave up after {PATIENCE:?} waiting until {what}")
    };
    value
}

/// Calls `holds` until it is true; panics, naming `what`, after [`PATIENCE`].
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}
