//! What a file of Redis or Valkey may hold that keelkv does not support.
//!
//! A value that cannot be stored fails the load. An attribute without which every value still
//! reads the same is an [`Omission`], and gives a warning.

use std::collections::BTreeMap;
use std::fmt;

use super::module::ModuleName;
use super::{Damage, Input, Parsed, Version, code};

/// An error names no more keys than this, and no more types.
const MAX_LISTED: usize = 20;
const MAX_SHOWN_KEY_BYTES: usize = 200;

/// Displays a key for a message: quoted, escaped and truncated.
pub struct QuotedKey<'a>(pub &'a [u8]);

impl fmt::Display for QuotedKey<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0[..self.0.len().min(MAX_SHOWN_KEY_BYTES)].escape_ascii())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum UnsupportedType {
    #[error("array")]
    Array,
    #[error("bitmap")]
    Bitmap,
    #[error("set with member TTLs")]
    SetWithMemberTtls,
    #[error("pathhash")]
    PathHash,
    #[error("module type {0}")]
    Module(ModuleName),
    #[error("value with module metadata {0}")]
    KeyMetadata(ModuleName),
}

impl UnsupportedType {
    /// `value` is the input at the start of a value of `value_type`.
    #[inline]
    pub(super) fn detect(
        value_type: u8,
        version: Version,
        mut value: Input<'_>,
    ) -> Parsed<Option<Self>> {
        Ok(Some(match value_type {
            code::MODULE | code::MODULE_2 => Self::Module(ModuleName::read(&mut value)?),
            code::VALKEY_PATH_HASH if version.is_valkey() => Self::PathHash,
            _ if version.is_valkey() => return Ok(None),
            code::ARRAY => Self::Array,
            code::BITMAP => Self::Bitmap,
            code::SET_TIMED => Self::SetWithMemberTtls,
            // A set keeps this encoding after its last TTL is gone; the earliest is then 0.
            code::SET_TIMED_LISTPACK if value.signed(8)? != 0 => Self::SetWithMemberTtls,
            _ => return Ok(None),
        }))
    }
}

/// The keys of a file whose types are unsupported.
#[derive(Debug, Default, thiserror::Error)]
pub struct UnsupportedKeys {
    counts: BTreeMap<UnsupportedType, u64>,
    /// The first keys, each as a message shows it.
    listed: Vec<String>,
    /// What prevented reading the rest of the file.
    pub(super) damage: Option<Box<Damage>>,
}

impl UnsupportedKeys {
    pub(super) fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    #[cold]
    pub(super) fn add(&mut self, db: u64, key: &[u8], value_type: UnsupportedType) {
        *self.counts.entry(value_type).or_default() += 1;
        if self.listed.len() < MAX_LISTED {
            let database = if db == 0 { String::new() } else { format!(" in database {db}") };
            self.listed.push(format!("{}{database} ({value_type})", QuotedKey(key)));
        }
    }
}

impl fmt::Display for UnsupportedKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "keelkv does not support the type of these keys: {}", self.listed.join(", "))?;
        let unlisted_count = self.counts.values().sum::<u64>() - self.listed.len() as u64;
        if unlisted_count > 0 {
            let totals = self.counts.iter().map(|(name, count)| format!("{name}: {count}"));
            let totals: Vec<_> = totals.take(MAX_LISTED).collect();
            write!(f, ", and {unlisted_count} more (keys by type: {})", totals.join(", "))?;
        }
        self.damage.iter().try_for_each(|damage| write!(f, "; reading stopped {damage}"))
    }
}

/// Something that is not loaded, although all keys and values are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub(super) enum Omission {
    #[error("auxiliary data of the module type {0}, such as search index definitions")]
    ModuleAux(ModuleName),
    #[error("optional module metadata {0} of keys")]
    KeyMetadata(ModuleName),
    #[error("NO-EVICT flag of keys (BLESS), which maxmemory-policy may now evict")]
    NoEvictFlag,
    #[error("idempotent producer state of streams")]
    StreamProducers,
}

/// How many records had each [`Omission`].
#[derive(Debug, Default)]
pub struct Omissions(BTreeMap<Omission, u64>);

impl Omissions {
    #[cold]
    pub(super) fn add(&mut self, omission: Omission) {
        *self.0.entry(omission).or_default() += 1;
    }

    /// A message for each kind.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(omission, count)| {
            format!("Not loaded, as keelkv does not support it: {omission} (records: {count})")
        })
    }
}
