//! EVAL, EVALSHA and SCRIPT.

use std::sync::Arc;

use keelkv_engine::Engine;
use keelkv_engine::prelude::*;

use super::{Words, invoke, is_flush_mode, kill, runner, split_keys};
use crate::flags::ScriptFlags;
use crate::interpreter::{Callback, Interpreter};
use crate::run::Invocation;
use crate::scripting::Scripting;
use crate::scripts::{Digest, Script, digest, parse_digest};
use crate::slow::Kind;

pub const COMMANDS: &[Spec] = &[EVAL, EVAL_RO, EVALSHA, EVALSHA_RO, SCRIPT];

const NO_SCRIPT: Error = Error::new("NOSCRIPT No matching script. Please use EVAL.");
const DEPENDS: &str = "Depends on the script.";
const BY_SOURCE: &str = "script numkeys [key [key ...]] [arg [arg ...]]";
const BY_DIGEST: &str = "sha1 numkeys [key [key ...]] [arg [arg ...]]";

const EVAL: Spec = runner("eval", |cx, args| eval(cx, args, false), false)
    .script_flags(|request, _| for_transaction(ScriptFlags::of_script(request[1]).ok()))
    .docs("2.6.0", DEPENDS, "Runs a Lua script.", BY_SOURCE);

const EVAL_RO: Spec = runner("eval_ro", |cx, args| eval(cx, args, true), true).docs(
    "7.0.0",
    DEPENDS,
    "Runs a Lua script that may not write.",
    BY_SOURCE,
);

const EVALSHA: Spec = runner("evalsha", |cx, args| evalsha(cx, args, false), false)
    .script_flags(flags_by_digest)
    .docs("2.6.0", DEPENDS, "Runs a cached script.", BY_DIGEST);

const EVALSHA_RO: Spec = runner("evalsha_ro", |cx, args| evalsha(cx, args, true), true).docs(
    "7.0.0",
    DEPENDS,
    "Runs a cached script that may not write.",
    BY_DIGEST,
);

fn flags_by_digest(request: Words<'_>, engine: &Engine) -> Flags {
    let script =
        parse_digest(request[1]).and_then(|digest| Scripting::of(engine).scripts.get(&digest));
    for_transaction(script.map(|script| script.flags))
}

/// A script that is unknown now may be loaded by the time that its transaction runs.
pub(super) fn for_transaction(flags: Option<ScriptFlags>) -> Flags {
    flags.unwrap_or(ScriptFlags::UNDECLARED).as_command(false)
}

fn eval(cx: &mut Ctx<'_>, mut args: Args<'_>, read_only: bool) -> Result {
    let source = args.bytes()?;
    run(cx, args, &digest(source), Some(source), read_only)
}

fn evalsha(cx: &mut Ctx<'_>, mut args: Args<'_>, read_only: bool) -> Result {
    let digest = parse_digest(args.bytes()?).ok_or(NO_SCRIPT)?;
    run(cx, args, &digest, None, read_only)
}

#[inline]
fn run(
    cx: &mut Ctx<'_>,
    mut args: Args<'_>,
    digest: &Digest,
    source: Option<&[u8]>,
    read_only: bool,
) -> Result {
    let (keys, arguments) = split_keys(&mut args, Error::NOT_INTEGER)?;
    let (scripting, request) = (Scripting::of(cx.engine), args.all());
    scripting.for_scripts.with(|interpreter| {
        let fresh;
        let (script, callback) = match interpreter.compiled.script(digest) {
            Some(known) => known,
            None => {
                fresh = compile(cx, interpreter, digest, source, true)?;
                (&*fresh.0, fresh.1)
            }
        };
        scripting.scripts.touch(script);
        let (kind, name, flags) = (Kind::Script, &digest[..], script.flags);
        let invocation = Invocation { kind, name, flags, read_only, request, keys, arguments };
        invoke(cx, scripting, (&mut interpreter.machine, callback), &invocation, &script.roams)
    })
}

