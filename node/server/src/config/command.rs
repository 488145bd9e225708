//! CONFIG.

use std::sync::Arc;

use keelkv_engine::prelude::*;

use super::{Config, Known, replace_file};
use crate::Node;
use crate::replication::refresh_replicaof;

const ADMIN: &[Flags] = &[Flags::ADMIN, Flags::NOSCRIPT, Flags::LOADING, Flags::STALE];

pub const COMMANDS: &[Spec] = &[Spec::container(
    "config",
    Group::Server,
    &[GET, SET, REWRITE, crate::info::RESETSTAT, Spec::help(Group::Server, "5.0.0")],
)
.docs("2.0.0", "Depends on the subcommand.", "Reads and changes settings.", "")];

const GET: Spec = Spec::new("get", Group::Server, get).arity(AtLeast(3)).flags(ADMIN).docs(
    "2.0.0",
    "O(N) in the patterns given",
    "Reads the settings whose names match.",
    "parameter [parameter ...]",
);

fn get(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let node = Node::of(cx);
    refresh_replicaof(&node);
    let config = node.config();
    let found = Known::matching(args.rest());
    cx.reply.map(found.len());
    for (name, setting) in found {
        cx.reply.bulk(name);
        cx.reply.bulk(setting.get(&config));
    }
    Ok(())
}

const SET: Spec = Spec::new("set", Group::Server, set)
    .arity(AtLeast(4))
    .flags(ADMIN)
    .tips(&["request_policy:all_nodes", "response_policy:all_succeeded"])
    .docs(
        "2.0.0",
        "O(N) in the settings given",
        "Changes settings, all or none.",
        "parameter value [parameter value ...]",
    );

fn refusal(name: &str, reason: impl std::fmt::Display) -> String {
    format!("ERR CONFIG SET failed (possibly related to argument '{name}') - {reason}")
}

fn set(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    let (pairs, []) = args.rest().as_chunks() else { return Err(Error::SYNTAX) };
    let node = Node::of(cx);
    let before = Arc::clone(&node.config());
    node.reconfigure(|config| {
        let mut changed = Vec::new();
        for [name, value] in pairs {
            let name = String::from_utf8_lossy(name);
            let failed = |reason: &str| refusal(&name, reason);
            let unknown =
                || format!("ERR Unknown option or number of arguments for CONFIG SET - '{name}'");
            let setting = Known::find(&name).ok_or_else(unknown)?;
            if ["dir", "dbfilename"].contains(&setting.name()) {
                return Err(failed("can't set protected config"));
            }
            if setting.active().is_some_and(|setting| !setting.live) {
                return Err(failed("can't set immutable config"));
            }
            if changed.contains(&setting.name()) {
                return Err(failed("duplicate parameter"));
            }
            changed.push(setting.name());
            let value = str::from_utf8(value).map_err(|_| failed("argument must be UTF-8 text"))?;
            setting.set(config, value).map_err(|reason| failed(&reason))?;
        }
        if let Some(name) = changed.iter().find(|name| name.starts_with("tls-") || **name == "port")
        {
            config.load_tls().map_err(|reason| refusal(name, reason))?;
        }
        // This comes last, since it cannot be undone.
        if changed.contains(&"port") && config.port != node.config().port {
            if config.cluster_enabled {
                return Err(refusal(
                    "port",
                    "Unable to listen on this port: in a cluster it is fixed",
                ));
            }
            crate::net::open_client_port(&node, config).map_err(|error| {
                tracing::warn!("{error:#}");
                refusal("port", "Unable to listen on this port. Check server logs.")
            })?;
        }
        Ok(())
    })?;
    cx.db.reload_settings();
    let after = node.config();
    let reply_ok = |mut reply: Reply| {
        reply.ok();
        reply
    };
    if let Some(cluster) = node.cluster().filter(|_| !after.has_base_of(&before)) {
        let applied = cluster.wait_until_configured();
        cx.defer_effect(|reply| async move {
            applied.await;
            reply_ok(reply)
        });
    } else if get_batch_settings(&after) != get_batch_settings(&before) {
        // A deferred reply ends the batch.
        cx.defer(|reply| async move { reply_ok(reply) });
    } else {
        cx.reply.ok();
    }
    Ok(())
}

/// The settings that apply only at the start of a batch, when it scans its requests and evicts keys.
fn get_batch_settings(config: &Config) -> impl PartialEq {
    (&config.proto_max_bulk_len, &config.maxmemory, &config.maxmemory_policy)
}

const REWRITE: Spec = Spec::new("rewrite", Group::Server, rewrite)
    .arity(Exactly(2))
    .flags(ADMIN)
    .tips(keelkv_commands::acl::EVERY_NODE)
    .docs("2.8.0", "O(1)", "Brings the config file up to date.", "");

fn rewrite(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let node = Node::of(cx);
    refresh_replicaof(&node);
    let path = node.config().directives.file.clone();
    let path = path.ok_or(Error::new("ERR The server is running without a config file"))?;
    let text = || {
        super::rewrite::rewritten(&path, &node.config(), cx.engine)
            .map_err(|error| std::io::Error::other(format!("{error:#}")))
    };
    replace_file(&path, text).map_err(|error| format!("ERR Rewriting config file: {error}"))?;
    cx.reply.ok();
    Ok(())
}
