//! The subcommands that show the cluster. They answer from this node's view, and need no majority.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, UNIX_EPOCH};

use keelkv_bus::Peer;
use keelkv_control::{Liveness, NodeId, Request, Shard, View};
use keelkv_engine::prelude::*;
use keelkv_engine::spec::Handler;
use keelkv_replication::boot_millis;
use parking_lot::Mutex;

use super::{ANY_TIME, VARIES, member};
use crate::Node;
use crate::cluster::Cluster;
use crate::cluster::routes::{self, Contact};
use crate::config::EndpointType;
use crate::info::Fields;

const CATCH_UP_LIMIT: Duration = Duration::from_millis(250);

const fn query(name: &'static str, handler: Handler) -> Spec {
    Spec::new(name, Group::Cluster, handler).arity(Exactly(2)).flags(ANY_TIME).tips(VARIES)
}

const fn about_a_node(name: &'static str, handler: Handler) -> Spec {
    query(name, handler).arity(Exactly(3)).flags(&[Flags::ADMIN])
}

pub const MYID: Spec =
    query("myid", my_id).tips(&[]).docs("3.0.0", "O(1)", "Gives this node's id.", "");

fn my_id(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    cx.reply.bulk(Cluster::of(cx)?.bus.me().to_string());
    Ok(())
}

pub const MYSHARDID: Spec =
    query("myshardid", my_shard_id).docs("7.2.0", "O(1)", "Gives the id of this node's shard.", "");

fn my_shard_id(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let view = Cluster::of(cx)?.view();
    cx.reply.bulk_or_null(view.topology.shard_of(view.me).map(|(id, _)| id.to_string()));
    Ok(())
}

pub const NODES: Spec =
    query("nodes", nodes).docs("3.0.0", "O(N) in the nodes", "Describes each node on a line.", "");

fn nodes(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let (cluster, now) = (Cluster::of(cx)?.clone(), cx.db.now() as u64);
    if cx.is_nested() || !cluster.may_lack_owners() {
        cx.reply.verbatim(node_lines(&cluster.view(), now));
        return Ok(());
    }
    // Right after resharding, tools check that all nodes agree.
    cx.defer(|mut reply| async move {
        tokio::time::timeout(CATCH_UP_LIMIT, cluster.request(Request::CatchUp)).await.ok();
        reply.verbatim(node_lines(&cluster.view(), now));
        reply
    });
    Ok(())
}

fn node_lines(view: &View, now: u64) -> String {
    let others = view.topology.members.keys().copied().filter(|&node| node != view.me);
    [view.me].into_iter().chain(others).map(|node| node_line(view, node, now) + "\n").collect()
}

fn node_line(view: &View, node: NodeId, now: u64) -> String {
    let Contact { profile, ip } = Contact::of(view, node);
    let shard = view.topology.shard_of(node).map(|(_, shard)| shard);
    let is_replica = shard.is_some_and(|shard| shard.primary != Some(node));
    let health = if node == view.me { Default::default() } else { view.health(node) };

    let mut line = String::with_capacity(256);
    let _ = write!(line, "{node} {ip}:{}@{}", profile.port, profile.bus_port);
    if !profile.hostname.is_empty() {
        line.extend([",", &profile.hostname]);
    }
    line += if node == view.me { " myself," } else { " " };
    line += if is_replica { "slave" } else { "master" };
    let (doubt, link) = match health.liveness {
        Liveness::Alive => ("", "connected"),
        Liveness::Suspected => (",fail?", "disconnected"),
        Liveness::Failed => (",fail", "disconnected"),
    };
    let primary = shard.and_then(|shard| shard.primary).filter(|_| is_replica);
    let primary = primary.map_or("-".to_owned(), |primary| primary.to_string());
    // Most nodes are not pinged from here, but by others, who would have told us of a silence.
    let pong = match health.heard_at {
        _ if node == view.me => 0,
        _ if health.liveness == Liveness::Alive => now,
        Some(at) => now.saturating_sub(boot_millis().saturating_sub(at)),
        None => 0,
    };
    let epoch = shard.map_or(0, |shard| shard.config_epoch);
    let _ = write!(line, "{doubt} {primary} 0 {pong} {epoch} {link}");
    if let Some(shard) = shard.filter(|shard| !is_replica && !shard.slots.is_empty()) {
        let _ = write!(line, " {}", shard.slots);
    }
    if let Some((own, _)) = view.topology.shard_of(node).filter(|_| node == view.me && !is_replica)
    {
        let moves = &view.topology.moves;
        let leaving = moves.migrating.iter().filter(|(_, out)| out.source.shard == own);
        let coming = moves.importing.iter().filter(|((_, shard), _)| *shard == own);
        let marks = (leaving.map(|(&slot, out)| (slot, "->-", out.target)))
            .chain(coming.map(|(&(slot, _), &from)| (slot, "-<-", from)));
        for (slot, arrow, peer) in marks {
            let peer = view.topology.shards.get(&peer);
            if let Some(peer) = peer.and_then(|peer| peer.primary.or(peer.nodes.first().copied())) {
                let _ = write!(line, " [{slot}{arrow}{peer}]");
            }
        }
    }
    line
}

