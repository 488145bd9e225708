//! Remembers the keys that an LFU policy has evicted lately. One that comes back has shown that it
//! is no scan's, and would otherwise go again before its next use.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use keelkv_types::KeyHash;

const GHOSTS_PER_KEY: usize = 4;
/// They take about this share of the memory in use, at most.
const MAX_PERCENT: usize = 1;

/// Each holds a byte of its key's hash, until a later key takes its place.
pub(crate) struct Ghosts(Vec<AtomicU8>);

impl Ghosts {
    /// New ones for a cache of this size, unless `old` are about as many.
    pub(super) fn refitted(old: Option<&Self>, keys: usize, bytes: usize) -> Option<Self> {
        let wanted = (keys * GHOSTS_PER_KEY).min(bytes / 100 * MAX_PERCENT);
        let fits = old.is_some_and(|old| (wanted / 2..=wanted * 2).contains(&old.0.len()));
        // Zeroed memory is not touched until it is used.
        (!fits).then(|| Self(vec![0; wanted].into_iter().map(AtomicU8::new).collect()))
    }

    pub(super) fn add(&self, key: KeyHash) {
        place(&self.0, key).inspect(|(ghost, mark)| ghost.store(*mark, Relaxed));
    }

    /// It is wrong about one in 255 of the keys that were never added.
    #[inline]
    pub fn contains(&self, key: KeyHash) -> bool {
        place(&self.0, key).is_some_and(|(ghost, mark)| ghost.load(Relaxed) == mark)
    }
}

fn place(ghosts: &[AtomicU8], key: KeyHash) -> Option<(&AtomicU8, u8)> {
    let bits = key.bits();
    let index = (u128::from(bits) * ghosts.len() as u128) >> 64;
    Some((ghosts.get(index as usize)?, (bits as u8).max(1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recent_keys_are_remembered_and_old_ones_fade() {
        let ghosts = Ghosts::refitted(None, 2500, 1 << 30).unwrap();
        let hash = |number: usize| KeyHash::of(format!("key:{number}").as_bytes());
        (0..100_000).map(hash).for_each(|key| ghosts.add(key));
        let known = |first| (first..first + 1000).filter(|&key| ghosts.contains(hash(key))).count();
        let [old, recent, unseen] = [0, 99_000, 100_000].map(known);
        assert!(old < 50 && recent > 800 && unseen < 50, "{old} {recent} {unseen}");
    }
}
