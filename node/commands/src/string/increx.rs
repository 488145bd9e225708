//! INCREX: a counter with bounds and a deadline, as rate limiters need.

use keelkv_engine::Entry;
use keelkv_engine::prelude::*;
use keelkv_types::LongDouble;
use keelkv_types::number::parse_i64;

use super::counters::{INCRBY_EVENT, INCRBYFLOAT_EVENT, counter, float, integer, store};
use super::options::{Expiry, ExpiryOption};
use crate::deadline;

pub const INCREX: Spec = counter("increx", increx).arity(AtLeast(2)).docs(
    "8.8.0",
    "O(1)",
    "Adds to a number within bounds, and can change its deadline.",
    "key [BYFLOAT float | BYINT integer] [SATURATE] [LBOUND lowerbound] [UBOUND upperbound] \
     [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds \
     | PERSIST] [ENX]",
);

/// What differs between counting in integers and in decimals.
trait Number: Copy + PartialOrd {
    const ZERO: Self;
    const MIN: Self;
    const MAX: Self;
    const EVENT: &Event;
    /// What a bad argument "is not".
    const DESCRIPTION: &str;

    fn parse(text: &[u8]) -> Option<Self>;
    fn stored(entry: &Entry<'_>) -> Result<Self>;
    fn plus(self, step: Self) -> Option<Self>;
    fn minus(self, other: Self) -> Option<Self>;
    fn with_text<T>(self, take: impl FnOnce(&[u8]) -> T) -> T;
    fn reply(self, reply: &mut Reply);
}

impl Number for i64 {
    const ZERO: Self = 0;
    const MIN: Self = Self::MIN;
    const MAX: Self = Self::MAX;
    const EVENT: &Event = INCRBY_EVENT;
    const DESCRIPTION: &str = "an integer or out of range";

    fn parse(text: &[u8]) -> Option<Self> {
        parse_i64(text)
    }

    fn stored(entry: &Entry<'_>) -> Result<Self> {
        integer(entry)
    }

    fn plus(self, step: Self) -> Option<Self> {
        self.checked_add(step)
    }

    fn minus(self, other: Self) -> Option<Self> {
        self.checked_sub(other)
    }

    fn with_text<T>(self, take: impl FnOnce(&[u8]) -> T) -> T {
        take(itoa::Buffer::new().format(self).as_bytes())
    }

    fn reply(self, reply: &mut Reply) {
        reply.int(self);
    }
}

impl Number for LongDouble {
    const ZERO: Self = Self::ZERO;
    const MIN: Self = Self::MIN;
    const MAX: Self = Self::MAX;
    const EVENT: &Event = INCRBYFLOAT_EVENT;
    const DESCRIPTION: &str = "a valid float";

    fn parse(text: &[u8]) -> Option<Self> {
        Self::parse(text)
    }

    fn stored(entry: &Entry<'_>) -> Result<Self> {
        let value = float(entry)?;
        if value.is_finite() { Ok(value) } else { Err(Error::new("ERR value cannot be Infinity")) }
    }

    fn plus(self, step: Self) -> Option<Self> {
        Some(self + step).filter(|sum| sum.is_finite())
    }

    fn minus(self, other: Self) -> Option<Self> {
        self.plus(-other)
    }

    fn with_text<T>(self, take: impl FnOnce(&[u8]) -> T) -> T {
        take(&self.text())
    }

    fn reply(self, reply: &mut Reply) {
        reply.decimal(&self.text());
    }
}

fn parse<N: Number>(name: &str, text: &[u8]) -> Result<N> {
    N::parse(text).ok_or_else(|| format!("ERR {name} is not {}", N::DESCRIPTION).into())
}

#[derive(Clone, Copy)]
enum Step {
    Integer(i64),
    Float(LongDouble),
}

struct Options<'a> {
    lower: Option<&'a [u8]>,
    upper: Option<&'a [u8]>,
    saturate: bool,
    expiry: ExpiryOption<'a>,
    /// ENX: a deadline is set only on a key that has none.
    keeps_deadline: bool,
}

fn increx(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    use ExpiryOption::{Absent, Persist};
    let (key, mut step) = (args.bytes()?, None);
    let mut options = Options {
        lower: None,
        upper: None,
        saturate: false,
        expiry: Absent,
        keeps_deadline: false,
    };
    while let Some(word) = args.keyword() {
        match word.upper() {
            b"BYINT" if step.is_none() => {
                step = Some(Step::Integer(parse("Increment", args.bytes()?)?));
            }
            b"BYFLOAT" if step.is_none() => {
                let by: LongDouble = parse("Increment", args.bytes()?)?;
                if !by.is_finite() {
                    return Err(Error::new("ERR BYFLOAT increment cannot be Infinity"));
                }
                step = Some(Step::Float(by));
            }
            b"LBOUND" if options.lower.is_none() => options.lower = Some(args.bytes()?),
            b"UBOUND" if options.upper.is_none() => options.upper = Some(args.bytes()?),
            b"SATURATE" if !options.saturate => options.saturate = true,
            b"ENX" if !options.keeps_deadline && !matches!(options.expiry, Persist) => {
                options.keeps_deadline = true;
            }
            b"PERSIST" if options.keeps_deadline => return Err(Error::SYNTAX),
            word if matches!(options.expiry, Absent) => {
                options.expiry.parse(word, &mut args, Persist)?;
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    match step.unwrap_or(Step::Integer(1)) {
        Step::Integer(step) => add(cx, key, step, &options),
        Step::Float(step) => add(cx, key, step, &options),
    }
}

fn add<N: Number>(cx: &mut Ctx<'_>, key: &[u8], step: N, options: &Options<'_>) -> Result {
    let lower = options.lower.map_or(Ok(N::MIN), |text| parse("LBOUND", text))?;
    let upper = options.upper.map_or(Ok(N::MAX), |text| parse("UBOUND", text))?;
    if lower > upper {
        return Err(Error::new("ERR LBOUND can't be greater than UBOUND"));
    }
    let expiry = options.expiry.resolve(cx, Expiry::Keep)?;
    if options.keeps_deadline && expiry == Expiry::Keep {
        return Err(Error::new("ERR ENX flag requires an expiration"));
    }
    let past = matches!(expiry, Expiry::At(at) if cx.db.is_past(at));
    cx.reply.array(2);
    cx.db.edit(key, |entry| {
        let old = N::stored(entry)?;
        let new = match old.plus(step) {
            Some(sum) if lower <= sum && sum <= upper => sum,
            _ if !options.saturate => {
                [old, N::ZERO].into_iter().for_each(|number| number.reply(cx.reply));
                return Ok(Change::NONE);
            }
            Some(sum) if sum > upper => upper,
            None if step > N::ZERO => upper,
            _ => lower,
        };
        let applied = new.minus(old).ok_or(Error::new("ERR applied increment would overflow"))?;
        [new, applied].into_iter().for_each(|number| number.reply(cx.reply));

        let had_deadline = entry.deadline().is_some();
        let expiry = if options.keeps_deadline && had_deadline { Expiry::Keep } else { expiry };
        if past && expiry != Expiry::Keep {
            return Ok(deadline::delete(entry));
        }
        new.with_text(|text| store(entry, text).map(|()| expiry.log_set(entry, text)))?;
        entry.set_deadline(expiry.deadline(entry));
        Ok(Change::event(N::EVENT)
            .then_if(matches!(expiry, Expiry::At(_)), Event::EXPIRE)
            .then_if(expiry == Expiry::Never && had_deadline, Event::PERSIST))
    })
}
