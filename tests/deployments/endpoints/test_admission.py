"""Admission control while a server drains, across ingress replicas, and of large bodies."""

import asyncio
import itertools
import threading
from unittest.mock import Mock

import pytest
from pydantic import BaseModel
from ray.exceptions import RayActorError

from deployments.config.server import ServerConfig
from deployments.endpoints import other_queues
from deployments.endpoints.admission import Admission
from operators.interface.errors import DeadlineError, OverloadedError, UnavailableError
from scheduler.shares import NO_KEY, Tenant
from tests.support.in_process import in_process


@pytest.fixture(scope="module")
def apis(tiny_llama, tmp_path_factory):
    (template := tmp_path_factory.mktemp("template") / "t.jinja").write_text("{{ messages }}")
    with in_process(tiny_llama, {"max_queued_requests": 1}, chat_template=str(template)) as running:
        yield running


def admission(**keys):
    return Admission(ServerConfig(endpoints=[{"task": "chat"}], **keys))


@pytest.mark.parametrize(
    ("request_timeout", "drain_timeout", "error"),
    [(60, 0.01, UnavailableError), (0.01, 60, DeadlineError)],
)
def test_the_earlier_limit_ends_a_waiting_request(request_timeout, drain_timeout, error):
    async def run():
        own = admission(request_timeout=request_timeout)
        async with own.until(await own.enter("request", NO_KEY)):
            own.end_within(drain_timeout)
            own.end_within(60)
            await asyncio.sleep(30)

    with pytest.raises(error, match="drain_timeout" if drain_timeout < 1 else "request_timeout"):
        asyncio.run(run())


class Ingresses:
    """Their calls to each other are function calls. They act one at a time."""

    def __init__(self, monkeypatch, count, limit):
        self.alive = {str(n): admission(max_queued_requests=limit) for n in range(count)}
        members = [Mock() for _ in self.alive]
        for member, name in zip(members, self.alive, strict=True):
            member.name = name
        self.roster, self.calls = Mock(), 0
        self.roster.peers = lambda: [m for m in members if m.name != self.roster.me.name]
        monkeypatch.setattr(other_queues, "roster", self.roster)
        monkeypatch.setattr(other_queues, "call_replica", self._call)

    def admits(self, name, tenant=NO_KEY):
        self.roster.me.name, request = name, object()
        try:
            asyncio.run(self.alive[name].enter(request, tenant))
        except OverloadedError:
            self.alive[name].end(request)
            return False
        return True

    async def _call(self, name, _method, _endpoint, *told):
        self.calls += 1
        if name not in self.alive:
            raise RayActorError
        return self.alive[name].exchange_lengths(*told)


def test_the_queue_limit_is_exact_however_requests_are_spread(monkeypatch):
    for order in itertools.product("012", repeat=5):
        ingresses = Ingresses(monkeypatch, 3, limit=4)
        assert [ingresses.admits(name) for name in order] == [True] * 4 + [False]


def test_a_flood_on_any_ingress_refuses_only_its_own_key(monkeypatch):
    ingresses, flood, other = Ingresses(monkeypatch, 2, limit=4), Tenant("a"), Tenant("b")
    assert [ingresses.admits(name, flood) for name in "000101"] == [True] * 4 + [False] * 2
    assert [ingresses.admits(name, other) for name in "010"] == [True, True, False]


def test_within_their_shares_ingresses_ask_only_once(monkeypatch):
    ingresses = Ingresses(monkeypatch, 2, limit=20)
    assert all(ingresses.admits(name) for name in "01" * 10)
    assert ingresses.calls == 1


def test_an_ingress_that_does_not_answer_keeps_its_share(monkeypatch):
    ingresses = Ingresses(monkeypatch, 2, limit=4)
    del ingresses.alive["1"]
    assert [ingresses.admits("0") for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize(
    ("route", "field"),
    [
        ("/v2/models/m/infer", "messages"),
        ("/v1/chat/completions", "messages"),
        ("/v1/completions", "prompt"),
        ("/v1/messages", "messages"),
        ("/v1/responses", "input"),
        ("/tokenize", "messages"),
    ],
)
def test_a_large_body_is_admitted_first_and_validated_off_the_loop(apis, monkeypatch, route, field):
    def validate(schema, data):
        threads.append(threading.current_thread().name)
        return real(schema, data)

    threads, real, own = [], BaseModel.model_validate.__func__, apis.endpoint.admission
    monkeypatch.setattr(BaseModel, "model_validate", classmethod(validate))
    body = {"model": "m", field: [{"role": 7}] * 5000}
    asyncio.run(own.enter("another", NO_KEY))
    assert (apis.http.post(route, json=body).status_code, threads) == (429, [])
    own.end("another")
    assert apis.http.post(route, json=body).status_code == 400
    assert threads[0].startswith("tokenloom-slow")
    assert own.num_open == 0


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "a"}]}),
        ("/v1/responses/input_tokens", {"input": "a"}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [5]}),
    ],
)
def test_counting_passes_admission(apis, route, body):
    own, body = apis.endpoint.admission, body | {"model": "m"}
    asyncio.run(own.enter("another", NO_KEY))
    assert apis.http.post(route, json=body).status_code == 429
    own.end("another")
    assert apis.http.post(route, json=body).status_code == 200
    assert own.num_open == 0
