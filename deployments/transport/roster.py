"""The live replicas of an application, each with its version, in Ray's key-value store.

Serve's handles mix the versions of a deploy, and know no replica that is starting or stopping.
"""

import asyncio
import json
import logging
import re
import time
from collections.abc import Mapping
from functools import cached_property
from typing import Literal, NamedTuple

import ray
from ray import serve
from ray.exceptions import RayError
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from deployments.config.options import INGRESS
from deployments.ray_internals.labels import own_label

logger = logging.getLogger("tokenloom")

REFRESH_SECONDS = 1.0
_NAMESPACE, _PREFIX = b"tokenloom", b"roster-2/"
# One that waits has loaded, and lets its predecessor serve until all of its version has.
State = Literal["waiting", "serving", "leaving"]


class Member(NamedTuple):
    since: float
    name: str  # Its actor's.
    app: str
    deployment: str
    version: str
    state: State
    needs: Mapping[str, str] = {}  # An ingress's: the version of each deployment that it calls.

    @property
    def is_ingress(self) -> bool:
        """Serve numbers them if an application has several servers as children."""
        return bool(re.fullmatch(rf"{INGRESS}(_\d+)?", self.deployment))


def read_members() -> list[Member]:
    """Of all applications, oldest first. It blocks."""
    store = internal_kv_get_gcs_client()
    keys = store.internal_kv_keys(_PREFIX, _NAMESPACE)
    stored = store.internal_kv_multi_get(keys, _NAMESPACE) if keys else {}
    # Asked second, so that it has every actor that wrote an entry and still lives.
    alive = {actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)}
    members = []
    for key, value in stored.items():
        if (member := Member(*json.loads(value))).name in alive:
            members.append(member)
        else:
            store.internal_kv_del(key, False, _NAMESPACE)
    return sorted(members)


class Roster:
    """This replica's own entry, and the others as of the last `refresh`."""

    def __init__(self) -> None:
        self.members: list[Member] = []

    @cached_property
    def me(self) -> Member:
        context = serve.get_replica_context()
        name, version = context.replica_id.to_full_id_str(), own_label().version
        return Member(time.time(), name, context.app_name, context.deployment, version, "waiting")

    def version_of(self, deployment: str) -> str:
        """The one that this replica works with. An endpoint's deployments all have the same."""
        return self.me.needs.get(deployment, self.me.version)

    def own_version(self, deployment: str, state: State | None = None) -> list[Member]:
        return [m for m in self._of(deployment, state) if m.version == self.version_of(deployment)]

    def peers(self) -> list[Member]:
        """The other replicas of this deployment and version."""
        same = (m for m in self.members if m.deployment == self.me.deployment)
        return [m for m in same if m.version == self.me.version and m.name != self.me.name]

    def own_ingresses(self, state: State | None = None) -> list[Member]:
        """Those that call this replica's deployment in this version."""
        own = (m for m in self.members if m.needs.get(self.me.deployment) == self.me.version)
        return [m for m in own if state in (None, m.state)]

    def other_versions(self, deployment: str, state: State | None = None) -> list[Member]:
        return [m for m in self._of(deployment, state) if m.version != self.version_of(deployment)]

    async def refresh(self) -> None:
        members = await asyncio.to_thread(read_members)
        self.members = [member for member in members if member.app == self.me.app]

    async def keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            try:
                await self.refresh()
            except (RayError, OSError) as error:
                logger.warning("Cannot list the replicas: %r", error)

    async def mark(self, state: State) -> None:
        self.me = self.me._replace(state=state)
        put = internal_kv_get_gcs_client().internal_kv_put
        await asyncio.to_thread(put, self._key, json.dumps(self.me).encode(), True, _NAMESPACE)
        await self.refresh()

    async def withdraw(self) -> None:
        delete = internal_kv_get_gcs_client().internal_kv_del
        await asyncio.to_thread(delete, self._key, False, _NAMESPACE)

    @property
    def _key(self) -> bytes:
        return _PREFIX + self.me.name.encode()

    def _of(self, deployment: str, state: State | None) -> list[Member]:
        return [m for m in self.members if m.deployment == deployment and state in (None, m.state)]


roster = Roster()  # A process holds one replica.
