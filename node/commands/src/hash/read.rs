//! The commands that only read a hash's fields.

use fastrand::Rng;
use keelkv_engine::prelude::*;
use keelkv_types::hash::Field;

use super::{Live, PER_FIELD, READS, prefetch, reply_value};
use crate::random::Picks;
use crate::{element, scan};

/// How often a random field may turn out to have expired before the live ones are listed.
const RANDOM_ATTEMPTS: usize = 100;
const WHOLE: &str = "O(N) for a hash of N fields";

/// A quick read that reveals no value.
const fn probe(name: &'static str, handler: keelkv_engine::spec::Handler) -> Spec {
    Spec::new(name, Group::Hash, handler)
        .arity(Exactly(3))
        .flags(&[Flags::READONLY, Flags::FAST])
        .keys(const { &[KeySpec::at(1, &[KeyFlags::RO])] })
        .prefetch(prefetch::<2, 1>)
}

const fn listing(name: &'static str, handler: keelkv_engine::spec::Handler) -> Spec {
    Spec::new(name, Group::Hash, handler)
        .arity(Exactly(2))
        .flags(&[Flags::READONLY])
        .keys(READS)
        .tips(&["nondeterministic_output_order"])
        .prefetch(prefetch::<{ usize::MAX }, 1>)
}

pub const HGET: Spec = probe("hget", hget).keys(READS).docs(
    "2.0.0",
    "O(1)",
    "Reads one field of a hash.",
    "key field",
);

fn hget(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let hash = Live::read(&mut cx.db, args.bytes()?)?;
    reply_value(cx.reply, hash.get(args.bytes()?));
    Ok(())
}

pub const HMGET: Spec = probe("hmget", hmget).arity(AtLeast(3)).keys(READS).docs(
    "2.0.0",
    PER_FIELD,
    "Reads several fields of a hash.",
    "key field [field ...]",
);

fn hmget(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let hash = Live::read(&mut cx.db, args.bytes()?)?;
    cx.reply.array(args.len());
    args.rest().iter().for_each(|name| reply_value(cx.reply, hash.get(name)));
    Ok(())
}

pub const HEXISTS: Spec = probe("hexists", hexists).docs(
    "2.0.0",
    "O(1)",
    "Tells whether a hash has a field.",
    "key field",
);

fn hexists(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let hash = Live::read(&mut cx.db, args.bytes()?)?;
    cx.reply.flag(hash.get(args.bytes()?).is_some());
    Ok(())
}

pub const HSTRLEN: Spec = probe("hstrlen", hstrlen).docs(
    "3.2.0",
    "O(1)",
    "Measures a field's value in bytes.",
    "key field",
);

fn hstrlen(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let hash = Live::read(&mut cx.db, args.bytes()?)?;
    cx.reply.count(hash.get(args.bytes()?).map_or(0, |field| field.value.text().len()));
    Ok(())
}

pub const HLEN: Spec =
    probe("hlen", hlen).arity(Exactly(2)).docs("2.0.0", "O(1)", "Counts a hash's fields.", "key");

/// As in Redis, expired fields count until they are removed.
fn hlen(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    cx.reply.count(Live::read(&mut cx.db, args.bytes()?)?.stored.len());
    Ok(())
}

pub const HGETALL: Spec = listing("hgetall", |cx, args| list(cx, args, Reply::map, reply_pair))
    .docs("2.0.0", WHOLE, "Lists a hash's fields with their values.", "key");

pub const HKEYS: Spec = listing("hkeys", |cx, args| list(cx, args, Reply::array, reply_name)).docs(
    "2.0.0",
    WHOLE,
    "Lists the names of a hash's fields.",
    "key",
);

pub const HVALS: Spec = listing("hvals", |cx, args| {
    list(cx, args, Reply::array, |reply, field| element::reply(reply, field.value))
})
.docs("2.0.0", WHOLE, "Lists the values of a hash's fields.", "key");

