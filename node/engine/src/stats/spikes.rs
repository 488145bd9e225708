//! The latency monitor: when something took longer than `latency-monitor-threshold`.

use std::collections::{BTreeMap, VecDeque};

use parking_lot::Mutex;

use crate::Engine;

const MAX_SPIKES: usize = 160;

/// The worst of one second.
#[derive(Clone, Copy)]
pub struct Spike {
    pub unix_seconds: i64,
    pub millis: u64,
}

#[derive(Clone, Default)]
pub struct SpikeHistory {
    /// Oldest first, and never empty.
    pub recent: VecDeque<Spike>,
    pub worst_millis: u64,
}

#[derive(Default)]
pub struct Spikes(Mutex<BTreeMap<&'static str, SpikeHistory>>);

impl Spikes {
    pub fn by_event(&self) -> BTreeMap<&'static str, SpikeHistory> {
        self.0.lock().clone()
    }

    /// Returns how many events it forgot.
    pub fn forget(&self, unwanted: impl Fn(&str) -> bool) -> usize {
        self.0.lock().extract_if(.., |event, _| unwanted(event)).count()
    }
}

impl Engine {
    /// Tells the latency monitor how long an event took.
    pub fn note_latency(&self, event: &'static str, millis: u64) {
        let threshold = self.settings.load().latency_threshold_millis;
        if threshold == 0 || millis < threshold {
            return;
        }
        let (unix_seconds, mut events) = (self.clock.now() / 1000, self.stats.spikes.0.lock());
        let SpikeHistory { recent, worst_millis } = events.entry(event).or_default();
        *worst_millis = millis.max(*worst_millis);
        match recent.back_mut() {
            Some(last) if last.unix_seconds == unix_seconds => {
                last.millis = last.millis.max(millis)
            }
            _ => recent.push_back(Spike { unix_seconds, millis }),
        }
        if recent.len() > MAX_SPIKES {
            recent.pop_front();
        }
    }
}
