"""Finds tool calls in a reply as it streams.

A call is a JSON object with a `name`, and `arguments` or `parameters`. It follows a
`<tool_call>` tag (Hermes, Qwen), or opens the reply or follows another call (Llama 3, and
calls forced by a grammar).
"""

import json
from collections.abc import Collection
from typing import NamedTuple

import regex

_TAG = "<tool_call>"
_SPACE_AND_TAG = regex.compile(rf"\s*{_TAG}")
_BETWEEN_CALLS = regex.compile(r"(?:[\s;,]|</tool_call>)*")
_OBJECT_START = regex.compile(rf"\s*(?:{_TAG}\s*)?(?=\{{)")
_CALL_KEYS = {"arguments", "parameters", "type", "id"}
_HEADER = regex.compile(
    r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


class CallPiece(NamedTuple):
    call: int
    name: str | None  # Only a call's first piece has it.
    arguments: str


class _Braces:
    """Follows JSON far enough to know where an object ends."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self._in_string, self._escaped = depth, False, False

    def end_in(self, text: str) -> int | None:
        """The position after the closing brace, if this further text holds it."""
        for position, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return position + 1
        return None


class ToolCallParser:
    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._calls = 0
        self._held = ""
        self._parts: list[str | CallPiece] = []
        self._braces = _Braces()
        # Each state takes what it can of `_held`, and says whether the next should go on.
        self._state = self._before_call

    @property
    def made_whole_calls(self) -> bool:
        return self._calls > 0 and self._state != self._in_arguments

    def feed(self, text: str, *, last: bool = False) -> list[str | CallPiece]:
        self._held += text
        while self._state():
            pass
        if last and self._held:
            self._parts.append(self._take(len(self._held)))
        parts, self._parts = self._parts, []
        return parts

    def _in_text(self) -> bool:
        tag = _SPACE_AND_TAG.search(self._held, partial=True)
        self._parts.append(self._take(tag.start() if tag else len(self._held)))
        if tag and not tag.partial:
            self._state = self._before_call
        return self._state != self._in_text

    def _before_call(self) -> bool:
        if self._calls:
            self._held = _BETWEEN_CALLS.sub("", self._held, count=1)
            if "</tool_call>".startswith(self._held):
                return False
        start = _OBJECT_START.match(self._held, partial=True)
        if start is None:
            return self._not_a_call(len(self._held) - len(self._held.lstrip()) + 1)
        header = None if start.partial else _HEADER.match(self._held, start.end(), partial=True)
        if start.partial or (header and header.partial):
            return False
        if header and header[1] in self._names:
            self._take(header.end())
            self._begin_call(header[1])
            self._state, self._braces = self._in_arguments, _Braces()
            return True
        return self._whole_object(start.end())

    def _whole_object(self, start: int) -> bool:
        """With its keys in another order, a call is known only when it is complete."""
        length = _Braces().end_in(self._held[start:])
        if length is None:
            return False
        try:
            found = json.loads(self._held[start : start + length])
        except (ValueError, RecursionError):
            found = None
        match found:
            case {"name": str(name), **rest} if name in self._names and rest.keys() <= _CALL_KEYS:
                self._take(start + length)
                self._begin_call(name)
                given = rest.get("arguments", rest.get("parameters", {}))
                text = given if isinstance(given, str) else json.dumps(given)
                text = text.encode(errors="backslashreplace").decode()  # Lone surrogates.
                self._parts.append(CallPiece(self._calls - 1, None, text))
                return True
        return self._not_a_call(start + length)

    def _in_arguments(self) -> bool:
        end = self._braces.end_in(self._held)
        if text := self._take(end or len(self._held)):
            self._parts.append(CallPiece(self._calls - 1, None, text))
        if end:
            self._state, self._braces = self._after_arguments, _Braces(depth=1)
        return bool(end)

    def _after_arguments(self) -> bool:
        end = self._braces.end_in(self._held)
        self._take(end or len(self._held))
        if end:
            self._state = self._before_call
        return bool(end)

    def _begin_call(self, name: str) -> None:
        self._parts.append(CallPiece(self._calls, name, ""))
        self._calls += 1

    def _not_a_call(self, length: int) -> bool:
        self._parts.append(self._take(length))
        self._state = self._in_text
        return True

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken
