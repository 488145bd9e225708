//! The commands that set and remove a hash's fields.

use keelkv_engine::Entry;
use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;
use keelkv_types::{Hash, LongDouble};
use smallvec::SmallVec;

use super::options::{Access, Extended, Ttl, Words, only_fields};
use super::{
    HDEL_EVENT, HEXPIRE_EVENT, HSET_EVENT, PER_FIELD, READS_AND_UPDATES, UPDATES, prefetch,
    reply_value,
};

const HINCRBY_EVENT: &Event = &Event::new(Class::HASH, "hincrby");
const HINCRBYFLOAT_EVENT: &Event = &Event::new(Class::HASH, "hincrbyfloat");

const fn setter(name: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::Hash, handler)
        .arity(Exactly(4))
        .flags(&[Flags::WRITE, Flags::DENYOOM, Flags::FAST])
        .keys(UPDATES)
        .prefetch(prefetch::<2, 2>)
}

pub const HSET: Spec = setter("hset", |cx, args| set(cx, args).map(|added| cx.reply.count(added)))
    .arity(AtLeast(4))
    .docs(
        "2.0.0",
        PER_FIELD,
        "Writes fields of a hash, and counts the new ones.",
        "key field value [field value ...]",
    );

pub const HMSET: Spec = setter("hmset", |cx, args| set(cx, args).map(|_| cx.reply.ok()))
    .arity(AtLeast(4))
    .docs("2.0.0", PER_FIELD, "Writes fields of a hash.", "key field value [field value ...]");

/// Returns the number of new fields.
#[inline]
fn set(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result<usize> {
    let key = args.bytes()?;
    let (pairs, []) = args.rest().as_chunks() else { return Err(cx.arity_error()) };
    let mut added = 0;
    cx.db.edit_fields(key, pairs.iter().map(|[name, _]| *name), |entry| {
        let mut hash = entry.get_or_create::<Hash>()?;
        hash.expect(pairs.len());
        added = hash.extend(pairs.iter().map(|&[name, value]| (name, value, None)));
        Ok(entry.change_of_fields(pairs.iter().map(|[name, _]| *name), HSET_EVENT))
    })?;
    Ok(added)
}

pub const HSETNX: Spec = setter("hsetnx", hsetnx)
    .keys(&[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::INSERT])])
    .docs("2.0.0", "O(1)", "Adds a field to a hash unless it is there.", "key field value");

fn hsetnx(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, name, value) = (args.bytes()?, args.bytes()?, args.bytes()?);
    cx.db.edit_fields(key, [name], |entry| {
        let mut hash = entry.get_or_create::<Hash>()?;
        let added = hash.view().get(name).is_none() && hash.set(name, value);
        cx.reply.flag(added);
        Ok(entry.change_of_fields(added.then_some(name), HSET_EVENT))
    })
}

pub const HSETEX: Spec =
    setter("hsetex", hsetex).arity(AtLeast(6)).prefetch(prefetch::<4, 2>).docs(
        "8.0.0",
        PER_FIELD,
        "Writes fields of a hash together with their deadline.",
        "key [FNX | FXX] [EX seconds | PX milliseconds | EXAT unix-time-seconds | \
     PXAT unix-time-milliseconds | KEEPTTL] FIELDS numfields field value [field value ...]",
    );

fn hsetex(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let key = args.bytes()?;
    let Extended { ttl, must_exist, fields } = Extended::parse(cx, args, Access::Set)?;
    let pairs: &[[&[u8]; 2]] = fields.as_chunks().0;
    let names = pairs.iter().map(|[name, _]| *name);
    let deadline = ttl.and_then(Ttl::deadline);
    let is_past = deadline.is_some_and(|deadline| cx.db.is_past(deadline));
    cx.db.edit_fields(key, names.clone(), |entry| {
        let mut hash = entry.get_or_create::<Hash>()?;
        let allowed = must_exist.is_none_or(|must_exist| {
            names.clone().all(|name| hash.view().get(name).is_some() == must_exist)
        });
        cx.reply.flag(allowed);
        if !allowed {
            return Ok(Change::NONE);
        }
        hash.expect(pairs.len());
        for [name, value] in pairs {
            match ttl {
                Some(Ttl::Keep) => hash.set_keeping_deadline(name, value),
                _ => hash.set_with_deadline(name, value, deadline),
            };
            if is_past {
                hash.remove(name);
            }
        }
        let change = entry.change_of_fields(names.clone(), HSET_EVENT);
        let Some(deadline) = deadline else { return Ok(change) };
        if is_past {
            log_hdel(entry, names);
            return Ok(change.then(HDEL_EVENT));
        }
        let mut digits = itoa::Buffer::new();
        log_with_fields(
            entry,
            b"HSETEX",
            &[b"PXAT", digits.format(deadline).as_bytes()],
            pairs.len(),
            fields,
        );
        Ok(change.then(HEXPIRE_EVENT))
    })
}

pub(super) fn log_hdel<'a>(entry: &mut Entry<'_>, names: impl IntoIterator<Item = &'a [u8]>) {
    let mut command = SmallVec::<&[u8], 16>::from(&[b"HDEL", entry.key()]);
    names.into_iter().for_each(|name| command.push(name));
    entry.log(&command);
}

