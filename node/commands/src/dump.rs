//! DUMP and RESTORE.

use keelkv_engine::eviction::Policy;
use keelkv_engine::prelude::*;
use keelkv_persist::dump::{PayloadError, has_foreign_version, read_value, value_payload};
use keelkv_persist::rdb::{Fault, QuotedKey};

use crate::deadline;

pub const COMMANDS: &[Spec] = &[
    Spec::new("dump", Group::Generic, dump)
        .arity(Exactly(2))
        .flags(&[Flags::READONLY])
        .categories(&[Category::KEYSPACE])
        .keys(&[KeySpec::at(1, &[KeyFlags::RO, KeyFlags::ACCESS])])
        .tips(&["nondeterministic_output"])
        .docs("2.6.0", "O(N) in the value's size", "Serialises a key's value.", "key"),
    restoring("restore", "2.6.0", &[Flags::WRITE, Flags::DENYOOM]),
    restoring("restore-asking", "3.0.0", &[Flags::WRITE, Flags::DENYOOM, Flags::ASKING]),
];

const RESTORED: &Event = &Event::new(Class::GENERIC, "restore");

const fn restoring(name: &'static str, since: &'static str, flags: &'static [Flags]) -> Spec {
    const KEY: &[KeySpec] = &[KeySpec::at(1, &[KeyFlags::OW, KeyFlags::UPDATE])];
    Spec::new(name, Group::Generic, restore)
        .arity(AtLeast(4))
        .flags(flags)
        .categories(&[Category::KEYSPACE, Category::DANGEROUS])
        .keys(KEY)
        .docs(
            since,
            "O(N) in the value's size",
            "Creates a key from what DUMP gave.",
            "key ttl serialized-value [REPLACE] [ABSTTL] [IDLETIME seconds] [FREQ frequency]",
        )
}

fn dump(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let compress = cx.db.settings().rdb_compression;
    let payload = cx.db.read_item(args.bytes()?).map(|item| value_payload(item, compress));
    cx.reply.bulk_or_null(payload);
    Ok(())
}

#[derive(Default)]
struct Options {
    replace: bool,
    absolute: bool,
    memcached_flags: Option<u32>,
    idle_seconds: Option<i64>,
    frequency: Option<u8>,
}

impl Options {
    fn parse(mut args: Args<'_>) -> Result<Self> {
        let mut options = Self::default();
        while let Some(word) = args.keyword() {
            match word.upper() {
                b"REPLACE" => options.replace = true,
                b"MCFLAGS" => {
                    options.memcached_flags = Some(args.int_in(0..=u32::MAX.into())? as u32)
                }
                b"ABSTTL" => options.absolute = true,
                b"IDLETIME" if options.frequency.is_none() => match args.int()? {
                    ..0 => return Err(Error::new("ERR Invalid IDLETIME value, must be >= 0")),
                    seconds => options.idle_seconds = Some(seconds),
                },
                b"FREQ" if options.idle_seconds.is_none() => match args.int()? {
                    frequency @ 0..=255 => options.frequency = Some(frequency as u8),
                    _ => return Err(Error::new("ERR Invalid FREQ value, must be >= 0 and <= 255")),
                },
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(options)
    }
}

fn restore(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, mut ttl_args) = (args.bytes()?, Args::new(args.several(1)?, 0));
    let (payload, options) = (args.bytes()?, Options::parse(args)?);
    cx.check_sender(key)?;
    if !options.replace && cx.db.peek(key).is_some() {
        return Err(Error::new("BUSYKEY Target key name already exists."));
    }
    let start = if options.absolute { 0 } else { cx.db.now() };
    let ttl = ttl_args.int()?;
    if ttl < 0 {
        return Err(Error::new("ERR Invalid TTL value, must be >= 0"));
    }
    let mut item =
        read_value(payload, key, &cx.db.settings().limits).map_err(|error| match error {
            PayloadError::Footer => Error::new("ERR DUMP payload version or checksum are wrong"),
            PayloadError::Content(fault @ (Fault::Unsupported(_) | Fault::UnsupportedType(_))) => {
                format!("ERR Bad data format: key {}: {fault}", QuotedKey(key)).into()
            }
            PayloadError::Content(_) => Error::new("ERR Bad data format"),
        })?;
    // The log's readers, such as an older Redis or keelkv, refuse a version that they do not know.
    let converted = has_foreign_version(payload)
        .then(|| value_payload(&item, cx.db.settings().rdb_compression));
    let payload = converted.as_deref().unwrap_or(payload);
    let deadline = (ttl > 0).then(|| ttl.checked_add(start).ok_or_else(|| deadline::invalid(cx)));
    let deadline = deadline.transpose()?;
    item.set_deadline(deadline);
    let (now, policy) = (cx.db.now(), cx.db.settings().memory.policy);
    let has_history = match (options.idle_seconds, options.frequency, policy.counts_uses()) {
        (Some(idle), _, false) => {
            Policy::set_idle_seconds(&mut item, idle, now);
            true
        }
        (_, Some(frequency), true) => {
            policy.set_frequency(&mut item, frequency, now);
            true
        }
        _ => false,
    };
    let is_past = deadline.is_some_and(|deadline| cx.db.is_past(deadline));
    cx.db.edit(key, |entry| {
        if is_past {
            return Ok(deadline::delete(entry));
        }
        entry.put(item);
        if has_history {
            entry.keep_access();
        }
        let mut digits = itoa::Buffer::new();
        let deadline = digits.format(deadline.unwrap_or(0)).as_bytes();
        entry.log(&[b"RESTORE", key, deadline, payload, b"REPLACE", b"ABSTTL"]);
        if let Some(flags) = options.memcached_flags {
            entry.set_label(keelkv_types::Label { flags, cas: 0 });
        }
        Ok(Change::event(RESTORED))
    })?;
    cx.reply.ok();
    Ok(())
}
