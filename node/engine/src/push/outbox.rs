//! The pushes of one batch, each encoded once however many clients get it.

use std::ops::Range;

use keelkv_wire::{Reply, encode_command};

use super::Audience;
use crate::{ClientId, Db, Engine, Seen, WINDOW};

pub(crate) struct Outbox {
    /// In RESP2.
    text: Reply,
    /// Where the arrays in `text` start that RESP3 marks as pushes.
    heads: Vec<usize>,
    parcels: Vec<Parcel>,
    /// The keys in `text` that have changed and who changed them, for clients that track prefixes.
    changed: Vec<(Range<usize>, Option<ClientId>)>,
    /// The requests to publish that other nodes have subscribers for.
    pub(super) relayed: Vec<u8>,
    /// What the pushes follow from, apart from this batch.
    pub after: Seen,
}

enum Parcel {
    /// Consecutive messages for one audience, which each member gets in one copy.
    Messages {
        audience: Audience,
        text: Range<usize>,
        heads: Range<usize>,
    },
    Invalidation {
        reader: ClientId,
        key: Range<usize>,
        author: Option<ClientId>,
    },
    InvalidationOfAll,
}

impl Default for Outbox {
    /// With room for a batch of small messages.
    fn default() -> Self {
        let text = Reply { bytes: Vec::with_capacity(4096), ..Reply::default() };
        let (parcels, changed, relayed, after) = Default::default();
        Self { text, heads: Vec::with_capacity(WINDOW), parcels, changed, relayed, after }
    }
}

impl Outbox {
    pub(super) fn add_message(&mut self, audience: &Audience, parts: &[&[u8]]) {
        self.add_for(audience, |outbox| {
            outbox.heads.push(outbox.text.bytes.len());
            encode_command(&mut outbox.text.bytes, parts);
        });
    }

    pub(super) fn add_status(&mut self, audience: &Audience, line: &[u8]) {
        self.add_for(audience, |outbox| outbox.text.status(line));
    }

    pub(super) fn add_invalidations(
        &mut self,
        readers: &[ClientId],
        key: &[u8],
        author: Option<ClientId>,
    ) {
        let key = self.store(key);
        let parcel = |&reader| Parcel::Invalidation { reader, key: key.clone(), author };
        self.parcels.extend(readers.iter().map(parcel));
    }

    pub(super) fn add_invalidation_of_all(&mut self) {
        if !matches!(self.parcels.last(), Some(Parcel::InvalidationOfAll)) {
            self.parcels.push(Parcel::InvalidationOfAll);
        }
    }

    pub(super) fn add_changed_key(&mut self, key: &[u8], author: Option<ClientId>) {
        let key = self.store(key);
        self.changed.push((key, author));
    }

    pub fn len_bytes(&self) -> usize {
        self.text.bytes.len() + self.relayed.len()
    }

    pub fn post(self, engine: &Engine, mut seen: Seen) {
        seen.merge(self.after);
        let (bytes, tracking) = (&self.text.bytes, &engine.pushes.tracking);
        let _in_order = engine.pushes.posting.lock();
        if let Some(relay) = engine.pushes.pubsub.relay.get().filter(|_| !self.relayed.is_empty()) {
            relay.forward(self.relayed, seen);
        }
        for parcel in self.parcels {
            match parcel {
                Parcel::Messages { audience, text, heads } => audience.post(seen, |mailbox| {
                    mailbox.expect_messages();
                    let start = mailbox.out.bytes.len();
                    mailbox.out.raw(&bytes[text.clone()]);
                    if mailbox.out.is_resp3() {
                        for head in &self.heads[heads.clone()] {
                            mailbox.out.bytes[start + (head - text.start)] = b'>';
                        }
                    }
                }),
                Parcel::Invalidation { reader, key, author } => {
                    tracking.invalidate(reader, &bytes[key], author, seen);
                }
                Parcel::InvalidationOfAll => tracking.invalidate_all(seen),
            }
        }
        if !self.changed.is_empty() {
            let changed = self.changed.into_iter().map(|(key, author)| (&bytes[key], author));
            tracking.broadcast(changed.collect(), seen);
        }
    }

    fn store(&mut self, key: &[u8]) -> Range<usize> {
        self.text.raw(key);
        self.text.bytes.len() - key.len()..self.text.bytes.len()
    }

    fn add_for(&mut self, to: &Audience, write: impl FnOnce(&mut Self)) {
        let (start, first_head) = (self.text.bytes.len(), self.heads.len());
        write(self);
        let (text, heads) = (start..self.text.bytes.len(), first_head..self.heads.len());
        match self.parcels.last_mut() {
            Some(Parcel::Messages { audience, text: last_text, heads: last_heads })
                if audience.is_same(to) && last_text.end == start =>
            {
                (last_text.end, last_heads.end) = (text.end, heads.end);
            }
            _ => self.parcels.push(Parcel::Messages { audience: to.clone(), text, heads }),
        }
    }
}

impl Db<'_> {
    pub(crate) fn outbox(&mut self) -> &mut Outbox {
        self.outbox.get_or_insert_default()
    }
}
