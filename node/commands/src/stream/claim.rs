//! Passing pending entries from one consumer to another.

use keelkv_engine::Origin;
use keelkv_engine::prelude::*;
use keelkv_types::stream::{self, Pending, StreamId};
use keelkv_types::{Stream, UnixMs};

use super::{
    DELETES, Turn, UPDATES, VARIES, ids, no_key_or_group, one_more, read_group, take_turn,
    write_entry,
};

const WRITES: &[Flags] = &[Flags::WRITE, Flags::FAST];
/// XAUTOCLAIM looks at this many pending entries for each that it may claim.
const ATTEMPTS_PER_CLAIM: usize = 10;

pub const COMMANDS: &[Spec] = &[
    Spec::new("xclaim", Group::Stream, xclaim)
        .arity(AtLeast(6))
        .flags(WRITES)
        .keys(UPDATES)
        .tips(VARIES)
        .docs(
            "5.0.0",
            "O(log N) for each id",
            "Gives pending entries to a consumer.",
            "key group consumer min-idle-time id [id ...] [IDLE ms] \
             [TIME unix-time-milliseconds] [RETRYCOUNT count] [FORCE] [JUSTID] [LASTID lastid]",
        ),
    Spec::new("xautoclaim", Group::Stream, xautoclaim)
        .arity(AtLeast(6))
        .flags(WRITES)
        .keys(DELETES)
        .tips(VARIES)
        .docs(
            "6.2.0",
            "O(log N) for each entry looked at",
            "Finds idle pending entries and gives them to a consumer.",
            "key group consumer min-idle-time start [COUNT count] [JUSTID]",
        ),
    Spec::new("xnack", Group::Stream, xnack).arity(AtLeast(7)).flags(WRITES).keys(UPDATES).docs(
        "8.8.0",
        "O(log N) for each id",
        "Releases pending entries, so that any consumer can claim them at once.",
        "key group <SILENT | FAIL | FATAL> IDS numids id [id ...] [RETRYCOUNT count] [FORCE]",
    ),
];

struct Claim {
    min_idle: i64,
    delivered_at: UnixMs,
    deliveries: Option<u64>,
    just_ids: bool,
}

impl Claim {
    fn new(args: &mut Args<'_>, command: &str, now: UnixMs) -> Result<Self> {
        let min_idle = int_for(args, "min-idle-time", command)?.max(0);
        Ok(Self { min_idle, delivered_at: now, deliveries: None, just_ids: false })
    }

    /// Claims an entry unless it is still in use. `None` stands for one that is not pending.
    fn take(&self, turn: &mut Turn<'_>, id: StreamId, pending: Option<&Pending>) -> bool {
        if pending.is_some_and(|pending| !pending.is_idle_for(self.min_idle, turn.now)) {
            return false;
        }
        let so_far = pending.map_or(1, |pending| pending.deliveries);
        let counted = if self.just_ids { so_far } else { one_more(so_far) };
        turn.assign(id, self.delivered_at, self.deliveries.unwrap_or(counted));
        true
    }

    fn write(&self, reply: &mut Reply, claimed: &[stream::Entry<'_>]) {
        reply.array(claimed.len());
        for &entry in claimed {
            if self.just_ids { reply.bulk(entry.id.text()) } else { write_entry(reply, entry, 2) }
        }
    }
}

fn int_for(args: &mut Args<'_>, what: &str, command: &str) -> Result<i64> {
    args.int().map_err(|_| format!("ERR Invalid {what} argument for {command}").into())
}

fn unrecognized(command: &str, option: &[u8]) -> Error {
    Error::join(&[b"ERR Unrecognized ", command.as_bytes(), b" option '", option, b"'"])
}

fn xclaim(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, name, consumer, now) = (args.bytes()?, args.bytes()?, args.bytes()?, cx.db.now());
    read_group(&mut cx.db, key, name)?.ok_or_else(|| no_key_or_group(key, name, ""))?;
    let mut claim = Claim::new(&mut args, "XCLAIM", now)?;
    let ids: Vec<_> = args.rest().iter().map_while(|text| ids::exact(text).ok()).collect();
    args.several(ids.len())?;
    let (mut force, mut last_id) = (false, StreamId::MIN);
    while let Some(option) = args.keyword() {
        let has_value = !args.is_empty();
        let mut int = |what| int_for(&mut args, what, "XCLAIM");
        match option.upper() {
            b"FORCE" => force = true,
            b"JUSTID" => claim.just_ids = true,
            b"IDLE" if has_value => claim.delivered_at = now.wrapping_sub(int("IDLE option")?),
            b"TIME" if has_value => claim.delivered_at = int("TIME option")?,
            b"RETRYCOUNT" if has_value => {
                claim.deliveries = int("RETRYCOUNT option")?.try_into().ok()
            }
            b"LASTID" if has_value => last_id = ids::exact(args.bytes()?)?,
            _ => return Err(unrecognized("XCLAIM", option.text)),
        }
    }
    // A primary's clock may be ahead of this one, and the copy should still be equal.
    if claim.delivered_at < 0 || (claim.delivered_at > now && cx.session.origin != Origin::Log) {
        claim.delivered_at = now;
    }
    take_turn(&mut cx.db, [key, name, consumer], |turn| {
        turn.group.last_id = turn.group.last_id.max(last_id);
        let mut claimed = Vec::new();
        for id in ids {
            let Some(entry) = turn.entries.get(id) else {
                turn.drop_pending(id);
                continue;
            };
            let pending = turn.group.pending().get(&id).cloned();
            if (force || pending.is_some()) && claim.take(turn, id, pending.as_ref()) {
                claimed.push(entry);
            }
        }
        turn.mark_active();
        claim.write(cx.reply, &claimed);
    })
}

