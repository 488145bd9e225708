//! Streams and their consumer groups.

pub mod add;
pub mod claim;
pub mod delete;
pub mod groups;
mod ids;
pub mod info;
pub mod read;

use keelkv_engine::prelude::*;
use keelkv_engine::{Db, Entry};
use keelkv_types::stream::{self, Counters, Entries, References, StreamId};
use keelkv_types::{Item, Stream, UnixMs};
use smallvec::SmallVec;

const CREATE_CONSUMER: &Event = &Event::new(Class::STREAM, "xgroup-createconsumer");

const READS: &[KeySpec] = &[KeySpec::at(1, &[KeyFlags::RO, KeyFlags::ACCESS])];
const UPDATES: &[KeySpec] = &[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::UPDATE])];
const DELETES: &[KeySpec] = &[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::DELETE])];
const VARIES: &[&str] = &["nondeterministic_output"];

/// A command on its way to the log.
type Words<'a> = SmallVec<&'a [u8], 24>;

fn prefetch_tail(item: &Item, _: &[&[u8]], round: u8) -> bool {
    Stream::prefetch(item, round)
}

fn parse_references(word: &[u8]) -> Option<References> {
    match word {
        b"KEEPREF" => Some(References::Keep),
        b"DELREF" => Some(References::Delete),
        b"ACKED" => Some(References::Acked),
        _ => None,
    }
}

/// Writes an entry's id and fields, as the start of an array of `len`.
#[inline]
fn write_entry(reply: &mut Reply, entry: stream::Entry<'_>, len: usize) {
    reply.array(len);
    reply.bulk(entry.id.text());
    let pairs = entry.pairs();
    reply.array(2 * pairs.len());
    for (field, value) in pairs {
        reply.bulk(field);
        reply.bulk(value);
    }
}

fn write_entries<'a>(reply: &mut Reply, entries: impl Iterator<Item = stream::Entry<'a>>) {
    let entries: SmallVec<_, 16> = entries.collect();
    reply.array(entries.len());
    entries.iter().for_each(|entry| write_entry(reply, *entry, 2));
}

fn no_key_or_group(key: &[u8], group: &[u8], context: &str) -> Error {
    let parts = [b"NOGROUP No such key '", key, b"' or consumer group '", group, b"'"];
    Error::join(&[&parts.concat(), context.as_bytes()])
}

fn no_group(key: &[u8], group: &[u8]) -> Error {
    Error::join(&[b"NOGROUP No such consumer group '", group, b"' for key name '", key, b"'"])
}

fn read_group<'d>(
    db: &'d mut Db<'_>,
    key: &[u8],
    name: &[u8],
) -> Result<Option<&'d stream::Group>> {
    Ok(db.read::<Stream>(key)?.and_then(|stream| stream.group(name)))
}

/// Counts of deliveries stop where a reply's integer does.
fn one_more(deliveries: u64) -> u64 {
    deliveries.saturating_add(1).min(i64::MAX as u64)
}

/// One consumer's turn at its group, which keeps what is needed to log its effects.
struct Turn<'a> {
    group: &'a mut stream::Group,
    entries: &'a Entries,
    consumer: &'a [u8],
    now: UnixMs,
    effects: &'a mut Effects,
}

#[derive(Default)]
struct Effects {
    /// Each id with its time of delivery and count of deliveries.
    assigned: SmallVec<(StreamId, UnixMs, u64), 16>,
    dropped: Vec<StreamId>,
}

impl Turn<'_> {
    fn assign(&mut self, id: StreamId, delivered_at: UnixMs, deliveries: u64) {
        self.group.assign(id, Some(self.consumer), delivered_at, deliveries);
        self.effects.assigned.push((id, delivered_at, deliveries));
    }

    /// Stops an entry that has been deleted from being pending.
    fn drop_pending(&mut self, id: StreamId) {
        if self.group.acknowledge(id) {
            self.effects.dropped.push(id);
        }
    }

    fn mark_active(&mut self) {
        if !self.effects.assigned.is_empty()
            && let Some(consumer) = self.group.consumer_mut(self.consumer)
        {
            consumer.active_at = self.now;
        }
    }
}

