//! Intersections, unions and differences. A missing key counts as an empty set.

use std::cmp::Reverse;

use keelkv_engine::Db;
use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;
use keelkv_types::set::{self, SetRef, Within};
use keelkv_types::{Element, Item, Kind, Limits, Set, Type};

use super::{READ, reply_members};
use crate::element;

const SINTERSTORE_EVENT: &Event = &Event::new(Class::SET, "sinterstore");
const SUNIONSTORE_EVENT: &Event = &Event::new(Class::SET, "sunionstore");
const SDIFFSTORE_EVENT: &Event = &Event::new(Class::SET, "sdiffstore");

const SMALLEST: &str = "O(N*M) for M sets of which the smallest has N members";
const TOTAL: &str = "O(N) for N members in all the sets";

const fn listing(
    name: &'static str,
    complexity: &'static str,
    summary: &'static str,
    handler: Handler,
) -> Spec {
    Spec::new(name, Group::Set, handler)
        .arity(AtLeast(2))
        .flags(&[Flags::READONLY])
        .keys(const { &[KeySpec::at(1, READ).through(-1, 1)] })
        .tips(&["nondeterministic_output_order"])
        .docs("1.0.0", complexity, summary, "key [key ...]")
}

const fn storing(
    name: &'static str,
    complexity: &'static str,
    summary: &'static str,
    handler: Handler,
) -> Spec {
    const KEYS: &[KeySpec] =
        &[KeySpec::at(1, &[KeyFlags::OW, KeyFlags::UPDATE]), KeySpec::at(2, READ).through(-1, 1)];
    Spec::new(name, Group::Set, handler)
        .arity(AtLeast(3))
        .flags(&[Flags::WRITE, Flags::DENYOOM])
        .keys(KEYS)
        .docs("1.0.0", complexity, summary, "destination key [key ...]")
}

pub const SINTER: Spec =
    listing("sinter", SMALLEST, "Lists the members that all the sets have.", sinter);
pub const SUNION: Spec =
    listing("sunion", TOTAL, "Lists the members that any of the sets has.", sunion);
pub const SDIFF: Spec =
    listing("sdiff", TOTAL, "Lists the members that only the first set has.", sdiff);

pub const SINTERSTORE: Spec =
    storing("sinterstore", SMALLEST, "Stores the members that all the sets have.", |cx, args| {
        store(cx, args, SINTERSTORE_EVENT, build_intersection)
    });
pub const SUNIONSTORE: Spec =
    storing("sunionstore", TOTAL, "Stores the members that any of the sets has.", |cx, args| {
        store(cx, args, SUNIONSTORE_EVENT, |sets, limits| {
            build(sets.iter().flat_map(|set| set.iter()), limits)
        })
    });
pub const SDIFFSTORE: Spec =
    storing("sdiffstore", TOTAL, "Stores the members that only the first set has.", |cx, args| {
        store(cx, args, SDIFFSTORE_EVENT, build_difference)
    });

pub const SINTERCARD: Spec = Spec::new("sintercard", Group::Set, sintercard)
    .arity(AtLeast(3))
    .flags(&[Flags::READONLY])
    .keys(&[KeySpec::counted(1, READ)])
    .docs(
        "7.0.0",
        SMALLEST,
        "Counts the members that all the sets have.",
        "numkeys key [key ...] [LIMIT limit]",
    );

fn sinter(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    reply_each(cx.reply, intersection(&mut read(&mut cx.db, args.rest())?, usize::MAX));
    Ok(())
}

fn sintercard(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let count = args.count_or(1, Error::new("ERR numkeys should be greater than 0"))?;
    let keys = (args.several(count))
        .map_err(|_| Error::new("ERR Number of keys can't be greater than number of args"))?;
    let mut limit = 0;
    while args.take("LIMIT") {
        limit = args.count_or(0, Error::new("ERR LIMIT can't be negative"))?;
    }
    args.finish()?;
    let limit = if limit == 0 { usize::MAX } else { limit };
    cx.reply.count(intersection(&mut read(&mut cx.db, keys)?, limit).len().min(limit));
    Ok(())
}

