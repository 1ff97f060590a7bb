// The server's routes. Every failure becomes an Error with a message fit to show.

const STATS_TIMEOUT_MS = 15000;

let authorization = {};

/** The key is kept in this page's memory alone. */
export function useKey(key) {
  authorization = { Authorization: `Bearer ${key}` };
}

/** The metadata of each generating endpoint, with its `path`. */
export async function findModels() {
  const config = await getJson("config");
  const prefix = config.integration === "sagemaker" ? "invocations" : "v2/models";
  const endpoints = await Promise.all(
    config.endpoints.map(async ({ name, route }) => {
      const path = `${prefix}/${(route ?? name).replace(/^\/|\/$/g, "")}`;
      return { ...(await getJson(path)), path };
    }),
  );
  return endpoints.filter((endpoint) => "has_chat_template" in endpoint);
}

export const getStats = (model) =>
  getJson(`${model.path}/stats`, { signal: AbortSignal.timeout(STATS_TIMEOUT_MS) });

/** Yields the chunks of a stream, as lists of those that arrived together. */
export async function* generate(model, fields, signal) {
  const response = await request(`${model.path}/infer`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...fields, streaming: true, interleave: true }),
    signal,
  });
  const sessions = new Set();
  let unfinished = (fields.messages ?? fields.prompt).length;
  for await (const lines of readLines(response)) {
    const objects = lines.map((line) => JSON.parse(line));
    const chunks = objects.filter((object) => !object.error);
    for (const chunk of chunks) {
      if (chunk.generations[0].finished) unfinished -= 1;
      chunk.session_ids?.forEach((id) => sessions.add(id));
    }
    if (chunks.length) yield chunks;
    const failure = objects.find((object) => object.error);
    if (failure) throw new Error(failure.error.message);
  }
  if (unfinished) throw new Error("The connection closed before the reply was finished.");
  sessions.forEach((id) => forgetSession(model, id));
}

// A chat endpoint stores every finished turn, but this page sends its whole history each time.
function forgetSession(model, id) {
  const url = `${model.path}/sessions/${encodeURIComponent(id)}`;
  request(url, { method: "DELETE", keepalive: true }).catch(() => {}); // It expires anyway.
}

async function* readLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return; // The caller can tell whether that was too early.
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield lines.filter(Boolean);
  }
}

const getJson = async (url, options) => (await request(url, options)).json();

async function request(url, options) {
  const headers = { ...options?.headers, ...authorization };
  const response = await fetch(url, { ...options, headers }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response;
  // A proxy's errors are not JSON.
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}
