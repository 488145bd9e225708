//! Reading and writing parts of a string.

use std::ops::Range;

use keelkv_engine::prelude::*;
use keelkv_types::Str;

use super::{READS_KEY, max_len};

pub const COMMANDS: &[Spec] = &[STRLEN, GETRANGE, SUBSTR, APPEND, SETRANGE];

const APPEND_EVENT: &Event = &Event::new(Class::STRING, "append");
const SETRANGE_EVENT: &Event = &Event::new(Class::STRING, "setrange");
const TOO_LONG: Error = Error::new("ERR string exceeds maximum allowed size (proto-max-bulk-len)");

/// The part of `0..len` from `first` to `last`, which count from the end if negative. Unlike in
/// a list, a `last` before the start means the first position.
pub fn clamp(first: i64, last: i64, len: usize) -> Range<usize> {
    let position =
        |index: i64| if index < 0 { (index + len as i64).max(0) } else { index } as usize;
    let end = (position(last) + 1).min(len);
    position(first).min(end)..end
}

/// As [`clamp`], but empty if both count from the end and are in the wrong order.
pub fn span(first: i64, last: i64, len: usize) -> Range<usize> {
    if last < first && first < 0 { 0..0 } else { clamp(first, last, len) }
}

const STRLEN: Spec = Spec::new("strlen", Group::String, strlen)
    .arity(Exactly(2))
    .flags(&[Flags::READONLY, Flags::FAST])
    .keys(&[KeySpec::at(1, &[KeyFlags::RO])])
    .docs("2.2.0", "O(1)", "Gives a string's length in bytes.", "key");

fn strlen(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    cx.reply.count(cx.db.read::<Str>(args.bytes()?)?.map_or(0, <[u8]>::len));
    Ok(())
}

const GETRANGE: Spec = Spec::new("getrange", Group::String, getrange)
    .arity(Exactly(4))
    .flags(&[Flags::READONLY])
    .keys(READS_KEY)
    .docs("2.4.0", "O(N) in the bytes read", "Reads a part of a string.", "key start end");

const SUBSTR: Spec = Spec::new("substr", Group::String, substr)
    .arity(Exactly(4))
    .flags(&[Flags::READONLY])
    .keys(READS_KEY)
    .docs("1.0.0", "O(N) in the bytes read", "An older name for GETRANGE.", "key start end");

/// In a log, this is the record of a Memcached label.
fn substr(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    if cx.session.origin != keelkv_engine::Origin::Log {
        return getrange(cx, args);
    }
    let key = args.bytes()?;
    let label = keelkv_types::Label { flags: args.int()? as u32, cas: args.int()? as u64 };
    cx.reply.ok();
    cx.db.edit(key, |entry| {
        entry.keep_access();
        entry.set_label(label);
        Ok(Change::SILENT.keep_watchers().uncounted())
    })
}

fn getrange(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, first, last) = (args.bytes()?, args.int()?, args.int()?);
    let value = cx.db.read::<Str>(key)?.unwrap_or_default();
    cx.reply.bulk(&value[span(first, last, value.len())]);
    Ok(())
}

const APPEND: Spec = Spec::new("append", Group::String, append)
    .arity(Exactly(3))
    .flags(&[Flags::WRITE, Flags::DENYOOM, Flags::FAST])
    .keys(&[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::INSERT])])
    .docs("2.0.0", "O(1), amortized", "Adds bytes to the end of a string.", "key value");

fn append(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, tail, max_len) = (args.bytes()?, args.bytes()?, max_len(cx));
    cx.db.edit(key, |entry| {
        let len = entry.get::<Str>()?.map_or(0, <[u8]>::len) + tail.len();
        match entry.get_mut::<Str>()? {
            Some(_) if len > max_len => return Err(TOO_LONG),
            Some(mut value) => value.append(tail),
            None => entry.set_string(tail, None),
        }
        cx.reply.count(len);
        Ok(Change::event(APPEND_EVENT))
    })
}

const SETRANGE: Spec = Spec::new("setrange", Group::String, setrange)
    .arity(Exactly(4))
    .flags(&[Flags::WRITE, Flags::DENYOOM])
    .keys(&[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::UPDATE])])
    .docs(
        "2.2.0",
        "O(N) in the bytes written",
        "Overwrites a part of a string, padding it with zeros as needed.",
        "key offset value",
    );

fn setrange(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, offset, part) = (args.bytes()?, args.int()?, args.bytes()?);
    let start = usize::try_from(offset).map_err(|_| Error::new("ERR offset is out of range"))?;
    let (end, max_len) = (start + part.len(), max_len(cx));
    cx.db.edit(key, |entry| {
        let len = entry.get::<Str>()?.map_or(0, <[u8]>::len);
        if part.is_empty() {
            cx.reply.count(len);
            return Ok(Change::NONE);
        }
        if end > max_len {
            return Err(TOO_LONG);
        }
        entry.get_or_create::<Str>()?.padded(end)[start..end].copy_from_slice(part);
        cx.reply.count(len.max(end));
        Ok(Change::event(SETRANGE_EVENT))
    })
}
