//! Counts of what only the later RDB versions can hold. They say when a snapshot, which has to
//! name its version before its first key, must look for such things.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub static FIELD_DEADLINES: Rarity = Rarity(AtomicU64::new(0));
pub static RELEASED_ENTRIES: Rarity = Rarity(AtomicU64::new(0));

pub struct Rarity(AtomicU64);

impl Rarity {
    /// How often this process has made one.
    pub fn made(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(crate) fn note(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}
