//! A set of slots that any thread can read without a lock.

use std::iter;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use keelkv_wire::{SLOTS, SlotId};

const WORDS: usize = SLOTS / 64;
const GROUP_WORDS: usize = 16;

pub(crate) struct SlotSet {
    words: [AtomicU64; WORDS],
    /// How many bits each group of words has.
    counts: [AtomicUsize; WORDS / GROUP_WORDS],
}

impl Default for SlotSet {
    fn default() -> Self {
        Self { words: [const { AtomicU64::new(0) }; _], counts: Default::default() }
    }
}

impl SlotSet {
    /// The caller holds the slot's lock.
    #[inline]
    pub fn set(&self, slot: SlotId, present: bool) {
        let (index, bit) = (usize::from(slot / 64), 1 << (slot % 64));
        if (self.words[index].load(Relaxed) & bit != 0) != present {
            self.words[index].fetch_xor(bit, Relaxed);
            let change = if present { 1 } else { 1_usize.wrapping_neg() };
            self.counts[index / GROUP_WORDS].fetch_add(change, Relaxed);
        }
    }

    /// The slots from `first` on.
    pub fn starting_at(&self, first: usize) -> impl Iterator<Item = SlotId> {
        let word = |index: usize| Some(self.words.get(index)?.load(Relaxed));
        let mut index = first / 64;
        let mut bits = word(index).unwrap_or(0) & u64::MAX << (first % 64);
        iter::from_fn(move || {
            while bits == 0 {
                index += 1;
                while index.is_multiple_of(GROUP_WORDS)
                    && self.counts.get(index / GROUP_WORDS)?.load(Relaxed) == 0
                {
                    index += GROUP_WORDS;
                }
                bits = word(index)?;
            }
            let slot = index * 64 + bits.trailing_zeros() as usize;
            bits &= bits - 1;
            Some(slot as SlotId)
        })
    }

    /// Each slot is as likely as any other. The caller has the whole keyspace.
    pub fn random(&self, rng: &mut fastrand::Rng) -> Option<SlotId> {
        let counts = self.counts.iter().map(|count| count.load(Relaxed));
        let (group, nth) = locate(rng.choice(0..counts.clone().sum::<usize>())?, counts)?;
        let words = &self.words[group * GROUP_WORDS..];
        let (word, nth) =
            locate(nth, words.iter().map(|word| word.load(Relaxed).count_ones() as usize))?;
        self.starting_at(64 * (group * GROUP_WORDS + word)).nth(nth)
    }

    /// The caller has the whole keyspace.
    pub fn swap(&self, other: &Self) {
        macro_rules! swap_each {
            ($part:ident) => {
                for (ours, theirs) in self.$part.iter().zip(&other.$part) {
                    let kept = ours.load(Relaxed);
                    ours.store(theirs.load(Relaxed), Relaxed);
                    theirs.store(kept, Relaxed);
                }
            };
        }
        swap_each!(words);
        swap_each!(counts);
    }
}

/// Which of the parts of these sizes holds the `nth` element, and which of its own that is.
fn locate(mut nth: usize, sizes: impl IntoIterator<Item = usize>) -> Option<(usize, usize)> {
    let part = sizes
        .into_iter()
        .position(|size| nth.checked_sub(size).map(|rest| nth = rest).is_none())?;
    Some((part, nth))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn random_picks_reach_every_slot_of_the_set_and_no_other() {
        let (mut rng, mut model) = (fastrand::Rng::with_seed(1), BTreeSet::new());
        let [mut set, mut other] = [(); 2].map(|()| SlotSet::default());
        assert_eq!(set.random(&mut rng), None);
        for _ in 0..400 {
            let (slot, present) = (rng.u16(..128) * 127 + rng.u16(..2), rng.bool());
            set.set(slot, present);
            _ = if present { model.insert(slot) } else { model.remove(&slot) };
            set.swap(&other);
            (set, other) = (other, set);
        }
        assert!(set.starting_at(0).eq(model.iter().copied()));
        assert_eq!((0..5000).filter_map(|_| set.random(&mut rng)).collect::<BTreeSet<_>>(), model);
    }
}
