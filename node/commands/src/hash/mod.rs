//! Hashes.
//!
//! A lookup removes a small hash's expired fields, but a large hash or a replica may still hold
//! some. So reads go through [`Live`], and writes name their fields to `Db::edit_fields`.

mod expiry;
mod options;
mod read;
mod write;

use keelkv_engine::prelude::*;
use keelkv_types::hash::{Field, HashRef};
use keelkv_types::{Hash, Item, UnixMs};

pub const COMMANDS: &[Spec] = &[
    read::HEXISTS,
    read::HGET,
    read::HGETALL,
    read::HKEYS,
    read::HLEN,
    read::HMGET,
    read::HRANDFIELD,
    read::HSCAN,
    read::HSTRLEN,
    read::HVALS,
    write::HDEL,
    write::HGETDEL,
    write::HINCRBY,
    write::HINCRBYFLOAT,
    write::HMSET,
    write::HSET,
    write::HSETEX,
    write::HSETNX,
    expiry::HEXPIRE,
    expiry::HEXPIREAT,
    expiry::HEXPIRETIME,
    expiry::HGETEX,
    expiry::HPERSIST,
    expiry::HPEXPIRE,
    expiry::HPEXPIREAT,
    expiry::HPEXPIRETIME,
    expiry::HPTTL,
    expiry::HTTL,
];

const HSET_EVENT: &Event = &Event::new(Class::HASH, "hset");
const HDEL_EVENT: &Event = &Event::new(Class::HASH, "hdel");
const HEXPIRE_EVENT: &Event = &Event::new(Class::HASH, "hexpire");

const READS: &[KeySpec] = &[KeySpec::at(1, &[KeyFlags::RO, KeyFlags::ACCESS])];
const UPDATES: &[KeySpec] = &[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::UPDATE])];
const READS_AND_UPDATES: &[KeySpec] =
    &[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::ACCESS, KeyFlags::UPDATE])];

const PER_FIELD: &str = "O(N) for N named fields";

/// Loads the fields that a request names from the argument `FIRST` on, `STEP` apart.
fn prefetch<const FIRST: usize, const STEP: usize>(
    item: &Item,
    request: &[&[u8]],
    round: u8,
) -> bool {
    item.prefetch_members(request.iter().copied().skip(FIRST).step_by(STEP), round)
}

/// A hash, empty if the key is missing, without the fields that have expired.
#[derive(Clone, Copy)]
struct Live<'a> {
    stored: HashRef<'a>,
    cutoff: UnixMs,
}

impl<'a> Live<'a> {
    #[inline]
    fn read(db: &'a mut keelkv_engine::Db<'_>, key: &[u8]) -> Result<Self> {
        let cutoff = db.expiry_cutoff();
        Ok(Self { stored: db.read::<Hash>(key)?.unwrap_or_default(), cutoff })
    }

    #[inline]
    fn shows(self, field: &Field<'_>) -> bool {
        field.deadline.is_none_or(|deadline| deadline >= self.cutoff)
    }

    #[inline]
    fn may_hide_fields(self) -> bool {
        self.stored.due().is_some_and(|due| due < self.cutoff)
    }

    #[inline]
    fn get(self, name: &'a [u8]) -> Option<Field<'a>> {
        self.stored.get(name).filter(|field| self.shows(field))
    }

    #[inline]
    fn iter(self) -> impl Iterator<Item = Field<'a>> {
        self.stored.iter().filter(move |field| self.shows(field))
    }
}

#[inline]
fn reply_value(reply: &mut Reply, field: Option<Field<'_>>) {
    crate::element::reply_or_null(reply, field.map(|field| field.value));
}

/// For the commands in which Redis checks the key's type before it looks at their arguments.
fn wrong_type_first<T>(cx: &mut Ctx<'_>, key: &[u8], parsed: Result<T>) -> Result<T> {
    parsed.or_else(|error| cx.db.peek_as::<Hash>(key).and(Err(error)))
}
