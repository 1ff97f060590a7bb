"""Streams whose model takes long to load, as each API's own client sees them."""

import asyncio
from unittest.mock import AsyncMock

import anthropic
import openai
import pytest

from deployments.http import responses
from operators.generation.local.channels import AsyncChannel
from tests.support.in_process import in_process

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def apis(tiny_llama):
    options = {"generation_config": {"temperature": 0}, "force_max_tokens": True}
    with in_process(tiny_llama, chat_template=TEMPLATE, sequence_length=64, **options) as apis:
        yield apis


@pytest.fixture
def unload(apis, monkeypatch):
    open_channel = AsyncChannel.open

    async def slowly(*args):
        for _ in range(10):  # A stall could use up one long sleep before any keep-alive went out.
            await asyncio.sleep(responses.KEEP_ALIVE_SECONDS)
        await open_channel(*args)

    def unload():
        monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.02)
        monkeypatch.setattr(apis.endpoint.admission, "gate", AsyncMock(is_open=False))
        monkeypatch.setattr(AsyncChannel, "open", slowly)

    return unload


def streamed_text(apis, api, prompt):
    shared = {"api_key": "none", "http_client": apis.http, "max_retries": 0}
    gpt = openai.OpenAI(base_url="http://testserver/v1", **shared)
    messages = [{"role": "user", "content": prompt}]
    if api == "chat":
        with gpt.chat.completions.stream(model="m", messages=messages, max_tokens=16) as stream:
            *_, whole = (event.snapshot for event in stream if event.type == "chunk")
            message = whole.choices[0].message
            return message.role, message.content
    if api == "completions":
        chunks = gpt.completions.create(model="m", prompt=prompt, max_tokens=16, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)
    if api == "responses":
        with gpt.responses.stream(model="m", input=prompt, max_output_tokens=16) as stream:
            return "".join(e.delta for e in stream if e.type == "response.output_text.delta")
    claude = anthropic.Anthropic(base_url="http://testserver", **shared)
    with claude.messages.stream(model="m", messages=messages, max_tokens=16) as stream:
        return stream.get_final_text()


@pytest.mark.parametrize("api", ["chat", "completions", "responses", "messages"])
def test_a_client_gets_the_same_reply_after_the_wait(apis, unload, api):
    expected = streamed_text(apis, api, "Hello")
    unload()
    assert streamed_text(apis, api, "Hello") == expected


@pytest.mark.parametrize(
    ("path", "fields", "alive", "refusal"),
    [
        ("/v1/completions", {"prompt": "a" * 99}, '"text":""', 'data: {"error"'),
        ("/v1/chat/completions", {}, '"delta":{}', 'data: {"error"'),
        ("/v1/messages", {"max_tokens": 1}, "event: ping", "event: error"),
        ("/v1/responses", {"input": "a" * 99}, "\n\n\n\n", "event: response.failed"),
        ("/v2/models/m/infer", {"streaming": True}, "\n\n\n\n", '{"error"'),
    ],
)
def test_the_wait_has_keep_alive_events_and_a_refusal_ends_the_stream(
    apis, unload, path, fields, alive, refusal
):
    unload()
    if not fields.keys() & {"prompt", "input"}:
        fields = fields | {"messages": [{"role": "user", "content": "a" * 99}]}
    reply = apis.http.post(path, json=fields | ({} if "infer" in path else {"stream": True}))
    waited, found, _ = reply.text.partition(refusal)
    assert (reply.status_code, alive in waited, found) == (200, True, refusal)
