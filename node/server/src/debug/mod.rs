//! DEBUG: tools for tests, which `enable-debug-command` has to allow.

mod digest;
mod samples;

use std::thread;
use std::time::Duration;

use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;

use crate::Node;
use crate::config::Access;

pub(crate) const COMMANDS: &[Spec] = &[Spec::new("debug", Group::Server, debug)
    .arity(AtLeast(2))
    .flags(&[Flags::ADMIN, Flags::NOSCRIPT, Flags::LOADING, Flags::STALE])
    .scope(Scope::Keyspace)
    .docs(
        "1.0.0",
        "Depends on the subcommand.",
        "Offers tools for tests.",
        "subcommand [arg ...]",
    )];

/// Clients and ACL rules know DEBUG as one command, so these are not in the command table.
/// Each runs with the whole keyspace to itself.
const TOOLS: &[Spec] = &[
    tool("digest", digest::all, "Hashes all the data.", "").arity(Exactly(2)),
    tool("digest-value", digest::values, "Hashes the values of keys.", "[key ...]"),
    tool("error", samples::error, "Answers with an error.", "text").arity(Exactly(3)),
    tool("help", help, "Lists the subcommands.", "").arity(Exactly(2)),
    tool("loadaof", crate::persistence::load_aof, "Loads the AOF again.", "").arity(Exactly(2)),
    tool("reload", crate::persistence::reload, "Saves a dump and loads it.", "[NOSAVE]"),
    tool("log", log, "Writes a line to the log.", "message").arity(Exactly(3)),
    tool("populate", samples::populate, "Creates numbered keys.", "count [prefix] [size]")
        .arity(AtLeast(3)),
    tool("protocol", samples::protocol, "Answers with an example of a type of reply.", "type")
        .arity(Exactly(3)),
    tool(
        "set-active-expire",
        set_active_expire,
        "Starts or stops the search for expired keys.",
        "<0 | 1>",
    )
    .arity(Exactly(3)),
    tool("sleep", sleep, "Holds up all commands.", "seconds").arity(Exactly(3)),
];

const fn tool(
    name: &'static str,
    handler: Handler,
    summary: &'static str,
    syntax: &'static str,
) -> Spec {
    Spec::new(name, Group::Server, handler).docs("", "", summary, syntax)
}

fn debug(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let peer = crate::security::peer_address(&cx.session.client.endpoints);
    let allowed = match Node::of(cx).config().enable_debug_command {
        Access::Nobody => false,
        Access::Local => peer.is_none_or(|peer| peer.is_loopback()),
        Access::Everyone => true,
    };
    if !allowed {
        return Err(Error::new(
            "ERR DEBUG command not allowed. If the enable-debug-command option is set to \"local\", \
             you can run it from a local connection, otherwise you need to set this option in the \
             configuration file, and then restart the server.",
        ));
    }
    let words = args.all().len();
    match TOOLS.iter().find(|tool| args.take(tool.name)) {
        Some(tool) if tool.arity.allows(words) => (tool.handler)(cx, args),
        _ => Err(args.subcommand_error()),
    }
}

fn help(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    keelkv_engine::spec::write_help(cx.reply, "debug", TOOLS);
    Ok(())
}

fn log(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    tracing::warn!("DEBUG LOG: {}", args.bytes()?.escape_ascii());
    cx.reply.ok();
    Ok(())
}

fn set_active_expire(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    cx.engine.set_active_expiry(args.int()? != 0);
    cx.reply.ok();
    Ok(())
}

fn sleep(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    thread::sleep(Duration::try_from_secs_f64(args.float()?).unwrap_or_default());
    cx.reply.ok();
    Ok(())
}
