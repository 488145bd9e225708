//! An item as commands that build it where it is missing.

use std::mem;

use keelkv_engine::{DbId, Origin};
use keelkv_persist::dump::value_payload;
use keelkv_types::stream::{Counters, StreamId};
use keelkv_types::{Hash, Item, Kind, List, Set, Str, Stream, Type, ZSet};
use keelkv_wire::{Reply, encode_command};

use crate::image::Encoding;

/// A value with more elements or bytes travels in pieces, so that no command holds up its target.
const WHOLE_ELEMENTS: usize = 512;
const PIECE_BYTES: usize = 256 << 10;
/// As many as a batch prefetches for one command.
const PIECE_ELEMENTS: usize = 32;

/// The option of RESTORE that gives a string its Memcached flags; empty if it has none.
pub fn flags_option(item: &Item) -> Vec<String> {
    let flags = item.label().map(|label| label.flags).filter(|&flags| flags != 0);
    flags.into_iter().flat_map(|flags| ["MCFLAGS".into(), flags.to_string()]).collect()
}

/// Commands for any databases. Those for a log are all ones that Redis knows, since it may be a
/// replica.
#[derive(Default)]
pub struct Commands {
    bytes: Vec<u8>,
    selected: Option<DbId>,
}

impl Commands {
    pub fn push(&mut self, db: DbId, command: &[impl AsRef<[u8]>]) {
        encode_command(self.in_database(db), command);
    }

    /// Where to add encoded commands for this database.
    pub(super) fn in_database(&mut self, db: DbId) -> &mut Vec<u8> {
        if self.selected.replace(db) != Some(db) {
            encode_command(&mut self.bytes, &["SELECT", &db.to_string()]);
        }
        &mut self.bytes
    }

    pub(super) fn len_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Commands that depend on none before them.
    pub fn take(&mut self) -> Vec<u8> {
        mem::take(self).bytes
    }

    pub fn item(&mut self, db: DbId, item: &Item, origin: Origin) {
        self.item_in_steps(db, item, origin, &mut |_| {});
    }

    /// Calls `step` after each piece of a big value.
    pub(super) fn item_in_steps(
        &mut self,
        db: DbId,
        item: &Item,
        origin: Origin,
        step: &mut dyn FnMut(&mut Self),
    ) {
        let is_big = item.large().is_some_and(|large| {
            large.elements() > WHOLE_ELEMENTS || large.memory_bytes() > 2 * PIECE_BYTES
        });
        let is_plain = item.label().is_none();
        if is_big && is_plain {
            let (body, words, elements) = Default::default();
            Pieces { out: self, db, key: item.key(), step, name: "", body, words, elements }
                .build(item, origin);
        } else if is_plain && origin == Origin::Log && item.kind() == Kind::String {
            let set = [b"SET", item.key(), Str::view(item)];
            match item.deadline().map(|at| at.max(1).to_string()) {
                None => self.push(db, &set),
                Some(at) => self.push(db, &[&set[..], &[b"PXAT", at.as_bytes()]].concat()),
            }
        } else {
            self.whole(db, item, origin, &[]);
        }
    }

    /// One RESTORE, with these further options.
    pub(super) fn whole(&mut self, db: DbId, item: &Item, origin: Origin, options: &[&[u8]]) {
        let (key, payload) = (item.key(), value_payload(item, false));
        let at = item.deadline().map_or(0, |at| at.max(1)).to_string();
        let flags = if origin == Origin::Client { flags_option(item) } else { Vec::new() };
        let mut restore = vec![b"RESTORE", key, at.as_bytes(), &payload, b"ABSTTL"];
        restore.extend(options.iter().copied().chain(flags.iter().map(String::as_bytes)));
        self.push(db, &restore);
        if let Some(label) = item.label().filter(|_| origin == Origin::Log) {
            let (flags, cas) = (label.flags.to_string(), label.cas.to_string());
            self.push(db, &[b"SUBSTR", key, flags.as_bytes(), cas.as_bytes()]);
        }
    }
}

impl Encoding for Commands {
    type Taken = Vec<u8>;

