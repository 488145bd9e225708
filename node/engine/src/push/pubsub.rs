//! Who is subscribed to what.

use std::sync::{Arc, OnceLock};

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use keelkv_types::glob::Pattern;
use keelkv_wire::{Reply, SlotId, encode_command, key_slot};
use parking_lot::RwLock;

use super::{Audience, Outbox, Relay};
use crate::{Client, Conditions, Ctx, Mode, Origin, Seen};

/// The kinds of thing that a client can subscribe to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    Channel,
    Pattern,
    /// A channel that lives in a slot, as a key does.
    Shard,
}

impl Topic {
    pub const ALL: [Self; 3] = [Self::Channel, Self::Pattern, Self::Shard];
    /// Not empty, because the C library is slow to compare strings that have no address.
    pub const ANY_SHARD_CHANNEL: &[u8] = b"*";

    pub fn publishing_command(self) -> &'static [u8] {
        if self == Self::Shard { b"SPUBLISH" } else { b"PUBLISH" }
    }

    /// The first word of a confirmation.
    fn verb(self, subscribes: bool) -> &'static str {
        let verbs = match subscribes {
            true => ["subscribe", "psubscribe", "ssubscribe"],
            false => ["unsubscribe", "punsubscribe", "sunsubscribe"],
        };
        verbs[self as usize]
    }
}

type Names = IndexSet<Box<[u8]>, RandomState>;
type Table = IndexMap<Box<[u8]>, Audience, RandomState>;

/// A table with a smaller capacity is not worth shrinking.
const MIN_SHRUNK_CAPACITY: usize = 256;

/// Its lock comes before those of a client.
#[derive(Default)]
pub struct PubSub {
    tables: RwLock<[Table; 3]>,
    pub(super) relay: OnceLock<Arc<dyn Relay>>,
}

/// One client's side of the tables.
#[derive(Default)]
pub(crate) struct Subscriptions(Option<Box<[Names; 3]>>);

impl Subscriptions {
    fn names(&mut self, topic: Topic) -> &mut Names {
        &mut self.0.get_or_insert_default()[topic as usize]
    }

    fn count(&self, topic: Topic) -> usize {
        self.0.as_ref().map_or(0, |names| names[topic as usize].len())
    }

    /// The number in a confirmation, in which channels and patterns count together.
    fn tally(&self, topic: Topic) -> usize {
        match topic {
            Topic::Shard => self.count(topic),
            _ => self.count(Topic::Channel) + self.count(Topic::Pattern),
        }
    }

    fn is_empty(&self) -> bool {
        Topic::ALL.into_iter().all(|topic| self.count(topic) == 0)
    }
}

impl Client {
    pub fn subscription_count(&self, topic: Topic) -> usize {
        self.subscriptions.lock().count(topic)
    }

    pub fn subscribed_to(&self, topic: Topic) -> Vec<Box<[u8]>> {
        let subscriptions = self.subscriptions.lock();
        subscriptions.0.iter().flat_map(|names| &names[topic as usize]).cloned().collect()
    }
}

impl PubSub {
    /// How many names of this kind have a subscriber.
    pub fn count(&self, topic: Topic) -> usize {
        self.tables.read()[topic as usize].len()
    }

    pub fn names(&self, topic: Topic, wanted: impl Fn(&[u8]) -> bool) -> Vec<Box<[u8]>> {
        self.tables.read()[topic as usize].keys().filter(|name| wanted(name)).cloned().collect()
    }

    pub fn subscribers(&self, topic: Topic, name: &[u8]) -> usize {
        self.tables.read()[topic as usize].get(name).map_or(0, Audience::len)
    }

    /// Returns how many copies of the message that makes.
    pub(super) fn publish(
        &self,
        outbox: &mut Option<Box<Outbox>>,
        topic: Topic,
        channel: &[u8],
        message: &[u8],
    ) -> usize {
        let (tables, mut copies) = (self.tables.read(), 0);
        let mut send = |audience: &Audience, parts: &[&[u8]]| {
            outbox.get_or_insert_default().add_message(audience, parts);
            copies += audience.len();
        };
        if let Some(audience) = tables[topic as usize].get(channel) {
            let kind: &[u8] = if topic == Topic::Shard { b"smessage" } else { b"message" };
            send(audience, &[kind, channel, message]);
        }
        if topic == Topic::Channel {
            for (pattern, audience) in &tables[Topic::Pattern as usize] {
                if Pattern::new(pattern).matches(channel) {
                    send(audience, &[b"pmessage", pattern, channel, message]);
                }
            }
        }
        copies
    }

    /// Estimates the memory of one subscription: `name` and an entry in the client's set and in the
    /// node's table, and in a cluster also in the relay's set and its list of unsent changes.
    fn estimate_subscription_bytes(&self, name: &[u8]) -> usize {
        const ENTRY_BYTES: usize = 160;
        let copy_count = if self.relay.get().is_some() { 4 } else { 2 };
        copy_count * (ENTRY_BYTES + keelkv_memory::get_allocation_size(name.len()))
    }

    /// Returns the client's tally.
    fn join(&self, client: &Arc<Client>, topic: Topic, name: &[u8]) -> usize {
        let (mut tables, mut own) = (self.tables.write(), client.subscriptions.lock());
        if own.names(topic).insert(name.into()) {
            let table = &mut tables[topic as usize];
            let names_before = table.len();
            table.entry(name.into()).or_default().add(client);
            if table.len() > names_before {
                self.tell_relay(table, topic, name, true);
            }
            client.add_state_bytes(self.estimate_subscription_bytes(name));
            client.set_subscribed(true);
        }
        own.tally(topic)
    }

