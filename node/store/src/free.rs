//! Frees big things on a thread of their own, so that no command waits for it.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::thread;

use keelkv_types::Item;

static PENDING: AtomicU64 = AtomicU64::new(0);
static PENDING_BYTES: AtomicUsize = AtomicUsize::new(0);
static FREED: AtomicU64 = AtomicU64::new(0);

type Job = (Box<dyn Send>, u64);

static QUEUE: LazyLock<Sender<Job>> = LazyLock::new(|| {
    let (queue, jobs) = mpsc::channel::<Job>();
    let work = move || {
        for (garbage, objects) in jobs {
            drop(garbage);
            if PENDING.load(Relaxed) == objects {
                keelkv_memory::slabs::empty_thread_cache();
            }
            keelkv_memory::publish();
            FREED.fetch_add(objects, Relaxed);
            PENDING.fetch_sub(objects, Relaxed);
        }
    };
    thread::Builder::new().name("free".into()).spawn(work).expect("a thread can be started");
    queue
});

#[inline]
pub fn discard(item: Item) {
    if item.large().is_some_and(|large| large.is_slow_to_free()) {
        let bytes = item.memory_bytes();
        PENDING_BYTES.fetch_add(bytes, Relaxed);
        in_background((item, Pending(bytes)));
    }
}

/// Counts as pending until it is dropped.
struct Pending(usize);

impl Drop for Pending {
    fn drop(&mut self) {
        PENDING_BYTES.fetch_sub(self.0, Relaxed);
    }
}

/// The size of the discarded items that have yet to be freed.
pub fn pending_bytes() -> usize {
    PENDING_BYTES.load(Relaxed)
}

pub fn in_background(garbage: impl Send + 'static) {
    objects_in_background(garbage, 1);
}

/// `objects` is how many values `garbage` holds, for the statistics.
pub fn objects_in_background(garbage: impl Send + 'static, objects: u64) {
    PENDING.fetch_add(objects, Relaxed);
    QUEUE.send((Box::new(garbage), objects)).expect("the freeing thread never ends");
}

pub fn pending_objects() -> u64 {
    PENDING.load(Relaxed)
}

pub fn freed_objects() -> u64 {
    FREED.load(Relaxed)
}
