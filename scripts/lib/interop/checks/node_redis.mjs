// node-redis's cluster client, with client-side caching.
// needs: failover
import assert from "node:assert/strict";
import { createCluster } from "redis";
import { keys, ports, rideOutFailover, waitUntil } from "../support.mjs";

async function connect(options) {
  const client = createCluster({ rootNodes: ports.map((port) => ({ url: `redis://127.0.0.1:${port}` })), ...options });
  // Without a listener, a lost connection ends the process.
  client.on("error", () => {});
  await client.connect();
  return client;
}

const client = await connect();
await rideOutFailover(client);

assert.deepEqual(await Promise.all(keys.map((key) => client.incrBy(key, 5))), [5, 5, 5]);
await client.hSet("{b}hash", { name: "Ann", visits: 1 });
assert.deepEqual({ ...(await client.hGetAll("{b}hash")) }, { name: "Ann", visits: "1" });
await client.zAdd("{b}board", [{ value: "ann", score: 1.5 }, { value: "bo", score: Infinity }]);
assert.deepEqual(await client.zRangeWithScores("{b}board", 0, -1), [{ value: "ann", score: 1.5 }, { value: "bo", score: Infinity }]);
assert.deepEqual(await client.multi().incr(keys[0]).hLen("{b}hash").exec(), [6, 2]);

const heard = [];
await client.subscribe("news", (message) => heard.push(message));
await client.sSubscribe("{b}news", (message) => heard.push(message));
await client.publish("news", "to all");
await client.sPublish("{b}news", "to the shard");
await waitUntil("both messages arrive", () => heard.length === 2);
assert.deepEqual(heard.sort(), ["to all", "to the shard"]);

const caching = await connect({ RESP: 3, clientSideCache: {} });
assert.deepEqual([await caching.get(keys[0]), await caching.get(keys[0])], ["6", "6"]);
assert.equal(caching.clientSideCache.stats().hitCount, 1);
await client.incr(keys[0]);
await waitUntil("the cache is invalidated", async () => (await caching.get(keys[0])) === "7");

// The client would go on trying to reach a killed node.
process.exit(0);
