//! Redis's snapshot format.
//!
//! A file is a header, records, an end mark and a checksum. [`Encoder`] and [`Writer`] make one.
//! [`Splitter`] cuts one into [`Block`]s, which any thread can turn into items.

mod decode;
mod encode;
mod input;
mod legacy;
mod listpack;
mod lzf;
mod module;
mod output;
mod reader;
mod skip;
mod stream;
mod template;
mod unsupported;
mod writer;

use crc_fast::CrcAlgorithm;
pub(crate) use decode::decode_value;
pub(crate) use encode::{encode_value, value_type};
pub(crate) use input::Input;
use keelkv_types::{Hash, Item, Kind, Stream, Type};
pub use module::ModuleName;
pub(crate) use module::skip_key_metadata;
pub use output::Drain;
pub(crate) use output::Output;
pub use reader::{Block, Damage, Preamble, ReadError, Splitter};
pub(crate) use template::Templates;
pub use unsupported::{Omissions, QuotedKey, UnsupportedKeys, UnsupportedType};
pub use writer::{Encoder, Writer};

pub(crate) const CRC: CrcAlgorithm = CrcAlgorithm::Crc64Redis;

/// The aux field that gives the next key its Memcached label. Redis passes over it.
const LABEL_FIELD: &[u8] = b"keelkv-label";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u16);

impl Version {
    /// The last that both Redis and Valkey load.
    pub const COMMON: Self = Self(11);
    pub const FIELD_DEADLINES: Self = Self(12);
    pub const RELEASED_ENTRIES: Self = Self(14);
    /// That of Redis 8.12.
    const LATEST_REDIS: Self = Self(17);
    /// Valkey's own line, which gives some numbers another meaning.
    const FIRST_VALKEY: Self = Self(80);
    /// That of Valkey 9.2.
    const LATEST_VALKEY: Self = Self(81);

    /// The version in which `item` is written.
    pub fn needed_by(item: &Item) -> Self {
        let released = |item| {
            let mut pending = Stream::view(item).groups().flat_map(|(_, group)| group.pending());
            pending.any(|(_, pending)| pending.owner().is_none())
        };
        let timed = |item| Hash::view(item).iter().any(|field| field.deadline.is_some());
        match item.kind() {
            Kind::Hash if item.fields_due().is_some() && timed(item) => Self::FIELD_DEADLINES,
            Kind::Stream if released(item) => Self::RELEASED_ENTRIES,
            _ => Self::COMMON,
        }
    }

    pub(crate) fn is_readable(self) -> bool {
        self <= Self::LATEST_REDIS || self.is_valkey() && self <= Self::LATEST_VALKEY
    }

    pub(crate) fn is_valkey(self) -> bool {
        self >= Self::FIRST_VALKEY
    }

    /// Fails if `value_type` is one of Redis's and this version is Valkey's.
    #[inline]
    fn check_type(self, value_type: u8) -> Parsed {
        let is_foreign = value_type > code::VALKEY_PATH_HASH && self.is_valkey();
        if is_foreign { Err(Fault::UnknownType(value_type)) } else { Ok(()) }
    }
}

/// The release to name in `REPLCONF version`. Valkey sends a replica the latest RDB version that
/// this release reads, and fails the transfer if a key needs a later one.
pub const VALKEY_RELEASE: &str = "9.2.0";

/// What is wrong with some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the data ends too early")]
    Truncated,
    #[error("{0}")]
    Invalid(&'static str),
    #[error("keelkv does not support {0}")]
    Unsupported(&'static str),
    #[error("keelkv does not support its type ({0})")]
    UnsupportedType(UnsupportedType),
    #[error("the record type {0} is unknown")]
    UnknownType(u8),
    #[error("RDB version {0} is not supported")]
    UnknownVersion(u16),
    #[error("the checksum is wrong")]
    Checksum,
}

impl From<&'static str> for Fault {
    fn from(reason: &'static str) -> Self {
        Self::Invalid(reason)
    }
}

impl Fault {
    fn of_type(code: u8) -> Self {
        match code {
            code::MODULE => Self::Unsupported("module values of Redis 4.0's prereleases"),
            code::FUNCTION_PRE_GA => Self::Unsupported("functions of Redis 7.0's prereleases"),
            _ => Self::UnknownType(code),
        }
    }
}

pub(crate) type Parsed<T = ()> = Result<T, Fault>;

fn ensure(holds: bool, otherwise: &'static str) -> Parsed {
    if holds { Ok(()) } else { Err(Fault::Invalid(otherwise)) }
}

/// The first byte of each record.
pub(crate) mod code {
    pub const STRING: u8 = 0;
    pub const LIST: u8 = 1;
    pub const SET: u8 = 2;
    pub const ZSET_TEXT: u8 = 3;
    pub const HASH: u8 = 4;
    pub const ZSET: u8 = 5;
    pub const MODULE: u8 = 6;
    pub const MODULE_2: u8 = 7;
    pub const HASH_ZIPMAP: u8 = 9;
    pub const LIST_ZIPLIST: u8 = 10;
    pub const SET_INTSET: u8 = 11;
    pub const ZSET_ZIPLIST: u8 = 12;
    pub const HASH_ZIPLIST: u8 = 13;
    pub const LIST_ZIPLISTS: u8 = 14;
    pub const STREAM_1: u8 = 15;
    pub const HASH_LISTPACK: u8 = 16;
    pub const ZSET_LISTPACK: u8 = 17;
    pub const LIST_LISTPACKS: u8 = 18;
    pub const STREAM_2: u8 = 19;
    pub const SET_LISTPACK: u8 = 20;
    pub const STREAM_3: u8 = 21;
    /// In Valkey's files, its own hash with deadlines.
    pub const HASH_TIMED_PRE_GA: u8 = 22;
    pub const HASH_TIMED_LISTPACK_PRE_GA: u8 = 23;
    pub const VALKEY_PATH_HASH: u8 = 23;
    pub const HASH_TIMED: u8 = 24;
    pub const HASH_TIMED_LISTPACK: u8 = 25;
    pub const STREAM_4: u8 = 26;
    pub const STREAM_5: u8 = 27;
    pub const ARRAY: u8 = 28;
    /// Hashes with a template: the field names are inline, or in a [`HASH_TEMPLATE`] record.
    pub const HASH_INLINE_TEMPLATE_LISTPACK: u8 = 29;
    pub const HASH_SHARED_TEMPLATE_LISTPACK: u8 = 30;
    pub const HASH_INLINE_TEMPLATE: u8 = 31;
    pub const HASH_SHARED_TEMPLATE: u8 = 32;
    pub const BITMAP: u8 = 33;
    pub const SET_TIMED_LISTPACK: u8 = 34;
    pub const SET_TIMED: u8 = 35;

    pub const NO_EVICT: u8 = 241;
    pub const HASH_TEMPLATE: u8 = 242;
    /// In Valkey's files, a slot import that was under way.
    pub const KEY_META: u8 = 243;
    pub const SLOT_INFO: u8 = 244;
    pub const FUNCTION: u8 = 245;
    pub const FUNCTION_PRE_GA: u8 = 246;
    pub const MODULE_AUX: u8 = 247;
    pub const IDLE: u8 = 248;
    pub const FREQUENCY: u8 = 249;
    pub const AUX: u8 = 250;
    pub const DB_SIZE: u8 = 251;
    pub const DEADLINE_MS: u8 = 252;
    pub const DEADLINE_SECONDS: u8 = 253;
    pub const SELECT: u8 = 254;
    pub const END: u8 = 255;
}
