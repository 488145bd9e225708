//! Pub/sub between the nodes of a cluster, as far as the engine takes part in it.

use std::sync::Arc;

use super::{Outbox, Topic};
use crate::{BoxFuture, Engine, Seen};

pub trait Relay: Send + Sync {
    /// Something has gained its first subscriber here, or lost its last. Shard channels count
    /// together, under [`Topic::ANY_SHARD_CHANNEL`].
    fn note_interest(&self, topic: Topic, name: &[u8], present: bool);
    /// A wait until every live node knows of the interest so far, unless they all do.
    fn spread_interest(&self) -> Option<BoxFuture<()>>;
    /// Whether another node may have a subscriber for the channel.
    fn is_wanted(&self, topic: Topic, channel: &[u8]) -> bool;
    /// Passes on PUBLISH and SPUBLISH requests once what they have `seen` is committed.
    fn forward(&self, requests: Vec<u8>, seen: Seen);
    /// A wait until little is left to pass on, unless little is.
    fn wait_for_room(self: Arc<Self>) -> Option<BoxFuture<()>>;
}

impl Engine {
    pub fn set_relay(&self, relay: Arc<dyn Relay>) {
        assert!(self.pushes.pubsub.relay.set(relay).is_ok(), "a node has one relay");
    }

    /// What a client that has published much waits for, so that it cannot outrun the other nodes.
    pub fn wait_for_relay(&self) -> Option<BoxFuture<()>> {
        self.pushes.pubsub.relay.get()?.clone().wait_for_room()
    }

    /// Gives this node's subscribers the messages, each with its channel, of another node.
    pub fn deliver<'a>(&self, messages: impl Iterator<Item = (Topic, &'a [u8], &'a [u8])>) {
        let _deferred = self.clients.account.defer_growth();
        let mut outbox: Option<Box<Outbox>> = None;
        for (topic, channel, message) in messages {
            self.pushes.pubsub.publish(&mut outbox, topic, channel, message);
        }
        if let Some(outbox) = outbox {
            outbox.post(self, Seen::default());
        }
    }
}
