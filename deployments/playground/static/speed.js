// Time to first token and tokens a second, as this browser sees them.

import { counted } from "./dom.js";

export class Speed {
  #started = performance.now();
  #first = null;
  #latest = null;

  /** Counts pieces that arrived together. */
  add(pieces) {
    const added = pieces.reduce((sum, piece) => sum + piece.tokens, 0);
    if (!added) return;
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
