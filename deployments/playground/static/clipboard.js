// Buttons that copy text.

import { button, element } from "./dom.js";

const FEEDBACK_MS = 2000;

export function copyButton(label, readText) {
  let timer = null;
  const made = button(label, "quiet copy", async () => {
    made.textContent = (await copy(readText())) ? "Copied" : "The browser refused to copy";
    clearTimeout(timer);
    timer = setTimeout(() => (made.textContent = label), FEEDBACK_MS);
  });
  return made;
}

/** Returns whether the text is on the clipboard. */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that came from another host over plain HTTP has no navigator.clipboard.
    return copyBySelecting(text);
  }
}

function copyBySelecting(text) {
  const focused = document.activeElement;
  const holder = document.body.appendChild(element("textarea", "offscreen", text));
  holder.readOnly = true; // A phone then keeps its keyboard closed.
  holder.focus({ preventScroll: true });
  holder.select();
  const copied = document.execCommand("copy");
  holder.remove();
  focused.focus({ preventScroll: true });
  return copied;
}
