//! Strings that hold numbers.

use keelkv_engine::Entry;
use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;
use keelkv_types::number::parse_i64;
use keelkv_types::{LongDouble, Str};

use super::options::Expiry;
use super::{UPDATES_KEY, increx};

pub const COMMANDS: &[Spec] = &[INCR, DECR, INCRBY, DECRBY, INCRBYFLOAT, increx::INCREX];

pub(super) const INCRBY_EVENT: &Event = &Event::new(Class::STRING, "incrby");
pub(super) const INCRBYFLOAT_EVENT: &Event = &Event::new(Class::STRING, "incrbyfloat");

pub(super) const fn counter(name: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::String, handler)
        .flags(&[Flags::WRITE, Flags::DENYOOM, Flags::FAST])
        .keys(UPDATES_KEY)
}

const INCR: Spec = counter("incr", |cx, mut args| add(cx, args.bytes()?, 1))
    .arity(Exactly(2))
    .docs("1.0.0", "O(1)", "Adds one to an integer, which starts at zero.", "key");

const DECR: Spec = counter("decr", |cx, mut args| add(cx, args.bytes()?, -1))
    .arity(Exactly(2))
    .docs("1.0.0", "O(1)", "Takes one from an integer, which starts at zero.", "key");

const INCRBY: Spec = counter("incrby", |cx, mut args| add(cx, args.bytes()?, args.int()?))
    .arity(Exactly(3))
    .docs("1.0.0", "O(1)", "Adds to an integer, which starts at zero.", "key increment");

const DECRBY: Spec = counter("decrby", decrby).arity(Exactly(3)).docs(
    "1.0.0",
    "O(1)",
    "Takes from an integer, which starts at zero.",
    "key decrement",
);

fn decrby(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, step) = (args.bytes()?, args.int()?.checked_neg());
    add(cx, key, step.ok_or(Error::new("ERR decrement would overflow"))?)
}

fn add(cx: &mut Ctx<'_>, key: &[u8], step: i64) -> Result {
    cx.db.edit(key, |entry| {
        let sum = integer(entry)?.checked_add(step).ok_or(Error::OVERFLOW)?;
        store(entry, itoa::Buffer::new().format(sum).as_bytes())?;
        cx.reply.int(sum);
        Ok(Change::event(INCRBY_EVENT))
    })
}

const INCRBYFLOAT: Spec = counter("incrbyfloat", incrbyfloat).arity(Exactly(3)).docs(
    "2.6.0",
    "O(1)",
    "Adds to a decimal number, which starts at zero.",
    "key increment",
);

fn incrbyfloat(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, step) = (args.bytes()?, args.bytes()?);
    cx.db.edit(key, |entry| {
        let sum = float(entry)? + LongDouble::parse(step).ok_or(Error::NOT_FLOAT)?;
        if !sum.is_finite() {
            return Err(Error::new("ERR increment would produce NaN or Infinity"));
        }
        let text = sum.text();
        store(entry, &text)?;
        Expiry::Keep.log_set(entry, &text);
        cx.reply.bulk(text);
        Ok(Change::event(INCRBYFLOAT_EVENT))
    })
}

#[inline]
pub(super) fn integer(entry: &Entry<'_>) -> Result<i64> {
    entry.get::<Str>()?.map_or(Some(0), parse_i64).ok_or(Error::NOT_INTEGER)
}

pub(super) fn float(entry: &Entry<'_>) -> Result<LongDouble> {
    entry.get::<Str>()?.map_or(Some(LongDouble::ZERO), LongDouble::parse).ok_or(Error::NOT_FLOAT)
}

/// Replaces a string's value and keeps its deadline, or creates it.
#[inline]
pub(super) fn store(entry: &mut Entry<'_>, text: &[u8]) -> Result {
    match entry.get_mut::<Str>()? {
        Some(mut value) => value.set(text),
        None => entry.set_string(text, None),
    }
    Ok(())
}
