"""`/v1/chat/completions`."""

import uuid
from collections.abc import Collection, Sequence

from starlette.responses import Response

from deployments.endpoints.generation import GenerationEndpoint
from deployments.openai.reply import Json, finish_reason, respond, token_text
from deployments.openai.schemas import ChatBody
from deployments.openai.tool_parser import Arguments, Call, ToolCallParser
from deployments.openai.tools import plan_tools
from operators.errors import FieldError
from operators.generation.request.schemas import GeneratedText, TextGenerationOutput


async def complete_chat(body: ChatBody, model: str, endpoint: GenerationEndpoint) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise FieldError("top_logprobs", "needs logprobs set to true")
    limits = (body.max_completion_tokens, body.max_tokens, endpoint.window)
    tools = plan_tools(body, endpoint.tokenizer_info["chat_template"])
    request = body.native_options() | tools.request
    request["max_new_tokens"] = next(limit for limit in limits if limit is not None)
    request["logprobs"] = body.top_logprobs if body.logprobs else None
    spellings = await endpoint.spellings() if body.logprobs else []
    choices = _ChatChoices(body, tools.names, spellings, endpoint.end_ids)
    return await respond(body, model, endpoint.generate(request), choices)


class _ChatChoices:
    id_prefix = "chatcmpl"
    object_name = "chat.completion"
    chunk_name = "chat.completion.chunk"

    def __init__(
        self,
        body: ChatBody,
        tool_names: Collection[str],
        spellings: Sequence[bytes],
        end_ids: Collection[int],
    ) -> None:
        self._body, self._spellings, self._end_ids = body, spellings, end_ids
        self._parsers = [ToolCallParser(tool_names) for _ in range(body.n)] if tool_names else []

    def opening(self) -> list[Json]:
        # Clients find a choice by its place in a list, so each is introduced in order.
        return [
            _choice(index, {"role": "assistant", "content": ""}) for index in range(self._body.n)
        ]

    def add(self, index: int, piece: GeneratedText, chunk: TextGenerationOutput) -> list[Json]:
        reason = finish_reason(piece)
        parts: Sequence[str | Call | Arguments] = [piece.text]
        if self._parsers:
            parser = self._parsers[index]
            parts = parser.feed(piece.text, last=piece.finished)
            if reason == "stop" and parser.made_whole_calls:
                reason = "tool_calls"
        choices = [_choice(index, delta) for part in parts if (delta := self._delta(part))]
        if logprobs := self._logprobs(piece):
            choices = choices or [_choice(index, {})]
            choices[0]["logprobs"] = {"content": logprobs}
        if reason:
            choices.append(_choice(index, {}) | {"finish_reason": reason})
        return choices

    def join(self, streamed: list[Json]) -> Json:
        content = "".join(part["delta"].get("content", "") for part in streamed)
        calls: list[Json] = []
        for call in (call for part in streamed for call in part["delta"].get("tool_calls", ())):
            if "id" in call:
                calls.append({"id": call["id"], "type": "function", "function": call["function"]})
            else:
                calls[-1]["function"]["arguments"] += call["function"]["arguments"]
        message: Json = {"role": "assistant", "content": content}
        if calls:
            message |= {"content": content or None, "tool_calls": calls}
        scored = [
            item for part in streamed if part["logprobs"] for item in part["logprobs"]["content"]
        ]
        return {
            "index": streamed[-1]["index"],
            "message": message,
            "logprobs": {"content": scored} if self._body.logprobs else None,
            "finish_reason": streamed[-1]["finish_reason"],
        }

    def _delta(self, part: str | Call | Arguments) -> Json | None:
        if isinstance(part, str):
            return {"content": part} if part else None
        if part.index > 0 and not self._body.parallel_tool_calls:
            return None
        if isinstance(part, Arguments):
            return {"tool_calls": [{"index": part.index, "function": {"arguments": part.text}}]}
        call = {"index": part.index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        return {"tool_calls": [call | {"function": {"name": part.name, "arguments": ""}}]}

    def _logprobs(self, piece: GeneratedText) -> list[Json]:
        scored = zip(piece.token_ids, piece.logprobs or (), piece.top_logprobs or (), strict=False)
        return [
            self._token(token, logprob) | {"top_logprobs": [self._token(*pair) for pair in top]}
            for token, logprob, top in scored
            if not (piece.finished and token in self._end_ids)
        ]

    def _token(self, token: int, logprob: float) -> Json:
        spelling = self._spellings[token]
        return {"token": token_text(spelling), "logprob": logprob, "bytes": list(spelling)}


def _choice(index: int, delta: Json) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
