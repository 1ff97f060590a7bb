// Small helpers for the page. Strings only ever become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** The second half of a double-click is ignored, since it would repeat or undo the first. */
export function onPress(target, act) {
  target.addEventListener("click", (event) => event.detail > 1 || act());
}

export function button(label, className, act) {
  const made = element("button", className, label);
  onPress(made, act);
  return made;
}

/** Shows the text, or hides the element when there is none. */
export function say(target, text) {
  // A screen reader would announce the same text again.
  if (target.textContent !== text) target.textContent = text;
  target.hidden = !text;
}

/** Follows growing content, unless the reader has scrolled up. */
export function keepingEndInView(scroller, change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

export const counted = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
