//! Setting, reading and removing a key's deadline.

use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;
use keelkv_types::UnixMs;
use keelkv_types::number::parse_i64;

use super::generic;
use crate::deadline::{self, Unit};
use crate::string::READS_KEY;

pub const COMMANDS: &[Spec] =
    &[EXPIRE, PEXPIRE, EXPIREAT, PEXPIREAT, PERSIST, TTL, PTTL, EXPIRETIME, PEXPIRETIME];

const fn writer(name: &'static str, handler: Handler) -> Spec {
    const KEYS: &[KeySpec] = &[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::UPDATE])];
    generic(name, handler).arity(AtLeast(3)).flags(&[Flags::WRITE, Flags::FAST]).keys(KEYS)
}

const EXPIRE: Spec = writer("expire", |cx, args| expire(cx, args, Unit::Seconds)).docs(
    "1.0.0",
    "O(1)",
    "Has a key expire after some seconds.",
    "key seconds [NX | XX | GT | LT]",
);

const PEXPIRE: Spec = writer("pexpire", |cx, args| expire(cx, args, Unit::Millis)).docs(
    "2.6.0",
    "O(1)",
    "Has a key expire after some milliseconds.",
    "key milliseconds [NX | XX | GT | LT]",
);

const EXPIREAT: Spec = writer("expireat", |cx, args| expire(cx, args, Unit::UnixSeconds)).docs(
    "1.2.0",
    "O(1)",
    "Has a key expire at a Unix time in seconds.",
    "key unix-time-seconds [NX | XX | GT | LT]",
);

const PEXPIREAT: Spec = writer("pexpireat", |cx, args| expire(cx, args, Unit::UnixMillis)).docs(
    "2.6.0",
    "O(1)",
    "Has a key expire at a Unix time in milliseconds.",
    "key unix-time-milliseconds [NX | XX | GT | LT]",
);

#[derive(Default)]
struct Conditions {
    has_none: bool,
    has_one: bool,
    later: bool,
    earlier: bool,
}

impl Conditions {
    fn parse(mut args: Args<'_>) -> Result<Self> {
        let mut all = Self::default();
        while let Some(word) = args.keyword() {
            match word.upper() {
                b"NX" => all.has_none = true,
                b"XX" => all.has_one = true,
                b"GT" => all.later = true,
                b"LT" => all.earlier = true,
                _ => return Err(Error::join(&[b"ERR Unsupported option ", word.text])),
            }
        }
        if all.has_none && (all.has_one || all.later || all.earlier) {
            return Err(Error::new(
                "ERR NX and XX, GT or LT options at the same time are not compatible",
            ));
        }
        if all.later && all.earlier {
            return Err(Error::new("ERR GT and LT options at the same time are not compatible"));
        }
        Ok(all)
    }

    fn allow(&self, old: Option<UnixMs>, new: UnixMs) -> bool {
        match old {
            Some(old) => !(self.has_none || self.later && new <= old || self.earlier && new >= old),
            None => !(self.has_one || self.later),
        }
    }
}

fn expire(cx: &mut Ctx<'_>, mut args: Args<'_>, unit: Unit) -> Result {
    let (key, amount, conditions) = (args.bytes()?, args.bytes()?, Conditions::parse(args)?);
    let amount = parse_i64(amount).ok_or(Error::NOT_INTEGER)?;
    let at = unit.deadline(amount, cx.db.now()).ok_or_else(|| deadline::invalid(cx))?;
    let past = cx.db.is_past(at);
    cx.db.edit(key, |entry| {
        let allowed = entry.exists() && conditions.allow(entry.deadline(), at);
        cx.reply.flag(allowed);
        Ok(if allowed { deadline::apply(entry, at, past) } else { Change::NONE })
    })
}

const PERSIST: Spec = writer("persist", persist).arity(Exactly(2)).docs(
    "2.2.0",
    "O(1)",
    "Removes a key's deadline.",
    "key",
);

fn persist(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    cx.db.edit(args.bytes()?, |entry| {
        let had_deadline = entry.deadline().is_some();
        entry.set_deadline(None);
        cx.reply.flag(had_deadline);
        Ok(Change::when(had_deadline, Event::PERSIST))
    })
}

const fn reader(name: &'static str, handler: Handler) -> Spec {
    generic(name, handler).arity(Exactly(2)).flags(&[Flags::READONLY, Flags::FAST]).keys(READS_KEY)
}

const TTL: Spec = reader("ttl", |cx, args| report(cx, args, Unit::Seconds))
    .tips(&["nondeterministic_output"])
    .docs("1.0.0", "O(1)", "Gives the seconds that a key has left.", "key");

const PTTL: Spec = reader("pttl", |cx, args| report(cx, args, Unit::Millis))
    .tips(&["nondeterministic_output"])
    .docs("2.6.0", "O(1)", "Gives the milliseconds that a key has left.", "key");

const EXPIRETIME: Spec = reader("expiretime", |cx, args| report(cx, args, Unit::UnixSeconds)).docs(
    "7.0.0",
    "O(1)",
    "Gives a key's deadline as a Unix time in seconds.",
    "key",
);

const PEXPIRETIME: Spec = reader("pexpiretime", |cx, args| report(cx, args, Unit::UnixMillis))
    .docs("7.0.0", "O(1)", "Gives a key's deadline as a Unix time in milliseconds.", "key");

fn report(cx: &mut Ctx<'_>, mut args: Args<'_>, unit: Unit) -> Result {
    let now = cx.db.now();
    let left = |at: UnixMs| at.saturating_sub(now).max(0);
    let nearest_second = |millis: i64| millis / 1000 + i64::from(millis % 1000 >= 500);
    cx.reply.int(match (cx.db.inspect(args.bytes()?).map(|item| item.deadline()), unit) {
        (None, _) => -2,
        (Some(None), _) => -1,
        (Some(Some(at)), Unit::Seconds) => nearest_second(left(at)),
        (Some(Some(at)), Unit::Millis) => left(at),
        (Some(Some(at)), Unit::UnixSeconds) => nearest_second(at),
        (Some(Some(at)), Unit::UnixMillis) => at,
    });
    Ok(())
}
