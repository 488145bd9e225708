//! Tests that run the `keelkv` binary as real processes, through [`crate::harness`].
mod acl;
mod blocking;
mod dev;

mod replication;

mod canary;
mod client_memory;
mod clients;
mod cluster;
mod cluster_clients;
mod cluster_databases;
mod cluster_failover;
mod cluster_tool;
mod concurrency;
mod config;
mod early_sight;
mod eviction;
mod foreign_formats;
mod hashes;
mod held_slots;
mod http;
mod lagging_target;
mod limits;
mod long_strings;
mod memcached;
mod memcached_readiness;
mod persistence;
mod pubsub_delivery;
mod rdb_builder;
mod resharding;
mod scripting;
mod seeds;
mod signals;
mod tls;
mod waiting_clients;
