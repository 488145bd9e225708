//! Learns how much faster an LRU policy should age the keys that have not been used again.
//!
//! On skewed traffic most new keys are never asked for, and room is better spent on the others. But
//! a session that is written once and read later is such a new key too. So a sample of the evicted
//! keys is remembered, and the kind that is missed more often is kept longer from then on.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use keelkv_types::KeyHash;

const SAMPLE_KEYS: usize = 16 * 1024;
const MIN_SPAN: usize = 1024;
/// The pace is set anew this often while the sample is replaced once.
const LESSONS_PER_SAMPLE: usize = 16;
/// How much of the evidence outlasts a lesson.
const RETAINED: f32 = 0.9;
/// Each kind starts with this many returns at the common rate, so that a few prove nothing.
const PRIOR_RETURNS: f32 = 2.0;
const MIN_STEP: f32 = 0.9;
const MAX_STEP: f32 = 1.3;
/// It only breaks ties within a second, in favour of the key that has been used again.
const FIRST_PACE: f32 = 1.001;
const MAX_PACE: f32 = 16.0;

/// Some of the keys that were evicted lately. Pairs are indexed by whether they had been used again.
pub(crate) struct Evicted {
    /// Each is 0, or a part of its key's hash with the kind in the lowest bit.
    marks: Box<[AtomicU32]>,
    /// One less than a power of two: about how many evictions are remembered. A key is in the
    /// sample if these bits of its hash are the index of a mark.
    mask: AtomicUsize,
    /// Since the latest lesson.
    returns: [AtomicU32; 2],
}

impl Default for Evicted {
    fn default() -> Self {
        Self {
            marks: vec![0; SAMPLE_KEYS].into_iter().map(AtomicU32::new).collect(),
            mask: AtomicUsize::new(MIN_SPAN - 1),
            returns: Default::default(),
        }
    }
}

impl Evicted {
    /// A client has asked for a key that is not there, or is making it anew.
    #[inline]
    pub fn note_missed(&self, key: KeyHash) {
        let Some((place, mark)) = self.place(key) else { return };
        let found = place.load(Relaxed);
        if found & !1 == mark && place.compare_exchange(found, 0, Relaxed, Relaxed).is_ok() {
            self.returns[found as usize & 1].fetch_add(1, Relaxed);
        }
    }

    /// Remembers a half to a quarter as many evictions as the cache has keys.
    pub(super) fn fit(&self, keys: usize) {
        self.mask.store((keys / 4).next_power_of_two().max(MIN_SPAN) - 1, Relaxed);
    }

    #[inline]
    fn place(&self, key: KeyHash) -> Option<(&AtomicU32, u32)> {
        let bits = key.bits();
        let place = self.marks.get((bits >> 32) as usize & self.mask.load(Relaxed))?;
        Some((place, (bits as u32 | 2) & !1))
    }
}

pub(super) struct Aging {
    /// A second without use counts this many times against a key that has not been used again.
    pub pace: f32,
    /// How many marks each kind has.
    remembered: [f32; 2],
    /// The returns of each kind, and the marks that could have returned, in the latest lessons.
    evidence: [(f32, f32); 2],
    added: usize,
}

impl Default for Aging {
    fn default() -> Self {
        Self { pace: FIRST_PACE, remembered: [0.0; 2], evidence: [(0.0, 0.0); 2], added: 0 }
    }
}

impl Aging {
    #[inline]
    pub fn note_evicted(&mut self, evicted: &Evicted, key: KeyHash, was_reused: bool) {
        let Some((place, mark)) = evicted.place(key) else { return };
        let old = place.swap(mark | u32::from(was_reused), Relaxed);
        self.remembered[old as usize & 1] -= f32::from(old != 0);
        self.remembered[usize::from(was_reused)] += 1.0;
        self.added += 1;
        if self.added * LESSONS_PER_SAMPLE > evicted.mask.load(Relaxed).min(SAMPLE_KEYS) {
            self.added = 0;
            self.learn(evicted);
        }
    }

    /// Moves the pace towards where the keys that go are missed equally often, whatever their kind.
    fn learn(&mut self, evicted: &Evicted) {
        for (kind, (returns, chances)) in self.evidence.iter_mut().enumerate() {
            let latest = evicted.returns[kind].swap(0, Relaxed) as f32;
            self.remembered[kind] -= latest;
            *returns = *returns * RETAINED + latest;
            *chances = *chances * RETAINED + self.remembered[kind];
        }
        let [new, reused] = self.evidence;
        if new.0 + reused.0 < 1.0 {
            return;
        }
        let prior_chances = PRIOR_RETURNS * (new.1 + reused.1).max(1.0) / (new.0 + reused.0);
        let rate = |(returns, chances)| (returns + PRIOR_RETURNS) / (chances + prior_chances);
        let step: f32 = rate(reused) / rate(new);
        self.pace = (self.pace * step.clamp(MIN_STEP, MAX_STEP)).clamp(1.0, MAX_PACE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pace_follows_the_kind_that_is_missed_more_often() {
        let (evicted, mut aging, mut numbers) = (Evicted::default(), Aging::default(), 0..);
        evicted.fit(100_000);
        let hash = |number: usize| KeyHash::of(format!("key:{number}").as_bytes());
        // One evicted key in five had been used again. The arguments are percentages.
        let mut pace_after = |new_missed: usize, reused_missed: usize| {
            for number in numbers.by_ref().take(120_000) {
                let was_reused = number % 5 == 0;
                aging.note_evicted(&evicted, hash(number), was_reused);
                let is_missed =
                    number / 5 % 100 < if was_reused { reused_missed } else { new_missed };
                evicted.note_missed(hash(if is_missed { number } else { usize::MAX - number }));
            }
            aging.pace
        };
        assert_eq!(pace_after(0, 0), FIRST_PACE);
        // More of the new ones return, but each is less likely to.
        assert_eq!(pace_after(5, 15), MAX_PACE);
        assert_eq!(pace_after(0, 0), MAX_PACE, "a scan teaches nothing");
        assert_eq!(pace_after(20, 5), 1.0);
    }
}
