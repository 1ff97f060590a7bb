"""Keeps a record of every HTTP request."""

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.records import begin_record

GENERATION_HEADER = "X-Generation-ID"


class RecordingMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record = begin_record()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start" and record.generation_id:
                MutableHeaders(scope=message)[GENERATION_HEADER] = record.generation_id
            await send(message)

        return await self._app(scope, receive, send_with_id)
