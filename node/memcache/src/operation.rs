//! What a request does to one key, and what comes of it, in no particular protocol.

use std::borrow::Cow;

pub const MAX_KEY_BYTES: usize = 250;

/// Seconds from now, a Unix time if over 30 days, never if 0, and at once if negative.
pub type Expiry = i64;

#[derive(Clone, Debug)]
pub struct Operation<'a> {
    pub key: Cow<'a, [u8]>,
    pub verb: Verb<'a>,
    pub expiry: Option<Expiry>,
    /// The item must have this CAS token.
    pub token: Option<u64>,
    /// A missing item is created, with this expiry.
    pub create: Option<Expiry>,
    /// The item is marked as stale, not deleted or kept from an outdated write.
    pub invalidates: bool,
    pub wants_value: bool,
    pub wants_token: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb<'a> {
    Get,
    /// A get that also tells of the item's past, and may win the right to refill it.
    Examine {
        is_use: bool,
        refill_under_seconds: Option<i64>,
    },
    Store {
        mode: Mode,
        flags: u32,
        value: &'a [u8],
    },
    Delete,
    Count {
        down: bool,
        delta: u64,
        initial: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Set,
    Add,
    Replace,
    Append,
    Prepend,
}

impl<'a> Operation<'a> {
    #[inline]
    pub fn new(key: impl Into<Cow<'a, [u8]>>, verb: Verb<'a>) -> Self {
        Self {
            key: key.into(),
            verb,
            expiry: None,
            token: None,
            create: None,
            invalidates: false,
            wants_value: false,
            wants_token: false,
        }
    }

    #[inline]
    pub fn is_fetch(&self) -> bool {
        matches!(self.verb, Verb::Get | Verb::Examine { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Done,
    Missing,
    NotStored,
    /// The CAS token does not match.
    Changed,
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    NotNumber,
    TooLarge,
    KeyTooLong,
    OutOfMemory,
    Unauthenticated,
    WrongPassword,
    Forbidden,
    ReadOnly,
    Unavailable,
    /// It may or may not have run.
    Unanswered,
    /// It has not run, and belongs on another node. No client sees this.
    Misplaced,
}

impl Failure {
    pub const ALL: [Self; 11] = [
        Self::NotNumber,
        Self::TooLarge,
        Self::KeyTooLong,
        Self::OutOfMemory,
        Self::Unauthenticated,
        Self::WrongPassword,
        Self::Forbidden,
        Self::ReadOnly,
        Self::Unavailable,
        Self::Unanswered,
        Self::Misplaced,
    ];

    pub fn line(self) -> &'static str {
        match self {
            Self::NotNumber => "CLIENT_ERROR cannot increment or decrement non-numeric value",
            Self::TooLarge => "SERVER_ERROR object too large for cache",
            Self::KeyTooLong => "CLIENT_ERROR key too long for the pool",
            Self::OutOfMemory => "SERVER_ERROR out of memory storing object",
            Self::Unauthenticated => "CLIENT_ERROR unauthenticated",
            Self::WrongPassword => "CLIENT_ERROR authentication failure",
            Self::Forbidden => "CLIENT_ERROR this user may not do that",
            Self::ReadOnly => "SERVER_ERROR this server is a read-only replica",
            Self::Unavailable => "SERVER_ERROR the key's server cannot take the request now",
            Self::Unanswered => {
                "SERVER_ERROR no answer from the key's server, which may have run it"
            }
            Self::Misplaced => "SERVER_ERROR the key is on another node",
        }
    }

    /// What an error of the engine comes to.
    pub fn of(error: &keelkv_engine::Error) -> Self {
        match error.text().split(|&byte| byte == b' ').next().unwrap_or_default() {
            b"OOM" => Self::OutOfMemory,
            b"NOAUTH" => Self::Unauthenticated,
            b"WRONGPASS" => Self::WrongPassword,
            b"NOPERM" => Self::Forbidden,
            b"READONLY" => Self::ReadOnly,
            b"MOVED" | b"ASK" | b"TRYAGAIN" | b"CLUSTERDOWN" => Self::Misplaced,
            _ => Self::Unavailable,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Outcome<'v> {
    pub status: Status,
    pub value: &'v [u8],
    pub size: usize,
    pub flags: u32,
    pub token: u64,
    /// -1 if it never expires.
    pub seconds_left: i64,
    pub idle_seconds: u32,
    pub was_read: bool,
    pub is_stale: bool,
    /// This client is to refill the item.
    pub won: bool,
    /// Another client is.
    pub lost: bool,
}

impl From<Status> for Outcome<'_> {
    #[inline]
    fn from(status: Status) -> Self {
        Self {
            status,
            value: &[],
            size: 0,
            flags: 0,
            token: 0,
            seconds_left: -1,
            idle_seconds: 0,
            was_read: false,
            is_stale: false,
            won: false,
            lost: false,
        }
    }
}

impl From<Failure> for Outcome<'_> {
    fn from(failure: Failure) -> Self {
        Status::Failed(failure).into()
    }
}
