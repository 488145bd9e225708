//! Strings. The commands here read a whole value, and some then change or delete its key.

pub mod counters;
mod increx;
mod lcs;
pub mod many;
mod options;
pub mod ranges;
pub mod set;

use keelkv_engine::Origin;
use keelkv_engine::prelude::*;
use keelkv_types::Str;

use crate::deadline;
use options::{Comparison, Expiry, ExpiryOption};

pub const COMMANDS: &[Spec] = &[GET, GETDEL, GETEX, DIGEST, DELEX, DELIFEQ, lcs::LCS];

pub const SET_EVENT: &Event = &Event::new(Class::STRING, "set");

pub const READS_KEY: &[KeySpec] = &[KeySpec::at(1, &[KeyFlags::RO, KeyFlags::ACCESS])];
pub const UPDATES_KEY: &[KeySpec] =
    &[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::ACCESS, KeyFlags::UPDATE])];
const TAKES_KEY: &[KeySpec] =
    &[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::ACCESS, KeyFlags::DELETE])];

/// How long a string may become. What the log holds was within the limit where it was written.
pub fn max_len(cx: &Ctx<'_>) -> usize {
    match cx.session.origin {
        Origin::Log => usize::MAX,
        _ => cx.db.settings().proto_max_bulk_len,
    }
}

const GET: Spec = Spec::new("get", Group::String, get)
    .arity(Exactly(2))
    .flags(&[Flags::READONLY, Flags::FAST])
    .keys(READS_KEY)
    .docs("1.0.0", "O(1)", "Reads a string.", "key");

fn get(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    cx.reply_string(args.bytes()?)
}

/// Replies as GET does. False if the key is missing.
fn reply_value(cx: &mut Ctx<'_>, key: &[u8]) -> Result<bool> {
    let value = cx.db.read::<Str>(key)?;
    cx.reply.bulk_or_null(value);
    Ok(value.is_some())
}

const GETDEL: Spec = Spec::new("getdel", Group::String, getdel)
    .arity(Exactly(2))
    .flags(&[Flags::WRITE, Flags::FAST])
    .keys(TAKES_KEY)
    .docs("6.2.0", "O(1)", "Reads a string and deletes it.", "key");

fn getdel(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let key = args.bytes()?;
    if !reply_value(cx, key)? {
        return Ok(());
    }
    cx.db.edit(key, |entry| Ok(deadline::delete(entry)))
}

const GETEX: Spec = Spec::new("getex", Group::String, getex)
    .arity(AtLeast(2))
    .flags(&[Flags::WRITE, Flags::FAST])
    .keys(UPDATES_KEY)
    .docs(
        "6.2.0",
        "O(1)",
        "Reads a string and can change its deadline.",
        "key [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds \
         | PERSIST]",
    );

fn getex(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, mut option) = (args.bytes()?, ExpiryOption::Absent);
    while let Some(word) = args.keyword() {
        option.parse(word.upper(), &mut args, ExpiryOption::Persist)?;
    }
    if !reply_value(cx, key)? {
        return Ok(());
    }
    match option.resolve(cx, Expiry::Keep)? {
        Expiry::Keep => Ok(()),
        Expiry::At(at) => {
            let past = cx.db.is_past(at);
            cx.db.edit(key, |entry| Ok(deadline::apply(entry, at, past)))
        }
        Expiry::Never => cx.db.edit(key, |entry| {
            if entry.deadline().is_none() {
                return Ok(Change::NONE);
            }
            entry.set_deadline(None);
            entry.log(&[b"PERSIST", key]);
            Ok(Change::event(Event::PERSIST))
        }),
    }
}

const DIGEST: Spec = Spec::new("digest", Group::String, digest)
    .arity(Exactly(2))
    .flags(&[Flags::READONLY, Flags::FAST])
    .keys(READS_KEY)
    .docs("8.4.0", "O(N) in the string's length", "Gives the XXH3 hash of a string.", "key");

fn digest(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    cx.reply.bulk_or_null(cx.db.read::<Str>(args.bytes()?)?.map(options::digest));
    Ok(())
}

const DELEX: Spec = Spec::new("delex", Group::String, delex)
    .arity(AtLeast(2))
    .flags(&[Flags::WRITE, Flags::FAST])
    .keys(&[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::DELETE, KeyFlags::VARIABLE_FLAGS])])
    .key_finder(|request, found| {
        let compares = request.iter().skip(2).any(|word| Comparison::is_option(word));
        found(1, if compares { KeyFlags::RW } else { KeyFlags::RM } | KeyFlags::DELETE);
    })
    .docs(
        "8.4.0",
        "O(N) in the string's length, with a condition",
        "Deletes a key, optionally only if its value or digest compares as given.",
        "key [IFEQ ifeq-value | IFNE ifne-value | IFDEQ ifdeq-digest | IFDNE ifdne-digest]",
    );

fn delex(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let key = args.bytes()?;
    let Some(word) = args.keyword() else {
        cx.reply.flag(cx.db.delete(key));
        return Ok(());
    };
    let &[operand] = args.rest() else { return Err(cx.arity_error()) };
    let value = cx
        .db
        .read::<Str>(key)
        .map_err(|_| Error::new("ERR Key should be of string type if conditions are specified"))?;
    let holds = match value {
        Some(value) => Comparison::of_option(word.upper())
            .ok_or(Error::new("ERR Invalid condition. Use IFEQ, IFNE, IFDEQ, or IFDNE"))?
            .holds(value, operand)?,
        None => false,
    };
    delete_if(cx, key, holds)
}

const DELIFEQ: Spec = Spec::new("delifeq", Group::String, delifeq)
    .arity(Exactly(3))
    .flags(&[Flags::WRITE, Flags::FAST])
    .keys(TAKES_KEY)
    .docs("9.0.0", "O(N) in the string's length", "Deletes a string with this value.", "key value");

fn delifeq(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, value) = (args.bytes()?, args.bytes()?);
    let holds = cx.db.peek_as::<Str>(key)? == Some(value);
    delete_if(cx, key, holds)
}

fn delete_if(cx: &mut Ctx<'_>, key: &[u8], holds: bool) -> Result {
    cx.reply.flag(holds);
    if holds { cx.db.edit(key, |entry| Ok(deadline::delete(entry))) } else { Ok(()) }
}
