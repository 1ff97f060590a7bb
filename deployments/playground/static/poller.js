// Keeps the picture fresh: often while there is work, seldom when idle, never when hidden.

import { getStats } from "./api.js";
import { explain } from "./failures.js";
import { draw, drawFailure, expectWork } from "./picture.js";

const BUSY_MS = 250;
const IDLE_MS = 3000;

let model = null;
let timer = null;
let asking = false;
let ownRequests = 0;

export function watch(chosen) {
  model = chosen;
  poll();
}

export async function whileWorking(work) {
  ownRequests += 1;
  expectWork(true);
  poll();
  try {
    await work();
  } finally {
    ownRequests -= 1;
    expectWork(ownRequests > 0);
  }
}

async function poll() {
  clearTimeout(timer);
  if (asking || !model || document.hidden) return;
  const asked = model;
  let busy = false;
  asking = true;
  try {
    const stats = await getStats(asked);
    busy = stats.active_sequences + stats.waiting_sequences > 0;
    if (asked === model) draw(stats);
  } catch (error) {
    if (asked === model) drawFailure(explain(error).advice);
  }
  asking = false;
  timer = setTimeout(poll, busy || ownRequests || asked !== model ? BUSY_MS : IDLE_MS);
}

document.addEventListener("visibilitychange", poll);
