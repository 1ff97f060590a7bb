// Asks for an API key, if the server wants one.

import { useKey } from "./api.js";
import { byId, say } from "./dom.js";
import { explain } from "./failures.js";

/** Gives the result of `load` once the server accepts the key, or null if it fails otherwise. */
export async function withKey(load) {
  const form = byId("key-form");
  const input = form.elements.key;
  form.addEventListener("submit", (event) => event.preventDefault());
  while (true) {
    try {
      const loaded = await load();
      form.hidden = true;
      return loaded;
    } catch (error) {
      form.hidden = error.status !== 401;
      if (form.hidden) {
        say(byId("notice"), explain(error).advice);
        return null;
      }
    }
    say(byId("key-error"), input.value && "The server does not know this key.");
    input.select();
    input.focus();
    await new Promise((submitted) => form.addEventListener("submit", submitted, { once: true }));
    useKey(input.value.trim());
  }
}
