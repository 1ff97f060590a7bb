"""What the ingress needs from an endpoint of any task."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Protocol

from pydantic import BaseModel

from deployments.config import EndpointConfig

PROBE_SECONDS = 5
# Chunks come in the groups in which they arrived, so that a group can be sent as one write.
ChunkGroups = AsyncGenerator[Sequence[Any], None]


class Endpoint(Protocol):
    """Bodies are unchecked JSON. A bad one raises InvalidRequestError."""

    @property
    def input_schema(self) -> type[BaseModel] | None: ...

    @property
    def output_schema(self) -> type[BaseModel] | None: ...

    async def infer(self, body: Any) -> Any:
        """An instance of `output_schema`, if there is one."""

    def stream(self, body: Any) -> ChunkGroups:
        """The first group is empty, and comes once the request has been accepted."""

    async def ready(self) -> bool: ...

    async def stats(self) -> dict[str, Any]: ...

    async def metadata(self) -> dict[str, Any]: ...


# An endpoint's config, the class that serves it in the ingress, and that class's arguments.
# It is plain data so that Serve finds the bound deployments in it and makes handles of them.
EndpointPlan = tuple[EndpointConfig, Callable[..., Endpoint], dict[str, Any]]


async def probe(*methods: Any) -> bool:
    """Whether each of these handle methods soon answers, with something true."""
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            return all([await method.remote() for method in methods])
    except Exception:  # However a replica failed to answer, it is not ready.
        return False


async def replica_stats(handle: Any) -> list[dict[str, Any]]:
    """From each replica of a deployment that answers."""
    answers = await handle.broadcast("stats").results_async(
        timeout_s=PROBE_SECONDS, return_exceptions=True
    )
    return [answer for answer in answers if isinstance(answer, dict)]
