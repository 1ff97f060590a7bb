"""The routes of the Responses API."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from deployments.endpoints.admission import check_body
from deployments.http.bodies import FindModel, admit_and_parse
from deployments.http.errors import report
from deployments.http.loading import StreamFormat, while_loading
from deployments.http.media import replace_media
from deployments.http.openapi import OpenApiSpec
from deployments.http.responses import json_response, read_json
from deployments.openai.responses.create import conversation_of, create_response
from deployments.openai.responses.records import Records
from deployments.openai.responses.request import check_size, count_tokens, in_own_terms
from deployments.openai.responses.schemas import ResponseBody
from operators.interface.errors import FieldError, NotFoundError
from operators.interface.validation import parse


def _error_event(error: Exception) -> dict[str, Any]:
    """The API has the fields in the event itself, but its SDKs raise only for an `error`."""
    fields = report(error)[1]["error"]
    return {**fields, "type": "error", "sequence_number": 0, "error": fields}


# No event may come before `response.created`, so until then it is kept alive with empty lines.
_STREAM = StreamFormat(b"data: ", named=True, failure=_error_event)


class PageQuery(BaseModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def responses_routes(
    generator: FindModel,
    records: Records,
    spec: OpenApiSpec,
) -> APIRouter:
    routes = APIRouter(prefix="/v1/responses")

    @routes.post("", openapi_extra=spec.json_body(ResponseBody, "chat"))
    async def create(request: Request) -> Response:
        body = await _read(request, generator)
        model, endpoint = generator(body.model)

        async def reply() -> Response:
            try:
                items = await conversation_of(body, endpoint, records)
                return await create_response(body, model, endpoint, items)
            except FieldError as error:
                raise in_own_terms(error, body) from None

        return await while_loading(endpoint, reply(), _STREAM if body.stream else None)

    @routes.post("/input_tokens", openapi_extra=spec.json_body(ResponseBody, "chat"))
    async def input_tokens(request: Request) -> Response:
        body = await _read(request, generator)
        _, endpoint = generator(body.model)
        try:
            count = await count_tokens(
                body, await conversation_of(body, endpoint, records), endpoint
            )
        except FieldError as error:
            raise in_own_terms(error, body) from None
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    @routes.get("/{response_id}", openapi_extra=spec.needs("chat"))
    async def retrieve(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream", "").lower() == "true":
            raise FieldError("stream", "a stored response cannot be streamed again; leave it out")
        return json_response((await records.get(response_id)).response)

    @routes.delete("/{response_id}", openapi_extra=spec.needs("chat"))
    async def delete(response_id: str) -> Response:
        await records.delete(response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    @routes.get("/{response_id}/input_items", openapi_extra=spec.needs("chat"))
    async def input_items(response_id: str, request: Request) -> Response:
        """Takes `after`, `limit` and `order`."""
        query = parse(PageQuery, dict(request.query_params))
        items = (await records.get(response_id)).input[:: 1 if query.order == "asc" else -1]
        ids = [None, *(item["id"] for item in items)]
        if query.after not in ids:
            raise NotFoundError("after", "is not the id of one of this response's input items")
        rest = items[ids.index(query.after) :]
        page = rest[: query.limit]
        first, last = (page[0]["id"], page[-1]["id"]) if page else (None, None)
        paging = {"first_id": first, "last_id": last, "has_more": len(rest) > len(page)}
        return json_response({"object": "list", "data": page, **paging})

    return routes


async def _read(request: Request, find: FindModel) -> ResponseBody:
    if isinstance(fields := await read_json(request), dict):
        replace_media(fields, find)
        check_body(fields)
        check_size(*(fields.get(name) for name in ("input", "instructions", "tools", "text")))
    return await admit_and_parse(ResponseBody, fields, find)
