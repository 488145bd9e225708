//! Carries Memcached requests to the owners of their slots, over the bus's side channel.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use keelkv_control::{NodeId, Shard, View};
use keelkv_engine::BoxFuture;
use keelkv_memcache::{Parcel, Place, Router, Service, Undelivered};
use keelkv_wire::key_slot;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::Cluster;
use super::pubsub::Header;
use super::routes::Contact;
use crate::Node;
use crate::config::EndpointType;

/// The side channel loses messages when a connection breaks, even between healthy nodes.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long a probe waits for its reply before the caller retries. A later reply still counts.
const PROBE_TIMEOUT: Duration = Duration::from_millis(50);

/// Requests or replies follow it.
#[derive(Serialize, Deserialize)]
pub(super) enum Envelope {
    Requests {
        number: u64,
        count: usize,
        is_redirected: bool,
    },
    Replies {
        number: u64,
    },
    /// The owner lost its shard before the requests were committed.
    Abandoned {
        number: u64,
    },
}

type Replies = Option<Vec<u8>>;

pub(super) struct Courier {
    cluster: Arc<Cluster>,
    service: Arc<Service>,
    workers: Handle,
    next_number: AtomicU64,
    awaited: Mutex<HashMap<(NodeId, u64), oneshot::Sender<Replies>>>,
    /// The nodes that have replied since this process started, and since their last unanswered request.
    reachable_nodes: Mutex<HashSet<NodeId>>,
}

pub(super) fn start(node: &Arc<Node>, cluster: &Arc<Cluster>) -> Arc<Courier> {
    let courier = Arc::new(Courier {
        cluster: cluster.clone(),
        service: crate::memcached::service(node),
        workers: Handle::current(),
        // A reply to an earlier process must not be taken for one to this.
        next_number: AtomicU64::new(node.engine.clock.now_micros() * 1000),
        awaited: Mutex::default(),
        reachable_nodes: Mutex::default(),
    });
    courier.service.set_router(courier.clone());
    courier
}

impl Courier {
    pub(super) fn receive(self: &Arc<Self>, from: NodeId, envelope: Envelope, content: &[u8]) {
        let (number, replies) = match envelope {
            Envelope::Replies { number } => (number, Some(content.to_vec())),
            Envelope::Abandoned { number } => (number, None),
            Envelope::Requests { number, count, is_redirected } => {
                let parcel = Parcel { requests: content.to_vec(), count, is_redirected };
                let courier = self.clone();
                self.workers.spawn(async move {
                    match courier.service.clone().run_parcel(parcel).await {
                        Some(replies) => courier.send(from, Envelope::Replies { number }, &replies),
                        None => courier.send(from, Envelope::Abandoned { number }, &[]),
                    }
                });
                return;
            }
        };
        self.reachable_nodes.lock().insert(from);
        if let Some(awaited) = self.awaited.lock().remove(&(from, number)) {
            awaited.send(replies).ok();
        }
    }

    fn send(&self, to: NodeId, envelope: Envelope, content: &[u8]) -> bool {
        let frame = [&Header::Memcached(envelope).encode(), content].concat();
        self.cluster.bus.side().send(to, frame.into())
    }

    async fn carry(self: Arc<Self>, place: Place, parcel: Parcel) -> Result<Vec<u8>, Undelivered> {
        let view = self.cluster.view();
        let &to = view.topology.roster.get(&place).ok_or(Undelivered::Unsent)?;
        if to == view.me {
            return self.service.clone().run_parcel(parcel).await.ok_or(Undelivered::Unanswered);
        }
        // A node that is starting, or does not know this one yet, drops requests silently, and a write that gets no
        // reply cannot be repeated. An empty batch can, so it goes first.
        if !self.reachable_nodes.lock().contains(&to) {
            let probe = Parcel { requests: Vec::new(), count: 0, is_redirected: false };
            self.send_requests(to, probe, PROBE_TIMEOUT).await.or(Err(Undelivered::Unsent))?;
        }
        let replies = self.send_requests(to, parcel, PATIENCE).await;
        if replies == Err(Undelivered::Unanswered) {
            self.reachable_nodes.lock().remove(&to);
        }
        replies
    }

    /// Waits for the replies until `timeout` has passed or `to` has failed.
    async fn send_requests(
        &self,
        to: NodeId,
        parcel: Parcel,
        timeout: Duration,
    ) -> Result<Vec<u8>, Undelivered> {
        let (number, (sender, replies)) =
            (self.next_number.fetch_add(1, Relaxed), oneshot::channel());
        self.awaited.lock().insert((to, number), sender);
        let _awaiting = Awaiting(self, (to, number));
        let Parcel { requests, count, is_redirected } = parcel;
        if !self.send(to, Envelope::Requests { number, count, is_redirected }, &requests) {
            return Err(Undelivered::Unsent);
        }
        let mut views = self.cluster.bus.views();
        let failed = async { views.wait_for(|view| view.has_failed(to)).await.map(drop) };
        tokio::select! {
            biased;
            replies = replies => replies.ok().flatten().ok_or(Undelivered::Unanswered),
            _ = tokio::time::timeout(timeout, failed) => Err(Undelivered::Unanswered),
        }
    }
}

/// Forgets a parcel, also when its client has gone.
struct Awaiting<'a>(&'a Courier, (NodeId, u64));

impl Drop for Awaiting<'_> {
    fn drop(&mut self) {
        self.0.awaited.lock().remove(&self.1);
    }
}

fn primary(view: &View, shard: &Shard) -> Option<Place> {
    let primary = shard.primary.filter(|&primary| view.is_member && !view.has_failed(primary))?;
    Some(view.topology.members.get(&primary)?.raft_id)
}

impl Router for Courier {
    fn keeps_keys(&self) -> bool {
        true
    }

    fn places(&self, keys: &mut dyn Iterator<Item = &[u8]>) -> Vec<Option<Place>> {
        let view = self.cluster.view();
        let shards: Vec<_> = view
            .topology
            .shards
            .values()
            .map(|shard| (&shard.slots, primary(&view, shard)))
            .collect();
        let place = |slot| shards.iter().find(|(slots, _)| slots.contains(slot))?.1;
        keys.map(key_slot).map(place).collect()
    }

    fn place_at(&self, endpoint: &[u8]) -> Option<Place> {
        let view = self.cluster.view();
        let found = view.topology.members.iter().find(|(node, _)| {
            let contact = Contact::of(&view, **node);
            [EndpointType::Ip, EndpointType::Hostname, EndpointType::Unknown].into_iter().any(
                |kind| {
                    format!("{}:{}", contact.endpoint(kind), contact.profile.port).as_bytes()
                        == endpoint
                },
            )
        });
        found.map(|(_, member)| member.raft_id)
    }

    fn all_places(&self) -> Option<Vec<Place>> {
        let view = self.cluster.view();
        let serving = view.topology.shards.values().filter(|shard| !shard.slots.is_empty());
        serving.map(|shard| primary(&view, shard)).collect()
    }

    fn deliver(
        self: Arc<Self>,
        to: Place,
        parcel: Parcel,
    ) -> BoxFuture<Result<Vec<u8>, Undelivered>> {
        Box::pin(self.carry(to, parcel))
    }
}
