"""Checks that a reasoning model thinks, calls a tool and uses its result, streamed and not."""

import argparse
import json
from typing import Any

from openai import OpenAI

from tests.support.server import config_for_model, serve_run

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city now.", "parameters": CITY}
QUESTION = {"role": "user", "content": "How warm is it in Copenhagen now?"}


def ask(client: OpenAI, *, stream: bool, **fields: Any) -> dict[str, Any]:
    """The assistant's message, as it goes back into the history."""
    body = {"model": "text_generation-0", "temperature": 0, "max_tokens": 1000, **fields}
    body["tools"] = [{"type": "function", "function": WEATHER}]
    if stream:
        with client.chat.completions.stream(**body) as events:
            list(events)
            [choice] = events.current_completion_snapshot.choices
    else:
        [choice] = client.chat.completions.create(**body).choices
    message: dict[str, Any] = choice.message.model_dump(exclude_none=True)
    print(f"{'streamed' if stream else 'whole'}, {choice.finish_reason}: {message}\n", flush=True)
    assert choice.finish_reason == ("tool_calls" if "tool_calls" in message else "stop")
    assert not any(tag in message.get("content", "") for tag in ("think>", "tool_call>"))
    return message


def said(message: dict[str, Any]) -> tuple[Any, ...]:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return message.get("reasoning_content", ""), message.get("content", ""), calls


def check(client: OpenAI) -> None:
    expected = [("get_weather", {"city": "Copenhagen"})]
    whole, streamed = (ask(client, stream=s, messages=[QUESTION]) for s in (False, True))
    reasoning, _, calls = said(whole)
    assert reasoning, "it did not think"
    assert calls == expected
    assert said(streamed) == said(whole)

    result = {"role": "tool", "tool_call_id": streamed["tool_calls"][0]["id"], "content": "17 °C"}
    assert "17" in ask(client, stream=True, messages=[QUESTION, streamed, result])["content"]

    quick = ask(client, stream=False, messages=[QUESTION], reasoning_effort="none")
    assert said(quick)[::2] == ("", expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM3-3B")
    config = config_for_model(parser.parse_args().model, "textgen.yaml", sequence_length=4096)
    with serve_run(config) as server:
        check(OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0))
    print("All checks passed.")


if __name__ == "__main__":
    main()
