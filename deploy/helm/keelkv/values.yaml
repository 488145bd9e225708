# There are shards × (1 + replicas) pods. Before you lower either, drain with `keelkv cluster scale`.
shards: 3
# Replicas of each shard's primary.
replicas: 1

image:
  # Build one from deploy/Dockerfile, and push it to a registry of yours.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

auth:
  # With `false`, anyone who can reach a pod has full access.
  enabled: true
  # A Secret of yours with the key `password`. If empty, the chart generates one.
  existingSecret: ""

tls:
  # A Secret with tls.crt, tls.key and ca.crt. If set, the client port and all links between nodes use TLS.
  secret: ""
  # Whether clients need a certificate too.
  authClients: true

memcached:
  # Opens port 11211, with TLS if the client port has it.
  enabled: false

# A node has a worker for each whole CPU of the limit, or without one for each core of its machine.
resources:
  requests:
    cpu: 500m
    memory: 1Gi
  limits:
    cpu: 2
    memory: 1Gi
# A size such as 512mb, or a share of the memory limit. The rest is for buffers and the allocator.
maxmemory: 75%
# Any other settings, such as `maxmemory-policy: allkeys-lfu`. A list gives a line for each item.
settings: {}

# What clients are redirected to: a pod's `ip`, or its `hostname` in the cluster's DNS.
endpointType: ip
clusterDomain: cluster.local

persistence:
  # With `false`, a pod's data lasts only as long as the pod.
  enabled: true
  # Allow four times maxmemory: an AOF, its rewrite and a snapshot can be there together.
  size: 8Gi
  # The cluster's default if empty.
  storageClass: ""

disruptionBudget:
  enabled: true

# How pods are spread: DoNotSchedule, ScheduleAnyway or None.
spread:
  zones: ScheduleAnyway
  hosts: ScheduleAnyway

serviceMonitor:
  # Needs the Prometheus Operator.
  enabled: false
  interval: 15s
  labels: {}

terminationGracePeriodSeconds: 60
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
