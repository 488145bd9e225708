//! Commands that take the lowest or the highest entries, and wait for some if they must.

use keelkv_engine::blocking::{Block, deadline_from_seconds};
use keelkv_engine::prelude::*;
use keelkv_types::zset::Entries;
use keelkv_types::{Kind, UnixMs, ZSet};

use super::event;
use super::output::Listing;
use crate::sequence::MultiPop;

/// How a pop appears in the log. A replica must neither wait nor choose among keys.
#[derive(Clone, Copy, PartialEq)]
enum Logged {
    AsSent,
    AsSingle,
    WithCount,
}

/// Removes up to `count` entries after showing them to `reply`. False if the key is missing.
#[inline]
fn pop(
    cx: &mut Ctx<'_>,
    key: &[u8],
    highest: bool,
    count: usize,
    logged: Logged,
    reply: impl FnOnce(&mut Reply, Entries<'_>),
) -> Result<bool> {
    let mut found = false;
    cx.db.edit(key, |entry| {
        let Some(mut set) = entry.get_mut::<ZSet>()? else { return Ok(Change::NONE) };
        found = true;
        let len = set.view().len();
        let count = count.min(len);
        let ranks = if highest { len - count..len } else { 0..count };
        reply(cx.reply, set.view().range(ranks.clone()));
        set.remove_range(ranks);
        let name: &[u8] = if highest { b"ZPOPMAX" } else { b"ZPOPMIN" };
        match logged {
            Logged::AsSent => {}
            Logged::AsSingle => entry.log(&[name, key]),
            Logged::WithCount => {
                entry.log(&[name, key, itoa::Buffer::new().format(count).as_bytes()])
            }
        }
        Ok(Change::of(count, if highest { event::ZPOPMAX } else { event::ZPOPMIN }))
    })?;
    Ok(found)
}

pub fn zpop<const HIGHEST: bool>(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let key = args.bytes()?;
    let (count, listing) = match args.len() {
        0 => (1, Listing::Flat),
        1 => (args.count_or(0, Error::NOT_POSITIVE)?, Listing::new(cx.reply, true)),
        _ => return Err(Error::SYNTAX),
    };
    let reply =
        |reply: &mut Reply, entries: Entries<'_>| listing.write_range(reply, entries, HIGHEST);
    if !pop(cx, key, HIGHEST, count, Logged::AsSent, reply)? {
        cx.reply.array(0);
    }
    Ok(())
}

pub fn bzpop<const HIGHEST: bool>(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let keys = args.several(args.len() - 1)?;
    let deadline = deadline_from_seconds(args.bytes()?, cx.db.now())?;
    for key in keys {
        let reply = |reply: &mut Reply, entries: Entries<'_>| {
            reply.array(3);
            reply.bulk(key);
            entries.for_each(|entry| Listing::Flat.entry(reply, entry));
        };
        if pop(cx, key, HIGHEST, 1, Logged::AsSingle, reply)? {
            return Ok(());
        }
    }
    wait(cx, args, keys, deadline);
    Ok(())
}

pub fn zmpop(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    if !pop_from_first(cx, &MultiPop::parse(args, parse_end)?)? {
        cx.reply.null_array();
    }
    Ok(())
}

pub fn bzmpop(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let timeout = args.bytes()?;
    let request = MultiPop::parse(args, parse_end)?;
    let deadline = deadline_from_seconds(timeout, cx.db.now())?;
    if !pop_from_first(cx, &request)? {
        wait(cx, args, request.keys, deadline);
    }
    Ok(())
}

/// Whether it is the end with the highest scores.
fn parse_end(args: &mut Args<'_>) -> Result<bool> {
    let highest = args.take("MAX");
    if highest || args.take("MIN") { Ok(highest) } else { Err(Error::SYNTAX) }
}

fn pop_from_first(cx: &mut Ctx<'_>, request: &MultiPop<'_, bool>) -> Result<bool> {
    for key in request.keys {
        let reply = |reply: &mut Reply, entries: Entries<'_>| {
            reply.array(2);
            reply.bulk(key);
            Listing::Pairs.write_range(reply, entries, request.end);
        };
        if pop(cx, key, request.end, request.count, Logged::WithCount, reply)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn wait(cx: &mut Ctx<'_>, args: Args<'_>, keys: &[&[u8]], deadline: Option<UnixMs>) {
    let request = args.all();
    cx.block(Block { keys, kind: Kind::SortedSet, wake_on_loss: false, deadline, request });
}
