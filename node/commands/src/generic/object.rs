//! OBJECT: how a key is stored and used.

use keelkv_engine::eviction::Policy;
use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;
use keelkv_types::Item;

use super::generic;

pub const OBJECT: Spec = Spec::container(
    "object",
    Group::Generic,
    &[
        subcommand("encoding", encoding, "2.2.3", "Names the encoding of a key's value."),
        subcommand("freq", freq, "4.0.0", "Gives a key's logarithmic count of uses."),
        subcommand("idletime", idletime, "2.2.3", "Gives the seconds since a key was last used."),
        subcommand("refcount", refcount, "2.2.3", "Counts the references to a value: always one."),
        Spec::help(Group::Generic, "6.2.0").categories(&[Category::KEYSPACE]),
    ],
)
.docs("2.2.3", "Depends on the subcommand", "Tells how keys are stored and used.", "");

const fn subcommand(
    name: &'static str,
    handler: Handler,
    since: &'static str,
    summary: &'static str,
) -> Spec {
    const KEYS: &[KeySpec] = &[KeySpec::at(2, &[KeyFlags::RO])];
    generic(name, handler)
        .arity(Exactly(3))
        .flags(&[Flags::READONLY])
        .keys(KEYS)
        .tips(&["nondeterministic_output"])
        .docs(since, "O(1)", summary, "key")
}

fn describe(
    cx: &mut Ctx<'_>,
    mut args: Args<'_>,
    write: impl FnOnce(&Item, &mut Reply) -> Result,
) -> Result {
    match cx.db.inspect(args.bytes()?) {
        Some(item) => write(item, cx.reply)?,
        None => cx.reply.null(),
    }
    Ok(())
}

fn encoding(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    describe(cx, args, |item, reply| {
        reply.bulk(item.encoding());
        Ok(())
    })
}

fn refcount(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    describe(cx, args, |_, reply| {
        reply.count(1);
        Ok(())
    })
}

fn idletime(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let (now, policy) = (cx.db.now(), cx.db.settings().memory.policy);
    describe(cx, args, |item, reply| {
        if policy.counts_uses() {
            return Err(untracked("is selected, idle time"));
        }
        reply.int(Policy::idle_seconds(item, now).into());
        Ok(())
    })
}

fn freq(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let (now, policy) = (cx.db.now(), cx.db.settings().memory.policy);
    describe(cx, args, |item, reply| {
        if !policy.counts_uses() {
            return Err(untracked("is not selected, access frequency"));
        }
        reply.int(policy.frequency(item, now).into());
        Ok(())
    })
}

fn untracked(what: &str) -> Error {
    Error::from(format!(
        "ERR An LFU maxmemory policy {what} not tracked. Please note that when switching between \
         policies at runtime LRU and LFU data will take some time to adjust."
    ))
}
