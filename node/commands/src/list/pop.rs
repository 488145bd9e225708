//! Taking elements from the ends of lists, at once or when there are some.

use keelkv_engine::Entry;
use keelkv_engine::blocking::{Block, deadline_from_seconds};
use keelkv_engine::prelude::*;
use keelkv_types::list::{End, ListMut};
use keelkv_types::{Kind, List, UnixMs};
use smallvec::SmallVec;

use super::{end, prefetch_end, push_event};
use crate::sequence::MultiPop;
use Flags as F;
use KeyFlags as K;

const LPOP: &Event = &Event::new(Class::LIST, "lpop");
const RPOP: &Event = &Event::new(Class::LIST, "rpop");

const TAKES: &[KeyFlags] = &[K::RW, K::ACCESS, K::DELETE];
const POPS: &[KeySpec] = &[KeySpec::at(1, TAKES)];
const POPS_ANY: &[KeySpec] = &[KeySpec::at(1, TAKES).through(-2, 1)];
const MOVES: &[KeySpec] = &[KeySpec::at(1, TAKES), KeySpec::at(2, &[K::RW, K::INSERT])];

pub const COMMANDS: &[Spec] = &[
    popping::<true>("lpop", "Takes elements from the head of a list."),
    popping::<false>("rpop", "Takes elements from the tail of a list."),
    waiting::<true>("blpop", "Takes the head of the first list that has one, or waits."),
    waiting::<false>("brpop", "Takes the tail of the first list that has one, or waits."),
    Spec::new("lmpop", Group::List, lmpop::<false>)
        .arity(AtLeast(4))
        .flags(&[F::WRITE])
        .keys(&[KeySpec::counted(1, TAKES)])
        .docs(
            "7.0.0",
            "O(N + M) for N keys and M elements",
            "Takes elements from the first list that has any.",
            "numkeys key [key ...] <LEFT | RIGHT> [COUNT count]",
        ),
    Spec::new("blmpop", Group::List, lmpop::<true>)
        .arity(AtLeast(5))
        .flags(&[F::WRITE, F::BLOCKING])
        .keys(&[KeySpec::counted(2, TAKES)])
        .docs(
            "7.0.0",
            "O(N + M) for N keys and M elements",
            "Takes elements from the first list that has any, or waits.",
            "timeout numkeys key [key ...] <LEFT | RIGHT> [COUNT count]",
        ),
    moving::<true>("lmove", 5).docs(
        "6.2.0",
        "O(1)",
        "Moves an element from an end of one list to an end of another.",
        "source destination <LEFT | RIGHT> <LEFT | RIGHT>",
    ),
    moving::<true>("blmove", 6).flags(&[F::BLOCKING]).docs(
        "6.2.0",
        "O(1)",
        "Moves an element from an end of one list to an end of another, or waits for one.",
        "source destination <LEFT | RIGHT> <LEFT | RIGHT> timeout",
    ),
    moving::<false>("rpoplpush", 3).docs(
        "1.2.0",
        "O(1)",
        "Moves the tail of one list to the head of another.",
        "source destination",
    ),
    moving::<false>("brpoplpush", 4).flags(&[F::BLOCKING]).docs(
        "2.2.0",
        "O(1)",
        "Moves the tail of one list to the head of another, or waits for one.",
        "source destination timeout",
    ),
];

const fn popping<const LEFT: bool>(name: &'static str, summary: &'static str) -> Spec {
    Spec::new(name, Group::List, pop::<LEFT>)
        .arity(AtLeast(2))
        .flags(&[F::WRITE, F::FAST])
        .keys(POPS)
        .prefetch(prefetch_end::<LEFT>)
        .docs("1.0.0", "O(1) for each element", summary, "key [count]")
}

const fn waiting<const LEFT: bool>(name: &'static str, summary: &'static str) -> Spec {
    Spec::new(name, Group::List, blocking_pop::<LEFT>)
        .arity(AtLeast(3))
        .flags(&[F::WRITE, F::BLOCKING])
        .keys(POPS_ANY)
        .prefetch(prefetch_end::<LEFT>)
        .docs("2.0.0", "O(N) for N keys", summary, "key [key ...] timeout")
}

const fn moving<const NAMES_ENDS: bool>(name: &'static str, words: usize) -> Spec {
    Spec::new(name, Group::List, lmove::<NAMES_ENDS>)
        .arity(Exactly(words))
        .flags(&[F::WRITE, F::DENYOOM])
        .keys(MOVES)
}

fn pop_event(end: End) -> &'static Event {
    if end == End::Left { LPOP } else { RPOP }
}

fn parse_end(args: &mut Args<'_>) -> Result<End> {
    let left = args.take("left");
    if left || args.take("right") { Ok(end(left)) } else { Err(Error::SYNTAX) }
}

