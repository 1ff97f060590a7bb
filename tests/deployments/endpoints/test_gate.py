import asyncio

import pytest

from deployments.bodies.slow_work import LARGE_BYTES
from deployments.config.server import ServerConfig
from deployments.endpoints import on_demand
from deployments.endpoints.admission import Admission
from deployments.endpoints.large_bodies import note_size
from deployments.endpoints.on_demand import Gate, holding_models
from deployments.http.bodies import Body, admit_and_parse
from deployments.ray_internals.served_models import OnDemandEndpoint, Status
from deployments.transport.roster import roster
from operators.graph.remote import TENANT
from operators.interface.errors import UnavailableError
from scheduler.shares import Tenant


def new_gate():
    return Gate(OnDemandEndpoint("chat", "v1", ("chat-decode",), 0, 1), asyncio.Event())


async def enters(phase, is_outdated):
    """Whether one answer of the controller lets a waiting request through."""
    gate = new_gate()
    with holding_models():
        entering = asyncio.create_task(gate.enter())
        await asyncio.sleep(0)
        gate.hear(gate.take_use(), Status(phase, has_failed=False, is_outdated=is_outdated))
        await asyncio.sleep(0)
        return not entering.cancel() and entering.result() is None


@pytest.mark.parametrize("phase", ["closing", "unloading", "unloaded"])
def test_an_old_ingress_uses_its_own_replicas_whatever_becomes_of_the_new_ones(monkeypatch, phase):
    monkeypatch.setattr(roster, "own_version", lambda name: ["a replica"])
    assert asyncio.run(enters(phase, is_outdated=True))
    assert not asyncio.run(enters(phase, is_outdated=False))


def test_an_old_ingress_without_replicas_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(roster, "own_version", lambda name: [])
    with pytest.raises(UnavailableError, match="a deploy is replacing"):
        asyncio.run(enters("unloaded", is_outdated=True))


def test_a_failure_ends_only_the_requests_for_which_that_attempt_was_made(monkeypatch):
    monkeypatch.setattr(roster, "own_version", lambda name: [])

    async def run():
        gate = new_gate()

        async def request():
            with holding_models():
                await gate.enter()

        requests = []
        for phase, has_failed in (("loaded", False), ("closing", True), ("closing", True)):
            requests.append(asyncio.create_task(request()))
            await asyncio.sleep(0)
            gate.hear(gate.take_use(), Status(phase, has_failed, is_outdated=False))
            await asyncio.sleep(0)
        *failed, later = requests
        assert all("failed to load" in str(each.exception()) for each in failed)
        assert not later.done()
        use = gate.take_use()
        assert (use.is_running, use.is_waiting) == (False, True)
        monkeypatch.setattr(on_demand, "_RETRY_SECONDS", 0)
        gate.hear(use, Status("closing", has_failed=True, is_outdated=False))
        await asyncio.sleep(0)
        assert "failed to load" in str(later.exception()), "the new attempt is not coming"

    asyncio.run(run())


@pytest.mark.parametrize(("tiers", "is_flex"), [([True, True], True), ([True, False], False)])
def test_its_use_is_flex_if_all_its_requests_are(tiers, is_flex):
    async def run():
        admission = Admission(ServerConfig(endpoints=[{"task": "chat"}]))
        admission.gate, requests = new_gate(), []

        async def request(tier):
            with holding_models():
                await admission.enter(object(), Tenant(is_flex=tier))

        requests += [asyncio.create_task(request(tier)) for tier in tiers]
        await asyncio.sleep(0.01)
        return admission.gate.take_use()

    use = asyncio.run(run())
    assert (use.is_waiting, use.is_flex) == (True, is_flex)


def test_a_flex_body_waits_as_flex_before_it_generates():
    async def run():
        gate = new_gate()
        with holding_models():
            await admit_and_parse(Body, {"service_tier": "flex"}, None)
            entering = asyncio.create_task(gate.enter())
            await asyncio.sleep(0)
            assert not entering.done()
            return gate.take_use()

    use = asyncio.run(run())
    assert (use.is_waiting, use.is_flex) == (True, True)


def test_a_large_body_is_checked_without_the_model():
    async def run():
        admission = Admission(ServerConfig(endpoints=[{"task": "chat"}], request_timeout=1))
        admission.gate = new_gate()
        TENANT.set(Tenant())
        note_size(LARGE_BYTES + 1)
        with holding_models():
            return await admission.validate(lambda: "valid")

    assert asyncio.run(run()) == "valid"