/// Logs `name key options FIELDS count fields`.
pub(super) fn log_with_fields(
    entry: &mut Entry<'_>,
    name: &[u8],
    options: Words<'_>,
    count: usize,
    fields: Words<'_>,
) {
    let mut digits = itoa::Buffer::new();
    let mut command = SmallVec::<&[u8], 16>::from(&[name, entry.key()]);
    command.extend_from_slice_copy(options);
    command.extend_from_slice_copy(&[b"FIELDS", digits.format(count).as_bytes()]);
    command.extend_from_slice_copy(fields);
    entry.log(&command);
}

pub const HINCRBY: Spec = setter("hincrby", hincrby).keys(READS_AND_UPDATES).docs(
    "2.0.0",
    "O(1)",
    "Adds to the integer in a field, which starts at 0.",
    "key field increment",
);

fn hincrby(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, name, increment) = (args.bytes()?, args.bytes()?, args.int()?);
    cx.db.edit_fields(key, [name], |entry| {
        let mut hash = entry.get_or_create::<Hash>()?;
        let old = hash.view().get(name).map_or(Some(0), |field| field.value.as_int());
        let old = old.ok_or(Error::new("ERR hash value is not an integer"))?;
        let sum = old.checked_add(increment).ok_or(Error::OVERFLOW)?;
        hash.set_keeping_deadline(name, itoa::Buffer::new().format(sum).as_bytes());
        cx.reply.int(sum);
        Ok(entry.change_of_fields([name], HINCRBY_EVENT))
    })
}

pub const HINCRBYFLOAT: Spec = setter("hincrbyfloat", hincrbyfloat).keys(READS_AND_UPDATES).docs(
    "2.6.0",
    "O(1)",
    "Adds to the decimal number in a field, which starts at 0.",
    "key field increment",
);

fn hincrbyfloat(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, name) = (args.bytes()?, args.bytes()?);
    let increment = LongDouble::parse(args.bytes()?).ok_or(Error::NOT_FLOAT)?;
    if !increment.is_finite() {
        return Err(Error::new("ERR value is NaN or Infinity"));
    }
    cx.db.edit_fields(key, [name], |entry| {
        let mut hash = entry.get_or_create::<Hash>()?;
        let old = (hash.view().get(name))
            .map_or(Some(LongDouble::ZERO), |field| LongDouble::parse(&field.value.text()));
        let sum = old.ok_or(Error::new("ERR hash value is not a float"))? + increment;
        if !sum.is_finite() {
            return Err(Error::new("ERR increment would produce NaN or Infinity"));
        }
        let text = sum.text();
        hash.set_keeping_deadline(name, &text);
        log_with_fields(entry, b"HSETEX", &[b"KEEPTTL"], 1, &[name, &text]);
        cx.reply.bulk(text);
        Ok(entry.change_of_fields([name], HINCRBYFLOAT_EVENT))
    })
}

pub const HDEL: Spec = Spec::new("hdel", Group::Hash, hdel)
    .arity(AtLeast(3))
    .flags(&[Flags::WRITE, Flags::FAST])
    .keys(&[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::DELETE])])
    .prefetch(prefetch::<2, 1>)
    .docs(
        "2.0.0",
        PER_FIELD,
        "Removes fields from a hash, and the key with the last.",
        "key field [field ...]",
    );

fn hdel(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, names) = (args.bytes()?, args.rest());
    cx.db.edit_fields(key, names.iter().copied(), |entry| {
        let mut removed = SmallVec::<&[u8], 8>::new();
        if let Some(mut hash) = entry.get_mut::<Hash>()? {
            removed.extend(names.iter().copied().filter(|name| hash.remove(name)));
        }
        cx.reply.count(removed.len());
        Ok(entry.change_of_fields(removed, HDEL_EVENT))
    })
}

pub const HGETDEL: Spec = Spec::new("hgetdel", Group::Hash, hgetdel)
    .arity(AtLeast(5))
    .flags(&[Flags::WRITE, Flags::FAST])
    .keys(&[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::ACCESS, KeyFlags::DELETE])])
    .prefetch(prefetch::<4, 1>)
    .docs(
        "8.0.0",
        PER_FIELD,
        "Reads fields of a hash and removes them.",
        "key FIELDS numfields field [field ...]",
    );

fn hgetdel(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let key = args.bytes()?;
    let names = super::wrong_type_first(cx, key, only_fields(args))?;
    cx.db.edit_fields(key, names.iter().copied(), |entry| {
        let (mut hash, mut removed) = (entry.get_or_create::<Hash>()?, SmallVec::<&[u8], 8>::new());
        cx.reply.array(names.len());
        for name in names {
            reply_value(cx.reply, hash.view().get(name));
            removed.extend(hash.remove(name).then_some(*name));
        }
        if !removed.is_empty() {
            log_hdel(entry, names.iter().copied());
        }
        Ok(entry.change_of_fields(removed, HDEL_EVENT))
    })
}