fn sunion(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    reply_each(cx.reply, set::union(&read(&mut cx.db, args.rest())?));
    Ok(())
}

fn sdiff(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let limits = cx.db.settings().limits.clone();
    let sets = &mut read(&mut cx.db, args.rest())?;
    if is_cheaper_to_probe(sets) {
        reply_each(cx.reply, difference(sets));
    } else {
        reply_members(cx.reply, Set::view(&build_difference(sets, &limits)));
    }
    Ok(())
}

fn store(
    cx: &mut Ctx<'_>,
    mut args: Args<'_>,
    event: &'static Event,
    combine: fn(&mut [SetRef<'_>], &Limits) -> Item,
) -> Result {
    let (destination, limits) = (args.bytes()?, cx.db.settings().limits.clone());
    let result = combine(&mut read(&mut cx.db, args.rest())?, &limits);
    cx.reply.count(Set::view(&result).len());
    if result.is_emptied() {
        cx.db.delete(destination);
        return Ok(());
    }
    cx.db.edit(destination, |entry| {
        entry.put(result);
        Ok(Change::event(event))
    })
}

fn read<'a>(db: &'a mut Db<'_>, keys: &[&[u8]]) -> Result<Vec<SetRef<'a>>> {
    Ok(db.read_many::<Set>(keys)?.into_iter().map(Option::unwrap_or_default).collect())
}

fn reply_each(reply: &mut Reply, members: Vec<Element<'_>>) {
    reply.set(members.len());
    members.into_iter().for_each(|member| element::reply(reply, member));
}

/// It may stop once it has `enough`.
fn intersection<'a>(sets: &mut [SetRef<'a>], enough: usize) -> Vec<Element<'a>> {
    sets.sort_by_key(|set| set.len());
    sets[0].sift(Within::All, &sets[1..], enough)
}

fn difference<'a>(sets: &mut [SetRef<'a>]) -> Vec<Element<'a>> {
    sets[1..].sort_by_key(|set| Reverse(set.len()));
    sets[0].sift(Within::None, &sets[1..sets.len() - empty_others(sets)], usize::MAX)
}

fn empty_others(sets: &[SetRef<'_>]) -> usize {
    sets[1..].iter().filter(|set| set.is_empty()).count()
}

/// Whether looking the first set's members up in the others beats removing theirs from a copy.
fn is_cheaper_to_probe(sets: &[SetRef<'_>]) -> bool {
    let probes = sets[0].len().saturating_mul(sets.len() - empty_others(sets));
    probes / 2 <= sets.iter().map(|set| set.len()).sum()
}

fn build<'a>(members: impl Iterator<Item = Element<'a>>, limits: &Limits) -> Item {
    let mut item = Item::new(&[], Kind::Set, &[]);
    Set::edit(&mut item, limits).extend(members);
    item
}

/// Knowing all the members first lets the result have the smallest encoding that fits them.
fn build_intersection(sets: &mut [SetRef<'_>], limits: &Limits) -> Item {
    let members = intersection(sets, usize::MAX);
    let mut item = Item::new(&[], Kind::Set, &[]);
    let mut set = Set::edit(&mut item, limits);
    if let Some(typical) =
        members.iter().find(|member| member.as_int().is_none()).or(members.first())
    {
        set.expect(members.len(), &typical.text());
    }
    set.extend(members.into_iter());
    item
}

fn build_difference(sets: &mut [SetRef<'_>], limits: &Limits) -> Item {
    if is_cheaper_to_probe(sets) {
        return build(difference(sets).into_iter(), limits);
    }
    let mut item = build(sets[0].iter(), limits);
    let mut set = Set::edit(&mut item, limits);
    sets[1..].iter().flat_map(|other| other.iter()).for_each(|member| _ = set.remove(member));
    item
}
