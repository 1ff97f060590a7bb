"""The HTTP routes."""

from collections.abc import Iterable, Mapping

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from deployments.config import EndpointConfig, ServerConfig
from deployments.deepsparse.session_routes import session_routes
from deployments.endpoints.base import Endpoint
from deployments.endpoints.generation import ChatEndpoint
from deployments.http.guard import Guard
from deployments.http.openapi import Spec, json_schema, request_body
from deployments.http.responses import (
    UPLOAD_FIELD,
    ChunkStream,
    error_response,
    json_response,
    read_json,
    read_uploads,
)
from deployments.openai.catalog import Catalog
from deployments.openai.routes import openai_routes
from deployments.playground.routes import playground_routes
from operators.errors import GenerationError, InvalidRequestError, unknown_name
from scheduler.session_store import StoreError

_HEALTH = ("/health", "/ping", "/v2/health/live", "/v2/health/ready")
_FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
_UPLOAD = {"type": "object", "properties": {UPLOAD_FIELD: _FILES}, "required": [UPLOAD_FIELD]}


def build_routes(config: ServerConfig, endpoints: Mapping[str, Endpoint]) -> FastAPI:
    app = FastAPI(title="tokenloom", version="2", redoc_url=None)
    expected = (InvalidRequestError, GenerationError, StoreError, HTTPException, ClientDisconnect)
    for error in (*expected, Exception):
        app.add_exception_handler(error, error_response)

    playground = playground_routes()
    app.include_router(playground)
    open_paths = {*_HEALTH, *(getattr(route, "path", "") for route in playground.routes)}
    open_paths |= {f"{endpoint.base_path}/ready" for endpoint in config.endpoints}
    app.add_middleware(Guard, config=config, open_paths=open_paths)

    @app.get("/v2")
    async def greeting() -> str:
        return "This is the tokenloom server."

    @app.get("/config")
    async def server_config() -> Response:
        return json_response(config)

    @app.get("/v2/health/live")
    async def live() -> Response:
        return await _readiness([])

    @app.get("/health")
    @app.get("/v2/health/ready")
    async def ready() -> Response:
        """200 only when every endpoint can answer."""
        return await _readiness(endpoints.values())

    if config.integration == "sagemaker":
        app.add_api_route("/ping", ready, name="ping")
        if len(endpoints) == 1:  # The only route that SageMaker itself calls.
            (only,) = endpoints.values()

            @app.post("/invocations")
            async def invocations(request: Request) -> Response:
                return await _answer(only, request)

    spec, catalog = Spec(), Catalog(config, endpoints)
    app.include_router(openai_routes(catalog, spec))
    for endpoint in config.endpoints:
        name = str(endpoint.name)
        app.include_router(_endpoint_routes(endpoint, endpoints[name], spec))
        if name in catalog.generators:
            # Some clients name no model to the tokenizer routes, and can be given this base URL.
            own = openai_routes(catalog, spec, default=name)
            app.include_router(own, prefix=endpoint.base_path, include_in_schema=False)
    paths = spec.finish(app)["paths"]

    async def not_found(request: Request, error: Exception) -> Response:
        if "endpoint" not in request.scope:  # No route matched, so none has said what is missing.
            error = HTTPException(404, unknown_name("route", request.url.path, paths))
        return await error_response(request, error)

    app.add_exception_handler(404, not_found)
    return app


def _endpoint_routes(config: EndpointConfig, endpoint: Endpoint, spec: Spec) -> APIRouter:
    routes = APIRouter(prefix=config.base_path, tags=[str(config.name)])

    reply = endpoint.output_schema if json_schema(endpoint.output_schema) else None

    @routes.post(
        "/infer", response_model=reply, openapi_extra=spec.json_body(endpoint.input_schema)
    )
    async def infer(request: Request) -> Response:
        """With `"streaming": true`, the reply is one such object a line."""
        return await _answer(endpoint, request)

    if from_files := getattr(endpoint.input_schema, "from_files", None):
        upload = request_body("multipart/form-data", _UPLOAD)

        @routes.post("/infer/from_files", response_model=reply, openapi_extra=upload)
        async def infer_from_files(request: Request) -> Response:
            return json_response(await endpoint.infer(await read_uploads(request, from_files)))

    if isinstance(endpoint, ChatEndpoint):
        routes.include_router(session_routes(endpoint))

    @routes.get("")
    async def metadata() -> Response:
        named = {"name": config.name, "task": config.task, "model": config.model}
        return json_response(named | endpoint.metadata())

    @routes.get("/ready")
    async def ready() -> Response:
        return await _readiness([endpoint])

    @routes.get("/stats")
    async def stats() -> Response:
        return json_response(await endpoint.stats())

    return routes


async def _answer(endpoint: Endpoint, request: Request) -> Response:
    body = await read_json(request)
    if not (isinstance(body, dict) and body.get("streaming") is True):
        return json_response(await endpoint.infer(body))
    groups = endpoint.stream(body)
    await anext(groups)  # A bad request fails here, before the status goes out.
    return ChunkStream(groups)


async def _readiness(endpoints: Iterable[Endpoint]) -> Response:
    for endpoint in endpoints:
        if not await endpoint.ready():
            return json_response({"status": "NOT_READY"}, 503)
    return json_response({"status": "OK"})
