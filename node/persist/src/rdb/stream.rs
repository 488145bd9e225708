//! Streams: a listpack for each node, then the counters, then the consumer groups.
//!
//! ```text
//! node:   live  deleted  field_count  field...  0  entry...
//! entry:  flags  ms_after_base  seq_after_base  ( value... | pair_count (field value)... )  size
//! ```

use std::slice;

use keelkv_types::stream::{Counters, Group, GroupBuilder, Node, StreamBuilder, StreamId};
use keelkv_types::{Element, Stream, Text};

use super::code::{STREAM_1, STREAM_3, STREAM_4, STREAM_5};
use super::{Drain, Input, Output, Parsed, ensure, listpack, skip};

const DELETED: i64 = 1;
const SAME_FIELDS: i64 = 2;
const UNKNOWN_ENTRIES_READ: u64 = u64::MAX;
/// Redis's defaults for how long, and how many, ids of idempotent producers are kept; then no
/// producers, and no entries added or refused for them.
const NO_PRODUCERS: [u64; 5] = [100, 100, 0, 0, 0];
/// Shared fields that are longer than this are never copied into each entry of a node.
const MAX_COPIED_FIELD_BYTES: usize = 4096;

const DAMAGED: &str = "a node of a stream is damaged";

pub fn encode(out: &mut Output<impl Drain>, stream: &Stream, value_type: u8) {
    let entries = &stream.entries;
    out.count(entries.node_count());
    entries.nodes().for_each(|node| encode_node(out, node));
    out.count(entries.len());
    for id in [entries.counters.last_id, entries.first_id(), entries.counters.max_deleted_id] {
        encode_id(out, id);
    }
    out.number(entries.counters.entries_added);
    out.count(stream.groups().len());
    for (name, group) in stream.groups() {
        out.string(name);
        encode_group(out, group);
        if value_type == STREAM_5 {
            encode_raw_ids(out, group.released().iter());
        }
    }
    if value_type == STREAM_5 {
        NO_PRODUCERS.into_iter().for_each(|number| out.number(number));
    }
}

fn encode_node(out: &mut Output<impl Drain>, node: &Node) {
    let first = node.entries().next().expect("a node has an entry");
    let fields = first.pairs().map(|(field, _)| field);
    let mut pack = listpack::Builder::default();
    [node.live(), 0, fields.len()].into_iter().for_each(|count| pack.int(count as i64));
    fields.clone().for_each(|field| pack.string(field));
    pack.int(0);
    for entry in node.entries() {
        let pairs = entry.pairs().len() as i64;
        let same = entry.pairs().map(|(field, _)| field).eq(fields.clone());
        pack.int(if same { SAME_FIELDS } else { 0 });
        pack.int(entry.id.ms.wrapping_sub(first.id.ms) as i64);
        pack.int(entry.id.seq.wrapping_sub(first.id.seq) as i64);
        if !same {
            pack.int(pairs);
        }
        for (field, value) in entry.pairs() {
            if !same {
                pack.string(field);
            }
            pack.string(value);
        }
        pack.int(if same { pairs + 3 } else { 2 * pairs + 4 });
    }
    out.string(&raw(first.id));
    out.string(&pack.finish());
}

fn encode_group(out: &mut Output<impl Drain>, group: &Group) {
    encode_id(out, group.last_id);
    out.number(group.entries_read.unwrap_or(UNKNOWN_ENTRIES_READ));
    out.count(group.pending().len());
    for (&id, pending) in group.pending() {
        out.raw(&raw(id));
        out.raw(&pending.delivered_at.to_le_bytes());
        out.number(pending.deliveries);
    }
    out.count(group.consumers().len());
    for consumer in group.consumers() {
        out.string(consumer.name());
        out.raw(&consumer.seen_at.to_le_bytes());
        out.raw(&consumer.active_at.to_le_bytes());
        encode_raw_ids(out, consumer.pending().iter());
    }
}

fn encode_id(out: &mut Output<impl Drain>, id: StreamId) {
    out.number(id.ms);
    out.number(id.seq);
}

fn encode_raw_ids<'a>(
    out: &mut Output<impl Drain>,
    ids: impl ExactSizeIterator<Item = &'a StreamId>,
) {
    out.count(ids.len());
    ids.for_each(|&id| out.raw(&raw(id)));
}

fn raw(id: StreamId) -> [u8; 16] {
    u128::from(id).to_be_bytes()
}

