"""The HTTP routes."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException

from deployments.config import EndpointConfig, ServerConfig
from deployments.endpoint import Endpoint
from deployments.responses import ChunkStream, error_response, json_response, read_json
from operators.errors import GenerationError, InvalidRequestError, unknown_name

_COMPONENTS = "#/components/schemas/{model}"


def build_routes(config: ServerConfig, endpoints: Mapping[str, Endpoint]) -> FastAPI:
    app = FastAPI(title="tokenloom", version="2", redoc_url=None)
    for error in (InvalidRequestError, GenerationError, HTTPException, Exception):
        app.add_exception_handler(error, error_response)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    @app.get("/v2")
    async def greeting() -> str:
        return "This is the tokenloom server."

    @app.get("/config")
    async def server_config() -> Response:
        return json_response(config)

    @app.get("/v2/health/live")
    async def live() -> Response:
        return await _readiness([])

    @app.get("/v2/health/ready")
    async def ready() -> Response:
        """200 only when every endpoint can answer."""
        return await _readiness(endpoints.values())

    components: dict[str, Any] = {}
    for endpoint in config.endpoints:
        routes = _endpoint_routes(endpoint, endpoints[str(endpoint.name)], components)
        app.include_router(routes)
    spec = app.openapi()
    spec.setdefault("components", {}).setdefault("schemas", {}).update(components)

    async def not_found(request: Request, _: Exception) -> Response:
        message = unknown_name("route", request.url.path, spec["paths"])
        return await error_response(request, HTTPException(404, message))

    app.add_exception_handler(404, not_found)
    return app


def _endpoint_routes(
    config: EndpointConfig, endpoint: Endpoint, components: dict[str, Any]
) -> APIRouter:
    routes = APIRouter(prefix=config.base_path, tags=[str(config.name)])

    # The endpoint checks the body itself, so that handles and HTTP give the same errors.
    schema: dict[str, Any] = {}
    if endpoint.input_schema:
        schema = endpoint.input_schema.model_json_schema(ref_template=_COMPONENTS)
        components |= schema.pop("$defs", {})
    body_spec = {"required": True, "content": {"application/json": {"schema": schema}}}

    @routes.post(
        "/infer", response_model=endpoint.output_schema, openapi_extra={"requestBody": body_spec}
    )
    async def infer(request: Request) -> Response:
        """With `"streaming": true`, the reply is one such object a line."""
        body = await read_json(request)
        if not (isinstance(body, dict) and body.get("streaming") is True):
            return json_response(await endpoint.infer(body))
        groups = endpoint.stream(body)
        await anext(groups)  # A bad request fails here, before the status goes out.
        return ChunkStream(groups)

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


async def _readiness(endpoints: Iterable[Endpoint]) -> Response:
    for endpoint in endpoints:
        if not await endpoint.ready():
            return json_response({"status": "NOT_READY"}, 503)
    return json_response({"status": "OK"})
