//! SAVE, BGSAVE, BGREWRITEAOF, LASTSAVE, SHUTDOWN, and DEBUG's RELOAD and LOADAOF.

use std::io;

use keelkv_engine::Conditions;
use keelkv_engine::prelude::*;
use keelkv_replication::{Job, Storage};
use tokio::task::spawn_blocking;

use super::StopOptions;
use super::stop::stop;
use crate::Node;

const ADMIN: Flags = Flags::ADMIN.union(Flags::NOSCRIPT);

pub(crate) const COMMANDS: &[Spec] = &[
    Spec::new("save", Group::Server, save)
        .arity(Exactly(1))
        .flags(&[ADMIN, Flags::NO_ASYNC_LOADING, Flags::NO_MULTI])
        .docs("1.0.0", "O(N) in the keys", "Saves a snapshot, and answers when it is on disk.", ""),
    Spec::new("bgsave", Group::Server, bgsave).flags(&[ADMIN, Flags::NO_ASYNC_LOADING]).docs(
        "1.0.0",
        "O(1)",
        "Starts to save a snapshot.",
        "[SCHEDULE]",
    ),
    Spec::new("bgrewriteaof", Group::Server, bgrewriteaof)
        .arity(Exactly(1))
        .flags(&[ADMIN, Flags::NO_ASYNC_LOADING])
        .docs("1.0.0", "O(1)", "Starts to rewrite the AOF.", ""),
    Spec::new("lastsave", Group::Server, lastsave)
        .arity(Exactly(1))
        .flags(&[Flags::LOADING, Flags::STALE, Flags::FAST])
        .categories(&[Category::ADMIN, Category::DANGEROUS])
        .tips(&["nondeterministic_output"])
        .docs("1.0.0", "O(1)", "Gives the time of the latest snapshot.", ""),
    Spec::new("shutdown", Group::Server, shutdown)
        .flags(&[ADMIN, Flags::LOADING, Flags::STALE, Flags::NO_MULTI, Flags::ALLOW_BUSY])
        .docs(
            "1.0.0",
            "O(N) in the keys, if it saves them",
            "Stops the server.",
            "[NOSAVE | SAVE] [NOW] [FORCE] [ABORT]",
        ),
];

const SAVING: Error = Error::new("ERR Background save already in progress");

fn is_active(job: &Job) -> bool {
    job.is_requested || job.running_since.is_some()
}

/// Answers OK once `work` has succeeded. It runs to its end even if the client goes away.
fn reply_after(cx: &mut Ctx<'_>, work: impl FnOnce(&Node) -> io::Result<()> + Send + 'static) {
    let node = Node::of(cx);
    cx.defer_effect(|mut reply| async move {
        match spawn_blocking(move || work(&node)).await.unwrap_or_else(|error| Err(error.into())) {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(format!("ERR {error}")),
        }
        reply
    });
}

fn save(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    if is_active(&Node::of(cx).storage.status().save) {
        return Err(SAVING);
    }
    reply_after(cx, |node| {
        node.storage.save().inspect_err(|error| tracing::error!(%error, "Cannot save"))
    });
    Ok(())
}

fn check_undamaged(storage: &Storage) -> Result {
    match storage.is_damaged() {
        true => Err(Error::new("ERR This node's data is damaged, and must not replace its files")),
        false => Ok(()),
    }
}

fn bgsave(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    args.take("schedule");
    args.finish()?;
    let storage = &Node::of(cx).storage;
    let status = storage.status();
    if is_active(&status.save) {
        return Err(SAVING);
    }
    check_undamaged(storage)?;
    storage.request_save();
    let waits = is_active(&status.rewrite) || cx.is_nested();
    cx.reply.status(if waits {
        "Background saving scheduled"
    } else {
        "Background saving started"
    });
    Ok(())
}

fn bgrewriteaof(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let storage = &Node::of(cx).storage;
    let status = storage.status();
    if status.rewrite.running_since.is_some() {
        return Err(Error::new("ERR Background append only file rewriting already in progress"));
    }
    check_undamaged(storage)?;
    storage.request_rewrite();
    cx.reply.status(match is_active(&status.save) || cx.is_nested() {
        true => "Background append only file rewriting scheduled",
        false => "Background append only file rewriting started",
    });
    Ok(())
}

fn lastsave(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.reply.int(Node::of(cx).storage.status().saved_at / 1000);
    Ok(())
}

fn shutdown(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let node = Node::of(cx);
    if let [word] = args.rest()
        && word.eq_ignore_ascii_case(b"abort")
    {
        if !node.stopping.abort() {
            return Err(Error::new("ERR No shutdown in progress."));
        }
        cx.reply.ok();
        return Ok(());
    }
    let options = StopOptions::from_words(args.rest().iter().copied()).ok_or(Error::SYNTAX)?;
    if options.save != Some(false) {
        cx.engine.refuse_if_busy()?;
    }
    cx.defer(|mut reply| async move {
        tokio::spawn(stop(node, options)).await.ok();
        reply.error("ERR Errors trying to SHUTDOWN. Check logs.");
        reply
    });
    Ok(())
}

pub(crate) fn reload(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let save = !args.take("nosave");
    args.finish()?;
    load_again(cx, !save, move |node| node.storage.reload_dump(save))
}

pub(crate) fn load_aof(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    load_again(cx, true, |node| node.storage.reload_aof())
}

fn load_again(
    cx: &mut Ctx<'_>,
    replaces_log: bool,
    load: impl FnOnce(&Node) -> io::Result<()> + Send + 'static,
) -> Result {
    if cx.db.is_replica() || cx.engine.conditions().contains(Conditions::LOADING) {
        return Err(Error::new("ERR Only a primary that is not loading can load its files again"));
    }
    if replaces_log && cx.engine.is_cluster() {
        return Err(Error::new("ERR A member of a cluster cannot go back to its files"));
    }
    reply_after(cx, move |node| {
        let was_loading = node.engine.barrier(|| {
            let was_loading = node.engine.conditions().contains(Conditions::LOADING);
            node.engine.set_condition(Conditions::LOADING, true);
            was_loading
        });
        if was_loading {
            return Err(io::Error::other("another load is under way"));
        }
        let loaded = load(node);
        node.engine.set_condition(Conditions::LOADING, false);
        loaded
    });
    Ok(())
}
