# Prometheus alert rules. Each cluster is taken to be one job, in one namespace if there are any.
# docs/operations.md says what to do about each alert.
groups:
  - name: keelkv
    rules:
      - alert: KeelkvSlotsNotServed
        # The median, because a node that is cut off has a view of its own.
        expr: 16384 - quantile by (namespace, job) (0.5, keelkv_cluster_served_slots) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} slots of {{ $labels.job }} have no working primary."

      - alert: KeelkvNoRaftLeader
        expr: max by (namespace, job) (keelkv_raft_leader) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} has no Raft leader, so nothing can fail over."

      - alert: KeelkvWritesMayBeLost
        # A node that takes office before its first scrape shows no increase.
        expr: sum by (namespace, job, cause) (increase(keelkv_failovers_total{cause=~"forced|best_remaining|async"}[15m])) > 0
          or max by (namespace, job) (keelkv_shard_guarantees_waived == 1 and keelkv_primary == 1 and keelkv_uptime_seconds < 900)
        labels: { severity: critical }
        annotations:
          summary: "A failover in {{ $labels.job }} may have lost acknowledged writes."

      - alert: KeelkvDiskFailing
        expr: keelkv_aof_failing == 1 or keelkv_save_failures > 0 or keelkv_aof_rewrite_failures > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot write its files."

      - alert: KeelkvOutOfMemory
        expr: rate(keelkv_errors_total{code="OOM"}[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses writes, because it is at maxmemory."

      - alert: KeelkvLastCopy
        expr: keelkv_shard_in_sync_copies == 1 and keelkv_shard_nodes > 1 and keelkv_primary == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has the only in-sync copy of its shard."

      - alert: KeelkvNodeDown
        expr: up == 0 and on (namespace, job, instance) last_over_time(keelkv_build_info[1d])
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: KeelkvMembersFailed
        expr: max by (namespace, job) (keelkv_cluster_failed_nodes) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} members of {{ $labels.job }} do not answer the others."

      - alert: KeelkvNodeNotReady
        expr: keelkv_ready == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is not ready; its /readyz says why."

      - alert: KeelkvFrequentFailovers
        expr: sum by (namespace, job) (increase(keelkv_failovers_total{cause="failure"}[30m])) > 3.5
        labels: { severity: warning }
        annotations:
          summary: "Primaries of {{ $labels.job }} keep going silent."

      - alert: KeelkvReplicaLagging
        expr: keelkv_replica_lag_bytes > 64 * 1024 * 1024
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.replica }} is {{ $value | humanize1024 }}B behind {{ $labels.instance }}."

      - alert: KeelkvMemoryNearLimit
        # A cache that evicts is meant to be full. A replica follows its primary.
        expr: keelkv_memory_used_bytes / (keelkv_memory_max_bytes > 0) > 0.9
          and keelkv_primary == 1 and increase(keelkv_evicted_keys_total[1d]) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of maxmemory."

      - alert: KeelkvClientsNearLimit
        expr: keelkv_connected_clients / keelkv_max_clients > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of maxclients."
