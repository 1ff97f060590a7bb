// The sampling controls, as the fields of a request.

import { byId } from "./dom.js";

const form = byId("settings");
const { temperature, topP, maxTokens, seed, stop, system } = form.elements;

/** Points out the first control with a bad value, if there is one. */
export const settingsAreValid = () => form.reportValidity();

export function adaptSettings(model) {
  system.disabled = !model.has_chat_template;
}

/** `conversations` holds a list of messages for each sequence. */
export function requestFields(model, conversations) {
  const stops = stop.value.split("\n").filter(Boolean);
  return {
    ...promptFields(model, conversations),
    do_sample: temperature.valueAsNumber > 0,
    temperature: temperature.valueAsNumber,
    top_p: topP.valueAsNumber,
    top_k: 0, // The server's default of 50 would be a limit that no control shows.
    max_new_tokens: maxTokens.valueAsNumber,
    seed: seed.value ? seed.valueAsNumber : null,
    stop: stops.length ? stops.map((text) => text.replaceAll("\\n", "\n")) : null,
  };
}

function promptFields(model, conversations) {
  if (!model.has_chat_template) {
    return { prompt: conversations.map((messages) => messages.map((m) => m.content).join("")) };
  }
  const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
  return { messages: conversations.map((messages) => [...opening, ...messages]) };
}
