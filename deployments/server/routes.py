"""Puts every API's routes, and the server's own, into one application."""

from collections.abc import Mapping
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse
from starlette.routing import get_route_path  # type: ignore[attr-defined]

from deployments.anthropic.routes import anthropic_routes
from deployments.config.server import ServerConfig
from deployments.deepsparse.routes import answer, endpoint_routes, readiness
from deployments.endpoints.base import Endpoint
from deployments.http.cors import OriginMiddleware
from deployments.http.guard import GuardMiddleware
from deployments.http.openapi import OpenApiSpec
from deployments.http.probes import LIVE_PATHS, READY_PATHS, probe_routes, spellings
from deployments.http.proxies import StreamMiddleware, slash_redirect
from deployments.http.recording import RecordingMiddleware
from deployments.http.responses import error_response, json_response
from deployments.monitoring.publisher import Publisher
from deployments.monitoring.scrape import CONTENT_TYPE, scrape
from deployments.openai.catalog import ModelCatalog
from deployments.openai.routes import openai_routes
from deployments.playground.routes import playground_routes
from deployments.ray_internals.proxy import MARKER_ROUTE
from operators.interface.errors import GenerationError, InvalidRequestError, unknown_option
from scheduler.router.session_store import StoreError


def build_routes(config: ServerConfig, endpoints: Mapping[str, Endpoint]) -> FastAPI:
    app = FastAPI(
        title="tokenloom",
        version="2",
        docs_url=None,
        redoc_url=None,
        # Absolute URLs would be wrong behind a proxy.
        redirect_slashes=False,
        root_path_in_servers=False,
        servers=[{"url": "."}],
    )
    expected = (InvalidRequestError, GenerationError, StoreError, HTTPException, ClientDisconnect)
    for error in expected:
        app.add_exception_handler(error, error_response)

    playground = playground_routes()
    app.include_router(playground)
    bases = [endpoint.base_path for endpoint in config.endpoints]
    probes = spellings([*LIVE_PATHS, *READY_PATHS, *(f"{base}/ready" for base in bases)])
    open_paths = {"", *probes, *(getattr(route, "path", "") for route in playground.routes)}
    polled = {*open_paths, "/metrics", *(f"{base}/stats" for base in bases)}
    app.add_middleware(GuardMiddleware, config=config, open_paths=open_paths)
    # Each wraps those before it. So even a 500 gets CORS headers, and is recorded.
    app.add_middleware(ServerErrorMiddleware, handler=error_response)
    app.add_middleware(OriginMiddleware, origins=config.cors_origins)
    app.add_middleware(StreamMiddleware)
    app.add_middleware(RecordingMiddleware, publisher=Publisher(config), routine_paths=polled)

    @app.get("/v2")
    async def greeting() -> str:
        return "This is the tokenloom server."

    installed = {"version": version("tokenloom")}

    @app.get(MARKER_ROUTE, include_in_schema=False)
    @app.get("/version")
    async def server_version() -> dict[str, str]:
        return installed

    @app.get("/config")
    async def server_config() -> Response:
        return json_response(config)

    @app.get("/v2/health/live")
    async def live() -> Response:
        return await readiness([])

    @app.get("/health")
    @app.get("/v2/health/ready")
    async def ready() -> Response:
        """200 only when every endpoint can answer."""
        return await readiness(endpoints.values())

    app.include_router(probe_routes(live, ready))

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Of all replicas, for Prometheus."""
        page = await scrape({name: await each.ready() for name, each in endpoints.items()})
        return Response(page, media_type=CONTENT_TYPE)

    catalog = ModelCatalog(config, endpoints)
    spec = OpenApiSpec(catalog.names_by_ability())
    if config.integration == "sagemaker":
        app.add_api_route("/ping", ready, name="ping")
        if len(endpoints) == 1:  # The only route that SageMaker itself calls.
            (only,) = endpoints.values()

            @app.post("/invocations", openapi_extra=spec.json_body(only.input_schema))
            async def invocations(request: Request) -> Response:
                return await answer(only, request)

    app.include_router(openai_routes(catalog, spec))
    app.include_router(anthropic_routes(catalog.generator, spec))
    for endpoint in config.endpoints:
        name = str(endpoint.name)
        app.include_router(endpoint_routes(endpoint, endpoints[name], spec))
        if name in catalog.generators:
            # Some clients name no model to the tokenizer routes, and can be given this base URL.
            own = openai_routes(catalog, spec, default=name)
            app.include_router(own, prefix=endpoint.base_path, include_in_schema=False)
    paths = list(app.openapi()["paths"])
    spec.finish(app)

    async def not_found(request: Request, error: Exception) -> Response:
        if "endpoint" not in request.scope:  # No route matched, so none has said what is missing.
            if redirect := slash_redirect(request):
                return redirect
            error = HTTPException(
                404, unknown_option(get_route_path(request.scope), paths, "route")
            )
        return await error_response(request, error)

    app.add_exception_handler(404, not_found)
    return app
