"""What completions and chat completions share: the envelope, the usage and the SSE stream."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from starlette.responses import Response

from deployments.http.responses import ChunkStream, json_response
from deployments.openai.schemas import ChatBody, GenerationBody
from operators.errors import FieldError
from operators.generation.request.events import Completion, EventStream, Reply, Started

Json = dict[str, Any]
# Gives the choices for one token of a stream, or the one choice for a whole sequence.
ChoiceWriter = Callable[[Completion, Started], list[Json]]


async def respond(
    body: GenerationBody, model: str, events: EventStream, writer: ChoiceWriter
) -> Response:
    groups = _objects(body, model, events, writer)
    try:
        await anext(groups)  # A bad request fails here, before the status goes out.
    except FieldError as error:
        raise type(error)(_own_name(error.field), error.problem) from None
    if body.stream:
        return ChunkStream(groups, prefix=b"data: ", closing=b"data: [DONE]\n\n")
    [[whole]] = [group async for group in groups]
    return json_response(whole)


async def _objects(
    body: GenerationBody, model: str, events: EventStream, writer: ChoiceWriter
) -> AsyncGenerator[list[Json], None]:
    async with aclosing(events):
        reply = Reply(await anext(events), streaming=body.stream)
        envelope = _envelope(body, body.request_id or reply.started.id)
        envelope |= {"created": int(time.time()), "model": model}
        has_prompt = body.return_token_ids and isinstance(body, ChatBody)
        once = {"prompt_token_ids": reply.started.prompts[0]} if has_prompt else {}
        yield []
        async for group in events:
            choices = [c for part in reply.add(group) for c in writer(part, reply.started)]
            if body.stream and choices:
                if body.stream_options.include_usage:
                    so_far = body.stream_options.continuous_usage_stats
                    envelope["usage"] = _usage(reply) if so_far else None
                first, *rest = (envelope | {"choices": [choice]} for choice in choices)
                yield [first | once, *rest]
                once = {}
    if not body.stream or body.stream_options.include_usage:
        yield [
            envelope | once | {"choices": [] if body.stream else choices, "usage": _usage(reply)}
        ]


def _usage(reply: Reply) -> Json:
    prompt_tokens = sum(map(len, reply.started.prompts))
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": reply.usage.generated_tokens,
        "total_tokens": prompt_tokens + reply.usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(reply.usage.cached_tokens)},
        "completion_tokens_details": {"reasoning_tokens": reply.usage.reasoning_tokens},
    }


def _envelope(body: GenerationBody, request_id: str) -> Json:
    if not isinstance(body, ChatBody):
        return {"id": f"cmpl-{request_id}", "object": "text_completion"}
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return {"id": f"chatcmpl-{request_id}", "object": kind}


def _own_name(field: str) -> str:
    return {"num_return_sequences": "n", "max_new_tokens": "max_tokens"}.get(field, field)


def finish_reason(completion: Completion) -> str | None:
    if (finish := completion.finish) and finish.reason == "stop":
        return "tool_calls" if finish.called_tools else "stop"
    return "length" if finish else None


def token_name(body: GenerationBody, token: int, spelling: bytes) -> str:
    return f"token_id:{token}" if body.return_tokens_as_token_ids else token_text(spelling)


def token_text(spelling: bytes) -> str:
    """Part of a character is spelt out, so that different tokens stay different."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
