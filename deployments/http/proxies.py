"""What lets streams and redirects pass through a reverse proxy on its default settings."""

import asyncio
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Proxies commonly drop a connection that is silent for 60 s, as a queued stream may be.
KEEP_ALIVE_SECONDS = 15.0
# Readers of SSE and of DeepSparse's format both skip empty lines.
_KEEP_ALIVE = {"type": "http.response.body", "body": b"\n\n", "more_body": True}


class StreamMiddleware:
    """Asks a proxy not to buffer a stream, and never leaves one silent for long."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keeper: asyncio.Task[None] | None = None
        last: Message = {}

        async def keep_alive() -> None:
            while (before := last)["type"] == "http.response.start" or last.get("more_body"):
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if last is before:
                    await send(dict(_KEEP_ALIVE))

        async def watched_send(message: Message) -> None:
            nonlocal keeper, last
            last = message
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if headers.get("content-type", "").startswith("text/event-stream"):
                    headers["X-Accel-Buffering"] = "no"
                    keeper = asyncio.create_task(keep_alive())
            await send(message)

        try:
            await self._app(scope, receive, watched_send)
        finally:
            if keeper:
                keeper.cancel()


def slash_redirect(request: Request) -> Response | None:
    """For a path that no route has: to the same without its last slash, or to the root with one.

    The location is relative, since a proxy may hide the host, the scheme and a path prefix.
    """
    path = get_route_path(request.scope)
    name = quote(request.scope["path"].removesuffix("/").rpartition("/")[2])
    if not name or (path and not path.endswith("/")):
        return None
    query = request.scope["query_string"].decode("latin-1")
    return RedirectResponse((f"../{name}" if path else f"./{name}/") + (query and f"?{query}"))
