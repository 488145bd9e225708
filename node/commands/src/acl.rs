//! AUTH, and the subcommands of ACL that need no file.

use keelkv_engine::acl::{
    DEFAULT_USER, DenialRecord, RuleError, Selector, check_name, group_selectors,
};
use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;

pub const COMMANDS: &[Spec] = &[AUTH];

const AUTH: Spec = Spec::new("auth", Group::Connection, auth)
    .arity(AtLeast(2))
    .flags(crate::connection::BEFORE_AUTH)
    .docs(
        "1.0.0",
        "O(N) in the user's passwords",
        "Logs the connection in.",
        "[username] password",
    );

fn auth(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let default = DEFAULT_USER.as_bytes();
    match *args.rest() {
        [_] if cx.engine.acl.user(default).is_some_and(|user| user.takes_any_password()) => {
            return Err(Error::new(
                "ERR AUTH <password> called without any password configured for the default user. \
                 Are you sure your configuration is correct?",
            ));
        }
        [password] => cx.authenticate(default, password)?,
        [name, password] => cx.authenticate(name, password)?,
        _ => return Err(Error::SYNTAX),
    }
    cx.reply.ok();
    Ok(())
}

pub const EVERY_NODE: &[&str] = &["request_policy:all_nodes", "response_policy:all_succeeded"];

pub const fn subcommand(name: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::Server, handler).arity(Exactly(2)).flags(&[
        Flags::NOSCRIPT,
        Flags::LOADING,
        Flags::STALE,
    ])
}

pub const fn admin(name: &'static str, handler: Handler) -> Spec {
    subcommand(name, handler).flags(&[Flags::ADMIN])
}

pub const SETUSER: Spec = admin("setuser", set_user).arity(AtLeast(3)).tips(EVERY_NODE).docs(
    "6.0.0",
    "O(N) in the rules",
    "Creates a user, or adds to its rules.",
    "username [rule [rule ...]]",
);

fn set_user(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let name = check_name(args.bytes()?).map_err(|reason| format!("ERR {reason}"))?;
    let words = group_selectors(args.rest()).map_err(|start| {
        Error::join(&[b"ERR Unmatched parenthesis in acl selector starting at '", start, b"'."])
    })?;
    cx.engine.set_user(name, &words).map_err(|RuleError { rule, reason }| {
        Error::join(&[b"ERR Error in ACL SETUSER modifier '", &rule, b"': ", reason.as_bytes()])
    })?;
    cx.engine.refresh_login(cx.session);
    cx.reply.ok();
    Ok(())
}

pub const DELUSER: Spec = admin("deluser", delete_users).arity(AtLeast(3)).tips(EVERY_NODE).docs(
    "6.0.0",
    "O(N) in the users given",
    "Deletes users and ends their connections.",
    "username [username ...]",
);

fn delete_users(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    if args.rest().contains(&DEFAULT_USER.as_bytes()) {
        return Err(Error::new("ERR The 'default' user cannot be removed"));
    }
    let names = args.rest().iter().filter_map(|name| str::from_utf8(name).ok());
    cx.reply.count(names.filter(|name| cx.engine.delete_user(name)).count());
    cx.engine.refresh_login(cx.session);
    Ok(())
}

pub const GETUSER: Spec = admin("getuser", get_user).arity(Exactly(3)).docs(
    "6.0.0",
    "O(N) in the user's rules",
    "Describes a user.",
    "username",
);

fn get_user(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let Some(user) = cx.engine.acl.user(args.bytes()?) else {
        cx.reply.null();
        return Ok(());
    };
    let (reply, flags, (root, others)) = (&mut *cx.reply, user.flags(), user.selectors());
    reply.map(6);
    reply.bulk("flags");
    reply.set(flags.len());
    flags.iter().for_each(|flag| reply.bulk(flag));
    reply.bulk("passwords");
    reply.bulks(user.password_hashes());
    describe_selector(reply, root);
    reply.bulk("selectors");
    reply.array(others.len());
    for selector in others {
        reply.map(3);
        describe_selector(reply, selector);
    }
    Ok(())
}

fn describe_selector(reply: &mut Reply, selector: &Selector) {
    for (name, words) in [
        ("commands", selector.command_words()),
        ("keys", selector.key_words()),
        ("channels", selector.channel_words()),
    ] {
        reply.bulk(name);
        reply.bulk(words.join(&b' '));
    }
}

