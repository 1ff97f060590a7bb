// Runs one request at a time for a button, which is its stop button meanwhile.

import { generate } from "./api.js";
import { nameRows } from "./picture.js";
import { whileWorking } from "./poller.js";
import { requestFields } from "./settings.js";
import { Speed } from "./speed.js";

export class Runner {
  #button;
  #label;
  #controller = null;

  constructor(button) {
    this.#button = button;
    this.#label = button.textContent;
  }

  get running() {
    return this.#controller !== null;
  }

  stop() {
    this.#controller?.abort();
  }

  /**
   * Each of `sequences` has its `messages`, and the `name` and `colour` of its row.
   * `show` gets new pieces of text and the speed so far. Returns `{stopped, error}`.
   */
  async run(model, sequences, show) {
    this.#controller = new AbortController();
    this.#button.textContent = "Stop";
    const { signal } = this.#controller;
    const fields = requestFields(model, sequences.map((sequence) => sequence.messages));
    const speed = new Speed();
    try {
      await whileWorking(async () => {
        for await (const chunks of generate(model, fields, signal)) {
          signal.throwIfAborted();
          nameRows(this, chunks[0].id, sequences);
          speed.add(chunks);
          show(chunks.map((chunk) => chunk.generations[0]), String(speed));
        }
      });
      return { stopped: false, error: "" };
    } catch (error) {
      return { stopped: signal.aborted, error: signal.aborted ? "" : error.message };
    } finally {
      this.#controller = null;
      this.#button.textContent = this.#label;
    }
  }
}
