// A box for a message. It grows with its text, and Enter submits it.

import { keepingEndInView } from "./dom.js";

export class MessageBox {
  #textarea;
  #transcript;

  /** The box takes its room from `transcript`, whose end must stay in view. */
  constructor(textarea, transcript, submit) {
    this.#textarea = textarea;
    this.#transcript = transcript;
    textarea.addEventListener("input", () => this.#fit());
    textarea.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!event.repeat) submit();
    });
  }

  get text() {
    return this.#textarea.value;
  }

  set text(text) {
    this.#textarea.value = text;
    this.#fit();
  }

  focus() {
    this.#textarea.focus();
  }

  /** The style sheet lays an invisible copy of the text under the box, which gives it its height. */
  #fit() {
    keepingEndInView(this.#transcript, () => (this.#textarea.parentNode.dataset.text = this.text));
  }
}
