//! Runs servers as real processes: keelkv by default, or any server with redis-server's command line.
//!
//! ```text
//! let mut node = Node::start(&["--appendfsync", "always"]);
//! assert_eq!(node.client().run("SET k v"), "OK");
//! node.kill();
//! node.restart();
//! assert_eq!(node.client().run("GET k"), "v");
//!
//! let mut cluster = Cluster::start(3, 1, &[]);
//! let victim = cluster.primary_of("k");
//! cluster.nodes[victim].kill();
//! wait_until("a replica takes over", || cluster.client().run("SET k v") == "OK");
//! ```
//!
//! A method panics when it fails, unless its name starts with `try_`. Dropping a [`Node`] kills its process and
//! removes its folder; if a test is failing, the end of the node's log is printed first.

mod binary;
mod certificates;
mod client;
mod cluster;
mod cluster_client;
mod files;
mod memcached;
mod moves;
mod node;
mod ports;
mod reply;
mod sandbox;
mod wait;

pub use binary::keelkv_binary;
pub use certificates::issue_certificates;
pub use client::{Client, encode_command};
pub use cluster::{Cluster, SHARD_TAGS, SLOT_COUNT, SlotRange, key_slot, slot_ranges};
pub use cluster_client::ClusterClient;
pub use files::copy_directory;
pub use memcached::{MemcachedClient, start_with_memcached};
pub use moves::{entry, move_outcome, try_move_by_keys, try_move_in_steps};
pub use node::{Launch, Node};
pub use ports::Port;
pub use reply::Reply;
pub use rustix::process::Signal;
pub use sandbox::Sandbox;
pub use wait::{PATIENCE, poll, wait_for, wait_until};
