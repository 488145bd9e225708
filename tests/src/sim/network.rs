//! Delay, loss, repetition, and links that are cut in one direction or both.

use std::collections::BTreeSet;

use keelkv_control::Millis;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub enum Lane {
    Bus,
    Data,
}

#[derive(Default)]
pub struct Network {
    pub cuts: BTreeSet<(usize, usize, Lane)>,
    /// In a thousand messages.
    pub lost: u32,
    pub repeated: u32,
    /// Held up for as long as several leases.
    pub stragglers: u32,
    pub jitter: Millis,
}

impl Network {
    pub fn cut(&mut self, from: usize, to: usize) {
        self.cuts.extend([(from, to, Lane::Bus), (from, to, Lane::Data)]);
    }

    pub fn isolate(&mut self, group: &[usize], machines: usize) {
        for &inside in group {
            for outside in (0..machines).filter(|other| !group.contains(other)) {
                self.cut(inside, outside);
                self.cut(outside, inside);
            }
        }
    }

    /// The delay of each copy of a message that arrives.
    pub fn delays(&self, link: (usize, usize, Lane), rng: &mut fastrand::Rng) -> Vec<Millis> {
        if self.cuts.contains(&link) || rng.u32(..1000) < self.lost {
            return Vec::new();
        }
        let copies = 1 + usize::from(rng.u32(..1000) < self.repeated);
        let delay = |_| match rng.u32(..1000) < self.stragglers {
            true => rng.u64(..2_000),
            false => 1 + rng.u64(..=self.jitter),
        };
        (0..copies).map(delay).collect()
    }
}
