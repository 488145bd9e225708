"""redis-py's asyncio cluster client."""
# needs: failover

import asyncio
from typing import Any

from redis.asyncio.cluster import ClusterNode, RedisCluster

from interop.support import KEYS, PORTS, expect, ride_out_failover


async def main() -> None:
    client: Any = RedisCluster(startup_nodes=[ClusterNode("127.0.0.1", port) for port in PORTS])
    await ride_out_failover(client.set, client.get)

    counts = await asyncio.gather(*[client.incr(key) for key in KEYS * 20])
    expect(sorted(counts), sorted([*range(1, 21)] * 3))
    expect(await client.pipeline().get(KEYS[0]).get(KEYS[1]).get("missing").execute(), [b"20", b"20", None])

    waiter = asyncio.create_task(client.blpop(["{b}queue"], 20))
    await client.rpush("{b}queue", "job")
    expect(list(await waiter), [b"{b}queue", b"job"])

    async def add_under_lock() -> None:
        async with client.lock("{b}lock", timeout=30, sleep=0.005):
            await client.set(KEYS[0], int(await client.get(KEYS[0])) + 1)

    await asyncio.gather(*[add_under_lock() for _ in range(10)])
    expect(await client.get(KEYS[0]), b"30")
    await client.aclose()


asyncio.run(main())
