"""`/v1/embeddings`."""

import base64
from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveInt
from starlette.responses import Response

from deployments.endpoints.base import Endpoint
from deployments.http.bodies import Body
from deployments.http.openapi import with_example
from deployments.http.responses import json_response
from operators.graph.scheduling import PRIORITY_HELP, SERVICE_TIER_HELP, Priority, ServiceTier
from operators.interface.errors import FieldError, PromptTooLongError
from operators.tasks.engine import MAX_REMOTE_ROWS


class TaskBody(Body):
    """When a request runs, and the ways in which clients ask for a long text to be cut."""

    model: str | None = None
    truncate: Literal[False, True, "NONE", "START", "END"] = Field(
        False, description="Cuts a text at the model's limit."
    )
    truncate_prompt_tokens: int | None = Field(
        None, description="Cuts a text at this many tokens. -1 is the model's limit."
    )
    truncation_side: Literal["left", "right"] = Field("right", description="The end that is cut.")
    priority: Priority = Field(0, description=PRIORITY_HELP)
    service_tier: ServiceTier = Field("auto", description=SERVICE_TIER_HELP)

    def task_options(self) -> dict[str, Any]:
        """The truncation, the priority and the tier, as a task's call has them."""
        limit = self.truncate_prompt_tokens
        if limit is None and self.truncate not in (False, "NONE"):
            limit = -1
        side = "left" if self.truncate == "START" else self.truncation_side
        scheduling = self.model_dump(include={"priority", "service_tier"}, exclude_defaults=True)
        return {"truncate_prompt_tokens": limit, "truncation_side": side, **scheduling}


class EmbeddingBody(TaskBody):
    model_config = with_example(input=["A text.", "More."])
    # Other servers' fields that would change the vectors.
    unsupported = {
        "add_special_tokens": (True,),
        "embed_dtype": ("float32",),
        "instruction": ("",),
        "late_chunking": (False,),
        "output_dtype": ("float",),
        "prompt": ("",),
    }

    input: Any = Field(description="A string, or a list of strings.")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = Field(None, description="Keeps a vector's first values.")
    prompt_name: str | None = Field(None, description="The prompt to put before each text.")
    input_type: str | None = Field(None, description="Chooses the prompt: `query` or `document`.")

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        others = {"task": "input_type", "output_dimension": "dimensions"}  # Jina's and Voyage's.
        return {ours: fields[name] for name, ours in others.items() if name in fields} | fields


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
    given = body.model_dump(include={"dimensions", "prompt_name", "input_type"})
    try:
        output = await endpoint.infer(
            {"inputs": texts, "truncate": False, **given, **body.task_options()}
        )
    except PromptTooLongError as error:
        raise error.renamed("input") from None
    vectors = np.asarray(output.embeddings, "<f4")
    packed = body.encoding_format == "base64"
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(vector.tobytes()).decode() if packed else vector,
        }
        for index, vector in enumerate(vectors)
    ]
    for item, lost in zip(data, output.truncated_tokens or (), strict=False):
        item["truncated_tokens"] = lost
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(output.prompt_tokens))
    return json_response({"object": "list", "data": data, "model": model, "usage": usage})
