"""OpenAI's routes, and the tokenizer routes that evaluation tools look for beside them."""

from typing import Any

from fastapi import APIRouter, Request, Response

from deployments.endpoints.generation import GenerationEndpoint
from deployments.endpoints.large_bodies import off_loop_if_large
from deployments.http.bodies import read_body
from deployments.http.loading import while_loading
from deployments.http.media import read_chat
from deployments.http.openapi import OpenApiSpec
from deployments.http.responses import json_response, read_json
from deployments.openai import schemas
from deployments.openai.catalog import ModelCatalog
from deployments.openai.chat import complete_chat
from deployments.openai.completions import complete
from deployments.openai.embeddings import EmbeddingBody, embed
from deployments.openai.reply import stream_format, token_text
from deployments.openai.rerank import RerankBody, rerank
from deployments.openai.responses.records import Records
from deployments.openai.responses.routes import responses_routes
from operators.generation.request.chat import chat_request
from operators.generation.text.tokenizer import BareText, Encodable
from operators.interface.errors import FieldError, UnknownModelError
from operators.interface.validation import parse


def openai_routes(
    catalog: ModelCatalog, spec: OpenApiSpec, default: str | None = None
) -> APIRouter:
    """`default` is the generation endpoint for requests that name no model."""
    routes = APIRouter(tags=["OpenAI"])

    def generator(model: str | None) -> tuple[str, GenerationEndpoint]:
        return catalog.generator(model or default)

    @routes.post(
        "/v1/completions", openapi_extra=spec.json_body(schemas.CompletionBody, "generation")
    )
    async def completions(request: Request) -> Response:
        body = await read_body(request, schemas.CompletionBody, generator)
        model, endpoint = generator(body.model)
        reply = complete(body, model, endpoint)
        return await while_loading(endpoint, reply, stream_format(body, model))

    @routes.post("/v1/chat/completions", openapi_extra=spec.json_body(schemas.ChatBody, "chat"))
    async def chat_completions(request: Request) -> Response:
        body = await read_chat(request, schemas.ChatBody, generator)
        model, endpoint = generator(body.model)
        reply = complete_chat(body, model, endpoint)
        return await while_loading(endpoint, reply, stream_format(body, model))

    records = Records(catalog.generators.values())
    routes.include_router(responses_routes(generator, records, spec))

    @routes.post("/v1/embeddings", openapi_extra=spec.json_body(EmbeddingBody, "embeddings"))
    async def embeddings(request: Request) -> Response:
        body = await off_loop_if_large(parse, EmbeddingBody, await read_json(request))
        name = catalog.find(body.model, catalog.embedders)
        return await embed(body, body.model or name, catalog.embedders[name])

    # Cohere's newer clients post to /v2, and LiteLLM's provider for vLLM leaves the version out.
    @routes.post("/rerank", include_in_schema=False)
    @routes.post("/v2/rerank", include_in_schema=False)
    @routes.post("/v1/rerank", openapi_extra=spec.json_body(RerankBody, "rerank"))
    async def rerank_documents(request: Request) -> Response:
        body = await off_loop_if_large(parse, RerankBody, await read_json(request))
        if not catalog.rerankers:
            problem = "this server has no reranker; serve a cross-encoder with the task 'rerank'"
            raise UnknownModelError("model", problem)
        name = catalog.find(body.model, catalog.rerankers)
        return await rerank(body, body.model or name, catalog.rerankers[name])

    @routes.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": await catalog.cards()}

    @routes.get("/v1/models/{model:path}", openapi_extra=spec.needs("any"))
    async def model_card(model: str) -> dict[str, Any]:
        return await catalog.card(model)

    @routes.post("/tokenize", openapi_extra=spec.json_body(schemas.TokenizeBody, "generation"))
    async def tokenize(request: Request) -> Response:
        body = await read_chat(request, schemas.TokenizeBody, generator)
        _, endpoint = generator(body.model)
        tokens = await endpoint.encode(await off_loop_if_large(_encodable, body))
        sizes = {"count": len(tokens), "max_model_len": endpoint.window}
        if not body.return_token_strs:
            return json_response({"tokens": tokens, **sizes})
        texts = await off_loop_if_large(_token_texts, tokens, await endpoint.spellings())
        return json_response({"tokens": tokens, "token_strs": texts, **sizes})

    @routes.post("/detokenize", openapi_extra=spec.json_body(schemas.DetokenizeBody, "generation"))
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, schemas.DetokenizeBody, generator)
        return json_response({"prompt": await generator(body.model)[1].decode(body.tokens)})

    @routes.get("/tokenizer_info", openapi_extra=spec.needs("generation"))
    async def tokenizer_info(model: str | None = None) -> Response:
        return json_response(generator(model)[1].tokenizer_info)

    return routes


def _token_texts(tokens: list[int], spellings: list[bytes]) -> list[str | None]:
    """A tokenizer may have more tokens than its model, and those have no text."""
    return [token_text(spellings[t]) if t < len(spellings) else None for t in tokens]


def _encodable(body: schemas.TokenizeBody) -> Encodable:
    if body.messages and body.prompt is None:
        [chat] = chat_request(options=schemas.DEFAULTS, **body.chat_fields(body.messages)).prompts
        assert not isinstance(chat, list)
        return chat
    if body.messages or body.prompt is None:
        raise FieldError("prompt", "give either it or messages")
    return BareText(body.prompt) if body.add_special_tokens is False else body.prompt
