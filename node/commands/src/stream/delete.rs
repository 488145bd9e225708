//! Deleting and acknowledging single entries.

use keelkv_engine::prelude::*;
use keelkv_types::Stream;
use keelkv_types::stream::{References, StreamId};

use super::{DELETES, UPDATES, ids, parse_references, read_group};

const XDEL: &Event = &Event::new(Class::STREAM, "xdel");
const WRITES: &[Flags] = &[Flags::WRITE, Flags::FAST];
const EACH: &str = "O(log N) for each id";

pub const COMMANDS: &[Spec] = &[
    Spec::new("xdel", Group::Stream, xdel).arity(AtLeast(3)).flags(WRITES).keys(DELETES).docs(
        "5.0.0",
        EACH,
        "Deletes entries from a stream.",
        "key id [id ...]",
    ),
    Spec::new("xack", Group::Stream, xack).arity(AtLeast(4)).flags(WRITES).keys(UPDATES).docs(
        "5.0.0",
        EACH,
        "Tells a group that entries are dealt with.",
        "key group id [id ...]",
    ),
    Spec::new("xdelex", Group::Stream, xdelex).arity(AtLeast(5)).flags(WRITES).keys(DELETES).docs(
        "8.2.0",
        EACH,
        "Deletes entries, with a rule for those that groups still refer to.",
        "key [KEEPREF | DELREF | ACKED] IDS numids id [id ...]",
    ),
    Spec::new("xackdel", Group::Stream, xackdel)
        .arity(AtLeast(6))
        .flags(WRITES)
        .keys(&[KeySpec::at(1, &[KeyFlags::RW, KeyFlags::UPDATE, KeyFlags::DELETE])])
        .docs(
            "8.2.0",
            EACH,
            "Acknowledges entries in a group and deletes them.",
            "key group [KEEPREF | DELREF | ACKED] IDS numids id [id ...]",
        ),
];

/// What XDELEX and XACKDEL answer for an id.
const NOT_FOUND: i64 = -1;
const DELETED: i64 = 1;
const STILL_REFERENCED: i64 = 2;

fn xdel(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    cx.db.edit(args.bytes()?, |entry| {
        let mut deleted = 0;
        if let Some(open) = entry.get_mut::<Stream>()? {
            let ids = ids::all_exact(args.rest())?;
            deleted = ids.into_iter().filter(|&id| open.stream.entries.delete(id)).count();
        }
        cx.reply.count(deleted);
        Ok(Change::of(deleted, XDEL))
    })
}

fn xack(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, name) = (args.bytes()?, args.bytes()?);
    if read_group(&mut cx.db, key, name)?.is_none() {
        cx.reply.count(0);
        return Ok(());
    }
    let ids = ids::all_exact(args.rest())?;
    cx.db.edit(key, |entry| {
        let acknowledged = entry
            .get_or_create::<Stream>()?
            .stream
            .edit_group(name, |group, _| ids.iter().filter(|&&id| group.acknowledge(id)).count());
        let acknowledged = acknowledged.unwrap_or(0);
        cx.reply.count(acknowledged);
        Ok(Removal { deleted: 0, acknowledged: acknowledged > 0 }.change())
    })
}

#[derive(Default)]
struct Removal {
    deleted: usize,
    acknowledged: bool,
}

impl Removal {
    fn remove(&mut self, stream: &mut Stream, id: StreamId, references: References) -> i64 {
        match references {
            References::Acked if stream.is_referenced(id) => return STILL_REFERENCED,
            References::Delete => self.acknowledged |= stream.drop_references(id),
            _ => {}
        }
        let deleted = stream.entries.delete(id);
        self.deleted += usize::from(deleted);
        if deleted { DELETED } else { NOT_FOUND }
    }

    fn change(self) -> Change {
        match self {
            Self { deleted: 0, acknowledged: true } => Change::SILENT.keep_watchers(),
            Self { deleted, .. } => Change::of(deleted, XDEL),
        }
    }
}

fn parse_options(mut args: Args<'_>) -> Result<(References, &[&[u8]])> {
    const MISMATCH: Error =
        Error::new("ERR The `numids` parameter must match the number of arguments");
    let (mut references, mut ids) = (None, None);
    while let Some(word) = args.keyword() {
        if word.upper() == b"IDS" {
            let count =
                args.count_or(1, Error::new("ERR Number of IDs must be a positive integer"))?;
            ids = Some(args.several(count).or(Err(MISMATCH))?);
        } else if references.is_none() {
            references = Some(parse_references(word.upper()).ok_or(Error::SYNTAX)?);
        } else {
            return Err(Error::SYNTAX);
        }
    }
    Ok((references.unwrap_or_default(), ids.ok_or(Error::SYNTAX)?))
}

fn xdelex(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let key = args.bytes()?;
    let exists = cx.db.peek_as::<Stream>(key)?.is_some();
    remove_each(cx, exists.then_some(key), args, Removal::remove)
}

fn xackdel(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (key, name) = (args.bytes()?, args.bytes()?);
    let exists = read_group(&mut cx.db, key, name)?.is_some();
    remove_each(cx, exists.then_some(key), args, |removal, stream, id, references| {
        if stream.edit_group(name, |group, _| group.acknowledge(id)) != Some(true) {
            return NOT_FOUND;
        }
        removal.acknowledged = true;
        // An entry that was pending counts as deleted even if it was gone already.
        removal.remove(stream, id, references).max(DELETED)
    })
}

/// Without a key, nothing is found.
fn remove_each(
    cx: &mut Ctx<'_>,
    key: Option<&[u8]>,
    args: Args<'_>,
    remove: impl Fn(&mut Removal, &mut Stream, StreamId, References) -> i64,
) -> Result {
    let (references, texts) = parse_options(args)?;
    cx.reply.array(texts.len());
    let Some(key) = key else {
        texts.iter().for_each(|_| cx.reply.int(NOT_FOUND));
        return Ok(());
    };
    let ids = ids::all_exact(texts)?;
    cx.db.edit(key, |entry| {
        let (stream, mut removal) = (entry.get_or_create::<Stream>()?.stream, Removal::default());
        for id in ids {
            cx.reply.int(remove(&mut removal, stream, id, references));
        }
        Ok(removal.change())
    })
}
