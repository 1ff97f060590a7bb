// Shows one reply: its reasoning, apart from its text, and why it ended.

import { element, keepingEndInView, say } from "./dom.js";

/** A reply is plain data, so that it can be stored. */
export const newReply = () => ({ text: "", reasoning: "", tokens: 0, finish: null, ending: "" });

export class ReplyView {
  #reply;
  #scroller;
  #thoughts;
  #reasoning;
  #text;
  #ending = element("p", "ending");

  /** Appends to `parent`, and follows the reply's growth in `scroller`. */
  constructor(reply, parent, scroller) {
    this.#reply = reply;
    this.#scroller = scroller;
    this.#thoughts = element("p", "thoughts", reply.reasoning);
    this.#reasoning = element("details", "reasoning", element("summary", "", "Reasoning"), this.#thoughts);
    this.#reasoning.hidden = !reply.reasoning.trim();
    this.#reasoning.open = !reply.text; // It folds away once the answer begins.
    this.#text = element("p", "text", reply.text);
    say(this.#ending, reply.ending);
    parent.append(this.#reasoning, this.#text, this.#ending);
  }

  add({ text, reasoning, tokens, finish }) {
    const reply = this.#reply;
    keepingEndInView(this.#scroller, () => {
      if (reasoning) this.#thoughts.append(reasoning);
      if (reasoning.trim()) this.#reasoning.hidden = false;
      if (text && !reply.text) this.#reasoning.open = false;
      if (text) this.#text.append(text);
    });
    reply.text += text;
    reply.reasoning += reasoning;
    reply.tokens += tokens;
    reply.finish ??= finish;
  }

  end(settings, stopped) {
    this.#reply.ending = whyItEnded(this.#reply, settings, stopped);
    keepingEndInView(this.#scroller, () => say(this.#ending, this.#reply.ending));
  }
}

/** Nothing, if the reply is whole. */
function whyItEnded({ text, reasoning, tokens, finish }, { maxTokens, sampling }, stopped) {
  if (!finish) return stopped ? "Stopped." : "Cut off by an error.";
  if (finish !== "stop") {
    if (tokens < maxTokens) return "Cut off: the model's context window is full. Start a new chat.";
    const when = reasoning && !text ? ", before the reasoning was over" : "";
    return `Cut off at Max tokens${when}.`;
  }
  if (text.trim()) return "";
  return sampling.stop
    ? "No text: the reply began with one of the stop strings, or the model wrote none."
    : "No text: the model wrote none.";
}
