//! The commands on the members of a single set, and SMOVE.

use fastrand::Rng;
use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;
use keelkv_engine::{Db, Entry};
use keelkv_types::set::SetRef;
use keelkv_types::{Item, Set};

use super::{READ, reply_members};
use crate::random::Picks;
use crate::{element, scan};

const SADD_EVENT: &Event = &Event::new(Class::SET, "sadd");
const SREM_EVENT: &Event = &Event::new(Class::SET, "srem");
const SPOP_EVENT: &Event = &Event::new(Class::SET, "spop");

/// The most members in one of the SREMs that stand for an SPOP in the log.
const MEMBERS_PER_RECORD: usize = 1024;

const PER_MEMBER: &str = "O(N) for N named members";
const MEMBERS: &str = "key member [member ...]";
const REVEALS_NO_MEMBER: &[KeySpec] = &[KeySpec::at(1, &[KeyFlags::RO])];
const TAKES: KeySpec = KeySpec::at(1, &[KeyFlags::RW, KeyFlags::ACCESS, KeyFlags::DELETE]);

const fn reader(name: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::Set, handler)
        .flags(&[Flags::READONLY])
        .keys(const { &[KeySpec::at(1, READ)] })
        .prefetch(|_, _, _| false)
}

const fn writer(name: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::Set, handler).flags(&[Flags::WRITE, Flags::FAST]).prefetch(prefetch)
}

fn prefetch(item: &Item, request: &[&[u8]], round: u8) -> bool {
    item.prefetch_members(request[2..].iter().copied(), round)
}

/// A missing key reads as an empty set.
#[inline]
fn read<'a>(db: &'a mut Db<'_>, key: &[u8]) -> Result<SetRef<'a>> {
    Ok(db.read::<Set>(key)?.unwrap_or_default())
}

pub const SADD: Spec = writer("sadd", sadd)
    .arity(AtLeast(3))
    .flags(&[Flags::DENYOOM])
    .keys(&[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::INSERT])])
    .docs("1.0.0", PER_MEMBER, "Adds members to a set, and counts the new ones.", MEMBERS);

fn sadd(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    add(&mut cx.db, args.bytes()?, args.rest()).map(|added| cx.reply.count(added))
}

#[inline]
fn add(db: &mut Db<'_>, key: &[u8], members: &[&[u8]]) -> Result<usize> {
    let mut added = 0;
    db.edit(key, |entry| {
        let mut set = entry.get_or_create::<Set>()?;
        set.expect(members.len(), members[0]);
        added = set.extend(members.iter().copied());
        Ok(Change::of(added, SADD_EVENT))
    })?;
    Ok(added)
}

pub const SREM: Spec = writer("srem", srem)
    .arity(AtLeast(3))
    .keys(&[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::DELETE])])
    .docs("1.0.0", PER_MEMBER, "Removes members from a set, and the key with the last.", MEMBERS);

fn srem(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    remove(&mut cx.db, args.bytes()?, args.rest()).map(|removed| cx.reply.count(removed))
}

#[inline]
fn remove(db: &mut Db<'_>, key: &[u8], members: &[&[u8]]) -> Result<usize> {
    let mut removed = 0;
    db.edit(key, |entry| {
        if let Some(mut set) = entry.get_mut::<Set>()? {
            removed = members.iter().filter(|member| set.remove(**member)).count();
        }
        Ok(Change::of(removed, SREM_EVENT))
    })?;
    Ok(removed)
}

pub const SMOVE: Spec = writer("smove", smove)
    .arity(Exactly(4))
    .keys(&[TAKES, KeySpec::at(2, &[KeyFlags::RW, KeyFlags::INSERT])])
    .docs(
        "1.0.0",
        "O(1)",
        "Takes a member out of one set and puts it in another.",
        "source destination member",
    );

fn smove(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (source, destination, member) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let found = cx.db.peek_as::<Set>(source)?.map(|set| set.contains(member));
    if found.is_some() {
        cx.db.peek_as::<Set>(destination)?;
    }
    if found == Some(true) && source != destination {
        remove(&mut cx.db, source, &[member])?;
        add(&mut cx.db, destination, &[member])?;
    }
    cx.reply.flag(found == Some(true));
    Ok(())
}

pub const SPOP: Spec = writer("spop", spop)
    .arity(AtLeast(2))
    .keys(&[TAKES])
    .tips(&["nondeterministic_output"])
    .docs("1.0.0", "O(N) for N members taken", "Takes random members out of a set.", "key [count]");

fn spop(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, rng) = (args.bytes()?, &mut Rng::new());
    match args.len() {
        0 => cx.db.edit(key, |entry| {
            let member = entry
                .get_mut::<Set>()?
                .and_then(|mut set| set.pop(rng, |member| Popped::from(member)));
            cx.reply.bulk_or_null(member.as_ref());
            let change = Change::when(member.is_some(), SPOP_EVENT);
            member.inspect(|member| entry.log(&[b"SREM", key, member]));
            Ok(change)
        }),
        1 => {
            let count = args.count_or(0, Error::NOT_POSITIVE)?;
            cx.db.edit(key, |entry| pop_several(entry, count, cx.reply, rng))
        }
        _ => Err(Error::SYNTAX),
    }
}

