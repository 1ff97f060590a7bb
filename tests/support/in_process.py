"""The real routes and endpoint on a `Pipeline`'s engines, for tests that need no Ray."""

import asyncio
import contextlib
import json
from unittest.mock import Mock, patch

from fastapi.testclient import TestClient

from deployments.config.server import ServerConfig
from deployments.endpoints import generation
from deployments.server.routes import build_routes
from operators.generation.local.channels import AsyncChannel
from operators.generation.text.tokenizer import describe_tokenizer
from operators.graph.remote import TENANT
from operators.stores.sqlite import SqliteBackend
from operators.stores.store import Store
from scheduler.shares import NO_KEY
from tokenloom import Pipeline

APIS = ("pipeline", "handle", "infer", "completions", "chat")
PATHS = {
    "infer": "/v2/models/m/infer",
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
}


class Apis:
    def __init__(self, pipeline, endpoint, http):
        self.pipeline, self.endpoint, self.http = pipeline, endpoint, http

    def post(self, api, prompt, **fields):
        messages = [{"role": "user", "content": prompt}]
        given = {"messages": messages} if api == "chat" else {"prompt": prompt}
        return self.http.post(PATHS[api], json=given | fields)

    def text(self, api, prompt, **fields):
        """The first sequence's text. A handle call is a call of the endpoint."""
        if api == "pipeline":
            return self.pipeline(prompt, **fields).generations[0].text
        if api == "handle":
            return self.handle({"prompt": prompt} | fields).generations[0].text
        reply = self.post(api, prompt, **fields).raise_for_status().json()
        [first, *_] = reply["generations" if api == "infer" else "choices"]
        return first["message"]["content"] if api == "chat" else first["text"]

    def handle(self, body):
        async def call():
            TENANT.set(NO_KEY)
            return await self.endpoint.infer(body)

        return asyncio.run(call())

    def chunks(self, api, prompt, **fields):
        """The chunks of a stream from an OpenAI route."""
        *events, _, _ = self.post(api, prompt, stream=True, **fields).text.split("\n\n")
        return [json.loads(event.removeprefix("data: ")) for event in events]


@contextlib.contextmanager
def in_process(model, server=None, **settings):
    """`server` holds further keys of the server's config."""
    endpoints = [{"task": "text_generation", "name": "m", "model": str(model)}]
    config = ServerConfig(endpoints=endpoints, **server or {})
    with Pipeline.create("text_generation", model, **settings) as pipeline:
        prepared, tokenizer = pipeline._model, pipeline._tokenizer
        spellings = tokenizer.vocabulary.spellings(prepared.graph.vocab_size)
        work = {
            "spellings": lambda: spellings,
            "encode": tokenizer.encode,
            "decode": tokenizer.decode,
        }

        async def ask_tokenizer(method, *args):
            return work[method](*args)

        store = Store(SqliteBackend(), pipeline._settings.session_limits)

        async def ask_router(method, *args):
            return await asyncio.wrap_future(getattr(store, method)(*args))

        without_ray = {
            "RemoteChannel": lambda *_: AsyncChannel(pipeline._host, tokenizer),
            "RouterClient": lambda _: Mock(ask=ask_router),
            "IngressMetrics": Mock(),
            "TokenizerClient": lambda _: Mock(ask=ask_tokenizer),
            "direct": Mock(),
            "OwnReplicas": Mock(),
            "OwnRouter": Mock(),
        }
        with (
            patch.multiple(generation, **without_ray),
            patch("deployments.http.errors.error_counter"),
        ):
            info = describe_tokenizer(prepared)
            endpoint = generation.GenerationEndpoint(
                "m", config, prepared, pipeline._settings, info, None, None, None
            )
            with TestClient(build_routes(config, {"m": endpoint})) as http:
                yield Apis(pipeline, endpoint, http)
