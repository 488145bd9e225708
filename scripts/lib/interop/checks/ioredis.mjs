// ioredis's cluster client.
// needs: failover
import assert from "node:assert/strict";
import { once } from "node:events";
import { Cluster } from "ioredis";
import { keys, ports, rideOutFailover } from "../support.mjs";

async function connect(options) {
  const client = new Cluster(ports.map((port) => ({ host: "127.0.0.1", port })), options);
  await once(client, "ready");
  return client;
}

const client = await connect();
await rideOutFailover(client);

assert.deepEqual(await Promise.all(keys.map((key) => client.incrby(key, 5))), [5, 5, 5]);
await client.hset("{b}hash", { name: "Ann", visits: 1 });
assert.deepEqual(await client.hgetall("{b}hash"), { name: "Ann", visits: "1" });
assert.deepEqual(await client.pipeline().rpush("{b}list", "x", "y").lpop("{b}list").exec(), [[null, 2], [null, "x"]]);
assert.deepEqual(await client.multi().incr(keys[0]).llen("{b}list").exec(), [[null, 6], [null, 1]]);
await assert.rejects(client.mget(keys), /CROSSSLOT/);

client.defineCommand("double", { numberOfKeys: 1, lua: "return redis.call('INCRBY', KEYS[1], redis.call('GET', KEYS[1]))" });
assert.deepEqual([await client.double(keys[0]), await client.double(keys[0])], [12, 24]);

const subscriber = await connect({ shardedSubscribers: true });
await subscriber.ssubscribe("{b}news");
const message = once(subscriber, "smessage");
assert.equal(await client.spublish("{b}news", "hello"), 1);
assert.deepEqual((await message).slice(0, 2), ["{b}news", "hello"]);

// The client would go on trying to reach a killed node.
process.exit(0);
