//! What an item's 24 access bits record, and how a policy ranks items by them.
//!
//! One says whether the value has been read since it was written, or under an LRU policy whether the
//! key has been used again at all. The others hold the second of the latest use, or under an LFU
//! policy its decay period, and then Redis's logarithmic counter with four bits of fraction.

use keelkv_types::{Item, UnixMs};

const READ: u32 = 1 << 23;
const SECONDS: u32 = READ - 1;
const COUNTER_BITS: u32 = 12;
const COUNTER: u32 = (1 << COUNTER_BITS) - 1;
const PERIODS: u32 = SECONDS >> COUNTER_BITS;
/// A whole step of the counter.
const STEP: u32 = 16;
const NEW_KEY: u32 = 5 * STEP;
/// Worth almost one more use, while OBJECT FREQ still calls it new.
const RETURNING_KEY: u32 = NEW_KEY + STEP - 1;
/// The unit of a pace in fixed point.
const ONE_PACE: u64 = 1 << 12;
/// Size counts against a key only within this range, so that use outweighs it.
const WEIGHED_BYTES: (usize, usize) = (64, 4096);

/// Which keys go first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    LeastRecentlyUsed,
    LeastRecentlyModified,
    LeastFrequentlyUsed,
    SoonestDeadline,
    Random,
}

/// Which keys may go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Victims {
    #[default]
    None,
    WithDeadline,
    All,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub victims: Victims,
    pub order: Order,
    pub log_factor: u32,
    /// The counter never decays if 0.
    pub decay_minutes: u32,
}

impl Policy {
    #[inline(always)]
    pub fn counts_uses(self) -> bool {
        self.order == Order::LeastFrequentlyUsed
    }

    #[inline(always)]
    pub(crate) fn weighs_reuse(self) -> bool {
        self.victims != Victims::None && self.order == Order::LeastRecentlyUsed
    }

    #[inline(always)]
    pub(crate) fn note_read(self, item: &mut Item, now: UnixMs) {
        let is_use = self.order != Order::LeastRecentlyModified;
        let access = READ | if is_use { self.after_use(item, now) } else { item.access() };
        if item.access() != access {
            item.set_access(access);
        }
    }

    /// `before` is the key's access bits before the edit, which may have replaced its item.
    #[inline(always)]
    pub(crate) fn note_edit(
        self,
        item: &mut Item,
        before: Option<u32>,
        used: bool,
        was_evicted: impl FnOnce() -> bool,
        now: UnixMs,
    ) {
        match (item.access(), before) {
            (0, None) if self.counts_uses() => {
                let counter = if was_evicted() { RETURNING_KEY } else { NEW_KEY };
                return self.set_counter(item, counter, now);
            }
            (0, Some(before)) => item.set_access(before),
            _ => {}
        }
        if used || before.is_none() {
            // The writes of its first second, such as an EXPIRE after a SET, only set a key up.
            let is_reuse = self.weighs_reuse() && before.is_some_and(|old| old != second(now));
            item.set_access(self.after_use(item, now) | if is_reuse { READ } else { 0 });
        }
    }

    #[inline(always)]
    fn after_use(self, item: &Item, now: UnixMs) -> u32 {
        if self.counts_uses() { self.after_counted_use(item, now) } else { second(now) }
    }

    #[inline(never)]
    fn after_counted_use(self, item: &Item, now: UnixMs) -> u32 {
        let period = self.period(now);
        let counter = self.counter(item, period);
        let uses = self.uses_per_step(counter);
        // Rounding by chance makes the counter grow at Redis's rate, with far less noise.
        let growth = (STEP + fastrand::u32(..uses)) / uses;
        period << COUNTER_BITS | (counter + growth).min(COUNTER)
    }

    pub fn was_read(item: &Item) -> bool {
        Self::shows_reuse(item.access())
    }

    pub(super) fn shows_reuse(access: u32) -> bool {
        access & READ != 0
    }

    pub(crate) fn forget_reads(item: &mut Item) {
        item.set_access(item.access() & !READ);
    }

    /// As [`Self::idle_seconds`] under any policy: under an LFU one, in whole decay periods.
    pub fn unused_seconds(self, item: &Item, now: UnixMs) -> u32 {
        if !self.counts_uses() {
            return Self::idle_seconds(item, now + 1000).saturating_sub(1);
        }
        (idle_periods(item, self.period(now)) * 60).saturating_mul(self.decay_minutes)
    }

    pub fn idle_seconds(item: &Item, now: UnixMs) -> u32 {
        second(now).wrapping_sub(item.access()) & SECONDS
    }

    pub fn set_idle_seconds(item: &mut Item, idle: i64, now: UnixMs) {
        item.set_access(second(now - idle.min((SECONDS - 1).into()) * 1000));
    }

    /// What OBJECT FREQ answers.
    pub fn frequency(self, item: &Item, now: UnixMs) -> u8 {
        (self.counter(item, self.period(now)) / STEP) as u8
    }

    pub fn set_frequency(self, item: &mut Item, frequency: u8, now: UnixMs) {
        self.set_counter(item, u32::from(frequency) * STEP, now);
    }

