//! The side channel: the data plane's own messages to other members, by node id.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use bytes::Bytes;
use keelkv_control::{ClusterId, NodeId, View};
use keelkv_proto::SideFrame;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tonic::Status;

use crate::Traffic;
use crate::link::{Backlog, Links};
use crate::service::Service;
use crate::transport::Transport;

/// Room for a channel name and a message of the largest size that a client can send by default.
const MAX_MESSAGE_BYTES: usize = 1025 << 20;
/// A message travels in parts, because a connection's buffers keep the size of its largest frame.
pub(crate) const PART_BYTES: usize = 128 << 10;

pub struct SideMessage {
    pub from: NodeId,
    pub payload: Bytes,
}

type Receiver = Box<dyn Fn(SideMessage) + Send + Sync>;

/// Messages to one node arrive in order and at most once. They are lost when its connection
/// breaks, and while either end does not yet know the other as a member. [`Traffic`] counts
/// and logs the losses.
pub struct SideChannel {
    views: watch::Receiver<Arc<View>>,
    links: Mutex<Links<SideFrame>>,
    traffic: Arc<Traffic>,
    receiver: Arc<OnceLock<Receiver>>,
}

pub(crate) struct SideService {
    traffic: Arc<Traffic>,
    views: watch::Receiver<Arc<View>>,
    receiver: Arc<OnceLock<Receiver>>,
}

impl SideChannel {
    pub(crate) fn new(
        views: watch::Receiver<Arc<View>>,
        transport: Arc<Transport>,
        runtime: Handle,
    ) -> (Self, Service) {
        let receiver = Arc::<OnceLock<Receiver>>::default();
        let traffic = Arc::<Traffic>::default();
        let service = Service::Side(SideService {
            traffic: traffic.clone(),
            views: views.clone(),
            receiver: receiver.clone(),
        });
        let links = Mutex::new(Links::new(transport, traffic.clone(), runtime));
        (Self { views, links, traffic, receiver }, service)
    }

    /// Never waits. Returns false if the node is unknown, the message is too long, or too much is
    /// already queued for the node.
    pub fn send(&self, to: NodeId, payload: Bytes) -> bool {
        self.send_published(to, payload, 0)
    }

    /// As [`Self::send`], for a `payload` that holds `published_count` published messages.
    pub fn send_published(&self, to: NodeId, payload: Bytes, published_count: u64) -> bool {
        let view = self.views.borrow().clone();
        if view.is_suspended {
            let reason = format_args!("another process may hold this node's id");
            self.traffic.record_dropped_published(published_count, reason);
            return false;
        }
        let Some(address) = view.health(to).bus_address else {
            let reason = format_args!("node {to} has no known bus address");
            self.traffic.record_dropped_published(published_count, reason);
            return false;
        };
        if payload.len() > MAX_MESSAGE_BYTES {
            let reason = format_args!("a payload exceeds {MAX_MESSAGE_BYTES} bytes");
            self.traffic.record_dropped_published(published_count, reason);
            return false;
        }
        let head = SideFrame {
            cluster: Bytes::copy_from_slice(&view.topology.cluster.0),
            from: Bytes::copy_from_slice(&view.me.0),
            to: Bytes::copy_from_slice(&to.0),
            published_count,
            ..SideFrame::default()
        };
        self.links().send(address, parts(head, payload))
    }

    pub fn get_traffic(&self) -> &Traffic {
        &self.traffic
    }

    pub fn backlog(&self, to: NodeId) -> Backlog {
        let address = self.views.borrow().health(to).bus_address;
        address.map(|address| self.links().backlog(address)).unwrap_or_default()
    }

    fn links(&self) -> MutexGuard<'_, Links<SideFrame>> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sets the one receiver. It runs on the side channel's thread, and holds up only that.
    pub fn receive_with(&self, receiver: impl Fn(SideMessage) + Send + Sync + 'static) {
        assert!(self.receiver.set(Box::new(receiver)).is_ok(), "the side channel has one receiver");
    }
}

fn parts(head: SideFrame, payload: Bytes) -> impl Iterator<Item = SideFrame> {
    (0..payload.len().max(1)).step_by(PART_BYTES).map(move |start| {
        let end = payload.len().min(start + PART_BYTES);
        let remaining = (payload.len() - end) as u64;
        let published_count = if remaining == 0 { head.published_count } else { 0 };
        SideFrame { payload: payload.slice(start..end), remaining, published_count, ..head.clone() }
    })
}

/// The parts so far of the message that a connection is in the middle of.
#[derive(Default)]
pub(crate) struct Assembly(Vec<u8>);

impl Assembly {
    /// After a message's last part, returns a frame with all of it.
    pub fn add(&mut self, frame: SideFrame) -> tonic::Result<Option<SideFrame>> {
        let (Self(bytes), part) = (self, &frame.payload);
        if bytes.is_empty() && frame.remaining == 0 {
            return Ok(Some(frame));
        }
        let (have, remaining) = (bytes.len() + part.len(), frame.remaining);
        if remaining.saturating_add(have as u64) > MAX_MESSAGE_BYTES as u64 {
            return Err(Status::out_of_range("the message is too long"));
        }
        if have > bytes.capacity() {
            // A length that is only claimed takes no more than a few times what has arrived.
            bytes.reserve_exact((have + remaining as usize).min(8 * have) - bytes.len());
        }
        bytes.extend_from_slice(part);
        Ok((remaining == 0).then(|| SideFrame { payload: std::mem::take(bytes).into(), ..frame }))
    }
}

impl SideService {
    pub fn deliver(&self, frame: SideFrame) {
        let view = self.views.borrow().clone();
        if let Ok(from) = frame.from[..].try_into().map(NodeId)
            && let Ok(cluster) = frame.cluster[..].try_into().map(ClusterId)
            && frame.to[..] == view.me.0
            && view.topology.includes(cluster)
            && view.topology.members.contains_key(&from)
            && let Some(receiver) = self.receiver.get()
        {
            receiver(SideMessage { from, payload: frame.payload });
        } else {
            let reason = "their sender or addressee is not a known member of this cluster";
            self.traffic.record_dropped_published(frame.published_count, reason);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_of_any_length_is_put_together_again() {
        let mut assembly = Assembly::default();
        for len in [0, 1, PART_BYTES, PART_BYTES + 1, 20 * PART_BYTES, 5] {
            let payload: Bytes = (0..len).map(|index| (index % 251) as u8).collect();
            let frames = parts(SideFrame::default(), payload.clone());
            let whole: Vec<_> = frames.filter_map(|frame| assembly.add(frame).unwrap()).collect();
            assert!(whole == [SideFrame { payload, ..SideFrame::default() }], "{len}");
        }
    }

    #[test]
    fn a_claimed_length_takes_no_memory_and_has_a_limit() {
        let first =
            |remaining| SideFrame { payload: "a".into(), remaining, ..SideFrame::default() };
        let mut assembly = Assembly::default();
        assert!(assembly.add(first(MAX_MESSAGE_BYTES as u64 - 1)).unwrap().is_none());
        assert!(assembly.0.capacity() < 100);
        for remaining in [MAX_MESSAGE_BYTES as u64, u64::MAX] {
            assert!(Assembly::default().add(first(remaining)).is_err());
        }
    }
}