#[inline]
fn list(
    cx: &mut Ctx<'_>,
    mut args: Args<'_>,
    header: fn(&mut Reply, usize),
    write: impl Fn(&mut Reply, Field<'_>),
) -> Result {
    let hash = Live::read(&mut cx.db, args.bytes()?)?;
    header(cx.reply, if hash.may_hide_fields() { hash.iter().count() } else { hash.stored.len() });
    hash.iter().for_each(|field| write(cx.reply, field));
    Ok(())
}

#[inline]
fn reply_name(reply: &mut Reply, field: Field<'_>) {
    element::reply(reply, field.name);
}

#[inline]
fn reply_pair(reply: &mut Reply, field: Field<'_>) {
    element::reply(reply, field.name);
    element::reply(reply, field.value);
}

pub const HRANDFIELD: Spec =
    listing("hrandfield", hrandfield).arity(AtLeast(2)).tips(&["nondeterministic_output"]).docs(
        "6.2.0",
        "O(N) for N fields picked",
        "Picks fields of a hash at random.",
        "key [count [WITHVALUES]]",
    );

fn hrandfield(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, rng) = (args.bytes()?, &mut Rng::new());
    if args.is_empty() {
        let field = Picker::new(Live::read(&mut cx.db, key)?).pick(rng);
        cx.reply.bulk_or_null(field.map(|field| field.name.text()));
        return Ok(());
    }
    let picks = Picks::parse(cx, args, Some("WITHVALUES"))?;
    let write = if picks.paired { reply_pair } else { reply_name };
    let hash = Live::read(&mut cx.db, key)?;
    let mut picker = Picker::new(hash);
    if picks.repeats && picker.pick(rng).is_some() {
        return picks.reply_repeating(cx.reply, |reply| {
            write(reply, picker.pick(rng).expect("a field has been picked before"));
        });
    }
    let mut fields = hash.stored.sample(picks.count, rng);
    if !fields.iter().all(|field| hash.shows(field)) {
        fields = keelkv_types::sample(hash.iter(), picks.count, rng);
    }
    picks.reply(cx.reply, fields, write);
    Ok(())
}

struct Picker<'a> {
    hash: Live<'a>,
    /// Listed once the live fields have proved hard to hit.
    live: Option<Vec<Field<'a>>>,
}

impl<'a> Picker<'a> {
    fn new(hash: Live<'a>) -> Self {
        Self { hash, live: None }
    }

    fn pick(&mut self, rng: &mut Rng) -> Option<Field<'a>> {
        let hash = self.hash;
        if self.live.is_none() {
            for _ in 0..RANDOM_ATTEMPTS {
                let field = hash.stored.random(rng)?;
                if hash.shows(&field) {
                    return Some(field);
                }
            }
        }
        rng.choice(&*self.live.get_or_insert_with(|| hash.iter().collect())).copied()
    }
}

pub const HSCAN: Spec =
    listing("hscan", hscan).arity(AtLeast(3)).tips(&["nondeterministic_output"]).docs(
        "2.8.0",
        "O(1) a call, and O(N) for a whole hash of N fields",
        "Goes through a hash's fields a few at a time.",
        "key cursor [MATCH pattern] [COUNT count] [NOVALUES]",
    );

fn hscan(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, cursor) = (args.bytes()?, scan::cursor(&mut args)?);
    let hash = Live::read(&mut cx.db, key)?;
    if hash.stored.is_empty() {
        return scan::reply_nothing(cx.reply);
    }
    let options = scan::Options::parse(args, Group::Hash)?;
    scan::reply(cx.reply, |page| {
        hash.stored.scan(cursor, options.count, |field| {
            if hash.shows(&field) && options.matches_element(field.name) {
                page.push(field.name);
                if options.with_values {
                    page.push(field.value);
                }
            }
        })
    });
    Ok(())
}
