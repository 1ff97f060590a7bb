"""What users of each release call or have stored still works.

A release's folder was written by its own code, so never edit it. 0.1.0 is commit 07dc89a, and
0.2.0 is 2bceddb.
"""

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest
import redis
import yaml

from deployments.config.keys import ApiKey
from deployments.config.server import ServerConfig
from operators.generation.settings import GenerationSettings
from operators.interface.validation import parse
from operators.stores.address import StoreAddress
from tests.compatibility.surface import public_surface
from tests.support.in_process import in_process
from tests.support.redis_server import redis_server
from tokenloom import InvalidRequestError, Pipeline

RESPONSE = "resp_62c66a7a1f3692ca5a2dde5136bd98c57eebbabf"  # In 0.2.0's stores.


@pytest.fixture(params=["0.1.0", "0.2.0"])
def release(request):
    return Path(__file__).with_name(request.param)


def test_nothing_public_has_been_removed(release):
    released = set((release / "surface.txt").read_text().splitlines())
    assert sorted(released - public_surface()) == []


@pytest.fixture(params=["sqlite", "redis"])
def released_store(request, release, tmp_path):
    if request.param == "sqlite":
        with contextlib.closing(sqlite3.connect(tmp_path / "sessions.sqlite")) as db:
            db.executescript((release / "sessions.sql").read_text())
        yield tmp_path / "sessions.sqlite"
        return
    dump = json.loads((release / "sessions.redis.json").read_text())
    with redis_server(tmp_path) as url, redis.Redis.from_url(url) as client:
        for key, fields in dump["hash"].items():
            client.hset(key, mapping=fields)
        for key, scores in dump["zset"].items():
            client.zadd(key, scores)
        yield url


def test_stored_sessions_continue(released_store, tiny_llama):
    settings = {"session_store": released_store, "session_lifetime": 1e12, "precision": "float32"}
    with Pipeline.create("chat", tiny_llama, force_max_tokens=True, **settings) as chat:
        assert list(chat.sessions) == ["raw", "messages"]
        assert chat.sessions["messages"].messages[0] == {"role": "user", "content": "żółw"}
        chat("d", session_ids="raw", max_new_tokens=1)
        assert chat.sessions["raw"].tokens[:-1] == (67, 68, 69, 219, 157, *chat.encode(["d"])[0])
        with pytest.raises(InvalidRequestError, match="idle for longer than session_lifetime"):
            chat("d", session_ids="expired")


@pytest.mark.parametrize("release", [Path(__file__).with_name("0.2.0")], ids=["0.2.0"])
def test_a_stored_response_is_retrieved_and_continued(released_store, tiny_llama, monkeypatch):
    backend = StoreAddress(str(released_store), "m")._connect()
    monkeypatch.setattr("tests.support.in_process.SqliteBackend", lambda: backend)
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    with in_process(tiny_llama, precision="float32", chat_template=template) as apis:
        stored = apis.http.get(f"/v1/responses/{RESPONSE}").json()
        body = {"input": "ab", "previous_response_id": RESPONSE, "max_output_tokens": 1}
        usage = apis.http.post("/v1/responses", json=body).json()["usage"]
    assert stored["metadata"] == {"a": "b"}
    assert usage["input_tokens"] == len(
        f"żółw{stored['output'][0]['content'][0]['text']}ab".encode()
    )


def test_a_server_config_with_every_key_keeps_its_meaning(release):
    [application] = yaml.safe_load((release / "server.yaml").read_text())["applications"]
    args = application["args"]
    config = parse(ServerConfig, args)
    paths = [endpoint.base_path for endpoint in config.endpoints]
    assert paths == ["/invocations/my/chat", "/invocations/sentiment_analysis-0"]
    for key in args.keys() - {"endpoints", "api_keys", "max_body_size", "max_reply_size"}:
        assert getattr(config, key) == args[key], key
    assert config.api_keys == [ApiKey(digest) for digest in args["api_keys"]]
    assert (config.max_body_size, config.max_reply_size) == (2**20, 2**21)

    stored = args["endpoints"][0]["kwargs"]
    sizes = {"kv_cache_memory": 2**30, "prefix_cache_memory": 2**26, "session_memory": 2**20}
    settings = parse(GenerationSettings, config.endpoints[0].kwargs)
    assert settings.model_dump(exclude_unset=True) == stored | sizes


def test_a_pipeline_config_creates_its_pipeline(release, tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "model").symlink_to(tiny_llama)
    monkeypatch.chdir(tmp_path)
    with Pipeline.from_config(release / "pipeline.json") as pipeline:
        assert (pipeline.sequence_length, pipeline.engine_type) == (64, "deepsparse")
        assert len(pipeline("a").generations[0].token_ids) == 3