pub const REPLICAS: Spec = about_a_node("replicas", replicas).docs(
    "5.0.0",
    "O(N) in the replicas",
    "Describes the replicas of a primary.",
    "node-id",
);

pub const SLAVES: Spec = about_a_node("slaves", replicas).docs(
    "3.0.0",
    "O(N) in the replicas",
    "An older name of CLUSTER REPLICAS.",
    "node-id",
);

fn replicas(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let view = Cluster::of(cx)?.view();
    let node = member(&view, &mut args)?;
    let shard = view.topology.shard_of(node).filter(|(_, shard)| shard.primary == Some(node));
    let (_, shard) = shard.ok_or(Error::new("ERR The specified node is not a master"))?;
    let lines: Vec<_> =
        shard.replicas().map(|replica| node_line(&view, replica, cx.db.now() as u64)).collect();
    cx.reply.bulks(lines.iter());
    Ok(())
}

pub const COUNT_FAILURE_REPORTS: Spec = about_a_node("count-failure-reports", failure_reports)
    .docs(
        "3.0.0",
        "O(1)",
        "Counts the nodes that cannot reach a node, of the three that watch it.",
        "node-id",
    );

fn failure_reports(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let view = Cluster::of(cx)?.view();
    cx.reply.count(view.health(member(&view, &mut args)?).failure_reports);
    Ok(())
}

pub const SLOTS: Spec = query("slots", slots).docs(
    "3.0.0",
    "O(N) in the ranges of slots",
    "Lists each range of slots with its primary and in-sync replicas.",
    "",
);

/// The latest reply to CLUSTER SLOTS, which every client asks for at once when a slot moves.
#[derive(Default)]
pub struct KeptSlots(Mutex<Option<SlotsReply>>);

struct SlotsReply {
    view: Arc<View>,
    preferred: EndpointType,
    reply: Reply,
}

fn slots(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let cluster = Cluster::of(cx)?;
    let (view, preferred) = (cluster.view(), Node::of(cx).config().cluster_preferred_endpoint_type);
    let (mut kept, protocol) = (cluster.kept_slots.0.lock(), cx.reply.protocol);
    kept.take_if(|kept| {
        !Arc::ptr_eq(&kept.view, &view)
            || (kept.preferred, kept.reply.protocol) != (preferred, protocol)
    });
    let kept = kept.get_or_insert_with(|| {
        let mut reply = Reply::new(protocol);
        write_slot_map(&mut reply, &view, preferred);
        SlotsReply { view, preferred, reply }
    });
    cx.reply.raw(&kept.reply.bytes);
    Ok(())
}

fn write_slot_map(reply: &mut Reply, view: &View, preferred: EndpointType) {
    let mut entries = Vec::new();
    for shard in view.topology.shards.values() {
        let Some(primary) = shard.primary else { continue };
        let usable = |node: &NodeId| shard.in_sync.contains_key(node) && !view.has_failed(*node);
        let nodes: Vec<_> = [primary].into_iter().chain(shard.replicas().filter(usable)).collect();
        entries.extend(shard.slots.ranges().map(|range| (range.into_inner(), nodes.clone())));
    }
    entries.sort();
    reply.array(entries.len());
    for ((first, last), nodes) in entries {
        reply.array(2 + nodes.len());
        reply.int(first.into());
        reply.int(last.into());
        for node in nodes {
            let contact = Contact::of(view, node);
            let hostname = &contact.profile.hostname;
            reply.array(4);
            reply.bulk_or_null(
                (preferred != EndpointType::Unknown).then(|| contact.endpoint(preferred)),
            );
            reply.int(contact.profile.port.into());
            reply.bulk(node.to_string());
            let extra = [
                (preferred != EndpointType::Ip).then_some(["ip", &contact.ip]),
                (preferred != EndpointType::Hostname && !hostname.is_empty())
                    .then_some(["hostname", hostname]),
            ];
            reply.map(extra.iter().flatten().count());
            extra.iter().flatten().flatten().for_each(|word| reply.bulk(word));
        }
    }
}

