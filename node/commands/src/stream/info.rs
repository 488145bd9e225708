//! XINFO and XPENDING: the state of a stream and its groups.

use keelkv_engine::prelude::*;
use keelkv_engine::spec::{Arity, Handler};
use keelkv_types::stream::{self, Entries, Pending, StreamId};
use keelkv_types::{Stream, UnixMs};

use super::{
    READS, VARIES, ids, no_group, no_key_or_group, read_group, write_entries, write_entry,
};

const DESCRIBES: &[KeySpec] = &[KeySpec::at(2, &[KeyFlags::RO, KeyFlags::ACCESS])];
/// What Redis says of a stream that has no idempotent producers.
const PRODUCER_FIELDS: [(&str, usize); 6] = [
    ("idmp-duration", 100),
    ("idmp-maxsize", 100),
    ("pids-tracked", 0),
    ("iids-tracked", 0),
    ("iids-added", 0),
    ("iids-duplicates", 0),
];

pub const COMMANDS: &[Spec] = &[
    Spec::container("xinfo", Group::Stream, SUBCOMMANDS).docs(
        "5.0.0",
        "Depends on the subcommand",
        "Describes a stream and its groups.",
        "",
    ),
    Spec::new("xpending", Group::Stream, xpending)
        .arity(AtLeast(3))
        .flags(&[Flags::READONLY])
        .keys(READS)
        .tips(VARIES)
        .docs(
            "5.0.0",
            "O(log N + M) for M entries looked at",
            "Sums up or lists what a group has not acknowledged.",
            "key group [[IDLE min-idle-time] start end count [consumer]]",
        ),
];

const SUBCOMMANDS: &[Spec] = &[
    subcommand("consumers", consumers, Exactly(4)).tips(VARIES).docs(
        "5.0.0",
        "O(N) for N consumers",
        "Lists the consumers of a group.",
        "key group",
    ),
    subcommand("groups", groups, Exactly(3)).docs(
        "5.0.0",
        "O(N) for N groups",
        "Lists the groups of a stream.",
        "key",
    ),
    subcommand("stream", describe, AtLeast(3)).docs(
        "5.0.0",
        "O(1); with FULL, O(N) for N pending entries",
        "Describes a stream.",
        "key [FULL [COUNT count]]",
    ),
    Spec::help(Group::Stream, "5.0.0"),
];

const fn subcommand(name: &'static str, handler: Handler, arity: Arity) -> Spec {
    Spec::new(name, Group::Stream, handler).arity(arity).flags(&[Flags::READONLY]).keys(DESCRIBES)
}

/// Writes the name of a map's field, and returns the reply for its value.
fn field<'r>(reply: &'r mut Reply, name: &str) -> &'r mut Reply {
    reply.bulk(name);
    reply
}

fn int_or_null(reply: &mut Reply, value: Option<i64>) {
    match value {
        Some(value) => reply.int(value),
        None => reply.null(),
    }
}

fn elapsed(since: UnixMs, now: UnixMs) -> i64 {
    now.saturating_sub(since).max(0)
}

fn write_progress(reply: &mut Reply, group: &stream::Group, entries: &Entries) {
    field(reply, "last-delivered-id").bulk(group.last_id.text());
    int_or_null(field(reply, "entries-read"), group.entries_read.map(|read| read as i64));
    int_or_null(field(reply, "lag"), group.lag(entries));
}

fn consumers(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, name, now, reply) = (args.bytes()?, args.bytes()?, cx.db.now(), &mut *cx.reply);
    let stream = cx.db.read::<Stream>(key)?.ok_or(Error::NO_SUCH_KEY)?;
    let group = stream.group(name).ok_or_else(|| no_group(key, name))?;
    reply.array(group.consumers().len());
    for consumer in group.consumers() {
        reply.map(4);
        field(reply, "name").bulk(consumer.name());
        field(reply, "pending").count(consumer.pending().len());
        field(reply, "idle").int(elapsed(consumer.seen_at, now));
        let active_at = consumer.active_at;
        field(reply, "inactive").int(if active_at == -1 { -1 } else { elapsed(active_at, now) });
    }
    Ok(())
}

fn groups(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let stream = cx.db.read::<Stream>(args.bytes()?)?.ok_or(Error::NO_SUCH_KEY)?;
    let reply = &mut *cx.reply;
    reply.array(stream.groups().len());
    for (name, group) in stream.groups() {
        reply.map(6);
        field(reply, "name").bulk(name);
        field(reply, "consumers").count(group.consumers().len());
        field(reply, "pending").count(group.pending().len());
        write_progress(reply, group, &stream.entries);
    }
    Ok(())
}

/// How many entries of each kind FULL is to list, if it is given.
fn parse_full(mut args: Args<'_>) -> Result<Option<usize>> {
    const DEFAULT_COUNT: usize = 10;
    if args.is_empty() {
        return Ok(None);
    }
    match (args.take("full"), args.len()) {
        (true, 0) => Ok(Some(DEFAULT_COUNT)),
        (true, 2) if args.take("count") => Ok(Some(match args.int()? {
            ..0 => DEFAULT_COUNT,
            0 => usize::MAX,
            count => count as usize,
        })),
        _ => Err(args.subcommand_error()),
    }
}

