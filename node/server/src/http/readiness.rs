//! Whether this node counts as a copy of its data, so that another may be taken down.

use keelkv_control::{Service, View};
use keelkv_engine::Conditions;
use keelkv_replication::{Duty, LinkState};

use crate::Node;

/// Anyone may read the reason, so it names no node, address or size.
pub fn check(node: &Node) -> Result<(), &'static str> {
    unless(node.stopping.is_under_way(), "stopping")?;
    unless(node.engine.conditions().contains(Conditions::LOADING), "loading its data")?;
    if let Some(cluster) = node.cluster() {
        check_member(&cluster.view())?;
    }
    match (node.replication.duty(), node.replication.link().state) {
        (Duty::Lead { .. }, _) | (_, LinkState::Streaming) => Ok(()),
        (_, LinkState::Connecting) => Err("no link to its primary"),
        (_, LinkState::NeedsFullResync | LinkState::Syncing) => Err("copying its primary's data"),
    }
}

/// A Raft majority is not asked for: a working shard serves without one, and must keep its clients.
fn check_member(view: &View) -> Result<(), &'static str> {
    if view.seeding.outside {
        // One that the cluster does not need must not hold up a rolling restart.
        return unless(!view.seeding.retired, "waiting to form or join a cluster");
    }
    let topology = &view.topology;
    let own = topology.shard_of(view.me).filter(|_| view.is_member);
    let (_, shard) = own.ok_or("removed from its cluster")?;
    unless(topology.is_joining(), "joining a cluster")?;
    if shard.slots.is_empty() {
        let is_formed = topology.shards.values().any(|shard| !shard.slots.is_empty());
        unless(!is_formed, "not in a cluster that has slots")?;
        // It may look like a spare, but it has lost its disk, and its shard lacks a copy.
        let name = &view.profile.name;
        let mut others = topology.members.iter().filter(|(id, _)| **id != view.me);
        let has_namesake = !name.is_empty() && others.any(|(_, other)| other.profile.name == *name);
        unless(has_namesake, "waiting to replace the member that has its name")?;
    }
    let why = match view.directive.service {
        Service::Serve | Service::Replica if view.is_in_sync => return Ok(()),
        _ if view.raft.leader.is_none() => "out of service, and no Raft leader is known",
        Service::Serve | Service::Replica => "not in sync with its shard",
        Service::Redirect => "its data is damaged",
        Service::Hold => "its shard is changing its primary",
        Service::Down => "its shard is down",
    };
    Err(why)
}

fn unless(obstacle: bool, why: &'static str) -> Result<(), &'static str> {
    if obstacle { Err(why) } else { Ok(()) }
}
