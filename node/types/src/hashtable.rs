//! The large form of hashes and sets: a table with an item for each field or member.

use fastrand::Rng;

use crate::table::{END, Place};
use crate::{Item, ItemTable, KeyHash, Large, UnixMs};

/// How many segments one call of [`Hashtable::remove_expired`] looks through.
const SWEEP_SEGMENTS: usize = 2;
/// About this many items are freed in the time that it takes to wake a thread.
const MAX_QUICK_FREES: usize = 512;
const PREFETCHED_MEMBERS: usize = 32;

#[derive(Clone)]
pub struct Hashtable {
    items: ItemTable,
    item_bytes: usize,
    /// Nothing expires before this time.
    due: UnixMs,
    sweep_cursor: usize,
}

impl Default for Hashtable {
    fn default() -> Self {
        Self { items: ItemTable::default(), item_bytes: 0, due: UnixMs::MAX, sweep_cursor: 0 }
    }
}

impl Hashtable {
    /// Of items with the same key, the last is kept.
    pub(crate) fn of_items(items: impl Iterator<Item = Item>) -> Self {
        let (mut count, mut item_bytes) = (0, 0);
        let items = ItemTable::of_items(items.inspect(|item| {
            (count, item_bytes) = (count + 1, item_bytes + item.memory_bytes());
        }));
        if items.len() < count {
            item_bytes = items.iter().map(Item::memory_bytes).sum();
        }
        Self { due: items.due(), items, item_bytes, sweep_cursor: 0 }
    }

    #[inline]
    pub(crate) fn items(&self) -> &ItemTable {
        &self.items
    }

    #[inline]
    pub(crate) fn due(&self) -> Option<UnixMs> {
        (self.due != UnixMs::MAX).then_some(self.due)
    }

    #[inline]
    pub(crate) fn find(&self, key: &[u8]) -> Place {
        self.items.find(KeyHash::of(key), key)
    }

    #[inline]
    pub(crate) fn insert_at(
        &mut self,
        vacant: Place,
        key: &[u8],
        value: &[u8],
        deadline: Option<UnixMs>,
    ) {
        let item = Item::member(key, value, deadline);
        self.item_bytes += item.memory_bytes();
        self.due = self.due.min(deadline.unwrap_or(UnixMs::MAX));
        self.items.insert_at(vacant, item);
    }

    /// Changes the item at `place`, and says whether there is one.
    #[inline]
    pub(crate) fn update_at(&mut self, place: Place, change: impl FnOnce(&mut Item)) -> bool {
        let Some(item) = self.items.at_mut(place) else { return false };
        self.item_bytes -= item.memory_bytes();
        change(item);
        self.item_bytes += item.memory_bytes();
        if let Some(deadline) = item.deadline() {
            self.due = self.due.min(deadline);
            self.items.note_due(place, deadline);
        }
        true
    }

    #[inline]
    pub(crate) fn remove_at(&mut self, place: Place) -> Option<Item> {
        self.items.remove_at(place).inspect(|item| self.item_bytes -= item.memory_bytes())
    }

    /// Removes a bounded number of items that expired before `now`, and returns their keys.
    pub(crate) fn remove_expired(&mut self, now: UnixMs) -> Vec<Vec<u8>> {
        let mut keys = Vec::new();
        for _ in 0..SWEEP_SEGMENTS {
            let note = |item: &Item| keys.push(item.key().to_vec());
            let next = self.items.sweep(self.sweep_cursor, now, note);
            self.sweep_cursor = next.unwrap_or(0);
            if next.is_none() {
                self.due = self.items.due();
                break;
            }
        }
        for key in &keys {
            self.remove_at(self.find(key));
        }
        keys
    }

    pub(crate) fn is_amid_sweep(&self) -> bool {
        self.sweep_cursor != 0
    }

    /// One step of a scan whose cursor is 0 at the start and at the end.
    pub(crate) fn scan<'a>(
        &'a self,
        cursor: u64,
        count: usize,
        visit: impl FnMut(&'a Item),
    ) -> u64 {
        Some(self.items.scan(cursor, count, visit)).filter(|&next| next < END).unwrap_or(0)
    }

    /// Up to `count` different items.
    pub(crate) fn sample(&self, count: usize, rng: &mut Rng) -> Vec<&Item> {
        if count > self.items.len() / 4 {
            return sample(self.items.iter(), count, rng);
        }
        let mut seen = hashbrown::HashSet::with_capacity(count);
        std::iter::from_fn(|| self.items.random(rng))
            .filter(|&item| seen.insert(std::ptr::from_ref(item)))
            .inspect(|item| item.prefetch())
            .take(count)
            .collect()
    }
}

/// Up to `count` of `all`, each as likely as any other. If that is all, they keep their order.
pub fn sample<T>(mut all: impl Iterator<Item = T>, count: usize, rng: &mut Rng) -> Vec<T> {
    let mut chosen: Vec<T> = all.by_ref().take(count).collect();
    for (index, candidate) in (chosen.len()..).zip(all) {
        if let Some(place) = chosen.get_mut(rng.usize(..=index)) {
            *place = candidate;
        }
    }
    chosen
}

/// `count` different numbers below `len`, which must be far more.
pub(crate) fn sample_indexes(
    len: usize,
    count: usize,
    rng: &mut Rng,
) -> impl Iterator<Item = usize> {
    let mut seen = hashbrown::HashSet::with_capacity(count);
    std::iter::repeat_with(move || rng.usize(..len))
        .filter(move |&index| seen.insert(index))
        .take(count)
}

impl Item {
    /// If this is a large hash or set, takes one of the steps, counted by `round`, that load these
    /// fields or members ahead of their use. False after the last.
    #[inline]
    pub fn prefetch_members<'a>(&self, keys: impl Iterator<Item = &'a [u8]>, round: u8) -> bool {
        let Some(Hashtable { items, .. }) = self.boxed() else { return false };
        let hashes = keys.take(PREFETCHED_MEMBERS).map(KeyHash::of);
        if round == 0 {
            return hashes.map(|hash| items.prefetch_cells(hash)).count() > 0;
        }
        hashes.filter_map(|hash| items.candidate(hash)).for_each(Item::prefetch);
        false
    }
}

impl Large for Hashtable {
    #[inline]
    fn elements(&self) -> usize {
        self.items.len()
    }

    #[inline]
    fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.items.memory_bytes() + self.item_bytes
    }

    fn is_slow_to_free(&self) -> bool {
        self.items.len() > MAX_QUICK_FREES
    }

    fn encoding(&self) -> &'static str {
        "hashtable"
    }

    fn duplicate(&self) -> Box<dyn Large> {
        Box::new(self.clone())
    }

    fn share_parts(&mut self) {
        self.items.share_parts();
    }
}
