"""Builds a response from the request layer's events, and the stream events that tell of it."""

import time
from collections.abc import Sequence
from typing import Any

from deployments.openai.custom_tools import InputReader
from deployments.openai.reply import Json, token_text
from deployments.openai.responses.items import item_id, output_text
from deployments.openai.responses.schemas import ResponseBody
from deployments.openai.responses.tools import Toolset
from operators.generation.request.chat import new_call_id
from operators.generation.request.events import (
    Finish,
    Reasoning,
    ReplyEvent,
    Started,
    Text,
    Token,
    ToolCallPiece,
    Usage,
)

_ECHOED = {
    "instructions",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "temperature",
    "tool_choice",
    "top_logprobs",
    "top_p",
    "truncation",
}
# For each type of item, what the events about its text are called.
_TEXT_EVENTS = {
    "message": "response.output_text",
    "reasoning": "response.reasoning_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}
# For each type of call, the field that holds its text.
_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}


class ResponseWriter:
    """An event is encoded later, so nothing in it is changed after it has been made."""

    def __init__(
        self, body: ResponseBody, model: str, id: str, spellings: Sequence[bytes], tools: Toolset
    ) -> None:
        self.response: Json = {
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "max_output_tokens": body.output_limit,
            "text": body.text.model_dump(by_alias=True, exclude_none=True),
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **body.model_dump(include=_ECHOED),
            **body.tier_used(),
            **body.model_dump(include={"tools"}, exclude_none=True),
        }
        self._as_created = self.response
        self._spellings, self._tools = spellings, tools
        self._input = InputReader()  # For the open item, if that is a custom tool's call.
        self._events: list[Json] = []
        self._sequence_number = self._input_tokens = self._tokens = 0
        self._output: list[Json] = []
        self._open: Json | None = None  # The item that is being written.
        self._pieces: list[str] = []  # Of its text.
        self._logprobs: list[Json] = []  # Of those pieces.
        self._unwritten: list[Token] = []  # Scored tokens whose text is still held back.

    def take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def start(self) -> None:
        self._emit("response.created", response=self.response)
        self._emit("response.in_progress", response=self.response)

    def add(self, group: Sequence[ReplyEvent]) -> None:
        usage = group[-1] if isinstance(group[-1], Usage) else Usage([], 0)
        for event in group:
            match event:
                case Started():
                    self._input_tokens = len(event.prompts[0])
                    self.start()
                case Token():
                    self._tokens += 1
                    if event.scores and self._tokens > usage.reasoning_tokens:
                        self._unwritten.append(event)
                case Reasoning():
                    self._write("reasoning", event.text)
                case Text():
                    self._write("message", event.text)
                case ToolCallPiece():
                    self._write_call(event)
                case Finish():
                    self._finish(event.reason == "stop", usage)

    def keep_alive(self) -> list[Json]:
        """Some clients replace their copy of the response with this one, so it has all so far."""
        output = [*self._output, self._open_with_text()] if self._open else list(self._output)
        self._emit("response.in_progress", response=self._as_created | {"output": output})
        return self.take_events()

    def conclude(self) -> None:
        """Clients go on from a response as soon as they see this event, so store it first."""
        self._emit(f"response.{self.response['status']}", response=self.response)

    def fail(self, error: Json) -> None:
        # The API has the error's fields in the event, and OpenAI's SDK raises if they are nested.
        self._emit("error", **{k: error[k] for k in ("code", "message", "param")}, error=error)
        failure = {"code": error["code"] or "server_error", "message": error["message"]}
        outcome = {"status": "failed", "error": failure, "completed_at": None}
        self._emit("response.failed", response=self.response | outcome | {"output": self._output})

    def _finish(self, is_whole: bool, usage: Usage) -> None:
        if is_whole and (not self._open or self._open["type"] == "reasoning"):
            self._begin("message")  # An empty answer is still an answer.
        status = "completed" if is_whole else "incomplete"
        self._end(status)
        cached = {"cached_tokens": sum(usage.cached_tokens), "cache_write_tokens": 0}
        self.response = self.response | {
            "status": status,
            "completed_at": int(time.time()) if is_whole else None,
            "incomplete_details": None if is_whole else {"reason": "max_output_tokens"},
            "output": self._output,
            "usage": {
                "input_tokens": self._input_tokens,
                "input_tokens_details": cached,
                "output_tokens": usage.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": self._input_tokens + usage.generated_tokens,
            },
        }

    def _begin(self, kind: str, **fields: str) -> None:
        self._end("completed")
        empty: dict[str, Json] = {
            "message": {"role": "assistant", "content": []},
            "reasoning": {"summary": [], "content": []},
            **{call: {field: ""} for call, field in _CALL_FIELDS.items()},
        }
        id = item_id(kind, self.response["id"], len(self._output))
        self._open = {"id": id, "type": kind, "status": "in_progress", **empty[kind], **fields}
        self._pieces, self._logprobs = [], []
        self._emit("response.output_item.added", output_index=len(self._output), item=self._open)
        if kind not in _CALL_FIELDS:
            self._emit_within("response.content_part.added", part=_part(kind, "", []))

    def _write_call(self, piece: ToolCallPiece) -> None:
        if piece.name is not None:
            fields = self._tools.call_of(piece.name)
            self._begin(fields.pop("type"), call_id=new_call_id(), **fields)
            self._input = InputReader()
        assert self._open
        kind, text = self._open["type"], piece.arguments
        self._write(kind, self._input.read(text) if kind == "custom_tool_call" else text)

    def _write(self, kind: str, text: str) -> None:
        tokens, self._unwritten = self._unwritten, []
        if not text:
            return
        if not self._open or self._open["type"] != kind:
            self._begin(kind)
        scored = {"logprobs": list(map(self._scored, tokens))} if kind == "message" else {}
        self._pieces.append(text)
        self._logprobs += scored.get("logprobs", ())
        self._emit_within(f"{_TEXT_EVENTS[kind]}.delta", delta=text, **scored)

    def _end(self, status: str) -> None:
        if not self._open:
            return
        item: Json = self._open_with_text() | {"status": status}
        done = f"{_TEXT_EVENTS[item['type']]}.done"
        if field := _CALL_FIELDS.get(item["type"]):
            self._emit_within(done, name=item["name"], **{field: item[field]})
        else:
            [part] = item["content"]
            self._emit_within(done, **{k: part[k] for k in ("text", "logprobs") if k in part})
            self._emit_within("response.content_part.done", part=part)
        self._emit("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._open = None

    def _open_with_text(self) -> Json:
        assert self._open
        kind, text = self._open["type"], "".join(self._pieces)
        if kind in _CALL_FIELDS:
            return self._open | {_CALL_FIELDS[kind]: text}
        return self._open | {"content": [_part(kind, text, list(self._logprobs))]}

    def _scored(self, token: Token) -> Json:
        assert token.scores
        assert token.id is not None
        [own], [top] = token.scores.as_lists()
        return self._spelt(token.id, own) | {"top_logprobs": [self._spelt(*pair) for pair in top]}

    def _spelt(self, token: int, logprob: float) -> Json:
        spelling = self._spellings[token]
        return {"token": token_text(spelling), "logprob": logprob, "bytes": list(spelling)}

    def _emit_within(self, kind: str, **fields: Any) -> None:
        """An event about the open item."""
        assert self._open
        part = {"content_index": 0} if "content" in self._open else {}
        self._emit(kind, item_id=self._open["id"], output_index=len(self._output), **part, **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append({"type": kind, "sequence_number": self._sequence_number, **fields})
        self._sequence_number += 1


def _part(kind: str, text: str, logprobs: list[Json]) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return output_text(text) | {"logprobs": logprobs}
