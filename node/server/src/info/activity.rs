//! The sections of INFO about clients and their commands.

use keelkv_engine::{Client, ClientKind, Topic};

use super::Fields;
use super::history::traffic;
use crate::Node;

pub fn clients(node: &Node, out: &mut Fields) {
    let mut clients = node.engine.clients.all();
    clients.retain(|client| client.kind() != ClientKind::Replica);
    let count =
        |counts: fn(&Client) -> bool| clients.iter().filter(|client| counts(client)).count();
    let most =
        |bytes: fn(&Client) -> usize| clients.iter().map(|client| bytes(client)).max().unwrap_or(0);
    out.add("connected_clients", clients.len());
    out.add("maxclients", node.config().maxclients);
    out.add("client_recent_max_input_buffer", most(|client| client.traffic.pending_input.get()));
    out.add("client_recent_max_output_buffer", most(Client::output_bytes));
    out.add("blocked_clients", count(Client::is_waiting));
    out.add("tracking_clients", node.engine.pushes.tracking.clients());
    out.add("pubsub_clients", count(|client| client.kind() == ClientKind::PubSub));
    out.add("watching_clients", count(|client| client.status().watched_keys > 0));
    let waits = node.engine.waits();
    out.add("clients_in_timeout_table", waits.clients_with_timeout);
    out.add("total_blocking_keys", waits.keys);
    out.add("total_blocking_keys_on_nokey", waits.keys_awaiting_loss);
}

pub fn stats(node: &Node, out: &mut Fields) {
    let (totals, pushes) = (node.engine.stats.totals(), &node.engine.pushes);
    let [commands, input, output] = traffic(&totals);
    let [command_rate, input_rate, output_rate] = node.history.rates();
    out.add("total_connections_received", totals.of(|all| &all.connections));
    out.add("total_commands_processed", commands);
    out.add("instantaneous_ops_per_sec", command_rate.round());
    out.add("total_net_input_bytes", input);
    out.add("total_net_output_bytes", output);
    out.add("instantaneous_input_kbps", format_args!("{:.2}", input_rate / 1024.0));
    out.add("instantaneous_output_kbps", format_args!("{:.2}", output_rate / 1024.0));
    out.add("rejected_connections", totals.of(|all| &all.rejected_connections));
    out.add("expired_subkeys", totals.of(|all| &all.expired_fields));
    out.add("expired_keys", totals.of(|all| &all.expired_keys));
    crate::replication::stats(node, out);
    out.add("migrate_cached_sockets", node.couriers.idle_connections());
    out.add("evicted_keys", totals.of(|all| &all.evicted_keys));
    out.add("evicted_scripts", totals.of(|all| &all.evicted_scripts));
    out.add("evicted_clients", totals.of(|all| &all.evicted_clients));
    let (current, total) = node.engine.millis_over_limit();
    out.add("total_eviction_exceeded_time", total);
    out.add("current_eviction_exceeded_time", current);
    out.add("keyspace_hits", totals.of(|all| &all.hits));
    out.add("keyspace_misses", totals.of(|all| &all.misses));
    out.add("pubsub_channels", pushes.pubsub.count(Topic::Channel));
    out.add("pubsub_patterns", pushes.pubsub.count(Topic::Pattern));
    out.add("pubsubshard_channels", pushes.pubsub.count(Topic::Shard));
    // Nothing here forks.
    out.add("latest_fork_usec", 0);
    out.add("total_forks", 0);
    out.add("tracking_total_keys", pushes.tracking.keys());
    out.add("tracking_total_items", pushes.tracking.readers());
    out.add("tracking_total_prefixes", pushes.tracking.prefixes());
    out.add("total_error_replies", totals.of(|all| &all.error_replies));
    out.add("total_reads_processed", totals.of(|all| &all.reads));
    out.add(
        "client_query_buffer_limit_disconnections",
        totals.of(|all| &all.input_limit_disconnections),
    );
    out.add(
        "client_output_buffer_limit_disconnections",
        totals.of(|all| &all.output_limit_disconnections),
    );
    out.add("acl_access_denied_auth", totals.of(|all| &all.denied_logins));
    out.add("acl_access_denied_cmd", totals.of(|all| &all.denied_commands));
    out.add("acl_access_denied_key", totals.of(|all| &all.denied_keys));
    out.add("acl_access_denied_channel", totals.of(|all| &all.denied_channels));
}

pub fn commands(node: &Node, out: &mut Fields) {
    let (stats, totals) = (&node.engine.stats, node.engine.stats.totals());
    for command in node.engine.commands.all() {
        let calls = totals.of(|all| &all.commands[command.id].calls);
        let rejected = totals.of(|all| &all.commands[command.id].rejected);
        if calls + rejected == 0 {
            continue;
        }
        let failed = totals.of(|all| &all.commands[command.id].failed);
        let micros = stats.nanos(totals.of(|all| &all.commands[command.id].ticks)) as f64 / 1e3;
        let each = micros / calls.max(1) as f64;
        out.add(
            format!("cmdstat_{}", command.name),
            format_args!(
                "calls={calls},usec={micros:.0},usec_per_call={each:.2},\
                 rejected_calls={rejected},failed_calls={failed}"
            ),
        );
    }
}

pub fn errors(node: &Node, out: &mut Fields) {
    for (code, count) in node.engine.stats.errors() {
        let code = code.replace([':', '#'], "_");
        out.add(format!("errorstat_{code}"), format_args!("count={count}"));
    }
}

pub fn latencies(node: &Node, out: &mut Fields) {
    let (config, totals) = (node.config(), node.engine.stats.totals());
    let percentiles = &config.latency_tracking_info_percentiles.0;
    for command in node.engine.commands.all().filter(|_| config.latency_tracking) {
        let histogram = totals.histogram(command.id);
        let show = |&percent: &f64| {
            format!("p{percent}={:.3}", histogram.percentile_nanos(percent) as f64 / 1e3)
        };
        if histogram.calls() > 0 && !percentiles.is_empty() {
            let values: Vec<_> = percentiles.iter().map(show).collect();
            out.add(format!("latency_percentiles_usec_{}", command.name), values.join(","));
        }
    }
}
