//! Adds up clients' memory for `maxmemory-clients auto`, so that keys are not evicted for it.
//!
//! Growth is charged before other threads can see it in the allocator's count, which takes a
//! [`DeferredGrowth`]. Freed memory leaves that count before its charge does. So no thread ever
//! takes a client's memory for the data's.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;
use keelkv_memory::{DeferredGrowth, get_allocation_size};

use super::{Client, Gauge, Labels, Mailbox};

/// Charges are rounded down to a multiple of this, so small requests write to no shared memory.
const GRANULARITY_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemorySize {
    /// What counts towards the clients' limit.
    pub used_bytes: usize,
    /// What is left out of the comparison with `maxmemory`.
    pub allocated_bytes: usize,
    /// Values that replies share with keys. They take memory of their own only once their key has
    /// changed, which a reply cannot tell. They are in neither of the other fields.
    pub borrowed_bytes: usize,
}

impl MemorySize {
    /// A buffer counts as at least half full, so that unused capacity is bounded too.
    #[inline]
    pub fn from_buffer(pending_bytes: usize, capacity: usize) -> Self {
        Self {
            used_bytes: pending_bytes.max(capacity / 2),
            allocated_bytes: get_allocation_size(capacity),
            borrowed_bytes: 0,
        }
    }

    #[inline]
    pub fn from_bytes(bytes: usize) -> Self {
        Self { used_bytes: bytes, allocated_bytes: bytes, borrowed_bytes: 0 }
    }

    #[inline]
    fn round_down(self) -> Self {
        let round = |bytes: usize| bytes - bytes % GRANULARITY_BYTES;
        Self {
            used_bytes: round(self.used_bytes),
            allocated_bytes: round(self.allocated_bytes),
            ..self
        }
    }
}

impl std::ops::Add for MemorySize {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self {
            used_bytes: self.used_bytes + other.used_bytes,
            allocated_bytes: self.allocated_bytes + other.allocated_bytes,
            borrowed_bytes: self.borrowed_bytes + other.borrowed_bytes,
        }
    }
}

/// The sum of all clients' charges.
#[derive(Default)]
pub struct MemoryAccount {
    is_enabled: AtomicBool,
    totals: CachePadded<Totals>,
}

#[derive(Default)]
struct Totals {
    used_bytes: AtomicUsize,
    allocated_bytes: AtomicUsize,
    borrowed_bytes: AtomicUsize,
}

impl MemoryAccount {
    #[inline]
    pub fn is_enabled(&self) -> bool {
        self.is_enabled.load(Relaxed)
    }

    /// Returns whether it was enabled before.
    pub(crate) fn set_enabled(&self, is_enabled: bool) -> bool {
        self.is_enabled.swap(is_enabled, Relaxed)
    }

    /// Returns a guard to hold while a client's memory may grow, or `None` if nothing is charged.
    #[inline]
    pub fn defer_growth(&self) -> Option<DeferredGrowth> {
        self.is_enabled().then(DeferredGrowth::start)
    }

    #[inline]
    pub fn get_total(&self) -> MemorySize {
        MemorySize {
            used_bytes: self.totals.used_bytes.load(Relaxed),
            allocated_bytes: self.totals.allocated_bytes.load(Acquire),
            borrowed_bytes: self.totals.borrowed_bytes.load(Acquire),
        }
    }
}

/// One client's part of the totals. It changes only under the lock of the client's mailbox.
#[derive(Default)]
pub(super) struct Charge {
    used_bytes: Gauge,
    allocated_bytes: Gauge,
    borrowed_bytes: Gauge,
}

impl Mailbox {
    pub(super) fn get_memory_size(&self) -> MemorySize {
        MemorySize::from_buffer(self.out.bytes.len(), self.out.bytes.capacity()).round_down()
    }
}

impl Client {
    #[inline]
    pub fn get_memory_charge(&self) -> MemorySize {
        MemorySize {
            used_bytes: self.charge.used_bytes.get(),
            allocated_bytes: self.charge.allocated_bytes.get(),
            borrowed_bytes: self.charge.borrowed_bytes.get(),
        }
    }

    /// Charges the client for its connection's `buffers`, its mail and its session's state.
    #[inline]
    pub fn update_memory_charge(&self, buffers: MemorySize) {
        let size = (buffers + MemorySize::from_bytes(self.get_state_bytes())).round_down();
        if size != self.get_memory_charge() {
            let mailbox = self.mailbox.lock();
            self.replace_charge(&mailbox, size + mailbox.get_memory_size());
        }
    }

    /// Makes the client's memory count towards `maxmemory`, until the next update or mail.
    pub fn clear_memory_charge(&self) {
        if self.get_memory_charge() != MemorySize::default() {
            self.replace_charge(&self.mailbox.lock(), MemorySize::default());
        }
    }

    /// Adds what `mailbox` has grown by since it had `previous_size`.
    pub(super) fn charge_mail(&self, mailbox: &Mailbox, previous_size: MemorySize) {
        let size = mailbox.get_memory_size();
        if size != previous_size {
            let growth = MemorySize {
                used_bytes: size.used_bytes.saturating_sub(previous_size.used_bytes),
                allocated_bytes: size.allocated_bytes.saturating_sub(previous_size.allocated_bytes),
                borrowed_bytes: 0,
            };
            self.replace_charge(mailbox, self.get_memory_charge() + growth);
        }
    }

    /// The memory of a closed client is about to be freed, so no other client is closed for it.
    pub(super) fn release_used_charge(&self) {
        self.replace_charge(&self.mailbox.lock(), self.get_memory_charge());
    }

    /// Frees the mail and labels of a client that has ended, which a tracker may still refer to.
    pub(super) fn free_buffers(&self) {
        self.update_labels(|labels| *labels = Labels::default());
        self.mailbox.lock().out.bytes = Vec::new();
        self.clear_memory_charge();
    }

    fn replace_charge(&self, _locked: &Mailbox, mut size: MemorySize) {
        let Some(account) = &self.account else { return };
        let previous = self.get_memory_charge();
        if self.is_closed() {
            size.used_bytes = 0;
        }
        if size.allocated_bytes < previous.allocated_bytes
            || size.borrowed_bytes < previous.borrowed_bytes
        {
            keelkv_memory::publish();
        }
        self.charge.used_bytes.set(size.used_bytes);
        self.charge.allocated_bytes.set(size.allocated_bytes);
        self.charge.borrowed_bytes.set(size.borrowed_bytes);
        let Totals { used_bytes, allocated_bytes, borrowed_bytes } = &*account.totals;
        if size.borrowed_bytes != previous.borrowed_bytes {
            borrowed_bytes
                .fetch_add(size.borrowed_bytes.wrapping_sub(previous.borrowed_bytes), Release);
        }
        used_bytes.fetch_add(size.used_bytes.wrapping_sub(previous.used_bytes), Relaxed);
        allocated_bytes
            .fetch_add(size.allocated_bytes.wrapping_sub(previous.allocated_bytes), Release);
    }
}
