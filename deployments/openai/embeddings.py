"""`/v1/embeddings`."""

import base64

import numpy as np
from starlette.responses import Response

from deployments.endpoints.base import Endpoint
from deployments.http.responses import json_response
from deployments.openai.schemas import EmbeddingBody
from operators.errors import FieldError, PromptTooLongError
from operators.tasks.engine import MAX_REMOTE_ROWS


async def embed(body: EmbeddingBody, model: str, endpoint: Endpoint) -> Response:
    texts = body.input if isinstance(body.input, list) else [body.input]
    if not texts or not all(isinstance(text, str) and text for text in texts):
        raise FieldError(
            "input",
            "must be a string or a list of strings, and none may be empty. Token ids are "
            "refused, as clients make them with another vocabulary; with LangChain's "
            "OpenAIEmbeddings, set check_embedding_ctx_length=False.",
        )
    if len(texts) > MAX_REMOTE_ROWS:
        raise FieldError("input", f"has {len(texts)} texts, and the limit is {MAX_REMOTE_ROWS}")
    output = await endpoint.infer({"inputs": texts})
    for index, lost in enumerate(output.truncated_tokens or ()):
        if lost:
            limit = output.prompt_tokens[index]
            raise PromptTooLongError(
                "input",
                f"text {index} has {limit + lost} tokens, and the limit is {limit}; split it",
            )
    vectors = np.asarray(output.embeddings, "<f4")
    if body.dimensions not in (None, vectors.shape[1]):
        raise FieldError("dimensions", f"this model gives {vectors.shape[1]}; leave it out")
    packed = body.encoding_format == "base64"
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(vector.tobytes()).decode() if packed else vector,
        }
        for index, vector in enumerate(vectors)
    ]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(output.prompt_tokens))
    return json_response({"object": "list", "data": data, "model": model, "usage": usage})