    fn add(&mut self, db: DbId, item: &Item) -> usize {
        self.item(db, item, Origin::Log);
        self.len_bytes()
    }

    fn take_all(&mut self) -> Vec<u8> {
        self.take()
    }
}

struct Pieces<'a> {
    out: &'a mut Commands,
    db: DbId,
    key: &'a [u8],
    step: &'a mut dyn FnMut(&mut Commands),
    /// The command that is being filled.
    name: &'static str,
    body: Reply,
    words: usize,
    elements: usize,
}

impl Pieces<'_> {
    fn build(mut self, item: &Item, origin: Origin) {
        match item.kind() {
            // The end goes first, so that the target allocates once.
            Kind::String => {
                for (index, piece) in Str::view(item).chunks(PIECE_BYTES).enumerate().rev() {
                    self.alone("SETRANGE", &[(index * PIECE_BYTES).to_string().as_bytes(), piece]);
                }
            }
            Kind::List => List::view(item).iter().for_each(|element| self.add("RPUSH", &[element])),
            Kind::Set => {
                Set::view(item).iter().for_each(|member| self.add("SADD", &[&member.text()]));
            }
            Kind::SortedSet => {
                for (member, score) in ZSet::view(item).iter() {
                    self.add("ZADD", &[format!("{score:e}").as_bytes(), member]);
                }
            }
            Kind::Hash => self.build_hash(item),
            Kind::Stream => self.build_stream(Stream::view(item), origin),
        }
        self.flush();
        if let Some(at) = item.deadline() {
            self.alone("PEXPIREAT", &[at.to_string().as_bytes()]);
        }
    }

    fn build_hash(&mut self, item: &Item) {
        let hash = Hash::view(item);
        hash.iter().for_each(|field| self.add("HSET", &[&field.name.text(), &field.value.text()]));
        for field in item.fields_due().into_iter().flat_map(|_| hash.iter()) {
            let Some(at) = field.deadline.map(|at| at.to_string()) else { continue };
            self.alone("HPEXPIREAT", &[at.as_bytes(), b"FIELDS", b"1", &field.name.text()]);
        }
    }

    /// No command but RESTORE gives a group all of its state, so the groups go in one piece.
    fn build_stream(&mut self, stream: &Stream, origin: Origin) {
        let mut groups = Item::new(self.key, Kind::Stream, &[]);
        groups.set_boxed(stream.without_entries());
        self.out.whole(self.db, &groups, origin, &[]);
        let text = |id: StreamId| format!("{}-{}", id.ms, id.seq).into_bytes();
        for entry in stream.entries.iter() {
            let id = text(entry.id);
            let strings = entry.pairs().flat_map(|(field, value)| [field, value]);
            self.alone("XADD", &Vec::from_iter([&id[..]].into_iter().chain(strings)));
        }
        let Counters { last_id, max_deleted_id, entries_added } = stream.entries.counters;
        let (last, deleted, added) =
            (text(last_id), text(max_deleted_id), entries_added.to_string());
        self.alone(
            "XSETID",
            &[&last, b"ENTRIESADDED", added.as_bytes(), b"MAXDELETEDID", &deleted],
        );
    }

    fn alone(&mut self, name: &'static str, words: &[&[u8]]) {
        self.flush();
        self.add(name, words);
        self.flush();
    }

    fn add(&mut self, name: &'static str, element: &[&[u8]]) {
        element.iter().for_each(|word| self.body.bulk(word));
        (self.name, self.words, self.elements) =
            (name, self.words + element.len(), self.elements + 1);
        if self.elements == PIECE_ELEMENTS || self.body.bytes.len() >= PIECE_BYTES {
            self.flush();
        }
    }

    fn flush(&mut self) {
        if self.elements > 0 {
            let (out, mut head) = (self.out.in_database(self.db), Reply::default());
            head.array(2 + self.words);
            head.bulk(self.name);
            head.bulk(self.key);
            out.append(&mut head.bytes);
            out.append(&mut self.body.bytes);
            (self.words, self.elements) = (0, 0);
            (self.step)(self.out);
        }
    }
}
