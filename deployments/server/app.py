"""Builds the Serve application from a server config."""

import logging
import uuid
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from deployments.config.keys import has_plain_keys
from deployments.config.options import INGRESS, deployment
from deployments.config.server import EndpointConfig, ServerConfig
from deployments.endpoints.base import EndpointPlan
from deployments.endpoints.generation import plan_generation
from deployments.endpoints.task import plan_task
from deployments.monitoring.logs import show_logs
from deployments.ray_internals.labels import Label
from deployments.ray_internals.scaling import hook_running_controller
from deployments.server.ingress import Ingress
from operators.interface.errors import FieldError, InvalidRequestError
from operators.interface.validation import parse, without_ignored
from operators.models.revisions import resolving_once
from operators.tasks.registry import BUILT_IN, find_task
from scheduler.router.session_store import StoreError

logger = logging.getLogger("tokenloom")


class StartError(RayServeException, ValueError):
    """Serve reports its own kind of error once, without a traceback, and does not retry."""


def build_app(args: Mapping[str, Any], *, has_routes: bool = True) -> serve.Application:
    """Serve allows one deployment with routes in an application, so a child must have none."""
    show_logs()
    config = _parse(args)
    _warn_if_keys_were_logged(args)
    with resolving_once():
        plans = [_plan(endpoint, config) for endpoint in config.endpoints]
    if all(find_task(endpoint.task).generates for endpoint in config.endpoints):
        without_ignored({"num_workers": config.num_workers}, ["num_workers"])
    hook_running_controller()
    # It holds the state of open requests, so it must not go down with a worker node.
    replica_class = serve.ingress()(Ingress) if has_routes else Ingress
    label = Label(uuid.uuid4().hex)  # It has the whole config, so each deploy replaces it.
    ingress = deployment(replica_class, INGRESS, config, label, on_head=True)
    application: serve.Application = ingress.bind(config, plans)
    return application


def prepare_models(args: Mapping[str, Any]) -> None:
    """Downloads and builds all that `build_app` would, but opens no session store."""
    config = _parse(args).model_copy(update={"session_store": None})
    with resolving_once():
        for endpoint in config.endpoints:
            kwargs = {k: v for k, v in (endpoint.kwargs or {}).items() if k != "session_store"}
            _plan(endpoint.model_copy(update={"kwargs": kwargs}), config)


def _parse(args: Mapping[str, Any]) -> ServerConfig:
    try:
        return parse(ServerConfig, args)
    except InvalidRequestError as error:
        raise StartError(f"tokenloom cannot start: {error}") from None


def _warn_if_keys_were_logged(args: Mapping[str, Any]) -> None:
    """Without `controller.set_up`, Serve has logged a config file's `args` before it calls the
    builder, in a Ray task. To refuse the config would not take the keys out of that log."""
    in_task = ray.is_initialized() and ray.get_runtime_context().get_task_id()
    was_logged = in_task and logging.getLogger("ray.serve").isEnabledFor(logging.INFO)
    if was_logged and has_plain_keys(args.get("api_keys")):
        logger.warning(
            "Ray Serve has logged this config with its api_keys, since it was started without "
            "the controller_options that `tokenloom config` prints. Add those, and change the keys."
        )


def _plan(endpoint: EndpointConfig, config: ServerConfig) -> EndpointPlan:
    try:
        task = find_task(endpoint.task)
        if task in BUILT_IN and not endpoint.model:
            raise FieldError("model", "is required; give a folder or 'hf:org/name'")
        plan = (plan_generation if task.generates else plan_task)(endpoint, config)
        if config.model_memory and plan.weights_bytes > config.model_memory:
            raise FieldError(
                "model_memory",
                f"is {config.model_memory:d} bytes, but the model's files take "
                f"{plan.weights_bytes}; raise it, or choose a smaller model or precision",
            )
        return plan
    except (ValueError, StoreError) as error:  # Such as a bad option, model or graph.
        raise StartError(f"tokenloom cannot start endpoint {endpoint.name!r}: {error}") from None
