//! FCALL and FUNCTION.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::Guard;
use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;
use keelkv_engine::{Engine, Origin};
use keelkv_persist::dump::{PayloadError, libraries_payload, read_libraries};
use keelkv_persist::rdb::Fault;
use keelkv_types::glob::Pattern;

use super::eval::for_transaction;
use super::{ON_ALL_SHARDS, Words, invoke, is_flush_mode, kill, runner, split_keys};
use crate::library::{Catalog, Library};
use crate::run::Invocation;
use crate::scripting::{LoadLimits, Scripting};
use crate::slow::Kind;

pub const COMMANDS: &[Spec] = &[FCALL, FCALL_RO, FUNCTION];

const LOAD_TIMEOUT: Duration = Duration::from_millis(500);
const SYNTAX: &str = "function numkeys [key [key ...]] [arg [arg ...]]";

const FCALL: Spec = runner("fcall", |cx, args| fcall(cx, args, false), false)
    .script_flags(flags_by_name)
    .docs("7.0.0", "Depends on the function.", "Runs a function.", SYNTAX);

const FCALL_RO: Spec = runner("fcall_ro", |cx, args| fcall(cx, args, true), true).docs(
    "7.0.0",
    "Depends on the function.",
    "Runs a function that does not write.",
    SYNTAX,
);

fn flags_by_name(request: Words<'_>, engine: &Engine) -> Flags {
    let catalog = Scripting::of(engine).catalog.load();
    for_transaction(catalog.function(request[1]).map(|function| function.signature().flags))
}

/// The libraries, for a reply that may show something of them, if only that one is missing.
#[inline]
fn read_catalog(cx: &mut Ctx<'_>, scripting: &Scripting) -> Result<Guard<Arc<Catalog>>> {
    cx.db.note_global_read()?;
    Ok(scripting.catalog.load())
}

fn fcall(cx: &mut Ctx<'_>, mut args: Args<'_>, read_only: bool) -> Result {
    let scripting = Scripting::of(cx.engine);
    let catalog = read_catalog(cx, scripting)?;
    let function = catalog.function(args.bytes()?).ok_or(Error::new("ERR Function not found"))?;
    let (keys, arguments) = split_keys(&mut args, Error::new("ERR Bad number of keys provided"))?;
    let (signature, request) = (function.signature(), args.all());
    let (kind, name, flags) = (Kind::Function, &signature.name[..], signature.flags);
    let invocation = Invocation { kind, name, flags, read_only, request, keys, arguments };
    scripting.for_functions.with(|interpreter| {
        let callback = interpreter.callback(function, cx.db.settings().lua_memory_limit)?;
        invoke(cx, scripting, (&mut interpreter.machine, callback), &invocation, &function.roams)
    })
}

const FUNCTION: Spec = Spec::container(
    "function",
    Group::Scripting,
    &[DELETE, DUMP, FLUSH, KILL, LIST, LOAD, RESTORE, STATS, Spec::help(Group::Scripting, "7.0.0")],
)
.docs("7.0.0", "Depends on the subcommand.", "Manages libraries of functions.", "");

/// It takes the whole keyspace, which gives it a place in the log among all other writes.
const fn change(name: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::Scripting, handler)
        .flags(&[Flags::WRITE, Flags::NOSCRIPT])
        .scope(Scope::Keyspace)
        .tips(ON_ALL_SHARDS)
}

fn limits(cx: &Ctx<'_>) -> LoadLimits {
    match cx.session.origin {
        Origin::Log => LoadLimits::ACCEPTED,
        _ => LoadLimits { timeout: LOAD_TIMEOUT, memory_bytes: cx.db.settings().lua_memory_limit },
    }
}

/// Changes a copy of the catalog, which takes its place if that works.
fn edit<T>(
    cx: &mut Ctx<'_>,
    change: impl FnOnce(&Scripting, &mut Catalog) -> Result<T>,
) -> Result<T> {
    let scripting = Scripting::of(cx.engine);
    let mut catalog = Catalog::clone(&*read_catalog(cx, scripting)?);
    let result = change(scripting, &mut catalog)?;
    scripting.set_catalog(catalog);
    cx.db.note_global_change();
    Ok(result)
}

