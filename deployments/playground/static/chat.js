// The conversation. The transcript shows exactly the turns that the next request will carry.

import { byId, element, keepingEndInView, say } from "./dom.js";
import { showFailure } from "./failures.js";
import { newReply, ReplyView } from "./reply.js";
import { Runner } from "./runner.js";
import { settingsAreValid } from "./settings.js";
import { recall, remember } from "./storage.js";

const transcript = byId("transcript");
const input = byId("message");
const runner = new Runner(byId("send"), send);

const chats = new Map(recall("chats", [])); // Each model's turns.
let model = null;
let turns = [];
let open = null; // The turn that is running.

export function showChat(chosen) {
  runner.stop();
  model = chosen;
  turns = chats.get(model.id) ?? [];
  chats.set(model.id, turns);
  transcript.replaceChildren();
  turns.forEach(drawTurn);
  transcript.scrollTop = transcript.scrollHeight;
  byId("raw-note").hidden = model.has_chat_template;
  tell("", null);
}

function drawTurn({ question, reply, speed }) {
  const asked = element("div", "message user", element("p", "text", question));
  const answer = element("div", "message assistant");
  const view = new ReplyView(reply, answer, transcript);
  const speedLine = answer.appendChild(element("p", "speed", speed));
  answer.dataset.colour = "chat";
  transcript.append(asked, answer);
  return { asked, answer, view, speedLine };
}

function tell(note, failure) {
  keepingEndInView(transcript, () => {
    say(byId("chat-note"), note);
    showFailure(byId("chat-error"), failure);
  });
}

async function send() {
  if (runner.running || !input.value.trim() || !settingsAreValid()) return;
  const ownTurns = turns; // Another chat may be shown before this turn ends.
  const turn = { question: input.value, reply: newReply(), speed: "" };
  const messages = [...turns.flatMap(asMessages), { role: "user", content: turn.question }];
  turns.push(turn);
  open = turn;
  input.value = "";
  tell("", null);
  const { asked, answer, view, speedLine } = drawTurn(turn);
  answer.ariaBusy = "true";
  transcript.scrollTop = transcript.scrollHeight;

  const sequence = { name: "Chat", colour: "chat", messages, view };
  const failure = await runner.run(model, [sequence], (speed) =>
    keepingEndInView(transcript, () => (speedLine.textContent = turn.speed = speed)),
  );

  answer.ariaBusy = "false";
  open = null;
  if (hasBegun(turn)) {
    tell("", failure);
  } else {
    ownTurns.pop();
    asked.remove();
    answer.remove();
    input.value = withQuestion(turn);
    tell(`${failure ? "No reply came" : "Stopped before the reply began"}. Your message is back in the box.`, failure);
  }
}

const hasBegun = ({ reply }) => Boolean(reply.text || reply.reasoning || reply.finish);

const withQuestion = ({ question }) => [question, input.value].filter(Boolean).join("\n");

const asMessages = ({ question, reply }) => [
  { role: "user", content: question },
  { role: "assistant", content: reply.text },
];

/** A page that is being left cannot wait for its stream to end, so it saves what a stop would. */
function save() {
  const stopped = open && hasBegun(open) && { ...open, reply: { ...open.reply, ending: "Stopped." } };
  const kept = (each) => each.map((turn) => (turn === open ? stopped : turn)).filter(Boolean);
  remember("chats", [...chats].map(([id, each]) => [id, kept(each)]));
  remember("draft", open && !stopped ? withQuestion(open) : input.value);
}

window.addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save); // A phone may drop a hidden tab unannounced.

input.value = recall("draft", "");
input.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    send();
  }
});

byId("new-chat").addEventListener("click", () => {
  chats.delete(model.id);
  showChat(model);
  input.focus();
});
