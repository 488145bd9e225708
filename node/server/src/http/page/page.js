// Draws status.json, once a second. Text from the server only ever becomes text nodes.

const SLOTS = 16384;
const PERIOD_MS = 1000;
const HUES = [245, 175, 300, 210, 150, 270];

const find = (selector) => document.querySelector(selector);
const sum = (items, value) => items.reduce((total, item) => total + (value(item) ?? 0), 0);
const plural = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const count = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;
const slotCount = (ranges) => sum(ranges, ([first, last]) => last - first + 1);
const showRanges = (ranges) => ranges.map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ");
const label = (node) => node.name || node.address;

function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  const scaled = size / 1024 ** power;
  return `${scaled.toFixed(power && scaled < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function ago(millis) {
  const seconds = Math.max(0, millis / 1000);
  const [unit, name] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([unit]) => seconds >= unit) ?? [1, "s"];
  return `${Math.floor(seconds / unit)} ${name} ago`;
}

/** Makes an element from `tag.class.class`. Children that are false, null or undefined are left out. */
function make(kind, children = [], { style = {}, ...attributes } = {}) {
  const [tag, ...classes] = kind.split(".").filter(Boolean);
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...[children].flat().filter((child) => child != null && child !== false));
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  Object.entries(style).forEach(([name, value]) => element.style.setProperty(name, value));
  return element;
}

/** Replaces only the children that differ, so that selections and tooltips outlast a refresh. */
function update(parent, children, skipped = 0) {
  const old = [...parent.childNodes].slice(skipped);
  children.forEach((child, index) => {
    const before = old[index];
    if (!before) parent.append(child);
    else if (!before.cloneNode().isEqualNode(child.cloneNode())) before.replaceWith(child);
    else if (!before.isEqualNode(child)) update(before, [...child.childNodes]);
  });
  old.slice(children.length).forEach((child) => child.remove());
}

const chip = (shard) => make("span.chip", shard.name, { style: { "--hue": shard.hue } });
const bar = (share, tone = "") => make(`span.bar.${tone}`, [], { style: { "--share": `${Math.round(100 * share)}%` } });
const nodeState = (node) => (node.down ? ["bad", "down"] : node.in_sync ? ["good", "in sync"] : ["warn", "behind"]);
const shardTone = (shard) => (shard.down ? "bad" : shard.nodes.some((node) => node.down || !node.in_sync) ? "warn" : "");

function setVerdict(tone, text) {
  const verdict = find("#verdict");
  verdict.className = tone;
  update(verdict, [new Text(text)]);
  document.title = `${text} · keelkv`;
}

function drawHeader({ cluster, outside, retired, shards, nodes, attention, not_ready: notReady, version }) {
  const unserved = cluster ? SLOTS - sum(shards, (shard) => (shard.down ? 0 : slotCount(shard.ranges))) : 0;
  if (outside) setVerdict("warn", retired ? "Retired from its cluster" : "Not in a cluster yet");
  else if (unserved) setVerdict("bad", `${plural(unserved, "slot")} not served`);
  else if (attention.length) setVerdict("warn", cluster ? "Serving, needs attention" : "Not ready");
  else setVerdict("good", "Healthy");
  const me = nodes.find((node) => node.me);
  const source = [me && `Seen from ${label(me)}`, notReady && `not ready: ${notReady}`, `version ${version}`];
  update(find("#source"), [new Text(source.filter(Boolean).join(" · "))]);
}

function drawTotals({ cluster, shards, nodes }) {
  const load = (some, name) => sum(some, (node) => node.load?.[name]);
  const totals = [
    cluster && ["Shards", shards.length],
    cluster && ["Nodes in sync", nodes.filter((node) => node.in_sync && !node.down).length, ` of ${nodes.length}`],
    ["Commands/s", count(load(nodes, "commands_per_second"))],
    ["Keys", count(load(nodes.filter((node) => node.primary || !cluster), "keys"))],
    ["Memory", bytes(load(nodes, "memory_bytes"))],
    ["Clients", count(load(nodes, "clients"))],
  ];
  const tile = ([name, value, rest]) => make("div", [make("dt", name), make("dd", [value, rest && make("small.faint", rest)])]);
  update(find("#totals"), totals.filter(Boolean).map(tile));
}

function drawAttention({ attention }) {
  const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? make("code", part) : part));
  find("#attention").hidden = !attention.length;
  update(find("#attention ul"), attention.map((text) => make("li", withCode(text))));
}

function drawSlots({ shards, moves }) {
  const place = ([first, last]) => ({ left: `${(100 * first) / SLOTS}%`, width: `${(100 * (last - first + 1)) / SLOTS}%` });
  const blocks = shards.flatMap((shard) => shard.ranges.map((range) =>
    make(`a.${shardTone(shard)}`, make("span", shard.name), {
      href: `#shard-${shard.name}`,
      title: `Shard ${shard.name}: slots ${showRanges([range])}${shard.down ? ", not served" : ""}`,
      style: { ...place(range), "--hue": shard.hue },
    })));
  const marks = moves.flatMap((move) => move.ranges.map((range) => make("i", [], { style: place(range) })));
  update(find("#map"), [...blocks, ...marks]);
  update(find("#scale"), [0, 4096, 8192, 12288, SLOTS - 1].map((slot) => make("span", slot)));
  const routes = Map.groupBy(moves, (move) => `from ${move.from} to ${move.to}`);
  const line = ([route, some]) => make("li", `Moving ${plural(sum(some, (move) => slotCount(move.ranges)), "slot")} ${route}`);
  update(find("#moves"), [...routes].map(line));
}

