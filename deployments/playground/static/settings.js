// The sampling controls: their values, their checks, and their memory.

import { byId, say } from "./dom.js";
import { parseNumber } from "./numbers.js";
import { recall, remember } from "./storage.js";

const form = byId("settings");
const problem = byId("settings-error");
const { temperature, topP, maxTokens, seed, stop, system } = form.elements;
const controls = [...form.elements, byId("burst-count")];
const numberFields = [temperature, topP, maxTokens, seed];

/** Null for an empty field, and NaN for text that is no number from 0 or `data-min` to `data-max`. */
function numberIn({ value, inputMode, dataset: { min = 0, max } }) {
  if (!value.trim()) return null;
  const number = parseNumber(value, { whole: inputMode === "numeric" });
  return number >= Number(min) && number <= Number(max) ? number : NaN;
}

const stopStrings = () =>
  stop.value.split("\n").filter(Boolean).map((line) => line.replaceAll("\\n", "\n"));

export function adaptSettings(model) {
  system.disabled = !model.has_chat_template;
}

/** `opening` holds the messages that go before a conversation's own. */
export function readSettings() {
  const stops = stopStrings();
  return {
    opening: system.value.trim() && !system.disabled ? [{ role: "system", content: system.value }] : [],
    maxTokens: numberIn(maxTokens),
    sampling: {
      temperature: numberIn(temperature),
      top_p: numberIn(topP),
      top_k: 0, // A default of the server's would be a limit that no control shows.
      seed: numberIn(seed),
      stop: stops.length ? stops : null,
    },
  };
}

/** Points out the first control with a bad value, if there is one. */
export function settingsAreValid() {
  const stops = stopStrings();
  const tooMuch = stops.length > 64 || stops.some((text) => [...text].length > 1024);
  stop.setCustomValidity(tooMuch ? stop.dataset.rule : "");
  for (const field of numberFields) {
    const number = numberIn(field);
    const isBad = number === null ? field.required : Number.isNaN(number);
    field.setCustomValidity(isBad ? field.dataset.rule : "");
  }
  const bad = controls.find((control) => !control.checkValidity());
  pointOut(bad);
  if (bad) {
    // The browser's own report would scroll to the control, and leave its label off the screen.
    bad.focus({ preventScroll: true });
    bad.labels[0].scrollIntoView({ block: "center" });
  }
  return !bad;
}

function pointOut(bad) {
  controls.forEach((control) => (control.ariaInvalid = String(control === bad)));
  const label = bad?.labels[0];
  label?.after(problem);
  say(problem, bad ? `${label.firstChild.textContent.trim()} must be ${bad.dataset.rule}.` : "");
}

const stored = recall("settings", {});
for (const control of controls) {
  control.value = stored[control.name] ?? control.value;
  control.addEventListener("input", () => {
    pointOut(null);
    control.setCustomValidity("");
    remember("settings", Object.fromEntries(controls.map(({ name, value }) => [name, value])));
  });
}

// A field that is left shows how its text was read, so "1.000" cannot be misunderstood unseen.
for (const field of numberFields) {
  field.addEventListener("change", () => {
    if (Number.isFinite(numberIn(field))) field.value = numberIn(field);
  });
}
