//! BITFIELD: integers of any width, at any bit of a string.

use keelkv_engine::Keyword;
use keelkv_engine::prelude::*;
use keelkv_types::number::parse_i64;
use keelkv_types::{Str, bitmap};
use smallvec::SmallVec;

use super::{SETBIT_EVENT, offset};
use crate::string::READS_KEY;

pub const BITFIELD: Spec = Spec::new("bitfield", Group::Bitmap, bitfield)
    .arity(AtLeast(2))
    .flags(&[Flags::WRITE, Flags::DENYOOM])
    .keys(&[KeySpec::at(
        1,
        &[KeyFlags::RW, KeyFlags::ACCESS, KeyFlags::UPDATE, KeyFlags::VARIABLE_FLAGS],
    )])
    .key_finder(|request, found| {
        let flags =
            if only_reads(&request[2..]) { KeyFlags::RO } else { KeyFlags::RW | KeyFlags::UPDATE };
        found(1, flags | KeyFlags::ACCESS);
    })
    .docs(
        "3.2.0",
        "O(N) in the operations given",
        "Reads, writes and adds to integers of any width within a string.",
        "key [<GET encoding offset | [OVERFLOW <WRAP | SAT | FAIL>] \
         <SET encoding offset value | INCRBY encoding offset increment>> ...]",
    );

pub const BITFIELD_RO: Spec = Spec::new("bitfield_ro", Group::Bitmap, bitfield)
    .arity(AtLeast(2))
    .flags(&[Flags::READONLY, Flags::FAST])
    .keys(READS_KEY)
    .docs(
        "6.0.0",
        "O(N) in the operations given",
        "Reads integers of any width within a string.",
        "key [GET encoding offset [GET encoding offset ...]]",
    );

fn only_reads(mut words: &[&[u8]]) -> bool {
    while let [word, rest @ ..] = words {
        words = match (Keyword::new(word).upper(), rest) {
            (b"GET", [_, _, rest @ ..]) | (b"OVERFLOW", [_, rest @ ..]) => rest,
            _ => return false,
        };
    }
    true
}

#[derive(Clone, Copy)]
enum Overflow {
    Wrap,
    Saturate,
    Fail,
}

#[derive(Clone, Copy)]
struct Field {
    signed: bool,
    width: u32,
    offset: usize,
}

impl Field {
    fn parse(cx: &Ctx<'_>, encoding: &[u8], place: &[u8]) -> Result<Self> {
        let (signed, width) = match encoding
            .split_first()
            .map(|(sign, width)| (sign, parse_i64(width)))
        {
            Some((b'i', Some(width @ 1..=64))) => (true, width as u32),
            Some((b'u', Some(width @ 1..=63))) => (false, width as u32),
            _ => {
                return Err(Error::new(
                    "ERR Invalid bitfield type. Use something like i16 u8. Note that u64 is not \
                     supported but i64 is.",
                ));
            }
        };
        let offset = match place {
            [b'#', index @ ..] => offset(cx, index, width)?,
            _ => offset(cx, place, 1)?,
        };
        Ok(Self { signed, width, offset })
    }

    fn read(self, bytes: &[u8]) -> i64 {
        self.wrap(bitmap::read(bytes, self.offset, self.width))
    }

    /// The number that the low bits of `bits` stand for.
    fn wrap(self, bits: u64) -> i64 {
        let unused = 64 - self.width;
        if self.signed {
            (bits << unused) as i64 >> unused
        } else {
            (bits << unused >> unused) as i64
        }
    }

    fn max(self) -> i64 {
        i64::MAX >> (63 + u32::from(self.signed) - self.width)
    }

    /// The number that Redis takes SET's argument for. Its subtraction overflows on the very
    /// lowest, which thus count as too high; a log from Redis has to give the same bits here.
    fn widen(self, value: i64) -> i128 {
        let wraps = !self.signed || self.width < 64 && self.max().checked_sub(value).is_none();
        if wraps { (value as u64).into() } else { value.into() }
    }

    fn fit(self, value: i128, overflow: Overflow) -> Option<i64> {
        let max = i128::from(self.max());
        let nearest = value.clamp(if self.signed { -max - 1 } else { 0 }, max);
        match overflow {
            Overflow::Wrap => Some(self.wrap(value as u64)),
            Overflow::Fail if nearest != value => None,
            Overflow::Saturate | Overflow::Fail => Some(nearest as i64),
        }
    }
}

#[derive(Clone, Copy)]
enum Action {
    Get,
    Set(i64, Overflow),
    Add(i64, Overflow),
}

fn parse(cx: &Ctx<'_>, mut args: Args<'_>) -> Result<SmallVec<(Field, Action), 8>> {
    let (mut operations, mut overflow) = (SmallVec::new(), Overflow::Wrap);
    while let Some(word) = args.keyword() {
        let write = match word.upper() {
            b"GET" => None,
            b"SET" if args.len() >= 3 => Some(Action::Set as fn(_, _) -> _),
            b"INCRBY" if args.len() >= 3 => Some(Action::Add as fn(_, _) -> _),
            b"OVERFLOW" => {
                overflow = match Keyword::new(args.bytes()?).upper() {
                    b"WRAP" => Overflow::Wrap,
                    b"SAT" => Overflow::Saturate,
                    b"FAIL" => Overflow::Fail,
                    _ => return Err(Error::new("ERR Invalid OVERFLOW type specified")),
                };
                continue;
            }
            _ => return Err(Error::SYNTAX),
        };
        let field = Field::parse(cx, args.bytes()?, args.bytes()?)?;
        let action = match write {
            Some(write) => write(args.int()?, overflow),
            None => Action::Get,
        };
        operations.push((field, action));
    }
    Ok(operations)
}

fn bitfield(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let key = args.bytes()?;
    let operations = parse(cx, args)?;
    cx.reply.array(operations.len());
    let writes = operations.iter().filter(|(_, action)| !matches!(action, Action::Get));
    let Some(len) =
        writes.map(|(field, _)| (field.offset + field.width as usize).div_ceil(8)).max()
    else {
        let bytes = cx.db.read::<Str>(key)?.unwrap_or_default();
        operations.iter().for_each(|(field, _)| cx.reply.int(field.read(bytes)));
        return Ok(());
    };
    if !cx.command().spec.flags.contains(Flags::WRITE) {
        return Err(Error::new("ERR BITFIELD_RO only supports the GET subcommand"));
    }
    cx.db.edit(key, |entry| {
        let mut value = entry.get_or_create::<Str>()?;
        let (grows, mut changes) = (value.bytes().len() < len, 0);
        let bytes = value.padded(len);
        for (field, action) in operations {
            let old = field.read(bytes);
            let new = match action {
                Action::Get => {
                    cx.reply.int(old);
                    continue;
                }
                Action::Set(new, overflow) => field.fit(field.widen(new), overflow),
                Action::Add(step, overflow) => {
                    field.fit(i128::from(old) + i128::from(step), overflow)
                }
            };
            let Some(new) = new else {
                cx.reply.null();
                continue;
            };
            bitmap::write(bytes, field.offset, field.width, new as u64);
            cx.reply.int(if matches!(action, Action::Set(..)) { old } else { new });
            changes += usize::from(grows || old != new);
        }
        // The string grows even if every write fails, and replicas have to follow.
        Ok(if grows && changes == 0 { Change::SILENT } else { Change::of(changes, SETBIT_EVENT) })
    })
}
