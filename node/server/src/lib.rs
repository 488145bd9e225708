//! Settings, listeners, connections and the wiring of a node.

pub mod cluster;
pub mod config;
mod debug;
mod http;
pub mod info;
mod logging;
mod memcached;
mod migrate;
mod net;
mod node;
mod persistence;
mod process;
mod replication;
mod run;
pub mod security;
mod upkeep;

pub use keelkv_engine::REDIS_VERSION;
pub use keelkv_engine::memory::Allocator;
pub use node::Node;
pub use run::run;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