pub const SHARDS: Spec = query("shards", shards).docs(
    "7.0.0",
    "O(N) in the nodes",
    "Lists each shard with its slots and nodes.",
    "",
);

fn shards(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let (view, node) = (Cluster::of(cx)?.view(), Node::of(cx));
    let preferred = node.config().cluster_preferred_endpoint_type;
    let reply = &mut *cx.reply;
    reply.array(view.topology.shards.len());
    for shard in view.topology.shards.values() {
        reply.map(2);
        write_slots(reply, shard);
        reply.bulk("nodes");
        reply.array(shard.nodes.len());
        for id in shard.primary.into_iter().chain(shard.replicas()) {
            let contact = Contact::of(&view, id);
            let hostname = &contact.profile.hostname;
            reply.map(7 + usize::from(!hostname.is_empty()));
            text(reply, "id", id);
            number(reply, "port", contact.profile.port.into());
            text(reply, "ip", &contact.ip);
            text(reply, "endpoint", contact.endpoint(preferred));
            if !hostname.is_empty() {
                text(reply, "hostname", hostname);
            }
            text(reply, "role", if shard.primary == Some(id) { "master" } else { "replica" });
            number(reply, "replication-offset", view.health(id).offset);
            text(reply, "health", health(&view, shard, id));
        }
    }
    Ok(())
}

fn health(view: &View, shard: &Shard, node: NodeId) -> &'static str {
    match (view.has_failed(node), shard.in_sync.contains_key(&node)) {
        (true, _) => "fail",
        (false, true) => "online",
        (false, false) => "loading",
    }
}

pub const STATUS: Spec = query("status", status).docs(
    "7.4.0",
    "O(N) in the nodes",
    "Lists each shard with its epochs, in-sync set and voters.",
    "",
);

fn status(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let view = Cluster::of(cx)?.view();
    let (topology, reply) = (&view.topology, &mut *cx.reply);
    reply.array(topology.shards.len());
    for (id, shard) in &topology.shards {
        reply.map(7);
        text(reply, "id", id);
        write_slots(reply, shard);
        number(reply, "epoch", shard.epoch);
        number(reply, "reign", shard.reign);
        text(reply, "cause", shard.cause);
        number(reply, "guarantees-waived", shard.cause.waives_guarantees().into());
        reply.bulk("nodes");
        reply.array(shard.nodes.len());
        for id in shard.primary.into_iter().chain(shard.replicas()) {
            let Contact { profile, ip } = Contact::of(&view, id);
            reply.map(10);
            text(reply, "id", id);
            text(reply, "ip", ip);
            number(
                reply,
                if profile.tls_port == 0 { "port" } else { "tls-port" },
                profile.port.into(),
            );
            text(reply, "name", &profile.name);
            text(reply, "zone", &profile.zone);
            text(reply, "role", if shard.primary == Some(id) { "master" } else { "replica" });
            number(reply, "in-sync", shard.in_sync.contains_key(&id).into());
            number(reply, "voter", topology.is_voter(id).into());
            number(reply, "replication-offset", view.health(id).offset);
            text(reply, "health", health(&view, shard, id));
        }
    }
    Ok(())
}

fn write_slots(reply: &mut Reply, shard: &Shard) {
    reply.bulk("slots");
    reply.array(2 * shard.slots.ranges().len());
    for range in shard.slots.ranges() {
        reply.int((*range.start()).into());
        reply.int((*range.end()).into());
    }
}

pub(super) fn text(reply: &mut Reply, name: &str, value: impl ToString) {
    reply.bulk(name);
    reply.bulk(value.to_string());
}

pub(super) fn number(reply: &mut Reply, name: &str, value: u64) {
    reply.bulk(name);
    reply.int(i64::try_from(value).unwrap_or(i64::MAX));
}

pub const INFO: Spec =
    query("info", info).docs("3.0.0", "O(N) in the shards", "Sums up the cluster's state.", "");

