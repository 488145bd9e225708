//! The replicas that are connected to this node.

use std::sync::Arc;
use std::time::{Duration, Instant};

use keelkv_engine::{Client, Offset};
use parking_lot::Mutex;

use super::Greeting;
use crate::ReplicaReport;

#[derive(Default)]
pub struct Followers {
    all: Mutex<Vec<Arc<Follower>>>,
    pub(super) counts: Mutex<SyncCounts>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SyncCounts {
    pub full: u64,
    pub partial_accepted: u64,
    pub partial_refused: u64,
}

pub(super) struct Follower {
    pub client: Arc<Client>,
    pub greeting: Greeting,
    pub progress: Mutex<Progress>,
}

impl Follower {
    pub fn go_online(&self) {
        let mut progress = self.progress.lock();
        (progress.online, progress.heard_at) = (true, Instant::now());
    }
}

#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub online: bool,
    pub acknowledged: Offset,
    pub synced: Option<Offset>,
    pub heard_at: Instant,
}

impl Followers {
    pub fn reports(&self) -> Vec<ReplicaReport> {
        let report = |follower: &Arc<Follower>| {
            let (Progress { online, acknowledged, synced, heard_at }, greeting) =
                (*follower.progress.lock(), &follower.greeting);
            let remote =
                follower.client.endpoints.remote.rsplit_once(':').map_or("", |(host, _)| host);
            ReplicaReport {
                member: greeting.claim.map(|claim| claim.member),
                host: greeting
                    .host
                    .clone()
                    .unwrap_or_else(|| remote.trim_matches(['[', ']']).into()),
                port: greeting.port,
                online,
                acknowledged,
                synced,
                silent_for: heard_at.elapsed(),
            }
        };
        self.all.lock().iter().map(report).collect()
    }

    pub fn sync_counts(&self) -> SyncCounts {
        *self.counts.lock()
    }

    pub fn reset_sync_counts(&self) {
        *self.counts.lock() = SyncCounts::default();
    }

    /// How many are online and were heard from within `max_lag`, in whole seconds as Redis counts.
    pub fn good(&self, max_lag: Duration) -> usize {
        self.count(|progress| progress.heard_at.elapsed().as_secs() <= max_lag.as_secs())
    }

    /// They connect again, and so learn the log's new name.
    pub(crate) fn disconnect_all(&self) {
        self.all.lock().drain(..).for_each(|follower| follower.client.close());
    }

    pub(super) fn count(&self, accept: impl Fn(Progress) -> bool) -> usize {
        let all = self.all.lock();
        all.iter()
            .map(|follower| *follower.progress.lock())
            .filter(|&progress| progress.online && accept(progress))
            .count()
    }

    /// Whether some replica acknowledges only once a second unless it is asked to.
    pub(super) fn any_needs_asking(&self) -> bool {
        self.all.lock().iter().any(|follower| !follower.greeting.acknowledges_at_once)
    }

    /// A member's new link replaces its old one, and those of its earlier incarnations.
    pub(super) fn add(&self, client: Arc<Client>, greeting: Greeting) -> Arc<Follower> {
        let mut all = self.all.lock();
        let replaced = all.extract_if(.., |other| {
            let claims = other.greeting.claim.zip(greeting.claim);
            claims.is_some_and(|(old, new)| {
                old.member.node == new.member.node && old.member <= new.member
            })
        });
        replaced.for_each(|old| old.client.close());
        let progress =
            Progress { online: false, acknowledged: 0, synced: None, heard_at: Instant::now() };
        let follower = Arc::new(Follower { client, greeting, progress: Mutex::new(progress) });
        all.push(follower.clone());
        follower
    }

    pub(super) fn remove(&self, follower: &Arc<Follower>) {
        self.all.lock().retain(|other| !Arc::ptr_eq(other, follower));
    }
}
