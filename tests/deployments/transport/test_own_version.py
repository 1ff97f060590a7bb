"""Calls and health checks while replicas come and go. Mocks stand in for Serve."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from deployments.transport import own_version
from deployments.transport.own_version import Missed, OwnReplicas, OwnRouter
from deployments.transport.roster import Member, Roster


def member(name, version="own", state="serving"):
    return Member(0, name, "app", "stage", version, state)


@pytest.fixture
def roster(monkeypatch):
    async def call_replica(name, method, *args):
        roster.called.append((name, method))
        if name == "dead":
            raise ConnectionError
        return await asyncio.Future() if name == "hung" else name

    async def stream_from_replica(name, method, *args):
        yield name

    roster = Roster()
    roster.me, roster.refresh, roster.called = member("ingress"), AsyncMock(), []
    for name, value in {
        "roster": roster,
        "call_replica": call_replica,
        "stream_from_replica": stream_from_replica,
        "REFRESH_SECONDS": 0.01,
        "PROBE_SECONDS": 0.1,
        "_BUSY_SECONDS": 1,
    }.items():
        monkeypatch.setattr(own_version, name, value)
    return roster


def handle(answer):
    """`answer` is a future of what every call gives."""
    items = Mock(__anext__=lambda _: answer)
    streams = Mock(**{"stream_if_version.remote.return_value": items})
    calls = {"call_if_version.remote.return_value": answer, "options.return_value": streams}
    return Mock(deployment_name="stage", **calls)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("serve_has", ["another version", "no replica"])
def test_a_call_that_serve_cannot_place_reaches_a_stopping_replica(roster, serve_has, streaming):
    async def run():
        answer = asyncio.Future()
        if serve_has == "another version":
            answer.set_result(Missed.CALL)
        roster.members = [member("new", "other"), member("old")]
        replicas = OwnReplicas(handle(answer))
        call = anext(replicas.stream("m")) if streaming else replicas.m.remote()
        call = asyncio.ensure_future(call)
        await asyncio.sleep(0.05)
        assert call.done() == (serve_has == "another version")
        roster.members[1] = member("old", state="leaving")
        return await call

    assert asyncio.run(run()) == "old"


@pytest.mark.parametrize(
    ("members", "seconds", "healthy"),
    [
        ([member("hung"), member("survivor")], 1.1, True),
        ([member("dead"), member("survivor")], 0.3, True),
        ([member("dead"), member("hung")], 0.3, True),  # It may only be busy.
        ([member("hung")], 1.1, False),
        ([member("dead")], 0.3, False),
        ([member("new", "other")], 0, False),
    ],
)
def test_a_stage_is_healthy_while_any_replica_of_this_version_answers(
    roster, members, seconds, healthy
):
    async def run():
        roster.members, replicas = members, OwnReplicas(handle(asyncio.Future()))
        replicas.is_answering()
        await asyncio.sleep(seconds)
        return replicas.is_answering()

    assert asyncio.run(run()) == healthy


def test_a_turn_waits_for_the_other_versions_router_and_runs_on_its_own_newest(roster):
    roster.members = [member("old", "other", "leaving"), member("first"), member("second")]
    router = OwnRouter(Mock(deployment_name="stage"))
    asyncio.run(router.wait_for_turns_elsewhere(("session",)))
    asyncio.run(router.address.remote())
    assert roster.called == [("old", "wait_for_turns"), ("second", "address")]
