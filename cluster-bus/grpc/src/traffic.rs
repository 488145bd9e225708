//! Counts messages, logs dropped ones, and lists the open connections, for CLUSTER INFO and CLUSTER LINKS.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use keelkv_control::NodeId;

const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// The counters of one lane.
#[derive(Default)]
pub struct Traffic {
    pub messages_sent: AtomicU64,
    pub messages_received: AtomicU64,
    /// For want of room in a link's queue.
    pub messages_dropped: AtomicU64,
    /// Still queued when their connection failed.
    pub messages_lost: AtomicU64,
    /// Outgoing connections that failed after they were established.
    pub links_broken: AtomicU64,
    /// Published messages that are known not to have reached a node, for any reason.
    pub published_dropped: AtomicU64,
    pub bytes_sent: AtomicU64,
    last_warning: Mutex<Option<Instant>>,
    links: Mutex<BTreeMap<u64, LinkInfo>>,
    listed: AtomicU64,
}

#[derive(Clone, Copy)]
pub enum Peer {
    To(SocketAddr),
    From(NodeId),
}

#[derive(Clone)]
pub struct LinkInfo {
    pub peer: Peer,
    pub opened: SystemTime,
    pub queued_bytes: Arc<AtomicUsize>,
}

/// Keeps a link in the list.
pub(crate) struct Listing(Arc<Traffic>, u64);

impl Traffic {
    pub fn links(&self) -> Vec<LinkInfo> {
        self.lock().values().cloned().collect()
    }

    /// Adds `count` to `published_dropped`, and logs `reason` at most once per `WARNING_INTERVAL`.
    pub fn record_dropped_published(&self, count: u64, reason: impl Display) {
        let total = self.published_dropped.fetch_add(count, Relaxed) + count;
        if count > 0 && self.try_start_warning_interval() {
            tracing::warn!(count, total, "Dropping published messages: {reason}");
        }
    }

    /// Counts a message that was refused because `limit_bytes` are queued for `address`.
    pub(crate) fn record_queue_overflow(
        &self,
        address: SocketAddr,
        limit_bytes: usize,
        published_count: u64,
    ) {
        let total = self.messages_dropped.fetch_add(1, Relaxed) + 1;
        let reason = format_args!("the queue for {address} exceeds {limit_bytes} bytes");
        if published_count > 0 {
            self.record_dropped_published(published_count, reason);
        } else if self.try_start_warning_interval() {
            tracing::warn!(total, "Dropping bus messages: {reason}");
        }
    }

    /// Counts `count` frames that were queued for a connection to `address` that has failed.
    pub(crate) fn record_lost(&self, address: SocketAddr, count: u64, published_count: u64) {
        self.messages_lost.fetch_add(count, Relaxed);
        let reason = format_args!("the connection to {address} failed");
        self.record_dropped_published(published_count, reason);
    }

    /// Returns false if the previous warning is less than `WARNING_INTERVAL` old.
    fn try_start_warning_interval(&self) -> bool {
        let mut last_warning = self.last_warning.lock().unwrap_or_else(PoisonError::into_inner);
        let is_due = last_warning.is_none_or(|time| time.elapsed() > WARNING_INTERVAL);
        if is_due {
            *last_warning = Some(Instant::now());
        }
        is_due
    }

    pub(crate) fn list(self: &Arc<Self>, peer: Peer, queued_bytes: Arc<AtomicUsize>) -> Listing {
        let key = self.listed.fetch_add(1, Relaxed);
        self.lock().insert(key, LinkInfo { peer, opened: SystemTime::now(), queued_bytes });
        Listing(self.clone(), key)
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, LinkInfo>> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}
