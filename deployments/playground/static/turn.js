// Draws one turn of the chat: a message, its reply, and their buttons.

import { preview } from "./attachments.js";
import { copyButton } from "./clipboard.js";
import { button, element } from "./dom.js";
import { ReplyView } from "./reply.js";

/** Appends the turn. The style sheet shows the buttons for `edit` and `retry` on the last only. */
export function drawTurn({ question, images = [], reply, speed }, model, transcript, { edit, retry }) {
  const asked = element("div", "message user", ...images.map(preview), element("p", "text", question));
  const answer = element("div", "message assistant");
  answer.dataset.colour = "chat";
  const view = new ReplyView(reply, model, answer, transcript);
  const speedLine = element("p", "speed", speed);
  const copy = copyButton("Copy", () => reply.text);
  answer.append(element("footer", "", speedLine, copy, button("Try again", "quiet redo", retry)));
  const firstLine = element("div", "question", button("Edit", "quiet redo", edit), asked);
  transcript.append(element("div", "turn", firstLine, answer));
  return { answer, view, speedLine };
}
