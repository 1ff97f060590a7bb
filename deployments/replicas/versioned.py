"""How the replicas of a deploy take over together, and how the old ones outlast their requests.

Serve replaces each deployment by itself, and stops an old replica once a new one has started.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import aclosing
from typing import Any

import ray
from ray import serve

from deployments.config.options import HEAD_NODE
from deployments.ray_internals.controller_calls import Target, targets_of
from deployments.ray_internals.labels import own_label
from deployments.ray_internals.replicas import hide_drain_messages
from deployments.ray_internals.served_models import MEMORY_STAT
from deployments.transport.own_version import Missed
from deployments.transport.roster import REFRESH_SECONDS, roster
from operators.machine.memory import own_memory

logger = logging.getLogger("tokenloom")

_REPORT_EVERY = 60  # Checks.


class VersionedReplica:
    _has_joined = False

    async def reconfigure(self, user_config: object, rank: object) -> None:
        """Serve first awaits this after the constructor. Until it returns, nothing is replaced."""
        if not self._has_joined:
            hide_drain_messages()
            await self._join()
            self._has_joined = True

    async def __del__(self) -> None:
        """Serve awaits this when it stops the replica, for `graceful_shutdown_timeout_s`."""
        if self._has_joined:
            await roster.mark("leaving")
            await self._wait_while_needed()
            await roster.withdraw()

    async def record_routing_stats(self) -> dict[str, int]:
        """Serve's controller asks for these every few seconds, and `model_memory` goes by them."""
        return (
            {MEMORY_STAT: await asyncio.to_thread(own_memory)} if own_label().is_on_demand else {}
        )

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

    async def _join(self) -> None:
        """The ingress decides when a version is whole, and the other deployments follow it."""
        await roster.refresh()
        if is_first_of_a_new_version():
            await roster.mark("waiting")
            while not roster.own_ingresses("serving"):
                await asyncio.sleep(REFRESH_SECONDS / 2)
                await roster.refresh()
        await roster.mark("serving")

    async def _wait_while_needed(self) -> None:
        deployment, began = roster.me.deployment, time.monotonic()
        # A rollback brings other ingresses for this version, which have replicas of their own.
        users = {ingress.name for ingress in roster.own_ingresses()}
        while users & {ingress.name for ingress in roster.own_ingresses()}:
            wanted = (await targets_of(roster.me.app)).get(deployment)
            if wanted and wanted.version == roster.me.version and not wanted.num_replicas:
                return  # It was scaled to zero, because no request needs it.
            # Serve itself goes by the old config, and this replica may hold its successor's room.
            if wanted and time.monotonic() - began > wanted.graceful_shutdown_timeout_s:
                return
            is_replaced = not wanted or roster.other_versions(deployment, "serving")
            if not is_replaced and roster.own_version(deployment, "serving"):
                return  # As in a scale-down, its work moves to the others.
            await asyncio.sleep(REFRESH_SECONDS)
            await roster.refresh()


def is_first_of_a_new_version() -> bool:
    deployment = roster.me.deployment
    predecessors = roster.other_versions(deployment, "serving")
    return bool(predecessors) and not roster.own_version(deployment, "serving")


def warn_if_unpinned(loss: str) -> None:
    """Serve offers no way to keep a replica's placement when a config overrides its options."""
    if HEAD_NODE not in ray.get_runtime_context().get_assigned_resources() and len(ray.nodes()) > 1:
        logger.warning(
            "The ray_actor_options of %s have replaced its pin to the head node, so losing a "
            'worker node may lose %s. Add to them: resources: {"%s": 0.001}',
            *(serve.get_replica_context().deployment, loss, HEAD_NODE),
        )


async def wait_until_loaded(
    names: Collection[str], can_serve: Callable[[], Awaitable[bool]]
) -> None:
    """`names` are deployments of this application, which may have a user's own too."""
    for check in itertools.count(1):
        targets = await targets_of(roster.me.app) if names else {}
        await roster.refresh()
        missing = [n for n in names if n not in targets or not _has_loaded(n, targets[n])]
        if await can_serve() and not missing:
            return
        if missing and check % _REPORT_EVERY == 0:
            logger.warning(
                "The old version serves on, while the new one waits for %s; see `serve status`. "
                "A deployment with no room for another replica needs max_surge_percent: 0.",
                ", ".join(missing),
            )
        await asyncio.sleep(REFRESH_SECONDS)


def _has_loaded(deployment: str, target: Target) -> bool:
    """Whether all of its new replicas for which there is room have, and at least one."""
    loaded = {m.name for m in roster.own_version(deployment) if m.state != "leaving"}
    return not target.num_replicas or (bool(loaded) and target.starting <= loaded)
