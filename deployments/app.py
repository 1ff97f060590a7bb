"""Builds the Serve application from a server config."""

from collections.abc import Mapping
from typing import Any

from ray import serve
from ray.serve.exceptions import RayServeException

from deployments.config import EndpointConfig, ServerConfig
from deployments.endpoint import EndpointPlan
from deployments.generation import plan_generation
from deployments.ingress import Ingress
from deployments.logs import show_logs
from deployments.options import deployment_options
from deployments.task import plan_task
from operators.errors import InvalidRequestError
from operators.tasks.registry import BUILT_IN, find_task
from operators.validation import parse, without_ignored


class StartError(RayServeException, ValueError):
    """Serve reports its own kind of error once, without a traceback, and does not retry."""


def build_app(args: Mapping[str, Any]) -> serve.Application:
    show_logs()
    try:
        config = parse(ServerConfig, args)
    except InvalidRequestError as error:
        raise StartError(f"tokenloom cannot start: {error}") from None
    plans = [_plan(endpoint, config) for endpoint in config.endpoints]
    if all(find_task(endpoint.task).generates for endpoint in config.endpoints):
        without_ignored({"num_workers": config.num_workers}, ["num_workers"])
    ingress: Any = serve.deployment(**deployment_options("ingress"))(serve.ingress()(Ingress))
    application: serve.Application = ingress.bind(config, plans)
    return application


def _plan(endpoint: EndpointConfig, config: ServerConfig) -> EndpointPlan:
    try:
        task = find_task(endpoint.task)
        if task in BUILT_IN and not endpoint.model:
            raise InvalidRequestError("model: is required; give a folder or 'hf:org/name'")
        return (plan_generation if task.generates else plan_task)(endpoint, config)
    except ValueError as error:  # A bad option, a model that cannot load, or a wrong graph.
        raise StartError(f"tokenloom cannot start endpoint {endpoint.name!r}: {error}") from None
