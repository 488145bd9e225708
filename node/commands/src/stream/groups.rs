//! XGROUP: creating and removing groups and consumers.

use keelkv_engine::Entry;
use keelkv_engine::prelude::*;
use keelkv_engine::spec::{Arity, Handler};
use keelkv_types::Stream;
use keelkv_types::stream::{self, Entries};

use super::{CREATE_CONSUMER, ids, no_group};

const CREATE: &Event = &Event::new(Class::STREAM, "xgroup-create");
const SET_ID: &Event = &Event::new(Class::STREAM, "xgroup-setid");
const DESTROY: &Event = &Event::new(Class::STREAM, "xgroup-destroy");
const DELETE_CONSUMER: &Event = &Event::new(Class::STREAM, "xgroup-delconsumer");

const INSERTS: &[KeySpec] = &[KeySpec::at(2, &[KeyFlags::RW, KeyFlags::INSERT])];
const DELETES: &[KeySpec] = &[KeySpec::at(2, &[KeyFlags::RW, KeyFlags::DELETE])];
const UPDATES: &[KeySpec] = &[KeySpec::at(2, &[KeyFlags::RW, KeyFlags::UPDATE])];

pub const COMMANDS: &[Spec] = &[Spec::container("xgroup", Group::Stream, SUBCOMMANDS).docs(
    "5.0.0",
    "Depends on the subcommand",
    "Manages the consumer groups of a stream.",
    "",
)];

const SUBCOMMANDS: &[Spec] = &[
    subcommand("create", create, AtLeast(5), INSERTS).flags(&[Flags::DENYOOM]).docs(
        "5.0.0",
        "O(1)",
        "Adds a group that reads on from an id.",
        "key group <id | $> [MKSTREAM] [ENTRIESREAD entries-read]",
    ),
    subcommand("createconsumer", create_consumer, Exactly(5), INSERTS)
        .flags(&[Flags::DENYOOM])
        .docs("6.2.0", "O(1)", "Adds a consumer to a group.", "key group consumer"),
    subcommand("delconsumer", delete_consumer, Exactly(5), DELETES).docs(
        "5.0.0",
        "O(M) for M pending entries",
        "Removes a consumer and what is pending for it.",
        "key group consumer",
    ),
    subcommand("destroy", destroy, Exactly(4), DELETES).docs(
        "5.0.0",
        "O(M) for M pending entries",
        "Removes a group.",
        "key group",
    ),
    subcommand("setid", set_id, AtLeast(5), UPDATES).docs(
        "5.0.0",
        "O(1)",
        "Moves a group to another id.",
        "key group <id | $> [ENTRIESREAD entries-read]",
    ),
    Spec::help(Group::Stream, "5.0.0"),
];

const fn subcommand(
    name: &'static str,
    handler: Handler,
    arity: Arity,
    keys: &'static [KeySpec],
) -> Spec {
    Spec::new(name, Group::Stream, handler).arity(arity).flags(&[Flags::WRITE]).keys(keys)
}

fn existing<'e>(entry: &'e mut Entry<'_>) -> Result<&'e mut Stream> {
    const MISSING: Error = Error::new(
        "ERR The XGROUP subcommand requires the key to exist. Note that for CREATE you may want \
         to use the MKSTREAM option to create an empty stream automatically.",
    );
    Ok(entry.get_mut::<Stream>()?.ok_or(MISSING)?.stream)
}

/// Edits the group that the next two arguments name.
fn edit_group(
    cx: &mut Ctx<'_>,
    mut args: Args<'_>,
    edit: impl FnOnce(&mut stream::Group, &Entries, &mut Reply) -> Result<Change>,
) -> Result {
    let (key, name) = (args.bytes()?, args.bytes()?);
    cx.db.edit(key, |entry| {
        let change = existing(entry)?.edit_group(name, |group, all| edit(group, all, cx.reply));
        Ok(change.ok_or_else(|| no_group(key, name))??.keep_watchers())
    })
}

struct Options {
    creates_stream: bool,
    entries_read: Option<u64>,
}

impl Options {
    fn parse(mut args: Args<'_>, may_create: bool) -> Result<Self> {
        let mut options = Self { creates_stream: false, entries_read: None };
        args.several(3)?;
        while let Some(word) = args.keyword() {
            match word.upper() {
                b"MKSTREAM" if may_create => options.creates_stream = true,
                b"ENTRIESREAD" if !args.is_empty() => match args.int()? {
                    ..-1 => {
                        return Err(Error::new("ERR value for ENTRIESREAD must be positive or -1"));
                    }
                    read => options.entries_read = read.try_into().ok(),
                },
                _ => return Err(args.subcommand_error()),
            }
        }
        Ok(options)
    }

    fn entries_read(&self, entries: &Entries) -> Option<u64> {
        self.entries_read.map(|read| read.min(entries.counters.entries_added))
    }
}

fn create(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let options = Options::parse(args, true)?;
    let (key, name, id) = (args.bytes()?, args.bytes()?, args.bytes()?);
    cx.db.edit(key, |entry| {
        let existed = entry.exists();
        if options.creates_stream {
            entry.get_or_create::<Stream>()?;
        }
        let stream = existing(entry)?;
        if args.len() > 3 {
            return Err(args.subcommand_error());
        }
        let id = if id == b"$" { stream.entries.counters.last_id } else { ids::exact(id)? };
        if !stream.add_group(name, stream::Group::new(id, options.entries_read(&stream.entries))) {
            return Err(Error::new("BUSYGROUP Consumer Group name already exists"));
        }
        cx.reply.ok();
        Ok(if existed { Change::event(CREATE).keep_watchers() } else { Change::event(CREATE) })
    })
}

fn set_id(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let options = Options::parse(args, false)?;
    edit_group(cx, args, |group, entries, reply| {
        group.last_id = match *args.rest() {
            [_, _, b"$"] | [_, _, b"$", _, _] => entries.counters.last_id,
            [_, _, id] | [_, _, id, _, _] => ids::bound(id, 0)?,
            _ => return Err(args.subcommand_error()),
        };
        group.entries_read = options.entries_read(entries);
        reply.ok();
        Ok(Change::event(SET_ID))
    })
}

fn destroy(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    cx.db.edit(args.bytes()?, |entry| {
        let removed = existing(entry)?.remove_group(args.bytes()?);
        cx.reply.flag(removed);
        Ok(Change::when(removed, DESTROY).keep_watchers())
    })
}

fn create_consumer(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let now = cx.db.now();
    edit_group(cx, args, |group, _, reply| {
        let created = group.add_consumer(args.rest()[2], now, -1);
        reply.flag(created);
        Ok(Change::when(created, CREATE_CONSUMER))
    })
}

fn delete_consumer(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    edit_group(cx, args, |group, _, reply| {
        let pending = group.remove_consumer(args.rest()[2]);
        reply.count(pending.unwrap_or(0));
        Ok(Change::when(pending.is_some(), DELETE_CONSUMER))
    })
}
