//! Adding to a stream, trimming it and setting its counters.

use keelkv_engine::prelude::*;
use keelkv_engine::{Keyword, Origin};
use keelkv_types::Stream;
use keelkv_types::stream::{
    IdText, MAX_ENTRY_BYTES, References, StreamId, StreamMut, Threshold, Trim, Trimmed,
};

use super::ids::{self, NewId};
use super::{DELETES, UPDATES, VARIES, Words, parse_references, prefetch_tail};

const XADD: &Event = &Event::new(Class::STREAM, "xadd");
const XTRIM: &Event = &Event::new(Class::STREAM, "xtrim");
const XSETID: &Event = &Event::new(Class::STREAM, "xsetid");

pub const COMMANDS: &[Spec] = &[
    Spec::new("xadd", Group::Stream, xadd)
        .arity(AtLeast(5))
        .flags(&[Flags::WRITE, Flags::DENYOOM, Flags::FAST])
        .keys(UPDATES)
        .tips(VARIES)
        .prefetch(prefetch_tail)
        .docs(
            "5.0.0",
            "O(1), and O(M) to trim M entries",
            "Adds an entry to a stream, and can trim it.",
            "key [NOMKSTREAM] [KEEPREF | DELREF | ACKED] \
             [<MAXLEN | MINID> [= | ~] threshold [LIMIT count]] <* | id> \
             field value [field value ...]",
        ),
    Spec::new("xtrim", Group::Stream, xtrim)
        .arity(AtLeast(4))
        .flags(&[Flags::WRITE])
        .keys(DELETES)
        .tips(VARIES)
        .docs(
            "5.0.0",
            "O(M) for M removed entries",
            "Removes the oldest entries of a stream.",
            "key <MAXLEN | MINID> [= | ~] threshold [LIMIT count] [KEEPREF | DELREF | ACKED]",
        ),
    Spec::new("xsetid", Group::Stream, xsetid)
        .arity(AtLeast(3))
        .flags(&[Flags::WRITE, Flags::DENYOOM, Flags::FAST])
        .keys(UPDATES)
        .docs(
            "5.0.0",
            "O(1)",
            "Sets a stream's last id and counters.",
            "key last-id [ENTRIESADDED entries-added] [MAXDELETEDID max-deleted-id]",
        ),
];

#[derive(Default)]
struct TrimOptions {
    threshold: Option<Threshold>,
    approximate: bool,
    limit: Option<usize>,
    references: Option<References>,
}

impl TrimOptions {
    /// Takes the rest of an option. False if `word` does not start one.
    fn accept(&mut self, word: &[u8], args: &mut Args<'_>) -> Result<bool> {
        let count = |args: &mut Args<'_>, name| {
            let negative = |_| format!("ERR The {name} argument must be >= 0.").into();
            usize::try_from(args.int()?).map_err::<Error, _>(negative)
        };
        match word {
            b"MAXLEN" | b"MINID" if !args.is_empty() => {
                if self.threshold.is_some() {
                    return Err(syntax(
                        "MAXLEN and MINID options at the same time are not compatible",
                    ));
                }
                self.approximate = args.len() > 1 && args.take("~");
                if !self.approximate && args.len() > 1 {
                    args.take("=");
                }
                self.threshold = Some(match word {
                    b"MAXLEN" => Threshold::MaxLen(count(args, "MAXLEN")?),
                    _ => Threshold::MinId(ids::exact(args.bytes()?)?),
                });
            }
            b"LIMIT" if !args.is_empty() => self.limit = Some(count(args, "LIMIT")?),
            _ if self.references.is_some() => return Ok(false),
            _ => {
                self.references = parse_references(word);
                return Ok(self.references.is_some());
            }
        }
        Ok(true)
    }

    #[inline]
    fn finish(self, cx: &Ctx<'_>, required: bool) -> Result<Option<Trim>> {
        if self.threshold.is_none() {
            if self.limit.is_some_and(|limit| limit > 0) {
                return Err(syntax("LIMIT cannot be used without specifying a trimming strategy"));
            } else if required {
                return Err(syntax("XTRIM must be called with a trimming strategy"));
            }
        }
        let limit = match self.limit {
            // Redis logs an approximate trim as an exact one, and leaves its LIMIT in.
            _ if cx.session.origin == Origin::Log => usize::MAX,
            Some(_) if !self.approximate => {
                return Err(syntax("LIMIT cannot be used without the special ~ option"));
            }
            Some(limit @ 1..) => limit,
            None if self.approximate => match cx.db.settings().limits.stream_node_max_entries {
                0 => 10_000,
                entries => entries.saturating_mul(100).min(1_000_000),
            },
            _ => usize::MAX,
        };
        let (approximate, references) = (self.approximate, self.references.unwrap_or_default());
        Ok(self.threshold.map(|threshold| Trim { threshold, approximate, limit, references }))
    }
}

fn syntax(reason: &str) -> Error {
    format!("ERR syntax error, {reason}").into()
}

/// Where a trim stopped can depend on the stream's nodes, which a replica need not share. These
/// options remove the same entries whatever the nodes are.
struct LoggedTrim {
    references: References,
    min_id: Option<IdText>,
}

impl LoggedTrim {
    fn new(trim: Trim, trimmed: Trimmed) -> Option<Self> {
        let min_id = || trimmed.through.next().map(StreamId::text);
        (trimmed.count > 0).then(|| Self { references: trim.references, min_id: min_id() })
    }

