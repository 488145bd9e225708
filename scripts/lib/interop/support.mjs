// What the JavaScript checks share.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

export const ports = process.env.KEELKV_PORTS.split(" ").map(Number);
export const httpPorts = process.env.KEELKV_HTTP_PORTS.split(" ").map(Number);
export const victim = Number(process.env.KEELKV_VICTIM_PID);
// One key for each of the three shards.
export const keys = ["{b}key", "{c}key", "{a}key"];

export async function waitUntil(what, holds) {
  const deadline = performance.now() + 60_000;
  while (!(await holds())) {
    assert(performance.now() < deadline, `gave up waiting until ${what}`);
    await sleep(10);
  }
}

// In a failover run, kills the primary amid writes and checks them all.
export async function rideOutFailover(client) {
  if (!victim) return;
  let longestPause = 0;
  let errors = 0;
  for (let number = 0; number < 100; number++) {
    const started = performance.now();
    if (number === 50) process.kill(victim, "SIGKILL");
    await waitUntil("a write succeeds", () => client.set(`{b}${number}`, `${number}`).catch(() => void errors++));
    longestPause = Math.max(longestPause, performance.now() - started);
  }
  for (let number = 0; number < 100; number++) assert.equal(await client.get(`{b}${number}`), `${number}`);
  console.log(`recovered from a killed primary in ${longestPause.toFixed(0)} ms, raising ${errors} errors`);
}
