//! What INFO needs to remember of the past, and CONFIG RESETSTAT.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use keelkv_engine::prelude::*;
use keelkv_engine::stats::Totals;
use keelkv_engine::{free, memory};
use parking_lot::Mutex;

use crate::Node;

/// The rates cover the last second and a half.
const SAMPLE_PERIOD: Duration = Duration::from_millis(250);
const SAMPLES: usize = 7;
const RESIDENT_PERIOD: Duration = Duration::from_millis(1);

/// Commands, bytes received and bytes sent.
type Traffic = [u64; 3];

pub struct History {
    pub(super) startup_bytes: usize,
    samples: Mutex<VecDeque<(Instant, Traffic)>>,
    freed_before_reset: AtomicU64,
    resident: Mutex<Option<(Instant, usize)>>,
}

impl History {
    pub fn new() -> Self {
        Self {
            startup_bytes: memory::used_bytes(),
            samples: Mutex::default(),
            freed_before_reset: 0.into(),
            resident: Mutex::default(),
        }
    }

    /// The growth of [`traffic`] per second.
    pub(super) fn rates(&self) -> [f64; 3] {
        let samples = self.samples.lock();
        let Some(((start, old), (end, new))) = samples.front().zip(samples.back()) else {
            return [0.0; 3];
        };
        let seconds = (*end - *start).max(SAMPLE_PERIOD).as_secs_f64();
        std::array::from_fn(|index| new[index].saturating_sub(old[index]) as f64 / seconds)
    }

    pub fn commands_per_second(&self) -> f64 {
        self.rates()[0]
    }

    /// Asking the kernel costs as much as the rest of MEMORY STATS.
    pub(super) fn resident_bytes(&self) -> usize {
        let mut latest = self.resident.lock();
        latest.take_if(|(when, _)| when.elapsed() > RESIDENT_PERIOD);
        latest.get_or_insert_with(|| (Instant::now(), memory::resident_bytes())).1
    }

    pub(super) fn freed_objects(&self) -> u64 {
        free::freed_objects().saturating_sub(self.freed_before_reset.load(Relaxed))
    }
}

pub(super) fn traffic(totals: &Totals<'_>) -> Traffic {
    [totals.calls(), totals.of(|all| &all.input_bytes), totals.of(|all| &all.output_bytes)]
}

pub async fn sample_rates(node: Arc<Node>) {
    loop {
        tokio::time::sleep(SAMPLE_PERIOD).await;
        let mut samples = node.history.samples.lock();
        if samples.len() == SAMPLES {
            samples.pop_front();
        }
        samples.push_back((Instant::now(), traffic(&node.engine.stats.totals())));
    }
}

pub const RESETSTAT: Spec = Spec::new("resetstat", Group::Server, reset)
    .arity(Exactly(2))
    .flags(&[Flags::ADMIN, Flags::NOSCRIPT, Flags::LOADING, Flags::STALE])
    .tips(&["request_policy:all_nodes", "response_policy:all_succeeded"])
    .docs("2.0.0", "O(1)", "Sets the counters of INFO back to zero.", "");

fn reset(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let Node { history, replication, .. } = &*Node::of(cx);
    cx.engine.stats.reset();
    cx.engine.reset_millis_over_limit();
    replication.followers.reset_sync_counts();
    history.samples.lock().clear();
    history.freed_before_reset.store(free::freed_objects(), Relaxed);
    cx.reply.ok();
    Ok(())
}
