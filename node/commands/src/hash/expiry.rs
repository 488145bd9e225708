//! The commands that read and change the deadlines of fields.

use keelkv_engine::Entry;
use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;
use keelkv_types::hash::HashMut;
use keelkv_types::{Hash, UnixMs};
use smallvec::SmallVec;

use super::options::{
    Access, Extended, Ttl, Words, condition_and_fields, only_fields, parse_deadline,
};
use super::write::{log_hdel, log_with_fields};
use super::{
    HDEL_EVENT, HEXPIRE_EVENT, Live, PER_FIELD, READS, READS_AND_UPDATES, UPDATES, prefetch,
    reply_value,
};
use crate::deadline::Unit;

const HPERSIST_EVENT: &Event = &Event::new(Class::HASH, "hpersist");

const NO_FIELD: i64 = -2;
const NO_DEADLINE: i64 = -1;
const REFUSED: i64 = 0;
const CHANGED: i64 = 1;
const REMOVED: i64 = 2;

const FIELDS: &str = "key FIELDS numfields field [field ...]";

const fn getter(name: &'static str, summary: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::Hash, handler)
        .arity(AtLeast(5))
        .flags(&[Flags::READONLY, Flags::FAST])
        .keys(READS)
        .prefetch(prefetch::<4, 1>)
        .docs("7.4.0", PER_FIELD, summary, FIELDS)
}

pub const HTTL: Spec = getter("httl", "Tells how many seconds fields have left.", |cx, args| {
    report(cx, args, Unit::Seconds)
})
.tips(&["nondeterministic_output"]);
pub const HPTTL: Spec =
    getter("hpttl", "Tells how many milliseconds fields have left.", |cx, args| {
        report(cx, args, Unit::Millis)
    })
    .tips(&["nondeterministic_output"]);
pub const HEXPIRETIME: Spec =
    getter("hexpiretime", "Gives the deadlines of fields in Unix seconds.", |cx, args| {
        report(cx, args, Unit::UnixSeconds)
    });
pub const HPEXPIRETIME: Spec =
    getter("hpexpiretime", "Gives the deadlines of fields in Unix milliseconds.", |cx, args| {
        report(cx, args, Unit::UnixMillis)
    });

fn report(cx: &mut Ctx<'_>, mut args: Args<'_>, unit: Unit) -> Result {
    let now = cx.db.now();
    let hash = Live::read(&mut cx.db, args.bytes()?)?;
    let names = only_fields(args)?;
    cx.reply.array(names.len());
    for name in names {
        cx.reply.int(match hash.get(name).map(|field| field.deadline) {
            Some(None) => NO_DEADLINE,
            Some(Some(deadline)) if deadline > now => match unit {
                Unit::Seconds => (deadline - now - 1) / 1000 + 1,
                Unit::Millis => deadline - now,
                Unit::UnixSeconds => (deadline - 1) / 1000 + 1,
                Unit::UnixMillis => deadline,
            },
            _ => NO_FIELD,
        });
    }
    Ok(())
}

const fn setter(name: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::Hash, handler)
        .arity(AtLeast(6))
        .flags(&[Flags::WRITE, Flags::FAST])
        .keys(UPDATES)
        .prefetch(prefetch::<5, 1>)
}

pub const HEXPIRE: Spec = setter("hexpire", |cx, args| expire(cx, args, Unit::Seconds)).docs(
    "7.4.0",
    PER_FIELD,
    "Has fields expire after some seconds.",
    "key seconds [NX | XX | GT | LT] FIELDS numfields field [field ...]",
);
pub const HPEXPIRE: Spec = setter("hpexpire", |cx, args| expire(cx, args, Unit::Millis)).docs(
    "7.4.0",
    PER_FIELD,
    "Has fields expire after some milliseconds.",
    "key milliseconds [NX | XX | GT | LT] FIELDS numfields field [field ...]",
);
pub const HEXPIREAT: Spec = setter("hexpireat", |cx, args| expire(cx, args, Unit::UnixSeconds))
    .docs(
        "7.4.0",
        PER_FIELD,
        "Has fields expire at a time in Unix seconds.",
        "key unix-time-seconds [NX | XX | GT | LT] FIELDS numfields field [field ...]",
    );
pub const HPEXPIREAT: Spec = setter("hpexpireat", |cx, args| expire(cx, args, Unit::UnixMillis))
    .docs(
        "7.4.0",
        PER_FIELD,
        "Has fields expire at a time in Unix milliseconds.",
        "key unix-time-milliseconds [NX | XX | GT | LT] FIELDS numfields field [field ...]",
    );

