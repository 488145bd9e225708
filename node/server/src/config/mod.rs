//! One table of settings behind the config file, the flags, and CONFIG GET and SET.

mod cgroup;
mod clients;
mod command;
mod file;
mod inert;
mod known;
mod memory;
#[cfg(test)]
mod reference;
mod rewrite;
mod slot_stats;
mod source;
mod table;
mod value;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

pub use clients::{OutputLimit, OutputLimits, Percentiles};
pub(crate) use command::COMMANDS;
pub use file::read_secret;
pub(crate) use file::replace_file;
use keelkv_engine::Settings;
use keelkv_engine::stats::SlowlogSettings;
use keelkv_types::Limits;
pub use known::Known;
pub use memory::{Always, Capacity, ClientMemoryLimit, EvictionPolicy};
pub use slot_stats::SlotMetrics;
pub use source::{Directives, Line};
pub use table::*;
pub use value::{Bytes, Value, Words};

pub struct Setting {
    /// The first is the usual one.
    pub names: &'static [&'static str],
    pub default: &'static str,
    pub doc: &'static str,
    /// CONFIG SET may change it.
    pub live: bool,
    /// Its value may be several words.
    pub is_list: bool,
    /// A second line for it in one source adds to the first.
    pub accumulates: bool,
    /// Fails with the reason, in the words that Redis uses.
    pub set: fn(&mut Config, &str) -> Result<(), String>,
    pub get: fn(&Config) -> String,
}

impl Setting {
    pub fn find(name: &str) -> Option<&'static Self> {
        SETTINGS
            .iter()
            .find(|setting| setting.names.iter().any(|known| known.eq_ignore_ascii_case(name)))
    }
}

impl Deref for Config {
    type Target = Base;

    #[inline]
    fn deref(&self) -> &Base {
        &self.base
    }
}

/// Copies of a config share their base until one of them changes it.
impl DerefMut for Config {
    fn deref_mut(&mut self) -> &mut Base {
        Arc::make_mut(&mut self.base)
    }
}

impl Config {
    /// Whether only quiet settings have been set since it was copied from `original`.
    pub(crate) fn has_base_of(&self, original: &Self) -> bool {
        Arc::ptr_eq(&self.base, &original.base)
    }

    pub(crate) fn workers(&self) -> usize {
        match self.io_threads {
            0 => std::thread::available_parallelism().map_or(1, std::num::NonZero::get),
            given => given,
        }
    }

    pub(crate) fn database_count(&self) -> u16 {
        if self.cluster_enabled { self.cluster_databases } else { self.databases }
    }

    pub(crate) fn engine_settings(&self) -> Settings {
        Settings {
            limits: Limits {
                hash_max_listpack_entries: self.hash_max_listpack_entries,
                hash_max_listpack_value: self.hash_max_listpack_value.0,
                list_max_listpack_size: self.list_max_listpack_size.into(),
                set_max_intset_entries: self.set_max_intset_entries,
                set_max_listpack_entries: self.set_max_listpack_entries,
                set_max_listpack_value: self.set_max_listpack_value,
                zset_max_listpack_entries: self.zset_max_listpack_entries,
                zset_max_listpack_value: self.zset_max_listpack_value.0,
                stream_node_max_bytes: self.stream_node_max_bytes.0,
                stream_node_max_entries: self.stream_node_max_entries,
                hll_sparse_max_bytes: self.hll_sparse_max_bytes.0,
            },
            memory: self.memory_settings(),
            proto_max_bulk_len: self.proto_max_bulk_len.0,
            rdb_compression: self.rdb_compression,
            key_events: self.notify_keyspace_events,
            tracking_max_keys: self.tracking_table_max_keys,
            slowlog: SlowlogSettings {
                threshold_micros: self.slowlog_log_slower_than.try_into().ok(),
                max_entries: self.slowlog_max_len,
                max_arguments: self.slowlog_entry_max_argc,
                max_argument_bytes: self.slowlog_entry_max_string_len.0,
            },
            latency_tracking: self.latency_tracking,
            meters_slots: self.cluster_slot_stats_enabled.cpu
                || self.cluster_slot_stats_enabled.net,
            latency_threshold_millis: self.latency_monitor_threshold,
            acl_all_channels: self.acl_pubsub_default == NewChannels::All,
            acl_log_max_len: self.acllog_max_len,
            replica_read_only: self.replica_read_only,
            replica_skips_errors: self.propagation_error_behavior
                == table::PropagationErrors::Ignore,
            load_skips_errors: self.propagation_error_behavior != table::PropagationErrors::Stop,
            replica_serve_stale_data: self.replica_serve_stale_data,
            busy_threshold_millis: self.busy_reply_threshold,
            lua_memory_limit: self.lua_memory_limit.0,
        }
    }
}
