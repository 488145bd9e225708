"""Valkey GLIDE's cluster client."""
# needs: failover

import asyncio

import glide

from interop.support import KEYS, PORTS, expect, ride_out_failover


async def main() -> None:
    glide.Logger.set_logger_config(glide.LogLevel.OFF)
    addresses = [glide.NodeAddress("127.0.0.1", port) for port in PORTS]
    client = await glide.GlideClusterClient.create(
        glide.GlideClusterClientConfiguration(addresses, request_timeout=5000)
    )
    await ride_out_failover(client.set, client.get)

    await client.mset({key: key.upper() for key in KEYS})
    expect(await client.mget([*KEYS, "missing"]), [*[key.upper().encode() for key in KEYS], None])

    cursor, found = glide.ClusterScanCursor(), set[bytes]()
    while not cursor.is_finished():
        next_cursor, batch = await client.scan(cursor, match="*key")
        assert isinstance(next_cursor, glide.ClusterScanCursor) and isinstance(batch, list)
        cursor = next_cursor
        found.update(batch)
    expect(found, {key.encode() for key in KEYS})

    transaction = glide.ClusterBatch(is_atomic=True)
    transaction.sadd("{b}set", ["x", "y"]).smembers("{b}set").zadd("{b}zset", {"x": 0.5}).zscore("{b}zset", "x")
    expect(await client.exec(transaction, raise_on_error=True), [2, {b"x", b"y"}, 1, 0.5])

    script = glide.Script("return redis.call('APPEND', KEYS[1], ARGV[1])")
    expect(await client.invoke_script(script, keys=[KEYS[0]], args=["!"]), len(KEYS[0]) + 1)
    expect(await client.delete([*KEYS]), 3)
    await client.close()


asyncio.run(main())
