//! Reading and writing several strings at once.

use keelkv_engine::WINDOW;
use keelkv_engine::prelude::*;
use keelkv_engine::spec::{BeginSearch, FindKeys};
use keelkv_types::Str;

use super::SET_EVENT;
use super::options::{Condition, Expiry, ExpiryOption};
use crate::deadline::Unit;

pub const COMMANDS: &[Spec] = &[MGET, MSET, MSETNX, MSETEX];

const MGET: Spec = Spec::new("mget", Group::String, mget)
    .arity(AtLeast(2))
    .flags(&[Flags::READONLY, Flags::FAST])
    .keys(&[KeySpec::at(1, &[KeyFlags::RO, KeyFlags::ACCESS]).through(-1, 1)])
    .tips(&["request_policy:multi_shard"])
    .docs("1.0.0", "O(N) in the keys given", "Reads several strings.", "key [key ...]");

fn mget(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    cx.reply.array(args.len());
    for keys in args.rest().chunks(WINDOW) {
        cx.db.prefetch(keys.iter().copied());
        for key in keys {
            cx.reply.bulk_or_null(cx.db.read::<Str>(key).unwrap_or(None));
        }
    }
    Ok(())
}

const MSET: Spec = Spec::new("mset", Group::String, mset)
    .arity(AtLeast(3))
    .flags(&[Flags::WRITE, Flags::DENYOOM])
    .keys(&[KeySpec::at(1, &[KeyFlags::OW, KeyFlags::UPDATE]).through(-1, 2)])
    .tips(&["request_policy:multi_shard", "response_policy:all_succeeded"])
    .docs(
        "1.0.1",
        "O(N) in the keys given",
        "Writes several strings.",
        "key value [key value ...]",
    );

fn mset(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let (pairs, []) = args.rest().as_chunks() else { return Err(cx.arity_error()) };
    cx.reply.ok();
    write_all(cx, pairs, Expiry::Never)
}

const MSETNX: Spec = Spec::new("msetnx", Group::String, msetnx)
    .arity(AtLeast(3))
    .flags(&[Flags::WRITE, Flags::DENYOOM])
    .keys(&[KeySpec::at(1, &[KeyFlags::OW, KeyFlags::INSERT]).through(-1, 2)])
    .docs(
        "1.0.1",
        "O(N) in the keys given",
        "Writes several strings if all their keys are missing.",
        "key value [key value ...]",
    );

fn msetnx(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let (pairs, []) = args.rest().as_chunks() else { return Err(cx.arity_error()) };
    write_all_if(cx, pairs, Condition::MISSING, Expiry::Never).map(drop)
}

const MSETEX: Spec = Spec::new("msetex", Group::String, msetex)
    .arity(AtLeast(4))
    .flags(&[Flags::WRITE, Flags::DENYOOM])
    .keys(&[KeySpec::new(
        BeginSearch::Index(1),
        FindKeys::Counted { step: 2 },
        &[KeyFlags::OW, KeyFlags::UPDATE],
    )])
    .tips(&["request_policy:multi_shard", "response_policy:all_succeeded"])
    .docs(
        "8.4.0",
        "O(N) in the keys given",
        "Writes several strings with one deadline, optionally only if all or none exist.",
        "numkeys key value [key value ...] [NX | XX] [EX seconds | PX milliseconds \
         | EXAT unix-time-seconds | PXAT unix-time-milliseconds | KEEPTTL]",
    );

fn msetex(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let count = args.int_in(1..=i32::MAX.into());
    let count = count.map_err(|_| Error::new("ERR invalid numkeys value"))? as usize;
    let words = args.several(count * 2);
    let words = words.map_err(|_| Error::new("ERR wrong number of key-value pairs"))?;
    let (mut condition, mut option) = (Condition::default(), ExpiryOption::Absent);
    while let Some(word) = args.keyword() {
        match word.upper() {
            b"NX" => condition.require_existence(false)?,
            b"XX" => condition.require_existence(true)?,
            word => option.parse(word, &mut args, ExpiryOption::KeepTtl)?,
        }
    }
    let expiry = option.resolve(cx, Expiry::Never)?;
    if write_all_if(cx, words.as_chunks().0, condition, expiry)?
        && let (Expiry::At(at), ExpiryOption::Time(unit, _)) = (expiry, option)
        && unit != Unit::UnixMillis
    {
        let mut digits = itoa::Buffer::new();
        let deadline = [b"PXAT", digits.format(at).as_bytes()];
        cx.db.log(&[&args.all()[..2 + words.len()], &deadline].concat());
    }
    Ok(())
}

/// Replies with whether the condition held for every key, and returns that.
fn write_all_if(
    cx: &mut Ctx<'_>,
    pairs: &[[&[u8]; 2]],
    condition: Condition<'_>,
    expiry: Expiry,
) -> Result<bool> {
    let holds = condition.exists.is_none_or(|exists| {
        cx.db.prefetch(pairs.iter().map(|[key, _]| *key));
        pairs.iter().all(|[key, _]| cx.db.peek(key).is_some() == exists)
    });
    cx.reply.flag(holds);
    if holds {
        write_all(cx, pairs, expiry)?;
    }
    Ok(holds)
}

fn write_all(cx: &mut Ctx<'_>, pairs: &[[&[u8]; 2]], expiry: Expiry) -> Result {
    let change = Change::when(matches!(expiry, Expiry::At(_)), Event::EXPIRE).then(SET_EVENT);
    for pairs in pairs.chunks(WINDOW) {
        cx.db.prefetch(pairs.iter().map(|[key, _]| *key));
        for [key, value] in pairs {
            cx.db.edit(key, |entry| {
                entry.set_string(value, expiry.deadline(entry));
                Ok(change)
            })?;
        }
    }
    Ok(())
}
