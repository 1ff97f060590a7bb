"""Keeps a stream's client from giving up while the model is loaded for its request."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from starlette.responses import Response

from deployments.endpoints.base import ChunkGroups, Endpoint
from deployments.http import responses
from deployments.http.errors import report
from deployments.http.responses import ChunkStream


class StreamFormat(NamedTuple):
    """An API's `ChunkStream`, as far as it can be known before the request is accepted."""

    prefix: bytes = b""
    closing: bytes = b""
    named: bool = False
    keep_alive: Callable[[], Sequence[Any]] = tuple
    failure: Callable[[Exception], Any] = lambda error: report(error)[1]


async def while_loading(
    endpoint: Endpoint, reply: Coroutine[Any, Any, Response], stream: StreamFormat | None
) -> Response:
    """Awaits `reply`. But a stream's status goes out early if the model takes long to load.

    A refusal then ends the stream, as a later error would.
    """
    if not stream or endpoint.admission.has_model:
        return await reply
    task = asyncio.create_task(reply)
    try:
        await asyncio.wait([task], timeout=responses.KEEP_ALIVE_SECONDS)
    except asyncio.CancelledError:
        await _abandon(task)
        raise
    if task.done():
        return task.result()

    def keep_alive() -> Sequence[Any]:
        accepted = _accepted(task)
        return accepted.keep_alive() if accepted else stream.keep_alive()

    async def groups() -> ChunkGroups:
        try:
            yield []
            yield keep_alive()
            await asyncio.wait([task])
            if not (accepted := _accepted(task)):
                error = task.exception()
                assert isinstance(error, Exception)
                yield [stream.failure(error)]
                return
            async for group in accepted.groups:
                yield group
        finally:
            await _abandon(task)

    await anext(begun := groups())  # Closing a generator runs its `finally` only once it has begun.
    return ChunkStream(
        begun, stream.prefix, stream.closing, named=stream.named, keep_alive=keep_alive
    )


def _accepted(task: asyncio.Task[Response]) -> ChunkStream | None:
    has_result = task.done() and not task.cancelled() and not task.exception()
    return reply if has_result and isinstance(reply := task.result(), ChunkStream) else None


async def _abandon(task: asyncio.Task[Response]) -> None:
    task.cancel()
    if accepted := _accepted(task):
        await accepted.groups.aclose()
