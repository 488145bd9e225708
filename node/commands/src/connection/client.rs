//! CLIENT, and those of its subcommands that concern the caller's own connection.

use keelkv_engine::Mode;
use keelkv_engine::prelude::*;

use super::{others, tracking};

pub const CLIENT: Spec = Spec::container(
    "client",
    Group::Connection,
    &[
        ID,
        GETNAME,
        SETNAME,
        SETINFO,
        REPLY,
        NO_EVICT,
        NO_TOUCH,
        others::INFO,
        others::LIST,
        others::KILL,
        others::UNBLOCK,
        others::PAUSE,
        others::UNPAUSE,
        tracking::TRACKING,
        tracking::CACHING,
        tracking::GETREDIR,
        tracking::TRACKINGINFO,
        Spec::help(Group::Connection, "5.0.0"),
    ],
)
.docs("2.4.0", "Depends on the subcommand.", "Looks at and manages connections.", "");

const ALL_NODES: &[&str] = &["request_policy:all_nodes", "response_policy:all_succeeded"];

pub const fn subcommand(name: &'static str, handler: keelkv_engine::spec::Handler) -> Spec {
    Spec::new(name, Group::Connection, handler).flags(&[
        Flags::NOSCRIPT,
        Flags::LOADING,
        Flags::STALE,
    ])
}

const ID: Spec =
    subcommand("id", id).arity(Exactly(2)).docs("5.0.0", "O(1)", "Gives this connection's id.", "");

fn id(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.reply.int(cx.session.client.id as i64);
    Ok(())
}

const GETNAME: Spec = subcommand("getname", get_name).arity(Exactly(2)).docs(
    "2.6.9",
    "O(1)",
    "Gives this connection's name.",
    "",
);

fn get_name(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let name = &cx.session.client.labels.lock().name;
    cx.reply.bulk_or_null((!name.is_empty()).then_some(name));
    Ok(())
}

const SETNAME: Spec = subcommand("setname", set_name).arity(Exactly(3)).tips(ALL_NODES).docs(
    "2.6.9",
    "O(1)",
    "Names this connection.",
    "connection-name",
);

fn set_name(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let name = client_name(args.bytes()?)?;
    cx.session.client.update_labels(|labels| labels.name = name);
    cx.reply.ok();
    Ok(())
}

const SETINFO: Spec = subcommand("setinfo", set_info).arity(Exactly(4)).tips(ALL_NODES).docs(
    "7.2.0",
    "O(1)",
    "Records which library this connection comes from.",
    "<LIB-NAME libname | LIB-VER libver>",
);

fn set_info(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let attribute = args.bytes()?;
    cx.session.client.update_labels(|labels| {
        let field = match &attribute.to_ascii_uppercase()[..] {
            b"LIB-NAME" => &mut labels.library,
            b"LIB-VER" => &mut labels.library_version,
            _ => return Err(Error::join(&[b"ERR Unrecognized option '", attribute, b"'"])),
        };
        label(attribute, args.bytes()?).map(|text| *field = text)
    })?;
    cx.reply.ok();
    Ok(())
}

pub fn client_name(text: &[u8]) -> Result<String> {
    label(b"Client names", text)
}

/// Text that cannot break up a line of CLIENT LIST.
fn label(what: &[u8], text: &[u8]) -> Result<String> {
    if text.iter().all(u8::is_ascii_graphic) {
        return Ok(String::from_utf8_lossy(text).into_owned());
    }
    Err(Error::join(&[b"ERR ", what, b" cannot contain spaces, newlines or special characters."]))
}

const REPLY: Spec = subcommand("reply", reply).arity(Exactly(3)).docs(
    "3.2.0",
    "O(1)",
    "Stops or starts the replies to this connection, or leaves out the next.",
    "<ON | OFF | SKIP>",
);

fn reply(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    match args.keyword().ok_or(Error::SYNTAX)?.upper() {
        b"ON" => cx.session.mode.remove(Mode::MUTED),
        b"OFF" => cx.session.mode.insert(Mode::NO_REPLIES),
        b"SKIP" => cx.session.mode.insert(Mode::SKIP_NEXT_REPLY),
        _ => return Err(Error::SYNTAX),
    }
    cx.reply.ok();
    Ok(())
}

const NO_EVICT: Spec = subcommand("no-evict", |cx, args| switch(cx, args, Mode::NO_EVICT))
    .arity(Exactly(3))
    .flags(&[Flags::ADMIN])
    .docs("7.0.0", "O(1)", "Exempts this connection from maxmemory-clients.", "<ON | OFF>");

const NO_TOUCH: Spec =
    subcommand("no-touch", |cx, args| switch(cx, args, Mode::NO_TOUCH)).arity(Exactly(3)).docs(
        "7.2.0",
        "O(1)",
        "Keeps this connection's commands from counting as uses of keys.",
        "<ON | OFF>",
    );

fn switch(cx: &mut Ctx<'_>, mut args: Args<'_>, mode: Mode) -> Result {
    cx.session.mode.set(mode, either(args.bytes()?, "ON", "OFF")?);
    cx.reply.ok();
    Ok(())
}

/// True for the first word and false for the second, in any letter case.
pub fn either(word: &[u8], yes: &str, no: &str) -> Result<bool> {
    let index = [yes, no].iter().position(|known| word.eq_ignore_ascii_case(known.as_bytes()));
    index.map(|index| index == 0).ok_or(Error::SYNTAX)
}
