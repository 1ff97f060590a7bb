// Sends several prompts at once, and shows each reply on a card.

import { byId, element } from "./dom.js";
import { showFailure } from "./failures.js";
import { newReply, ReplyView } from "./reply.js";
import { Runner } from "./runner.js";
import { settingsAreValid } from "./settings.js";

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

const runner = new Runner(byId("burst-send"), sendAll);
let model = null;

export function resetBurst(chosen) {
  runner.stop();
  model = chosen;
  byId("cards").replaceChildren();
  byId("burst-speed").textContent = "";
  showFailure(byId("burst-error"), null);
}

async function sendAll() {
  if (!settingsAreValid()) return;
  resetBurst(model);
  const prompts = PROMPTS.slice(0, Number(byId("burst-count").value));
  const sequences = prompts.map(([name, question, opening], colour) => {
    const content = model.has_chat_template ? question : opening;
    return { name, colour, messages: [{ role: "user", content }], view: addCard(content, colour) };
  });
  const failure = await runner.run(model, sequences, (speed) => {
    byId("burst-speed").textContent = speed;
  });
  showFailure(byId("burst-error"), failure);
}

function addCard(title, colour) {
  const body = element("div", "body");
  body.tabIndex = 0; // So that it can be scrolled by keyboard.
  const card = element("article", "card", element("h3", "", title), body);
  card.dataset.colour = colour;
  byId("cards").append(card);
  return new ReplyView(newReply(), body, body);
}
