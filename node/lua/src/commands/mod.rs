//! The scripting commands, and what running a script and a function have in common.

mod eval;
mod function;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use eval::COMMANDS as EVAL_COMMANDS;
pub use function::COMMANDS as FUNCTION_COMMANDS;
use keelkv_engine::prelude::*;
use keelkv_engine::{Engine, Footprint};
use keelkv_wire::key_slot;

use crate::flags::ScriptFlags;
use crate::interpreter::{Callback, Machine};
use crate::run::Invocation;
use crate::scripting::Scripting;

type Words<'a> = &'a [&'a [u8]];

const ANY_USE: &[KeySpec] =
    &[KeySpec::counted(2, &[KeyFlags::RW, KeyFlags::ACCESS, KeyFlags::UPDATE])];
const READING: &[KeySpec] = &[KeySpec::counted(2, &[KeyFlags::RO, KeyFlags::ACCESS])];

const ON_ALL_SHARDS: &[&str] = &["request_policy:all_shards", "response_policy:all_succeeded"];

/// A command that runs a script: `NAME what numkeys [key ...] [arg ...]`.
const fn runner(
    name: &'static str,
    handler: keelkv_engine::spec::Handler,
    read_only: bool,
) -> Spec {
    Spec::new(name, Group::Scripting, handler)
        .arity(AtLeast(3))
        .flags(&[Flags::NOSCRIPT, Flags::STALE, Flags::SKIP_MONITOR, Flags::NO_MANDATORY_KEYS])
        .flags(if read_only { &[Flags::READONLY] } else { &[] })
        .keys(if read_only { READING } else { ANY_USE })
        .scope(Scope::KeyspaceIf(may_use_any_key))
}

const fn kill(handler: keelkv_engine::spec::Handler) -> Spec {
    Spec::new("kill", Group::Scripting, handler)
        .arity(Exactly(2))
        .flags(&[Flags::NOSCRIPT, Flags::ALLOW_BUSY])
        .tips(&["request_policy:all_shards", "response_policy:one_succeeded"])
}

fn may_use_any_key(request: Words<'_>, engine: &Engine) -> bool {
    !engine.is_cluster() || request.get(2).is_none_or(|&count| count == b"0")
}

/// Takes the count of keys, and returns the keys and the arguments after them.
#[inline]
fn split_keys<'a>(args: &mut Args<'a>, not_a_count: Error) -> Result<(Words<'a>, Words<'a>)> {
    let count = usize::try_from(args.int_or(not_a_count)?)
        .map_err(|_| Error::new("ERR Number of keys can't be negative"))?;
    (args.rest().split_at_checked(count))
        .ok_or(Error::new("ERR Number of keys can't be greater than number of args"))
}

/// Whether SCRIPT FLUSH or FUNCTION FLUSH has a valid option, or none.
fn is_flush_mode(mut args: Args<'_>) -> bool {
    let _either = args.take("SYNC") || args.take("ASYNC");
    args.is_empty()
}

/// Admits a script, and runs it. `roams` remembers that it has used slots beyond its keys'.
#[inline]
fn invoke(
    cx: &mut Ctx<'_>,
    scripting: &Scripting,
    (machine, callback): (&mut Machine, Callback),
    invocation: &Invocation<'_>,
    roams: &AtomicBool,
) -> Result {
    let Invocation { flags, read_only, keys, request, .. } = *invocation;
    let slot = keys.first().filter(|_| cx.engine.is_cluster()).map(|key| key_slot(key));
    // Two scripts that each lock further slots as they go could wait for each other.
    if roams.load(Relaxed) && !cx.is_nested() {
        cx.db.acquire(&Footprint { whole_keyspace: true, ..Footprint::default() })?;
    }
    cx.admit_script(slot, flags.as_command(read_only))?;
    cx.show_to_monitors(request);
    if flags.contains(ScriptFlags::NO_CLUSTER) && cx.engine.is_cluster() {
        return Err(Error::new("ERR Can not run script on cluster, 'no-cluster' flag is set."));
    }
    if read_only && !flags.intersects(ScriptFlags::NO_WRITES | ScriptFlags::UNDECLARED) {
        return Err(Error::new("ERR Can not execute a script with write flag using *_ro command."));
    }
    let (db, locked) = (cx.db.id(), cx.db.locked_slots());
    let result = machine.run(cx, callback, invocation, &scripting.slow, slot);
    cx.select(db);
    if cx.db.locked_slots() != locked {
        roams.store(true, Relaxed);
    }
    result
}
