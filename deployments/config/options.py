"""The Serve options that all of tokenloom's deployments start from."""

from typing import Any

from ray import serve

from deployments.config.server import ServerConfig
from deployments.ray_internals.labels import Label, labelled

INGRESS = "ingress"
HEAD_NODE = "node:__internal_head__"
# For the error objects of requests that have outlasted `drain_timeout`.
_LAST_WORDS_SECONDS = 10
# Serve stops an endpoint that a deploy drops or renames at once, before the new version loads.
_LOADING_SECONDS = 600
_LONGEST_REQUEST_SECONDS = 7 * 24 * 3600  # Serve needs a finite limit.


def deployment(
    replica_class: type, name: str, server: ServerConfig, label: Label, on_head: bool = False
) -> Any:
    placement = {"resources": {HEAD_NODE: 0.001}} if on_head else {}
    stop_seconds = server.drain_timeout + _LOADING_SECONDS
    if name == INGRESS:  # In a deploy, its requests to unchanged endpoints run to their end.
        longest = min(server.request_timeout, _LONGEST_REQUEST_SECONDS)
        stop_seconds = max(server.drain_timeout, longest) + _LAST_WORDS_SECONDS
    declare: Any = serve.deployment(
        name=name,
        # Serve's default of 5 would cap the batch size: an open stream counts as a request.
        max_ongoing_requests=10_000,
        # At the default of 1, the third replica would wait for ever on a machine with 2 cores.
        ray_actor_options={"num_cpus": 0, **placement},
        logging_config={"enable_access_log": False},
        max_surge_percent=100,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=stop_seconds,
        # Serve replaces a dead replica only once a health check has missed it.
        health_check_period_s=3,
    )
    return labelled(declare(replica_class), label)