    /// Returns the client's tally.
    pub(super) fn leave(&self, client: &Client, topic: Topic, name: &[u8]) -> usize {
        let (table, mut own) =
            (&mut self.tables.write()[topic as usize], client.subscriptions.lock());
        if let Some(audience) = table.get_mut(name).filter(|_| own.names(topic).swap_remove(name)) {
            audience.remove(client);
            if audience.is_empty() {
                table.swap_remove(name);
                self.tell_relay(table, topic, name, false);
                if table.capacity() > MIN_SHRUNK_CAPACITY.max(4 * table.len()) {
                    table.shrink_to_fit();
                }
            }
            let names = own.names(topic);
            if names.capacity() > MIN_SHRUNK_CAPACITY.max(4 * names.len()) {
                names.shrink_to_fit();
            }
            client.subtract_state_bytes(self.estimate_subscription_bytes(name));
            client.set_subscribed(!own.is_empty());
        }
        own.tally(topic)
    }

    fn tell_relay(&self, table: &Table, topic: Topic, name: &[u8], present: bool) {
        match self.relay.get() {
            Some(relay) if topic == Topic::Shard => {
                relay.note_interest(topic, Topic::ANY_SHARD_CHANNEL, !table.is_empty())
            }
            Some(relay) => relay.note_interest(topic, name, present),
            None => {}
        }
    }

    pub(super) fn close_shard_channels(&self, has_left: impl Fn(SlotId) -> bool) {
        let table = &mut self.tables.write()[Topic::Shard as usize];
        table.retain(|name, audience| {
            if !has_left(key_slot(name)) {
                return true;
            }
            for client in audience.clients().cloned().collect::<Vec<_>>().iter().rev() {
                audience.remove(client);
                let mut own = client.subscriptions.lock();
                own.names(Topic::Shard).swap_remove(name);
                client.subtract_state_bytes(self.estimate_subscription_bytes(name));
                client.post(Seen::default(), |mailbox| {
                    let tally = own.tally(Topic::Shard);
                    confirm(&mut mailbox.out, Topic::Shard.verb(false), Some(name), tally);
                    mailbox.subscribed = !own.is_empty();
                });
            }
            false
        });
        self.tell_relay(table, Topic::Shard, b"", false);
    }
}

fn confirm(reply: &mut Reply, verb: &str, name: Option<&[u8]>, tally: usize) {
    reply.bytes.reserve(128);
    reply.push(3);
    reply.bulk(verb);
    reply.bulk_or_null(name);
    reply.count(tally);
}

impl Ctx<'_> {
    /// In a cluster the confirmations wait until the other nodes know, so no later message is missed.
    pub fn subscribe(&mut self, topic: Topic, names: &[&[u8]]) {
        let (pubsub, start) = (&self.engine.pushes.pubsub, self.reply.bytes.len());
        for name in names {
            let tally = pubsub.join(&self.session.client, topic, name);
            confirm(self.reply, topic.verb(true), Some(name), tally);
        }
        self.session.mode.insert(Mode::SUBSCRIBED);
        if let Some(known) = pubsub.relay.get().and_then(|relay| relay.spread_interest()) {
            let confirmations = self.reply.bytes.split_off(start);
            self.defer(|mut reply| async {
                known.await;
                reply.bytes = confirmations;
                reply
            });
        }
    }

    /// From all of that kind, if there are no names.
    pub fn unsubscribe(&mut self, topic: Topic, names: &[&[u8]]) {
        let client = self.session.client.clone();
        let all = if names.is_empty() { client.subscribed_to(topic) } else { Vec::new() };
        let mut confirmations = Reply::new(self.reply.protocol);
        for name in names.iter().copied().chain(all.iter().map(AsRef::as_ref)) {
            let tally = self.engine.pushes.pubsub.leave(&client, topic, name);
            confirm(&mut confirmations, topic.verb(false), Some(name), tally);
        }
        if confirmations.bytes.is_empty() {
            let tally = client.subscriptions.lock().tally(topic);
            confirm(&mut confirmations, topic.verb(false), None, tally);
        }
        // A RESP2 client would take a message after its last confirmation for a reply.
        self.drain_mail_and(|_| {});
        self.session.mode.set(Mode::SUBSCRIBED, !client.subscriptions.lock().is_empty());
        self.reply.raw(&confirmations.bytes);
    }

    /// Returns how many of this node's subscriptions get the message.
    pub fn publish(&mut self, topic: Topic, channel: &[u8], message: &[u8]) -> usize {
        let engine = self.engine;
        if engine.conditions().contains(Conditions::LOADING) && self.session.origin == Origin::Log {
            return 0; // an old message, in a file that is being replayed
        }
        let pubsub = &engine.pushes.pubsub;
        let copies = pubsub.publish(&mut self.db.outbox, topic, channel, message);
        let request = [topic.publishing_command(), channel, message];
        match pubsub.relay.get() {
            Some(relay) if relay.is_wanted(topic, channel) => {
                encode_command(&mut self.db.outbox().relayed, &request);
            }
            None if engine.clients.has_replicas() => self.db.log(&request),
            _ => {}
        }
        if let Some(outbox) = &mut self.db.outbox {
            outbox.after.merge(self.session.seen);
        }
        copies
    }
}
