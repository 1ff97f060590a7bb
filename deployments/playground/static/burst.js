// Sends several prompts at once. They share a request, since browsers allow few connections.

import { byId, element, keepingEndInView, say } from "./dom.js";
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

const runner = new Runner(byId("burst-send"));
let model = null;

export function resetBurst(chosen) {
  runner.stop();
  model = chosen;
  byId("cards").replaceChildren();
  byId("burst-speed").textContent = "";
  say(byId("burst-error"), "");
}

async function sendAll() {
  resetBurst(model);
  const prompts = PROMPTS.slice(0, Number(byId("burst-count").value));
  const sequences = prompts.map(([name, question, opening], colour) => {
    const content = model.has_chat_template ? question : opening;
    return { name, colour, messages: [{ role: "user", content }] };
  });
  const texts = sequences.map(addCard);
  const { error } = await runner.run(model, sequences, (pieces, speed) => {
    for (const piece of pieces) {
      const text = texts[piece.prompt_index];
      keepingEndInView(text, () => text.append(piece.text));
    }
    byId("burst-speed").textContent = speed;
  });
  say(byId("burst-error"), error);
}

/** Returns the element for the card's text. */
function addCard({ colour, messages }) {
  const text = element("p", "text");
  text.tabIndex = 0; // So that it can be scrolled by keyboard.
  const card = element("article", "card", element("h3", "", messages[0].content), text);
  card.dataset.colour = colour;
  byId("cards").append(card);
  return text;
}

byId("burst-send").addEventListener("click", () => {
  if (runner.running) runner.stop();
  else if (settingsAreValid()) sendAll();
});
