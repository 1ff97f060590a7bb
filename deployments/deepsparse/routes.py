"""Each endpoint's routes in DeepSparse's API."""

import asyncio
import re
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

from fastapi import APIRouter, Request, Response
from starlette.datastructures import UploadFile

from deployments.bodies.json_bodies import Unparsed
from deployments.bodies.slow_work import LARGE_BYTES
from deployments.config.server import EndpointConfig
from deployments.endpoints.base import Endpoint
from deployments.endpoints.generation import ChatEndpoint, GenerationEndpoint
from deployments.endpoints.large_bodies import note_size
from deployments.http.loading import StreamFormat, while_loading
from deployments.http.openapi import OpenApiSpec, json_schema, request_body
from deployments.http.probes import add_probe
from deployments.http.responses import ChunkStream, json_response, read_json
from operators.interface.errors import FieldError, NotFoundError

_STREAMS = re.compile(rb'"streaming"\s*:\s*true')
_UPLOAD_FIELD = "request"
_FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
_UPLOAD = {"type": "object", "properties": {_UPLOAD_FIELD: _FILES}, "required": [_UPLOAD_FIELD]}


def endpoint_routes(config: EndpointConfig, endpoint: Endpoint, spec: OpenApiSpec) -> APIRouter:
    routes = APIRouter(prefix=config.base_path, tags=[str(config.name)])
    reply = endpoint.output_schema if json_schema(endpoint.output_schema) else None
    described = spec.json_body(endpoint.input_schema)

    @routes.post("/infer", response_model=reply, openapi_extra=described)
    async def infer(request: Request) -> Response:
        """With `"streaming": true`, the reply is a stream of such objects."""
        return await answer(endpoint, request)

    if from_files := getattr(endpoint.input_schema, "from_files", None):
        upload = request_body("multipart/form-data", _UPLOAD)

        @routes.post("/infer/from_files", response_model=reply, openapi_extra=upload)
        async def infer_from_files(request: Request) -> Response:
            return json_response(await endpoint.infer(await _read_uploads(request, from_files)))

    if isinstance(endpoint, ChatEndpoint):
        _add_session_routes(routes, endpoint)

    @routes.get("")
    async def metadata() -> Response:
        named = {"name": config.name, "task": config.task, "model": config.model}
        return json_response(named | await endpoint.metadata())

    @routes.get("/ready")
    async def ready() -> Response:
        return await readiness([endpoint])

    add_probe(routes, ["/ready"], ready)

    @routes.get("/stats")
    async def stats() -> Response:
        return json_response(await endpoint.stats())

    return routes


async def answer(endpoint: Endpoint, request: Request) -> Response:
    note_size(len(raw := await request.body()))
    is_large_task = len(raw) > LARGE_BYTES and not isinstance(endpoint, GenerationEndpoint)
    # Such a body may be an image with a list for each pixel, which would take long to parse here.
    body = Unparsed(raw) if is_large_task and not _STREAMS.search(raw) else await read_json(request)
    if not (isinstance(body, dict) and body.get("streaming") is True):
        return json_response(await endpoint.infer(body))
    return await while_loading(endpoint, _stream(endpoint, body), StreamFormat())


async def _stream(endpoint: Endpoint, body: Any) -> Response:
    groups = endpoint.stream(body)
    await anext(groups)  # A bad request fails here, before the status goes out.
    return ChunkStream(groups)


async def _read_uploads(request: Request, from_files: Callable[[list[BinaryIO]], Any]) -> Any:
    async with request.form() as form:
        parts = form.getlist(_UPLOAD_FIELD)
        files = [part.file for part in parts if isinstance(part, UploadFile)]
        if not files or len(files) < len(parts):
            raise FieldError(
                _UPLOAD_FIELD,
                "send each file as multipart/form-data under this name, "
                f"as with curl -F {_UPLOAD_FIELD}=@cat.jpg",
            )
        return await asyncio.to_thread(from_files, files)


async def readiness(endpoints: Iterable[Endpoint]) -> Response:
    if all([await endpoint.ready() for endpoint in endpoints]):
        response = json_response({"status": "OK"})
    else:
        response = json_response({"status": "NOT_READY"}, 503)
    response.headers["Cache-Control"] = "no-store"
    return response


def _add_session_routes(routes: APIRouter, endpoint: ChatEndpoint) -> None:
    @routes.get("/sessions")
    async def list_sessions() -> Response:
        """The live sessions, least recently used first."""
        return json_response({"sessions": await endpoint.list_sessions()})

    @routes.get("/sessions/{session_id:path}")
    async def get_session(session_id: str) -> Response:
        if (history := await endpoint.get_session(session_id)) is None:
            raise NotFoundError("session_id", f"there is no live session {session_id!r}")
        return json_response(history)

    @routes.delete("/sessions/{session_id:path}")
    async def delete_session(session_id: str) -> Response:
        if not await endpoint.delete_session(session_id):
            raise NotFoundError("session_id", f"there is no live session {session_id!r}")
        return json_response({"deleted": session_id})
