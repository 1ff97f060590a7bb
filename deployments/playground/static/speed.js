// Time to first token and tokens a second, as this browser sees them.

import { counted } from "./dom.js";

export class Speed {
  #started = performance.now();
  #first = null;
  #latest = null;

  /** Counts chunks that arrived together. */
  add(chunks) {
    const added = chunks.reduce((sum, chunk) => sum + chunk.generations[0].token_ids.length, 0);
    this.#latest = { time: performance.now(), tokens: (this.#latest?.tokens ?? 0) + added };
    this.#first ??= this.#latest;
  }

  toString() {
    if (!this.#first) return "";
    const parts = [
      counted(this.#latest.tokens, "token"),
      `first in ${Math.round(this.#first.time - this.#started)} ms`,
    ];
    // The first arrival starts the clock, so its tokens are not part of the rate.
    const seconds = (this.#latest.time - this.#first.time) / 1000;
    const tokens = this.#latest.tokens - this.#first.tokens;
    if (seconds > 0) parts.push(`${(tokens / seconds).toFixed(1)} tokens/s`);
    return parts.join(" · ");
  }
}