/// Compiles a script that is in the cache, or else adds the one whose source is given.
#[cold]
fn compile(
    cx: &Ctx<'_>,
    interpreter: &mut Interpreter,
    digest: &Digest,
    source: Option<&[u8]>,
    is_evictable: bool,
) -> Result<(Arc<Script>, Callback)> {
    let (scripts, limit) = (&Scripting::of(cx.engine).scripts, cx.db.settings().lua_memory_limit);
    if let Some(script) = scripts.get(digest) {
        return interpreter.compile(script, limit, |script| script);
    }
    interpreter.compile(Script::new(*digest, source.ok_or(NO_SCRIPT)?)?, limit, |script| {
        let (script, evicted) = scripts.add(script, is_evictable);
        cx.engine.stats.local().evicted_scripts.add(evicted.into());
        script
    })
}

const SCRIPT: Spec = Spec::container(
    "script",
    Group::Scripting,
    &[DEBUG, EXISTS, FLUSH, KILL, LOAD, Spec::help(Group::Scripting, "5.0.0")],
)
.docs("2.6.0", "Depends on the subcommand.", "Manages cached scripts.", "");

const ON_ALL_NODES: &[&str] = &["request_policy:all_nodes", "response_policy:all_succeeded"];

const LOAD: Spec = Spec::new("load", Group::Scripting, load)
    .arity(Exactly(3))
    .flags(&[Flags::NOSCRIPT, Flags::STALE])
    .tips(ON_ALL_NODES)
    .docs("2.6.0", "O(N) in the script's length", "Caches a script, and gives its hash.", "script");

fn load(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (scripting, source) = (Scripting::of(cx.engine), args.bytes()?);
    let digest = digest(source);
    scripting.scripts.pin(&digest);
    if scripting.scripts.get(&digest).is_none() {
        let pool = &scripting.for_scripts;
        pool.with(|interpreter| compile(cx, interpreter, &digest, Some(source), false))?;
    }
    cx.reply.bulk(digest);
    Ok(())
}

const EXISTS: Spec = Spec::new("exists", Group::Scripting, exists)
    .arity(AtLeast(3))
    .flags(&[Flags::NOSCRIPT])
    .tips(&["request_policy:all_shards", "response_policy:agg_logical_and"])
    .docs("2.6.0", "O(N) in the hashes", "Tells which scripts are cached.", "sha1 [sha1 ...]");

fn exists(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let scripts = &Scripting::of(cx.engine).scripts;
    cx.reply.array(args.len());
    for text in args.rest() {
        cx.reply.flag(parse_digest(text).is_some_and(|digest| scripts.get(&digest).is_some()));
    }
    Ok(())
}

const FLUSH: Spec = Spec::new("flush", Group::Scripting, flush)
    .arity(AtLeast(2))
    .flags(&[Flags::NOSCRIPT])
    .tips(ON_ALL_NODES)
    .docs("2.6.0", "O(N) in the scripts", "Empties the cache of scripts.", "[ASYNC | SYNC]");

fn flush(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    if !is_flush_mode(args) {
        return Err(Error::new("ERR SCRIPT FLUSH only support SYNC|ASYNC option"));
    }
    let scripting = Scripting::of(cx.engine);
    scripting.scripts.clear();
    scripting.for_scripts.release();
    cx.reply.ok();
    Ok(())
}

const KILL: Spec = kill(|cx, _| {
    Scripting::of(cx.engine).slow.kill(cx.engine, Kind::Script).map(|()| cx.reply.ok())
})
.docs("2.6.0", "O(1)", "Ends a slow script that has not written.", "");

const DEBUG: Spec = Spec::new("debug", Group::Scripting, debug)
    .arity(Exactly(3))
    .flags(&[Flags::NOSCRIPT])
    .docs("3.2.0", "O(1)", "Takes only NO, since there is no debugger.", "<YES | SYNC | NO>");

fn debug(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    if args.take("YES") || args.take("SYNC") {
        return Err(Error::new("ERR This server has no Lua debugger"));
    }
    if !args.take("NO") {
        return Err(Error::new("ERR Use SCRIPT DEBUG YES/SYNC/NO"));
    }
    cx.reply.ok();
    Ok(())
}
