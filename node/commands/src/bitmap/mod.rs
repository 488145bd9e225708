//! Strings as rows of bits.

mod fields;

use keelkv_engine::prelude::*;
use keelkv_types::bitmap::{self, Operator};
use keelkv_types::number::parse_i64;
use keelkv_types::prefetch::prefetch;
use keelkv_types::{Item, Str, Type};

use crate::string::ranges::{clamp, span};
use crate::string::{READS_KEY, SET_EVENT, UPDATES_KEY, max_len};

pub const COMMANDS: &[Spec] =
    &[GETBIT, SETBIT, BITCOUNT, BITPOS, BITOP, fields::BITFIELD, fields::BITFIELD_RO];

const SETBIT_EVENT: &Event = &Event::new(Class::STRING, "setbit");

/// The offset of a bit that a string may have, given in steps of `step` bits.
#[inline]
fn offset(cx: &Ctx<'_>, text: &[u8], step: u32) -> Result<usize> {
    parse_i64(text)
        .and_then(|count| usize::try_from(count.checked_mul(step.into())?).ok())
        .filter(|offset| offset / 8 < max_len(cx))
        .ok_or(Error::new("ERR bit offset is not an integer or out of range"))
}

/// Starts loading the byte that GETBIT or SETBIT needs.
fn prefetch_bit(item: &Item, request: &[&[u8]], round: u8) -> bool {
    if item.kind() != Str::KIND {
        return false;
    }
    if round == 0 && item.is_boxed() {
        item.prefetch_value();
        return true;
    }
    let offset = request.get(2).and_then(|text| parse_i64(text));
    if let Some(byte) = offset.and_then(|offset| Str::view(item).get(offset as usize / 8)) {
        prefetch(byte);
    }
    false
}

const GETBIT: Spec = Spec::new("getbit", Group::Bitmap, getbit)
    .arity(Exactly(3))
    .flags(&[Flags::READONLY, Flags::FAST])
    .keys(READS_KEY)
    .prefetch(prefetch_bit)
    .docs("2.2.0", "O(1)", "Reads one bit of a string.", "key offset");

fn getbit(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, offset) = (args.bytes()?, offset(cx, args.bytes()?, 1)?);
    cx.reply.flag(bitmap::read(cx.db.read::<Str>(key)?.unwrap_or_default(), offset, 1) == 1);
    Ok(())
}

const SETBIT: Spec = Spec::new("setbit", Group::Bitmap, setbit)
    .arity(Exactly(4))
    .flags(&[Flags::WRITE, Flags::DENYOOM])
    .keys(UPDATES_KEY)
    .prefetch(prefetch_bit)
    .docs(
        "2.2.0",
        "O(1)",
        "Writes one bit of a string, and gives the old one.",
        "key offset value",
    );

fn setbit(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, offset) = (args.bytes()?, offset(cx, args.bytes()?, 1)?);
    let &[digit @ (b'0' | b'1')] = args.bytes()? else {
        return Err(Error::new("ERR bit is not an integer or out of range"));
    };
    let new = u64::from(digit - b'0');
    cx.db.edit(key, |entry| {
        let mut value = entry.get_or_create::<Str>()?;
        let grows = value.bytes().len() <= offset / 8;
        let bytes = value.padded(offset / 8 + 1);
        let old = bitmap::read(bytes, offset, 1);
        bitmap::write(bytes, offset, 1, new);
        cx.reply.flag(old == 1);
        Ok(Change::when(grows || old != new, SETBIT_EVENT))
    })
}

/// How many bits a position in a range counts for.
fn unit(word: Option<&[u8]>) -> Result<usize> {
    match word {
        Some(word) if word.eq_ignore_ascii_case(b"BIT") => Ok(1),
        Some(word) if !word.eq_ignore_ascii_case(b"BYTE") => Err(Error::SYNTAX),
        _ => Ok(8),
    }
}

const BITCOUNT: Spec = Spec::new("bitcount", Group::Bitmap, bitcount)
    .arity(AtLeast(2))
    .flags(&[Flags::READONLY])
    .keys(READS_KEY)
    .docs(
        "2.6.0",
        "O(N) in the range's length",
        "Counts the bits that are set in a string.",
        "key [start end [BYTE | BIT]]",
    );

