//! Commands for a database as a whole.

use keelkv_engine::Origin;
use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;

use super::generic;
use crate::scan;

pub const COMMANDS: &[Spec] = &[KEYS, SCAN, RANDOMKEY, DBSIZE, FLUSHDB, FLUSHALL, SWAPDB];

const KEYS: Spec = generic("keys", keys)
    .arity(Exactly(2))
    .flags(&[Flags::READONLY])
    .categories(&[Category::DANGEROUS])
    .scope(Scope::Keyspace)
    .tips(&["request_policy:all_shards", "nondeterministic_output_order"])
    .docs(
        "1.0.0",
        "O(N) in the database's keys",
        "Lists the keys that match a pattern.",
        "pattern",
    );

fn keys(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let options = scan::Options::matching(args.bytes()?);
    let (start, mut count) = (cx.reply.begin(), 0);
    cx.db.scan_slots(options.slots(), 0, usize::MAX, |item| {
        if options.matches(item.key()) {
            cx.reply.bulk(item.key());
            count += 1;
        }
    });
    cx.reply.finish(start, |reply| reply.array(count));
    Ok(())
}

const SCAN: Spec = generic("scan", scan_keys)
    .arity(AtLeast(2))
    .flags(&[Flags::READONLY])
    .scope(Scope::Keyspace)
    .tips(&["nondeterministic_output", "request_policy:special", "response_policy:special"])
    .docs(
        "2.8.0",
        "O(N) in the count",
        "Lists the database's keys, some at a time.",
        "cursor [MATCH pattern] [COUNT count] [TYPE type]",
    );

fn scan_keys(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (cursor, options) = (scan::cursor(&mut args)?, scan::Options::parse(args, Group::Generic)?);
    scan::reply(cx.reply, |page| {
        cx.db.scan_slots(options.slots(), cursor, options.count, |item| {
            if options.wants(item) {
                page.push(item.key());
            }
        })
    });
    Ok(())
}

const RANDOMKEY: Spec = generic("randomkey", randomkey)
    .arity(Exactly(1))
    .flags(&[Flags::READONLY])
    .scope(Scope::Keyspace)
    .tips(&["request_policy:all_shards", "response_policy:special", "nondeterministic_output"])
    .docs("1.0.0", "O(1)", "Names a key at random.", "");

fn randomkey(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.reply.bulk_or_null(cx.db.random_key());
    Ok(())
}

const fn server(name: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::Server, handler).categories(&[Category::KEYSPACE])
}

const DBSIZE: Spec = server("dbsize", dbsize)
    .arity(Exactly(1))
    .flags(&[Flags::READONLY, Flags::FAST])
    .tips(&["request_policy:all_shards", "response_policy:agg_sum"])
    .docs("1.0.0", "O(1)", "Counts the database's keys.", "");

fn dbsize(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let count = cx.db.count_visible_keys(cx.is_nested())?;
    cx.reply.int(count);
    Ok(())
}

const fn flush(name: &'static str, handler: Handler, summary: &'static str) -> Spec {
    server(name, handler)
        .flags(&[Flags::WRITE])
        .categories(&[Category::DANGEROUS])
        .scope(Scope::Keyspace)
        .tips(&["request_policy:all_shards", "response_policy:all_succeeded"])
        .docs("1.0.0", "O(N) in the keys deleted", summary, "[ASYNC | SYNC]")
}

const FLUSHDB: Spec = flush("flushdb", flushdb, "Deletes every key of the selected database.");

fn flushdb(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    cx.db.flush(cx.db.id(), waits_for_memory(args)?);
    cx.reply.ok();
    Ok(())
}

const FLUSHALL: Spec = flush("flushall", flushall, "Deletes every key of every database.");

fn flushall(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let wait = waits_for_memory(args)?;
    (0..cx.engine.databases()).for_each(|id| cx.db.flush(id, wait));
    cx.reply.ok();
    Ok(())
}

fn waits_for_memory(mut args: Args<'_>) -> Result<bool> {
    let wait = args.take("SYNC") || !args.take("ASYNC");
    args.finish().map(|()| wait)
}

const SWAPDB: Spec = server("swapdb", swapdb)
    .arity(Exactly(3))
    .flags(&[Flags::WRITE, Flags::FAST])
    .categories(&[Category::DANGEROUS])
    .scope(Scope::Keyspace)
    .docs(
        "4.0.0",
        "O(N) in the keys that are watched or waited for",
        "Swaps two databases' keys.",
        "index1 index2",
    );

fn swapdb(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    if cx.engine.is_cluster() && cx.session.origin == Origin::Client {
        return Err(Error::new("ERR SWAPDB is not allowed in cluster mode"));
    }
    let mut index =
        |error| args.int_in(i32::MIN.into()..=i32::MAX.into()).map_err(|_| Error::new(error));
    let (a, b) = (index("ERR invalid first DB index")?, index("ERR invalid second DB index")?);
    let (a, b) = (cx.database(a)?, cx.database(b)?);
    if a == b {
        cx.db.note_change()
    } else {
        cx.db.swap(a, b)
    }
    cx.reply.ok();
    Ok(())
}