type Popped = smallvec::SmallVec<u8, 64>;

fn pop_several(
    entry: &mut Entry<'_>,
    count: usize,
    reply: &mut Reply,
    rng: &mut Rng,
) -> Result<Change> {
    let (key, set) = (entry.key(), entry.get::<Set>()?.unwrap_or_default());
    let len = set.len();
    if len > 0 && count >= len {
        reply_members(reply, set);
        entry.delete();
        entry.log(&[b"DEL", key]);
        return Ok(Change::of(len, SPOP_EVENT).then(Event::DEL));
    }
    let count = count.min(len);
    reply.set(count);
    for taken in (0..count).step_by(MEMBERS_PER_RECORD) {
        let mut set = entry.get_or_create::<Set>()?;
        let members: Vec<_> = (taken..count)
            .take(MEMBERS_PER_RECORD)
            .filter_map(|_| set.pop(rng, |member| Popped::from(member)))
            .inspect(|member| reply.bulk(member))
            .collect();
        let members = members.iter().map(Popped::as_slice);
        entry.log(&[b"SREM", key].into_iter().chain(members).collect::<Vec<_>>());
    }
    Ok(Change::of(count, SPOP_EVENT))
}

pub const SCARD: Spec = reader("scard", scard)
    .arity(Exactly(2))
    .flags(&[Flags::FAST])
    .keys(REVEALS_NO_MEMBER)
    .docs("1.0.0", "O(1)", "Counts a set's members.", "key");

fn scard(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    read(&mut cx.db, args.bytes()?).map(|set| cx.reply.count(set.len()))
}

pub const SISMEMBER: Spec = reader("sismember", sismember)
    .arity(Exactly(3))
    .flags(&[Flags::FAST])
    .keys(REVEALS_NO_MEMBER)
    .prefetch(prefetch)
    .docs("1.0.0", "O(1)", "Tells whether a set has a member.", "key member");

fn sismember(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let set = read(&mut cx.db, args.bytes()?)?;
    cx.reply.flag(set.contains(args.bytes()?));
    Ok(())
}

pub const SMISMEMBER: Spec = reader("smismember", smismember)
    .arity(AtLeast(3))
    .flags(&[Flags::FAST])
    .prefetch(prefetch)
    .docs("6.2.0", PER_MEMBER, "Tells which of several members a set has.", MEMBERS);

fn smismember(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let set = read(&mut cx.db, args.bytes()?)?;
    cx.reply.array(args.len());
    args.rest().iter().for_each(|member| cx.reply.flag(set.contains(*member)));
    Ok(())
}

pub const SMEMBERS: Spec = reader("smembers", smembers)
    .arity(Exactly(2))
    .tips(&["nondeterministic_output_order"])
    .docs("1.0.0", "O(N) for a set of N members", "Lists a set's members.", "key");

fn smembers(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    read(&mut cx.db, args.bytes()?).map(|set| reply_members(cx.reply, set))
}

pub const SRANDMEMBER: Spec = reader("srandmember", srandmember)
    .arity(AtLeast(2))
    .tips(&["nondeterministic_output"])
    .docs("1.0.0", "O(N) for N members picked", "Picks members of a set at random.", "key [count]");

fn srandmember(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, rng) = (args.bytes()?, &mut Rng::new());
    let picks = match args.len() {
        0 => {
            element::reply_or_null(cx.reply, read(&mut cx.db, key)?.random(rng));
            return Ok(());
        }
        1 => Picks::parse(cx, args, None)?,
        _ => return Err(Error::SYNTAX),
    };
    let set = read(&mut cx.db, key)?;
    if picks.repeats && !set.is_empty() {
        return picks
            .reply_repeating(cx.reply, |reply| element::reply_or_null(reply, set.random(rng)));
    }
    picks.reply(cx.reply, set.sample(picks.count, rng), element::reply);
    Ok(())
}

pub const SSCAN: Spec =
    reader("sscan", sscan).arity(AtLeast(3)).tips(&["nondeterministic_output"]).docs(
        "2.8.0",
        "O(1) a call, and O(N) for a whole set of N members",
        "Goes through a set's members a few at a time.",
        "key cursor [MATCH pattern] [COUNT count]",
    );

fn sscan(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, cursor) = (args.bytes()?, scan::cursor(&mut args)?);
    let Some(set) = cx.db.read::<Set>(key)? else { return scan::reply_nothing(cx.reply) };
    let options = scan::Options::parse(args, Group::Set)?;
    scan::reply(cx.reply, |page| {
        set.scan(cursor, options.count, |member| {
            if options.matches_element(member) {
                page.push(member);
            }
        })
    });
    Ok(())
}
