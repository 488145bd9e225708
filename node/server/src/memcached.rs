//! Joins the Memcached port to the node.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use anyhow::ensure;
use keelkv_engine::stats::{Counter, Counters};
use keelkv_engine::{BoxFuture, Endpoints, Seen, memory};
use keelkv_memcache::{Conversation, Host, Member, Pool, Service};

use crate::Node;
use crate::config::{EvictionPolicy, Value};

/// Every node has the service, port or not, because others in its cluster forward to it.
pub fn start(node: &Arc<Node>) -> anyhow::Result<()> {
    let service = Service::new(node.engine.clone(), Box::new(Server(Arc::downgrade(node))));
    let config = node.config();
    if !config.memcached_pool.is_empty() {
        ensure!(config.memcached_port != 0, "memcached-pool needs memcached-port");
        ensure!(!config.cluster_enabled, "memcached-pool cannot be used with cluster-enabled");
        service.set_router(Pool::new(&service, &config.memcached_pool));
    }
    node.engine.provide(service);
    Ok(())
}

pub fn service(node: &Node) -> Arc<Service> {
    node.engine.service::<Arc<Service>>().clone()
}

/// `None` unless the client has come in by the Memcached port.
pub fn conversation(node: &Node, endpoints: &Endpoints) -> Option<Box<Conversation>> {
    is_client(node, endpoints).then(|| Box::new(Conversation::new(service(node))))
}

pub fn is_client(node: &Node, endpoints: &Endpoints) -> bool {
    let local = endpoints.local.parse::<SocketAddr>();
    local.is_ok_and(|local| local.port() == node.config().memcached_port)
}

impl Value for Vec<Member> {
    const IS_LIST: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let words = text.split([',', ' ']).filter(|word| !word.is_empty());
        let members: Self = words.map(str::parse).collect::<Result<_, _>>()?;
        let is_repeated = |(index, member): &(usize, &Member)| {
            members[..*index]
                .iter()
                .any(|other| (&other.host, other.port) == (&member.host, member.port))
        };
        match members.iter().enumerate().find(is_repeated) {
            Some((_, member)) => Err(format!("'{member}' is listed twice")),
            None => Ok(members),
        }
    }

    fn render(&self) -> String {
        self.iter().map(Member::to_string).collect::<Vec<_>>().join(",")
    }
}

struct Server(Weak<Node>);

impl Server {
    fn node(&self) -> Arc<Node> {
        self.0.upgrade().expect("a node outlives its connections")
    }
}

impl Host for Server {
    fn commit(&self, seen: Seen) -> BoxFuture<bool> {
        let log = self.node().log.clone();
        Box::pin(async move { log.commit.wait(seen).await.is_ok() })
    }

    fn max_value_bytes(&self) -> usize {
        self.node().config().memcached_max_item_size.0
    }

    fn stats(&self, group: &[u8]) -> Option<Vec<(&'static str, String)>> {
        let node = self.node();
        let (engine, config) = (&node.engine, node.config());
        let evicts = config.maxmemory_policy != EvictionPolicy::NoEviction;
        let total = |counter: fn(&Counters) -> &Counter| engine.stats.total(counter).to_string();
        Some(match group {
            b"" => vec![
                ("pid", std::process::id().to_string()),
                ("uptime", node.started.elapsed().as_secs().to_string()),
                ("time", (engine.clock.now() / 1000).to_string()),
                ("pointer_size", usize::BITS.to_string()),
                ("max_connections", config.maxclients.to_string()),
                ("curr_connections", engine.clients.count().to_string()),
                ("total_connections", total(|all| &all.connections)),
                ("rejected_connections", total(|all| &all.rejected_connections)),
                ("bytes_read", total(|all| &all.input_bytes)),
                ("bytes_written", total(|all| &all.output_bytes)),
                ("limit_maxbytes", config.maxmemory.0.to_string()),
                ("threads", config.io_threads.to_string()),
                ("bytes", memory::used_bytes().to_string()),
                ("curr_items", engine.db_size(0).keys.to_string()),
                ("evictions", total(|all| &all.evicted_keys)),
                ("reclaimed", total(|all| &all.expired_keys)),
            ],
            b"settings" => vec![
                ("maxbytes", config.maxmemory.0.to_string()),
                ("maxconns", config.maxclients.to_string()),
                ("tcpport", config.memcached_port.to_string()),
                ("evictions", if evicts { "on" } else { "off" }.into()),
                ("num_threads", config.io_threads.to_string()),
                ("ssl_enabled", if config.memcached_tls { "yes" } else { "no" }.into()),
                ("cas_enabled", "yes".into()),
                ("item_size_max", config.memcached_max_item_size.to_string()),
            ],
            // These describe slab classes, of which there are none.
            b"items" | b"slabs" | b"sizes" => Vec::new(),
            _ => return None,
        })
    }
}