    /// Gives each item its worth, which is lowest for the first to go, or `None` if it may not.
    /// Under LRU, a key that has not been used again ages at `pace`.
    pub(super) fn appraiser(self, now: UnixMs, pace: f32) -> impl Fn(&Item) -> Option<u64> {
        let period = self.period(now);
        let pace = if self.weighs_reuse() { (pace * ONE_PACE as f32) as u64 } else { ONE_PACE };
        move |item| {
            let deadline = item.deadline();
            if deadline.is_none() && self.victims != Victims::All {
                return None;
            }
            Some(match self.order {
                _ if deadline.is_some_and(|deadline| deadline < now) => 0,
                Order::LeastRecentlyUsed | Order::LeastRecentlyModified => {
                    // A key of this second is half a second old, on average.
                    let half_seconds = 2 * u64::from(self.unused_seconds(item, now)) + 1;
                    u64::MAX / 2 - half_seconds * if Self::was_read(item) { ONE_PACE } else { pace }
                }
                Order::LeastFrequentlyUsed => {
                    let bytes = item.memory_bytes().clamp(WEIGHED_BYTES.0, WEIGHED_BYTES.1);
                    // The bits of positive floats are in the order of their values.
                    (self.uses(self.counter(item, period)) / bytes as f32).to_bits().into()
                }
                Order::SoonestDeadline => deadline.unwrap_or(UnixMs::MAX) as u64,
                Order::Random => fastrand::u64(..),
            })
        }
    }

    /// About how many uses, the first write included, bring the counter here.
    fn uses(self, counter: u32) -> f32 {
        let Some(above) = counter.checked_sub(NEW_KEY) else {
            return 1.0 / (1 << ((NEW_KEY - counter) * 2 / STEP)) as f32;
        };
        let (steps, fraction) = ((above / STEP) as f32, (above % STEP) as f32 / STEP as f32);
        let whole = steps + self.log_factor as f32 * steps * (steps - 1.0) / 2.0;
        1.0 + whole + fraction * self.uses_per_step(counter) as f32
    }

    fn uses_per_step(self, counter: u32) -> u32 {
        (counter.saturating_sub(NEW_KEY) / STEP) * self.log_factor.min(1 << 20) + 1
    }

    fn period(self, now: UnixMs) -> u32 {
        ((now / 60_000) as u32).checked_div(self.decay_minutes).unwrap_or(0) & PERIODS
    }

    fn counter(self, item: &Item, period: u32) -> u32 {
        let decay = if self.decay_minutes == 0 { 0 } else { idle_periods(item, period) * STEP };
        (item.access() & COUNTER).saturating_sub(decay)
    }

    fn set_counter(self, item: &mut Item, counter: u32, now: UnixMs) {
        item.set_access(self.period(now) << COUNTER_BITS | counter);
    }
}

/// Another worker's clock may be in the next period already.
fn idle_periods(item: &Item, period: u32) -> u32 {
    ((period + 1).wrapping_sub(item.access() >> COUNTER_BITS) & PERIODS).saturating_sub(1)
}

#[inline(always)]
fn second(now: UnixMs) -> u32 {
    (now / 1000) as u32 & SECONDS
}

#[cfg(test)]
mod tests {
    use keelkv_types::Str;

    use super::*;

    const NOW: UnixMs = 1_800_000_000_000;
    const LFU: Policy = Policy {
        victims: Victims::All,
        order: Order::LeastFrequentlyUsed,
        log_factor: 10,
        decay_minutes: 1,
    };

    fn read(times: u32, bytes: usize) -> Item {
        let mut item = Str::item(b"key", &vec![0; bytes], None);
        LFU.note_edit(&mut item, None, true, || false, NOW);
        (0..times).for_each(|_| LFU.note_read(&mut item, NOW));
        item
    }

    #[test]
    fn the_counter_grows_with_the_root_of_the_uses_and_decays_by_the_minute() {
        fastrand::seed(1);
        let frequencies = [0, 1, 100, 1000, 1_000_000].map(|n| LFU.frequency(&read(n, 1), NOW));
        assert!(matches!(frequencies, [5, 6, 9..=10, 18..=20, 255]), "{frequencies:?}");
        let later = [-1, 0, 2, 9].map(|minutes| LFU.frequency(&read(1, 1), NOW + minutes * 60_000));
        assert_eq!(later, [6, 6, 4, 0]);
    }

    #[test]
    fn under_lru_a_key_that_was_not_used_again_ages_at_the_pace() {
        let lru = Policy { order: Order::LeastRecentlyUsed, ..LFU };
        let written = |seconds_ago: &[i64]| {
            let (mut item, mut before) = (Str::item(b"key", b"", None), None);
            for ago in seconds_ago {
                lru.note_edit(&mut item, before, true, || false, NOW - ago * 1000);
                before = Some(item.access());
            }
            item
        };
        let mut read = written(&[90]);
        lru.note_read(&mut read, NOW - 30_000);
        let items = [written(&[60, 50, 50]), read, written(&[20, 20]), written(&[2])];
        assert_eq!(items.each_ref().map(|item| Policy::idle_seconds(item, NOW)), [50, 30, 20, 2]);
        let order = |pace| {
            let mut order = [0, 1, 2, 3];
            order.sort_by_key(|&index| lru.appraiser(NOW, pace)(&items[index]));
            order
        };
        assert_eq!([1.0, 2.0, 16.0].map(order), [[0, 1, 2, 3], [0, 2, 1, 3], [2, 0, 3, 1]]);
    }

    #[test]
    fn worth_is_uses_per_byte() {
        fastrand::seed(1);
        let ascending = [(0, 4000), (0, 100), (1, 100), (4, 100), (30, 100), (5000, 1 << 20)];
        let worths = ascending.map(|(times, bytes)| LFU.appraiser(NOW, 1.0)(&read(times, bytes)));
        assert!(worths.is_sorted_by(|a, b| a < b), "{worths:?}");
    }
}
