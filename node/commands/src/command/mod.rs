//! COMMAND: what clients can learn about the commands.

mod docs;
mod info;
mod syntax;

use keelkv_engine::prelude::*;
use keelkv_engine::spec::{FindKeys, Handler};
use keelkv_engine::{Command, CommandTable, Keyword};
use keelkv_types::glob::Pattern;

pub const COMMANDS: &[Spec] = &[COMMAND];

const UNORDERED: &[&str] = &["nondeterministic_output_order"];
const NAMES: &str = "[command-name [command-name ...]]";
const REQUEST: &str = "command [arg [arg ...]]";

const fn describer(name: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::Server, handler)
        .arity(AtLeast(2))
        .flags(&[Flags::LOADING, Flags::STALE])
        .categories(&[Category::CONNECTION])
}

const COMMAND: Spec = describer("command", info)
    .arity(AtLeast(1))
    .tips(UNORDERED)
    .docs("2.8.13", "O(N) in the commands", "Describes every command.", "")
    .subcommands(&[
        describer("count", count).arity(Exactly(2)).docs(
            "2.8.13",
            "O(1)",
            "Counts the commands.",
            "",
        ),
        describer("docs", docs).tips(UNORDERED).docs(
            "7.0.0",
            "O(N) in the commands",
            "Gives the summaries and arguments of some commands, or of all.",
            NAMES,
        ),
        describer("getkeys", |cx, args| keys(cx, args, false)).arity(AtLeast(3)).docs(
            "2.8.13",
            "O(N) in the arguments",
            "Picks out the keys of a request.",
            REQUEST,
        ),
        describer("getkeysandflags", |cx, args| keys(cx, args, true)).arity(AtLeast(3)).docs(
            "7.0.0",
            "O(N) in the arguments",
            "Picks out the keys of a request, with how it uses each.",
            REQUEST,
        ),
        describer("info", info).tips(UNORDERED).docs(
            "2.8.13",
            "O(N) in the commands",
            "Gives the arity, flags and key positions of some commands, or of all.",
            NAMES,
        ),
        describer("list", list).tips(UNORDERED).docs(
            "7.0.0",
            "O(N) in the commands",
            "Names the commands and subcommands.",
            "[FILTERBY <MODULE module-name | ACLCAT category | PATTERN pattern>]",
        ),
        Spec::help(Group::Server, "5.0.0").categories(&[Category::CONNECTION]),
    ]);

/// The commands with names such as `get` and `config|get`, or all if there are no names.
fn named<'t>(table: &'t CommandTable, names: &[&[u8]]) -> Vec<Option<&'t Command>> {
    let find = |name: &&[u8]| match name.iter().position(|&byte| byte == b'|') {
        Some(bar) => table.get(&name[..bar])?.subcommand(&name[bar + 1..]),
        None => table.get(name),
    };
    match names {
        [] => table.top_level().iter().map(Some).collect(),
        _ => names.iter().map(find).collect(),
    }
}

fn count(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.reply.count(cx.engine.commands.top_level().len());
    Ok(())
}

fn info(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let commands = named(&cx.engine.commands, args.rest());
    cx.reply.array(commands.len());
    for command in commands {
        match command {
            Some(command) => write_kept(cx.reply, command, Entry::Info)?,
            None => cx.reply.null(),
        }
    }
    Ok(())
}

fn docs(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let commands: Vec<_> = named(&cx.engine.commands, args.rest()).into_iter().flatten().collect();
    cx.reply.map(commands.len());
    commands.into_iter().try_for_each(|command| write_kept(cx.reply, command, Entry::Docs))
}

#[derive(Clone, Copy)]
enum Entry {
    Info,
    Docs,
}

/// Many clients ask for all the entries each time that they connect, and they never change.
fn write_kept(reply: &mut Reply, command: &Command, entry: Entry) -> Result {
    let kept = &command.entries[entry as usize][usize::from(reply.is_resp3())];
    if let Some(bytes) = kept.get() {
        reply.raw(bytes);
        return Ok(());
    }
    let start = reply.bytes.len();
    match entry {
        Entry::Info => info::write(reply, command),
        Entry::Docs => docs::write(reply, command)?,
    }
    kept.get_or_init(|| reply.bytes[start..].to_vec());
    Ok(())
}

fn list(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let mut commands: Vec<_> = cx.engine.commands.all().collect();
    let filter = match args.len() {
        0 => None,
        3 if args.take("FILTERBY") => Some((Keyword::new(args.bytes()?), args.bytes()?)),
        _ => return Err(Error::SYNTAX),
    };
    match filter.as_ref().map(|(kind, operand)| (kind.upper(), *operand)) {
        None => {}
        Some((b"MODULE", _)) => commands.clear(),
        Some((b"ACLCAT", name)) => {
            let category = Category::named(name).unwrap_or(Category::empty());
            commands.retain(|command| command.spec.acl_categories().intersects(category));
        }
        Some((b"PATTERN", text)) => {
            commands
                .retain(|command| Pattern::ignoring_case(text).matches(command.name.as_bytes()));
        }
        _ => return Err(Error::SYNTAX),
    }
    cx.reply.bulks(commands.iter().map(|command| &command.name));
    Ok(())
}

fn keys(cx: &mut Ctx<'_>, args: Args<'_>, with_flags: bool) -> Result {
    let request = args.rest();
    let command = cx.engine.commands.find(request);
    let spec = command.ok_or(Error::new("ERR Invalid command specified"))?.spec;
    if spec.keys.iter().all(|key| key.flags.contains(KeyFlags::NOT_KEY)) {
        return Err(Error::new("ERR The command has no key arguments"));
    }
    if !spec.arity.allows(request.len()) {
        return Err(Error::new("ERR Invalid number of arguments specified for command"));
    }
    let mut keys = Vec::new();
    spec.for_each_key(request, |index, flags| keys.push((request[index], flags)));
    let lacks_counted_keys = spec
        .keys
        .iter()
        .any(|key| matches!(key.find, FindKeys::Counted { .. }) && key.indexes(request).len() == 0);
    if (keys.is_empty() || lacks_counted_keys) && !spec.flags.contains(Flags::NO_MANDATORY_KEYS) {
        return Err(Error::new("ERR Invalid arguments specified for command"));
    }
    cx.reply.array(keys.len());
    for (key, flags) in keys {
        if with_flags {
            cx.reply.array(2);
        }
        cx.reply.bulk(key);
        if with_flags {
            info::write_key_flags(cx.reply, flags);
        }
    }
    Ok(())
}
