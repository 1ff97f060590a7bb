// Requests to the server. Every URL is relative, so that the page works under a path prefix.

import { recall, remember } from "./storage.js";

const STATS_TIMEOUT_MS = 15000;

let key = recall("key", "");

export function useKey(given) {
  key = given;
  remember("key", key);
}

export const authorization = () => (key ? { Authorization: `Bearer ${key}` } : {});

/** Each generating endpoint and each of its adapters: the metadata, `id`, `adapter` and `path`. */
export async function findModels() {
  const config = await getJson("config");
  const prefix = config.integration === "sagemaker" ? "invocations" : "v2/models";
  const endpoints = await Promise.all(
    config.endpoints.map(async ({ name, route }) => {
      const path = `${prefix}/${(route ?? name).replace(/^\/|\/$/g, "")}`;
      return { ...(await getJson(path)), path };
    }),
  );
  return endpoints
    .filter((endpoint) => "has_chat_template" in endpoint)
    .flatMap((endpoint) =>
      [null, ...endpoint.adapters].map((adapter) => ({
        ...endpoint,
        adapter,
        id: adapter ?? endpoint.name,
      })),
    );
}

export const getStats = (model) =>
  getJson(`${model.path}/stats`, { signal: AbortSignal.timeout(STATS_TIMEOUT_MS) });

export const getJson = async (url, options) => (await request(url, options)).json();

/** A failure is an Error with the fields of the server's error object, and its `status`. */
export async function request(url, options) {
  const headers = { ...options?.headers, ...authorization() };
  const response = await fetch(url, { ...options, headers }).catch(() => {
    throw Object.assign(new Error(), { code: "no_answer" });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's errors are not JSON.
  throw Object.assign(new Error(`The status was ${response.status}.`), body?.error, {
    status: response.status,
    retryAfter: response.headers.get("Retry-After"),
  });
}
