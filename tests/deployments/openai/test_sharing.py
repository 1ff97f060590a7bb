"""Endpoints share the cores of a real server."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import pytest

QUESTION = [{"role": "user", "content": "[answer]"}]


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield client


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"model": "parrot", "prompt": "[answer]"}),
        ("/v1/chat/completions", {"model": "parrot", "messages": QUESTION}),
        ("/v1/responses", {"model": "parrot", "input": "[answer]", "store": False}),
        ("/v1/messages", {"model": "parrot", "messages": QUESTION, "max_tokens": 9}),
        ("/v2/models/parrot/infer", {"prompt": "[answer]"}),
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}),
        ("/v2/models/minilm/infer", {"inputs": "a"}),
    ],
)
def test_flex_waits_for_another_endpoints_stream_on_every_route(http, path, body):
    for field in ("priority", "service_tier"):
        assert field in http.post(path, json=body | {field: "flx"}).json()["error"]["message"]
    endless = {"model": "smol", "prompt": "a", "max_tokens": 4000, "ignore_eos": True}
    with ThreadPoolExecutor() as pool:
        with http.stream("POST", "/v1/completions", json=endless | {"stream": True}) as stream:
            chunks = filter(None, stream.iter_lines())
            list(islice(chunks, 3))
            flex = pool.submit(http.post, path, json=body | {"service_tier": "flex"})
            assert http.post(path, json=body | {"priority": 1}).status_code == 200
            list(islice(chunks, 20))
            assert not flex.done()
        assert flex.result().raise_for_status().json().get("service_tier", "flex") == "flex"
