//! Lists: the commands that add, find and change elements. [`pop`] takes them away at the ends.

pub mod pop;

use keelkv_engine::prelude::*;
use keelkv_types::list::End;
use keelkv_types::{Item, List};

use crate::sequence::span;
use Flags as F;
use KeyFlags as K;

const LPUSH: &Event = &Event::new(Class::LIST, "lpush");
const RPUSH: &Event = &Event::new(Class::LIST, "rpush");
const LINSERT: &Event = &Event::new(Class::LIST, "linsert");
const LSET: &Event = &Event::new(Class::LIST, "lset");
const LREM: &Event = &Event::new(Class::LIST, "lrem");
const LTRIM: &Event = &Event::new(Class::LIST, "ltrim");

const READS: &[KeySpec] = &[KeySpec::at(1, &[K::RO, K::ACCESS])];
const INSERTS: &[KeySpec] = &[KeySpec::at(1, &[K::RW, K::INSERT])];
const DELETES: &[KeySpec] = &[KeySpec::at(1, &[K::RW, K::DELETE])];

pub const COMMANDS: &[Spec] = &[
    pushing::<true, true>("lpush", "1.0.0", "Adds elements at the head of a list."),
    pushing::<false, true>("rpush", "1.0.0", "Adds elements at the tail of a list."),
    pushing::<true, false>("lpushx", "2.2.0", "Adds elements at the head of an existing list."),
    pushing::<false, false>("rpushx", "2.2.0", "Adds elements at the tail of an existing list."),
    Spec::new("llen", Group::List, llen)
        .arity(Exactly(2))
        .flags(&[F::READONLY, F::FAST])
        .keys(&[KeySpec::at(1, &[K::RO])])
        .prefetch(|_, _, _| false)
        .docs("1.0.0", "O(1)", "Counts the elements of a list.", "key"),
    Spec::new("lindex", Group::List, lindex)
        .arity(Exactly(3))
        .flags(&[F::READONLY])
        .keys(READS)
        .prefetch(prefetch_index)
        .docs("1.0.0", "O(log N)", "Reads the element at an index of a list.", "key index"),
    Spec::new("lrange", Group::List, lrange)
        .arity(Exactly(4))
        .flags(&[F::READONLY])
        .keys(READS)
        .prefetch(prefetch_index)
        .docs("1.0.0", "O(log N + M) for M elements", "Reads part of a list.", "key start stop"),
    Spec::new("lpos", Group::List, lpos).arity(AtLeast(3)).flags(&[F::READONLY]).keys(READS).docs(
        "6.0.6",
        "O(N)",
        "Finds the indexes at which a list holds an element.",
        "key element [RANK rank] [COUNT num-matches] [MAXLEN len]",
    ),
    Spec::new("lset", Group::List, lset)
        .arity(Exactly(4))
        .flags(&[F::WRITE, F::DENYOOM])
        .keys(&[KeySpec::at(1, &[K::RW, K::UPDATE])])
        .prefetch(prefetch_index)
        .docs("1.0.0", "O(log N)", "Replaces the element at an index.", "key index element"),
    Spec::new("linsert", Group::List, linsert)
        .arity(Exactly(5))
        .flags(&[F::WRITE, F::DENYOOM])
        .keys(INSERTS)
        .docs(
            "2.2.0",
            "O(N)",
            "Adds an element next to another one in a list.",
            "key <BEFORE | AFTER> pivot element",
        ),
    Spec::new("lrem", Group::List, lrem).arity(Exactly(4)).flags(&[F::WRITE]).keys(DELETES).docs(
        "1.0.0",
        "O(N)",
        "Removes copies of an element from a list.",
        "key count element",
    ),
    Spec::new("ltrim", Group::List, ltrim)
        .arity(Exactly(4))
        .flags(&[F::WRITE])
        .keys(DELETES)
        .prefetch(prefetch_end::<false>)
        .docs("1.0.0", "O(M) for M removed elements", "Keeps part of a list.", "key start stop"),
];

const fn pushing<const LEFT: bool, const CREATE: bool>(
    name: &'static str,
    since: &'static str,
    summary: &'static str,
) -> Spec {
    Spec::new(name, Group::List, push::<LEFT, CREATE>)
        .arity(AtLeast(3))
        .flags(&[F::WRITE, F::DENYOOM, F::FAST])
        .keys(INSERTS)
        .prefetch(prefetch_end::<LEFT>)
        .docs(since, "O(1) for each element", summary, "key element [element ...]")
}

const fn end(left: bool) -> End {
    if left { End::Left } else { End::Right }
}

fn push_event(end: End) -> &'static Event {
    if end == End::Left { LPUSH } else { RPUSH }
}

fn prefetch_end<const LEFT: bool>(item: &Item, _: &[&[u8]], round: u8) -> bool {
    List::prefetch(item, end(LEFT), round)
}

fn prefetch_index(item: &Item, request: &[&[u8]], round: u8) -> bool {
    item.is_boxed()
        && Args::new(request, 2)
            .int()
            .is_ok_and(|index| List::prefetch(item, end(index >= 0), round))
}

