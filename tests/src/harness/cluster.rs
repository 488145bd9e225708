//! Forms a cluster with the commands that `redis-cli --cluster create` uses.

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use super::{Client, ClusterClient, Launch, Node, Reply, wait_for, wait_until};

pub const SLOT_COUNT: usize = 16_384;

/// Hash tags that belong to the first, second and third shard of three.
pub const SHARD_TAGS: [&str; 3] = ["{b}", "{c}", "{a}"];

pub fn key_slot(key: impl AsRef<[u8]>) -> u16 {
    redis_protocol::redis_keyslot(key.as_ref())
}

/// One entry of CLUSTER SLOTS.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlotRange {
    pub slots: RangeInclusive<u16>,
    pub primary: SocketAddr,
    pub replicas: Vec<SocketAddr>,
}

/// One node's view of the slots, or `None` if it does not answer.
pub fn slot_ranges(client: &mut Client) -> Option<Vec<SlotRange>> {
    let Reply::Array(entries) = client.try_run("CLUSTER SLOTS").ok()? else { return None };
    // A node that has met nobody does not know its own address yet.
    let own_ip = client.stream().peer_addr().ok()?.ip();
    let address = |node: &Reply| {
        SocketAddr::new(
            node.items()[0].text().parse().unwrap_or(own_ip),
            node.items()[1].int() as u16,
        )
    };
    let ranges = entries.iter().map(Reply::items).map(|entry| SlotRange {
        slots: entry[0].int() as u16..=entry[1].int() as u16,
        primary: address(&entry[2]),
        replicas: entry[3..].iter().map(address).collect(),
    });
    Some(ranges.collect())
}

pub struct Cluster {
    /// At first the primaries, in slot order; then node `i` replicates node `i % shards`.
    pub nodes: Vec<Node>,
}

impl Cluster {
    /// Starts keelkv nodes with extra flags, and waits until every node knows of every replica.
    #[track_caller]
    pub fn start(shards: usize, replicas_per_shard: usize, settings: &[&str]) -> Self {
        Self::launch(&Launch::keelkv().with(settings), shards, replicas_per_shard)
    }

    #[track_caller]
    pub fn launch(launch: &Launch, shards: usize, replicas_per_shard: usize) -> Self {
        let launch = launch.clone().with(&["--cluster-enabled", "yes"]);
        Self::form(
            (0..shards * (1 + replicas_per_shard)).map(|_| launch.clone().prepare()).collect(),
            shards,
        )
    }

    /// Starts prepared nodes that have `cluster-enabled yes`. The first `shards` become the primaries.
    #[track_caller]
    pub fn form(mut nodes: Vec<Node>, shards: usize) -> Self {
        nodes.iter_mut().for_each(Node::spawn);
        nodes.iter_mut().for_each(Node::wait_ready);
        for (index, node) in nodes.iter().enumerate() {
            let mut client = node.client();
            if index < shards {
                let (first, end) = (index * SLOT_COUNT / shards, (index + 1) * SLOT_COUNT / shards);
                assert_eq!(client.run(&format!("CLUSTER ADDSLOTSRANGE {first} {}", end - 1)), "OK");
            }
            assert_eq!(client.run(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1)), "OK");
        }
        for node in &nodes[1..] {
            assert_eq!(
                node.client().run(&format!(
                    "CLUSTER MEET {} {}",
                    nodes[0].launch.ip,
                    nodes[0].port()
                )),
                "OK"
            );
        }
        let cluster = Self { nodes };
        cluster.wait_listed(shards);
        for (index, node) in cluster.nodes.iter().enumerate().skip(shards) {
            assert_eq!(
                node.client()
                    .run(&format!("CLUSTER REPLICATE {}", cluster.nodes[index % shards].id())),
                "OK"
            );
        }
        cluster.wait_healthy();
        cluster
    }

    /// Waits until each node is a primary or a linked replica, in the view of every node. All must be running.
    #[track_caller]
    pub fn wait_healthy(&self) {
        self.wait_listed(self.nodes.len());
        for node in &self.nodes {
            wait_until("each replica is linked", || {
                node.client()
                    .run("INFO replication")
                    .field("master_link_status")
                    .is_none_or(|status| status == "up")
            });
        }
    }

    #[track_caller]
    fn wait_listed(&self, count: usize) {
        for node in &self.nodes {
            wait_until(
                &format!("port {} lists {count} nodes in CLUSTER SLOTS", node.port()),
                || {
                    let mut client = node.client();
                    let ranges = slot_ranges(&mut client).unwrap_or_default();
                    let is_listed = |node: &&Node| {
                        ranges.iter().any(|range| {
                            range.primary == node.address()
                                || range.replicas.contains(&node.address())
                        })
                    };
                    self.nodes.iter().filter(is_listed).count() >= count
                        && client
                            .run("CLUSTER INFO")
                            .field("cluster_state")
                            .is_some_and(|state| state == "ok")
                },
            );
        }
    }

    pub fn client(&self) -> ClusterClient {
        ClusterClient::new(self.nodes.iter().map(Node::address).collect())
    }

    /// The index of the node at `address`.
    #[track_caller]
    pub fn index_of(&self, address: SocketAddr) -> usize {
        self.nodes
            .iter()
            .position(|node| node.address() == address)
            .expect("the address of one of the nodes")
    }

    /// The index of a live node that says it is the primary for `key`, waiting until there is one.
    #[track_caller]
    pub fn primary_of(&self, key: &str) -> usize {
        self.index_of(self.range_of(key).primary)
    }

    /// The indexes of the replicas for `key`, in its primary's view.
    #[track_caller]
    pub fn replicas_of(&self, key: &str) -> Vec<usize> {
        self.range_of(key).replicas.into_iter().map(|address| self.index_of(address)).collect()
    }

    /// A key that belongs to the primary at `index`.
    #[track_caller]
    pub fn key_on(&self, index: usize) -> String {
        let node = &self.nodes[index];
        let ranges = slot_ranges(&mut node.client()).unwrap_or_default();
        let range = ranges
            .iter()
            .find(|range| range.primary == node.address())
            .expect("the node owns slots");
        (0..u32::MAX)
            .map(|n| format!("key{n}"))
            .find(|key| range.slots.contains(&key_slot(key)))
            .expect("a key")
    }

    #[track_caller]
    fn range_of(&self, key: &str) -> SlotRange {
        wait_for(&format!("a node claims {key}"), || {
            self.nodes.iter().find_map(|node| {
                let ranges = slot_ranges(&mut node.try_client().ok()?)?;
                ranges.into_iter().find(|range| {
                    range.primary == node.address() && range.slots.contains(&key_slot(key))
                })
            })
        })
    }
}
