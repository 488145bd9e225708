//! `cluster-seeds`: resolves the names again and again, and tells the control plane.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use keelkv_control::{Lookup, Service};
use keelkv_replication::Id;
use parking_lot::Mutex;
use tokio::net::lookup_host;
use tokio::time::sleep;

use super::{Cluster, settings};
use crate::Node;
use crate::config::{Config, Value};

const PAUSE: Duration = Duration::from_secs(1);
const REPORT_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seeds(Vec<Seed>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Seed {
    host: String,
    port: u16,
    bus_port: Option<u16>,
}

impl Seeds {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Value for Seeds {
    const IS_LIST: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let seed = |word: &str| {
            Seed::parse(word).ok_or_else(|| format!("'{word}' is not HOST:PORT[@BUS-PORT]"))
        };
        let words = text.split([',', ' ']).filter(|word| !word.is_empty());
        words.map(seed).collect::<Result<_, _>>().map(Self)
    }

    fn render(&self) -> String {
        let word = |Seed { host, port, bus_port }: &Seed| {
            let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
            format!("{host}:{port}{}", bus_port.map_or(String::new(), |port| format!("@{port}")))
        };
        self.0.iter().map(word).collect::<Vec<_>>().join(",")
    }
}

impl Seed {
    fn parse(word: &str) -> Option<Self> {
        let number = |text: &str| text.parse().ok().filter(|&port| port != 0);
        let (word, bus_port) = match word.split_once('@') {
            Some((word, bus_port)) => (word, Some(number(bus_port)?)),
            None => (word, None),
        };
        let (host, port) = word.rsplit_once(':')?;
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let host = match host.strip_prefix('[') {
            Some(rest) => rest.strip_suffix(']').filter(|ip| ip.parse::<IpAddr>().is_ok())?,
            None => Some(host).filter(|host| !host.is_empty() && host.chars().all(is_plain))?,
        };
        Some(Self { host: host.into(), port: number(port)?, bus_port })
    }

    /// A seed with this node's client port is taken to have its bus port too.
    fn bus_port(&self, config: &Config) -> Option<u16> {
        let own = settings::bus_port(config).filter(|_| self.port == config.main_port());
        self.bus_port.or(own).or(settings::default_bus_port(self.port))
    }
}

pub(crate) fn check_seeds(config: &Config) -> anyhow::Result<()> {
    let Seeds(seeds) = &config.cluster_seeds;
    anyhow::ensure!(
        config.cluster_enabled || seeds.is_empty(),
        "cluster-seeds needs cluster-enabled yes"
    );
    anyhow::ensure!(
        config.cluster_shards == 0 || !seeds.is_empty(),
        "cluster-shards needs cluster-seeds"
    );
    match seeds.iter().find(|seed| seed.bus_port(config).is_none()) {
        Some(Seed { host, port, .. }) => {
            anyhow::bail!("cluster-seeds must give the bus port of {host}:{port}, after an @")
        }
        None => Ok(()),
    }
}

pub(super) fn start(node: &Arc<Node>, cluster: &Arc<Cluster>) {
    let config = node.config();
    if config.cluster_seeds.is_empty() {
        return;
    }
    // A name that is slow to resolve must not hold up the others.
    let watch = |seed: &Seed| {
        let (addresses, port) = (Arc::<Mutex<Vec<SocketAddr>>>::default(), seed.bus_port(&config)?);
        tokio::spawn(resolve(seed.host.clone(), port, cluster.clone(), addresses.clone()));
        Some(addresses)
    };
    let found: Vec<_> = config.cluster_seeds.0.iter().filter_map(watch).collect();
    let name = match &config.cluster_seeds.0[..] {
        [Seed { host, .. }] if host.parse::<IpAddr>().is_err() => {
            Some(host.trim_end_matches('.').to_ascii_lowercase())
        }
        _ => None,
    };
    tokio::spawn(empty_when_retired(node.clone(), cluster.clone()));
    let (node, cluster) = (node.clone(), cluster.clone());
    tokio::spawn(async move {
        loop {
            sleep(REPORT_PAUSE).await;
            let seeds: BTreeSet<_> = found.iter().flat_map(|list| list.lock().clone()).collect();
            let (unix_ms, secret) = (node.engine.clock.now(), Id::random().0);
            let (seeds, name) = (Vec::from_iter(seeds), name.clone());
            cluster.bus.look_up(Lookup { seeds, name, unix_ms, secret });
        }
    });
}

/// A node that has keys is not taken in, so this never deletes those of a later membership.
async fn empty_when_retired(node: Arc<Node>, cluster: Arc<Cluster>) {
    let (mut shown, mut emptied) = (cluster.shown.subscribe(), None);
    while shown.changed().await.is_ok() {
        let view = shown.borrow_and_update().clone();
        if view.seeding.must_discard
            && view.directive.service == Service::Serve
            && emptied.replace(view.me) != Some(view.me)
        {
            while cluster.view().seeding.must_discard && !empty(&node, &cluster).await {
                sleep(REPORT_PAUSE).await;
            }
        }
    }
}

/// False if that has to be tried again.
async fn empty(node: &Node, cluster: &Cluster) -> bool {
    if !super::run(node, &[b"FUNCTION", b"FLUSH"]).await {
        return false;
    }
    if node.engine.is_empty() || !cluster.view().seeding.must_discard {
        return true;
    }
    tracing::info!("Deleting this retired node's keys, which other nodes now hold");
    super::run(node, &[b"FLUSHALL"]).await
}

/// Keeps the last answer while the name does not resolve.
async fn resolve(host: String, port: u16, cluster: Arc<Cluster>, out: Arc<Mutex<Vec<SocketAddr>>>) {
    let mut has_failed = false;
    loop {
        match lookup_host((&*host, port)).await {
            Ok(addresses) => {
                // A node with an address of each family would be greeted twice.
                let is_v6 = cluster.view().profile.ip.is_some_and(|ip| ip.is_ipv6());
                let (ours, others): (Vec<_>, _) = addresses.partition(|at| at.is_ipv6() == is_v6);
                (*out.lock(), has_failed) = (if ours.is_empty() { others } else { ours }, false);
            }
            Err(error) if !std::mem::replace(&mut has_failed, true) => {
                tracing::warn!(%error, "Cannot resolve the seed {host}; trying on");
            }
            Err(_) => {}
        }
        sleep(PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seeds_are_read_as_written_and_bad_ones_are_named() {
        let seeds = Seeds::parse("kv.default.svc:6379, 10.0.0.1:7000@7100 [::1]:1,").unwrap();
        assert_eq!(seeds.render(), "kv.default.svc:6379,10.0.0.1:7000@7100,[::1]:1");
        for bad in ["kv", ":1", "kv:0", "kv:65536", "kv:1@", "::1:6379", "[kv]:1", "redis://kv:1"] {
            assert!(Seeds::parse(&format!("a:1,{bad}")).unwrap_err().contains(bad));
        }
    }
}
