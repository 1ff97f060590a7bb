"""OpenAI's routes, and the tokenizer routes that evaluation tools look for beside them."""

from typing import Any

from fastapi import APIRouter, Request, Response

from deployments.endpoints.admission import check_text
from deployments.endpoints.generation import GenerationEndpoint
from deployments.http.openapi import Spec
from deployments.http.responses import json_response, read_json
from deployments.openai.catalog import Catalog
from deployments.openai.chat import complete_chat
from deployments.openai.completions import complete
from deployments.openai.embeddings import embed
from deployments.openai.schemas import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    EmbeddingBody,
    TokenizeBody,
)
from deployments.openai.tools import describes_tools, template_messages
from operators.errors import FieldError
from operators.generation.text.chat_template import Conversation
from operators.generation.text.tokenizer import BareText, Encodable
from operators.validation import parse


def openai_routes(catalog: Catalog, spec: Spec, default: str | None = None) -> APIRouter:
    """`default` is the generation endpoint for requests that name no model."""
    routes = APIRouter(tags=["OpenAI"])

    def generator(model: str | None) -> tuple[str, GenerationEndpoint]:
        name = catalog.find(model or default, catalog.generators)
        return model or name, catalog.generators[name]

    @routes.post("/v1/completions", openapi_extra=spec.json_body(CompletionBody))
    async def completions(request: Request) -> Response:
        body = parse(CompletionBody, await read_json(request))
        return await complete(body, *generator(body.model))

    @routes.post("/v1/chat/completions", openapi_extra=spec.json_body(ChatBody))
    async def chat_completions(request: Request) -> Response:
        body = parse(ChatBody, await read_json(request))
        return await complete_chat(body, *generator(body.model))

    @routes.post("/v1/embeddings", openapi_extra=spec.json_body(EmbeddingBody))
    async def embeddings(request: Request) -> Response:
        body = parse(EmbeddingBody, await read_json(request))
        name = catalog.find(body.model, catalog.embedders)
        return await embed(body, body.model or name, catalog.embedders[name])

    @routes.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": catalog.cards()}

    @routes.get("/v1/models/{model:path}")
    async def model_card(model: str) -> dict[str, Any]:
        return catalog.card(model)

    @routes.post("/tokenize", openapi_extra=spec.json_body(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        body = parse(TokenizeBody, await read_json(request))
        check_text("prompt", len(await request.body()))
        _, endpoint = generator(body.model)
        tokens = await endpoint.encode(_encodable(body, endpoint))
        return json_response(
            {"tokens": tokens, "count": len(tokens), "max_model_len": endpoint.window}
        )

    @routes.post("/detokenize", openapi_extra=spec.json_body(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        body = parse(DetokenizeBody, await read_json(request))
        return json_response({"prompt": await generator(body.model)[1].decode(body.tokens)})

    @routes.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Response:
        return json_response(generator(model)[1].tokenizer_info)

    return routes


def _encodable(body: TokenizeBody, endpoint: GenerationEndpoint) -> Encodable:
    if body.messages and body.prompt is None:
        knows_tools = describes_tools(endpoint.tokenizer_info["chat_template"])
        return Conversation(template_messages(body.messages, knows_tools))
    if body.messages or body.prompt is None:
        raise FieldError("prompt", "give either it or messages")
    return body.prompt if body.add_special_tokens else BareText(body.prompt)
