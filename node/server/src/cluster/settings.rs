//! From the server's settings to the control plane's.

use std::net::IpAddr;

use keelkv_control::{Profile, Settings, Size};

use crate::config::{Config, ReplicationMode, Value};

pub(crate) const MAX_REPLICAS: u16 = 255;
const BUS_PORT_OFFSET: u16 = 10_000;
/// Below 10 ms no lease could be renewed in time; above a year, nothing changes.
const NODE_TIMEOUTS: std::ops::RangeInclusive<u64> = 10..=365 * 86_400_000;

/// Text that goes into CLUSTER NODES, and so must not look like its separators.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label(pub String);

fn fits_a_label(c: char) -> bool {
    c.is_ascii_graphic() && !",=@\"'\\".contains(c)
}

impl Value for Label {
    fn parse(text: &str) -> Result<Self, String> {
        if text.len() > 255 || !text.chars().all(fits_a_label) {
            return Err(
                "must be at most 255 characters, without spaces, quotes or any of , = @ \\".into(),
            );
        }
        Ok(Self(text.into()))
    }

    fn render(&self) -> String {
        self.0.clone()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hostname(pub String);

impl Value for Hostname {
    fn parse(text: &str) -> Result<Self, String> {
        if text.len() > 255 {
            return Err("Hostnames must be less than 256 characters".into());
        }
        if !text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '.') {
            return Err(
                "Hostnames may only contain alphanumeric characters, hyphens or dots".into()
            );
        }
        Ok(Self(text.into()))
    }

    fn render(&self) -> String {
        self.0.clone()
    }
}

pub(super) fn default_bus_port(port: u16) -> Option<u16> {
    port.checked_add(BUS_PORT_OFFSET)
}

pub(super) fn bus_port(config: &Config) -> Option<u16> {
    nonzero(config.cluster_port).or_else(|| default_bus_port(config.main_port()))
}

fn nonzero(port: u16) -> Option<u16> {
    (port != 0).then_some(port)
}

/// The address listened on, if there is just one. Peers can answer only to that.
fn only_address(config: &Config) -> Option<IpAddr> {
    let [address] = &config.bind.0[..] else { return None };
    address.parse().ok().filter(|ip: &IpAddr| !ip.is_unspecified())
}

pub(crate) fn source_address(config: &Config) -> Option<IpAddr> {
    config.bind_source_addr.or_else(|| only_address(config))
}

/// With seeds, a node needs a name that outlives its disk and its address.
fn name(config: &Config) -> String {
    let given = &config.cluster_announce_human_nodename.0;
    if !given.is_empty() || config.cluster_seeds.is_empty() {
        return given.clone();
    }
    let host = rustix::system::uname();
    let mut name = format!("{}:{}", host.nodename().to_string_lossy(), config.main_port());
    if only_address(config).is_some() {
        // Other nodes of this machine may have the same port.
        name = format!("{name}:{}", config.dir);
    }
    name.replace(|c| !fits_a_label(c), "_")
}

pub(crate) fn control_settings(config: &Config) -> Settings {
    let announced = &config.cluster_announce_ip.0;
    let ip: Option<IpAddr> = announced.parse().ok();
    let tls_port = nonzero(config.cluster_announce_tls_port).filter(|_| config.tls_cluster);
    let port = tls_port.or(nonzero(config.cluster_announce_port)).unwrap_or(config.main_port());
    let profile = Profile {
        ip: ip.or_else(|| only_address(config)),
        ip_alias: if ip.is_some() { String::new() } else { announced.clone() },
        port,
        tls_port: if config.tls_cluster { port } else { 0 },
        bus_port: nonzero(config.cluster_announce_bus_port).or(bus_port(config)).unwrap_or(0),
        hostname: config.cluster_announce_hostname.0.clone(),
        name: name(config),
        machine: config.cluster_announce_machine.0.clone(),
        size: nonzero(config.cluster_shards)
            .map(|shards| Size { shards, replicas: config.cluster_replicas }),
        incarnation: 0,
        zone: config.availability_zone.0.clone(),
        migration_barrier: config
            .cluster_allow_replica_migration
            .then_some(config.cluster_migration_barrier),
    };
    Settings {
        node_timeout: config
            .cluster_node_timeout
            .clamp(*NODE_TIMEOUTS.start(), *NODE_TIMEOUTS.end()),
        asynchronous: config.replication_mode == ReplicationMode::Async,
        priority: if config.cluster_replica_no_failover { 0 } else { config.replica_priority },
        has_seeds: !config.cluster_seeds.is_empty(),
        profile,
    }
}