fn expire(cx: &mut Ctx<'_>, mut args: Args<'_>, unit: Unit) -> Result {
    let key = args.bytes()?;
    let parsed = parse_deadline(cx, &mut args, unit)
        .and_then(|deadline| Ok((deadline, condition_and_fields(args)?)));
    let (deadline, (condition, names)) = super::wrong_type_first(cx, key, parsed)?;
    let mut update = Update::new(cx, Some(deadline));
    cx.db.edit_fields(key, names.iter().copied(), |entry| {
        let mut hash = entry.get_or_create::<Hash>()?;
        hash.allow_deadlines();
        cx.reply.array(names.len());
        for name in names {
            cx.reply.int(match hash.view().get(name).map(|field| field.deadline) {
                None => NO_FIELD,
                Some(old) if condition.is_some_and(|rule| !rule.allows(old, deadline)) => REFUSED,
                Some(_) => update.apply(&mut hash, name),
            });
        }
        Ok(update.finish(entry))
    })
}

pub const HPERSIST: Spec = setter("hpersist", hpersist)
    .arity(AtLeast(5))
    .prefetch(prefetch::<4, 1>)
    .docs("7.4.0", PER_FIELD, "Takes the deadlines off fields.", FIELDS);

fn hpersist(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let key = args.bytes()?;
    let names = super::wrong_type_first(cx, key, only_fields(args))?;
    let mut update = Update::new(cx, None);
    cx.db.edit_fields(key, names.iter().copied(), |entry| {
        let mut hash = entry.get_or_create::<Hash>()?;
        cx.reply.array(names.len());
        for name in names {
            cx.reply.int(match hash.view().get(name).map(|field| field.deadline) {
                None => NO_FIELD,
                Some(None) => NO_DEADLINE,
                Some(Some(_)) => update.apply(&mut hash, name),
            });
        }
        Ok(update.finish(entry))
    })
}

pub const HGETEX: Spec = setter("hgetex", hgetex)
    .arity(AtLeast(5))
    .keys(READS_AND_UPDATES)
    .prefetch(prefetch::<4, 1>)
    .docs(
        "8.0.0",
        PER_FIELD,
        "Reads fields of a hash, and can change their deadlines.",
        "key [EX seconds | PX milliseconds | EXAT unix-time-seconds | \
         PXAT unix-time-milliseconds | PERSIST] FIELDS numfields field [field ...]",
    );

fn hgetex(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let key = args.bytes()?;
    let parsed = Extended::parse(cx, args, Access::Get);
    let Extended { ttl, fields: names, .. } = super::wrong_type_first(cx, key, parsed)?;
    let deadline = ttl.and_then(Ttl::deadline);
    let mut update = Update::new(cx, deadline);
    cx.db.edit_fields(key, names.iter().copied(), |entry| {
        let mut hash = entry.get_or_create::<Hash>()?;
        if ttl.is_some() {
            hash.allow_deadlines();
        }
        cx.reply.array(names.len());
        for name in names {
            let field = hash.view().get(name);
            reply_value(cx.reply, field);
            if ttl.is_some() && field.is_some_and(|field| field.deadline.or(deadline).is_some()) {
                update.apply(&mut hash, name);
            }
        }
        Ok(update.finish(entry))
    })
}

/// Gives fields one deadline, or removes them if it has passed, and logs what it did.
struct Update<'a> {
    deadline: Option<UnixMs>,
    is_past: bool,
    names: SmallVec<&'a [u8], 8>,
}

impl<'a> Update<'a> {
    fn new(cx: &Ctx<'_>, deadline: Option<UnixMs>) -> Self {
        let is_past = deadline.is_some_and(|deadline| cx.db.is_past(deadline));
        Self { deadline, is_past, names: SmallVec::new() }
    }

    fn apply(&mut self, hash: &mut HashMut<'_>, name: &'a [u8]) -> i64 {
        self.names.push(name);
        if self.is_past {
            hash.remove(name);
            return REMOVED;
        }
        hash.set_deadline(name, self.deadline);
        CHANGED
    }

    fn finish(&self, entry: &mut Entry<'_>) -> Change {
        let names: Words<'_> = &self.names;
        let event = match self.deadline {
            _ if names.is_empty() => return Change::NONE,
            _ if self.is_past => {
                log_hdel(entry, names.iter().copied());
                HDEL_EVENT
            }
            Some(deadline) => {
                let mut digits = itoa::Buffer::new();
                let time = [digits.format(deadline).as_bytes()];
                log_with_fields(entry, b"HPEXPIREAT", &time, names.len(), names);
                HEXPIRE_EVENT
            }
            None => {
                log_with_fields(entry, b"HPERSIST", &[], names.len(), names);
                HPERSIST_EVENT
            }
        };
        entry.change_of_fields(names.iter().copied(), event)
    }
}
