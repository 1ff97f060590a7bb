"""Makes Serve's controller version each endpoint by itself, and scale it to zero on demand.

Serve gives all deployments of a config one version, and has `target_capacity` only for all of them
together. Here both are set for each deployment. A capacity of 0 leaves a user's `num_replicas` and
autoscaling in place for the time when the model is loaded.
"""

import asyncio
import logging
from copy import copy
from functools import cache
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve._private.common import DeploymentID, DeploymentStatus
from ray.serve._private.deployment_info import DeploymentInfo
from ray.serve._private.deployment_state import DeploymentState, DeploymentStateManager
from ray.serve.context import _get_global_client

from deployments.ray_internals.controller_calls import call_controller
from deployments.ray_internals.labels import read_label
from deployments.ray_internals.served_models import ServedModels, Status, Use, is_on_demand

logger = logging.getLogger("tokenloom")

_SETTLED = DeploymentStatus.HEALTHY, DeploymentStatus.UPSCALING, DeploymentStatus.DOWNSCALING


async def report_use(
    app: str, ingress: str, replica: str, budget: float, uses: list[Use]
) -> list[Status]:
    """Called in an ingress replica, with all of its on-demand endpoints."""
    server = DeploymentID(ingress, app)
    answer = await asyncio.to_thread(call_controller, _take_report, server, replica, budget, uses)
    return list(await answer)


def hook_running_controller() -> None:
    """For a Serve that was started without tokenloom's `controller_options`."""
    if not ray.is_initialized() or not _get_global_client(raise_if_no_controller_running=False):
        return
    try:
        ray.get(call_controller(lambda _: hook()))
    except RayError:
        logger.warning(
            "Serve's controller cannot import tokenloom, so a deploy replaces all endpoints, and "
            "no model can load on demand. Install tokenloom on the head node."
        )


@cache
def hook() -> None:
    deploy, update = DeploymentStateManager.deploy, DeploymentStateManager.update

    def deploy_by_label(self: DeploymentStateManager, id: DeploymentID, info: Any) -> bool:
        """Serve calls this in each pass of its loop, with a new copy of the config's `info`."""
        config = info.deployment_config
        if label := read_label(config.user_config):
            info.version = config.version = label.version
        if label and label.is_on_demand:
            models = _models(self)
            models.configured[id] = info
            if models.keeps_its_version(id):
                return False
            info = _with_capacity(models, id, info)
        return deploy(self, id, info)

    def update_with_models(self: DeploymentStateManager, *args: Any, **kwargs: Any) -> bool:
        _models(self).advance()
        _rescale_all(self)
        return update(self, *args, **kwargs)

    DeploymentStateManager.deploy = deploy_by_label  # type: ignore[method-assign, assignment]
    DeploymentStateManager.update = update_with_models  # type: ignore[method-assign]
    _reuse_actor_classes()


def _reuse_actor_classes() -> None:
    """Serve makes a new one at each load of a deployment, and Ray never frees their 200 kB."""
    make: Any = DeploymentInfo.actor_def
    by_name: dict[str | None, object] = {}

    def actor_def(info: DeploymentInfo) -> object:
        if info.actor_name not in by_name:
            by_name[info.actor_name] = make.fget(info)
        return by_name[info.actor_name]

    DeploymentInfo.actor_def = property(actor_def)  # type: ignore[method-assign, assignment]


@cache
def _models(manager: DeploymentStateManager) -> ServedModels:
    return ServedModels(manager._deployment_states)


def _take_report(controller: Any, *report: Any) -> list[Status]:
    hook()
    statuses = _models(controller.deployment_state_manager).take_report(*report)
    _rescale_all(controller.deployment_state_manager)
    return statuses


def _rescale_all(manager: DeploymentStateManager) -> None:
    """Serve applies no config while it builds the next one, nor after that has failed."""
    models = _models(manager)
    for id, state in manager._deployment_states.items():
        if not is_on_demand(state):
            continue
        latest = models.configured.get(id)
        if latest and latest.version != state.target_info.version and manager.deploy(id, latest):
            manager.save_checkpoint()
        elif _capacity(models, id)[0] != state.target_info.target_capacity:
            _rescale(state, _with_capacity(models, id, state.target_info))
            manager.save_checkpoint()


def _rescale(state: DeploymentState, info: Any) -> None:
    status, before = state.curr_status_info, state.target_num_replicas
    state.deploy(info)
    if status.status in _SETTLED:  # Or the application would count as DEPLOYING.
        state._curr_status_info = status
        state._record_scaling_status_transition(before, state.target_num_replicas)


def _with_capacity(models: ServedModels, id: DeploymentID, info: Any) -> Any:
    info = copy(info)
    info.deployment_config = config = copy(info.deployment_config)
    config.num_replicas = config.num_replicas or 1
    if (scaling := config.autoscaling_config) and not scaling.min_replicas:
        config.autoscaling_config = scaling.model_copy(update={"min_replicas": 1})
    info.set_target_capacity(*_capacity(models, id))
    return info


def _capacity(models: ServedModels, id: DeploymentID) -> tuple[float | None, Any]:
    """With its direction. A loaded model has the one that the user gave to all of Serve."""
    if not models.should_run(id):
        return 0, None
    info = models.configured.get(id)
    return (info.target_capacity, info.target_capacity_direction) if info else (None, None)
