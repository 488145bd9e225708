//! Where users come from: `requirepass`, `user` lines and `aclfile`.

use std::fs;

use anyhow::{Context, anyhow, ensure};
use keelkv_commands::acl::{self, EVERY_NODE, admin, subcommand};
use keelkv_engine::Engine;
use keelkv_engine::acl::Users;
use keelkv_engine::prelude::*;

use crate::Node;
use crate::config::{Config, replace_file};

pub const COMMANDS: &[Spec] = &[Spec::container(
    "acl",
    Group::Server,
    &[
        acl::CAT,
        acl::DELUSER,
        acl::DRYRUN,
        GENPASS,
        acl::GETUSER,
        acl::LIST,
        LOAD,
        acl::LOG,
        SAVE,
        acl::SETUSER,
        acl::USERS,
        acl::WHOAMI,
        Spec::help(Group::Server, "6.0.0"),
    ],
)
.docs("6.0.0", "Depends on the subcommand.", "Manages users and what they may do.", "")];

/// Replaces the users with those that the settings declare, or fails and changes none.
pub fn load_users(engine: &Engine, config: &Config) -> anyhow::Result<()> {
    declared_users(engine, config).map(|users| engine.replace_users(users))
}

pub fn declared_users(engine: &Engine, config: &Config) -> anyhow::Result<Users> {
    let (path, mut users) = (&config.aclfile, Users::default());
    if !path.is_empty() {
        ensure!(
            config.directives.users.is_empty(),
            "users come from aclfile or from user lines, not both"
        );
        let text = fs::read(path).with_context(|| format!("cannot read the ACL file {path}"))?;
        users = Users::parse(&text, engine)
            .map_err(|(line, reason)| anyhow!("{path}:{line}: {reason}"))?;
    }
    for line in &config.directives.users {
        let words: Vec<_> = line.words.iter().map(Vec::as_slice).collect();
        users
            .declare(words[0], &words[1..], engine)
            .map_err(|reason| anyhow!("{}: {reason}", line.place))?;
    }
    Ok(users)
}

fn config_with_file(cx: &Ctx<'_>) -> Result<Config> {
    Some(Config::clone(&Node::of(cx).config())).filter(|config| !config.aclfile.is_empty()).ok_or(Error::new(
        "ERR This Redis instance is not configured to use an ACL file. Set aclfile, or keep users \
         in the config file with CONFIG REWRITE.",
    ))
}

const LOAD: Spec = admin("load", load).docs(
    "6.0.0",
    "O(N) in the users",
    "Replaces the users with those of the ACL file.",
    "",
);

fn load(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    load_users(cx.engine, &config_with_file(cx)?)
        .map_err(|error| format!("ERR {error:#}. No user has been changed."))?;
    cx.engine.refresh_login(cx.session);
    cx.reply.ok();
    Ok(())
}

const SAVE: Spec = admin("save", save).tips(EVERY_NODE).docs(
    "6.0.0",
    "O(N) in the users",
    "Writes the users to the ACL file.",
    "",
);

fn save(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let text = || Ok([cx.engine.acl.users().lines().join(&b'\n'), "\n".into()].concat());
    replace_file(config_with_file(cx)?.aclfile.as_ref(), text)
        .map_err(|error| format!("ERR There was an error trying to save the ACLs: {error}"))?;
    cx.reply.ok();
    Ok(())
}

const GENPASS: Spec = subcommand("genpass", generate_password).arity(AtLeast(2)).docs(
    "6.0.0",
    "O(1)",
    "Gives a random password.",
    "[bits]",
);

fn generate_password(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let bits = match args.len() {
        0 => 256,
        1 => args.int()?,
        _ => return Err(args.subcommand_error()),
    };
    let mut bytes = [0; 512];
    if !(1..=4096).contains(&bits) {
        return Err(Error::new(
            "ERR ACL GENPASS argument must be the number of bits for the output password, a \
             positive number up to 4096",
        ));
    }
    let bytes = &mut bytes[..(bits as usize).div_ceil(8)];
    getrandom::fill(bytes).map_err(|error| format!("ERR {error}"))?;
    cx.reply.bulk(&hex::encode(bytes)[..(bits as usize).div_ceil(4)]);
    Ok(())
}
