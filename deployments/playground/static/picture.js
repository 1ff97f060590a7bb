// Draws the router's stats: replicas, their batches and rows, and the gauges below them.

import { byId, counted, element, say } from "./dom.js";

// The rows of this page's requests, by id. All others are drawn grey.
const ownRequests = new Map();
let latest = null;
let expectsWork = false;

/** The stats lag behind a request of this page, and lack it while its prompt is tokenized. */
export function expectWork(expected) {
  expectsWork = expected;
  if (latest) drawReplicas(latest);
}

export function nameRows(request, sequences) {
  ownRequests.set(request, sequences.map(({ name, colour }) => ({ name, colour })));
  if (latest) drawReplicas(latest); // Stats may have overtaken the stream.
}

export function draw(stats) {
  latest = stats;
  // A decode replica computes a prompt itself if it has most of it cached.
  const rows = batchesIn(stats).flatMap((batch) => batch.sequences);
  const decoding = countRows(stats) - rows.filter((row) => !row.generated).length;

  drawFailure("");
  const stages = ["tokenizer", "vision", "prefill", "decode"]
    .filter((name) => name !== "vision" || replicasOf(stats, name).length)
    .map((name) => `${replicasOf(stats, name).length} ${name}`)
    .join(" → ");
  const unloaded = expectsWork ? "The model is loading" : "The model loads at the next request";
  byId("stages").textContent = stats.loaded === false ? unloaded : `Replicas: ${stages}`;
  drawReplicas(stats);
  byId("waiting").textContent = stats.waiting_sequences;
  byId("prefilling").textContent = stats.active_sequences - decoding;
  byId("decoding").textContent = decoding;
  drawKv(stats);
  drawSteps(stats.steps_by_batch_size);
}

export function drawFailure(message) {
  say(byId("stats-error"), message && `This picture is out of date. ${message}`);
  byId("picture").classList.toggle("stale", Boolean(message));
}

const replicasOf = (stats, stage) => stats.replicas.filter((replica) => replica.stage === stage);

const batchesIn = (stats) => replicasOf(stats, "decode").flatMap((replica) => replica.batches);

const countRows = (stats) => batchesIn(stats).reduce((sum, batch) => sum + rowsIn(batch), 0);

function drawReplicas(stats) {
  const severalNodes = new Set(stats.replicas.map((replica) => replica.node)).size > 1;
  const draw = (replica, index) => drawReplica(replica, index, severalNodes, whyNoBatch(stats));
  byId("replicas").replaceChildren(...replicasOf(stats, "decode").map(draw));
}

/** What a decode replica shows while it has no batch. */
function whyNoBatch(stats) {
  const inPrefill = stats.active_sequences - countRows(stats);
  if (inPrefill > 0) return `Prefill is computing ${inPrefill === 1 ? "a prompt" : "prompts"}`;
  if (stats.waiting_sequences) return `${counted(stats.waiting_sequences, "sequence")} in the queue`;
  return expectsWork && !stats.active_sequences ? "A request is under way" : "Idle";
}

function drawReplica(replica, index, showNode, standIn) {
  const node = showNode ? ` on node ${replica.node.slice(0, 6)}` : "";
  const title = element("h3", "", `Decode replica ${index + 1}${node}`);
  const held = element("span", "muted", `holds KV for ${counted(replica.kv_tokens, "token")}`);
  const batches = replica.batches.filter(rowsIn).map(drawBatch);
  return element(
    "div",
    "replica",
    element("header", "", title, held),
    element("div", "batches", ...(batches.length ? batches : [element("p", "no-batch", standIn)])),
  );
}

const rowsIn = (batch) => batch.sequences.length + batch.other_sequences;

function drawBatch(batch) {
  const others = Array.from({ length: batch.other_sequences }, drawRowOfAnotherKey);
  const free = Array.from({ length: batch.size - rowsIn(batch) }, () =>
    element("li", "row free", "free"),
  );
  const rows = element("ol", "", ...batch.sequences.map(drawRow), ...others, ...free);
  return element("div", "batch", element("h4", "", `Batch of ${batch.size}`), rows);
}

function drawRowOfAnotherKey() {
  const row = element("li", "row", element("span", "name", "another key's"));
  row.dataset.colour = "other";
  return row;
}

function drawRow({ request, prompt, copy, generated }) {
  const { name, colour } = ownRequests.get(request)?.[prompt] ?? {
    name: `request ${request.slice(-6)} · ${prompt}.${copy}`,
    colour: "other",
  };
  const count = element("span", "count", generated ? counted(generated, "token") : "in prefill");
  const row = element("li", "row", element("span", "name", name), count);
  row.dataset.colour = colour;
  return row;
}

function drawKv(stats) {
  const { kv_tokens_reserved: reserved, kv_tokens_parked: parked, kv_tokens_budget: all } = stats;
  fill(byId("kv-reserved"), reserved, all);
  fill(byId("kv-parked"), parked, all);
  const text = (count) => count.toLocaleString("en");
  const kept = parked ? `, ${text(parked)} kept for sessions` : "";
  byId("kv").textContent = `${text(reserved)} of ${text(all)} reserved${kept}`;
}

function drawSteps(steps) {
  const most = Math.max(...Object.values(steps));
  const cells = Object.entries(steps).flatMap(([size, count]) => [
    element("span", "", size),
    element("div", "bar", fill(element("i"), count, most)),
    element("span", "muted", count.toLocaleString("en")),
  ]);
  byId("steps").replaceChildren(...cells);
}

function fill(bar, part, whole) {
  bar.style.width = part ? `max(3px, ${(100 * part) / whole}%)` : "0";
  return bar;
}
