// The status page in headless Chromium, before and after a failover. Screenshots go to KEELKV_SCREENSHOTS, if set.
// needs: cluster, with HTTP
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { chromium } from "playwright-core";
import { httpPorts, ports, waitUntil } from "../support.mjs";

const HOSTILE = "<script>alert(1)</script><img/src/onerror>";
const PASSWORD = "open sesame";

const cli = (port, ...args) => execFileSync("redis-cli", ["-p", port, ...args], { encoding: "utf8" }).trim();
const [primary, viewer] = [ports[0], 1];
const replica = Number(cli(primary, "INFO", "replication").match(/port=(\d+)/)[1]);
cli(replica, "CONFIG", "SET", "cluster-announce-human-nodename", HOSTILE);
cli(primary, "MSET", "{b}secret-key", "secret-value", "{b}other", "1");
cli(ports[viewer], "ACL", "SETUSER", "watcher", "on", `>${PASSWORD}`, "+info");
cli(ports[viewer], "ACL", "SETUSER", "default", "-info");

const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM,
  args: ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"],
});
const page = await browser.newPage({ viewport: { width: 1100, height: 700 }, httpCredentials: { username: "watcher", password: PASSWORD } });
const origin = `http://127.0.0.1:${httpPorts[viewer]}`;
const faults = [];
page.on("console", (message) => faults.push(message.text()));
page.on("pageerror", (error) => faults.push(error.message));
page.on("dialog", (dialog) => faults.push(`a dialog says ${dialog.message()}`));
page.on("request", (request) => request.url().startsWith(`${origin}/`) || faults.push(request.url()));

const text = (selector) => page.locator(selector).allTextContents();
const shows = (selector, pattern) => waitUntil(`${selector} matches ${pattern}`, async () => pattern.test((await text(selector)).join("|")));
const cells = (port) => `tr:has(td.node:has-text("127.0.0.1:${port}")) td`;
const folder = process.env.KEELKV_SCREENSHOTS;
const shoot = (name) => folder && page.screenshot({ path: `${folder}/${name}.png`, fullPage: true });

const policy = (await page.goto(origin)).headers()["content-security-policy"];
assert.match(policy, /^default-src 'none'/);
assert.doesNotMatch(policy, /unsafe|\*/);
await shows("#verdict", /^Healthy$/);
await shows(cells(replica), /^<script>alert\(1\)<\/script><img\/src\/onerror> .*\|replica.*\|in sync\|0 B\|/);
// The keys are counted by another node than the one that serves the page.
await shows(cells(primary), /\|primary.*\|in sync\|–\|\d+\|[\d.]+ MiB\|2\|\d+$/);
assert.deepEqual(await text("#map a"), ["A", "B", "C"]);
assert.equal(await page.locator("tbody tr").count(), 6);
assert.equal(await page.locator("main script, main img").count(), 0);
assert.match((await text("#failovers li")).join(), /^None/);
assert.doesNotMatch(await (await page.request.get(`${origin}/status.json`)).text(), /secret/);
await shoot("healthy");

const pid = (port) => Number(cli(port, "INFO", "server").match(/process_id:(\d+)/)[1]);
process.kill(pid(primary), "SIGSTOP");
await shows(cells(replica), /\|primary.*\|in sync\|/);
await shows(cells(primary), /\|replica.*\|down\|/);
await shows("#failovers li", new RegExp(`^\\d+ s agoA<script>.* took over from 127.0.0.1:${primary}, because the primary went silent\\.$`));
await shows("#attention li", /shard A: it has one copy/);
await shows("#verdict", /^Serving, needs attention$/);
assert.equal(await page.locator("#map a.warn").textContent(), "A");
assert.equal(await page.locator("main script, main img").count(), 0);
await shoot("failover");
assert.deepEqual(faults, []);

await page.route("**/status.json", (route) => route.abort());
await shows("#verdict", /^This node does not answer$/);
await browser.close();
