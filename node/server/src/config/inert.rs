//! The settings of Redis and Valkey that have no effect here.

use super::{Bytes, Value};

/// A line is a setting's names, and then its default, which shows what kind of value it takes.
/// A default that ends with `?` is one of several words.
const TUNING: &str = "\
active-defrag-cycle-max 25
active-defrag-cycle-min 1
active-defrag-cycle-us 500
active-defrag-ignore-bytes 104857600
active-defrag-max-scan-fields 1000
active-defrag-threshold-lower 10
active-defrag-threshold-upper 100
active-expire-effort 1
activedefrag no
activerehashing yes
always-show-logo no
aof-load-corrupt-tail-max-size 0
aof-rewrite-cpulist|aof_rewrite_cpulist
aof-rewrite-incremental-fsync yes
aof-use-rdb-preamble yes
array-slice-size 4096
array-sparse-kmax 10
array-sparse-kmin 5
bgsave-cpulist|bgsave_cpulist
bio-cpulist|bio_cpulist
cluster-allow-pubsubshard-when-down yes
cluster-allow-reads-when-down no
cluster-blacklist-ttl 60
cluster-compatibility-sample-ratio 0
cluster-config-save-behavior sync
cluster-link-sendbuf-limit 0
cluster-manual-failover-timeout 5000
cluster-replica-validity-factor|cluster-slave-validity-factor 10
cluster-slot-migration-handoff-max-lag-bytes 1048576
cluster-slot-migration-log-max-len 1000
cluster-slot-migration-write-pause-timeout 10000
commandlog-large-reply-max-len 128
commandlog-large-request-max-len 128
commandlog-reply-larger-than 1048576
commandlog-request-larger-than 1048576
crash-log-enabled yes
crash-memcheck-enabled yes
disable-thp yes
dual-channel-replication-enabled no
dynamic-hz yes
enable-module-command no?
enable-protected-configs no?
extended-redis-compatibility no
hide-user-data-from-log no
ignore-warnings
io-threads-do-reads no
jemalloc-bg-thread yes
key-memory-histograms no
lazyfree-lazy-eviction no
lazyfree-lazy-expire no
lazyfree-lazy-server-del no
lazyfree-lazy-user-del no
lazyfree-lazy-user-flush no
list-compress-depth 0
list-max-ziplist-entries 512
list-max-ziplist-value 64
log-timestamp-format legacy
lookahead 16
lua-replicate-commands yes
max-new-connections-per-cycle 10
max-new-tls-connections-per-cycle 1
mptcp no
no-appendfsync-on-rewrite no
oom-score-adj no?
oom-score-adj-values 0 200 800
prefetch-batch-max-size 16
proc-title-template {title} {listen-addr} {server-mode}
rdb-save-incremental-fsync yes
rdb-version-check strict
rdbchecksum yes
rdma-bind
rdma-completion-vector -1
rdma-rx-size 1048576
repl-backlog-ttl 3600
repl-disable-tcp-nodelay no
repl-diskless-load disabled
repl-diskless-sync yes
repl-diskless-sync-delay 5
repl-diskless-sync-max-replicas 0
repl-mptcp no
replica-announced yes
replica-full-sync-buffer-limit 0
replica-ignore-disk-write-errors no
replica-lazy-flush|slave-lazy-flush no
sanitize-dump-payload no?
server-cpulist|server_cpulist
set-proc-title yes
slot-migration-max-failover-repl-bytes 0
stream-idmp-duration 100
stream-idmp-maxsize 100
syslog-facility local0
syslog-ident redis
tls-auto-reload-interval 0
tls-dh-params-file
tls-session-cache-size 20480
tls-session-cache-timeout 300
vset-force-single-threaded-execution no";

/// Any value but the default asks for something that this server does not do. After `|` comes
/// another value that is accepted: a different default of Redis or Valkey.
const UNSUPPORTED: &str = "\
aof-timestamp-enabled no
backup-sealed-ttl 0
backupdirname backupdir
bitmap-default-roaring no
cluster-announce-client-ipv4
cluster-announce-client-ipv6
cluster-announce-client-port 0
cluster-announce-client-tls-port 0
cluster-bus-port-protected-mode no
cluster-replica-priority 0
forkless-infrastructure-enabled no
forkless-policy require-fork
gopher-enabled no
hash-max-template-entries 0
hash-min-template-entries 0
hash-rdb-load-max-template-entries 0
hash-rdb-load-min-template-entries 0
hash-rdb-load-template-disassembly-threshold 0
hash-seed
hotkeys-sampling-percentage 1
hotkeys-top-k 0
hotkeys-window-seconds 1
import-mode no
io-threads-client-types all
loadmodule
locale-collate
maxclients-reserved 0
maxmemory-scripts 0
off-cpu-tracking no|yes
preload-file
priority-preemptive-poll-interval-us 2000
priority-subnets
rdb-del-sync-files no
rdma-port 0
repl-compression no|0
repl-compression-max-latency 100
repl-throttling-enabled no
socket-mark-id 0
stream-stats no
syslog-enabled no
tls-alt-cert-file
tls-alt-key-file
tls-alt-key-file-pass
tls-auth-clients-user off
tls-client-key-file-pass
tls-expected-peer-name
tls-groups
tls-key-file-pass
unixsocketgroup";

#[derive(Clone, Copy)]
pub struct Inert {
    names: &'static str,
    default: &'static str,
    pub is_tuning: bool,
}

impl Inert {
    pub fn all() -> impl Iterator<Item = Self> {
        [(TUNING, true), (UNSUPPORTED, false)].into_iter().flat_map(|(lines, is_tuning)| {
            lines.lines().map(move |line| {
                let (names, default) = line.split_once(' ').unwrap_or((line, ""));
                Self { names, default, is_tuning }
            })
        })
    }

    pub fn name(self) -> &'static str {
        self.names.split_once('|').map_or(self.names, |(first, _)| first)
    }

    pub fn names(self) -> Vec<&'static str> {
        self.names.split('|').collect()
    }

    pub fn default(self) -> &'static str {
        self.default.split_once('|').map_or(self.default, |(first, _)| first).trim_end_matches('?')
    }

    /// The value as CONFIG GET will give it.
    pub fn parse(self, text: &str) -> Result<String, String> {
        let is_default = self.default.split('|').any(|value| text.eq_ignore_ascii_case(value));
        match self.default {
            _ if !self.is_tuning && is_default => Ok(self.default().into()),
            "" if !self.is_tuning => Err("keelkv does not support this setting".into()),
            _ if !self.is_tuning => Err(format!("keelkv supports only '{}'", self.default())),
            "yes" | "no" => Ok(bool::parse(text)?.render()),
            default if i64::parse(default).is_ok() => Bytes::parse(text)
                .map(|bytes| bytes.render())
                .or_else(|_| i64::parse(text).map(|number| number.render())),
            _ => Ok(text.into()),
        }
    }
}
