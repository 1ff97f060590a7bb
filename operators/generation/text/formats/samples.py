"""Renders sample replies through a template, in the shape of message that the template reads."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import Any

import regex

from operators.generation.text.formats.efforts import learn_efforts
from operators.generation.text.formats.patterns import MARKER
from operators.interface.errors import FieldError

Json = dict[str, Any]
RenderWith = Callable[[list[Json], list[Json] | None, Json], str]  # The last are variables.

# No template has these words of its own, and none of its filters changes them.
QUESTION, TEXT, THOUGHT = "samplequestion", "sampletext", "samplethought"
NAMES, IDS = ("first_function", "second_function"), ("a1b2c3d4e", "f5g6h7i8j")
KEYS, STRING, NUMBERS = ("key_a", "key_b", "key_c"), "samplestring", (97531, 86420)
ARGUMENTS: Json = dict(zip(KEYS, (STRING, *NUMBERS), strict=True))
_PARAMETERS = {"type": "object", "properties": {}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": _PARAMETERS}}
    for name in NAMES
]
_USER = {"role": "user", "content": QUESTION}
_IN_CONTENT = "content"  # Mistral's templates take thinking as one of the content's parts.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought", _IN_CONTENT)
_ATOM = regex.compile(rf"{MARKER.pattern}|\w+|.", regex.DOTALL)


@dataclass(frozen=True)
class MessageShape:
    """How the assistant's message that a template reads differs from OpenAI's."""

    reasoning_field: str = "reasoning_content"
    has_text_arguments: bool = False
    needs_reasoning: bool = False  # The template fails on a message without that field.

    def applied(self, message: Json) -> Json:
        shaped, thought = dict(message), message.get("reasoning_content")
        if self.has_text_arguments and (calls := message.get("tool_calls")):
            shaped["tool_calls"] = list(map(_with_text_arguments, calls))
        if thought and self.reasoning_field == _IN_CONTENT:
            text = {"type": "text", "text": message["content"]}
            shaped["content"] = [{"type": "thinking", "thinking": thought}, text]
        elif thought or (self.needs_reasoning and message["role"] == "assistant"):
            shaped[self.reasoning_field] = thought or ""
        return shaped


class Samples:
    """Each sample is what follows the user's text, or nothing if the template refuses."""

    def __init__(self, render: RenderWith, tools: list[Json] | None, source: str) -> None:
        self._render, self.tools, self.shape = render, tools, MessageShape()
        if not self._prompt_with({}):  # A template that fails on tools may still write calls.
            self.tools = None
        self.efforts = learn_efforts(self._prompt_with, source)
        self._learn_call_shape()
        self._learn_reasoning_field()

    def prompt(self, effort: str = "high") -> str:
        return self._prompt_with(self.efforts[effort]).partition(QUESTION)[2]

    def reply(self, text: str = "", thought: str = "", calls: Sequence[Json] = ()) -> str:
        """`calls` are the arguments of one or two calls."""
        message: Json = {"role": "assistant", "content": text}
        if thought:
            message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id, name, arguments in zip(IDS, NAMES, calls, strict=False)
            ]
        return self._after_question([self.shape.applied(message)])

    def earlier_reply(self) -> str:
        """A reply that is not the last, which most templates write without any thinking."""
        later = {"role": "user", "content": "Go on"}
        return self._after_question([{"role": "assistant", "content": TEXT}, later])

    def _prompt_with(self, variables: Json) -> str:
        return self._rendered([], variables | {"add_generation_prompt": True})

    def _after_question(self, messages: list[Json]) -> str:
        variables = self.efforts["high"] | {"add_generation_prompt": False}
        return self._rendered(messages, variables).partition(QUESTION)[2]

    def _rendered(self, messages: list[Json], variables: Json) -> str:
        try:
            return self._render([_USER, *messages], self.tools, variables)
        except FieldError:
            return ""

    def _learn_call_shape(self) -> None:
        """Arguments go as text only if the template fails on an object, or writes it in Python."""
        for needs_reasoning, has_text_arguments in product((False, True), repeat=2):
            self.shape = MessageShape("reasoning_content", has_text_arguments, needs_reasoning)
            text = self.reply(calls=[ARGUMENTS])
            as_given = json.dumps(ARGUMENTS) in text
            if as_given or (STRING in text and not (has_text_arguments or str(ARGUMENTS) in text)):
                return
        self.shape = MessageShape()

    def _learn_reasoning_field(self) -> None:
        plain = self.shape
        for field in _REASONING_FIELDS:
            self.shape = replace(plain, reasoning_field=field)
            written = self.reply(TEXT, THOUGHT) + self.reply("", THOUGHT, [ARGUMENTS])
            # A template that expects a string would write the parts as Python or JSON does.
            if THOUGHT in written and not regex.search(f"""['"]{THOUGHT}""", written):
                return
        self.shape = plain


def common_start(one: str, other: str) -> str:
    """The start that two texts share, which never ends inside a word or a marker."""
    return "".join(_shared(_ATOM.findall(one), _ATOM.findall(other)))


def common_end(one: str, other: str) -> str:
    return "".join(_shared(_ATOM.findall(one)[::-1], _ATOM.findall(other)[::-1])[::-1])


def beyond(text: str, other: str) -> str:
    """The rest of `text`, from where it differs from `other`."""
    return text[len(common_start(text, other)) :]


def _shared(one: list[str], other: list[str]) -> list[str]:
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _with_text_arguments(call: Json) -> Json:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}