/// Lets a consumer, created if need be, work on a group that exists. What that does depends on the
/// time, so it is logged as commands that do not.
fn take_turn(
    db: &mut Db<'_>,
    [key, name, consumer]: [&[u8]; 3],
    work: impl FnOnce(&mut Turn<'_>),
) -> Result {
    db.edit(key, |entry| {
        let (now, mut effects) = (entry.now(), Effects::default());
        let stream = entry.get_mut::<Stream>()?.ok_or(Error::NO_SUCH_KEY)?.stream;
        let outcome = stream.edit_group(name, |group, entries| {
            let known = group.consumer_mut(consumer).map(|known| known.seen_at = now).is_some();
            let created = !known && group.add_consumer(consumer, now, -1);
            let before = group.last_id;
            work(&mut Turn { group, entries, consumer, now, effects: &mut effects });
            let progress = (group.last_id, group.entries_read, entries.counters);
            (created, (group.last_id != before).then_some(progress))
        });
        let (created, moved) = outcome.ok_or_else(|| no_group(key, name))?;
        if created && effects.assigned.is_empty() {
            entry.log(&[b"XGROUP", b"CREATECONSUMER", key, name, consumer]);
        }
        effects.log(entry, name, consumer);
        if let Some((last_id, read, counters)) = moved {
            log_progress(entry, name, last_id, read, counters);
        }
        let changed =
            moved.is_some() || !effects.assigned.is_empty() || !effects.dropped.is_empty();
        let change = if changed { Change::SILENT } else { Change::NONE };
        Ok(change.then_if(created, CREATE_CONSUMER).keep_watchers())
    })
}

fn log_progress(
    entry: &mut Entry<'_>,
    group: &[u8],
    last_id: StreamId,
    read: Option<u64>,
    counters: Counters,
) {
    let (key, mut digits) = (entry.key(), itoa::Buffer::new());
    let read = read.and_then(|read| i64::try_from(read).ok());
    let read_text = digits.format(read.unwrap_or(-1)).as_bytes();
    let set_added = |entry: &mut Entry<'_>, added: &[u8]| {
        entry.log(&[b"XSETID", key, &counters.last_id.text(), b"ENTRIESADDED", added]);
    };
    // A wrong ENTRIESREAD lets a group count more entries than were added. SETID would cap that.
    let overcounted = read.is_some_and(|read| read as u64 > counters.entries_added);
    if overcounted {
        set_added(entry, read_text);
    }
    entry.log(&[b"XGROUP", b"SETID", key, group, &last_id.text(), b"ENTRIESREAD", read_text]);
    if overcounted {
        set_added(entry, counters.entries_added.to_string().as_bytes());
    }
}

impl Effects {
    fn log(&self, entry: &mut Entry<'_>, group: &[u8], consumer: &[u8]) {
        let key = entry.key();
        for id in &self.dropped {
            entry.log(&[b"XACK", key, group, &id.text()]);
        }
        let alike = self.assigned.chunk_by(|a, b| (a.1, a.2) == (b.1, b.2));
        for run in alike.flat_map(|run| run.chunks(1000)) {
            let ids: SmallVec<_, 12> = run.iter().map(|(id, ..)| id.text()).collect();
            let (mut time, mut count) = (itoa::Buffer::new(), itoa::Buffer::new());
            let (time, count) = (time.format(run[0].1), count.format(run[0].2));
            let mut words = Words::from(&[b"XCLAIM", key, group, consumer, b"0"]);
            words.extend(ids.iter().map(AsRef::as_ref));
            words.extend(["TIME", time, "RETRYCOUNT", count, "FORCE", "JUSTID"].map(str::as_bytes));
            entry.log(&words);
        }
    }
}
