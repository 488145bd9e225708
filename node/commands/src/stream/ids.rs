//! Stream ids as clients spell them.

use keelkv_engine::prelude::*;
use keelkv_types::number::parse_i64;
use keelkv_types::stream::StreamId;
use smallvec::SmallVec;

pub const INVALID: Error = Error::new("ERR Invalid stream ID specified as stream command argument");
const MAX_TEXT_BYTES: usize = 127;

/// Like Redis, this takes whatever C's `strtoull` does, short of a plainly negative number.
#[inline]
fn number(text: &[u8]) -> Option<u64> {
    if let Some(number) = parse_i64(text) {
        return number.try_into().ok();
    }
    match str::from_utf8(text.trim_ascii_start()).ok()? {
        text if text.starts_with("-+") => None,
        text if text.starts_with('-') => text[1..].parse().ok().map(u64::wrapping_neg),
        text => text.parse().ok(),
    }
}

/// The milliseconds, and the text of the sequence number if there is one.
#[inline]
fn split(text: &[u8]) -> Result<(u64, Option<&[u8]>)> {
    let mut parts = text.splitn(2, |&byte| byte == b'-');
    let ms = parts.next().filter(|_| text.len() <= MAX_TEXT_BYTES).and_then(number);
    Ok((ms.ok_or(INVALID)?, parts.next()))
}

#[inline]
fn with_default_seq(text: &[u8], default: u64) -> Result<StreamId> {
    let (ms, seq) = split(text)?;
    Ok(StreamId { ms, seq: seq.map_or(Some(default), number).ok_or(INVALID)? })
}

#[inline]
pub fn exact(text: &[u8]) -> Result<StreamId> {
    with_default_seq(text, 0)
}

pub fn all_exact(texts: &[&[u8]]) -> Result<SmallVec<StreamId, 8>> {
    texts.iter().map(|text| exact(text)).collect()
}

/// An id, or `-` or `+` for the lowest or highest.
pub fn bound(text: &[u8], default_seq: u64) -> Result<StreamId> {
    match text {
        b"-" => Ok(StreamId::MIN),
        b"+" => Ok(StreamId::MAX),
        _ => with_default_seq(text, default_seq),
    }
}

/// The first id of an interval, which `(` makes exclusive.
pub fn start(text: &[u8]) -> Result<StreamId> {
    let Some(text) = text.strip_prefix(b"(") else { return bound(text, 0) };
    exact(text)?.next().ok_or(Error::new("ERR invalid start ID for the interval"))
}

pub fn end(text: &[u8]) -> Result<StreamId> {
    let Some(text) = text.strip_prefix(b"(") else { return bound(text, u64::MAX) };
    let excluded = with_default_seq(text, u64::MAX)?;
    excluded.previous().ok_or(Error::new("ERR invalid end ID for the interval"))
}

/// The id that XADD is asked to use.
#[derive(Clone, Copy, PartialEq)]
pub enum NewId {
    Any,
    InMillisecond(u64),
    Exactly(StreamId),
}

impl NewId {
    #[inline]
    pub fn parse(text: &[u8]) -> Result<Self> {
        match text {
            b"*" => Ok(Self::Any),
            [.., b'-', b'*'] => match split(text)? {
                (ms, Some(b"*")) => Ok(Self::InMillisecond(ms)),
                _ => Err(INVALID),
            },
            _ => exact(text).map(Self::Exactly),
        }
    }

    #[inline]
    pub fn after(self, last: StreamId, now_ms: u64) -> Result<StreamId> {
        const EXHAUSTED: Error = Error::new(
            "ERR The stream has exhausted the last possible ID, unable to add more items",
        );
        const TOO_LOW: Error = Error::new(
            "ERR The ID specified in XADD is equal or smaller than the target stream top item",
        );
        let next = last.next().ok_or(EXHAUSTED)?;
        let id = match self {
            Self::Any => next.max(StreamId { ms: now_ms, seq: 0 }),
            Self::InMillisecond(ms) if ms == next.ms => next,
            Self::InMillisecond(ms) => StreamId { ms, seq: 0 },
            Self::Exactly(id) => id,
        };
        if id > last { Ok(id) } else { Err(TOO_LOW) }
    }
}
