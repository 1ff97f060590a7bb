// What outlives a reload. It belongs to this tab, and goes when the tab is closed.

// Servers under different path prefixes share an origin.
const scoped = (name) => `tokenloom ${new URL(".", location).pathname} ${name}`;

export function recall(name, fallback) {
  try {
    return JSON.parse(sessionStorage.getItem(scoped(name))) ?? fallback;
  } catch {
    return fallback; // The browser blocks storage.
  }
}

export function remember(name, value) {
  try {
    sessionStorage.setItem(scoped(name), JSON.stringify(value));
  } catch {
    // Storage is blocked or full. The page works without it.
  }
}
