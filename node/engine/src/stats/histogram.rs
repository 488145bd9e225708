//! Durations, counted in buckets that are each an eighth of a power of two wide.

use super::Counter;

const FRACTION_BITS: u32 = 3;
/// Anything longer, which is minutes, counts as this many ticks.
const MAX_TICKS: u64 = (1 << 40) - 1;
const BUCKETS: usize = bucket(MAX_TICKS) + 1;

pub(super) struct Buckets([Counter; BUCKETS]);

impl Default for Buckets {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Counter::default()))
    }
}

impl Buckets {
    #[inline]
    pub fn record(&self, ticks: u64, calls: u64) {
        self.0[bucket(ticks.min(MAX_TICKS))].add(calls);
    }

    pub fn reset(&self) {
        self.0.iter().for_each(Counter::reset);
    }
}

#[inline]
const fn bucket(ticks: u64) -> usize {
    let shift = (ticks | 1 << FRACTION_BITS).ilog2() - FRACTION_BITS;
    ((shift << FRACTION_BITS) as u64 + (ticks >> shift)) as usize
}

fn longest_in(bucket: usize) -> u64 {
    let shift = (bucket >> FRACTION_BITS).saturating_sub(1);
    ((bucket - (shift << FRACTION_BITS) + 1) as u64) * (1 << shift) - 1
}

/// Durations in nanoseconds, in ascending order, each with how many calls took at most that long.
pub struct Histogram(pub Vec<(u64, u64)>);

impl Histogram {
    pub(super) fn sum<'a>(
        all: impl Iterator<Item = &'a Buckets>,
        nanos: impl Fn(u64) -> u64,
    ) -> Self {
        let mut all = all.peekable();
        if all.peek().is_none() {
            return Self(Vec::new());
        }
        let (mut sums, mut calls) = ([0; BUCKETS], 0);
        for buckets in all {
            sums.iter_mut().zip(&buckets.0).for_each(|(sum, counter)| *sum += counter.get());
        }
        let step = |(bucket, &added): (usize, &u64)| {
            calls += added;
            (added > 0).then(|| (nanos(longest_in(bucket)), calls))
        };
        Self(sums.iter().enumerate().filter_map(step).collect())
    }

    pub fn calls(&self) -> u64 {
        self.0.last().map_or(0, |&(_, calls)| calls)
    }

    pub fn percentile_nanos(&self, percent: f64) -> u64 {
        let rank = (self.calls() as f64 * percent / 100.0).round() as u64;
        self.0.iter().find(|&&(_, calls)| calls >= rank).map_or(0, |&(nanos, _)| nanos)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_leave_no_gaps() {
        for index in 0..BUCKETS - 1 {
            assert_eq!([0, 1].map(|more| bucket(longest_in(index) + more)), [index, index + 1]);
        }
    }

    #[test]
    fn percentiles_are_within_an_eighth() {
        let threads = [Buckets::default(), Buckets::default()];
        (1..=10_000).for_each(|ticks| threads[ticks as usize % 2].record(ticks, 1));
        let histogram = Histogram::sum(threads.iter(), |ticks| ticks);
        for (percent, exact) in [(0.0, 1), (50.0, 5000), (99.0, 9900), (100.0, 10_000)] {
            assert!((exact..=exact * 9 / 8).contains(&histogram.percentile_nanos(percent)));
        }
    }
}
