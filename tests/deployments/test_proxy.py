"""How the proxy takes turns, with an invented ingress."""

import asyncio
from types import SimpleNamespace

import pytest

from deployments import proxy


@pytest.fixture
def sent(monkeypatch):
    """The requests that have reached the ingress."""
    keys = []

    async def send_request(_, internal_request_id, proxy_request):
        keys.append(internal_request_id)
        yield "reply"

    async def send_body(_, request_metadata):
        return "body"

    monkeypatch.setattr(proxy, "_send_request", send_request)
    monkeypatch.setattr(proxy, "_send_body", send_body)
    monkeypatch.setattr(proxy, "_turns", asyncio.Semaphore(2))
    monkeypatch.setattr(proxy, "_starting", {})
    return keys


async def request(key, method="POST"):
    arguments = {"internal_request_id": key, "proxy_request": SimpleNamespace(method=method)}
    return [message async for message in proxy._send_in_turn(None, **arguments)]


def test_a_burst_starts_as_the_ingress_takes_it_and_a_health_check_passes(sent, monkeypatch):
    monkeypatch.setattr(proxy, "LONGEST_TURN_SECONDS", 600)

    async def run():
        burst = [asyncio.create_task(request(key)) for key in "abcd"]
        await asyncio.wait(burst[:2])
        assert await request("health", "GET") == ["reply"]
        for _ in range(2):  # A long body takes several calls, and frees one turn.
            assert await proxy._note_start(None, SimpleNamespace(internal_request_id="a")) == "body"
        await burst[2]
        assert sent == ["a", "b", "health", "c"]

    asyncio.run(run())


def test_requests_that_no_ingress_begins_give_up_their_turn(sent):
    async def run():
        await asyncio.wait_for(asyncio.gather(*map(request, "abcde")), 60)

    asyncio.run(run())
    assert sent == list("abcde")
