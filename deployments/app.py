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
from operators.errors import InvalidRequestError, ModelLoadError
from operators.pipeline import canonical_task
from operators.validation import parse


class StartError(RayServeException, ValueError):
    """Serve reports its own kind of error once, without a traceback, and does not retry."""


def build_app(args: Mapping[str, Any]) -> serve.Application:
    show_logs()
    try:
        config = parse(ServerConfig, args)
    except InvalidRequestError as error:
        raise StartError(f"tokenloom cannot start: {error}") from None
    plans = [_plan(endpoint, config) for endpoint in config.endpoints]
    ingress: Any = serve.deployment(**deployment_options("ingress"))(serve.ingress()(Ingress))
    application: serve.Application = ingress.bind(config, plans)
    return application


def _plan(endpoint: EndpointConfig, config: ServerConfig) -> EndpointPlan:
    try:
        canonical_task(endpoint.task)
        return plan_generation(endpoint, config)
    except (InvalidRequestError, ModelLoadError) as error:
        raise StartError(f"tokenloom cannot start endpoint {endpoint.name!r}: {error}") from None
