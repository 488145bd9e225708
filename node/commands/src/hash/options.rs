//! The arguments of the commands that take `FIELDS numfields field ...`.

use keelkv_engine::Keyword;
use keelkv_engine::prelude::*;
use keelkv_types::UnixMs;

use crate::deadline::{self, Unit};

/// Redis keeps a field's deadline in 46 bits, and an RDB file has to load there.
const MAX_DEADLINE: UnixMs = (1 << 46) - 1;

const REPEATED_FIELDS: Error = Error::new("ERR FIELDS keyword specified multiple times");
const MISSING_FIELDS: Error = Error::new("ERR missing FIELDS argument");

pub type Words<'a> = &'a [&'a [u8]];

pub fn parse_deadline(cx: &Ctx<'_>, args: &mut Args<'_>, unit: Unit) -> Result<UnixMs> {
    let time = args.int()?;
    if time < 0 {
        return Err(Error::new("ERR invalid expire time, must be >= 0"));
    }
    let deadline = unit.deadline(time, cx.db.now()).filter(|&deadline| deadline <= MAX_DEADLINE);
    deadline.ok_or_else(|| deadline::invalid(cx))
}

/// `FIELDS numfields field ...` as the only arguments.
pub fn only_fields(mut args: Args<'_>) -> Result<Words<'_>> {
    if !args.take("FIELDS") {
        return Err(Error::new(
            "ERR Mandatory argument FIELDS is missing or not at the right position",
        ));
    }
    if args.count_or(1, Error::new("ERR Number of fields must be a positive integer"))?
        != args.len()
    {
        return Err(Error::new("ERR The `numfields` parameter must match the number of arguments"));
    }
    Ok(args.rest())
}

/// What follows `FIELDS`, with `words_each` words for each field.
fn counted<'a>(args: &mut Args<'a>, words_each: usize, bad_count: Error) -> Result<Words<'a>> {
    let count = args.count_or(1, bad_count.clone())?;
    if i32::try_from(count).is_err() {
        return Err(bad_count);
    }
    args.several(count * words_each).map_err(|_| Error::new("ERR wrong number of arguments"))
}

fn unknown(word: &Keyword<'_>) -> Error {
    let text = word.text.split(|&byte| byte == 0).next().unwrap_or_default();
    Error::join(&[b"ERR unknown argument: ", text])
}

#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Lasting,
    Expiring,
    Later,
    Earlier,
}

impl Condition {
    pub fn allows(self, old: Option<UnixMs>, new: UnixMs) -> bool {
        match self {
            Self::Lasting => old.is_none(),
            Self::Expiring => old.is_some(),
            Self::Later => old.is_some_and(|old| new > old),
            Self::Earlier => old.is_none_or(|old| new < old),
        }
    }
}

/// `[NX | XX | GT | LT]` and the fields, in either order.
pub fn condition_and_fields(mut args: Args<'_>) -> Result<(Option<Condition>, Words<'_>)> {
    let (mut condition, mut conflict, mut fields) = (None, false, None);
    while let Some(word) = args.keyword() {
        let given = match word.upper() {
            b"NX" => Condition::Lasting,
            b"XX" => Condition::Expiring,
            b"GT" => Condition::Later,
            b"LT" => Condition::Earlier,
            b"FIELDS" if fields.is_some() => return Err(REPEATED_FIELDS),
            b"FIELDS" if args.len() < 2 => {
                return Err(Error::new(
                    "ERR FIELDS requires at least numfields and one field argument",
                ));
            }
            b"FIELDS" => {
                let bad_count = Error::new("ERR Parameter `numFields` should be greater than 0");
                fields = Some(counted(&mut args, 1, bad_count)?);
                continue;
            }
            _ => return Err(unknown(&word)),
        };
        conflict |= condition.replace(given).is_some_and(|earlier| earlier != given);
    }
    let fields = fields.ok_or(MISSING_FIELDS)?;
    if conflict {
        return Err(Error::new("ERR Multiple condition flags specified"));
    }
    Ok((condition, fields))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ttl {
    Keep,
    Clear,
    Until(UnixMs),
}

impl Ttl {
    pub fn deadline(self) -> Option<UnixMs> {
        if let Self::Until(deadline) = self { Some(deadline) } else { None }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Get,
    Set,
}

/// The arguments of HGETEX and HSETEX, which come in any order.
pub struct Extended<'a> {
    pub ttl: Option<Ttl>,
    /// Whether all the fields have to exist, or none may.
    pub must_exist: Option<bool>,
    /// Names, each followed by its value in HSETEX.
    pub fields: Words<'a>,
}

impl<'a> Extended<'a> {
    pub fn parse(cx: &Ctx<'_>, mut args: Args<'a>, access: Access) -> Result<Self> {
        let (words_each, timeless_word, timeless) = match access {
            Access::Get => (1, "PERSIST", Ttl::Clear),
            Access::Set => (2, "KEEPTTL", Ttl::Keep),
        };
        let (mut ttl, mut must_exist, mut fields) = (None, None, None);
        while let Some(word) = args.keyword() {
            let unit = match word.upper() {
                option if let Some(unit) = Unit::of_option(option) => Some(unit),
                option if option == timeless_word.as_bytes() => None,
                option @ (b"FNX" | b"FXX") if access == Access::Set => {
                    if must_exist.replace(option == b"FXX").is_some() {
                        return Err(Error::new(
                            "ERR Only one of FXX or FNX arguments can be specified",
                        ));
                    }
                    continue;
                }
                b"FIELDS" if fields.is_some() => return Err(REPEATED_FIELDS),
                b"FIELDS" if args.is_empty() => return Err(cx.arity_error()),
                b"FIELDS" => {
                    let bad_count = Error::new("ERR invalid number of fields");
                    fields = Some(counted(&mut args, words_each, bad_count)?);
                    continue;
                }
                _ => return Err(unknown(&word)),
            };
            if ttl.is_some() {
                let options = format!("EX, PX, EXAT, PXAT or {timeless_word}");
                return Err(format!("ERR Only one of {options} arguments can be specified").into());
            }
            ttl = Some(match unit {
                Some(_) if args.is_empty() => return Err(Error::new("ERR missing expire time")),
                Some(unit) => Ttl::Until(parse_deadline(cx, &mut args, unit)?),
                None => timeless,
            });
        }
        Ok(Self { ttl, must_exist, fields: fields.ok_or(MISSING_FIELDS)? })
    }
}