pub const LIST: Spec = admin("list", |cx, _| {
    cx.engine.acl.write_lines(cx.reply);
    Ok(())
})
.docs("6.0.0", "O(N) in the users", "Gives each user as a line of an ACL file.", "");

pub const USERS: Spec = admin("users", |cx, _| {
    cx.engine.acl.write_names(cx.reply);
    Ok(())
})
.docs("6.0.0", "O(N) in the users", "Names the users.", "");

pub const WHOAMI: Spec = subcommand("whoami", |cx, _| {
    cx.reply.bulk(cx.session.user_name());
    Ok(())
})
.docs("6.0.0", "O(1)", "Names this connection's user.", "");

pub const CAT: Spec = subcommand("cat", categories).arity(AtLeast(2)).docs(
    "6.0.0",
    "O(1)",
    "Names the categories, or the commands in one.",
    "[category]",
);

fn categories(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    match args.rest() {
        [] => {
            let names = Category::all().iter_names().map(|(name, _)| name.to_lowercase());
            cx.reply.bulks(names.collect::<Vec<_>>());
        }
        [name] => {
            let unknown =
                || Error::join(&[b"ERR Unknown category '", &name[..name.len().min(128)], b"'"]);
            let category = Category::named(name).ok_or_else(unknown)?;
            let all = cx.engine.commands.all();
            let members = all.filter(|command| command.spec.acl_categories().contains(category));
            cx.reply.bulks(members.map(|command| &command.name).collect::<Vec<_>>());
        }
        _ => return Err(args.subcommand_error()),
    }
    Ok(())
}

pub const DRYRUN: Spec = admin("dryrun", dry_run).arity(AtLeast(4)).docs(
    "7.0.0",
    "O(N) in the arguments",
    "Says whether a user may make a request, without running it.",
    "username command [arg [arg ...]]",
);

fn dry_run(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (name, request) = (args.bytes()?, args.rest());
    let missing =
        |what: &[u8], name: &[u8]| Error::join(&[b"ERR ", what, b" '", name, b"' not found"]);
    let user = cx.engine.acl.user(name).ok_or_else(|| missing(b"User", name))?;
    let command =
        cx.engine.commands.find(request).ok_or_else(|| missing(b"Command", request[0]))?;
    if !command.spec.arity.allows(request.len()) {
        return Err(Error::arity(&command.name));
    }
    match user.check(command, request) {
        Ok(()) => cx.reply.ok(),
        Err(denial) => cx.reply.bulk(denial.explain(name, command, request, true)),
    }
    Ok(())
}

pub const LOG: Spec = admin("log", log).arity(AtLeast(2)).docs(
    "6.0.0",
    "O(N) in the entries",
    "Lists the latest refused logins and requests, or forgets them.",
    "[count | RESET]",
);

fn log(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let count = match args.len() {
        0 => 10,
        1 if args.take("RESET") => {
            cx.engine.acl.denials.clear();
            cx.reply.ok();
            return Ok(());
        }
        1 => args.int()?.max(0) as usize,
        _ => return Err(args.subcommand_error()),
    };
    let records = cx.engine.acl.denials.latest(count);
    cx.reply.array(records.len());
    records.iter().for_each(|record| describe_denial(cx.reply, record, cx.engine.clock.now()));
    Ok(())
}

fn describe_denial(reply: &mut Reply, record: &DenialRecord, now: i64) {
    reply.map(10);
    reply.bulk("count");
    reply.int(record.count as i64);
    for (name, text) in [
        ("reason", record.reason.as_bytes()),
        ("context", record.context.as_bytes()),
        ("object", &record.object),
        ("username", &record.user),
    ] {
        reply.bulk(name);
        reply.bulk(text);
    }
    reply.bulk("age-seconds");
    reply.double((now - record.updated) as f64 / 1000.0);
    reply.bulk("client-info");
    reply.bulk(&record.client);
    for (name, number) in [
        ("entry-id", record.id as i64),
        ("timestamp-created", record.created),
        ("timestamp-last-updated", record.updated),
    ] {
        reply.bulk(name);
        reply.int(number);
    }
}
