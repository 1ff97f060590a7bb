"""Keeps a record of every request, over HTTP or through a handle, and publishes it at the end."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers, MutableHeaders
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.endpoints.on_demand import holding_models
from deployments.http.errors import note_failure
from deployments.monitoring.publisher import Publisher
from deployments.monitoring.records import CLIENT_LEFT, RequestRecord, begin_record

GENERATION_HEADER = "X-Generation-ID"


@contextmanager
def recording(
    publisher: Publisher, method: str, path: str, *, routine: bool = False
) -> Iterator[RequestRecord]:
    """A `routine` request, such as a probe, is published only if it fails."""
    record = begin_record(method, path)
    try:
        with holding_models():
            yield record
    except BaseException as error:
        if record.status < 400 and isinstance(error, Exception):
            note_failure(record, error)
        elif record.status < 400:
            record.status = CLIENT_LEFT
        raise
    finally:
        record.ended = time.monotonic()
        if not routine or record.status >= 400:
            publisher.publish(record)


@contextmanager
def recording_call(publisher: Publisher, method: str) -> Iterator[None]:
    with recording(publisher, "HANDLE", method) as record:
        record.route = method
        yield


class RecordingMiddleware:
    def __init__(self, app: ASGIApp, publisher: Publisher, routine_paths: Collection[str]) -> None:
        self._app, self._publisher, self._routine_paths = app, publisher, routine_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            return await self._record(scope, receive, send)

        async def receive_and_flush() -> Message:
            if (message := await receive())["type"] == "lifespan.shutdown":
                await self._publisher.flush()
            return message

        return await self._app(scope, receive_and_flush, send)

    async def _record(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path = scope["method"], get_route_path(scope)
        last: Message = {}
        routine = method == "OPTIONS" or path in self._routine_paths

        async def watched_send(message: Message) -> None:
            nonlocal last
            if (last := message)["type"] == "http.response.start":
                record.sent_status = message["status"]
                record.status = record.status if record.error else message["status"]
                if record.generation_id:
                    MutableHeaders(scope=message)[GENERATION_HEADER] = record.generation_id
            await send(message)

        with recording(self._publisher, method, path, routine=routine) as record:
            wanted = self._publisher.wanted_headers
            record.headers = {k: v for k, v in Headers(scope=scope).items() if k in wanted}
            try:
                await self._app(scope, receive, watched_send)
            finally:
                record.route = getattr(scope.get("route"), "path", None)
            is_whole = last.get("type") != "http.response.start" and not last.get("more_body")
            if not is_whole and record.status < 400:  # A stream stops quietly if its client leaves.
                record.status = CLIENT_LEFT
