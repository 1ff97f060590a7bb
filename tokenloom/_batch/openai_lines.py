"""OpenAI's batch lines. Their bodies go through the adapters of the server's routes."""

import copy
import json
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from pydantic import BaseModel
from starlette.responses import Response

from deployments.http.errors import describe
from deployments.http.media import replace_media
from deployments.openai.chat import complete_chat
from deployments.openai.completions import complete
from deployments.openai.embeddings import EmbeddingBody, embed
from deployments.openai.rerank import RerankBody, rerank
from deployments.openai.responses.create import conversation_of, create_response
from deployments.openai.responses.records import Records
from deployments.openai.responses.request import in_own_terms
from deployments.openai.responses.schemas import ResponseBody
from deployments.openai.schemas import ChatBody, CompletionBody
from operators.interface.errors import FieldError, InvalidRequestError, unknown_name
from operators.interface.validation import parse
from tokenloom._batch.endpoint import LocalEndpoint, LocalTask
from tokenloom._batch.input_file import Line
from tokenloom._batch.rows import Json


class _Route(NamedTuple):
    task: str
    schema: type[BaseModel]
    adapter: Callable[[Any, str, Any], Awaitable[Response]]


async def _respond(body: ResponseBody, model: str, endpoint: Any) -> Response:
    """Nothing is stored, since nothing could retrieve it."""
    if body.truncation == "auto":
        raise FieldError("truncation", "'auto' needs a server; use truncate_prompt_tokens")
    body = body.model_copy(update={"store": False})
    try:
        items = await conversation_of(body, endpoint, Records(()))
        return await create_response(body, model, endpoint, items)
    except FieldError as error:
        raise in_own_terms(error, body) from None


_ROUTES = {
    "/v1/chat/completions": _Route("text_generation", ChatBody, complete_chat),
    "/v1/completions": _Route("text_generation", CompletionBody, complete),
    "/v1/responses": _Route("text_generation", ResponseBody, _respond),
    "/v1/embeddings": _Route("embeddings", EmbeddingBody, embed),
    "/v1/rerank": _Route("rerank", RerankBody, rerank),
}


def task_for(line: Line) -> str:
    try:
        return _route(line.fields).task
    except FieldError:  # The line will get this as its error.
        return "text_generation"


async def answer_line(line: Line, model: str, endpoint: LocalEndpoint | LocalTask) -> Json:
    """The line's `response` and `error`."""
    try:
        status, body = 200, await _reply(line, model, endpoint)
    except Exception as error:  # As on a server, whatever fails is this request's error.
        endpoint.check_running()
        status, body = describe(error)
    response = {"status_code": status, "request_id": uuid.uuid4().hex, "body": body}
    if status == 200:
        return {"response": response, "error": None}
    details = body["error"]
    summary = {"code": details["code"] or details["type"], "message": details["message"]}
    return {"response": response, "error": summary}


async def _reply(line: Line, model: str, endpoint: LocalEndpoint | LocalTask) -> Any:
    if line.problem:
        raise InvalidRequestError(f"line {line.number}: {line.problem}")
    route = _route(line.fields)
    if route.task != endpoint.task:
        raise FieldError(
            "url",
            f"needs a model for {route.task}, and the job's first line chose {endpoint.task}; "
            "put this line in another job",
        )
    fields = copy.deepcopy(line.fields["body"])  # A resumed job knows the line by its digest.
    if route.task == "text_generation":
        generator: Any = endpoint
        replace_media(fields, lambda _: (model, generator))
    body = parse(route.schema, fields)
    if getattr(body, "stream", False):
        raise FieldError("stream", "a batch line has one whole reply; leave it out")
    return json.loads(bytes((await route.adapter(body, model, endpoint)).body))


def _route(fields: Json) -> _Route:
    if str(fields.get("method") or "POST").upper() != "POST":
        raise FieldError("method", "must be POST")
    if not isinstance(body := fields["body"], dict):
        raise FieldError("body", "must be an object")
    if (url := fields.get("url")) is None:
        if not body.keys() & {"messages", "prompt"}:
            raise FieldError("url", f"is missing; give one of: {', '.join(_ROUTES)}")
        url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    # Azure's files leave the version out.
    if found := _ROUTES.get(str(url)) or _ROUTES.get(f"/v1{url}"):
        return found
    raise FieldError("url", unknown_name("route", url, _ROUTES))
