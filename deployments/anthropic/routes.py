"""`/v1/messages` and its `count_tokens`."""

from fastapi import APIRouter, Request, Response

from deployments.anthropic.reply import to_objects
from deployments.anthropic.request import own_name, to_request
from deployments.anthropic.schemas import CountBody, MessagesBody
from deployments.endpoints.generation import GenerationEndpoint
from deployments.endpoints.large_bodies import off_loop_if_large
from deployments.http.bodies import FindModel
from deployments.http.errors import report_as_anthropic
from deployments.http.loading import StreamFormat, while_loading
from deployments.http.media import read_chat
from deployments.http.openapi import OpenApiSpec
from deployments.http.responses import ChunkStream, json_response
from operators.generation.text.chat_template import Conversation
from operators.interface.errors import FieldError

_STREAM = StreamFormat(
    b"data: ",
    named=True,
    keep_alive=lambda: [{"type": "ping"}],
    failure=lambda error: report_as_anthropic(error)[1],
)


async def _reply(body: MessagesBody, model: str, endpoint: GenerationEndpoint) -> Response:
    events = endpoint.generate(await off_loop_if_large(to_request, body))
    groups = to_objects(body, model, events)
    try:
        await anext(groups)  # A bad request fails here, before the status goes out.
    except FieldError as error:
        raise error.renamed(own_name(body, error.field)) from None
    if body.stream:
        return ChunkStream(groups, _STREAM.prefix, named=True, keep_alive=_STREAM.keep_alive)
    [[whole]] = [group async for group in groups]
    return json_response(whole)


def anthropic_routes(find: FindModel, spec: OpenApiSpec) -> APIRouter:
    routes = APIRouter(tags=["Anthropic"])

    @routes.post("/v1/messages", openapi_extra=spec.json_body(MessagesBody, "chat"))
    async def messages(request: Request) -> Response:
        body = await read_chat(request, MessagesBody, find)
        model, endpoint = find(body.model)
        reply = _reply(body, model, endpoint)
        return await while_loading(endpoint, reply, _STREAM if body.stream else None)

    @routes.post("/v1/messages/count_tokens", openapi_extra=spec.json_body(CountBody, "chat"))
    async def count_tokens(request: Request) -> Response:
        body = await read_chat(request, CountBody, find)
        _, endpoint = find(body.model)
        [conversation] = (await off_loop_if_large(to_request, body)).prompts
        assert isinstance(conversation, Conversation)
        return json_response({"input_tokens": len(await endpoint.encode(conversation))})

    return routes
