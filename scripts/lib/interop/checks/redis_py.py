"""redis-py's blocking cluster client, with locks and client-side caching."""
# needs: failover

import asyncio
from functools import partial
from typing import Any

from redis.cache import CacheConfig
from redis.cluster import ClusterNode, RedisCluster

from harness.servers import wait_until
from interop.support import KEYS, PORTS, expect, ride_out_failover


def connect(**options: Any) -> Any:  # noqa: ANN401
    return RedisCluster(startup_nodes=[ClusterNode("127.0.0.1", port) for port in PORTS], **options)


client = connect()
asyncio.run(ride_out_failover(client.set, client.get))


def check_commands() -> None:
    for protocol in (2, 3):
        other = connect(protocol=protocol)
        other.mset_nonatomic({key: key * protocol for key in KEYS})
        expect(other.mget_nonatomic(KEYS), [key.encode() * protocol for key in KEYS])
    expect(sorted(client.scan_iter("*key")), sorted(key.encode() for key in KEYS))
    expect(client.delete(*KEYS), 3)
    client.hset("{b}hash", mapping={"name": b"\x00\xff", "visits": 1})
    expect(client.hgetall("{b}hash"), {b"name": b"\x00\xff", b"visits": b"1"})
    client.zadd("{b}board", {"ann": 1.5, "bo": 3})
    expect(client.zunionstore("{b}sum", {"{b}board": 2}), 2)
    expect([tuple(row) for row in client.zrange("{b}sum", 0, -1, withscores=True)], [(b"ann", 3), (b"bo", 6)])


def check_pipelines() -> None:
    pipeline = client.pipeline()
    for key in KEYS * 2:
        pipeline.incr(key)
    expect(pipeline.execute(), [1, 1, 1, 2, 2, 2])
    transaction = client.pipeline(transaction=True)
    transaction.watch(KEYS[0])
    seen = int(transaction.get(KEYS[0]))
    transaction.multi()
    transaction.incrby(KEYS[0], seen * 9).rpush("{b}log", seen)
    expect(transaction.execute(), [20, 1])
    expect(client.get(KEYS[0]), b"20")


def check_locks() -> None:
    lock, rival = client.lock("{b}lock", timeout=100), client.lock("{b}lock", timeout=100)
    expect([lock.acquire(blocking=False), rival.acquire(blocking=False)], [True, False])
    lock.extend(100)
    assert 150 < client.ttl("{b}lock") <= 200
    lock.release()
    expect(rival.acquire(blocking=False), True)


def check_messages() -> None:
    subscriber = client.pubsub(client.get_node_from_key(KEYS[1]))
    subscriber.subscribe("news")
    expect(subscriber.get_message(timeout=10)["type"], "subscribe")
    client.publish("news", "hello", target_nodes=client.get_node_from_key(KEYS[0]))
    expect(subscriber.get_message(timeout=10)["data"], b"hello")


def check_cache() -> None:
    caching = connect(protocol=3, cache_config=CacheConfig())
    node = client.get_node_from_key(KEYS[0])

    def reads_served() -> int:
        return int(client.info("commandstats", target_nodes=node)["cmdstat_get"]["calls"])

    def shows(value: bytes) -> bool:
        return bool(caching.get(KEYS[0]) == value)

    for value in (b"first", b"second"):
        client.set(KEYS[0], value)
        wait_until("the cache is invalidated", partial(shows, value))
        before = reads_served()
        expect([shows(value), reads_served()], [True, before])


for check in (check_commands, check_pipelines, check_locks, check_messages, check_cache):
    check()
