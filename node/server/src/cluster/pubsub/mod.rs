//! Carries published messages to the nodes that have a subscriber, over the bus's side channel.

mod interest;
mod sender;

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

use keelkv_bus::SideMessage;
use keelkv_engine::{BoxFuture, Relay, Seen, Topic};
use keelkv_wire::{RequestLimits, Requests, Scanner};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{MissedTickBehavior, interval, timeout};

use self::interest::{Interests, Note, Outgoing, Standing};
use super::{Cluster, Observer};
use crate::Node;

const TICK: Duration = Duration::from_millis(50);
/// SUBSCRIBE waits no longer for a node that neither answers nor is found to have failed.
const MAX_SUBSCRIBE_WAIT: Duration = Duration::from_secs(5);
/// Messages are dropped while this much waits for its commit.
const MAX_QUEUED_BYTES: usize = 256 << 20;
/// A client that has published much waits while this much has yet to be given to the bus.
const CROWDED_BYTES: usize = 1 << 20;

/// The start of a payload. A change of format takes a new variant.
#[derive(Serialize, Deserialize)]
pub(super) enum Header {
    Interest(Note),
    /// PUBLISH and SPUBLISH requests follow.
    Messages,
    Memcached(super::memcached::Envelope),
    Move(super::moves::Note),
    Vitals(super::overview::Message),
}

impl Header {
    pub(super) fn encode(&self) -> Vec<u8> {
        postcard::to_vec(self).expect("a header can be encoded")
    }
}

struct Mesh {
    cluster: Arc<Cluster>,
    interests: RwLock<Interests>,
    /// Spares PUBLISH the lock while no other node wants anything.
    has_audience: AtomicBool,
    known_version: watch::Sender<u64>,
    queue: mpsc::UnboundedSender<(Vec<u8>, Seen)>,
    queued_bytes: AtomicUsize,
    has_room: Notify,
}

pub(super) fn start(node: &Arc<Node>, cluster: &Arc<Cluster>) -> Observer {
    let (queue, queued) = mpsc::unbounded_channel();
    let mesh = Arc::new(Mesh {
        cluster: cluster.clone(),
        interests: RwLock::new(Interests::new(cluster.bus.view().incarnation)),
        has_audience: AtomicBool::new(true),
        known_version: watch::Sender::new(0),
        queue,
        queued_bytes: AtomicUsize::new(0),
        has_room: Notify::new(),
    });
    mesh.update(|interests, _| mesh.follow(interests));
    node.engine.set_relay(mesh.clone());
    let (receiver, engine) = (mesh.clone(), node.engine.clone());
    let move_notes = super::moves::notes(node, cluster);
    let courier = super::memcached::start(node, cluster);
    cluster.bus.side().receive_with(move |SideMessage { from, payload }| {
        match postcard::take_from_bytes(&payload) {
            Ok((Header::Interest(note), _)) => {
                receiver.update(|all, out| all.receive(from, note, out))
            }
            Ok((Header::Messages, requests)) => with_messages(requests, |messages| {
                engine.deliver(messages.map(|(_, message)| message));
            }),
            Ok((Header::Move(note), _)) => move_notes(from, note),
            Ok((Header::Memcached(envelope), content)) => courier.receive(from, envelope, content),
            Ok((Header::Vitals(message), _)) => receiver.cluster.receive_vitals(from, message),
            Err(error) => tracing::debug!(%from, %error, "Cannot read a message about pub/sub"),
        }
    });
    tokio::spawn(mesh.clone().keep_up());
    tokio::spawn(sender::send_committed(mesh.clone(), node.clone(), queued));
    Box::new(move |_| mesh.update(|interests, _| mesh.follow(interests)))
}

/// Its kind of channel, the channel, and the text.
type Message<'a> = (Topic, &'a [u8], &'a [u8]);

/// Each with the request that it came in.
type Messages<'i, 'a> = &'i mut dyn Iterator<Item = (&'a [u8], Message<'a>)>;

