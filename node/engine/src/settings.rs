//! The settings that commands consult. The server derives them from its own.

use keelkv_types::Limits;

use crate::Class;
use crate::eviction::MemorySettings;
use crate::stats::SlowlogSettings;

#[derive(Clone, Debug)]
pub struct Settings {
    pub limits: Limits,
    pub memory: MemorySettings,
    pub proto_max_bulk_len: usize,
    pub rdb_compression: bool,
    pub key_events: Class,
    /// No limit if 0.
    pub tracking_max_keys: usize,
    pub slowlog: SlowlogSettings,
    pub latency_tracking: bool,
    pub meters_slots: bool,
    /// The latency monitor is off if 0.
    pub latency_threshold_millis: u64,
    /// A new ACL user may use every channel.
    pub acl_all_channels: bool,
    pub acl_log_max_len: usize,
    pub replica_read_only: bool,
    /// A logged command that fails is skipped, in a primary's stream and in an AOF.
    pub replica_skips_errors: bool,
    pub load_skips_errors: bool,
    pub replica_serve_stale_data: bool,
    /// Clients never get BUSY if 0.
    pub busy_threshold_millis: u64,
    pub lua_memory_limit: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            limits: Limits::DEFAULT,
            memory: MemorySettings::default(),
            proto_max_bulk_len: 512 << 20,
            rdb_compression: true,
            key_events: Class::empty(),
            tracking_max_keys: 1_000_000,
            slowlog: SlowlogSettings::default(),
            latency_tracking: true,
            meters_slots: false,
            latency_threshold_millis: 0,
            acl_all_channels: false,
            acl_log_max_len: 128,
            replica_read_only: true,
            replica_skips_errors: false,
            load_skips_errors: false,
            replica_serve_stale_data: true,
            busy_threshold_millis: 5000,
            lua_memory_limit: 1 << 30,
        }
    }
}
