"""Serves the playground's page at `/`, and its other files under `/playground/`."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

_STATIC = Path(__file__).with_name("static")
# Not left to the system's table, which may give scripts a type that browsers refuse.
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # After an upgrade, old scripts must not meet new ones.
}


def playground_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    for file in _STATIC.iterdir():
        if file.suffix in _MEDIA_TYPES:
            path = "/" if file.name == "index.html" else f"/playground/{file.name}"
            routes.add_api_route(path, _sender(file))
    return routes


def _sender(file: Path) -> Callable[[], Awaitable[Response]]:
    async def send() -> Response:
        return FileResponse(file, headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

    return send
