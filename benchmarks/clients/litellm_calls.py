"""LiteLLM's side of litellm_check.py. It imports nothing of tokenloom's."""

import json
import sys
from collections.abc import Iterator
from typing import Any

import litellm

GIVEN = json.loads(sys.argv[1])
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get a city's weather.", "parameters": CITY}
DOCUMENTS = ["Markets fell on Monday.", "Lima is the capital of Peru."]
STATUSES = {
    "429": litellm.RateLimitError,
    "500": litellm.InternalServerError,
    "503": litellm.ServiceUnavailableError,
    "504": litellm.Timeout,
}
# What was checked, what came, and what should have.
Checks = Iterator[tuple[str, object, object]]


def target(provider: str, task: str, model: str = "", url: str = GIVEN["url"]) -> dict[str, Any]:
    return {
        "model": f"{provider}/{model or GIVEN['models'][task].removeprefix('hf:')}",
        "api_base": url if provider == "anthropic" else f"{url}/v1",
        "api_key": GIVEN["key"],
    }


def chat(text: str = "Hello", **fields: Any) -> Any:
    messages = [{"role": "user", "content": text}]
    reply = litellm.completion(messages=messages, max_tokens=60, max_retries=0, **fields)
    whole = litellm.stream_chunk_builder(list(reply)) if fields.get("stream") else reply
    return whole.choices[0].message


def embed(text: str = "Hello", **fields: Any) -> Any:
    return litellm.embedding(input=[text], max_retries=0, **fields)


def rerank(text: str = "What is the capital of Peru?", **fields: Any) -> Any:
    return litellm.rerank(query=text, documents=DOCUMENTS, **fields)


def raised(call: Any, *args: Any, **fields: Any) -> type[Exception] | None:
    try:
        call(*args, **fields)
    except Exception as error:
        return type(error)
    return None


def errors_of(call: Any, provider: str, task: str, **fields: Any) -> Checks:
    ours = target(provider, task) | fields
    yield "401", raised(call, **ours | {"api_key": "wrong"}), litellm.AuthenticationError
    yield "404", raised(call, **target(provider, task, "other"), **fields), litellm.NotFoundError
    yield "413", raised(call, "word " * 300_000, **ours), litellm.BadRequestError
    yield "too long", raised(call, "word " * 40_000, **ours), litellm.ContextWindowExceededError
    for status, kind in STATUSES.items():
        failing = target(provider, task, status, GIVEN["failing_url"])
        yield status, raised(call, **failing, **fields), kind


def chats(provider: str, stream: bool) -> Checks:
    ours = target(provider, "text_generation") | {"stream": stream, "temperature": 0}
    yield "answer", "Lima" in chat("What is the capital of Peru?", **ours).content, True
    tools = [{"type": "function", "function": WEATHER}]
    [call] = chat("What is the weather in Lima?", tools=tools, **ours).tool_calls
    yield "tool call", json.loads(call.function.arguments), {"city": "Lima"}
    yield "400", raised(chat, top_p=2, **ours), litellm.BadRequestError
    yield from errors_of(chat, provider, "text_generation", stream=stream)


def embeddings(provider: str) -> Checks:
    yield "vector", len(embed(**target(provider, "embeddings")).data[0]["embedding"]), 384
    yield from errors_of(embed, provider, "embeddings")


def reranking(provider: str) -> Checks:
    yield "order", [row["index"] for row in rerank(**target(provider, "rerank")).results], [1, 0]
    yield from errors_of(rerank, provider, "rerank")


def main() -> None:
    litellm.telemetry, litellm.suppress_debug_info = False, True
    groups = {
        f"{provider} chat{' stream' * stream}": chats(provider, stream)
        for provider in ("hosted_vllm", "openai", "anthropic")
        for stream in (False, True)
    }
    groups |= {f"{name} embeddings": embeddings(name) for name in ("hosted_vllm", "openai")}
    groups["hosted_vllm rerank"] = reranking("hosted_vllm")
    results = [(group, *check) for group, checks in groups.items() for check in checks]
    failed = [f"{g}, {name}: {got}, not {right}" for g, name, got, right in results if got != right]
    print(f"{len(results) - len(failed)} of {len(results)} checks passed")
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