fn info(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let cluster = Cluster::of(cx)?;
    let (view, traffic) = (cluster.view(), cluster.bus.traffic());
    let topology = &view.topology;
    let (mut ok, mut suspected, mut failed, mut size) = (0, 0, 0, 0);
    for shard in topology.shards.values().filter(|shard| !shard.slots.is_empty()) {
        let doubted =
            shard.primary.is_some_and(|p| p != view.me && view.health(p).failure_reports > 0);
        *match (routes::is_down(&view, shard), doubted) {
            (true, _) => &mut failed,
            (false, true) => &mut suspected,
            (false, false) => &mut ok,
        } += shard.slots.len();
        size += 1;
    }
    let own = topology.shard_of(view.me).map(|(_, shard)| shard);
    let state = if routes::is_ok(&view, &Node::of(cx).config()) { "ok" } else { "fail" };
    let side = cluster.bus.side().get_traffic();
    let fields: &[(&str, &dyn std::fmt::Display)] = &[
        ("cluster_state", &state),
        ("cluster_slots_assigned", &(ok + suspected + failed)),
        ("cluster_slots_ok", &ok),
        ("cluster_slots_pfail", &suspected),
        ("cluster_slots_fail", &failed),
        ("cluster_known_nodes", &(topology.members.len() + usize::from(own.is_none()))),
        ("cluster_size", &size),
        ("cluster_current_epoch", &topology.config_epoch),
        ("cluster_my_epoch", &own.map_or(0, |shard| shard.config_epoch)),
        ("cluster_stats_messages_sent", &traffic.messages_sent.load(Relaxed)),
        ("cluster_stats_messages_received", &traffic.messages_received.load(Relaxed)),
        ("cluster_stats_bytes_sent", &traffic.bytes_sent.load(Relaxed)),
        (
            "total_cluster_links_buffer_limit_exceeded",
            &(traffic.messages_dropped.load(Relaxed) + side.messages_dropped.load(Relaxed)),
        ),
        (
            "cluster_stats_messages_lost",
            &(traffic.messages_lost.load(Relaxed) + side.messages_lost.load(Relaxed)),
        ),
        (
            "cluster_stats_links_broken",
            &(traffic.links_broken.load(Relaxed) + side.links_broken.load(Relaxed)),
        ),
        ("cluster_stats_pubsub_messages_dropped", &side.published_dropped.load(Relaxed)),
        ("cluster_id", &topology.cluster),
        ("cluster_joining", &u8::from(topology.is_joining())),
        (
            "cluster_raft_leader",
            &view.raft.leader.map_or(String::new(), |leader| leader.to_string()),
        ),
        ("cluster_raft_term", &view.raft.term),
        ("cluster_raft_applied_index", &view.raft.applied),
        ("cluster_raft_voters", &topology.voters.len()),
        ("cluster_raft_voter", &u8::from(topology.is_voter(view.me))),
        ("cluster_shard_epoch", &own.map_or(0, |shard| shard.epoch)),
        ("cluster_shard_in_sync_copies", &own.map_or(0, |shard| shard.in_sync.len())),
        (
            "cluster_in_sync",
            &u8::from(own.is_some_and(|shard| shard.in_sync.contains_key(&view.me))),
        ),
        ("cluster_shard_obstacle", &view.obstacle.as_deref().unwrap_or_default()),
        ("cluster_data_damaged", &u8::from(Node::of(cx).storage.is_damaged())),
        ("cluster_shards_wanted", &topology.size().shards),
        ("cluster_replicas_wanted", &topology.size().replicas),
        ("cluster_scaling", &u8::from(topology.layout.is_changing())),
        ("cluster_retired", &u8::from(view.seeding.retired)),
        ("cluster_waiting", &view.seeding.waiting.as_deref().unwrap_or_default()),
    ];
    let mut report = Fields(String::with_capacity(1024));
    fields.iter().for_each(|(name, value)| report.add(name, value));
    cx.reply.verbatim(report.0);
    Ok(())
}

pub const LINKS: Spec =
    query("links", links).docs("7.0.0", "O(N) in the links", "Lists the open bus connections.", "");

fn links(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let cluster = Cluster::of(cx)?;
    let view = cluster.view();
    let at: std::collections::HashMap<_, _> = view
        .health
        .iter()
        .filter_map(|(&node, health)| Some((health.bus_address?, node)))
        .collect();
    let links = cluster.bus.traffic().links().into_iter().filter_map(|link| match link.peer {
        Peer::To(address) => Some(("to", *at.get(&address)?, link)),
        Peer::From(node) => view.health.contains_key(&node).then_some(("from", node, link)),
    });
    let links: Vec<_> = links.collect();
    let reply = &mut *cx.reply;
    reply.array(links.len());
    for (direction, node, link) in links {
        let queued = link.queued_bytes.load(Relaxed) as u64;
        reply.map(6);
        text(reply, "direction", direction);
        text(reply, "node", node);
        number(
            reply,
            "create-time",
            link.opened.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64,
        );
        text(reply, "events", if queued > 0 { "rw" } else { "r" });
        number(reply, "send-buffer-allocated", queued);
        number(reply, "send-buffer-used", queued);
    }
    Ok(())
}