fn bitcount(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let key = args.bytes()?;
    let (first, last, unit) = match args.len() {
        0 => (0, -1, 8),
        2 | 3 => (args.int()?, args.int()?, unit(args.optional())?),
        _ => return Err(Error::SYNTAX),
    };
    let bytes = cx.db.read::<Str>(key)?.unwrap_or_default();
    let range = span(first, last, bytes.len() * 8 / unit);
    cx.reply.count(bitmap::count(bytes, range.start * unit..range.end * unit));
    Ok(())
}

const BITPOS: Spec = Spec::new("bitpos", Group::Bitmap, bitpos)
    .arity(AtLeast(3))
    .flags(&[Flags::READONLY])
    .keys(READS_KEY)
    .docs(
        "2.8.7",
        "O(N) in the range's length",
        "Finds the first bit of a string that is set, or clear.",
        "key bit [start [end [BYTE | BIT]]]",
    );

fn bitpos(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, bit) = (args.bytes()?, args.int()?);
    let bit =
        bool::try_from(bit).map_err(|_| Error::new("ERR The bit argument must be 1 or 0."))?;
    if args.len() > 3 {
        return Err(Error::SYNTAX);
    }
    let first = if args.is_empty() { 0 } else { args.int()? };
    let unit = unit(args.rest().get(1).copied())?;
    let last = if args.is_empty() { None } else { Some(args.int()?) };
    let position = match cx.db.read::<Str>(key)? {
        None => (!bit).then_some(0),
        Some(bytes) => {
            let range = clamp(first, last.unwrap_or(-1), bytes.len() * 8 / unit);
            let bits = range.start * unit..range.end * unit;
            // A range without an end goes on into the zeros after the string.
            let beyond = (!bit && last.is_none() && !bits.is_empty()).then_some(bits.end);
            bitmap::position(bytes, bit, bits).or(beyond)
        }
    };
    cx.reply.int(position.map_or(-1, |position| position as i64));
    Ok(())
}

const BITOP: Spec = Spec::new("bitop", Group::Bitmap, bitop)
    .arity(AtLeast(4))
    .flags(&[Flags::WRITE, Flags::DENYOOM])
    .keys(&[
        KeySpec::at(2, &[KeyFlags::OW, KeyFlags::UPDATE]),
        KeySpec::at(3, &[KeyFlags::RO, KeyFlags::ACCESS]).through(-1, 1),
    ])
    .docs(
        "2.6.0",
        "O(N) in the strings' total length",
        "Combines strings bit by bit, and stores the result.",
        "<AND | OR | XOR | NOT | DIFF | DIFF1 | ANDOR | ONE> destkey key [key ...]",
    );

fn bitop(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (name, destination) = (args.keyword().ok_or(Error::SYNTAX)?, args.bytes()?);
    let operator = match name.upper() {
        b"AND" => Operator::And,
        b"OR" => Operator::Or,
        b"XOR" => Operator::Xor,
        b"NOT" => Operator::Not,
        b"DIFF" => Operator::Diff,
        b"DIFF1" => Operator::Diff1,
        b"ANDOR" => Operator::AndOr,
        b"ONE" => Operator::One,
        _ => return Err(Error::SYNTAX),
    };
    let needs =
        |what: &[u8]| Error::join(&[b"ERR BITOP ", name.upper(), b" must be called with ", what]);
    match (operator, args.len()) {
        (Operator::Not, 2..) => return Err(needs(b"a single source key.")),
        (Operator::Diff | Operator::Diff1 | Operator::AndOr, 1) => {
            return Err(needs(b"at least two source keys."));
        }
        _ => {}
    }
    cx.db.prefetch(args.rest().iter().copied());
    let sources = cx.db.read_many::<Str>(args.rest())?;
    let sources: Vec<_> = sources.into_iter().map(Option::unwrap_or_default).collect();
    let result = operator.apply(sources[0], &sources[1..]);
    cx.reply.count(result.len());
    cx.db.edit(destination, |entry| {
        if result.is_empty() {
            return Ok(Change::when(entry.delete(), Event::DEL));
        }
        entry.put(Str::built(destination, result));
        Ok(Change::event(SET_EVENT))
    })
}
