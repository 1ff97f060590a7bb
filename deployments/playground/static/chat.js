// The conversation. The transcript shows exactly the turns that the next request will carry.
// A turn has its `question`, `reply` and `speed`, any `images`, and an `edit` while its question is
// being changed.

import { Attachments } from "./attachments.js";
import { MessageBox } from "./box.js";
import { byId, keepingEndInView, onPress, say } from "./dom.js";
import { showFailure } from "./failures.js";
import { asIfStopped, newReply } from "./reply.js";
import { Runner } from "./runner.js";
import { settingsAreValid } from "./settings.js";
import { beforeLeaving, recall, remember } from "./storage.js";
import { drawTurn } from "./turn.js";

const transcript = byId("transcript");
const box = new MessageBox(byId("message"), transcript, send);
const editBox = new MessageBox(byId("edited"), transcript, sendEdit);
const attachments = new Attachments((note) => tell(note, null));
const runner = new Runner(byId("send"), byId("stop"), send);

// Each model's turns, and those that "New chat" has put aside.
const chats = new Map(recall("chats", []));
const previousChats = new Map(recall("previous chats", []));
let model = null;
let turns = [];
let open = null; // The running `turn`, and the one that it has `replaced`, if any.

export function showChat(chosen) {
  runner.stop();
  model = chosen;
  turns = chats.get(model.id) ?? [];
  chats.set(model.id, turns);
  byId("raw-note").hidden = model.has_chat_template;
  attachments.offer(Boolean(model.reads_images && model.has_chat_template));
  drawChat();
  tell("", null);
}

export const focusBox = () => (isEditing() ? editBox : box).focus();

const isEditing = () => turns.at(-1)?.edit !== undefined;

const draw = (turn) => drawTurn(turn, model, transcript, { edit: beginEdit, retry });

function drawChat() {
  transcript.replaceChildren();
  turns.forEach(draw);
  drawControls();
  transcript.scrollTop = transcript.scrollHeight;
}

function drawControls() {
  keepingEndInView(transcript, () => {
    transcript.classList.toggle("running", open !== null);
    transcript.classList.toggle("editing", isEditing());
    byId("composer").hidden = isEditing();
    byId("editor").hidden = !isEditing();
    if (isEditing()) editBox.text = turns.at(-1).edit;
    const wayBack = turns.length ? "Previous chat" : "Undo";
    say(byId("previous-chat"), previousChats.get(model.id)?.length ? wayBack : "");
  });
}

function tell(note, failure) {
  keepingEndInView(transcript, () => {
    say(byId("chat-note"), note);
    showFailure(byId("chat-error"), failure);
  });
}

const canAsk = (question, images) =>
  !runner.running && (question.trim() || images?.length) && settingsAreValid();

function send() {
  const question = box.text;
  if (attachments.isReading || !canAsk(question, attachments.images)) return;
  box.text = "";
  ask(question, attachments.take(), null);
}

function retry() {
  const last = turns.at(-1);
  if (!canAsk(last.question, last.images)) return;
  ask(last.question, last.images, last);
  transcript.focus(); // The button that had the focus has gone with its turn.
}

function beginEdit() {
  turns.at(-1).edit = turns.at(-1).question;
  drawControls();
  focusBox();
}

function cancelEdit() {
  delete turns.at(-1).edit;
  drawControls();
  tell("", null);
  focusBox();
}

function sendEdit() {
  const last = turns.at(-1);
  if (!canAsk(editBox.text, last.images)) return;
  ask(editBox.text, last.images, last);
  focusBox();
}

/** `replaced` is the last turn, if the new one takes its place. It returns if no reply begins. */
async function ask(question, images, replaced) {
  const ownTurns = turns; // Another chat may be shown before this turn ends.
  if (replaced) {
    turns.pop();
    transcript.lastChild.remove();
  }
  const turn = { question, reply: newReply(), speed: "", ...(images?.length && { images }) };
  const messages = [...turns.flatMap(asMessages), asQuestion(turn)];
  turns.push(turn);
  open = { turn, replaced };
  tell("", null);
  const { answer, view, speedLine } = draw(turn);
  answer.ariaBusy = "true";
  drawControls();
  transcript.scrollTop = transcript.scrollHeight;

  const sequence = { name: "Chat", colour: "chat", messages, view };
  const failure = await runner.run(model, [sequence], (speed) =>
    keepingEndInView(transcript, () => (speedLine.textContent = turn.speed = speed)),
  );

  open = null;
  if (hasBegun(turn)) {
    keepingEndInView(transcript, () => (answer.ariaBusy = "false"));
    drawControls();
    tell("", failure);
    return;
  }
  ownTurns.pop();
  if (replaced) ownTurns.push(replaced);
  else putBack(turn);
  drawChat();
  if (isEditing()) focusBox();
  const cause = failure ? "No reply came" : "Stopped before the reply began";
  tell(`${cause}. ${replaced ? "The earlier reply is kept" : "Your message is back in the box"}.`, failure);
}

const hasBegun = ({ reply }) => Boolean(reply.text || reply.reasoning || reply.finish);

const withQuestion = ({ question }) => [question, box.text].filter(Boolean).join("\n");

function putBack(turn) {
  box.text = withQuestion(turn);
  attachments.putBack(turn.images ?? []);
}

function asQuestion({ question, images = [] }) {
  const parts = images.filter(({ url }) => url).map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text: question }] : question };
}

const asMessages = (turn) => [asQuestion(turn), { role: "assistant", content: turn.reply.text }];

/** Shows other turns, and puts the present ones aside. An empty chat displaces none. */
function switchTo(others) {
  if (turns.length || others.length) previousChats.set(model.id, turns);
  chats.set(model.id, others);
  showChat(model);
  focusBox();
}

// A page that is being left cannot wait for its stream to end, so it saves what a stop would.
beforeLeaving(() => {
  const settled = (turn) => {
    if (turn !== open?.turn) return turn;
    return hasBegun(turn) ? { ...turn, reply: asIfStopped(turn.reply) } : open.replaced;
  };
  const stored = (all) => [...all].map(([id, each]) => [id, each.map(settled).filter(Boolean)]);
  remember("chats", stored(chats));
  remember("previous chats", stored(previousChats));
  const unsent = open && !settled(open.turn) ? open.turn : null;
  remember("draft", unsent ? withQuestion(unsent) : box.text);
  remember("draft images", [...(unsent?.images ?? []), ...attachments.images]);
});

box.text = recall("draft", "");
attachments.putBack(recall("draft images", []).filter(({ url }) => url));
onPress(byId("new-chat"), () => switchTo([]));
onPress(byId("previous-chat"), () => switchTo(previousChats.get(model.id)));
onPress(byId("send-edit"), sendEdit);
onPress(byId("cancel-edit"), cancelEdit);
byId("edited").addEventListener("input", () => (turns.at(-1).edit = editBox.text));
byId("editor").addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  event.stopPropagation(); // Elsewhere Escape stops all that runs.
  cancelEdit();
});