fn describe(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let stream = cx.db.read::<Stream>(args.bytes()?)?.ok_or(Error::NO_SUCH_KEY)?;
    let (full, entries, reply) = (parse_full(args)?, &stream.entries, &mut *cx.reply);
    reply.map(PRODUCER_FIELDS.len() + if full.is_some() { 9 } else { 10 });
    field(reply, "length").count(entries.len());
    field(reply, "radix-tree-keys").count(entries.node_count());
    field(reply, "radix-tree-nodes").count(entries.node_count() + 1);
    field(reply, "last-generated-id").bulk(entries.counters.last_id.text());
    field(reply, "max-deleted-entry-id").bulk(entries.counters.max_deleted_id.text());
    field(reply, "entries-added").int(entries.counters.entries_added as i64);
    field(reply, "recorded-first-entry-id").bulk(entries.first_id().text());
    PRODUCER_FIELDS.into_iter().for_each(|(name, value)| field(reply, name).count(value));
    let Some(count) = full else {
        field(reply, "groups").count(stream.groups().len());
        for (name, entry) in
            [("first-entry", entries.iter().next()), ("last-entry", entries.last())]
        {
            match entry {
                Some(entry) => write_entry(field(reply, name), entry, 2),
                None => field(reply, name).null(),
            }
        }
        return Ok(());
    };
    write_entries(field(reply, "entries"), entries.iter().take(count));
    field(reply, "groups").array(stream.groups().len());
    for (name, group) in stream.groups() {
        reply.map(8);
        field(reply, "name").bulk(name);
        write_progress(reply, group, entries);
        write_members(reply, group, count);
    }
    Ok(())
}

fn write_members(reply: &mut Reply, group: &stream::Group, count: usize) {
    let all = group.pending();
    let owned: usize = group.consumers().map(|consumer| consumer.pending().len()).sum();
    field(reply, "pel-count").count(all.len());
    field(reply, "nacked-count").count(all.len() - owned);
    field(reply, "pending").array(all.len().min(count));
    for (id, pending) in all.iter().take(count) {
        write_pending(reply, *id, pending, pending.delivered_at);
    }
    field(reply, "consumers").array(group.consumers().len());
    for consumer in group.consumers() {
        reply.map(5);
        field(reply, "name").bulk(consumer.name());
        field(reply, "seen-time").int(consumer.seen_at);
        field(reply, "active-time").int(consumer.active_at);
        field(reply, "pel-count").count(consumer.pending().len());
        field(reply, "pending").array(consumer.pending().len().min(count));
        for id in consumer.pending().iter().take(count) {
            reply.array(3);
            reply.bulk(id.text());
            reply.int(all[id].delivered_at);
            reply.int(all[id].deliveries as i64);
        }
    }
}

fn write_pending(reply: &mut Reply, id: StreamId, pending: &Pending, time: i64) {
    reply.array(4);
    reply.bulk(id.text());
    reply.bulk(pending.owner().unwrap_or_default());
    reply.int(time);
    reply.int(pending.deliveries as i64);
}

fn xpending(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, name, now) = (args.bytes()?, args.bytes()?, cx.db.now());
    let missing = || no_key_or_group(key, name, "");
    if args.is_empty() {
        sum_up_pending(cx.reply, read_group(&mut cx.db, key, name)?.ok_or_else(missing)?);
        return Ok(());
    }
    if !(3..=6).contains(&args.len()) {
        return Err(Error::SYNTAX);
    }
    let min_idle = if args.take("idle") { args.int()? } else { 0 };
    let (start, end, count) = (args.bytes()?, args.bytes()?, args.int()?.max(0) as usize);
    let (start, end) = (ids::start(start)?, ids::end(end)?);
    let group = read_group(&mut cx.db, key, name)?.ok_or_else(missing)?;
    let candidates: &mut dyn Iterator<Item = _> = match args.optional() {
        None => &mut group.pending().range(start..),
        Some(owner) => &mut (group.consumer(owner).into_iter())
            .flat_map(|consumer| consumer.pending().range(start..))
            .map(|id| (id, &group.pending()[id])),
    };
    let listed: Vec<_> = (candidates.take_while(|(id, _)| **id <= end))
        .filter(|(_, pending)| pending.is_idle_for(min_idle, now))
        .take(count)
        .collect();
    cx.reply.array(listed.len());
    for (id, pending) in listed {
        let idle = pending.owner().map_or(-1, |_| elapsed(pending.delivered_at, now));
        write_pending(cx.reply, *id, pending, idle);
    }
    Ok(())
}

fn sum_up_pending(reply: &mut Reply, group: &stream::Group) {
    let all = group.pending();
    reply.array(4);
    reply.count(all.len());
    for edge in [all.keys().next(), all.keys().next_back()] {
        reply.bulk_or_null(edge.map(|id| id.text()));
    }
    if all.is_empty() {
        return reply.null_array();
    }
    let owners = group.consumers().filter(|consumer| !consumer.pending().is_empty());
    reply.array(owners.clone().count());
    for consumer in owners {
        reply.array(2);
        reply.bulk(consumer.name());
        reply.bulk_int(consumer.pending().len());
    }
}