    fn write<'a>(&'a self, words: &mut Words<'a>) {
        match self.references {
            References::Keep => {}
            References::Delete => words.push(b"DELREF"),
            References::Acked => words.push(b"ACKED"),
        }
        match &self.min_id {
            Some(id) => words.extend_from_slice_copy(&[b"MINID", id]),
            None => words.extend_from_slice_copy(&[b"MAXLEN", b"0"]),
        }
    }
}

fn xadd(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let key = args.bytes()?;
    let (mut options, mut creates) = (TrimOptions::default(), true);
    let mut new_id = NewId::Any;
    while let Some(word) = args.optional() {
        if word.first().is_some_and(u8::is_ascii_alphabetic) {
            match Keyword::new(word).upper() {
                b"NOMKSTREAM" => creates = false,
                b"IDMP" if args.len() >= 2 => skip_producer(cx, &mut args, 2)?,
                b"IDMPAUTO" if !args.is_empty() => skip_producer(cx, &mut args, 1)?,
                word if options.accept(word, &mut args)? => {}
                _ => return Err(ids::INVALID),
            }
        } else {
            new_id = NewId::parse(word)?;
            break;
        }
    }
    let (trim, strings) = (options.finish(cx, false)?, args.rest());
    if strings.is_empty() || !strings.len().is_multiple_of(2) {
        return Err(cx.arity_error());
    }
    if new_id == NewId::Exactly(StreamId::MIN) {
        return Err(Error::new("ERR The ID specified in XADD must be greater than 0-0"));
    }
    cx.db.edit(key, |entry| {
        if !creates && !entry.exists() {
            cx.reply.null();
            return Ok(Change::NONE);
        }
        let now = entry.now() as u64;
        let StreamMut { stream, limits } = entry.get_or_create::<Stream>()?;
        let id = new_id.after(stream.entries.counters.last_id, now)?;
        if strings.iter().map(|string| string.len()).sum::<usize>() > MAX_ENTRY_BYTES {
            return Err(Error::new("ERR Elements are too large to be stored"));
        }
        stream.entries.append(id, strings.iter().copied(), limits);
        let trimmed = trim.and_then(|trim| LoggedTrim::new(trim, stream.trim(trim)));
        let id = id.text();
        cx.reply.bulk(&id);
        if trim.is_some() || !matches!(new_id, NewId::Exactly(_)) {
            let mut words = Words::new();
            words.extend_from_slice_copy(&args.all()[..2]);
            if let Some(trimmed) = &trimmed {
                trimmed.write(&mut words);
            }
            words.push(&id);
            words.extend_from_slice_copy(strings);
            entry.log(&words);
        }
        Ok(Change::event(XADD).then_if(trimmed.is_some(), XTRIM))
    })
}

/// A Redis primary has already dropped the duplicates, so its log can be followed without these.
fn skip_producer(cx: &Ctx<'_>, args: &mut Args<'_>, words: usize) -> Result {
    if cx.session.origin != Origin::Log {
        return Err(Error::new("ERR idempotent producers (IDMP, IDMPAUTO) are not supported"));
    }
    args.several(words).map(drop)
}

fn xtrim(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, mut options) = (args.bytes()?, TrimOptions::default());
    while let Some(word) = args.keyword() {
        if !options.accept(word.upper(), &mut args)? {
            return Err(Error::SYNTAX);
        }
    }
    let trim = options.finish(cx, true)?.ok_or(Error::SYNTAX)?;
    cx.db.edit(key, |entry| {
        let trimmed = entry.get_mut::<Stream>()?.map(|open| open.stream.trim(trim));
        let trimmed = trimmed.unwrap_or_default();
        cx.reply.count(trimmed.count);
        if let Some(logged) = LoggedTrim::new(trim, trimmed) {
            let mut words = Words::from(&args.all()[..2]);
            logged.write(&mut words);
            entry.log(&words);
        }
        Ok(Change::of(trimmed.count, XTRIM))
    })
}

fn xsetid(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let too_low = |what| format!("ERR The ID specified in XSETID is smaller than {what}").into();
    let (key, last_id) = (args.bytes()?, ids::exact(args.bytes()?)?);
    let (mut added, mut max_deleted) = (None, StreamId::MIN);
    while let Some(option) = args.keyword() {
        match option.upper() {
            b"ENTRIESADDED" => {
                let count = u64::try_from(args.int()?);
                added = Some(count.or(Err(Error::new("ERR entries_added must be positive")))?);
            }
            b"MAXDELETEDID" => max_deleted = ids::exact(args.bytes()?)?,
            _ => return Err(Error::SYNTAX),
        }
        if last_id < max_deleted {
            return Err(too_low("the provided max_deleted_entry_id"));
        }
    }
    cx.db.edit(key, |entry| {
        let entries = &mut entry.get_mut::<Stream>()?.ok_or(Error::NO_SUCH_KEY)?.stream.entries;
        if last_id < entries.counters.max_deleted_id {
            return Err(too_low("current max_deleted_entry_id"));
        }
        if entries.last().is_some_and(|top| last_id < top.id) {
            return Err(too_low("the target stream top item"));
        }
        if added.is_some_and(|added| added < entries.len() as u64) {
            return Err(Error::new(
                "ERR The entries_added specified in XSETID is smaller than the target stream length",
            ));
        }
        let counters = &mut entries.counters;
        counters.last_id = last_id;
        counters.entries_added = added.unwrap_or(counters.entries_added);
        if max_deleted != StreamId::MIN {
            counters.max_deleted_id = max_deleted;
        }
        cx.reply.ok();
        Ok(Change::event(XSETID).keep_watchers())
    })
}
