"""The Serve options that all of tokenloom's deployments start from."""

from typing import Any


def deployment_options(name: str) -> dict[str, Any]:
    return {
        "name": name,
        # Serve's default of 5 would cap the batch size: an open stream counts as a request.
        "max_ongoing_requests": 10_000,
        # At the default of 1, the third replica would wait for ever on a machine with 2 cores.
        "ray_actor_options": {"num_cpus": 0},
        "logging_config": {"enable_access_log": False},
        "graceful_shutdown_wait_loop_s": 0.2,
    }
