// A BullMQ queue with delayed jobs and retries. In a failover run, its primary is killed while jobs are running.
// needs: failover
import assert from "node:assert/strict";
import { Queue, Worker } from "bullmq";
import { Cluster } from "ioredis";
import { ports, victim, waitUntil } from "../support.mjs";

const JOBS = 60;
const DELAY_MS = 300;
const failuresOf = (number) => number % 3;
const delayOf = (number) => (number % 4 === 0 ? DELAY_MS : 0);

const connection = new Cluster(ports.map((port) => ({ host: "127.0.0.1", port })));
const options = { connection, prefix: "{b}" };
const queue = new Queue("work", options);
const ids = [];
for (let number = 0; number < JOBS; number++) {
  const job = await queue.add("square", { number }, { delay: delayOf(number), attempts: 5, backoff: 20 });
  ids.push(job.id);
}

let killedAt;
let lastCompletedAt;
let longestPause = 0;
const completed = new Set();
const worker = new Worker(
  "work",
  async (job) => {
    if (job.attemptsMade < failuresOf(job.data.number)) throw new Error("try again");
    return job.data.number ** 2;
  },
  // A job whose reply died with the primary comes back when its lock lapses, by default after 30 s.
  { ...options, concurrency: 4, lockDuration: 4000, stalledInterval: 500, maxStalledCount: 3, runRetryDelay: 100 },
);
for (const emitter of [queue, worker]) {
  emitter.on("error", (error) => assert(killedAt, error));
}
worker.on("completed", (job) => {
  completed.add(job.id);
  if (killedAt) longestPause = Math.max(longestPause, performance.now() - lastCompletedAt);
  lastCompletedAt = performance.now();
  if (victim && completed.size === 10 && !killedAt) {
    killedAt = performance.now();
    process.kill(victim, "SIGKILL");
  }
});

await waitUntil("every job is completed", async () => (await queue.getCompletedCount().catch(() => 0)) === JOBS);
for (const [number, id] of ids.entries()) {
  const job = await queue.getJob(id);
  assert.equal(job.returnvalue, number ** 2);
  // A job that could not report its result to a killed primary is tried again.
  assert(victim ? job.attemptsMade > failuresOf(number) : job.attemptsMade === failuresOf(number) + 1);
  assert(job.processedOn >= job.timestamp + delayOf(number), `job ${id} ran early`);
}
assert.deepEqual(await queue.getJobCounts("failed", "delayed", "active"), { failed: 0, delayed: 0, active: 0 });
if (victim) console.log(`after a killed primary, no job finished for ${longestPause.toFixed(0)} ms`);

// The client would go on trying to reach a killed node.
process.exit(0);
