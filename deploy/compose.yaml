# Three shards with a replica each, on a Compose network:
#
#   KEELKV_PASSWORD=... docker compose --file deploy/compose.yaml up --wait
#
# Clients join that network, and start at keelkv:6379.
name: keelkv

x-node: &node
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  command: >-
    --cluster-enabled yes --cluster-seeds keelkv:6379 --cluster-shards 3 --cluster-replicas 1
    --requirepass-file /run/secrets/password --masterauth-file /run/secrets/password
    --maxmemory 75% --http-port 8080
  environment:
    KEELKV_PASSWORD_FILE: /run/secrets/password
  secrets: [password]
  networks:
    default:
      aliases: [keelkv]
  healthcheck:
    test: [CMD, keelkv, cluster, status, "localhost:6379"]
    interval: 5s
    start_period: 30s
  mem_limit: 512m
  cap_drop: [ALL]
  restart: unless-stopped
  stop_grace_period: 1m

services:
  node1:
    <<: *node
    volumes: [node1:/data]
    ports: ["127.0.0.1:8080:8080"] # the status page
  node2: {<<: *node, volumes: [node2:/data]}
  node3: {<<: *node, volumes: [node3:/data]}
  node4: {<<: *node, volumes: [node4:/data]}
  node5: {<<: *node, volumes: [node5:/data]}
  node6: {<<: *node, volumes: [node6:/data]}

volumes: {node1: {}, node2: {}, node3: {}, node4: {}, node5: {}, node6: {}}

secrets:
  password:
    environment: KEELKV_PASSWORD
