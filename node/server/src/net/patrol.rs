//! Disconnects the clients that have been idle for too long, or that hold too much memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use keelkv_engine::{Client, ClientId, ClientKind, Mode};

use crate::Node;
use crate::config::Config;

const PERIOD: Duration = Duration::from_millis(250);
/// A client with a buffer this large brings the next round forward, to no sooner than the rest.
const LARGE_BYTES: usize = 1 << 20;
const LEAST_REST: Duration = Duration::from_millis(2);

pub async fn patrol(node: Arc<Node>) {
    let mut over_soft_limit = BTreeMap::new();
    loop {
        tokio::time::timeout(PERIOD, node.large_client.notified()).await.ok();
        let started = Instant::now();
        // Replication looks after its own links.
        let mut clients = node.engine.clients.all();
        clients.retain(|client| matches!(client.kind(), ClientKind::Normal | ClientKind::PubSub));
        close_idle(&node, &clients);
        over_soft_limit = enforce_output_limits(&node, &clients, &over_soft_limit);
        enforce_fixed_limit(&node, clients);
        enforce_client_budget(&node);
        // With many clients, rounds must not take up a worker.
        tokio::time::sleep(LEAST_REST.max(started.elapsed() * 10).min(PERIOD)).await;
    }
}

/// A client can fill the memory in much less than a period.
#[inline]
pub fn note_buffer(node: &Node, bytes: usize) {
    if bytes > LARGE_BYTES && node.config().get_fixed_client_limit() != 0 {
        node.large_client.notify_one();
    }
}

#[inline]
pub fn hard_output_limit(config: &Config, mode: Mode) -> usize {
    let kind =
        if mode.contains(Mode::SUBSCRIBED) { ClientKind::PubSub } else { ClientKind::Normal };
    config.client_output_buffer_limit.of(kind).hard_bytes
}

/// With more output than this, a client would be disconnected under one limit or the other.
#[inline]
pub fn most_output(node: &Node, config: &Config, mode: Mode, has_permit: bool) -> Option<usize> {
    let shared = if mode.contains(Mode::NO_EVICT) {
        0
    } else {
        node.engine.get_client_budget().map_or_else(
            || config.get_fixed_client_limit(),
            |budget| {
                let can_be_exempt = has_permit || node.buffer_permit.available_permits() > 0;
                budget.limit_bytes + if can_be_exempt { budget.exempt_bytes } else { 0 }
            },
        )
    };
    [hard_output_limit(config, mode), shared].into_iter().filter(|&limit| limit != 0).min()
}

/// For a client whose reply has passed [`most_output`].
pub fn drop_for_reply(node: &Node, client: &Client, mode: Mode, bytes: usize) {
    if (1..bytes).contains(&hard_output_limit(&node.config(), mode)) {
        drop_for_output(node, client);
    } else {
        drop_for_memory(node, client, bytes);
    }
}

pub fn drop_for_output(node: &Node, client: &Client) {
    if client.is_closed() {
        return;
    }
    tracing::warn!(
        client = client.endpoints.remote,
        "Closing a client that is over client-output-buffer-limit"
    );
    node.engine.stats.local().output_limit_disconnections.add(1);
    client.close();
}

fn close_idle(node: &Node, clients: &[Arc<Client>]) {
    let (limit, now) = (Duration::from_secs(node.config().timeout as u64), node.engine.clock.now());
    for client in clients.iter().filter(|client| !limit.is_zero() && client.idle(now) > limit) {
        let listens = client.status().mode.intersects(Mode::SUBSCRIBED | Mode::MONITOR);
        if !listens && !client.is_waiting() && !client.is_delayed() {
            client.close();
        }
    }
}

/// Takes and returns since when each client has been over its soft limit.
fn enforce_output_limits(
    node: &Node,
    clients: &[Arc<Client>],
    over_since: &BTreeMap<ClientId, Instant>,
) -> BTreeMap<ClientId, Instant> {
    let (config, mut still_over) = (node.config(), BTreeMap::new());
    for client in clients {
        let (limit, bytes) =
            (config.client_output_buffer_limit.of(client.kind()), client.output_bytes());
        let mut too_much = limit.hard_bytes != 0 && bytes > limit.hard_bytes;
        if limit.soft_bytes != 0 && bytes > limit.soft_bytes {
            let since = over_since.get(&client.id).copied().unwrap_or_else(Instant::now);
            still_over.insert(client.id, since);
            too_much |= since.elapsed() > limit.patience;
        }
        if too_much {
            drop_for_output(node, client);
        }
    }
    still_over
}

fn enforce_fixed_limit(node: &Node, clients: Vec<Arc<Client>>) {
    let limit = node.config().get_fixed_client_limit();
    if limit != 0 {
        evict_largest_clients(node, clients, limit, Client::memory_bytes);
    }
}

/// Applies `maxmemory-clients auto`. Connections call it too, as their memory grows.
pub fn enforce_client_budget(node: &Node) {
    let engine = &node.engine;
    let Some(budget) = engine.get_client_budget() else { return };
    let total = engine.clients.account.get_total();
    if total.used_bytes + budget.retained_bytes > budget.limit_bytes
        && let Some(_exclusive) = node.client_eviction.try_lock()
    {
        // Which borrowed values have outlived their keys is unknown, so each counts in proportion.
        let retained_share = budget.retained_bytes as f64 / total.borrowed_bytes.max(1) as f64;
        let get_size = |client: &Client| {
            let charge = client.get_memory_charge();
            charge.used_bytes + (charge.borrowed_bytes as f64 * retained_share.min(1.0)) as usize
        };
        evict_largest_clients(node, engine.clients.all(), budget.limit_bytes, get_size);
    }
}

fn evict_largest_clients(
    node: &Node,
    mut clients: Vec<Arc<Client>>,
    limit: usize,
    get_size: impl Fn(&Client) -> usize,
) {
    clients.retain(|client| !client.is_closed()); // their memory is about to be freed
    let mut sizes: Vec<_> = clients.iter().map(|client| (get_size(client), client)).collect();
    let mut total: usize = sizes.iter().map(|(bytes, _)| bytes).sum();
    sizes.retain(|(_, client)| !client.status().mode.contains(Mode::NO_EVICT));
    sizes.sort_unstable_by_key(|(bytes, _)| Reverse(*bytes));
    for (bytes, client) in sizes {
        if total <= limit || bytes == 0 {
            break;
        }
        drop_for_memory(node, client, bytes);
        total -= bytes;
    }
}

fn drop_for_memory(node: &Node, client: &Client, bytes: usize) {
    tracing::warn!(
        client = client.endpoints.remote,
        bytes,
        "Closing a client for maxmemory-clients"
    );
    node.engine.stats.local().evicted_clients.add(1);
    client.close();
}
