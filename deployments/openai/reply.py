"""What completions and chat completions share: the envelope, the usage and the SSE stream."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Protocol

from starlette.responses import Response

from deployments.http.loading import StreamFormat
from deployments.http.responses import ChunkStream, json_response
from deployments.monitoring.records import current_record
from deployments.openai.schemas import ChatBody, GenerationBody
from operators.generation.request.events import Completion, EventStream, Reply, Started
from operators.interface.errors import FieldError

Json = dict[str, Any]
_PREFIX, _CLOSING = b"data: ", b"data: [DONE]\n\n"


class ChoiceWriter(Protocol):
    def choices(self, completion: Completion, started: Started) -> list[Json]:
        """The choices for one token of a stream, or the one choice for a whole sequence."""

    def empty_choices(self, index: int) -> list[Json]:
        """Choices that add nothing to the reply, to keep its stream alive."""


async def respond(
    body: GenerationBody, model: str, events: EventStream, writer: ChoiceWriter
) -> Response:
    objects = _ReplyObjects(body, model, writer)
    groups = objects.groups(events)
    try:
        await anext(groups)  # A bad request fails here, before the status goes out.
    except FieldError as error:
        raise error.renamed(body.own_name(error.field)) from None
    if body.stream:
        return ChunkStream(groups, _PREFIX, _CLOSING, keep_alive=objects.keep_alive)
    [[whole]] = [group async for group in groups]
    return json_response(whole)


def stream_format(body: GenerationBody, model: str) -> StreamFormat | None:
    def keep_alive() -> list[Json]:
        if not (id := body.request_id or current_record().generation_id):
            return []
        nothing: Json = {"delta": {}} if isinstance(body, ChatBody) else {"text": ""}
        choice = {"index": 0, **nothing, "logprobs": None, "finish_reason": None}
        return [_envelope(body, id, model) | {"choices": [choice]}]

    return StreamFormat(_PREFIX, _CLOSING, keep_alive=keep_alive) if body.stream else None


class _ReplyObjects:
    """A stream's chunks, or the one whole reply."""

    def __init__(self, body: GenerationBody, model: str, writer: ChoiceWriter) -> None:
        self._body, self._model, self._writer = body, model, writer
        self._unfinished: set[int] = set()

    async def groups(self, events: EventStream) -> AsyncGenerator[list[Json], None]:
        """The first group is empty, and means that the request is accepted."""
        body = self._body
        async with aclosing(events):
            self._start(reply := Reply(await anext(events), streaming=body.stream))
            yield []
            async for group in events:
                parts = reply.add(group)
                self._unfinished -= {part.sequence for part in parts if part.finish}
                choices = [c for part in parts for c in self._writer.choices(part, reply.started)]
                if body.stream and choices:
                    yield self._chunks(choices)
        if not body.stream or body.stream_options.include_usage:
            rest = {"choices": [] if body.stream else choices, "usage": _usage(reply)}
            yield [self._envelope | self._once | rest]

    def keep_alive(self) -> list[Json]:
        if not self._unfinished:
            return []
        return self._chunks(self._writer.empty_choices(min(self._unfinished)))

    def _start(self, reply: Reply) -> None:
        body, started = self._body, reply.started
        self._reply = reply
        self._unfinished.update(range(len(started.prompts) * started.copies))
        self._envelope = _envelope(body, body.request_id or started.id, self._model)
        has_prompt = body.return_token_ids and isinstance(body, ChatBody)
        # Only the first chunk has these fields.
        self._once = {"prompt_token_ids": started.prompts[0]} if has_prompt else {}

    def _chunks(self, choices: list[Json]) -> list[Json]:
        if (options := self._body.stream_options).include_usage:
            so_far = options.continuous_usage_stats
            self._envelope["usage"] = _usage(self._reply) if so_far else None
        first, *rest = (self._envelope | {"choices": [choice]} for choice in choices)
        once, self._once = self._once, {}
        return [first | once, *rest]


def _usage(reply: Reply) -> Json:
    prompt_tokens = sum(map(len, reply.started.prompts))
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": reply.usage.generated_tokens,
        "total_tokens": prompt_tokens + reply.usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(reply.usage.cached_tokens)},
        "completion_tokens_details": {"reasoning_tokens": reply.usage.reasoning_tokens},
    }


def _envelope(body: GenerationBody, request_id: str, model: str) -> Json:
    shared = {"created": int(time.time()), "model": model, **body.tier_used()}
    if not isinstance(body, ChatBody):
        return {"id": f"cmpl-{request_id}", "object": "text_completion", **shared}
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return {"id": f"chatcmpl-{request_id}", "object": kind, **shared}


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