fn xautoclaim(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    const BAD_COUNT: Error = Error::new("ERR COUNT must be > 0");
    let (key, name, consumer) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let mut claim = Claim::new(&mut args, "XAUTOCLAIM", cx.db.now())?;
    let (start, mut count) = (ids::start(args.bytes()?)?, 100);
    while let Some(option) = args.keyword() {
        match option.upper() {
            b"COUNT" => count = args.count_or(1, BAD_COUNT)?,
            b"JUSTID" => claim.just_ids = true,
            _ => return Err(Error::SYNTAX),
        }
        if count > i64::MAX as usize / size_of::<StreamId>() {
            return Err(BAD_COUNT);
        }
    }
    read_group(&mut cx.db, key, name)?.ok_or_else(|| no_key_or_group(key, name, ""))?;
    take_turn(&mut cx.db, [key, name, consumer], |turn| {
        let first_from = |turn: &Turn<'_>, from: StreamId| {
            turn.group.pending().range(from..).next().map(|(id, pending)| (*id, pending.clone()))
        };
        let (mut claimed, mut next) = (Vec::new(), first_from(turn, start));
        for _ in 0..count * ATTEMPTS_PER_CLAIM {
            let Some((id, pending)) = next.take() else { break };
            match turn.entries.get(id) {
                Some(entry) => {
                    claimed.extend(claim.take(turn, id, Some(&pending)).then_some(entry))
                }
                None => turn.drop_pending(id),
            }
            next = id.next().and_then(|from| first_from(turn, from));
            if claimed.len() + turn.effects.dropped.len() == count {
                break;
            }
        }
        turn.mark_active();
        cx.reply.array(3);
        cx.reply.bulk(next.map_or(StreamId::MIN, |(id, _)| id).text());
        claim.write(cx.reply, &claimed);
        cx.reply.bulks(turn.effects.dropped.iter().map(|id| id.text()));
    })
}

fn xnack(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, name) = (args.bytes()?, args.bytes()?);
    cx.db.edit(key, |entry| {
        let released = entry.get_mut::<Stream>()?.and_then(|open| {
            open.stream.edit_group(name, |group, entries| release(group, entries, args))
        });
        let released = released.ok_or_else(|| no_key_or_group(key, name, ""))??;
        cx.reply.count(released);
        Ok(if released > 0 { Change::SILENT.keep_watchers() } else { Change::NONE })
    })
}

fn release(
    group: &mut stream::Group,
    entries: &stream::Entries,
    mut args: Args<'_>,
) -> Result<usize> {
    let recount: fn(u64) -> u64 = match args.keyword().ok_or(Error::SYNTAX)?.upper() {
        b"SILENT" => |deliveries| deliveries.saturating_sub(1),
        b"FAIL" => |deliveries| deliveries,
        b"FATAL" => |_| i64::MAX as u64,
        _ => return Err(Error::new("ERR mode must be SILENT, FAIL, or FATAL")),
    };
    let (mut texts, mut force, mut deliveries) = (None, false, None);
    while let Some(option) = args.keyword() {
        match option.upper() {
            b"FORCE" => force = true,
            b"IDS" if !args.is_empty() => {
                const BAD_COUNT: Error = Error::new("ERR numids must be a positive integer");
                let count = args.int_in(1..=i32::MAX.into()).or(Err(BAD_COUNT))? as usize;
                let mismatch = Error::new("ERR number of IDs doesn't match numids");
                texts = Some(args.several(count).or(Err(mismatch))?);
            }
            b"RETRYCOUNT" if !args.is_empty() => {
                let negative = Error::new("ERR Invalid RETRYCOUNT value, must be >= 0");
                deliveries = Some(u64::try_from(args.int()?).or(Err(negative))?);
            }
            _ => return Err(unrecognized("XNACK", option.text)),
        }
    }
    let texts = texts.ok_or(Error::new("ERR syntax error, expected IDS keyword"))?;
    let mut released = 0;
    for id in ids::all_exact(texts)? {
        let so_far = group.pending().get(&id).map(|pending| pending.deliveries);
        if so_far.is_some() || (force && entries.get(id).is_some()) {
            group.assign(id, None, 0, deliveries.unwrap_or_else(|| recount(so_far.unwrap_or(0))));
            released += 1;
        }
    }
    Ok(released)
}
