//! The items that writers have saved for a snapshot before changing them.

use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use keelkv_engine::{DbId, Sink, memory};
use keelkv_types::Item;
use parking_lot::Mutex;

/// Writers wait while what they have saved, and is not yet taken, is more than both of these.
const MAX_WAITING_BYTES: usize = 4 << 20;
const MAX_WAITING_PERCENT_OF_MEMORY: usize = 1;
/// A share takes memory only as its value changes, so this many may wait whatever their size.
const MAX_WAITING_GIANTS: usize = 8;

/// Items in the form in which the snapshot's reader passes them on.
pub trait Encoding: Send {
    type Taken: Default;

    /// Returns how many bytes it holds afterwards.
    fn add(&mut self, db: DbId, item: &Item) -> usize;
    fn take_all(&mut self) -> Self::Taken;
}

pub struct Rescued<E> {
    /// `None` once nobody will take them.
    waiting: Mutex<Option<Waiting<E>>>,
    max_bytes: usize,
    congested: AtomicBool,
}

struct Waiting<E> {
    small: E,
    small_bytes: usize,
    big: Vec<(DbId, Item)>,
    big_bytes: usize,
}

impl<E: Encoding> Rescued<E> {
    pub fn new(small: E) -> Self {
        let waiting = Waiting { small, small_bytes: 0, big: Vec::new(), big_bytes: 0 };
        let max_bytes =
            MAX_WAITING_BYTES.max(memory::used_bytes() / 100 * MAX_WAITING_PERCENT_OF_MEMORY);
        Self { waiting: Mutex::new(Some(waiting)), max_bytes, congested: false.into() }
    }

    /// The small items, encoded, and the big ones.
    pub fn take(&self) -> (E::Taken, Vec<(DbId, Item)>) {
        let mut taken = Default::default();
        self.change(|waiting| {
            (waiting.small_bytes, waiting.big_bytes) = (0, 0);
            taken = (waiting.small.take_all(), mem::take(&mut waiting.big));
        });
        taken
    }

    pub fn close(&self) {
        let _dropped_unlocked = self.waiting.lock().take();
        self.congested.store(false, Relaxed);
    }

    fn change(&self, change: impl FnOnce(&mut Waiting<E>)) {
        if let Some(waiting) = &mut *self.waiting.lock() {
            change(waiting);
            self.congested.store(waiting.small_bytes + waiting.big_bytes > self.max_bytes, Relaxed);
        }
    }
}

impl<E: Encoding> Sink for Rescued<E> {
    fn save(&self, db: DbId, item: &Item) {
        self.change(|waiting| waiting.small_bytes = waiting.small.add(db, item));
    }

    fn keep(&self, db: DbId, item: Item) {
        self.change(|waiting| {
            waiting.big_bytes += item.memory_bytes().min(self.max_bytes / MAX_WAITING_GIANTS);
            waiting.big.push((db, item));
        });
    }

    fn is_congested(&self) -> bool {
        self.congested.load(Relaxed)
    }
}
