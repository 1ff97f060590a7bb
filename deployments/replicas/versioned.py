"""How the replicas of a deploy take over together, and how the old ones outlast their requests.

Serve replaces each deployment by itself, and stops an old replica once a new one has started.
"""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import ray
from ray import serve

from deployments.options import HEAD_NODE, INGRESS
from deployments.transport.own_version import Missed
from deployments.transport.roster import REFRESH_SECONDS, roster
from deployments.transport.serve_internals import serve_details

logger = logging.getLogger("tokenloom")

_REPORT_EVERY = 60  # Checks.


class VersionedReplica:
    _has_joined = False

    async def reconfigure(self, user_config: object, rank: object) -> None:
        """Serve first awaits this after the constructor. Until it returns, nothing is replaced."""
        if not self._has_joined:
            await self._join()
            self._has_joined = True

    async def __del__(self) -> None:
        """Serve awaits this when it stops the replica, for `graceful_shutdown_timeout_s`."""
        if self._has_joined:
            await roster.mark("leaving")
            await self._wait_while_needed()
            await roster.withdraw()

    async def ping(self) -> None:
        pass

    async def call_if_version(self, version: str, method: str, *args: object) -> Any:
        return await getattr(self, method)(*args) if version == roster.me.version else Missed.CALL

    async def stream_if_version(self, version: str, method: str, *args: Any) -> AsyncIterator[Any]:
        if version != roster.me.version:
            yield Missed.CALL
            return
        async with aclosing(getattr(self, method)(*args)) as items:
            async for item in items:
                yield item

    async def _can_serve(self) -> bool:
        return True

    async def _join(self) -> None:
        await roster.refresh()
        deployment = roster.me.deployment
        predecessors = roster.other_versions(deployment, "serving")
        peers = roster.own_version(deployment, "serving")
        if predecessors or peers:  # They take the requests meanwhile.
            while not await self._can_serve():  # noqa: ASYNC110
                await asyncio.sleep(0.2)
        if predecessors and not peers:
            await roster.mark("waiting")
            await _wait_for_whole_version()
        await roster.mark("serving")

    async def _wait_while_needed(self) -> None:
        deployment = roster.me.deployment
        wanted = (await _deployments()).get(deployment)
        if wanted and not wanted["target_num_replicas"]:
            return
        while roster.own_version(INGRESS):
            is_replaced = not wanted or roster.other_versions(deployment, "serving")
            if not is_replaced and roster.own_version(deployment, "serving"):
                return  # As in a scale-down, its work moves to the others.
            await asyncio.sleep(0.5)
            await roster.refresh()


def warn_if_unpinned(loss: str) -> None:
    """Serve offers no way to keep a replica's placement when a config overrides its options."""
    if HEAD_NODE not in ray.get_runtime_context().get_assigned_resources() and len(ray.nodes()) > 1:
        logger.warning(
            "The ray_actor_options of %s have replaced its pin to the head node, so losing a "
            'worker node may lose %s. Add to them: resources: {"%s": 0.001}',
            *(serve.get_replica_context().deployment, loss, HEAD_NODE),
        )


async def _wait_for_whole_version() -> None:
    for check in itertools.count(1):
        deployments = await _deployments()
        await roster.refresh()
        missing = [name for name, details in deployments.items() if not _has_loaded(name, details)]
        if deployments and not missing:
            return
        if missing and check % _REPORT_EVERY == 0:
            logger.warning(
                "The old version serves on, while the new one waits for %s; see `serve status`. "
                "A deployment with no room for another replica needs max_surge_percent: 0.",
                ", ".join(missing),
            )
        await asyncio.sleep(REFRESH_SECONDS)


def _has_loaded(deployment: str, details: dict[str, Any]) -> bool:
    """Whether all of its new replicas for which there is room have, and at least one."""
    loaded = {m.name for m in roster.own_version(deployment) if m.state != "leaving"}
    starting = {
        replica["actor_name"]
        for replica in details["replicas"]
        if replica["state"] == "STARTING" and replica.get("pid")
    }
    return not details["target_num_replicas"] or (bool(loaded) and starting <= loaded)


async def _deployments() -> dict[str, Any]:
    """Those that Serve wants for this application: none while it builds or deletes it."""
    applications = (await asyncio.to_thread(serve_details))["applications"]
    return dict(applications.get(roster.me.app, {}).get("deployments", {}))
