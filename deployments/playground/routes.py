"""Serves the playground at `/`, the API docs at `/docs`, and their files under `/playground/`."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.openapi.docs import get_swagger_ui_oauth2_redirect_html
from fastapi.responses import FileResponse

_STATIC = Path(__file__).with_name("static")
_PAGES = {"index.html": "/", "docs.html": "/docs"}
_SWAGGER_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")
# Not left to the system's table, which may give scripts a type that browsers refuse.
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def playground_routes() -> APIRouter:
    routes, methods = APIRouter(include_in_schema=False), ["GET", "HEAD"]
    swagger = Path(str(files("fastapi_offline"))) / "static"
    served = {file.relative_to(_STATIC).as_posix(): file for file in _STATIC.rglob("*")}
    served |= {name: swagger / name for name in _SWAGGER_FILES}
    for name, file in served.items():
        if file.suffix in _MEDIA_TYPES:
            path = _PAGES.get(name, f"/playground/{name}")
            routes.add_api_route(path, _sender(file), methods=methods)
    routes.add_api_route(
        "/docs/oauth2-redirect", get_swagger_ui_oauth2_redirect_html, methods=methods
    )
    return routes


def _sender(file: Path) -> Callable[[], Awaitable[Response]]:
    headers = {
        "Content-Security-Policy": _POLICY,
        "X-Content-Type-Options": "nosniff",
        "X-DNS-Prefetch-Control": "off",  # A browser would look up the hosts of a reply's links.
        "Cache-Control": "no-cache",  # After an upgrade, old scripts must not meet new ones.
    }

    async def send() -> Response:
        return FileResponse(file, headers=headers, media_type=_MEDIA_TYPES[file.suffix])

    return send
