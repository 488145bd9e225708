//! MULTI, EXEC and WATCH.

use keelkv_engine::prelude::*;

pub const COMMANDS: &[Spec] = &[MULTI, EXEC, DISCARD, WATCH, UNWATCH];

const CONTROL: &[Flags] =
    &[Flags::NOSCRIPT, Flags::LOADING, Flags::STALE, Flags::FAST, Flags::ALLOW_BUSY];

const MULTI: Spec = Spec::new("multi", Group::Transactions, multi)
    .arity(Exactly(1))
    .flags(CONTROL)
    .flags(&[Flags::UNQUEUED])
    .docs("1.2.0", "O(1)", "Queues the commands that follow, until EXEC.", "");

fn multi(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    if cx.session.in_transaction() {
        return Err(Error::new("ERR MULTI calls can not be nested"));
    }
    cx.begin_transaction();
    cx.reply.ok();
    Ok(())
}

const EXEC: Spec = Spec::new("exec", Group::Transactions, exec)
    .arity(Exactly(1))
    .flags(&[Flags::NOSCRIPT, Flags::LOADING, Flags::STALE, Flags::SKIP_SLOWLOG, Flags::UNQUEUED])
    .docs("1.2.0", "That of the queued commands.", "Runs the queued commands as one.", "");

fn exec(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    if !cx.session.in_transaction() {
        return Err(Error::new("ERR EXEC without MULTI"));
    }
    cx.execute_transaction()
}

const DISCARD: Spec = Spec::new("discard", Group::Transactions, discard)
    .arity(Exactly(1))
    .flags(CONTROL)
    .flags(&[Flags::UNQUEUED])
    .docs("2.0.0", "O(N) in the queued commands", "Drops the queued commands.", "");

fn discard(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    if !cx.session.in_transaction() {
        return Err(Error::new("ERR DISCARD without MULTI"));
    }
    cx.discard_transaction();
    cx.reply.ok();
    Ok(())
}

const WATCH: Spec = Spec::new("watch", Group::Transactions, watch)
    .arity(AtLeast(2))
    .flags(CONTROL)
    .flags(&[Flags::UNQUEUED])
    .keys(&[KeySpec::at(1, &[KeyFlags::RO]).through(-1, 1)])
    .docs("2.2.0", "O(1) a key", "Makes the next EXEC fail if a key changes.", "key [key ...]");

fn watch(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    if cx.session.in_transaction() {
        return Err(Error::new("ERR WATCH inside MULTI is not allowed"));
    }
    args.rest().iter().for_each(|key| cx.watch(key));
    cx.reply.ok();
    Ok(())
}

const UNWATCH: Spec = Spec::new("unwatch", Group::Transactions, unwatch)
    .arity(Exactly(1))
    .flags(CONTROL)
    .docs("2.2.0", "O(1) a key", "Stops watching all keys.", "");

fn unwatch(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.unwatch();
    cx.reply.ok();
    Ok(())
}