pub fn decode(input: &mut Input<'_>, value_type: u8) -> Parsed<Stream> {
    let mut builder = StreamBuilder::default();
    for _ in 0..input.number()? {
        let base = <[u8; 16]>::try_from(&*input.string()?).map_err(|_| DAMAGED)?;
        let base = u128::from_be_bytes(base).into();
        decode_node(&mut builder, base, &listpack::elements(&input.string()?)?)?;
    }
    let (len, last_id) = (input.number()?, decode_id(input)?);
    let mut counters = Counters { last_id, max_deleted_id: StreamId::MIN, entries_added: len };
    if value_type != STREAM_1 {
        let _first_id = decode_id(input)?;
        (counters.max_deleted_id, counters.entries_added) = (decode_id(input)?, input.number()?);
    }
    let mut names = Vec::new();
    for _ in 0..input.number()? {
        let name = input.string()?;
        builder.group(&name, decode_group(input, value_type)?)?;
        names.push(name);
    }
    if value_type >= STREAM_4 {
        skip::producers(input)?;
    }
    let mut stream = builder.finish(len, counters)?;
    for name in names.iter().filter(|_| value_type == STREAM_1) {
        stream.edit_group(name, |group, entries| {
            group.entries_read = entries.added_through(group.last_id);
        });
    }
    Ok(stream)
}

struct Elements<'a>(slice::Iter<'a, Element<'a>>);

impl<'a> Elements<'a> {
    fn int(&mut self) -> Parsed<i64> {
        Ok(self.0.next().and_then(|element| element.as_int()).ok_or(DAMAGED)?)
    }

    fn texts(&mut self, count: i64) -> Parsed<impl Iterator<Item = Text<'a>> + use<'a>> {
        let split =
            usize::try_from(count).ok().and_then(|at| self.0.as_slice().split_at_checked(at));
        let (taken, rest) = split.ok_or(DAMAGED)?;
        self.0 = rest.iter();
        Ok(taken.iter().map(|element| element.text()))
    }
}

fn decode_node(builder: &mut StreamBuilder, base: StreamId, elements: &[Element<'_>]) -> Parsed {
    let mut elements = Elements(elements.iter());
    let (mut live, _deleted, field_count) = (elements.int()?, elements.int()?, elements.int()?);
    let fields: Vec<_> = elements.texts(field_count)?.collect();
    ensure(elements.int()? == 0, DAMAGED)?;
    let mut must_share =
        fields.iter().map(|field| field.len()).sum::<usize>() > MAX_COPIED_FIELD_BYTES;
    let mut strings = Vec::new();
    builder.start_node();
    while elements.0.len() > 0 {
        let flags = elements.int()?;
        let ms = base.ms.wrapping_add_signed(elements.int()?);
        let id = StreamId { ms, seq: base.seq.wrapping_add_signed(elements.int()?) };
        strings.clear();
        if flags & SAME_FIELDS != 0 {
            let pairs = fields.iter().zip(elements.texts(field_count)?);
            strings.extend(pairs.flat_map(|(&field, value)| [field, value]));
        } else {
            let pairs = elements.int()?;
            strings.extend(elements.texts(pairs.saturating_mul(2))?);
        }
        let _size = elements.int()?;
        if flags & DELETED == 0 {
            if flags & SAME_FIELDS != 0 && std::mem::take(&mut must_share) {
                builder.start_node();
            }
            builder.entry(id, strings.iter().map(|string| &**string))?;
            live = live.saturating_sub(1);
        }
    }
    ensure(live == 0, DAMAGED)
}

fn decode_group(input: &mut Input<'_>, value_type: u8) -> Parsed<GroupBuilder> {
    let last_id = decode_id(input)?;
    let read = if value_type == STREAM_1 { UNKNOWN_ENTRIES_READ } else { input.number()? };
    let mut group = GroupBuilder::new(last_id, (read != UNKNOWN_ENTRIES_READ).then_some(read));
    for _ in 0..input.number()? {
        group.pending(decode_raw_id(input)?, input.signed(8)?, input.number()?)?;
    }
    for _ in 0..input.number()? {
        let (name, seen_at) = (input.string()?, input.signed(8)?);
        let active_at = if value_type >= STREAM_3 { input.signed(8)? } else { seen_at };
        group.consumer(&name, seen_at, active_at)?;
        for _ in 0..input.number()? {
            group.own(decode_raw_id(input)?, Some(&name))?;
        }
    }
    if value_type == STREAM_5 {
        for _ in 0..input.number()? {
            group.own(decode_raw_id(input)?, None)?;
        }
    }
    Ok(group)
}

fn decode_id(input: &mut Input<'_>) -> Parsed<StreamId> {
    Ok(StreamId { ms: input.number()?, seq: input.number()? })
}

fn decode_raw_id(input: &mut Input<'_>) -> Parsed<StreamId> {
    Ok(u128::from_be_bytes(input.array()?).into())
}
