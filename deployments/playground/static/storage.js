// What outlives a reload. It belongs to this tab, and goes when the tab is closed.

// Format 1 did not state its version. Format 2 only adds to it: the entries "previous chats" and
// "cards", and a turn's `edit`. So both are read in the same way. A reader that does not know the
// optional `images` of a turn, or the entry "draft images", loses nothing else.
const VERSION = 2;

// Servers under different path prefixes share an origin.
const scoped = (name) => `tokenloom ${new URL(".", location).pathname} ${name}`;

// After a server's downgrade, a tab may hold a later format. That is neither read nor overwritten.
const isKnownFormat = () => Number(sessionStorage.getItem(scoped("version"))) <= VERSION;

export function recall(name, fallback) {
  try {
    return (isKnownFormat() ? JSON.parse(sessionStorage.getItem(scoped(name))) : null) ?? fallback;
  } catch {
    return fallback; // The browser blocks storage.
  }
}

/** Storage holds only a few megabytes. If the images do not fit, the rest is kept without them. */
export function remember(name, value) {
  for (const replacer of [null, (key, each) => (key === "url" ? undefined : each)]) {
    try {
      if (!isKnownFormat()) return;
      sessionStorage.setItem(scoped("version"), VERSION);
      return sessionStorage.setItem(scoped(name), JSON.stringify(value, replacer));
    } catch {
      // Storage is blocked or full. The page works without it.
    }
  }
}

export function beforeLeaving(save) {
  window.addEventListener("pagehide", save);
  document.addEventListener("visibilitychange", save); // A phone may drop a hidden tab unannounced.
}
