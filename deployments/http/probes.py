"""The other names and methods by which load balancers and uptime checkers ask for health."""

from collections.abc import Awaitable, Callable, Iterable

from fastapi import APIRouter, Response

LIVE_PATHS = ("/v2/health/live", "/livez")
READY_PATHS = ("/health", "/v2/health/ready", "/healthz", "/readyz", "/ping")
Probe = Callable[[], Awaitable[Response]]


def probe_routes(live: Probe, ready: Probe) -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    add_probe(routes, LIVE_PATHS, live)
    add_probe(routes, READY_PATHS, ready)
    routes.add_api_route("/", ready, methods=["OPTIONS"])  # HAProxy's default check.
    routes.add_api_route("/ping", ready, methods=["POST"])  # SageMaker may send that.
    return routes


def add_probe(routes: APIRouter, paths: Iterable[str], probe: Probe) -> None:
    for path in spellings(paths):
        routes.add_api_route(
            path, probe, methods=["GET", "HEAD", "OPTIONS"], include_in_schema=False
        )


def spellings(paths: Iterable[str]) -> list[str]:
    """With a last slash too, since a checker would count a redirect as healthy, or as down."""
    return [path + slash for path in paths for slash in ("", "/")]
