import asyncio

import pytest

from deployments.endpoints.on_demand import Gate, holding_models
from deployments.ray_internals.served_models import OnDemandEndpoint, Status
from deployments.transport.roster import roster
from operators.interface.errors import UnavailableError


async def enters(phase, is_outdated):
    """Whether one answer of the controller lets a waiting request through."""
    gate = Gate(OnDemandEndpoint("chat", "v1", ("chat-decode",), 0, 1), asyncio.Event())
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
