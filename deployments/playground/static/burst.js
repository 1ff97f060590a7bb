// Sends several prompts at once, and shows each reply on a card.

import { byId, element } from "./dom.js";
import { showFailure } from "./failures.js";
import { asIfStopped, newReply, ReplyView } from "./reply.js";
import { Runner } from "./runner.js";
import { settingsAreValid } from "./settings.js";
import { beforeLeaving, recall, remember } from "./storage.js";

// Each has a name, a question, and an opening for models with no chat template.
const PROMPTS = [
  ["Lighthouse", "Tell a lighthouse story.", "The old lighthouse keeper"],
  ["Bread", "How do I bake bread?", "To bake bread, first"],
  ["Rainbows", "Explain how rainbows form.", "A rainbow forms when"],
  ["Rome", "Plan three days in Rome.", "On our first day in Rome,"],
  ["Bees", "How do honeybees live?", "The life of a honeybee"],
  ["Weaving", "Tell the history of weaving.", "The history of weaving"],
  ["Chess", "Teach me to play chess.", "The rules of chess"],
  ["Sea", "Write a poem about the sea.", "Far out at sea,"],
];

const runner = new Runner(byId("burst-send"), byId("burst-stop"), sendAll);
// Each model's last run: its `speed`, and its `cards`, which each have a `prompt` and a `reply`.
const runs = new Map(recall("cards", []));
let model = null;

export function showBurst(chosen) {
  runner.stop();
  model = chosen;
  drawRun(runs.get(model.id) ?? { cards: [], speed: "" });
}

/** Returns the view of each reply. */
function drawRun({ cards, speed }) {
  byId("cards").replaceChildren();
  byId("burst-speed").textContent = speed;
  showFailure(byId("burst-error"), null);
  return cards.map(drawCard);
}

function drawCard({ prompt, reply }, colour) {
  const body = element("div", "body");
  body.tabIndex = 0; // A long reply can then be scrolled by keyboard.
  const card = element("article", "card", element("h3", "", prompt), body);
  card.dataset.colour = colour;
  byId("cards").append(card);
  return new ReplyView(reply, model, body, body);
}

async function sendAll() {
  if (!settingsAreValid()) return;
  const cards = PROMPTS.slice(0, Number(byId("burst-count").value)).map(([, question, opening]) => ({
    prompt: model.has_chat_template ? question : opening,
    reply: newReply(),
  }));
  const run = { cards, speed: "" };
  runs.set(model.id, run);
  const sequences = drawRun(run).map((view, colour) => {
    const [name] = PROMPTS[colour];
    return { name, colour, messages: [{ role: "user", content: cards[colour].prompt }], view };
  });
  const failure = await runner.run(model, sequences, (speed) => {
    byId("burst-speed").textContent = run.speed = speed;
  });
  showFailure(byId("burst-error"), failure);
}

beforeLeaving(() => {
  const settled = (card) => ({ ...card, reply: asIfStopped(card.reply) });
  remember("cards", [...runs].map(([id, run]) => [id, { ...run, cards: run.cards.map(settled) }]));
});
