//! Reading entries: by range, from an id on, or as a member of a group.

use keelkv_engine::Keyword;
use keelkv_engine::blocking::{Block, deadline_from_millis};
use keelkv_engine::prelude::*;
use keelkv_engine::spec::{BeginSearch, FindKeys};
use keelkv_types::stream::{self, Entries, StreamId};
use keelkv_types::{Item, Kind, Stream, Type, UnixMs};
use smallvec::SmallVec;

use super::{
    READS, Turn, Words, ids, no_key_or_group, one_more, prefetch_tail, take_turn, write_entries,
    write_entry,
};

const RANGE_COST: &str = "O(log N + M) for M entries";

pub const COMMANDS: &[Spec] = &[
    Spec::new("xlen", Group::Stream, xlen)
        .arity(Exactly(2))
        .flags(&[Flags::READONLY, Flags::FAST])
        .keys(&[KeySpec::at(1, &[KeyFlags::RO])])
        .prefetch(|item, request, round| round == 0 && prefetch_tail(item, request, round))
        .docs("5.0.0", "O(1)", "Counts the entries of a stream.", "key"),
    Spec::new("xrange", Group::Stream, xrange::<false>)
        .arity(AtLeast(4))
        .flags(&[Flags::READONLY])
        .keys(READS)
        .prefetch(prefetch_tail)
        .docs("5.0.0", RANGE_COST, "Reads entries between two ids.", "key start end [COUNT count]"),
    Spec::new("xrevrange", Group::Stream, xrange::<true>)
        .arity(AtLeast(4))
        .flags(&[Flags::READONLY])
        .keys(READS)
        .prefetch(prefetch_tail)
        .docs(
            "5.0.0",
            RANGE_COST,
            "Reads entries between two ids, newest first.",
            "key end start [COUNT count]",
        ),
    Spec::new("xread", Group::Stream, xread)
        .arity(AtLeast(4))
        .flags(&[Flags::READONLY, Flags::BLOCKING])
        .keys(&[streams_from(1)])
        .key_finder(find_keys)
        .docs(
            "5.0.0",
            RANGE_COST,
            "Reads the entries that follow an id in each stream, and can wait for some.",
            "[COUNT count] [BLOCK milliseconds] STREAMS key [key ...] id [id ...]",
        ),
    Spec::new("xreadgroup", Group::Stream, xreadgroup)
        .arity(AtLeast(7))
        .flags(&[Flags::WRITE, Flags::BLOCKING])
        .keys(&[streams_from(4)])
        .key_finder(find_keys)
        .docs(
            "5.0.0",
            RANGE_COST,
            "Delivers new or pending entries to a consumer of a group, and can wait for some.",
            "GROUP group consumer [COUNT count] [BLOCK milliseconds] [CLAIM min-idle-time] \
             [NOACK] STREAMS key [key ...] id [id ...]",
        ),
];

const fn streams_from(from: isize) -> KeySpec {
    let find = FindKeys::Range { last: -1, step: 1, limit: 2 };
    let begin = BeginSearch::Keyword { word: "STREAMS", from };
    KeySpec::new(begin, find, &[KeyFlags::RO, KeyFlags::ACCESS])
}

/// Steps over the options, because a group or a consumer may be called "streams".
fn find_keys(request: &[&[u8]], found: &mut dyn FnMut(usize, KeyFlags)) {
    let mut at = 1;
    while let Some(word) = request.get(at) {
        at += match Keyword::new(word).upper() {
            b"NOACK" => 1,
            b"COUNT" | b"BLOCK" | b"CLAIM" => 2,
            b"GROUP" => 3,
            b"STREAMS" => {
                let keys = at + 1..at + 1 + (request.len() - at - 1) / 2;
                return keys.for_each(|index| found(index, KeyFlags::RO | KeyFlags::ACCESS));
            }
            _ => return,
        };
    }
}

fn xlen(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    cx.reply.count(cx.db.read::<Stream>(args.bytes()?)?.map_or(0, |stream| stream.entries.len()));
    Ok(())
}

fn xrange<const REVERSE: bool>(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, first, second) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let (start, end) = if REVERSE { (second, first) } else { (first, second) };
    let (start, end, mut count) = (ids::start(start)?, ids::end(end)?, usize::MAX);
    while args.take("count") {
        count = args.int()?.max(0) as usize;
    }
    args.finish()?;
    match cx.db.read::<Stream>(key)?.map(|stream| &stream.entries) {
        None => cx.reply.array(0),
        Some(_) if count == 0 => cx.reply.null_array(),
        Some(all) if REVERSE => write_entries(cx.reply, all.range_rev(start, end).take(count)),
        Some(all) => write_entries(cx.reply, all.range(start, end).take(count)),
    }
    Ok(())
}

#[derive(Default)]
struct Options<'a> {
    count: usize,
    /// Whether to wait, and until when.
    block: Option<Option<UnixMs>>,
    /// The group and the consumer.
    member: Option<[&'a [u8]; 2]>,
    no_ack: bool,
    min_idle: Option<i64>,
    keys: &'a [&'a [u8]],
    ids: &'a [&'a [u8]],
}