function drawFailovers({ shards, nodes, failovers, now }) {
  const name = (id) => label(nodes.find((node) => node.id === id) ?? { name: id.slice(0, 8) });
  const lines = failovers.map(({ at, shard: shardName, from, to, cause, waived }) => {
    const shard = shards.find((shard) => shard.name === shardName);
    const what = from === to ? " took office again" : from ? ` took over from ${name(from)}` : " took over";
    return make("li", [
      make("time", ago(now - at), { title: new Date(at).toLocaleString() }),
      shard && chip(shard),
      make("span", [name(to), what, make("span.faint", `, because ${cause}.`), waived && make("strong", " Acknowledged writes may be lost.")]),
    ]);
  });
  update(find("#failovers ul"), lines.length ? lines : [make("li.faint", "None since these nodes started.")]);
}

function nodeCells(node, busiest, largest) {
  const { load, lag_bytes: lag } = node;
  const [tone, state] = nodeState(node);
  const details = [node.name && node.address, node.zone].filter(Boolean).join(" · ");
  const full = load && load.memory_bytes / (load.max_memory_bytes || largest);
  const limit = load?.max_memory_bytes ? `of ${bytes(load.max_memory_bytes)}` : "no limit";
  const number = (content, attributes) => (content ? make("td.number", content, attributes) : make("td.number.faint", "–"));
  return [
    make("td.node", [label(node), details && make("span.faint", ` ${details}`)], { title: [node.name, details, node.id].filter(Boolean).join("\n") }),
    make("td.role", [node.primary ? "primary" : "replica", node.voter && make("span.tag", node.leader ? "Raft leader" : "voter")]),
    make(`td.state.${tone}`, state),
    number(lag != null && bytes(lag)),
    number(load && [count(load.commands_per_second), bar(load.commands_per_second / busiest)]),
    number(load && [bytes(load.memory_bytes), bar(full, load.max_memory_bytes && full > 0.9 ? "warn" : "")], { title: limit }),
    number(load && count(load.keys)),
    number(load && count(load.clients)),
  ];
}

function drawShards({ cluster, shards, nodes }) {
  const most = (name, least) => Math.max(least, ...nodes.map((node) => node.load?.[name] ?? 0));
  // The floors keep an idle, empty cluster from showing full bars.
  const [busiest, largest] = [most("commands_per_second", 100), most("memory_bytes", 64 << 20)];
  const wanted = find("#filter").value.trim().toLowerCase();
  const matches = (node) => [node.name, node.address, node.zone, node.id].some((text) => text?.toLowerCase().includes(wanted));
  const body = (shard) => {
    const slots = cluster && (shard.ranges.length > 1 ? plural(slotCount(shard.ranges), "slot") : showRanges(shard.ranges) || "no slots");
    const head = make("th", cluster ? [chip(shard), ` ${slots}`] : "standalone", { scope: "rowgroup", rowspan: shard.nodes.length, title: showRanges(shard.ranges ?? []) });
    const row = (node, index) => make(node.primary ? "tr.primary" : "tr", [!index && head, ...nodeCells(node, busiest, largest)]);
    return make("tbody", shard.nodes.map(row), { id: `shard-${shard.name}` });
  };
  find("#filter").hidden = nodes.length <= 12 && !wanted;
  const table = find("table");
  const shown = shards.filter((shard) => shard.nodes.some(matches));
  update(table, shown.map(body), [...table.childNodes].indexOf(table.tHead) + 1);
}

function draw(status) {
  status.nodes = status.shards.flatMap((shard) => shard.nodes);
  status.shards.forEach((shard, index) => (shard.hue = HUES[index % HUES.length]));
  status.attention ??= status.not_ready ? [`this node is not ready: ${status.not_ready}`] : [];
  [drawHeader, drawTotals, drawAttention, drawShards].forEach((part) => part(status));
  find("#slots").hidden = find("#failovers").hidden = !status.cluster || status.outside;
  if (status.cluster) [drawSlots, drawFailovers].forEach((part) => part(status));
  find("main").hidden = false;
}

let latest;

async function refresh() {
  try {
    // Unlike the page's own address, this one cannot carry a password, which fetch would refuse.
    const address = new URL("status.json", location.origin + location.pathname);
    const response = await fetch(address, { signal: AbortSignal.timeout(5000) });
    if (!response.ok) throw new Error(await response.text());
    latest = await response.json();
    draw(latest);
    find("main").classList.remove("stale");
  } catch (error) {
    setVerdict("bad", "This node does not answer");
    const since = latest ? `Showing ${new Date(latest.now).toLocaleTimeString()} · ` : "";
    update(find("#source"), [new Text(since + error.message)]);
    find("main").classList.add("stale");
  }
}

find("#filter").addEventListener("input", () => drawShards(latest));
for (;;) {
  if (!document.hidden || !latest) await refresh();
  await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
}
