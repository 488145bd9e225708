//! The commands, settings and INFO section of replication.

mod info;
mod role;
mod sync;
mod wait;

use std::convert::Infallible;
use std::time::Duration;

pub use info::{section, stats};
use keelkv_engine::Spec;
use keelkv_replication::{Duty, Settings};

use crate::Node;
use crate::config::{Config, ReplicationMode, Value};

pub const COMMANDS: &[Spec] = &[
    role::REPLICAOF,
    role::SLAVEOF,
    role::FAILOVER,
    role::ROLE,
    sync::REPLCONF,
    sync::SYNC,
    sync::PSYNC,
    wait::WAIT,
    wait::WAITAOF,
];

/// The value of `replicaof`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upstream(pub Option<(String, u16)>);

impl Value for Upstream {
    const IS_LIST: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        match text.split_whitespace().collect::<Vec<_>>()[..] {
            [] => Ok(Self(None)),
            [no, one] if no.eq_ignore_ascii_case("no") && one.eq_ignore_ascii_case("one") => {
                Ok(Self(None))
            }
            [host, port] => {
                Ok(Self(Some((host.into(), port.parse().map_err(|_| "Invalid master port")?))))
            }
            _ => Err("it takes a host and a port".into()),
        }
    }

    fn render(&self) -> String {
        self.0.as_ref().map_or_else(String::new, |(host, port)| format!("{host} {port}"))
    }
}

impl Upstream {
    pub fn duty(&self) -> Duty {
        self.0.clone().map_or(Duty::STANDALONE, |(host, port)| Duty::ReplicaOf {
            host,
            port,
            takeover: false,
        })
    }
}

/// Waits until a standalone node has the role that `replicaof` gave it at start-up.
pub async fn take_standalone_role(node: &Node) {
    let replication = &node.replication;
    replication.in_force(replication.direct(replication.duty())).await;
}

/// Sets `replicaof` to the latest role, which REPLICAOF and either side of a FAILOVER change.
/// Whatever shows or saves the setting calls this first.
pub fn refresh_replicaof(node: &Node) {
    let get_upstream = || Upstream(primary_of(&node.replication.duty()));
    if !node.engine.is_cluster() && get_upstream() != node.config().replicaof {
        let Ok(()) = node.reconfigure(|config| {
            config.replicaof = get_upstream();
            Ok::<_, Infallible>(())
        });
    }
}

pub fn settings(config: &Config) -> Settings {
    let given = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    let password = given(&config.masterauth);
    Settings {
        backlog_bytes: config.repl_backlog_size.0 as u64,
        max_spool_bytes: config.repl_spool_size.0 as u64,
        timeout: Duration::from_secs(config.repl_timeout.into()),
        ping_period: Duration::from_secs(config.repl_ping_replica_period.into()),
        min_replicas: config.min_replicas_to_write,
        max_lag: Duration::from_secs(config.min_replicas_max_lag.into()),
        synchronous: config.cluster_enabled && config.replication_mode == ReplicationMode::Sync,
        announced_host: given(&config.replica_announce_ip),
        announced_port: Some(config.replica_announce_port).filter(|&port| port != 0).unwrap_or(
            if config.tls_replication && config.tls_port != 0 {
                config.tls_port
            } else {
                config.main_port()
            },
        ),
        dialer: config.dialer(),
        credentials: password
            .iter()
            .flat_map(|password| given(&config.masteruser).into_iter().chain([password.clone()]))
            .collect(),
    }
}

/// `None` for a primary. A node that waits for an election is a replica of nobody.
fn reported_primary(duty: &Duty) -> Option<(String, u16)> {
    (!matches!(duty, Duty::Lead { .. })).then(|| primary_of(duty).unwrap_or_default())
}

/// The primary that this node follows.
fn primary_of(duty: &Duty) -> Option<(String, u16)> {
    match duty {
        Duty::Follow { address, .. } => Some((address.ip().to_string(), address.port())),
        Duty::ReplicaOf { host, port, .. } => Some((host.clone(), *port)),
        Duty::Fenced | Duty::Lead { .. } => None,
    }
}
