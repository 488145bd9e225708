//! SET, and the older commands that are forms of it.

use keelkv_engine::prelude::*;

use super::options::{Comparison, Condition, Expiry, ExpiryOption};
use super::{SET_EVENT, UPDATES_KEY, reply_value};
use crate::deadline::{self, Unit};

pub const COMMANDS: &[Spec] = &[SET, SETNX, SETEX, PSETEX, GETSET];

const OVERWRITES_KEY: &[KeySpec] = &[KeySpec::at(1, &[KeyFlags::OW, KeyFlags::UPDATE])];

const SET: Spec = Spec::new("set", Group::String, set)
    .arity(AtLeast(3))
    .flags(&[Flags::WRITE, Flags::DENYOOM])
    .keys(&[KeySpec::at(
        1,
        &[KeyFlags::RW, KeyFlags::ACCESS, KeyFlags::UPDATE, KeyFlags::VARIABLE_FLAGS],
    )])
    .key_finder(|request, found| {
        let reads = request.iter().skip(3).any(|word| word.eq_ignore_ascii_case(b"GET"));
        let flags = if reads { KeyFlags::RW | KeyFlags::ACCESS } else { KeyFlags::OW };
        found(1, flags | KeyFlags::UPDATE);
    })
    .docs(
        "1.0.0",
        "O(1)",
        "Writes a string, replacing a value of any type.",
        "key value [NX | XX | IFEQ ifeq-value | IFNE ifne-value | IFDEQ ifdeq-digest \
         | IFDNE ifdne-digest] [GET] [EX seconds | PX milliseconds | EXAT unix-time-seconds \
         | PXAT unix-time-milliseconds | KEEPTTL]",
    );

fn set(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, value) = (args.bytes()?, args.bytes()?);
    if !args.is_empty() {
        return set_with_options(cx, key, value, args);
    }
    cx.reply.ok();
    cx.db.edit(key, |entry| {
        entry.set_string(value, None);
        Ok(Change::event(SET_EVENT))
    })
}

#[inline(never)]
fn set_with_options(cx: &mut Ctx<'_>, key: &[u8], value: &[u8], mut args: Args<'_>) -> Result {
    let (mut condition, mut option, mut get) = (Condition::default(), ExpiryOption::Absent, false);
    while let Some(word) = args.keyword() {
        match word.upper() {
            b"NX" => condition.require_existence(false)?,
            b"XX" => condition.require_existence(true)?,
            b"GET" => get = true,
            word => match Comparison::of_option(word) {
                Some(comparison) => condition.require(comparison, args.bytes()?)?,
                None => option.parse(word, &mut args, ExpiryOption::KeepTtl)?,
            },
        }
    }
    let expiry = option.resolve(cx, Expiry::Never)?;
    if get {
        reply_value(cx, key)?;
    }
    let rewrite = matches!(option, ExpiryOption::Time(unit, _) if unit != Unit::UnixMillis);
    match write(cx, key, value, condition, expiry, rewrite || get)? {
        _ if get => {}
        true => cx.reply.ok(),
        false => cx.reply.null(),
    }
    Ok(())
}

/// False if the condition does not hold. With `rewrite`, a plainer SET is logged.
#[inline]
fn write(
    cx: &mut Ctx<'_>,
    key: &[u8],
    value: &[u8],
    condition: Condition<'_>,
    expiry: Expiry,
    rewrite: bool,
) -> Result<bool> {
    let past = matches!(expiry, Expiry::At(at) if cx.db.is_past(at));
    let mut holds = false;
    cx.db.edit(key, |entry| {
        holds = condition.holds(entry)?;
        if !holds {
            return Ok(Change::NONE);
        }
        if past {
            return Ok(deadline::delete(entry));
        }
        entry.set_string(value, expiry.deadline(entry));
        if rewrite {
            expiry.log_set(entry, value);
        }
        Ok(Change::event(SET_EVENT).then_if(matches!(expiry, Expiry::At(_)), Event::EXPIRE))
    })?;
    Ok(holds)
}

const SETNX: Spec = Spec::new("setnx", Group::String, setnx)
    .arity(Exactly(3))
    .flags(&[Flags::WRITE, Flags::DENYOOM, Flags::FAST])
    .keys(&[KeySpec::at(1, &[KeyFlags::OW, KeyFlags::INSERT])])
    .docs("1.0.0", "O(1)", "Writes a string if the key is missing.", "key value");

fn setnx(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let written =
        write(cx, args.bytes()?, args.bytes()?, Condition::MISSING, Expiry::Never, false)?;
    cx.reply.flag(written);
    Ok(())
}

const SETEX: Spec = Spec::new("setex", Group::String, |cx, args| setex(cx, args, Unit::Seconds))
    .arity(Exactly(4))
    .flags(&[Flags::WRITE, Flags::DENYOOM])
    .keys(OVERWRITES_KEY)
    .docs("2.0.0", "O(1)", "Writes a string that lives for some seconds.", "key seconds value");

const PSETEX: Spec = Spec::new("psetex", Group::String, |cx, args| setex(cx, args, Unit::Millis))
    .arity(Exactly(4))
    .flags(&[Flags::WRITE, Flags::DENYOOM])
    .keys(OVERWRITES_KEY)
    .docs(
        "2.6.0",
        "O(1)",
        "Writes a string that lives for some milliseconds.",
        "key milliseconds value",
    );

fn setex(cx: &mut Ctx<'_>, mut args: Args<'_>, unit: Unit) -> Result {
    let (key, amount, value) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let expiry = ExpiryOption::Time(unit, amount).resolve(cx, Expiry::Never)?;
    cx.reply.ok();
    write(cx, key, value, Condition::default(), expiry, true).map(drop)
}

const GETSET: Spec = Spec::new("getset", Group::String, getset)
    .arity(Exactly(3))
    .flags(&[Flags::WRITE, Flags::DENYOOM, Flags::FAST])
    .keys(UPDATES_KEY)
    .docs("1.0.0", "O(1)", "Writes a string and gives the one before.", "key value");

fn getset(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, value) = (args.bytes()?, args.bytes()?);
    reply_value(cx, key)?;
    write(cx, key, value, Condition::default(), Expiry::Never, true).map(drop)
}
