"""`/v1/messages` and its `count_tokens`."""

from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from deployments.anthropic.reply import to_objects
from deployments.anthropic.request import own_name, to_request
from deployments.anthropic.schemas import CountBody, MessagesBody
from deployments.endpoints.admission import check_body
from deployments.endpoints.generation import GenerationEndpoint
from deployments.http.openapi import OpenApiSpec
from deployments.http.responses import ChunkStream, json_response, read_json
from operators.errors import FieldError
from operators.generation.text.chat_template import Conversation
from operators.validation import parse

# Gives the endpoint that a request's `model` means, and that model's name for the reply.
FindModel = Callable[[str | None], tuple[str, GenerationEndpoint]]


def anthropic_routes(find: FindModel, spec: OpenApiSpec) -> APIRouter:
    routes = APIRouter(tags=["Anthropic"])

    @routes.post("/v1/messages", openapi_extra=spec.json_body(MessagesBody))
    async def messages(request: Request) -> Response:
        check_body(fields := await read_json(request))
        body = parse(MessagesBody, fields)
        model, endpoint = find(body.model)
        groups = to_objects(body, model, endpoint.generate(to_request(body)))
        try:
            await anext(groups)  # A bad request fails here, before the status goes out.
        except FieldError as error:
            raise type(error)(own_name(body, error.field), error.problem) from None
        if body.stream:
            return ChunkStream(groups, prefix=b"data: ", named=True)
        [[whole]] = [group async for group in groups]
        return json_response(whole)

    @routes.post("/v1/messages/count_tokens", openapi_extra=spec.json_body(CountBody))
    async def count_tokens(request: Request) -> Response:
        check_body(fields := await read_json(request))
        body = parse(CountBody, fields)
        _, endpoint = find(body.model)
        [conversation] = to_request(body).prompts
        assert isinstance(conversation, Conversation)
        return json_response({"input_tokens": len(await endpoint.encode(conversation))})

    return routes
