//! Commands that show or change which node is the primary.

use std::time::Duration;

use keelkv_engine::Journal;
use keelkv_engine::prelude::*;
use keelkv_replication::{Duty, FailoverPlan, FailoverState, LinkState};

use super::{Upstream, primary_of, reported_primary};
use crate::Node;

pub const REPLICAOF: Spec = Spec::new("replicaof", Group::Server, replicaof)
    .arity(Exactly(3))
    .flags(&[Flags::ADMIN, Flags::NOSCRIPT, Flags::STALE, Flags::NO_ASYNC_LOADING])
    .docs(
        "5.0.0",
        "O(1)",
        "Makes this server a replica of another, or a primary.",
        "<host port | NO ONE>",
    );

pub const SLAVEOF: Spec = Spec::new("slaveof", Group::Server, replicaof)
    .arity(Exactly(3))
    .flags(&[REPLICAOF.flags])
    .docs("1.0.0", "O(1)", "The older name of REPLICAOF.", REPLICAOF.docs.syntax);

fn replicaof(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let node = Node::of(cx);
    if cx.engine.is_cluster() {
        return Err(Error::new("ERR REPLICAOF not allowed in cluster mode."));
    }
    if node.replication.failover.state() != FailoverState::None {
        return Err(Error::new("ERR REPLICAOF not allowed while failing over."));
    }
    let mut probe = args;
    let upstream = if probe.take("NO") && probe.take("ONE") {
        Upstream(None)
    } else {
        let host = host(&mut args)?;
        let port = args.int().ok().and_then(|port| port.try_into().ok());
        Upstream(Some((host, port.ok_or(Error::new("ERR Invalid master port"))?)))
    };
    if upstream.0.is_some() && upstream.0 == primary_of(&node.replication.duty()) {
        cx.reply.status("OK Already connected to specified master");
        return Ok(());
    }
    let number = node.replication.direct(upstream.duty());
    cx.defer_effect(|mut reply| async move {
        node.replication.in_force(number).await;
        reply.ok();
        reply
    });
    Ok(())
}

/// A host's name goes into INFO and the config file, so it has to be one plain word.
pub(super) fn host(args: &mut Args<'_>) -> Result<String> {
    let host = args.bytes()?;
    let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b".-_:%".contains(byte);
    if !(1..=255).contains(&host.len()) || !host.iter().all(plain) {
        return Err(Error::new("ERR Invalid host name or address"));
    }
    Ok(String::from_utf8_lossy(host).into_owned())
}

pub const FAILOVER: Spec = Spec::new("failover", Group::Server, failover)
    .flags(&[Flags::ADMIN, Flags::NOSCRIPT, Flags::STALE])
    .docs(
        "6.2.0",
        "O(1)",
        "Swaps roles with a replica without losing a write.",
        "[TO host port [FORCE]] [ABORT] [TIMEOUT milliseconds]",
    );

fn failover(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let replication = Node::of(cx).replication.clone();
    if cx.engine.is_cluster() {
        return Err(Error::new(
            "ERR FAILOVER not allowed in cluster mode. Use CLUSTER FAILOVER command instead.",
        ));
    }
    if args.len() == 1 && args.take("ABORT") {
        let ended =
            replication.failover.abort().ok_or(Error::new("ERR No failover in progress."))?;
        cx.defer_effect(|mut reply| async move {
            ended.await;
            reply.ok();
            reply
        });
        return Ok(());
    }
    cx.reply.ok();
    let plan = parse_plan(args)?;
    let replicas = replication.followers.reports();
    let target = plan.target.as_ref().map(|(host, port)| {
        replicas
            .iter()
            .find(|replica| replica.host.eq_ignore_ascii_case(host) && replica.port == *port)
    });
    let problem = match target {
        _ if replication.failover.state() != FailoverState::None => "already in progress.",
        _ if !matches!(replication.duty(), Duty::Lead { .. }) => {
            "is not valid when server is a replica."
        }
        _ if replicas.is_empty() => "requires connected replicas.",
        _ if plan.force && (plan.limit.is_none() || plan.target.is_none()) => {
            "with force option requires both a timeout and target HOST and IP."
        }
        Some(None) => "target HOST and PORT is not a replica.",
        Some(Some(replica)) if !replica.online => "target replica is not online.",
        _ if replication.start_failover(plan) => return Ok(()),
        _ => "already in progress.",
    };
    Err(format!("ERR FAILOVER {problem}").into())
}

fn parse_plan(mut args: Args<'_>) -> Result<FailoverPlan> {
    let mut plan = FailoverPlan::default();
    while let Some(keyword) = args.keyword() {
        match keyword.upper() {
            b"TIMEOUT" if plan.limit.is_none() => {
                let millis = u64::try_from(args.int()?).ok().filter(|&millis| millis > 0);
                plan.limit = Some(Duration::from_millis(
                    millis.ok_or(Error::new("ERR FAILOVER timeout must be greater than 0"))?,
                ));
            }
            b"TO" if plan.target.is_none() && args.len() >= 2 => {
                plan.target = Some((host(&mut args)?, args.int()?.try_into().unwrap_or(0)));
            }
            b"FORCE" if !plan.force => plan.force = true,
            _ => return Err(Error::SYNTAX),
        }
    }
    Ok(plan)
}

pub const ROLE: Spec = Spec::new("role", Group::Server, role)
    .arity(Exactly(1))
    .flags(&[Flags::NOSCRIPT, Flags::LOADING, Flags::STALE, Flags::FAST])
    .categories(&[Category::ADMIN, Category::DANGEROUS])
    .docs("2.8.12", "O(1)", "Tells whether this server is a primary or a replica.", "");

fn role(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.publish_writes();
    let (replication, reply) = (&Node::of(cx).replication, &mut *cx.reply);
    let offset = replication.log.head() as i64;
    if let Some((host, port)) = reported_primary(&replication.duty()) {
        let state = replication.link().state;
        reply.array(5);
        reply.bulk("slave");
        reply.bulk(host);
        reply.int(port.into());
        reply.bulk(match state {
            LinkState::Streaming => "connected",
            LinkState::Syncing => "sync",
            LinkState::Connecting | LinkState::NeedsFullResync => "connect",
        });
        reply.int(if state == LinkState::Streaming { offset } else { -1 });
        return Ok(());
    }
    let mut replicas = replication.followers.reports();
    replicas.retain(|replica| replica.online);
    reply.array(3);
    reply.bulk("master");
    reply.int(offset);
    reply.array(replicas.len());
    for replica in replicas {
        reply.bulks([replica.host, replica.port.to_string(), replica.acknowledged.to_string()]);
    }
    Ok(())
}
