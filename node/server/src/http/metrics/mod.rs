//! /metrics.

mod cluster;
mod text;

use std::collections::{BTreeMap, HashMap};

use keelkv_engine::stats::CommandCounters;
use keelkv_engine::stats::Counter;

use self::text::Metrics;
use super::readiness;
use crate::cluster::overview::show_address;
use crate::{Node, VERSION, info};

/// A field of INFO, the metric that it becomes, and what that means.
#[rustfmt::skip]
const FROM_INFO: &[[&str; 3]] = &[
    ["uptime_in_seconds", "uptime_seconds", "Time since the process started."],
    ["used_cpu_user", "cpu_user_seconds_total", "Processor time outside the kernel."],
    ["used_cpu_sys", "cpu_system_seconds_total", "Processor time in the kernel."],
    ["connected_clients", "connected_clients", "Clients that are connected, without replicas."],
    ["maxclients", "max_clients", "The setting maxclients."],
    ["blocked_clients", "blocked_clients", "Clients that wait in a blocking command."],
    ["total_connections_received", "connections_total", "Connections that were accepted."],
    ["rejected_connections", "rejected_connections_total", "Connections that were turned away."],
    ["acl_access_denied_auth", "failed_logins_total", "Logins with a wrong name or password."],
    ["total_net_input_bytes", "received_bytes_total", "Bytes from clients."],
    ["total_net_output_bytes", "sent_bytes_total", "Bytes to clients."],
    ["used_memory", "memory_used_bytes", "Memory that is allocated."],
    ["used_memory_rss", "memory_resident_bytes", "Memory that the system has given the process."],
    ["used_memory_peak", "memory_peak_bytes", "The most memory that was allocated."],
    ["maxmemory", "memory_max_bytes", "The setting maxmemory; 0 is no limit."],
    ["keyspace_hits", "keyspace_hits_total", "Reads that found their key."],
    ["keyspace_misses", "keyspace_misses_total", "Reads that did not find their key."],
    ["expired_keys", "expired_keys_total", "Keys that were deleted at their deadline."],
    ["evicted_keys", "evicted_keys_total", "Keys that were deleted to stay under maxmemory."],
    ["pubsub_channels", "pubsub_channels", "Channels that have a subscriber here."],
    ["loading", "loading", "Whether data is being loaded."],
    ["rdb_last_save_time", "last_save_timestamp_seconds", "When the latest snapshot was saved."],
    ["rdb_saves_consecutive_failures", "save_failures", "Snapshots that have failed in a row."],
    ["aof_enabled", "aof_enabled", "Whether the AOF is on."],
    ["aof_current_size", "aof_size_bytes", "The size of the AOF's files."],
    ["aof_delayed_fsync", "aof_delayed_syncs_total", "Syncs of the AOF that were late."],
    ["aof_rewrites_consecutive_failures", "aof_rewrite_failures", "Rewrites that have failed in a row."],
    ["connected_slaves", "connected_replicas", "Replicas that are connected to this node."],
    ["master_repl_offset", "replication_offset_bytes", "The end of this node's log."],
    ["sync_full", "full_resyncs_total", "Replicas that were sent all the data."],
    ["sync_partial_ok", "partial_resyncs_total", "Replicas that continued where they were."],
];

/// The upper bounds of the latency histogram's buckets.
const BOUNDS_MICROS: [u32; 12] =
    [2, 5, 10, 25, 100, 250, 1_000, 2_500, 10_000, 100_000, 1_000_000, 10_000_000];

pub fn render(node: &Node) -> String {
    let out = &mut Metrics::default();
    out.family("build_info", "The server's version.").sample(&[("version", VERSION)], 1);
    out.flag("ready", "Whether /readyz says yes.", readiness::check(node).is_ok());
    let report = info::report(node, &[]);
    let fields: HashMap<_, _> = report.lines().filter_map(|line| line.split_once(':')).collect();
    for [field, name, help] in FROM_INFO {
        out.single(name, help, fields.get(field).unwrap_or(&"0"));
    }
    let says = |field, value| fields.get(field) == Some(&value);
    out.flag("primary", "Whether this node is a primary.", says("role", "master"));
    let is_failing = says("aof_last_write_status", "err");
    out.flag("aof_failing", "Whether the disk refuses the AOF's writes.", is_failing);
    keyspace(node, out);
    replicas(node, out);
    commands(node, out);
    if let Some(cluster) = node.cluster() {
        cluster::write(cluster, out);
    }
    std::mem::take(&mut out.text)
}

fn keyspace(node: &Node, out: &mut Metrics) {
    let sizes = (0..node.engine.databases()).map(|db| (db.to_string(), node.engine.db_size(db)));
    let sizes: Vec<_> = sizes.filter(|(db, size)| db == "0" || size.keys > 0).collect();
    out.family("keys", "Keys in each database.");
    sizes.iter().for_each(|(db, size)| out.sample(&[("db", db)], size.keys));
    out.family("expiring_keys", "Keys that have a deadline.");
    sizes.iter().for_each(|(db, size)| out.sample(&[("db", db)], size.volatile));
}

fn replicas(node: &Node, out: &mut Metrics) {
    let report = node.replication.report();
    // Two replicas may announce one address, but a series must not appear twice.
    let mut lags = BTreeMap::<_, u64>::new();
    for replica in report.replicas.iter().filter(|replica| replica.online) {
        let lag = lags.entry(show_address(&replica.host, replica.port)).or_default();
        *lag = report.position.offset.saturating_sub(replica.acknowledged).max(*lag);
    }
    out.family("replica_lag_bytes", "How much of the log a replica has yet to acknowledge.");
    lags.iter().for_each(|(address, lag)| out.sample(&[("replica", address)], lag));
}

fn commands(node: &Node, out: &mut Metrics) {
    type Pick = fn(&CommandCounters) -> &Counter;
    let stats = &node.engine.stats;
    let total = |id: usize, pick: Pick| stats.total(|all| pick(&all.commands[id]));
    let counters: [(_, _, Pick); 3] = [
        ("commands_total", "Calls that ran.", |all| &all.calls),
        ("failed_commands_total", "Calls that ran and gave an error.", |all| &all.failed),
        ("rejected_commands_total", "Calls that were refused or redirected.", |all| &all.rejected),
    ];
    let mut used: Vec<_> = node.engine.commands.all().collect();
    used.retain(|command| counters.iter().any(|&(.., pick)| total(command.id, pick) > 0));
    for (name, help, pick) in counters {
        out.family(name, help);
        for command in &used {
            out.sample(&[("command", &command.name)], total(command.id, pick));
        }
    }
    out.histogram("command_duration_seconds", "How long calls ran, without waits for replicas.");
    for command in used.iter().filter(|_| node.config().latency_tracking) {
        let (histogram, label) =
            (stats.totals().histogram(command.id), ("command", &*command.name));
        for micros in BOUNDS_MICROS {
            let within = histogram.0.iter().rfind(|(nanos, _)| *nanos <= u64::from(micros) * 1000);
            let bound = (f64::from(micros) / 1e6).to_string();
            out.part("_bucket", &[label, ("le", &bound)], within.map_or(0, |(_, calls)| *calls));
        }
        out.part("_bucket", &[label, ("le", "+Inf")], histogram.calls());
        out.part("_sum", &[label], stats.nanos(total(command.id, |all| &all.ticks)) as f64 / 1e9);
        out.part("_count", &[label], histogram.calls());
    }
    out.family("errors_total", "Error replies, by their first word.");
    stats.errors().iter().for_each(|(code, count)| out.sample(&[("code", code)], count));
}
