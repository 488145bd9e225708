# Run by `promtool test rules`. Node a is in trouble from the second minute, and node b is well.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'keelkv_primary{job="kv",instance="a"}', values: 1x20 }
      - { series: 'keelkv_primary{job="kv",instance="b"}', values: 1x20 }
      - { series: 'keelkv_cluster_served_slots{job="kv",instance="a"}', values: 16384 16384 0x18 }
      - { series: 'keelkv_cluster_served_slots{job="kv",instance="b"}', values: 16384 16384 16000x18 }
      - { series: 'keelkv_shard_nodes{job="kv",instance="a"}', values: 2x20 }
      - { series: 'keelkv_shard_nodes{job="kv",instance="b"}', values: 1x20 }
      - { series: 'keelkv_shard_in_sync_copies{job="kv",instance="a"}', values: 2 2 1x18 }
      - { series: 'keelkv_shard_in_sync_copies{job="kv",instance="b"}', values: 1x20 }
      - { series: 'keelkv_failovers_total{job="kv",instance="a",cause="forced"}', values: 0 0 1x18 }
      - { series: 'keelkv_failovers_total{job="kv",instance="b",cause="failure"}', values: 0 0 1x18 }
      - { series: 'keelkv_memory_used_bytes{job="kv",instance="a"}', values: 10 10 95x18 }
      - { series: 'keelkv_memory_used_bytes{job="kv",instance="b"}', values: 100x20 }
      - { series: 'keelkv_memory_max_bytes{job="kv",instance="a"}', values: 100x20 }
      - { series: 'keelkv_memory_max_bytes{job="kv",instance="b"}', values: 100x20 }
      - { series: 'keelkv_evicted_keys_total{job="kv",instance="a"}', values: 0x20 }
      - { series: 'keelkv_evicted_keys_total{job="kv",instance="b"}', values: 0+5x20 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 1m, exp_samples: [] }
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 14m
        exp_samples:
          - { labels: '{alertname="KeelkvSlotsNotServed"}', value: 1 }
          - { labels: '{alertname="KeelkvWritesMayBeLost"}', value: 1 }
          - { labels: '{alertname="KeelkvLastCopy",instance="a"}', value: 1 }
          - { labels: '{alertname="KeelkvMemoryNearLimit",instance="a"}', value: 1 }
