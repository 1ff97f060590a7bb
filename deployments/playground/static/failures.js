// Says what went wrong in the page's own terms, and what to do about it.

import { element } from "./dom.js";

// The control behind each field of a request.
const CONTROLS = {
  temperature: "Temperature",
  top_p: "Top-p",
  max_tokens: "Max tokens",
  max_new_tokens: "Max tokens",
  seed: "Seed",
  stop: "Stop strings",
};

/** Gives the `advice`, and the server's own words as `detail`. */
export const explain = (error) => ({ advice: advise(error), detail: error.message });

function advise({ code, message, param, status, type, retryAfter }) {
  if (code === "no_answer") return "The server does not answer. Check that it runs, and try again.";
  if (code === "broken_off") return "The connection closed before the reply was finished. Try again.";
  if (code === "context_length_exceeded" || status === 413) {
    return "This is more text than the model can take. Shorten the message or the system message, or start a new chat.";
  }
  if (status === 401) return "The server no longer accepts this API key. Reload the page to enter another.";
  if (status === 404) return "The server no longer has this model. Reload the page to see which it has.";
  if (status === 429) return `The server is busy. Try again in ${retryAfter ?? "a few"} s.`;
  if (status === 502 || status === 503) return "The server is not ready. Try again in a moment.";
  if (status === 504) return "The reply took too long. Lower Max tokens, or try again.";
  const control = CONTROLS[param?.split(".")[0]];
  if (control === "Max tokens") return "The server allows no reply this long. Lower Max tokens.";
  if (control) return `The server refused the value of ${control}. Change it, and try again.`;
  if (param === "messages" && /\bimages?\b/.test(message)) {
    return "The server refused an image. Remove it, or start a new chat.";
  }
  if (type === "invalid_request_error") {
    return "The model cannot take this chat. Clear the system message, or start a new chat.";
  }
  return "The server failed. Try again.";
}

/** Fills the target with an explained failure, or hides it when there is none. */
export function showFailure(target, failure) {
  target.hidden = !failure;
  target.replaceChildren(...(failure ? [element("p", "advice", failure.advice)] : []));
  if (failure?.detail) {
    target.append(element("details", "", element("summary", "", "Details"), failure.detail));
  }
}
