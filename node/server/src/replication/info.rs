//! INFO's Replication section.

use std::time::Instant;

use keelkv_replication::{Duty, FailoverState, Id, LinkState};

use super::reported_primary;
use crate::Node;
use crate::info::Fields;

pub fn section(node: &Node, out: &mut Fields) {
    let (replication, config) = (&node.replication, node.config());
    let (duty, point) = (replication.duty(), node.log.point());
    out.add("role", if matches!(duty, Duty::Lead { .. }) { "master" } else { "slave" });
    if let Some((host, port)) = reported_primary(&duty) {
        let link = replication.link();
        let up = link.state == LinkState::Streaming;
        let seconds_since = |at: Option<Instant>| at.map_or(-1, |at| at.elapsed().as_secs() as i64);
        out.add("master_host", host);
        out.add("master_port", port);
        out.add("master_link_status", if up { "up" } else { "down" });
        out.add("master_last_io_seconds_ago", seconds_since(link.last_heard.filter(|_| up)));
        out.flag("master_sync_in_progress", link.state == LinkState::Syncing);
        out.add("slave_read_repl_offset", point.offset);
        out.add("slave_repl_offset", point.offset);
        if !up {
            out.add("master_link_down_since_seconds", seconds_since(link.down_since));
        }
        out.flag("slave_read_only", config.replica_read_only);
    }
    let replicas = replication.followers.reports();
    out.add("connected_slaves", replicas.len());
    if config.min_replicas_to_write > 0 && config.min_replicas_max_lag > 0 {
        out.add(
            "min_slaves_good_slaves",
            replication.followers.good(replication.settings().max_lag),
        );
    }
    for (index, replica) in replicas.iter().enumerate() {
        let (host, port, offset, lag) =
            (&replica.host, replica.port, replica.acknowledged, replica.silent_for.as_secs());
        let state = if replica.online { "online" } else { "send_bulk" };
        out.add(
            format!("slave{index}"),
            format_args!("ip={host},port={port},state={state},offset={offset},lag={lag}"),
        );
    }
    let failover = match replication.failover.state() {
        FailoverState::None => "no-failover",
        FailoverState::WaitingForSync => "waiting-for-sync",
        FailoverState::InProgress => "failover-in-progress",
    };
    out.add("master_failover_state", failover);
    let previous = point.history.ancestors.last();
    out.add("master_replid", point.history.id);
    out.add("master_replid2", previous.map_or(Id::default(), |(id, _)| *id));
    out.add("master_repl_offset", point.offset);
    out.add("second_repl_offset", previous.map_or(-1, |(_, end)| *end as i64 + 1));
    let start = replication.has_backlog().then(|| node.log.start());
    out.flag("repl_backlog_active", start.is_some());
    out.add("repl_backlog_size", config.repl_backlog_size);
    out.add("repl_backlog_first_byte_offset", start.map_or(0, |start| start + 1));
    out.add("repl_backlog_histlen", start.map_or(0, |start| point.offset.saturating_sub(start)));
}

/// Replication's lines in the Stats section.
pub fn stats(node: &Node, out: &mut Fields) {
    let counts = node.replication.followers.sync_counts();
    out.add("sync_full", counts.full);
    out.add("sync_partial_ok", counts.partial_accepted);
    out.add("sync_partial_err", counts.partial_refused);
}
