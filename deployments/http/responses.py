"""JSON in and out of HTTP: bodies, replies, streams and errors."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import numpy as np
import orjson
from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from deployments.endpoints.base import ChunkGroups
from deployments.endpoints.large_bodies import note_size
from deployments.http.errors import report, report_as_anthropic
from deployments.json_bodies import check_parse_time, parse_json
from operators.errors import OverloadedError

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

    With `named`, a chunk's `type` is also the name of its event.
    """

    def __init__(
        self, groups: ChunkGroups, prefix: bytes = b"", closing: bytes = b"", *, named: bool = False
    ) -> None:
        writes = _writes(groups, prefix, closing, named)
        super().__init__(
            writes, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
        )
        self._groups = groups

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # However the response ends, the request must end with it, not at a later collection.
        async with aclosing(self._groups):
            await super().__call__(scope, receive, send)


async def _writes(
    groups: ChunkGroups, prefix: bytes, closing: bytes, named: bool
) -> AsyncIterator[bytes]:
    def framed(chunk: Any) -> bytes:
        name = b"event: %s\n" % chunk["type"].encode() if named else b""
        return name + prefix + _encode_chunk(chunk)

    try:
        async for group in groups:
            yield b"".join(map(framed, group))
    except Exception as error:  # The status has gone out, so the last chunk carries the error.
        yield prefix + _encode_chunk(report(error)[1])
    if closing:
        yield closing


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
