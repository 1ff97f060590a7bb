"""What completions and chat completions share: the envelope, the usage and the event stream."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Protocol

from starlette.responses import Response

from deployments.http.responses import ChunkStream, json_response
from deployments.openai.schemas import GenerationBody
from operators.generation.request.run import Outputs
from operators.generation.request.schemas import GeneratedText, TextGenerationOutput

Json = dict[str, Any]


class Choices(Protocol):
    """Writes one route's choices. A plain reply is its stream added up, so the two agree."""

    id_prefix: str
    object_name: str
    chunk_name: str

    def opening(self) -> list[Json]:
        """The stream's choices before any token."""

    def add(self, index: int, piece: GeneratedText, chunk: TextGenerationOutput) -> list[Json]:
        """The stream's choices for one token."""

    def join(self, streamed: list[Json]) -> Json:
        """One whole choice, from all that was streamed for it."""


def finish_reason(piece: GeneratedText) -> str | None:
    if not piece.finished:
        return None
    return "stop" if piece.finished_reason == "stop" else "length"


async def respond(body: GenerationBody, model: str, outputs: Outputs, choices: Choices) -> Response:
    envelope = {
        "object": choices.chunk_name if body.stream else choices.object_name,
        "created": int(time.time()),
        "model": model,
    }
    usage: Json = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}

    async def groups() -> AsyncGenerator[list[Json], None]:
        async with aclosing(outputs):
            await anext(outputs)
            yield []  # The request is accepted.
            streamed = choices.opening()
            async for chunks in outputs:
                for chunk in chunks:
                    piece = chunk.generations[0]
                    assert isinstance(piece, GeneratedText)
                    envelope["id"] = f"{choices.id_prefix}-{chunk.id}"
                    usage["completion_tokens"] += len(piece.token_ids)
                    index = piece.prompt_index * body.n + piece.sequence_index
                    streamed += choices.add(index, piece, chunk)
                if streamed:
                    yield [envelope | {"choices": [choice]} for choice in streamed]
                    streamed = []
        usage["prompt_tokens"] = sum(chunk.prompt_tokens)
        usage["prompt_tokens_details"] = {"cached_tokens": sum(chunk.cached_tokens)}
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        if body.stream and body.stream_options.include_usage:
            yield [envelope | {"choices": [], "usage": usage}]

    events = groups()
    try:
        await anext(events)  # A bad request fails here, before the status goes out.
    except FieldError as error:
        raise type(error)(body.own_name(error.field), error.problem) from None
    if body.stream:
        return ChunkStream(events, prefix=b"data: ", closing=b"data: [DONE]\n\n")
    by_index: dict[int, list[Json]] = {}
    async for group in events:
        for event in group:
            by_index.setdefault(event["choices"][0]["index"], []).extend(event["choices"])
    whole = [choices.join(by_index[index]) for index in sorted(by_index)]
    return json_response(envelope | {"choices": whole, "usage": usage})


def token_text(spelling: bytes) -> str:
    """Part of a character is spelt out, so that different tokens stay different."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
