//! Every setting, with its default and what it does.

use keelkv_engine::Class;

use super::value::{FileMode, choices, settings};
use super::{Always, Capacity, ClientMemoryLimit, EvictionPolicy};
use super::{Bytes, OutputLimits, Percentiles, Setting, Value, Words};
use crate::cluster::{Hostname, Label, MAX_REPLICAS, Seeds};
use crate::persistence::{FileName, Schedule, StopOptions};
use crate::replication::Upstream;
use crate::security::Protocols;
use std::net::IpAddr;

choices!(AppendFsync { EverySecond = "everysec", Always = "always", Never = "no" });
choices!(LogLevel { Debug = "debug", Verbose = "verbose", Notice = "notice", Warning = "warning", Nothing = "nothing" });
choices!(LogFormat { Text = "legacy", Logfmt = "logfmt", Json = "json" });

choices!(Access { Nobody = "no", Everyone = "yes", Local = "local" });
choices!(NewChannels { All = "allchannels", None = "resetchannels" });
choices!(Supervisor { None = "no", Systemd = "systemd", Auto = "auto" });
choices!(ClientCertificates { No = "no", Yes = "yes", Optional = "optional" });
choices!(ReplicationMode { Sync = "sync", Async = "async" });
choices!(PropagationErrors { Ignore = "ignore", Stop = "panic", StopReplicas = "panic-on-replicas" });
choices!(EndpointType { Ip = "ip", Hostname = "hostname", Unknown = "unknown-endpoint" });

const MB: usize = 1 << 20;

