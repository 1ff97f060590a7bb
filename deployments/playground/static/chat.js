// The conversation: the transcript, and the box to write in.

import { byId, element, keepingEndInView } from "./dom.js";
import { Runner } from "./runner.js";
import { settingsAreValid } from "./settings.js";

const transcript = byId("transcript");
const input = byId("message");
const runner = new Runner(byId("send"));

let model = null;
let history = [];

export function resetChat(chosen) {
  runner.stop();
  model = chosen;
  history = [];
  transcript.replaceChildren();
  byId("raw-note").hidden = model.has_chat_template;
}

async function send() {
  if (runner.running || !input.value.trim() || !settingsAreValid()) return;
  const turns = history; // A new chat may begin before this turn ends.
  const question = { role: "user", content: input.value };
  const text = element("p", "text");
  const speed = element("p", "speed");
  const reply = element("div", "message assistant", text, speed);
  reply.dataset.colour = "chat";
  reply.ariaBusy = "true";
  transcript.append(element("div", "message user", element("p", "text", question.content)), reply);
  transcript.scrollTop = transcript.scrollHeight;
  input.value = "";

  let cutShort = false;
  const sequence = { name: "Chat", colour: "chat", messages: [...turns, question] };
  const { stopped, error } = await runner.run(model, [sequence], (pieces, speedSoFar) =>
    keepingEndInView(transcript, () => {
      text.append(pieces.map((piece) => piece.text).join(""));
      speed.textContent = speedSoFar;
      cutShort = pieces.some((piece) => piece.finished && piece.finished_reason !== "stop");
    }),
  );

  reply.ariaBusy = "false";
  keepingEndInView(transcript, () => {
    const ending = stopped ? "stopped" : cutShort ? "reached the token limit" : "";
    speed.textContent = [speed.textContent, ending].filter(Boolean).join(" · ");
    if (error) reply.append(element("p", "error", error));
  });
  if (error) {
    input.value ||= question.content; // The turn does not count, so offer it again.
  } else if (text.textContent) {
    turns.push(question, { role: "assistant", content: text.textContent });
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (runner.running) runner.stop();
  else send();
});

input.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") runner.stop();
  if (event.key === "Enter" && !event.shiftKey) {
    event.preventDefault();
    send();
  }
});

byId("new-chat").addEventListener("click", () => {
  resetChat(model);
  input.focus();
});
