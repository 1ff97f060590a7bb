// Generation streams, as lists of the pieces that arrived together.
// A piece has its sequence's `index`, `text`, `reasoning`, a count of `tokens`, and at last `finish`.

import { request } from "./api.js";

// Only the chat route keeps reasoning apart from the text.
const NO_THINKING = { enable_thinking: false, thinking: false };

/** `conversations` holds a list of messages for each sequence. `accepted` gets the id in `stats`. */
export async function* generate(model, conversations, settings, signal, accepted) {
  const route = model.has_chat_template && conversations.length === 1 ? chatRoute : inferRoute;
  const { url, body, piecesOf, finished } = route(model, conversations, settings);
  const response = await request(url, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal,
  });
  accepted(response.headers.get("X-Generation-ID"));
  let unfinished = conversations.length;
  for await (const objects of readObjects(response)) {
    const pieces = objects.filter((object) => !object.error).flatMap(piecesOf);
    unfinished -= pieces.filter((piece) => piece.finish).length;
    if (pieces.length) yield pieces;
    const failure = objects.find((object) => object.error);
    if (failure) throw Object.assign(new Error(), failure.error);
  }
  if (unfinished) throw Object.assign(new Error(), { code: "broken_off" });
  finished?.();
}

function chatRoute(model, [messages], { maxTokens, sampling }) {
  const stream = { stream: true, stream_options: { include_usage: true } };
  let counted = 0;
  return {
    url: "v1/chat/completions",
    body: { model: model.id, messages, max_tokens: maxTokens, ...sampling, ...stream },
    piecesOf({ choices: [choice], usage }) {
      const text = choice?.delta.content ?? "";
      const reasoning = choice?.delta.reasoning_content ?? "";
      // A token without text has no chunk, so the count is exact only at the end.
      const tokens = usage ? usage.completion_tokens - counted : Number(Boolean(text || reasoning));
      counted += tokens;
      return [{ index: 0, text, reasoning, tokens, finish: choice?.finish_reason }];
    },
  };
}

// It takes several conversations in one request, and browsers allow few connections.
function inferRoute(model, conversations, { maxTokens, sampling }) {
  const prompts = model.has_chat_template
    ? { messages: conversations, chat_template_kwargs: NO_THINKING }
    : { prompt: conversations.map((messages) => messages.map((m) => m.content).join("")) };
  const options = { max_new_tokens: maxTokens, do_sample: sampling.temperature > 0, ...sampling };
  const sessions = new Set();
  return {
    url: `${model.path}/infer`,
    body: { model: model.adapter, ...prompts, ...options, streaming: true, interleave: true },
    piecesOf({ generations, session_ids }) {
      session_ids?.forEach((id) => sessions.add(id));
      return generations.map((each) => ({
        index: each.prompt_index,
        text: each.text,
        reasoning: "",
        tokens: each.token_ids.length,
        finish: each.finished_reason,
      }));
    },
    finished: () => sessions.forEach((id) => forgetSession(model, id)),
  };
}

// A chat endpoint stores every finished turn, but this page sends its whole history each time.
function forgetSession(model, id) {
  const url = `${model.path}/sessions/${encodeURIComponent(id)}`;
  request(url, { method: "DELETE", keepalive: true }).catch(() => {}); // It expires anyway.
}

async function* readObjects(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return; // The caller can tell whether that was too early.
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield lines
      .map((line) => line.replace(/^data: /, ""))
      .filter((line) => line.startsWith("{"))
      .map((line) => JSON.parse(line));
  }
}
