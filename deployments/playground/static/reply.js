// Shows one reply: its thinking, folded above its text, and why it ended.

import { element, keepingEndInView, say } from "./dom.js";
import { showMarkdown } from "./markdown.js";

/** A reply is plain data, so that it can be stored. */
export const newReply = () => ({ text: "", reasoning: "", tokens: 0, finish: null, ending: "" });

/** The reply to store, in case the page is left before it ends. */
export const asIfStopped = (reply) =>
  reply.finish || reply.ending ? reply : { ...reply, ending: "Stopped." };

export class ReplyView {
  #reply;
  #scroller;
  #isMarkdown;
  #frame = null;
  #summary = element("summary");
  #thoughts;
  #reasoning;
  #text = element("div", "text");
  #ending = element("p", "ending");

  /** Appends to `parent`, and follows the reply's growth in `scroller`. */
  constructor(reply, model, parent, scroller) {
    this.#reply = reply;
    this.#scroller = scroller;
    // A model with no chat template continues any text, such as code, in which each space counts.
    this.#isMarkdown = model.has_chat_template;
    this.#text.classList.toggle("markdown", this.#isMarkdown);
    this.#thoughts = element("p", "thoughts");
    this.#reasoning = element("details", "reasoning", this.#summary, this.#thoughts);
    parent.append(this.#reasoning, this.#text, this.#ending);
    this.#draw();
  }

  add({ text, reasoning, tokens, finish }) {
    const reply = this.#reply;
    reply.text += text;
    reply.reasoning += reasoning;
    reply.tokens += tokens;
    reply.finish ??= finish;
    // The whole text is parsed for each drawing, so the tokens of one frame share it.
    this.#frame ??= requestAnimationFrame(() => this.#redraw());
  }

  end(settings, stopped) {
    this.#reply.ending = whyItEnded(this.#reply, settings, stopped);
    this.#redraw();
  }

  #redraw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    keepingEndInView(this.#scroller, () => this.#draw());
  }

  #draw() {
    const { text, reasoning, finish, ending } = this.#reply;
    this.#reasoning.hidden = !reasoning.trim();
    say(this.#summary, text || finish || ending ? "Thinking" : "Thinking…");
    extend(this.#thoughts, reasoning);
    if (this.#isMarkdown) showMarkdown(this.#text, text);
    else extend(this.#text, text);
    say(this.#ending, ending);
  }
}

/** Appends the part of the text that is new, which leaves a selection as it is. */
function extend(target, text) {
  const added = text.slice(target.textContent.length);
  if (added) target.append(added);
}

/** Nothing, if the reply is whole. */
function whyItEnded({ text, reasoning, tokens, finish }, { maxTokens, sampling }, stopped) {
  if (!finish) return stopped ? "Stopped." : "Cut off by an error.";
  if (finish !== "stop") {
    if (tokens < maxTokens) return "Cut off: the model's context window is full. Start a new chat.";
    const when = reasoning && !text ? ", before the thinking was over" : "";
    return `Cut off at Max tokens${when}.`;
  }
  if (text.trim()) return "";
  return sampling.stop
    ? "No text: the reply began with one of the stop strings, or the model wrote none."
    : "No text: the model wrote none.";
}
