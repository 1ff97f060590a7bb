"""What users of release 0.1.0 call or have stored still works.

The files in 0.1.0/ were written by that release (commit 07dc89a), so never edit them.
"""

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest
import redis
import yaml

from deployments.config import ServerConfig
from operators.generation.settings import GenerationSettings
from operators.validation import parse
from tests.compatibility.surface import public_surface
from tests.support.redis_server import redis_server
from tokenloom import InvalidRequestError, Pipeline

RELEASE = Path(__file__).with_name("0.1.0")


def test_nothing_public_has_been_removed():
    released = set((RELEASE / "surface.txt").read_text().splitlines())
    assert sorted(released - public_surface()) == []


@pytest.fixture(params=["sqlite", "redis"])
def released_store(request, tmp_path):
    if request.param == "sqlite":
        with contextlib.closing(sqlite3.connect(tmp_path / "sessions.sqlite")) as db:
            db.executescript((RELEASE / "sessions.sql").read_text())
        yield tmp_path / "sessions.sqlite"
        return
    dump = json.loads((RELEASE / "sessions.redis.json").read_text())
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


def test_a_server_config_with_every_key_keeps_its_meaning():
    [application] = yaml.safe_load((RELEASE / "server.yaml").read_text())["applications"]
    args = application["args"]
    config = parse(ServerConfig, args)
    paths = [endpoint.base_path for endpoint in config.endpoints]
    assert paths == ["/invocations/my/chat", "/invocations/sentiment_analysis-0"]
    for key in args.keys() - {"endpoints", "max_body_size", "max_reply_size"}:
        assert getattr(config, key) == args[key], key
    assert (config.max_body_size, config.max_reply_size) == (2**20, 2**21)

    stored = args["endpoints"][0]["kwargs"]
    sizes = {"kv_cache_memory": 2**30, "prefix_cache_memory": 2**26, "session_memory": 2**20}
    settings = parse(GenerationSettings, config.endpoints[0].kwargs)
    assert settings.model_dump(exclude_unset=True) == stored | sizes


def test_a_pipeline_config_creates_its_pipeline(tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "model").symlink_to(tiny_llama)
    monkeypatch.chdir(tmp_path)
    with Pipeline.from_config(RELEASE / "pipeline.json") as pipeline:
        assert (pipeline.sequence_length, pipeline.engine_type) == (64, "deepsparse")
        assert len(pipeline("a").generations[0].token_ids) == 3
