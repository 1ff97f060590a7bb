// Runs one request at a time, for a button that starts it and another that stops it.

import { onPress } from "./dom.js";
import { explain } from "./failures.js";
import { nameRows } from "./picture.js";
import { whileWorking } from "./poller.js";
import { readSettings } from "./settings.js";
import { Speed } from "./speed.js";
import { generate } from "./streams.js";

export class Runner {
  #startButton;
  #stopButton;
  #controller = null;

  /** With one button for both, a click on Stop just as a request ends would start the next. */
  constructor(startButton, stopButton, start) {
    this.#startButton = startButton;
    this.#stopButton = stopButton;
    onPress(startButton, () => this.running || start());
    stopButton.addEventListener("click", () => this.stop());
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) this.stop();
    });
    // The browser would cut the stream itself, which looks like a failure.
    window.addEventListener("beforeunload", () => this.stop());
  }

  get running() {
    return this.#controller !== null;
  }

  stop() {
    this.#controller?.abort();
  }

  /**
   * Each of `sequences` has its `messages`, the `name` and `colour` of its row, and the `view` that
   * shows its reply. `showSpeed` gets the speed so far. Returns the failure, if there was one.
   */
  async run(model, sequences, showSpeed) {
    this.#controller = new AbortController();
    this.#drawButtons();
    const { signal } = this.#controller;
    const settings = readSettings();
    const conversations = sequences.map(({ messages }) => [...settings.opening, ...messages]);
    const accepted = (id) => nameRows(id, sequences);
    const speed = new Speed();
    try {
      await whileWorking(async () => {
        for await (const pieces of generate(model, conversations, settings, signal, accepted)) {
          signal.throwIfAborted();
          pieces.forEach((piece) => sequences[piece.index].view.add(piece));
          speed.add(pieces);
          showSpeed(String(speed));
        }
      });
      return null;
    } catch (error) {
      return signal.aborted ? null : explain(error);
    } finally {
      sequences.forEach(({ view }) => view.end(settings, signal.aborted));
      this.#controller = null;
      this.#drawButtons();
    }
  }

  #drawButtons() {
    this.#startButton.ariaDisabled = String(this.running); // `disabled` would take its focus away.
    this.#stopButton.disabled = !this.running;
  }
}