const LOAD: Spec = change("load", load).arity(AtLeast(3)).flags(&[Flags::DENYOOM]).docs(
    "7.0.0",
    "O(N) in the library's length",
    "Adds a library, and gives its name.",
    "[REPLACE] function-code",
);

fn load(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let (source, options) = args.rest().split_last().ok_or(Error::SYNTAX)?;
    if let Some(unknown) = options.iter().find(|option| !option.eq_ignore_ascii_case(b"replace")) {
        return Err(Error::join(&[b"ERR Unknown option given: ", unknown]));
    }
    let (replace, limits) = (!options.is_empty(), limits(cx));
    let name =
        edit(cx, |scripting, catalog| scripting.load_into(catalog, source, replace, limits))?;
    cx.reply.bulk(name);
    Ok(())
}

const DELETE: Spec = change("delete", delete).arity(Exactly(3)).docs(
    "7.0.0",
    "O(N) in the functions",
    "Removes a library.",
    "library-name",
);

fn delete(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let name = args.bytes()?;
    edit(cx, |_, catalog| {
        catalog.remove(name).then_some(()).ok_or(Error::new("ERR Library not found"))
    })?;
    cx.reply.ok();
    Ok(())
}

const FLUSH: Spec = change("flush", flush).arity(AtLeast(2)).docs(
    "7.0.0",
    "O(N) in the functions",
    "Removes all libraries.",
    "[ASYNC | SYNC]",
);

fn flush(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    if args.len() > 1 {
        return Err(args.subcommand_error());
    }
    if !is_flush_mode(args) {
        return Err(Error::new("ERR FUNCTION FLUSH only supports SYNC|ASYNC option"));
    }
    edit(cx, |_, catalog| Ok(std::mem::take(catalog)))?;
    cx.reply.ok();
    Ok(())
}

const DUMP: Spec = Spec::new("dump", Group::Scripting, dump)
    .arity(Exactly(2))
    .flags(&[Flags::NOSCRIPT])
    .docs("7.0.0", "O(N) in the libraries' length", "Gives all libraries as one payload.", "");

fn dump(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let catalog = read_catalog(cx, Scripting::of(cx.engine))?;
    cx.reply.bulk(libraries_payload(catalog.sources()));
    Ok(())
}

const RESTORE: Spec = change("restore", restore).arity(AtLeast(3)).flags(&[Flags::DENYOOM]).docs(
    "7.0.0",
    "O(N) in the payload's length",
    "Adds the libraries in a payload from FUNCTION DUMP.",
    "serialized-value [FLUSH | APPEND | REPLACE]",
);

fn restore(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    if args.len() > 2 {
        return Err(args.subcommand_error());
    }
    let payload = args.bytes()?;
    let (flush, replace) = match args.keyword().as_ref().map(|policy| policy.upper()) {
        None | Some(b"APPEND") => (false, false),
        Some(b"REPLACE") => (false, true),
        Some(b"FLUSH") => (true, false),
        Some(_) => {
            return Err(Error::new(
                "ERR Wrong restore policy given, value should be either FLUSH, APPEND or REPLACE.",
            ));
        }
    };
    let sources = read_libraries(payload).map_err(|error| {
        Error::new(match error {
            PayloadError::Footer => "ERR DUMP payload version or checksum are wrong",
            PayloadError::Content(Fault::UnknownType(_)) => "ERR given type is not a function",
            PayloadError::Content(_) => "ERR can not read data type",
        })
    })?;
    let limits = limits(cx);
    edit(cx, |scripting, catalog| {
        let restored = scripting.load_all(&sources, limits)?;
        if flush {
            *catalog = Catalog::default();
        }
        for name in restored.libraries.keys() {
            if catalog.remove(name) && !replace {
                return Err(Error::join(&[b"ERR Library ", name, b" already exists"]));
            }
        }
        restored.libraries.into_values().try_for_each(|library| catalog.add(library))
    })?;
    cx.reply.ok();
    Ok(())
}

