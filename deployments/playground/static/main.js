// Finds the server's models, and points the parts of the page at the chosen one.

import { withKey } from "./access.js";
import { findModels } from "./api.js";
import { showBurst } from "./burst.js";
import { focusBox, showChat } from "./chat.js";
import { byId, say } from "./dom.js";
import { watch } from "./poller.js";
import { adaptSettings } from "./settings.js";
import { recall, remember } from "./storage.js";

function choose(model) {
  remember("model", model.id);
  byId("model-name").textContent = model.model.split("/").findLast(Boolean);
  adaptSettings(model);
  showChat(model);
  showBurst(model);
  watch(model);
}

function offer(models) {
  const picker = byId("model");
  const label = ({ name, adapter }) => (adapter ? `${adapter} (adapter of ${name})` : name);
  picker.append(...models.map((model) => new Option(label(model), model.id)));
  picker.hidden = models.length === 1;
  picker.selectedIndex = Math.max(0, models.findIndex(({ id }) => id === recall("model")));
  picker.addEventListener("change", () => choose(models[picker.selectedIndex]));
  document.querySelector("main").hidden = false;
  choose(models[picker.selectedIndex]);
  focusBox();
}

const models = await withKey(findModels);
if (models?.length) offer(models);
else if (models) say(byId("notice"), "This server has no model that generates text. The API docs show what it serves.");
