"""Calls into Serve's controller, for what its own methods do not tell.

The functions that travel there are nested, so Ray pickles their code and not their names. They
then run in a controller that cannot import tokenloom too.
"""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.serve.context import _get_global_client


class Target(NamedTuple):
    """What Serve wants of a deployment."""

    version: str
    num_replicas: int
    graceful_shutdown_timeout_s: float
    starting: set[str]  # The replicas that have a process, and do not run yet.


def call_controller(function: Callable[..., object], *args: object) -> Any:
    """Gives a reference to `function(controller, *args)`. Finding the controller may block."""

    def in_its_loop(controller: Any) -> object:
        """Ray runs this in another thread, which could see a pass of the control loop half done."""

        async def call() -> object:
            return function(controller, *args)

        any_method = ray._raylet.PythonFunctionDescriptor("", "", "")  # type: ignore[attr-defined]
        loop, _ = ray.get_runtime_context().worker.core_worker.get_event_loop(any_method, "")
        return asyncio.run_coroutine_threadsafe(call(), loop).result()

    client: Any = _get_global_client()
    return client._controller.__ray_call__.remote(in_its_loop)


async def targets_of(app: str) -> dict[str, Target]:
    """By deployment. Serve's public list is empty while a config builds, or after it fails to."""

    def read(controller: Any) -> dict[str, tuple[Any, ...]]:
        return {
            id.name: (
                state.target_version.code_version,
                state.target_num_replicas,
                state.target_info.deployment_config.graceful_shutdown_timeout_s,
                {
                    replica.actor_name
                    for replica in state.list_replica_details()
                    if replica.state == "STARTING" and replica.pid
                },
            )
            for id, state in controller.deployment_state_manager._deployment_states.items()
            if id.app_name == app and not state.deleting
        }

    answer = await asyncio.to_thread(call_controller, read)
    return {name: Target(*fields) for name, fields in (await answer).items()}
