//! What clients' commands have cost, by slot. Nothing is counted or allocated until it is wanted.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use keelkv_wire::{SLOTS, SlotId};

#[derive(Clone, Copy, Debug, Default)]
pub struct SlotUse {
    /// In the units of [`super::Stats::ticks`].
    pub ticks: u64,
    pub input_bytes: u64,
    pub output_bytes: u64,
}

#[derive(Default)]
pub struct SlotUses(OnceLock<Box<[[AtomicU64; 3]]>>);

impl SlotUses {
    pub(crate) fn add(&self, slot: SlotId, used: SlotUse) {
        let all = self.0.get_or_init(|| (0..SLOTS).map(|_| Default::default()).collect());
        let amounts = [used.ticks, used.input_bytes, used.output_bytes];
        for (counter, amount) in all[usize::from(slot)].iter().zip(amounts) {
            counter.fetch_add(amount, Relaxed);
        }
    }

    pub fn get(&self, slot: SlotId) -> SlotUse {
        let Some(all) = self.0.get() else { return SlotUse::default() };
        let [ticks, input_bytes, output_bytes] =
            all[usize::from(slot)].each_ref().map(|counter| counter.load(Relaxed));
        SlotUse { ticks, input_bytes, output_bytes }
    }

    pub(crate) fn reset(&self, is_reset: impl Fn(SlotId) -> bool) {
        for (slot, counters) in (0..).zip(self.0.get().into_iter().flatten()) {
            if is_reset(slot) {
                counters.iter().for_each(|counter| counter.store(0, Relaxed));
            }
        }
    }
}
