//! Giving a value another key or database.

use keelkv_engine::prelude::*;
use keelkv_engine::{Db, DbId};
use keelkv_types::Item;

use super::generic;
use crate::string::UPDATES_KEY;

pub const COMMANDS: &[Spec] = &[RENAME, RENAMENX, MOVE, COPY];

const RENAME_FROM: &Event = &Event::new(Class::GENERIC, "rename_from");
const RENAME_TO: &Event = &Event::new(Class::GENERIC, "rename_to");
const MOVE_FROM: &Event = &Event::new(Class::GENERIC, "move_from");
const MOVE_TO: &Event = &Event::new(Class::GENERIC, "move_to");
const COPY_TO: &Event = &Event::new(Class::GENERIC, "copy_to");

const SAME_OBJECT: Error = Error::new("ERR source and destination objects are the same");
const SOURCE: KeySpec = KeySpec::at(1, &[KeyFlags::RW, KeyFlags::ACCESS, KeyFlags::DELETE]);

const RENAME: Spec = generic("rename", rename)
    .arity(Exactly(3))
    .flags(&[Flags::WRITE])
    .keys(&[SOURCE, KeySpec::at(2, &[KeyFlags::OW, KeyFlags::UPDATE])])
    .docs("1.0.0", "O(1)", "Renames a key, replacing any with the new name.", "key newkey");

fn rename(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (from, to) = (args.bytes()?, args.bytes()?);
    cx.db.peek(from).ok_or(Error::NO_SUCH_KEY)?;
    cx.reply.ok();
    if from == to { Ok(()) } else { rename_key(&mut cx.db, from, to) }
}

const RENAMENX: Spec = generic("renamenx", renamenx)
    .arity(Exactly(3))
    .flags(&[Flags::WRITE, Flags::FAST])
    .keys(&[SOURCE, KeySpec::at(2, &[KeyFlags::OW, KeyFlags::INSERT])])
    .docs("1.0.0", "O(1)", "Renames a key if the new name is free.", "key newkey");

fn renamenx(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (from, to) = (args.bytes()?, args.bytes()?);
    cx.db.peek(from).ok_or(Error::NO_SUCH_KEY)?;
    let is_free = cx.db.peek(to).is_none();
    cx.reply.flag(is_free);
    if is_free { rename_key(&mut cx.db, from, to) } else { Ok(()) }
}

fn rename_key(db: &mut Db<'_>, from: &[u8], to: &[u8]) -> Result {
    let item = take(db, from)?;
    place(db, to, item, |db| {
        db.notify(RENAME_FROM, from);
        db.notify(RENAME_TO, to);
    })
}

const MOVE: Spec = generic("move", move_key)
    .arity(Exactly(3))
    .flags(&[Flags::WRITE, Flags::FAST])
    .keys(UPDATES_KEY)
    .docs("1.0.0", "O(1)", "Moves a key to a database that lacks it.", "key db");

fn move_key(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    if cx.engine.lacks_databases() {
        return Err(Error::new("ERR MOVE is not allowed in cluster mode"));
    }
    let key = args.bytes()?;
    let (from, to) = (cx.db.id(), cx.database(args.int_in(i32::MIN.into()..=i32::MAX.into())?)?);
    if from == to {
        return Err(SAME_OBJECT);
    }
    let moves = cx.db.peek(key).is_some() && is_free(&mut cx.db, to, key);
    cx.reply.flag(moves);
    if !moves {
        return Ok(());
    }
    let item = take(&mut cx.db, key)?;
    cx.db.with_database(to, |db| {
        place(db, key, item, |db| {
            db.with_database(from, |db| db.notify(MOVE_FROM, key));
            db.notify(MOVE_TO, key);
        })
    })
}

const COPY: Spec = generic("copy", copy)
    .arity(AtLeast(3))
    .flags(&[Flags::WRITE, Flags::DENYOOM])
    .keys(&[
        KeySpec::at(1, &[KeyFlags::RO, KeyFlags::ACCESS]),
        KeySpec::at(2, &[KeyFlags::OW, KeyFlags::UPDATE]),
    ])
    .docs(
        "6.2.0",
        "O(N) in the value's size",
        "Copies a value and its deadline to another key.",
        "source destination [DB destination-db] [REPLACE]",
    );

fn copy(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (from, to) = (args.bytes()?, args.bytes()?);
    let (mut target, mut replace) = (i64::from(cx.db.id()), false);
    while let Some(word) = args.keyword() {
        match word.upper() {
            b"REPLACE" => replace = true,
            b"DB" => {
                target = args.int_in(i32::MIN.into()..=i32::MAX.into())?;
                cx.database(target)?;
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    let target = cx.database(target)?;
    if (target, to) == (cx.db.id(), from) {
        return Err(SAME_OBJECT);
    }
    let copies = cx.db.read_item(from).is_some() && (replace || is_free(&mut cx.db, target, to));
    cx.reply.flag(copies);
    let Some(item) = cx.db.peek(from).filter(|_| copies).cloned() else { return Ok(()) };
    cx.db.with_database(target, |db| place(db, to, item, |db| db.notify(COPY_TO, to)))
}

fn is_free(db: &mut Db<'_>, id: DbId, key: &[u8]) -> bool {
    db.with_database(id, |db| db.peek(key).is_none())
}

fn take(db: &mut Db<'_>, key: &[u8]) -> Result<Item> {
    let mut item = None;
    db.edit(key, |entry| {
        item = entry.take();
        Ok(Change::SILENT.uncounted())
    })?;
    item.ok_or(Error::NO_SUCH_KEY)
}

/// Redis reports the key as new, then the command's own events, and then what was overwritten.
fn place(db: &mut Db<'_>, key: &[u8], item: Item, notify: impl FnOnce(&mut Db<'_>)) -> Result {
    let (old_kind, kind) = (db.peek(key).map(Item::kind), item.kind());
    if old_kind.is_some() {
        db.edit(key, |entry| {
            entry.delete();
            Ok(Change::SILENT.uncounted())
        })?;
    }
    db.edit(key, |entry| {
        entry.put(item);
        Ok(Change::SILENT)
    })?;
    notify(db);
    if let Some(old_kind) = old_kind {
        db.notify(Event::OVERWRITTEN, key);
        if old_kind != kind {
            db.notify(Event::TYPE_CHANGED, key);
        }
    }
    Ok(())
}
