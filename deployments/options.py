"""The Serve options that all of tokenloom's deployments start from."""

from typing import Any


def deployment_options(name: str, *, on_head: bool = False) -> dict[str, Any]:
    placement = {"resources": {"node:__internal_head__": 0.001}} if on_head else {}
    return {
        "name": name,
        # Serve's default of 5 would cap the batch size: an open stream counts as a request.
        "max_ongoing_requests": 10_000,
        # At the default of 1, the third replica would wait for ever on a machine with 2 cores.
        "ray_actor_options": {"num_cpus": 0, **placement},
        "logging_config": {"enable_access_log": False},
        "graceful_shutdown_wait_loop_s": 0.2,
        # Serve replaces a dead replica only once a health check has missed it.
        "health_check_period_s": 3,
    }
