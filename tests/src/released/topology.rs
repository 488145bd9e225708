//! A cluster's nodes, roles and slots, as CLUSTER NODES reports them.

use super::server::Server;
use crate::harness::wait_until;

pub const SHARD_COUNT: usize = 2;
pub const NODE_COUNT: usize = 4;

/// One line of CLUSTER NODES, without the fields that a restart changes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeRecord {
    pub id: String,
    /// `None` for a primary.
    pub primary_id: Option<String>,
    pub slots: String,
}

/// Sorted by id.
pub fn parse_nodes(cluster_nodes: &str) -> Vec<NodeRecord> {
    let mut records = Vec::from_iter(cluster_nodes.lines().map(|line| {
        let fields = Vec::from_iter(line.split(' '));
        let primary_id = (fields[3] != "-").then(|| fields[3].into());
        NodeRecord { id: fields[0].into(), primary_id, slots: fields[8..].join(" ") }
    }));
    records.sort();
    records
}

pub fn read_nodes(server: &Server) -> Vec<NodeRecord> {
    parse_nodes(&server.node.client().run("CLUSTER NODES").text())
}

/// Each node's id with the slots of its shard, whichever node is the primary.
pub fn list_shard_slots(records: &[NodeRecord]) -> Vec<(&str, &str)> {
    let find_slots = |id: &String| &records.iter().find(|record| record.id == *id).unwrap().slots;
    records
        .iter()
        .map(|record| {
            (&*record.id, &**find_slots(record.primary_id.as_ref().unwrap_or(&record.id)))
        })
        .collect()
}

/// The primary of the shard that has the nodes `shard_index` and `shard_index + SHARD_COUNT`.
#[track_caller]
pub fn find_primary(servers: &[Server], shard_index: usize) -> &Server {
    let mut members = servers.iter().skip(shard_index).step_by(SHARD_COUNT);
    members.find(|server| server.node.client().info("role") == "master").expect("a primary")
}

/// Waits until all nodes agree on the topology, and each shard has a primary and a connected in-sync replica.
#[track_caller]
pub fn wait_until_healthy(servers: &[Server]) {
    let is_healthy = |server: &Server| {
        let mut client = server.node.client();
        let (cluster, replication) = (client.run("CLUSTER INFO"), client.run("INFO replication"));
        let has_field = |name, value| cluster.field(name).as_deref() == Some(value);
        has_field("cluster_state", "ok")
            && has_field("cluster_slots_ok", "16384")
            && has_field("cluster_shard_in_sync_copies", "2")
            && match replication.field("master_link_status") {
                Some(status) => status == "up",
                None => replication.field("connected_slaves").as_deref() == Some("1"),
            }
            && read_nodes(server) == read_nodes(&servers[0])
    };
    wait_until("every shard has two in-sync nodes", || servers.iter().all(is_healthy));
}
