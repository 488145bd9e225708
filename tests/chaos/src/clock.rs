//! One monotonic clock for all threads, shown as the time of day in UTC to match the nodes' logs.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// Microseconds since 1970.
pub type Micros = i64;

pub fn now() -> Micros {
    static START: LazyLock<(Duration, Instant)> =
        LazyLock::new(|| (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now()));
    (START.0 + START.1.elapsed()).as_micros() as Micros
}

pub fn show(time: Micros) -> String {
    let seconds = time / 1_000_000;
    format!(
        "{:02}:{:02}:{:02}.{:06}",
        seconds / 3600 % 24,
        seconds / 60 % 60,
        seconds % 60,
        time % 1_000_000
    )
}

pub fn say(text: &str) {
    println!("{} {text}", show(now()));
}
