"""What tokenloom needs of a running Ray Serve that has no public name."""

import asyncio
import logging
import pickle
import uuid
from collections.abc import AsyncGenerator
from functools import lru_cache
from typing import Any

import ray
from ray._private.worker import global_worker
from ray.exceptions import RayActorError
from ray.serve._private.common import RequestMetadata
from ray.serve._private.constants import SERVE_LOGGER_NAME, SERVE_NAMESPACE
from ray.serve.context import _get_global_client


def serve_details() -> dict[str, Any]:
    """What Serve's REST API would give. It blocks."""
    client = _get_global_client()
    assert client
    return dict(client.get_serve_details())


def is_being_stopped() -> bool:
    """Serve tells a replica only after its last request has ended."""
    return bool(global_worker.actors[global_worker.actor_id]._replica_impl._shutting_down)


def hide_drain_messages() -> None:
    """Serve logs a line each second while a stopped replica has a request, which may be an hour."""
    logger = logging.getLogger(SERVE_LOGGER_NAME)
    logger.addFilter(lambda record: not str(record.msg).startswith("Waiting for an additional"))


async def call_replica(name: str, method: str, *args: object) -> Any:
    """Unlike a handle, it reaches one chosen replica, even one that is starting or stopping."""
    actor = await asyncio.to_thread(_actor, name)
    answer = actor.handle_request.remote(_request(method, is_streaming=False), *args)
    try:
        return await answer
    except asyncio.CancelledError:
        ray.cancel(answer)
        raise


async def stream_from_replica(name: str, method: str, *args: object) -> AsyncGenerator[Any, None]:
    actor = await asyncio.to_thread(_actor, name)
    generate = actor.handle_request_streaming.options(num_returns="streaming")
    items = generate.remote(_request(method, is_streaming=True), *args)
    try:
        async for item in items:
            yield await item
    finally:
        ray.cancel(items)


@lru_cache(maxsize=256)
def _actor(name: str) -> Any:
    try:
        return ray.get_actor(name, namespace=SERVE_NAMESPACE)
    except ValueError:
        raise RayActorError(error_msg=f"{name} has ended") from None


def _request(method: str, *, is_streaming: bool) -> bytes:
    request_id = uuid.uuid4().hex
    return pickle.dumps(RequestMetadata(request_id, request_id, method, is_streaming=is_streaming))


def pickle_without_pinning(reference: ray.ObjectRef[Any]) -> bytes:
    """Ray cannot follow a pickled reference, and would otherwise keep its object for ever."""
    pickled: bytes = ray.cloudpickle.dumps(reference)
    ray.get_runtime_context().worker.core_worker.remove_object_ref_reference(reference)
    return pickled
