//! Gives published messages to the bus, no faster than the nodes that are working take them.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytes::Bytes;
use keelkv_control::NodeId;
use keelkv_engine::Seen;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::sleep;

use super::{CROWDED_BYTES, Header, Mesh, with_messages};
use crate::Node;

const FRAME_BYTES: usize = 256 << 10;
/// With this much waiting for a node, the next frame waits until that has taken some.
const BUSY_BYTES: usize = 2 << 20;
/// A node that takes nothing for this long holds up publishers no longer.
const PATIENCE: Duration = Duration::from_millis(500);
/// At most this share of `maxmemory` then waits for it, because keys are evicted to make the room.
const SHARE_OF_LIMIT: usize = 16;
const POLL_PERIOD: Duration = Duration::from_millis(1);

/// An encoded [`Header::Messages`] and the requests that follow it.
#[derive(Clone)]
struct Frame<B> {
    payload: B,
    message_count: u64,
}

impl Frame<Vec<u8>> {
    fn new() -> Self {
        Self { payload: Header::Messages.encode(), message_count: 0 }
    }

    fn append_request(&mut self, request: &[u8]) {
        self.payload.extend_from_slice(request);
        self.message_count += 1;
    }

    fn into_shared(self) -> Frame<Bytes> {
        Frame { payload: self.payload.into(), message_count: self.message_count }
    }
}

struct Sender {
    mesh: Arc<Mesh>,
    node: Arc<Node>,
    /// The frames that are being filled, and those that are ready.
    open: BTreeMap<NodeId, Frame<Vec<u8>>>,
    full: Vec<(NodeId, Frame<Bytes>)>,
}

pub(super) async fn send_committed(
    mesh: Arc<Mesh>,
    node: Arc<Node>,
    mut queued: UnboundedReceiver<(Vec<u8>, Seen)>,
) {
    let mut sender = Sender { mesh, node, open: BTreeMap::new(), full: Vec::new() };
    let mut batches = Vec::new();
    while queued.recv_many(&mut batches, 1024).await > 0 {
        for (requests, seen) in batches.drain(..) {
            let bytes = requests.len();
            if sender.node.log.commit.wait(seen).await.is_ok() {
                sender.address(&requests);
                drop(requests);
                sender.send_full().await;
            } else {
                sender.mesh.record_dropped(&requests, "this node was demoted before their commit");
            }
            let before = sender.mesh.queued_bytes.fetch_sub(bytes, SeqCst);
            if before > CROWDED_BYTES && before - bytes <= CROWDED_BYTES {
                sender.mesh.has_room.notify_waiters();
            }
        }
        sender.full.extend(
            take(&mut sender.open).into_iter().map(|(to, frame)| (to, frame.into_shared())),
        );
        sender.send_full().await;
    }
}

impl Sender {
    fn address(&mut self, requests: &[u8]) {
        let Self { mesh, open, full, .. } = self;
        let (interests, mut audience) = (mesh.interests.read(), Vec::new());
        with_messages(requests, |messages| {
            for (encoded, (topic, channel, _)) in messages {
                interests.find_audience(topic, channel, |node| audience.push(node));
                audience.sort_unstable();
                audience.dedup();
                // A long message is a frame by itself, of which all its nodes share one copy.
                let alone = (encoded.len() >= FRAME_BYTES).then(|| {
                    let mut frame = Frame::new();
                    frame.append_request(encoded);
                    frame.into_shared()
                });
                for node in audience.drain(..) {
                    if alone.is_none() {
                        let frame = open.entry(node).or_insert_with(Frame::new);
                        frame.append_request(encoded);
                        if frame.payload.len() < FRAME_BYTES {
                            continue;
                        }
                    }
                    full.extend(open.remove(&node).map(|frame| (node, frame.into_shared())));
                    full.extend(alone.clone().map(|frame| (node, frame)));
                }
            }
        });
    }

    async fn send_full(&mut self) {
        let side = self.mesh.cluster.bus.side();
        for (to, Frame { payload, message_count }) in take(&mut self.full) {
            if self.find_room(to).await {
                side.send_published(to, payload, message_count);
            } else {
                let reason =
                    format_args!("the queue for node {to} exceeds 1/{SHARE_OF_LIMIT} of maxmemory");
                side.get_traffic().record_dropped_published(message_count, reason);
            }
        }
    }

    /// False if the node takes nothing, and all that may wait for it does.
    async fn find_room(&self, to: NodeId) -> bool {
        let cluster = &self.mesh.cluster;
        loop {
            let backlog = cluster.bus.side().backlog(to);
            if backlog.bytes < BUSY_BYTES {
                return true;
            }
            if backlog.stuck_for > PATIENCE || cluster.view().has_failed(to) {
                let limit = self.node.config().maxmemory.0;
                return limit == 0 || backlog.bytes < limit / SHARE_OF_LIMIT;
            }
            sleep(POLL_PERIOD).await;
        }
    }
}