const LIST: Spec = Spec::new("list", Group::Scripting, list)
    .arity(AtLeast(2))
    .flags(&[Flags::NOSCRIPT])
    .tips(&["nondeterministic_output_order"])
    .docs(
        "7.0.0",
        "O(N) in the functions",
        "Describes the libraries and their functions.",
        "[LIBRARYNAME library-name-pattern] [WITHCODE]",
    );

fn list(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (mut pattern, mut with_code) = (None, false);
    while let Some(word) = args.keyword() {
        match word.upper() {
            b"WITHCODE" if !with_code => with_code = true,
            b"LIBRARYNAME" if pattern.is_none() => {
                let missing = Error::new("ERR library name argument was not given");
                pattern = Some(Pattern::ignoring_case(args.optional().ok_or(missing)?));
            }
            _ => return Err(Error::join(&[b"ERR Unknown argument ", word.text])),
        }
    }
    let catalog = read_catalog(cx, Scripting::of(cx.engine))?;
    let is_chosen = |name: &[u8]| pattern.as_ref().is_none_or(|pattern| pattern.matches(name));
    let chosen: Vec<_> =
        catalog.libraries.values().filter(|library| is_chosen(&library.name)).collect();
    cx.reply.array(chosen.len());
    chosen.into_iter().for_each(|library| describe(cx.reply, library, with_code));
    Ok(())
}

fn describe(reply: &mut Reply, library: &Library, with_code: bool) {
    reply.map(3 + usize::from(with_code));
    for word in [&b"library_name"[..], &library.name, b"engine", b"LUA", b"functions"] {
        reply.bulk(word);
    }
    reply.array(library.functions.len());
    for function in &library.functions {
        reply.map(3);
        [&b"name"[..], &function.name, b"description"].iter().for_each(|word| reply.bulk(word));
        reply.bulk_or_null(function.description.as_ref());
        reply.bulk("flags");
        let flags = function.flags.names();
        reply.set(flags.len());
        flags.iter().for_each(|flag| reply.status(flag));
    }
    if with_code {
        reply.bulk("library_code");
        reply.bulk(&library.source);
    }
}

const STATS: Spec = Spec::new("stats", Group::Scripting, stats)
    .arity(Exactly(2))
    .flags(&[Flags::NOSCRIPT, Flags::ALLOW_BUSY])
    .tips(&["nondeterministic_output", "request_policy:all_shards", "response_policy:special"])
    .docs("7.0.0", "O(1)", "Describes a slow function that is running, and counts the others.", "");

fn stats(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let scripting = Scripting::of(cx.engine);
    if scripting.slow.find(Kind::Script).is_some_and(|script| script.is_busy()) {
        return Err(Error::BUSY_SCRIPT);
    }
    let running = scripting.slow.find(Kind::Function);
    // A slow function may hold the gate, and this is the way to learn of it.
    let catalog =
        if running.is_some() { scripting.catalog.load() } else { read_catalog(cx, scripting)? };
    let reply = &mut *cx.reply;
    reply.map(2);
    reply.bulk("running_script");
    match running {
        Some(running) => {
            reply.map(3);
            [&b"name"[..], &running.name, b"command"].iter().for_each(|word| reply.bulk(word));
            reply.bulks(&running.request);
            reply.bulk("duration_ms");
            reply.count(running.started.elapsed().as_millis() as usize);
        }
        None => reply.null(),
    }
    reply.bulk("engines");
    reply.map(1);
    reply.bulk("LUA");
    reply.map(2);
    reply.bulk("libraries_count");
    reply.count(catalog.libraries.len());
    reply.bulk("functions_count");
    reply.count(catalog.function_count());
    Ok(())
}

const KILL: Spec = kill(|cx, _| {
    Scripting::of(cx.engine).slow.kill(cx.engine, Kind::Function).map(|()| cx.reply.ok())
})
.docs("7.0.0", "O(1)", "Ends a slow function that has not written.", "");