impl<'a> Options<'a> {
    fn parse(mut args: Args<'a>, in_group: bool, now: UnixMs) -> Result<Self> {
        let mut options = Self { count: usize::MAX, ..Self::default() };
        loop {
            let word = args.keyword().ok_or(Error::SYNTAX)?;
            match (word.upper(), args.len()) {
                (b"STREAMS", 1..) => break,
                (b"COUNT", _) => {
                    options.count = if let n @ 1.. = args.int()? { n as usize } else { usize::MAX };
                }
                (b"BLOCK", _) => {
                    let error = Error::new("ERR timeout is not an integer or out of range");
                    options.block = Some(deadline_from_millis(args.int_or(error)?, now)?);
                }
                (name @ b"GROUP", 2..) | (name @ b"NOACK", _) | (name @ b"CLAIM", 1..)
                    if !in_group =>
                {
                    let rest =
                        b" option is only supported by XREADGROUP. You called XREAD instead.";
                    return Err(Error::join(&[b"ERR The ", name, rest]));
                }
                (b"GROUP", _) => options.member = Some([args.bytes()?, args.bytes()?]),
                (b"NOACK", _) => options.no_ack = true,
                (b"CLAIM", _) => {
                    let error = Error::new("ERR min-idle-time is not an integer or out of range");
                    options.min_idle = Some(args.int_or(error)?);
                    if options.min_idle < Some(0) {
                        return Err(Error::new("ERR min-idle-time must be a positive integer"));
                    }
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        if !args.len().is_multiple_of(2) {
            let (name, ids) =
                if in_group { ("xreadgroup", " or '>'") } else { ("xread", ", '+', or '$'") };
            return Err(Error::from(format!(
                "ERR Unbalanced '{name}' list of streams: for each stream key an ID{ids} must be \
                 specified."
            )));
        }
        (options.keys, options.ids) = args.rest().split_at(args.len() / 2);
        Ok(options)
    }
}

/// Writes the streams that have something. `write` is to call [`start_stream`] if its stream does.
fn write_streams(
    cx: &mut Ctx<'_>,
    streams: usize,
    mut write: impl FnMut(&mut Ctx<'_>, usize) -> Result,
) -> Result<bool> {
    let (header, mut written) = (cx.reply.begin(), 0);
    for index in 0..streams {
        let before = cx.reply.bytes.len();
        write(cx, index)?;
        written += usize::from(cx.reply.bytes.len() > before);
    }
    if written > 0 {
        cx.reply.finish(header, |r| if r.is_resp3() { r.map(written) } else { r.array(written) });
    }
    Ok(written > 0)
}

fn start_stream(reply: &mut Reply, key: &[u8]) {
    if !reply.is_resp3() {
        reply.array(2);
    }
    reply.bulk(key);
}

fn has_entry_after(entries: &Entries, id: StreamId) -> bool {
    id < entries.counters.last_id && entries.last().is_some_and(|last| id < last.id)
}

fn entries_after(entries: &Entries, id: StreamId) -> impl Iterator<Item = stream::Entry<'_>> {
    let (start, end) = id.next().map_or((id, StreamId::MIN), |next| (next, StreamId::MAX));
    entries.range(start, end)
}

fn xread(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let Options { count, block, keys, ids, .. } = Options::parse(args, false, cx.db.now())?;
    let mut after = SmallVec::<StreamId, 4>::new();
    for (key, &id) in keys.iter().zip(ids) {
        let entries = cx.db.read::<Stream>(key)?.map(|stream| &stream.entries);
        after.push(match id {
            b"$" => entries.map(|entries| entries.counters.last_id).unwrap_or_default(),
            b"+" => entries.and_then(|entries| entries.last()?.id.previous()).unwrap_or_default(),
            b">" => {
                return Err(Error::new(
                    "ERR The > ID can be specified only when calling XREADGROUP using the GROUP \
                     <group> <consumer> option.",
                ));
            }
            _ => ids::exact(id)?,
        });
    }
    let found = write_streams(cx, keys.len(), |cx, index| {
        if let Some(Stream { entries, .. }) = cx.db.read::<Stream>(keys[index])?
            && has_entry_after(entries, after[index])
        {
            start_stream(cx.reply, keys[index]);
            write_entries(cx.reply, entries_after(entries, after[index]).take(count));
        }
        Ok(())
    })?;
    let Some(deadline) = block.filter(|_| !found) else {
        return nothing_unless(found, cx.reply);
    };
    // `$` has to mean what it meant when the wait began.
    let texts: Vec<_> = after.iter().map(|id| id.text()).collect();
    let mut request = Words::from(&args.all()[..args.all().len() - ids.len()]);
    request.extend(ids.iter().zip(&texts).map(|(&id, text)| if id == b"$" { &**text } else { id }));
    let block =
        Block { keys, kind: Kind::Stream, wake_on_loss: false, deadline, request: &request };
    cx.block_until(block, move |index, item| {
        has_entry_after(&Stream::view(item).entries, after[index]).then_some(UnixMs::MIN)
    });
    Ok(())
}

fn nothing_unless(found: bool, reply: &mut Reply) -> Result {
    if !found {
        reply.null_array();
    }
    Ok(())
}

fn xreadgroup(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let mut options = Options::parse(args, true, cx.db.now())?;
    let Options { keys, min_idle, .. } = options;
    let [name, consumer] =
        options.member.ok_or(Error::new("ERR Missing GROUP option for XREADGROUP"))?;
    // The highest id stands for `>`, also when a client spells it out.
    let mut after = SmallVec::<StreamId, 4>::new();
    for (key, &id) in keys.iter().zip(options.ids) {
        super::read_group(&mut cx.db, key, name)?
            .ok_or_else(|| no_key_or_group(key, name, " in XREADGROUP with GROUP option"))?;
        after.push(match id {
            b">" => StreamId::MAX,
            b"$" | b"+" => return Err(meaningless(char::from(id[0]))),
            _ => ids::exact(id)?,
        });
    }
    let found = write_streams(cx, keys.len(), |cx, index| {
        let key = keys[index];
        take_turn(&mut cx.db, [key, name, consumer], |turn| match after[index].next() {
            Some(start) => {
                options.min_idle = None; // as in Redis, for the later streams too
                deliver_again(turn, key, start, options.count, cx.reply);
            }
            None => deliver_new(turn, key, &options, cx.reply),
        })
    })?;
    let Some(deadline) = options.block.filter(|_| !found) else {
        return nothing_unless(found, cx.reply);
    };
    let name = name.to_vec();
    let block =
        Block { keys, kind: Kind::Stream, wake_on_loss: true, deadline, request: args.all() };
    cx.block_until(block, move |_, item| next_delivery(item, &name, min_idle));
    Ok(())
}

fn meaningless(id: char) -> Error {
    Error::from(format!(
        "ERR The {id} ID is meaningless in the context of XREADGROUP: you want to read the history \
         of this consumer by specifying a proper ID, or use the > ID to get new messages. The {id} \
         ID would just return an empty result set."
    ))
}

/// When a waiting consumer will have something to read, or an error to get.
fn next_delivery(item: &Item, name: &[u8], min_idle: Option<i64>) -> Option<UnixMs> {
    let stream = Stream::view(item);
    match stream.group(name) {
        Some(group) if !has_entry_after(&stream.entries, group.last_id) => {
            let min_idle = min_idle?;
            Some(group.oldest_delivery(&stream.entries)?.saturating_add(min_idle))
        }
        _ => Some(UnixMs::MIN),
    }
}

/// The consumer's own pending entries from `start` on.
fn deliver_again(
    turn: &mut Turn<'_>,
    key: &[u8],
    start: StreamId,
    count: usize,
    reply: &mut Reply,
) {
    let own = turn.group.consumer(turn.consumer).into_iter();
    let ids: Vec<_> =
        own.flat_map(|own| own.pending().range(start..)).copied().take(count).collect();
    start_stream(reply, key);
    reply.array(ids.len());
    for id in ids {
        let Some(entry) = turn.entries.get(id) else {
            reply.array(2);
            reply.bulk(id.text());
            reply.null_array();
            continue;
        };
        write_entry(reply, entry, 2);
        turn.assign(id, turn.now, one_more(turn.group.pending()[&id].deliveries));
    }
}

/// Idle entries if the consumer claims them, and then entries that the group has not read.
fn deliver_new(turn: &mut Turn<'_>, key: &[u8], options: &Options<'_>, reply: &mut Reply) {
    let (entries, now) = (turn.entries, turn.now);
    let mut idle = Vec::new();
    if let Some(min_idle) = options.min_idle {
        let ids = turn.group.idle_since(now - min_idle);
        idle.extend(ids.filter_map(|id| entries.get(id)).take(options.count));
    }
    let new: SmallVec<_, 16> =
        entries_after(entries, turn.group.last_id).take(options.count - idle.len()).collect();
    if idle.is_empty() && new.is_empty() {
        return;
    }
    start_stream(reply, key);
    reply.array(idle.len() + new.len());
    let mut write = |entry, idle_ms: i64, deliveries: u64| {
        write_entry(reply, entry, if options.min_idle.is_some() { 4 } else { 2 });
        if options.min_idle.is_some() {
            reply.int(idle_ms);
            reply.int(deliveries as i64);
        }
    };
    for entry in idle {
        let stream::Pending { delivered_at, deliveries, .. } = turn.group.pending()[&entry.id];
        write(entry, now.saturating_sub(delivered_at), deliveries);
        turn.assign(entry.id, now, one_more(deliveries));
    }
    for &entry in &new {
        write(entry, 0, 0);
        turn.group.advance(entry.id, entries);
        if !options.no_ack {
            turn.assign(entry.id, now, 1);
        }
    }
    turn.mark_active();
}
