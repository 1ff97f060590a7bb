"""`/v1/rerank`, in the shape that Cohere's and Jina's APIs share."""

import uuid
from typing import Any

from pydantic import Field, PositiveInt
from starlette.responses import Response

from deployments.endpoints.base import Endpoint
from deployments.http.openapi import with_example
from deployments.http.responses import json_response
from deployments.openai.embeddings import TaskBody
from operators.interface.errors import FieldError
from operators.tasks.pipelines.rerank import RerankInput, RerankOutput


class RerankBody(TaskBody):
    model_config = with_example(query="Who purrs?", documents=["Dogs.", "Cats."])
    unsupported = {
        "relevant_spans": (),
        "return_embeddings": (False,),
    }

    query: str
    documents: list[Any] = Field(description="Strings, or objects with `text`.")
    instruction: str | None = Field(None, description="For a decoder: what relevant means.")
    top_n: int | None = Field(None, ge=0, description="How many results. Default: all.")
    rank_fields: list[str] = Field([], description="The fields of an object to read, in order.")
    return_documents: bool = True
    use_activation: bool = Field(True, description="False gives logits as the scores.")
    max_tokens_per_query: PositiveInt | None = None
    max_tokens_per_doc: PositiveInt | None = None
    max_chunks_per_doc: PositiveInt | None = None


async def rerank(body: RerankBody, model: str, endpoint: Endpoint) -> Response:
    fields = body.rank_fields or ["text"]
    texts = [_text(index, document, fields) for index, document in enumerate(body.documents)]
    given = {name: value for name, value in body if name in RerankInput.model_fields}
    given |= {"documents": texts, "top_n": body.top_n or None}  # To vLLM, 0 means all.
    output: RerankOutput = await endpoint.infer(given | body.task_options())
    scores = output.scores if body.use_activation else output.logits
    results = []
    for index in output.ranking:
        result: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
        if body.return_documents:
            document = body.documents[index]
            own = document if isinstance(document, dict) else {}
            result["document"] = {"text": texts[index]} | own
        if output.truncated_tokens:
            result["truncated_tokens"] = output.truncated_tokens[index]
        results.append(result)
    tokens = sum(output.prompt_tokens)
    return json_response(
        {
            "id": f"rerank-{uuid.uuid4().hex}",
            "model": model,
            "results": results,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},  # Jina's.
            "meta": {"tokens": {"input_tokens": tokens}},  # Cohere's.
        }
    )


def _text(index: int, document: Any, fields: list[str]) -> str:
    if isinstance(document, str):
        return document
    values = [document.get(name) for name in fields] if isinstance(document, dict) else []
    texts = [value for value in values if value is not None]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise FieldError(
            f"documents.{index}",
            f"must be a string, or an object with strings in {', '.join(map(repr, fields))}; "
            "rank_fields names the fields to read",
        )
    return "\n".join(texts)
