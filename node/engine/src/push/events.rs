//! Keyspace notifications.

use std::fmt::{self, Write};
use std::str::FromStr;

use smallvec::SmallVec;

use super::Topic;
use crate::{Class, Conditions, Db, Event};

/// The letters of `notify-keyspace-events`, in the order in which Redis shows them.
const LETTERS: [(char, Class); 22] = [
    ('A', Class::USUAL),
    ('g', Class::GENERIC),
    ('$', Class::STRING),
    ('l', Class::LIST),
    ('s', Class::SET),
    ('h', Class::HASH),
    ('z', Class::SORTED_SET),
    ('x', Class::EXPIRED),
    ('e', Class::EVICTED),
    ('t', Class::STREAM),
    ('d', Class::MODULE),
    ('a', Class::ARRAY),
    ('n', Class::NEW),
    ('o', Class::OVERWRITTEN),
    ('c', Class::TYPE_CHANGED),
    ('K', Class::BY_KEY),
    ('E', Class::BY_EVENT),
    ('m', Class::MISS),
    ('S', Class::FIELDS_BY_KEY),
    ('T', Class::FIELDS_BY_EVENT),
    ('I', Class::BY_FIELD),
    ('V', Class::FIELDS_BY_EVENT_AND_KEY),
];

impl FromStr for Class {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let class = |letter| Some(LETTERS.iter().find(|(known, _)| *known == letter)?.1);
        let classes: Option<Self> = text.chars().map(class).collect();
        classes.ok_or_else(|| "Invalid event class character. Use 'Ag$lshzxeKEtmdnocaSTIV'.".into())
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut left = *self;
        for (letter, class) in LETTERS {
            if left.contains(class) {
                f.write_char(letter)?;
                left -= class;
            }
        }
        Ok(())
    }
}

impl Db<'_> {
    /// Publishes a keyspace event, if its class is wanted. An edit publishes those of its `Change`.
    #[inline]
    pub fn notify(&mut self, event: &'static Event, key: &[u8]) {
        if self.settings.key_events.intersects(event.class) {
            self.publish_event(event, key);
        }
    }

    #[inline(never)]
    fn publish_event(&mut self, event: &Event, key: &[u8]) {
        let (class, event) = (event.class, event.name.as_bytes());
        if self.engine.conditions().contains(Conditions::LOADING) || self.is_key_hidden(key) {
            return;
        }
        if self.settings.key_events.contains(Class::BY_KEY) {
            self.publish_on("keyspace", &[key], event);
        }
        if self.settings.key_events.contains(Class::BY_EVENT) {
            self.publish_on("keyevent", &[event], key);
        }
        if class == Class::HASH && !self.changed_fields.is_empty() {
            let fields = std::mem::take(&mut self.changed_fields);
            self.publish_fields(event, key, &fields);
            self.changed_fields = fields;
        }
    }

    fn publish_fields(&mut self, event: &[u8], key: &[u8], fields: &[Box<[u8]>]) {
        let counted = |text: &[u8]| [format!("{}:", text.len()).as_bytes(), text].concat();
        let list = fields.iter().map(|field| counted(field)).collect::<Vec<_>>().join(&b',');
        let wanted = self.settings.key_events;
        if wanted.contains(Class::FIELDS_BY_KEY) {
            self.publish_on("subkeyspace", &[key], &[event, &list].join(&b'|'));
        }
        if wanted.contains(Class::FIELDS_BY_EVENT) {
            self.publish_on("subkeyevent", &[event], &[&counted(key)[..], &list].join(&b'|'));
        }
        // A line break in the key would make the channel's name ambiguous.
        if wanted.contains(Class::BY_FIELD) && !key.contains(&b'\n') {
            fields
                .iter()
                .for_each(|field| self.publish_on("subkeyspaceitem", &[key, b"\n", field], event));
        }
        if wanted.contains(Class::FIELDS_BY_EVENT_AND_KEY) {
            self.publish_on("subkeyspaceevent", &[event, b"|", key], &list);
        }
    }

    /// Publishes on `__family@db__:subject`.
    fn publish_on(&mut self, family: &str, subject: &[&[u8]], message: &[u8]) {
        let (mut channel, mut db) = (SmallVec::<u8, 128>::new(), itoa::Buffer::new());
        let prefix = ["__", family, "@", db.format(self.id()), "__:"].map(str::as_bytes);
        prefix.iter().chain(subject).for_each(|part| channel.extend_from_slice_copy(part));
        self.engine.pushes.pubsub.publish(&mut self.outbox, Topic::Channel, &channel, message);
    }
}