/// Replies with one element or, given a count, with an array. Returns how many it took.
#[inline]
fn take(list: &mut ListMut<'_>, from: End, count: Option<usize>, reply: &mut Reply) -> usize {
    let taken = count.map_or(1, |count| count.min(list.view().len()));
    if count.is_some() {
        reply.array(taken);
        list.view().iter_from(from).take(taken).for_each(|element| reply.bulk(element));
    } else {
        reply.bulk_or_null(list.view().peek(from));
    }
    if taken > 0 {
        list.cut(from, taken);
    }
    taken
}

fn pop<const LEFT: bool>(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let key = args.bytes()?;
    let count = match args.len() {
        0 => None,
        1 => Some(args.count_or(0, Error::NOT_POSITIVE)?),
        _ => return Err(cx.arity_error()),
    };
    cx.db.edit(key, |entry| {
        let Some(mut list) = entry.get_mut::<List>()? else {
            if count.is_some() {
                cx.reply.null_array()
            } else {
                cx.reply.null()
            }
            return Ok(Change::NONE);
        };
        Ok(Change::of(take(&mut list, end(LEFT), count, cx.reply), pop_event(end(LEFT))))
    })
}

/// Pops from the first of the keys that exists, and logs that as a plain pop. False if none does.
fn pop_first(cx: &mut Ctx<'_>, keys: &[&[u8]], from: End, count: Option<usize>) -> Result<bool> {
    let name = if from == End::Left { b"LPOP" } else { b"RPOP" };
    let mut taken = 0;
    for key in keys {
        cx.db.edit(key, |entry| {
            let Some(mut list) = entry.get_mut::<List>()? else { return Ok(Change::NONE) };
            cx.reply.array(2);
            cx.reply.bulk(key);
            taken = take(&mut list, from, count, cx.reply);
            match count {
                Some(_) => entry.log(&[name, key, itoa::Buffer::new().format(taken).as_bytes()]),
                None => entry.log(&[name, key]),
            }
            Ok(Change::of(taken, pop_event(from)))
        })?;
        if taken > 0 {
            break;
        }
    }
    Ok(taken > 0)
}

fn wait(cx: &mut Ctx<'_>, keys: &[&[u8]], deadline: Option<UnixMs>, args: Args<'_>) {
    cx.block(Block { keys, kind: Kind::List, wake_on_loss: false, deadline, request: args.all() });
}

fn blocking_pop<const LEFT: bool>(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let keys = args.several(args.len() - 1)?;
    let deadline = deadline_from_seconds(args.bytes()?, cx.db.now())?;
    if !pop_first(cx, keys, end(LEFT), None)? {
        wait(cx, keys, deadline, args);
    }
    Ok(())
}

fn lmpop<const BLOCKS: bool>(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let timeout = if BLOCKS { args.optional() } else { None };
    let MultiPop { keys, end: from, count } = MultiPop::parse(args, parse_end)?;
    let deadline = timeout.map(|text| deadline_from_seconds(text, cx.db.now())).transpose()?;
    match (pop_first(cx, keys, from, Some(count))?, deadline) {
        (true, _) => {}
        (false, Some(deadline)) => wait(cx, keys, deadline, args),
        (false, None) => cx.reply.null_array(),
    }
    Ok(())
}

/// The four moves: with or without named ends, and with or without a timeout.
fn lmove<const NAMES_ENDS: bool>(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (source, destination) = (args.bytes()?, args.bytes()?);
    let (from, to) = match NAMES_ENDS {
        true => (parse_end(&mut args)?, parse_end(&mut args)?),
        false => (End::Right, End::Left),
    };
    let deadline = args.peek().map(|text| deadline_from_seconds(text, cx.db.now())).transpose()?;
    let Some(element) = cx.db.peek_as::<List>(source)?.and_then(|list| list.peek(from)) else {
        match deadline {
            Some(deadline) if cx.can_block() => wait(cx, &[source], deadline, args),
            _ => cx.reply.null(),
        }
        return Ok(());
    };
    let element = SmallVec::<u8, 128>::from(element);
    let cut = |entry: &mut Entry<'_>| entry.get_or_create::<List>().map(|mut l| l.cut(from, 1));
    cx.db.edit(destination, |entry| {
        if source == destination {
            cut(entry)?;
        }
        entry.get_or_create::<List>()?.push(to, &element);
        Ok(Change::event(push_event(to)).then_if(source == destination, pop_event(from)))
    })?;
    if source != destination {
        cx.db.edit(source, |entry| {
            cut(entry).map(|()| Change::event(pop_event(from)).uncounted())
        })?;
    }
    match *args.all() {
        [_, _, _, from, to, _] => cx.db.log(&[b"LMOVE", source, destination, from, to]),
        [_, _, _, _] => cx.db.log(&[b"RPOPLPUSH", source, destination]),
        _ => {}
    }
    cx.reply.bulk(element);
    Ok(())
}
