"""Changes to Serve's controller, which has no settings for them."""

import math
import time
from typing import Any

from ray.serve._private import controller
from ray.serve._private.application_state import ApplicationState
from ray.serve._private.cluster_node_info_cache import ClusterNodeInfoCache
from ray.serve._private.common import DeploymentStatus
from ray.serve._private.constants import CONTROL_LOOP_INTERVAL_S
from ray.serve._private.deployment_state import DeploymentStateManager

from deployments.ray_internals import scaling

NODE_REFRESH_SECONDS = 2.0
BUSY_INTERVAL_SECONDS = 0.1  # Serve's default.


def set_up() -> None:
    _keep_out_of_logs()
    _hurry_while_deployments_change()
    _list_nodes_less_often()
    scaling.hook()


def _hurry_while_deployments_change() -> None:
    """The configured interval of the control loop is long, to spare an idle server's CPU. But it
    takes several passes to start or replace a replica, so those follow each other sooner."""
    update = DeploymentStateManager.update

    def update_and_pace(self: DeploymentStateManager, *args: Any, **kwargs: Any) -> bool:
        is_recovering = update(self, *args, **kwargs)
        statuses = {each.status for each in self.get_deployment_statuses()}
        longest = math.inf if statuses == {DeploymentStatus.HEALTHY} else BUSY_INTERVAL_SECONDS
        vars(controller)["CONTROL_LOOP_INTERVAL_S"] = min(CONTROL_LOOP_INTERVAL_S, longest)
        return is_recovering

    DeploymentStateManager.update = update_and_pace  # type: ignore[method-assign]


def _list_nodes_less_often() -> None:
    """Each pass of the control loop asks Ray three questions about its nodes, which is much of
    an idle controller's work. Health checks and deploys keep the pace of the loop."""
    update, last_update = ClusterNodeInfoCache.update, -math.inf

    def update_if_due(self: ClusterNodeInfoCache) -> None:
        nonlocal last_update
        if time.monotonic() - last_update >= NODE_REFRESH_SECONDS:
            update(self)  # type: ignore[no-untyped-call]
            last_update = time.monotonic()

    ClusterNodeInfoCache.update = update_if_due  # type: ignore[method-assign]


def _keep_out_of_logs() -> None:
    """Keeps a config's API keys and passwords out of Serve's log.

    The task that builds an application logs its `args` before any code of ours runs, and no
    setting in a config reaches that task's log level. This raises it for tokenloom's configs.
    """
    apply_config = ApplicationState.apply_app_config

    def apply_quietly(self: ApplicationState, config: Any, *args: Any, **kwargs: Any) -> Any:
        if "endpoints" in config.args:
            self._logging_config = self._logging_config.model_copy(update={"log_level": "WARNING"})
        return apply_config(self, config, *args, **kwargs)

    ApplicationState.apply_app_config = apply_quietly  # type: ignore[method-assign]
