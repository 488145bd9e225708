//! Commands for keys of any type.

pub mod databases;
pub mod expire;
pub mod moves;
mod object;
pub mod sort;

use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;
use keelkv_engine::{Db, WINDOW};

pub const COMMANDS: &[Spec] = &[DEL, UNLINK, EXISTS, TOUCH, TYPE, object::OBJECT];

const SUMMED_OVER_SHARDS: &[&str] = &["request_policy:multi_shard", "response_policy:agg_sum"];
const REMOVES_KEYS: &[KeySpec] =
    &[KeySpec::at(1, &[KeyFlags::RM, KeyFlags::DELETE]).through(-1, 1)];
const LOOKS_AT_KEYS: &[KeySpec] = &[KeySpec::at(1, &[KeyFlags::RO]).through(-1, 1)];

const fn generic(name: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::Generic, handler).categories(&[Category::KEYSPACE])
}

const DEL: Spec = generic("del", del)
    .arity(AtLeast(2))
    .flags(&[Flags::WRITE])
    .keys(REMOVES_KEYS)
    .tips(SUMMED_OVER_SHARDS)
    .docs("1.0.0", "O(N) in the keys given", "Deletes keys.", "key [key ...]");

const UNLINK: Spec = generic("unlink", del)
    .arity(AtLeast(2))
    .flags(&[Flags::WRITE, Flags::FAST])
    .keys(REMOVES_KEYS)
    .tips(SUMMED_OVER_SHARDS)
    .docs(
        "4.0.0",
        "O(N) in the keys given",
        "Deletes keys, as DEL does: both free large values in the background.",
        "key [key ...]",
    );

fn del(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    count_keys(cx, args, |db, key| db.delete(key))
}

const EXISTS: Spec = generic("exists", exists)
    .arity(AtLeast(2))
    .flags(&[Flags::READONLY, Flags::FAST])
    .keys(LOOKS_AT_KEYS)
    .tips(SUMMED_OVER_SHARDS)
    .docs("1.0.0", "O(N) in the keys given", "Counts the given keys that exist.", "key [key ...]");

fn exists(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    count_keys(cx, args, |db, key| db.inspect(key).is_some())
}

const TOUCH: Spec = generic("touch", touch)
    .arity(AtLeast(2))
    .flags(&[Flags::READONLY, Flags::FAST])
    .keys(LOOKS_AT_KEYS)
    .tips(SUMMED_OVER_SHARDS)
    .docs("3.2.1", "O(N) in the keys given", "Marks keys as just used.", "key [key ...]");

fn touch(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    count_keys(cx, args, |db, key| db.read_item(key).is_some())
}

#[inline]
fn count_keys(
    cx: &mut Ctx<'_>,
    args: Args<'_>,
    mut counts: impl FnMut(&mut Db<'_>, &[u8]) -> bool,
) -> Result {
    let mut count = 0;
    for keys in args.rest().chunks(WINDOW) {
        // The batch has prefetched the first key.
        if keys.len() > 1 {
            cx.db.prefetch(keys.iter().copied());
        }
        count += keys.iter().filter(|key| counts(&mut cx.db, key)).count();
    }
    cx.reply.count(count);
    Ok(())
}

const TYPE: Spec = generic("type", type_of)
    .arity(Exactly(2))
    .flags(&[Flags::READONLY, Flags::FAST])
    .keys(&[KeySpec::at(1, &[KeyFlags::RO])])
    .docs("1.0.0", "O(1)", "Names the type of a key's value.", "key");

fn type_of(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    cx.reply.status(cx.db.inspect(args.bytes()?).map_or("none", |item| item.kind().name()));
    Ok(())
}
