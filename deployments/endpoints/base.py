"""What the ingress needs from an endpoint of any task."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, NamedTuple, Protocol

from pydantic import BaseModel
from ray.serve.handle import DeploymentHandle

from deployments.config.server import EndpointConfig
from deployments.endpoints.admission import Admission
from deployments.ray_internals.labels import Label

# Chunks come in the groups in which they arrived, so that a group can be sent as one write.
ChunkGroups = AsyncGenerator[Sequence[Any], None]


class Endpoint(Protocol):
    """Bodies are unchecked JSON. A bad one raises InvalidRequestError."""

    admission: Admission

    @property
    def input_schema(self) -> type[BaseModel] | None: ...

    @property
    def output_schema(self) -> type[BaseModel] | None: ...

    async def infer(self, body: Any) -> Any:
        """An instance of `output_schema`, if there is one."""

    def stream(self, body: Any) -> ChunkGroups:
        """The first group is empty, and comes once the request has been accepted."""

    async def ready(self) -> bool:
        """It waits for no other replica, so that load cannot fail a health check."""

    async def stats(self) -> dict[str, Any]: ...

    async def metadata(self) -> dict[str, Any]: ...


class EndpointPlan(NamedTuple):
    """It is plain data so that Serve finds the bound deployments in it and makes their handles."""

    config: EndpointConfig
    label: Label
    weights_bytes: int
    make: Callable[..., Endpoint]  # The class that serves it in the ingress.
    parts: dict[str, Any]  # That class's arguments.

    @property
    def deployments(self) -> tuple[str, ...]:
        """In the ingress. Serve renames them if an application has two servers as children."""
        groups = (part if isinstance(part, list) else [part] for part in self.parts.values())
        handles = (each for group in groups for each in group if isinstance(each, DeploymentHandle))
        return tuple(handle.deployment_name for handle in handles)
