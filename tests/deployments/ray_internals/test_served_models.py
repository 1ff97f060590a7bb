"""The controller's view of on-demand models, with invented deployments."""

from unittest.mock import Mock

import pytest
from ray.serve._private.common import DeploymentID, ReplicaState

from deployments.ray_internals import served_models
from deployments.ray_internals.served_models import OnDemandEndpoint, ServedModels, Use

INGRESS = DeploymentID("ingress", "app")


def deployment(**replicas):
    def get(states=None):
        names = [name for name, state in replicas.items() if not states or state in states]
        return [Mock(**{"replica_id.to_full_id_str.return_value": name}) for name in names]

    state = Mock(target_num_replicas=0, deleting=False)
    state.target_version.code_version, state._replicas.get = "v1", get
    state._replica_startup_failing.return_value = False
    return state


@pytest.mark.parametrize("other", [ReplicaState.STARTING, ReplicaState.STOPPING])
def test_the_limits_are_those_of_the_ingress_that_gets_new_requests(monkeypatch, other):
    monkeypatch.setattr(served_models, "is_on_demand", lambda state: True)
    states = {DeploymentID(name, "app"): deployment() for name in "ab"}
    models = ServedModels(states | {INGRESS: deployment(serving=ReplicaState.RUNNING, other=other)})

    def phases(replica, budget, idle_timeout, is_waiting=False):
        endpoints = [OnDemandEndpoint(name, "v1", (name,), 1, idle_timeout) for name in "ab"]
        uses = [Use(endpoint, False, is_waiting, False, 0) for endpoint in endpoints]
        return [status.phase for status in models.take_report(INGRESS, replica, budget, uses)]

    assert phases("serving", 2, 600, is_waiting=True) == ["loaded", "loaded"]
    assert phases("serving", 2, 600) == phases("other", 1, 0) == ["loaded", "loaded"]
    assert phases("serving", 1, 600).count("loaded") == 1
