"""The pace of Serve's controller."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from ray.serve._private import controller as serve_controller
from ray.serve._private.application_state import ApplicationState
from ray.serve._private.cluster_node_info_cache import ClusterNodeInfoCache
from ray.serve._private.common import DeploymentStatus
from ray.serve._private.deployment_state import DeploymentStateManager

from deployments.ray_internals import controller


@pytest.fixture
def list_nodes(monkeypatch):
    """Sets up the controller around mocks, and gives the one that asks Ray for its nodes."""
    monkeypatch.setattr(ApplicationState, "apply_app_config", Mock())
    monkeypatch.setattr(DeploymentStateManager, "update", Mock())
    monkeypatch.setattr(ClusterNodeInfoCache, "update", list_nodes := Mock())
    monkeypatch.setattr(serve_controller, "CONTROL_LOOP_INTERVAL_S", None)
    monkeypatch.setattr(controller.scaling, "hook", Mock())
    controller.set_up()
    return list_nodes


@pytest.mark.parametrize(
    ("configured", "statuses", "interval"),
    [
        (0.5, ["HEALTHY", "HEALTHY"], 0.5),
        (0.5, ["HEALTHY", "UNHEALTHY"], 0.1),
        (0.5, ["UPSCALING"], 0.1),
        (0.5, [], 0.1),
        (0.02, ["UPDATING"], 0.02),
    ],
)
def test_the_loop_is_slow_only_while_all_deployments_are_healthy(
    list_nodes, monkeypatch, configured, statuses, interval
):
    monkeypatch.setattr(controller, "CONTROL_LOOP_INTERVAL_S", configured)
    infos = [SimpleNamespace(status=DeploymentStatus(status)) for status in statuses]
    DeploymentStateManager.update(SimpleNamespace(get_deployment_statuses=lambda: infos))
    assert interval == serve_controller.CONTROL_LOOP_INTERVAL_S


def test_nodes_are_listed_at_once_and_then_every_two_seconds(list_nodes, monkeypatch):
    counts = []
    for now in (0, 1, 1.9, 2, 3, 4.5):
        monkeypatch.setattr(controller, "time", Mock(monotonic=Mock(return_value=now)))
        ClusterNodeInfoCache.update(None)
        counts.append(list_nodes.call_count)
    assert counts == [1, 1, 1, 2, 2, 3]
