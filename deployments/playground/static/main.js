// Finds the server's models, and points the parts of the page at the chosen one.

import { findModels, useKey } from "./api.js";
import { resetBurst } from "./burst.js";
import { resetChat } from "./chat.js";
import { byId, say } from "./dom.js";
import { watch } from "./poller.js";
import { adaptSettings } from "./settings.js";

function choose(model) {
  byId("model-name").textContent = model.model.split("/").findLast(Boolean);
  adaptSettings(model);
  resetChat(model);
  resetBurst(model);
  watch(model);
}

function offer(models) {
  const picker = byId("model");
  picker.append(...models.map((model) => new Option(model.name)));
  picker.hidden = models.length === 1;
  picker.addEventListener("change", () => choose(models[picker.selectedIndex]));
  choose(models[0]);
  document.querySelector("main").hidden = false;
}

const keyForm = byId("key-form");
const keyInput = keyForm.elements.key;

async function start() {
  try {
    const models = await findModels();
    keyForm.hidden = true;
    say(byId("notice"), models.length ? "" : "This server has no model that generates text. The API docs show what it serves.");
    if (models.length) offer(models);
  } catch (error) {
    keyForm.hidden = error.status !== 401;
    if (keyForm.hidden) say(byId("notice"), `The models could not be listed. ${error.message}`);
    else say(byId("key-error"), keyInput.value && "The server does not know this key.");
  }
}

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(keyInput.value.trim());
  start();
});
start();