settings! {
    // Process

    /// The folder for the node's files.
    fixed dir "dir": String = ".";
    /// The file that log lines are added to; standard output if empty.
    fixed logfile "logfile": String = "";
    /// Whether the server goes on in the background once it is ready.
    fixed daemonize "daemonize": bool = "no";
    /// Whether systemd is told when the server is ready, if it listens. That overrides `daemonize`.
    fixed supervised "supervised": Supervisor = "no";
    /// The file that holds the process id while the server runs; none if empty.
    fixed pidfile "pidfile": String = "";
    /// How much is logged.
    live loglevel "loglevel": LogLevel = "notice";
    /// The form of log lines: `legacy`, which is plain text, `logfmt` or `json`.
    live log_format "log-format": LogFormat = "legacy";
    /// The number of workers, which both read requests and run them; one per core if 0.
    fixed io_threads "io-threads": usize = "0", 0..=1024;
    /// How many times a second expired keys are looked for.
    quiet hz "hz": u32 = "10";
    /// The number of databases that SELECT can choose from.
    fixed databases "databases": u16 = "16", 1..=16384;

    // Network

    /// The port for clients without TLS; none if 0. In a cluster, changing it takes a restart.
    live port "port": u16 = "6379";
    /// The path of a Unix socket for clients; none if empty.
    fixed unixsocket "unixsocket": String = "";
    /// The Unix socket's permissions; by the umask if 0.
    fixed unixsocketperm "unixsocketperm": FileMode = "0";
    /// The addresses to listen on. One that starts with `-` is skipped if the machine lacks it.
    fixed bind "bind": Words = "* -::*";
    /// The address from which this node connects to others; the system's choice if empty.
    fixed bind_source_addr "bind-source-addr": Option<IpAddr> = "";
    /// How many connections may wait to be accepted.
    fixed tcp_backlog "tcp-backlog": i32 = "511", 0..=i32::MAX;
    /// The longest argument of a request, and the longest string.
    quiet proto_max_bulk_len "proto-max-bulk-len": Bytes = "512mb", Bytes(MB)..=Bytes(u32::MAX as usize);
    /// A client with more input than this waiting to run is disconnected.
    quiet client_query_buffer_limit "client-query-buffer-limit": Bytes = "1gb", Bytes(MB)..=Bytes(i64::MAX as usize);

    // Clients

    /// The most clients that may be connected.
    quiet maxclients "maxclients": u32 = "10000", 1..=u32::MAX;
    /// A client that sends nothing for this many seconds is disconnected, unless it is blocked or
    /// subscribed; never if 0.
    quiet timeout "timeout": i32 = "0", 0..=i32::MAX;
    /// After how many seconds of silence the kernel checks that a client is still there; never if 0.
    quiet tcp_keepalive "tcp-keepalive": i32 = "300", 0..=i32::MAX;
    /// For each class of client: how much may wait to be sent to it at all, how much may for some
    /// seconds, and those seconds. A client that is over is disconnected. A size of 0 is no limit.
    quiet client_output_buffer_limit "client-output-buffer-limit": OutputLimits =
        "normal 0 0 0 slave 268435456 67108864 60 pubsub 33554432 8388608 60";
    /// While all clients together use more memory than this, the largest are disconnected; no limit if 0.
    /// It may be a percentage of `maxmemory`. With `auto`, the limit follows from `maxmemory`, and no
    /// keys are evicted for clients' memory.
    quiet maxmemory_clients "maxmemory-clients": ClientMemoryLimit = "auto";
    /// Which keyspace events are published, in Redis's letters.
    quiet notify_keyspace_events "notify-keyspace-events": Class = "";
    /// The most keys that CLIENT TRACKING remembers; others are invalidated. No limit if 0.
    quiet tracking_table_max_keys "tracking-table-max-keys": usize = "1000000";

    // Statistics

    /// The port for probes, metrics and the status page; none if 0.
    fixed http_port "http-port": u16 = "0";
    /// Public host names by which that port may be reached while no password is needed.
    quiet http_allowed_hosts "http-allowed-hosts": Words = "";
    /// A command that takes this many microseconds goes in the slow log; none does if -1.
    quiet slowlog_log_slower_than "slowlog-log-slower-than" | "commandlog-execution-slower-than": i64 = "10000", -1..=i64::MAX;
    /// The most entries of the slow log.
    quiet slowlog_max_len "slowlog-max-len" | "commandlog-slow-execution-max-len": usize = "128";
    /// The most arguments of an entry in the slow log.
    quiet slowlog_entry_max_argc "slowlog-entry-max-argc": usize = "32", 2..=i32::MAX as usize;
    /// The longest argument of an entry in the slow log.
    quiet slowlog_entry_max_string_len "slowlog-entry-max-string-len": Bytes = "128", Bytes(1)..=Bytes(i64::MAX as usize);
    /// LATENCY records what takes this many milliseconds; nothing if 0.
    quiet latency_monitor_threshold "latency-monitor-threshold": u64 = "0";
    /// Whether each command keeps a histogram of its durations.
    quiet latency_tracking "latency-tracking": bool = "yes";
    /// The percentiles of those histograms that INFO gives.
    quiet latency_tracking_info_percentiles "latency-tracking-info-percentiles": Percentiles = "50 99 99.9";

    // Security

    /// Whether other machines are turned away while the default user needs no password.
    live protected_mode "protected-mode": bool = "yes";
    /// The default user's password; it needs none if empty.
    live requirepass "requirepass": String = "";
    /// The file that users are loaded from, at start-up and by ACL LOAD.
    fixed aclfile "aclfile": String = "";
    /// The channels that a new user or selector starts with.
    live acl_pubsub_default "acl-pubsub-default": NewChannels = "resetchannels";
    /// How many entries ACL LOG keeps.
    quiet acllog_max_len "acllog-max-len": usize = "128";
    /// What nodes prove to each other on the bus; if empty, `masterauth`, or else `requirepass`.
    live cluster_secret "cluster-secret": String = "";
    /// Who may run DEBUG.
    fixed enable_debug_command "enable-debug-command": Access = "no";

    // TLS

    /// The port for clients with TLS; none if 0.
    fixed tls_port "tls-port": u16 = "0";
    /// The PEM file with this node's certificate, and any intermediate ones after it.
    live tls_cert_file "tls-cert-file": String = "";
    /// The PEM file with that certificate's key.
    live tls_key_file "tls-key-file": String = "";
    /// The certificate for connections that this node opens; `tls-cert-file` if empty.
    live tls_client_cert_file "tls-client-cert-file": String = "";
    /// The key of `tls-client-cert-file`.
    live tls_client_key_file "tls-client-key-file": String = "";
    /// The PEM file with the authorities whose certificates are trusted.
    live tls_ca_cert_file "tls-ca-cert-file": String = "";
    /// A folder of such files.
    live tls_ca_cert_dir "tls-ca-cert-dir": String = "";
    /// Whether clients must show a certificate: `yes`, `no` or `optional`.
    live tls_auth_clients "tls-auth-clients": ClientCertificates = "yes";
    /// Whether this node uses TLS to reach its primary, and the targets of slot moves and MIGRATE.
    live tls_replication "tls-replication": bool = "no";
    /// Whether the bus uses TLS, and a cluster sends its clients to `tls-port`.
    fixed tls_cluster "tls-cluster": bool = "no";
    /// The TLS versions that are allowed; `TLSv1.2 TLSv1.3` if empty.
    live tls_protocols "tls-protocols": Protocols = "";
    /// The TLS 1.2 ciphers that are allowed, by OpenSSL's names and joined by colons; all if empty.
    live tls_ciphers "tls-ciphers": String = "";
    /// The same for TLS 1.3.
    live tls_ciphersuites "tls-ciphersuites": String = "";
    /// Whether the server chooses among the allowed ciphers, rather than the client.
    live tls_prefer_server_ciphers "tls-prefer-server-ciphers": bool = "no";
    /// Whether clients may resume TLS sessions.
    live tls_session_caching "tls-session-caching": bool = "yes";

    // Persistence

    /// Whether every write is added to the append-only file (AOF) before it is acknowledged.
    live appendonly "appendonly": bool = "yes";
    /// When the AOF is synced to disk: at each write, within a second, or when the kernel likes.
    live appendfsync "appendfsync": AppendFsync = "everysec";
    /// The start of the names of the AOF's files.
    fixed appendfilename "appendfilename": FileName = "appendonly.aof";
    /// The folder in `dir` that holds the AOF's files.
    fixed appenddirname "appenddirname": FileName = "appendonlydir";
    /// How much the AOF grows before it is rewritten; it never is if 0.
    live auto_aof_rewrite_percentage "auto-aof-rewrite-percentage": u32 = "100";
    /// The size up to which the AOF is not rewritten for having grown.
    live auto_aof_rewrite_min_size "auto-aof-rewrite-min-size": Bytes = "64mb";
    /// Whether an unfinished write at the AOF's end is cut off at start-up, or stops it.
    live aof_load_truncated "aof-load-truncated": bool = "yes";
    /// What a logged command that fails does: `panic` stops a replica's link or an AOF load, `panic-on-replicas` only the link. `ignore` skips it, and may lose writes.
    live propagation_error_behavior "propagation-error-behavior": PropagationErrors = "panic";
    /// The name of the snapshot file.
    fixed dbfilename "dbfilename": FileName = "dump.rdb";
    /// When to save a snapshot: pairs of seconds and changes, both of which must have passed.
    live save "save": Schedule = "3600 1 300 100 60 10000";
    /// Whether writes are refused while scheduled snapshots fail.
    live stop_writes_on_bgsave_error "stop-writes-on-bgsave-error": bool = "yes";
    /// Whether long strings in snapshots and DUMP payloads are compressed.
    live rdb_compression "rdbcompression": bool = "yes";
    /// How many seconds a primary that is stopping waits for its replicas to catch up.
    live shutdown_timeout "shutdown-timeout": u32 = "10";
    /// The options of SHUTDOWN that SIGINT stands for.
    live shutdown_on_sigint "shutdown-on-sigint": StopOptions = "default";
    /// The options of SHUTDOWN that SIGTERM stands for.
    live shutdown_on_sigterm "shutdown-on-sigterm": StopOptions = "default";

    // Replication

    /// The host and port of the server that a standalone node copies. REPLICAOF changes it.
    fixed replicaof "replicaof" | "slaveof": Upstream = "";
    /// The password with which a replica logs in to its primary.
    live masterauth "masterauth" | "primaryauth": String = "";
    /// The ACL user as which a replica logs in to its primary.
    live masteruser "masteruser" | "primaryuser": String = "";
    /// How much of the log is kept for replicas that reconnect.
    live repl_backlog_size "repl-backlog-size": Bytes = "10mb";
    /// How far a connected replica may fall behind. What it lacks waits in a file in `dir`.
    live repl_spool_size "repl-spool-size": Bytes = "16gb";
    /// The seconds of silence after which a replication link is dropped.
    live repl_timeout "repl-timeout": u32 = "60", 1..=u32::MAX;
    /// The seconds between the pings that a standalone primary sends its replicas.
    live repl_ping_replica_period "repl-ping-replica-period" | "repl-ping-slave-period": u32 = "10", 1..=u32::MAX;
    /// With fewer replicas than this, writes are refused. In sync mode, the in-sync ones count.
    live min_replicas_to_write "min-replicas-to-write" | "min-slaves-to-write": usize = "0";
    /// Outside sync mode, a replica counts if it was heard from within this many seconds.
    live min_replicas_max_lag "min-replicas-max-lag" | "min-slaves-max-lag": u32 = "10";
    /// The address that a replica gives its primary for INFO and ROLE; the link's if empty.
    live replica_announce_ip "replica-announce-ip" | "slave-announce-ip": String = "";
    /// The port that a replica gives its primary; `port` if 0.
    live replica_announce_port "replica-announce-port" | "slave-announce-port": u16 = "0";
    /// Whether a standalone replica refuses writes.
    live replica_read_only "replica-read-only" | "slave-read-only": bool = "yes";
    /// Whether a replica answers reads while it has no link to its primary.
    live replica_serve_stale_data "replica-serve-stale-data" | "slave-serve-stale-data": bool = "yes";

    // Cluster

    /// Whether the node is part of a cluster.
    fixed cluster_enabled "cluster-enabled": bool = "no";
    /// Takes the place of `databases` in a cluster. Give every node the same.
    fixed cluster_databases "cluster-databases": u16 = "1", 1..=16384;
    /// What CLUSTER SLOT-STATS gives besides key counts: `yes`, or some of `cpu`, `net` and `mem`.
    live cluster_slot_stats_enabled "cluster-slot-stats-enabled": super::SlotMetrics = "no";
    /// The file that holds the node's id. Its Raft log has the same name, plus `.raft`.
    fixed cluster_config_file "cluster-config-file": String = "nodes.conf";
    /// A directory in memory, outside `dir`, in which a node records how far it has acknowledged writes.
    fixed cluster_runtime_dir "cluster-runtime-dir": String = "/dev/shm";
    /// The port of the cluster bus; `port` plus 10000 if 0.
    fixed cluster_port "cluster-port": u16 = "0";
    /// Where to look for the cluster, as HOST:PORT,... of client ports. A name may have many addresses.
    fixed cluster_seeds "cluster-seeds": Seeds = "";
    /// How many shards the nodes form by themselves, or grow to; none if 0. It never shrinks a cluster.
    fixed cluster_shards "cluster-shards": u16 = "0", 0..=16384;
    /// How many replicas each of those shards has.
    fixed cluster_replicas "cluster-replicas": u16 = "1", 0..=MAX_REPLICAS;
    /// The milliseconds of silence after which a node counts as failed, and the length of a lease.
    live cluster_node_timeout "cluster-node-timeout": u64 = "500";
    /// Whether a cluster's replies wait for the in-sync replicas. With `async`, a failover can lose writes.
    live replication_mode "replication-mode": ReplicationMode = "sync";
    /// After a failover, the in-sync replica with the lowest priority becomes the primary; one with 0 stays so only after CLUSTER FAILOVER.
    live replica_priority "replica-priority" | "slave-priority": u32 = "100";
    /// Whether this replica is promoted only by CLUSTER FAILOVER.
    live cluster_replica_no_failover "cluster-replica-no-failover" | "cluster-slave-no-failover": bool = "no";
    /// Whether all slots fail while any slot has no working primary.
    live cluster_require_full_coverage "cluster-require-full-coverage": bool = "no";
    /// Whether this replica may move to a shard that has none.
    live cluster_allow_replica_migration "cluster-allow-replica-migration": bool = "yes";
    /// How many in-sync replicas must stay behind when this one moves; at least one always does.
    live cluster_migration_barrier "cluster-migration-barrier": u32 = "1";
    /// The address that others should use for this node; by default, the one at which they reach it.
    live cluster_announce_ip "cluster-announce-ip": Label = "";
    /// The client port that others should use, if not `port`.
    live cluster_announce_port "cluster-announce-port": u16 = "0";
    /// The same for `tls-port`, with `tls-cluster`.
    live cluster_announce_tls_port "cluster-announce-tls-port": u16 = "0";
    /// The bus port that others should use, if not the one listened on.
    live cluster_announce_bus_port "cluster-announce-bus-port": u16 = "0";
    /// The host name that clients are told.
    live cluster_announce_hostname "cluster-announce-hostname": Hostname = "";
    /// A name that outlives the node's disk. An empty node that joins with the name of a failed one takes its place.
    live cluster_announce_human_nodename "cluster-announce-human-nodename": Label = "";
    /// The machine that the node runs on, if its address does not tell. A shard's copies avoid sharing one.
    live cluster_announce_machine "cluster-announce-machine": Label = "";
    /// What redirections and CLUSTER SLOTS give as a node's endpoint.
    live cluster_preferred_endpoint_type "cluster-preferred-endpoint-type": EndpointType = "ip";
    /// The node's zone. Voters, and the copies of a shard that forms by itself, are spread over zones.
    live availability_zone "availability-zone": Label = "";


    // Scripts

    /// Once a script has run for this many milliseconds, other clients get BUSY; never if 0.
    quiet busy_reply_threshold "busy-reply-threshold" | "lua-time-limit": u64 = "5000";
    /// The most memory of one Lua interpreter. A script that needs more gets an error.
    quiet lua_memory_limit "lua-memory-limit": Bytes = "1gb", Bytes(MB)..=Bytes(i64::MAX as usize);

    // Memory

    /// The most memory to use; no limit if 0. It may be a percentage of the container's or machine's.
    quiet maxmemory "maxmemory": Capacity = "0";
    /// Which keys are evicted at the limit. If none may be, writes that need memory are refused.
    quiet maxmemory_policy "maxmemory-policy": EvictionPolicy = "noeviction";
    /// Twice this many keys are compared for each one that is evicted.
    quiet maxmemory_samples "maxmemory-samples": usize = "5", 1..=64;
    /// How long requests wait while a large excess is evicted: half a millisecond at 10, to the end at 100.
    quiet maxmemory_eviction_tenacity "maxmemory-eviction-tenacity": u32 = "10", 0..=100;
    /// The higher this is, the more uses an LFU counter needs to grow.
    quiet lfu_log_factor "lfu-log-factor": u32 = "10", 0..=i32::MAX as u32;
    /// An LFU counter loses one each time this many minutes pass; never if 0.
    quiet lfu_decay_time "lfu-decay-time": u32 = "1", 0..=i32::MAX as u32;
    /// A replica never evicts, because it must hold every write that its primary has acknowledged.
    live replica_ignore_maxmemory "replica-ignore-maxmemory" | "slave-ignore-maxmemory": Always = "yes";

    // Memcached

    /// The port for Memcached clients; none if 0.
    fixed memcached_port "memcached-port": u16 = "0";
    /// Whether the Memcached port speaks TLS, with the `tls-*` settings.
    fixed memcached_tls "memcached-tls": bool = "no";
    /// The largest value that a Memcached client may store.
    live memcached_max_item_size "memcached-max-item-size": Bytes = "1mb", Bytes(1024)..=Bytes(512 * MB);
    /// Servers, as `host:port[:weight]`, over which the Memcached port spreads its keys with Ketama.
    fixed memcached_pool "memcached-pool": Vec<keelkv_memcache::Member> = "";

    // Encodings

    /// The most fields of a packed hash.
    quiet hash_max_listpack_entries "hash-max-listpack-entries" | "hash-max-ziplist-entries": usize = "512";
    /// The longest field or value of a packed hash.
    quiet hash_max_listpack_value "hash-max-listpack-value" | "hash-max-ziplist-value": Bytes = "64";
    /// The most elements of a packed list; -1 to -5 limit its size to 4 KiB to 64 KiB instead.
    quiet list_max_listpack_size "list-max-listpack-size" | "list-max-ziplist-size": i32 = "-2";
    /// The most members of a packed set of integers.
    quiet set_max_intset_entries "set-max-intset-entries": usize = "512";
    /// The most members of any other packed set.
    quiet set_max_listpack_entries "set-max-listpack-entries": usize = "128";
    /// The longest member of a packed set.
    quiet set_max_listpack_value "set-max-listpack-value": usize = "64";
    /// The most members of a packed sorted set.
    quiet zset_max_listpack_entries "zset-max-listpack-entries" | "zset-max-ziplist-entries": usize = "128";
    /// The longest member of a packed sorted set.
    quiet zset_max_listpack_value "zset-max-listpack-value" | "zset-max-ziplist-value": Bytes = "64";
    /// The size at which a stream starts a new node; no limit if 0.
    quiet stream_node_max_bytes "stream-node-max-bytes": Bytes = "4096";
    /// The number of entries at which a stream starts a new node; no limit if 0.
    quiet stream_node_max_entries "stream-node-max-entries": usize = "100";
    /// The size at which a HyperLogLog becomes dense.
    quiet hll_sparse_max_bytes "hll-sparse-max-bytes": Bytes = "3000";
}
