//! Commands that show what the server has been doing.

mod latency;
mod slowlog;

use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;
use keelkv_engine::{Mode, REDIS_VERSION};

pub const COMMANDS: &[Spec] = &[MONITOR, MODULE, LOLWUT, latency::LATENCY, slowlog::SLOWLOG];

const fn admin(name: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::Server, handler).flags(&[Flags::ADMIN, Flags::LOADING, Flags::STALE])
}

const MONITOR: Spec = admin("monitor", monitor).arity(Exactly(1)).flags(&[Flags::NOSCRIPT]).docs(
    "1.0.0",
    "O(1)",
    "Streams every command that the server runs.",
    "",
);

fn monitor(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    if cx.is_nested() {
        return Err(Error::new("ERR MONITOR isn't allowed for DENY BLOCKING client"));
    }
    if !cx.session.mode.contains(Mode::MONITOR) {
        cx.start_monitoring();
        cx.reply.ok();
    }
    Ok(())
}

/// Clients and dashboards ask for the modules to learn which commands they may use.
const MODULE: Spec =
    Spec::container("module", Group::Server, &[MODULE_LIST, Spec::help(Group::Server, "5.0.0")])
        .docs(
            "4.0.0",
            "Depends on the subcommand.",
            "Tells about modules, of which there are none.",
            "",
        );

const MODULE_LIST: Spec = Spec::new("list", Group::Server, list_modules)
    .arity(Exactly(2))
    .flags(&[Flags::ADMIN, Flags::NOSCRIPT])
    .tips(&["nondeterministic_output_order"])
    .docs("4.0.0", "O(1)", "Gives an empty list.", "");

fn list_modules(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.reply.array(0);
    Ok(())
}

const LOLWUT: Spec = Spec::new("lolwut", Group::Server, lolwut)
    .flags(&[Flags::READONLY, Flags::FAST])
    .docs("5.0.0", "O(1)", "Draws a picture, and gives the version.", "[VERSION version]");

fn lolwut(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    const BOAT: &str = r"      |\
      | \
      |__\
  ____|_____
  \________/
";
    if args.len() >= 2 && args.take("VERSION") {
        args.int()?;
    }
    let sea: String =
        std::iter::repeat_with(|| fastrand::choice(['~', '~', '-'])).take(14).flatten().collect();
    let version = env!("CARGO_PKG_VERSION");
    cx.reply.verbatim(format!(
        "{BOAT}{sea}\n     \\_/\n\nkeelkv {version}, answering as Redis ver. {REDIS_VERSION}\n"
    ));
    Ok(())
}
