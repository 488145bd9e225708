//! What the status page draws, as JSON.

use std::collections::BTreeMap;

use keelkv_control::{NodeId, ShardId};
use serde_json::{Value, json};

use super::readiness;
use crate::cluster::overview::{self, Failover, Member, Shard, Vitals};
use crate::cluster::{Cluster, is_down};
use crate::{Node, VERSION};

const FAILOVERS_SHOWN: usize = 20;

pub async fn of(node: &Node) -> Value {
    let mut status = match node.cluster() {
        Some(cluster) => of_cluster(node, cluster).await,
        None => of_standalone(node),
    };
    status["version"] = VERSION.into();
    status["now"] = node.engine.clock.now().into();
    status["not_ready"] = readiness::check(node).err().into();
    status
}

fn of_standalone(node: &Node) -> Value {
    let report = node.replication.report();
    let replicas = report.replicas.iter().map(|replica| {
        json!({
            "address": overview::show_address(&replica.host, replica.port),
            "in_sync": replica.online,
            "lag_bytes": report.position.offset.saturating_sub(replica.acknowledged),
        })
    });
    let me = json!({
        "address": format!("port {}", node.config().main_port()),
        "me": true,
        "primary": !node.engine.is_replica(),
        "in_sync": readiness::check(node).is_ok(),
        "load": load(&Vitals::of(node)),
    });
    let nodes = Value::from_iter([me].into_iter().chain(replicas));
    json!({ "cluster": false, "shards": [{ "nodes": nodes }] })
}

async fn of_cluster(node: &Node, cluster: &Cluster) -> Value {
    let vitals = cluster.vitals(node).await;
    let view = cluster.view();
    let topology = &view.topology;
    let mut shards: Vec<_> =
        topology.shards.iter().map(|(&id, shard)| (id, Shard::of(&view, shard))).collect();
    shards.sort_by_key(|(_, shard)| shard.rank());
    let (ids, shards): (Vec<_>, Vec<_>) = shards.into_iter().unzip();
    let names: BTreeMap<_, _> = ids.iter().copied().zip((0..).map(overview::shard_name)).collect();
    let lags: BTreeMap<_, _> = vitals.values().flat_map(|all| all.lags.iter().copied()).collect();

    let describe = |member: &Member| {
        let id: NodeId = member.id.parse().ok()?;
        Some(json!({
            "id": member.id,
            "name": topology.members.get(&id)?.profile.name,
            "address": member.address,
            "zone": member.zone,
            "me": id == view.me,
            "primary": member.is_primary,
            "in_sync": member.in_sync,
            "down": member.has_failed,
            "voter": member.votes,
            "leader": view.raft.leader == Some(id),
            "lag_bytes": lags.get(&id),
            "load": vitals.get(&id).map(load),
        }))
    };
    let described = ids.iter().zip(&shards).map(|(id, shard)| {
        let ranges = shard.ranges.iter().map(|range| json!([range.start(), range.end()]));
        json!({
            "name": names[id],
            "ranges": Value::from_iter(ranges),
            "down": is_down(&view, &topology.shards[id]),
            "nodes": Value::from_iter(shard.members.iter().filter_map(describe)),
        })
    });
    let moves = topology.moves.list.iter().filter(|entry| entry.is_running()).map(|entry| {
        let (from, to) = (names.get(&entry.source.shard), names.get(&entry.target.shard));
        let ranges = entry.slots.ranges().map(|range| json!([range.start(), range.end()]));
        json!({ "ranges": Value::from_iter(ranges), "from": from, "to": to })
    });
    let moves_by_key = topology.moves.migrating.iter().map(|(slot, outflow)| {
        let (from, to) = (names.get(&outflow.source.shard), names.get(&outflow.target));
        json!({ "ranges": [[slot, slot]], "from": from, "to": to })
    });
    let mut attention = Vec::from_iter(view.seeding.waiting.clone());
    if !view.seeding.outside {
        attention.extend(overview::concerns(&shards, view.raft.leader.is_some()));
    }
    attention.extend(view.obstacle.as_ref().map(|why| format!("this node's shard waits: {why}")));
    let heard = vitals.values().flat_map(|all| all.failovers.iter().cloned());
    let failovers = merge(cluster.failovers.latest().into_iter().chain(heard));
    json!({
        "cluster": true,
        "outside": view.seeding.outside,
        "retired": view.seeding.retired,
        "shards": Value::from_iter(described),
        "moves": Value::from_iter(moves.chain(moves_by_key)),
        "attention": attention,
        "failovers": Value::from_iter(failovers.iter().map(|one| failover(&names, one))),
    })
}

fn load(vitals: &Vitals) -> Value {
    json!({
        "commands_per_second": vitals.commands_per_second,
        "memory_bytes": vitals.memory_bytes,
        "max_memory_bytes": vitals.max_memory_bytes,
        "keys": vitals.keys,
        "clients": vitals.clients,
    })
}

/// Each once, the latest first. A node that was away learns of a failover late, so the earliest
/// sighting has the right time.
fn merge(sightings: impl Iterator<Item = Failover>) -> Vec<Failover> {
    let mut all: Vec<_> = sightings.collect();
    all.sort_by_key(|one| (one.shard, one.reign, one.at));
    all.dedup_by_key(|one| (one.shard, one.reign));
    all.sort_by_key(|one| std::cmp::Reverse((one.at, one.reign)));
    all.truncate(FAILOVERS_SHOWN);
    all
}

fn failover(names: &BTreeMap<ShardId, String>, failover: &Failover) -> Value {
    json!({
        "at": failover.at,
        "shard": names.get(&failover.shard),
        "from": failover.from.map(|id| id.to_string()),
        "to": failover.to.to_string(),
        "cause": failover.cause.to_string(),
        "waived": failover.cause.waives_guarantees(),
    })
}