fn with_messages(bytes: &[u8], visit: impl for<'a> FnOnce(Messages<'_, 'a>)) {
    let (mut scanner, mut requests) = (Scanner::default(), Requests::default());
    scanner.scan(bytes, RequestLimits::LOG, usize::MAX, &mut requests);
    visit(&mut requests.spans.iter().filter_map(|span| {
        let &[command, channel, text] = &requests.args[span.args.clone()] else { return None };
        let topic = if command == Topic::Shard.publishing_command() {
            Topic::Shard
        } else {
            Topic::Channel
        };
        Some((&bytes[span.bytes.clone()], (topic, channel, text)))
    }));
}

impl Mesh {
    /// Counts and logs the messages in `requests`, which are not sent to any other node.
    fn record_dropped(&self, requests: &[u8], reason: impl Display) {
        with_messages(requests, |messages| {
            let traffic = self.cluster.bus.side().get_traffic();
            traffic.record_dropped_published(messages.count() as u64, reason);
        });
    }

    /// Notes are sent under the lock, which keeps them in order.
    fn update<T>(&self, change: impl FnOnce(&mut Interests, &mut Outgoing) -> T) -> T {
        let (mut interests, mut out) = (self.interests.write(), Outgoing::new());
        let result = change(&mut interests, &mut out);
        self.has_audience.store(interests.has_audience(), SeqCst);
        for (to, note) in out {
            self.cluster.bus.side().send(to, Header::Interest(note).encode().into());
        }
        let known = interests.known_version();
        self.known_version.send_if_modified(|old| {
            std::mem::replace(old, known) != known && self.known_version.receiver_count() > 0
        });
        result
    }

    /// Takes the latest view, even if that is not yet in force.
    fn follow(&self, interests: &mut Interests) {
        let view = self.cluster.bus.views().borrow().clone();
        interests.set_incarnation(view.incarnation);
        let members = &view.topology.members;
        let our_shard = members.get(&view.me).map(|member| member.shard);
        let others = members.iter().filter(|(node, _)| view.is_member && **node != view.me);
        let standings = others.map(|(&node, member)| {
            (
                node,
                Standing {
                    live: !view.has_failed(node),
                    in_our_shard: Some(member.shard) == our_shard,
                },
            )
        });
        interests.set_peers(standings.collect());
    }

    async fn keep_up(self: Arc<Self>) {
        let (mut views, mut ticks) = (self.cluster.bus.views(), interval(TICK));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            // A long script keeps a view from coming into force.
            let is_news = views.borrow_and_update().has_changed();
            self.update(|interests, out| {
                if is_news {
                    self.follow(interests);
                }
                interests.tick(out);
            });
        }
    }
}

impl Relay for Mesh {
    fn note_interest(&self, topic: Topic, name: &[u8], present: bool) {
        self.interests.write().set_own(topic, name, present);
    }

    fn spread_interest(&self) -> Option<BoxFuture<()>> {
        let version = self.update(|interests, out| {
            interests.send_changes(out);
            interests.version()
        });
        if *self.known_version.borrow() >= version {
            return None;
        }
        let mut known = self.known_version.subscribe();
        Some(Box::pin(async move {
            if timeout(MAX_SUBSCRIBE_WAIT, known.wait_for(|&known| known >= version)).await.is_err()
            {
                tracing::warn!(
                    "A node has not confirmed a subscription, and may not send its messages yet"
                );
            }
        }))
    }

    fn is_wanted(&self, topic: Topic, channel: &[u8]) -> bool {
        let mut wanted = false;
        if self.has_audience.load(SeqCst) {
            self.interests.read().find_audience(topic, channel, |_| wanted = true);
        }
        wanted
    }

    fn forward(&self, requests: Vec<u8>, seen: Seen) {
        if self.queued_bytes.load(Relaxed) > MAX_QUEUED_BYTES {
            let reason = format_args!("more than {MAX_QUEUED_BYTES} bytes wait for a commit");
            return self.record_dropped(&requests, reason);
        }
        self.queued_bytes.fetch_add(requests.len(), Relaxed);
        self.queue.send((requests, seen)).ok();
    }

    fn wait_for_room(self: Arc<Self>) -> Option<BoxFuture<()>> {
        if self.queued_bytes.load(SeqCst) <= CROWDED_BYTES {
            return None;
        }
        Some(Box::pin(async move {
            let room = self.has_room.notified();
            if self.queued_bytes.load(SeqCst) > CROWDED_BYTES {
                room.await;
            }
        }))
    }
}
