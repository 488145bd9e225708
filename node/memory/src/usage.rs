//! Counts the bytes in use, without making threads contend for the count.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

/// A thread adds to the shared count only once it is this far off.
const MAX_DRIFT_BYTES: isize = 256 * 1024;

static USED: AtomicIsize = AtomicIsize::new(0);
static PEAK: AtomicIsize = AtomicIsize::new(0);

thread_local! {
    static DRIFT: Cell<isize> = const { Cell::new(0) };
    /// It is 0 unless the thread is sure to publish when it ends.
    static ALLOWED_DRIFT: Cell<isize> = const { Cell::new(0) };
    /// `DRIFT` at the start of the current [`DeferredGrowth`], if there is one.
    static DEFERRED_FROM: Cell<Option<isize>> = const { Cell::new(None) };
    static FAREWELL: Farewell = const { Farewell };
}

/// Without it, each thread that ended would leave the count wrong for good.
struct Farewell;

impl Drop for Farewell {
    fn drop(&mut self) {
        ALLOWED_DRIFT.set(0);
        publish();
    }
}

/// Exact for the calling thread's allocations, and within 256 KiB for each other thread's, apart
/// from any [`DeferredGrowth`].
pub fn used_bytes() -> usize {
    (USED.load(Relaxed) + DRIFT.get()).max(0) as usize
}

pub fn peak_bytes() -> usize {
    (PEAK.load(Relaxed) as usize).max(used_bytes())
}

#[inline(always)]
pub fn count(bytes: isize) {
    let drift = DRIFT.get() + bytes;
    DRIFT.set(drift);
    if drift.abs() > ALLOWED_DRIFT.get() {
        catch_up();
    }
}

#[cold]
fn catch_up() {
    // Registering a destructor does not call the global allocator.
    if FAREWELL.try_with(|_| ()).is_ok() {
        ALLOWED_DRIFT.set(MAX_DRIFT_BYTES);
    }
    publish();
}

/// As [`publish`], unless that would change little. A client's next request may run on another
/// worker, which has to see what this one allocated.
#[inline]
pub fn settle() {
    if DRIFT.get().abs() > 8 * 1024 {
        publish();
    }
}

/// While it exists, other threads see this thread's net frees, but not its net allocations. Its
/// owner can then record what the allocations are for before another thread evicts keys for them.
pub struct DeferredGrowth {
    outer: Option<isize>,
    /// It is not `Send`, because it changes thread-local state.
    thread: PhantomData<*const ()>,
}

impl DeferredGrowth {
    #[inline]
    pub fn start() -> Self {
        Self { outer: DEFERRED_FROM.replace(Some(DRIFT.get())), thread: PhantomData }
    }
}

impl Drop for DeferredGrowth {
    #[inline]
    fn drop(&mut self) {
        DEFERRED_FROM.set(self.outer);
        settle();
    }
}

/// Returns this thread's net allocations since its [`DeferredGrowth`] started, or 0 without one.
#[inline]
pub fn get_deferred_bytes() -> usize {
    DEFERRED_FROM.get().map_or(0, |start| (DRIFT.get() - start.max(0)).max(0) as usize)
}

/// Lets other threads see this one's allocations, unless a [`DeferredGrowth`] holds them back.
#[inline(never)]
pub fn publish() {
    if DEFERRED_FROM.get().is_some() && DRIFT.get() >= 0 {
        return;
    }
    let drift = DRIFT.replace(0);
    let used = USED.fetch_add(drift, Relaxed) + drift;
    if used > PEAK.load(Relaxed) {
        PEAK.fetch_max(used, Relaxed);
    }
}
