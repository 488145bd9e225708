//! The metrics of a cluster's node. Each describes its own shard, so their number stays the same as
//! the cluster grows.

use std::sync::atomic::Ordering::Relaxed;

use keelkv_control::View;

use super::text::Metrics;
use crate::cluster::overview::{CAUSES, Shard};
use crate::cluster::{Cluster, is_down};

pub fn write(cluster: &Cluster, out: &mut Metrics) {
    let view = cluster.view();
    // Such a node is a cluster of one, whose figures would pass for those of the real one.
    if view.seeding.outside {
        return;
    }
    whole(&view, out);
    own_shard(&view, out);
    raft(&view, out);
    out.family("failovers_total", "Times that this node became its shard's primary.");
    for (_, cause) in CAUSES {
        out.sample(&[("cause", cause)], cluster.failovers.promotions(cause));
    }
    let traffic = cluster.bus.traffic();
    let (sent, dropped) = (&traffic.bytes_sent, &traffic.messages_dropped);
    out.single("bus_sent_bytes_total", "Bytes of Raft, gossip and leases.", sent.load(Relaxed));
    out.single("bus_dropped_messages_total", "Messages that were not sent.", dropped.load(Relaxed));
    let side = cluster.bus.side().get_traffic();
    let broken = traffic.links_broken.load(Relaxed) + side.links_broken.load(Relaxed);
    out.single("bus_broken_links_total", "Outgoing bus connections that failed.", broken);
    out.single(
        "pubsub_dropped_messages_total",
        "Published messages that did not reach another node.",
        side.published_dropped.load(Relaxed),
    );
}

fn whole(view: &View, out: &mut Metrics) {
    let (topology, shards) = (&view.topology, view.topology.shards.values());
    let failed = topology.members.keys().filter(|&&node| view.has_failed(node));
    let served = shards.clone().filter(|shard| !is_down(view, shard));
    let served: usize = served.map(|shard| shard.slots.len()).sum();
    let serving = shards.filter(|shard| !shard.slots.is_empty());
    out.single("cluster_nodes", "Members of the cluster.", topology.members.len());
    out.single("cluster_failed_nodes", "Members that do not answer.", failed.count());
    out.single("cluster_shards", "Shards that have slots.", serving.count());
    out.single("cluster_served_slots", "Slots that have a working primary, of 16384.", served);
    out.flag("cluster_scaling", "Whether it is changing size.", topology.layout.is_changing());
    let moves = topology.moves.list.iter().filter(|entry| entry.is_running());
    let atomic: usize = moves.map(|entry| entry.slots.len()).sum();
    out.family("cluster_moving_slots", "Slots on their way to another shard.");
    out.sample(&[("method", "atomic")], atomic);
    out.sample(&[("method", "by_key")], topology.moves.migrating.len());
}

fn own_shard(view: &View, out: &mut Metrics) {
    let Some((id, shard)) = view.topology.shard_of(view.me) else { return };
    let (node, id, profile) = (view.me.to_string(), id.to_string(), &view.profile);
    let labels = [("id", &*node), ("name", &profile.name), ("zone", &profile.zone), ("shard", &id)];
    out.family("node_info", "Which node this is.").sample(&labels, 1);
    out.flag("in_sync", "Whether this node holds every acknowledged write.", view.is_in_sync);
    let copies = Shard::of(view, shard).copies().count();
    out.single("shard_nodes", "Members of this node's shard.", shard.nodes.len());
    out.single("shard_in_sync_copies", "Members of it that are up and in sync.", copies);
    out.single("shard_slots", "Slots that it owns.", shard.slots.len());
    out.single("shard_epoch", "Rises with each change of its primary or members.", shard.epoch);
    let help = "Whether its latest failover may have lost acknowledged writes.";
    out.flag("shard_guarantees_waived", help, shard.cause.waives_guarantees());
}

fn raft(view: &View, out: &mut Metrics) {
    let (raft, topology) = (view.raft, &view.topology);
    out.flag("raft_has_leader", "Whether this node knows of a Raft leader.", raft.leader.is_some());
    out.flag("raft_leader", "Whether this node is that leader.", raft.leader == Some(view.me));
    out.flag("raft_voter", "Whether this node votes.", topology.is_voter(view.me));
    out.single("raft_voters", "Members that vote.", topology.voters.len());
    out.single("raft_term", "Rises with each election.", raft.term);
    out.single("raft_applied_index", "The last entry that this node has applied.", raft.applied);
}