fn push<const LEFT: bool, const CREATE: bool>(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, elements) = (args.bytes()?, args.rest());
    cx.db.edit(key, |entry| {
        if !CREATE && !entry.exists() {
            cx.reply.count(0);
            return Ok(Change::NONE);
        }
        let mut list = entry.get_or_create::<List>()?;
        cx.reply.count(list.push_all(end(LEFT), elements.iter().copied()));
        Ok(Change::of(elements.len(), push_event(end(LEFT))))
    })
}

fn llen(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    cx.reply.count(cx.db.read::<List>(args.bytes()?)?.map_or(0, |list| list.len()));
    Ok(())
}

/// A negative index counts from the end.
fn position(index: i64, len: usize) -> Option<usize> {
    usize::try_from(if index < 0 { index + len as i64 } else { index }).ok().filter(|&at| at < len)
}

fn lindex(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let element = match cx.db.read::<List>(args.bytes()?)? {
        Some(list) => position(args.int()?, list.len()).and_then(|index| list.get(index)),
        None => None,
    };
    cx.reply.bulk_or_null(element);
    Ok(())
}

fn lrange(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, start, stop) = (args.bytes()?, args.int()?, args.int()?);
    match cx.db.read::<List>(key)? {
        Some(list) => cx.reply.bulks(list.range(span(start, stop, list.len()))),
        None => cx.reply.array(0),
    }
    Ok(())
}

/// A count whose sign says from which end to start.
fn directed_count(args: &mut Args<'_>) -> Result<(End, usize)> {
    let count = args.int_in(-i64::MAX..=i64::MAX)?;
    Ok((end(count >= 0), count.unsigned_abs() as usize))
}

fn zero_means_all(count: usize) -> usize {
    if count == 0 { usize::MAX } else { count }
}

fn lpos(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    const ZERO_RANK: Error = Error::new(
        "ERR RANK can't be zero: use 1 to start from the first match, 2 from the second ... \
         or use negative to start from the end of the list",
    );
    let (key, wanted) = (args.bytes()?, args.bytes()?);
    let (mut from, mut rank, mut count, mut max_len) = (End::Left, 1, None, 0);
    while let Some(option) = args.keyword() {
        match option.upper() {
            _ if args.is_empty() => return Err(Error::SYNTAX),
            b"RANK" => (from, rank) = directed_count(&mut args)?,
            b"COUNT" => count = Some(args.count_or(0, Error::new("ERR COUNT can't be negative"))?),
            b"MAXLEN" => max_len = args.count_or(0, Error::new("ERR MAXLEN can't be negative"))?,
            _ => return Err(Error::SYNTAX),
        }
        if rank == 0 {
            return Err(ZERO_RANK);
        }
    }
    let mut found = cx.db.read::<List>(key)?.into_iter().flat_map(|list| {
        let searched = list.iter_from(from).take(zero_means_all(max_len)).enumerate();
        let steps = searched.filter(|(_, element)| *element == wanted).skip(rank - 1);
        steps.map(move |(step, _)| if from == End::Left { step } else { list.len() - 1 - step })
    });
    let Some(count) = count else {
        match found.next() {
            Some(index) => cx.reply.count(index),
            None => cx.reply.null(),
        }
        return Ok(());
    };
    let found: Vec<_> = found.take(zero_means_all(count)).collect();
    cx.reply.array(found.len());
    found.into_iter().for_each(|index| cx.reply.count(index));
    Ok(())
}

fn lset(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    cx.db.edit(args.bytes()?, |entry| {
        let mut list = entry.get_mut::<List>()?.ok_or(Error::NO_SUCH_KEY)?;
        let index = position(args.int()?, list.view().len());
        if !list.set(index, args.bytes()?) {
            return Err(Error::new("ERR index out of range"));
        }
        cx.reply.ok();
        Ok(Change::event(LSET))
    })
}

fn linsert(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let key = args.bytes()?;
    let before = args.take("before");
    if !before && !args.take("after") {
        return Err(Error::SYNTAX);
    }
    let (pivot, element) = (args.bytes()?, args.bytes()?);
    cx.db.edit(key, |entry| {
        let Some(mut list) = entry.get_mut::<List>()? else {
            cx.reply.count(0);
            return Ok(Change::NONE);
        };
        let inserted = list.insert(pivot, end(before), element);
        cx.reply.int(if inserted { list.view().len() as i64 } else { -1 });
        Ok(Change::when(inserted, LINSERT))
    })
}

fn lrem(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, (from, limit), element) = (args.bytes()?, directed_count(&mut args)?, args.bytes()?);
    cx.db.edit(key, |entry| {
        let list = entry.get_mut::<List>()?;
        let removed =
            list.map_or(0, |mut list| list.remove_equal(from, element, zero_means_all(limit)));
        cx.reply.count(removed);
        Ok(Change::of(removed, LREM))
    })
}

fn ltrim(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, start, stop) = (args.bytes()?, args.int()?, args.int()?);
    cx.reply.ok();
    cx.db.edit(key, |entry| {
        let Some(mut list) = entry.get_mut::<List>()? else { return Ok(Change::NONE) };
        let len = list.view().len();
        let kept = span(start, stop, len);
        let removed = len - kept.len();
        list.trim(kept);
        Ok(Change::of(removed.max(1), LTRIM))
    })
}
