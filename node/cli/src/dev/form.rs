//! Joins the nodes into a cluster, and describes it.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};

use super::node::{Node, POLL_INTERVAL};
use crate::client::field;
use crate::cluster::status::{self, Member, Shard};

const SETTLE_LIMIT: Duration = Duration::from_secs(60);
/// How long to wait for replicas once the slots are served. Users may have reshaped the cluster, or a resync be long.
const REPLICA_LIMIT: Duration = Duration::from_secs(10);

/// The first `shards` nodes become primaries. Every step can be repeated, so an interrupted run is resumed.
pub async fn form(nodes: &[Node], shards: usize) -> Result<()> {
    let mut primary_ids = Vec::new();
    for (index, node) in nodes[..shards].iter().enumerate() {
        let mut client = node.client().await?;
        if field(&client.text(&["CLUSTER", "INFO"]).await?, "cluster_slots_assigned") == Some("0") {
            let (first, last) = crate::cluster::plan::share(index, shards).into_inner();
            client
                .call(&["CLUSTER", "ADDSLOTSRANGE", &first.to_string(), &last.to_string()])
                .await?;
        }
        primary_ids.push(client.text(&["CLUSTER", "MYID"]).await?);
    }
    for node in &nodes[1..] {
        node.client()
            .await?
            .call(&["CLUSTER", "MEET", "127.0.0.1", &nodes[0].port.to_string()])
            .await?;
    }
    wait_for_all_slots(nodes).await?;
    for (node, primary_id) in nodes[shards..].iter().zip(primary_ids.iter().cycle()) {
        node.client().await?.call(&["CLUSTER", "REPLICATE", primary_id]).await?;
    }
    Ok(())
}

async fn wait_for_all_slots(nodes: &[Node]) -> Result<()> {
    for node in nodes {
        let settle = async {
            let mut client = node.client().await?;
            while field(&client.text(&["CLUSTER", "INFO"]).await?, "cluster_state") != Some("ok") {
                sleep(POLL_INTERVAL).await;
            }
            anyhow::Ok(())
        };
        let late = || {
            format!("the node on port {} does not see all the slots served; see its log", node.port)
        };
        timeout(SETTLE_LIMIT, settle).await.ok().with_context(late)??;
    }
    Ok(())
}

/// A table of the slot ranges and their nodes, once the cluster serves.
pub async fn wait_for_slot_map(nodes: &[Node]) -> Result<String> {
    wait_for_all_slots(nodes).await?;
    let is_whole = |shards: &[Shard]| shards.iter().flat_map(Shard::copies).count() >= nodes.len();
    let settle = async {
        for node in nodes {
            while shards(node).await.is_ok_and(|shards| !is_whole(&shards)) {
                sleep(POLL_INTERVAL).await;
            }
        }
    };
    timeout(REPLICA_LIMIT, settle).await.ok();
    let describe = |Member { address, .. }: &Member| {
        let own = nodes.iter().find(|node| *address == format!("127.0.0.1:{}", node.port));
        own.map_or(address.clone(), |node| format!("{address} (pid {})", node.pid()))
    };
    let mut table = format!("{:<14}{:<32}Replicas\n", "Slots", "Primary");
    for shard in shards(&nodes[0]).await? {
        let primary = shard.primary().map_or(String::new(), describe);
        let replicas = shard.copies().filter(|member| !member.is_primary).map(describe);
        let replicas = Vec::from_iter(replicas).join(", ");
        table += format!("{:<13} {primary:<32}{replicas}", shard.slots).trim_end();
        table.push('\n');
    }
    Ok(table)
}

async fn shards(node: &Node) -> Result<Vec<Shard>> {
    let mut shards = status::shards(&mut node.client().await?).await?;
    shards.sort_by_key(Shard::rank);
    Ok(shards)
}
