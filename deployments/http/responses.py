"""JSON in and out of HTTP: bodies, replies, streams and errors."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Any

import numpy as np
import orjson
from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from deployments.bodies.json_bodies import check_parse_time, parse_json
from deployments.endpoints.base import ChunkGroups
from deployments.endpoints.large_bodies import note_size
from deployments.http.errors import report, report_as_anthropic
from operators.interface.errors import OverloadedError

# Proxies and clients drop a stream that is silent for long, as in a queue or a long prefill.
KEEP_ALIVE_SECONDS = 5.0
_PIECE_VALUES = 100_000  # About a megabyte of JSON.


async def read_json(request: Request) -> Any:
    check_parse_time(raw := await request.body())
    note_size(len(raw))
    return parse_json(raw)


def json_response(content: object, status: int = 200) -> Response:
    large: list[Any] = []

    def set_large_aside(value: object) -> object:
        if isinstance(value, np.ndarray) and value.size > _PIECE_VALUES:
            large.append(value)
            return orjson.Fragment(b"\0")  # JSON never holds this byte.
        if isinstance(value, np.ndarray | np.generic):
            return orjson.Fragment(_encode(value))
        return _encode_other(value)

    encoded = orjson.dumps(_plain(content), set_large_aside, orjson.OPT_NON_STR_KEYS)
    if large:
        pieces = _with_arrays(encoded.split(b"\0"), large)
        return StreamingResponse(pieces, status, media_type="application/json")
    return Response(encoded, status, media_type="application/json")


async def _with_arrays(around: list[bytes], arrays: list[Any]) -> AsyncIterator[bytes]:
    """A few rows at a time, since encoding or sending all at once would pause every stream."""
    for before, array in zip(around, arrays, strict=False):
        rows = max(1, _PIECE_VALUES * len(array) // array.size)
        for start in range(0, len(array), rows):
            yield (b"," if start else before + b"[") + _encode(array[start : start + rows])[1:-1]
            await asyncio.sleep(0.005)  # Serve merges the pieces that wait.
        yield b"]"
    yield around[-1]


async def error_response(request: Request, error: Exception) -> Response:
    is_anthropic = "anthropic-version" in request.headers or "/v1/messages" in request.scope["path"]
    status, body = report_as_anthropic(error) if is_anthropic else report(error)
    response = json_response(body, status)
    response.headers.update(getattr(error, "headers", None) or {})
    if isinstance(error, OverloadedError):
        response.headers["Retry-After"] = str(error.retry_after)
    return response


class ChunkStream(StreamingResponse):
    """Each chunk is JSON and two newlines: DeepSparse's format, or with a prefix SSE's.

    With `named`, a chunk's `type` is also the name of its event. A silent stream gets the chunks
    of `keep_alive`, since clients' idle timers count only events. Without it, it gets empty lines.
    """

    def __init__(
        self,
        groups: ChunkGroups,
        prefix: bytes = b"",
        closing: bytes = b"",
        *,
        named: bool = False,
        keep_alive: Callable[[], Sequence[Any]] = tuple,
    ) -> None:
        self.groups, self.keep_alive = groups, keep_alive
        self._prefix, self._closing, self._named = prefix, closing, named
        super().__init__(
            self._writes(), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # However the response ends, the request must end with it, not at a later collection.
        async with aclosing(self.groups):
            await super().__call__(scope, receive, send)

    async def stream_response(self, send: Send) -> None:
        sending, last_sent = asyncio.Lock(), time.monotonic()

        async def send_in_order(message: Message) -> None:
            nonlocal last_sent
            async with sending:
                await send(message)
                last_sent = time.monotonic()

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                is_silent = time.monotonic() - last_sent >= KEEP_ALIVE_SECONDS
                if is_silent and not sending.locked():
                    body = self._framed(self.keep_alive()) or b"\n\n"
                    with suppress(OSError):  # The client has left, which ends the stream anyway.
                        await send_in_order(
                            {"type": "http.response.body", "body": body, "more_body": True}
                        )

        keeper = asyncio.create_task(keep_alive())
        try:
            await super().stream_response(send_in_order)
        finally:
            keeper.cancel()

    async def _writes(self) -> AsyncIterator[bytes]:
        try:
            async for group in self.groups:
                yield self._framed(group)
        except Exception as error:  # The status has gone out, so the last chunk carries the error.
            yield self._prefix + _encode_chunk(report(error)[1])
        if self._closing:
            yield self._closing

    def _framed(self, chunks: Sequence[Any]) -> bytes:
        def framed(chunk: Any) -> bytes:
            name = b"event: %s\n" % chunk["type"].encode() if self._named else b""
            return name + self._prefix + _encode_chunk(chunk)

        return b"".join(map(framed, chunks))


def _encode_chunk(content: object) -> bytes:
    encoded = _encode(content)
    # JSON allows these raw, but Python clients split lines at them.
    for separator in "\x85\u2028\u2029":
        encoded = encoded.replace(separator.encode(), rb"\u%04x" % ord(separator))
    return encoded + b"\n\n"


def _encode(content: object) -> bytes:
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
    return orjson.dumps(_plain(content), default=_encode_other, option=options)


def _plain(content: object) -> object:
    return content.model_dump() if isinstance(content, BaseModel) else content


def _encode_other(value: object) -> object:
    if isinstance(value, BaseModel):  # Within a list or dict that a user's graph returned.
        return value.model_dump()
    return value.tolist() if isinstance(value, np.ndarray) else to_jsonable_python(value)
