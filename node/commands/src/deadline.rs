//! The four ways in which a client names the time at which something expires.

use keelkv_engine::Entry;
use keelkv_engine::prelude::*;
use keelkv_types::UnixMs;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Seconds,
    Millis,
    UnixSeconds,
    UnixMillis,
}

impl Unit {
    /// The unit of an option, given in upper case.
    #[inline]
    pub fn of_option(word: &[u8]) -> Option<Self> {
        match word {
            b"EX" => Some(Self::Seconds),
            b"PX" => Some(Self::Millis),
            b"EXAT" => Some(Self::UnixSeconds),
            b"PXAT" => Some(Self::UnixMillis),
            _ => None,
        }
    }

    /// `None` if the time does not fit.
    #[inline]
    pub fn deadline(self, amount: i64, now: UnixMs) -> Option<UnixMs> {
        match self {
            Self::Seconds => amount.checked_mul(1000)?.checked_add(now),
            Self::Millis => amount.checked_add(now),
            Self::UnixSeconds => amount.checked_mul(1000),
            Self::UnixMillis => Some(amount),
        }
    }
}

#[cold]
pub fn invalid(cx: &Ctx<'_>) -> Error {
    format!("ERR invalid expire time in '{}' command", cx.command().name).into()
}

/// Gives an existing key a deadline, or deletes it if that is `past`, and logs which.
#[inline]
pub fn apply(entry: &mut Entry<'_>, deadline: UnixMs, past: bool) -> Change {
    if past {
        return delete(entry);
    }
    entry.set_deadline(Some(deadline));
    entry.log(&[b"PEXPIREAT", entry.key(), itoa::Buffer::new().format(deadline).as_bytes()]);
    Change::event(Event::EXPIRE)
}

/// Deletes a key, and logs that in place of the running command.
#[inline]
pub fn delete(entry: &mut Entry<'_>) -> Change {
    let deleted = entry.delete();
    if deleted {
        entry.log(&[b"DEL", entry.key()]);
    }
    Change::when(deleted, Event::DEL)
}
