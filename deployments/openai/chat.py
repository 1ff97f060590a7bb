"""`/v1/chat/completions`."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from deployments.endpoints.generation import GenerationEndpoint
from deployments.openai.reply import Json, finish_reason, respond, token_name
from deployments.openai.schemas import DEFAULTS, ChatBody, ChatMessage
from operators.errors import FieldError, unknown_name
from operators.generation.engine.scores import Scores
from operators.generation.request.events import Completion, Started, ToolCallPiece
from operators.generation.request.request import GenerationRequest, ToolChoice
from operators.generation.request.tools import with_tools
from operators.generation.text.chat_template import Conversation
from operators.validation import check_json


async def complete_chat(body: ChatBody, model: str, endpoint: GenerationEndpoint) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise FieldError("top_logprobs", "needs logprobs set to true")
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
    request = GenerationRequest(
        prompts=[
            Conversation(list(map(template_message, body.messages)), tools, body.template_kwargs())
        ],
        options=body.options(limit, body.top_logprobs if body.logprobs else None),
        defaults=DEFAULTS.model_copy(update={"max_new_tokens": endpoint.window}),
        tool_choice=_tool_choice(body),
    )
    request = with_tools(request, endpoint.tokenizer_info["chat_template"])
    spellings = await endpoint.spellings() if body.logprobs else []
    writer = _ChatWriter(body, spellings, endpoint.end_ids)
    return await respond(body, model, endpoint.generate(request), writer.choices)


def template_message(message: ChatMessage) -> Json:
    fields = {name: v for name, v in message.model_dump().items() if v not in (None, [])}
    if message.role == "developer":
        fields["role"] = "system"
    for call in fields.get("tool_calls", ()):  # Templates expect objects, and write the JSON.
        call["function"]["arguments"] = _parsed(call["function"]["arguments"])
    return fields


def _parsed(arguments: str) -> Any:
    try:
        return check_json(json.loads(arguments or "{}"))
    except (ValueError, RecursionError):  # A call that was cut short is still history.
        return arguments


def _tool_choice(body: ChatBody) -> ToolChoice | None:
    names = {tool.function.name for tool in body.tools}
    if len(names) < len(body.tools):
        raise FieldError("tools", "two functions have the same name; give each its own")
    match body.tool_choice:
        case "required" | {"type": "function"} if not names:
            raise FieldError("tool_choice", "asks for a call, so tools must not be empty")
        case "auto" | "required" if names:
            return ToolChoice(names, body.tool_choice == "required", body.parallel_tool_calls)
        case "auto" | "none":
            return None
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in names:
                raise FieldError("tool_choice", unknown_name("function", name, names))
            return ToolChoice({name}, required=True, parallel=False)
    named = '{"type": "function", "function": {"name": ...}}'
    raise FieldError("tool_choice", f"must be 'auto', 'none', 'required' or {named}")


class _ChatWriter:
    def __init__(self, body: ChatBody, spellings: Sequence[bytes], end_ids: Sequence[int]) -> None:
        self._body, self._spellings, self._end_ids = body, spellings, end_ids
        # Clients find a choice by its place in a list, so a stream introduces them in order.
        role = {"role": "assistant", "content": ""}
        self._opening = [_chunk(index, role) for index in range(body.n) if body.stream]

    def choices(self, completion: Completion, started: Started) -> list[Json]:
        index, reason = completion.sequence, finish_reason(completion)
        content: Json = {"content": completion.text} if completion.text else {}
        if completion.tool_calls:
            content["tool_calls"] = [self._call(piece) for piece in completion.tool_calls]
        scored = self._logprobs(completion)
        logprobs = {"content": scored} if self._body.logprobs else None
        ids = {"token_ids": completion.token_ids} if self._body.return_token_ids else {}
        if self._body.stream:
            chunks, self._opening = self._opening, []
            if content or scored or ids:
                chunks.append(_chunk(index, content, logprobs=logprobs if scored else None, **ids))
            return [*chunks, _chunk(index, {}, finish_reason=reason)] if reason else chunks
        message = {"role": "assistant", "content": None if content else ""} | content
        choice = {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reason}
        return [choice | ids]

    def _call(self, piece: ToolCallPiece) -> Json:
        call: Json = {"index": piece.call} if self._body.stream else {}
        if piece.name is None:
            return call | {"function": {"arguments": piece.arguments}}
        call |= {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        return call | {"function": {"name": piece.name, "arguments": piece.arguments}}

    def _logprobs(self, completion: Completion) -> list[Json]:
        tokens = completion.token_ids
        if not (self._body.logprobs and tokens):
            return []
        if completion.finish and tokens[-1] in self._end_ids:
            tokens = tokens[:-1]
        own, tops = Scores.joined(completion.scores).as_lists()
        return [
            self._token(token, logprob) | {"top_logprobs": [self._token(*pair) for pair in top]}
            for token, logprob, top in zip(tokens, own, tops, strict=False)
        ]

    def _token(self, token: int, logprob: float) -> Json:
        spelling = self._spellings[token]
        name = token_name(self._body, token, spelling)
        return {"token": name, "logprob": logprob, "bytes": list(spelling)}


def _chunk(index: int, delta: Json, **fields: Any) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **fields}
