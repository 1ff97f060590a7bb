"""Learns what a template can never write, and rewrites those parts of every chat for it."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Self

from operators.generation.text.formats.known import HERMES
from operators.generation.text.formats.layout import CallFormat, Layout
from operators.generation.text.formats.learning import learn_layout
from operators.generation.text.formats.samples import (
    ARGUMENTS,
    IDS,
    NAMES,
    STRING,
    TOOLS,
    MessageShape,
    RenderWith,
    Samples,
)
from operators.generation.text.formats.writer import write_calls
from operators.generation.text.history_repairs import joined, result_as_text
from operators.interface.errors import FieldError
from operators.interface.validation import check_json

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json] | None], str]

_INSTRUCTIONS = """You can call these functions:
{functions}

{when}, reply with its name and arguments in this form:
{example}
Its result comes back {place}. Use it to answer."""
_EXAMPLE = {"name": "function name", "arguments": {"argument name": "value"}}


@dataclass(frozen=True)
class ToolChoice:
    names: Sequence[str]  # The functions that may be called.
    required: bool = False
    parallel: bool = True


@dataclass(frozen=True)
class Offer:
    """The tools of a request, and how the model may use them."""

    tools: list[Json] | None
    choice: ToolChoice | None


@dataclass(frozen=True)
class TemplateTraits:
    """What a template can do. It is learnt from sample chats, since its source says too little."""

    layout: Layout
    shape: MessageShape
    efforts: dict[str, Json]  # The template's variables for each `reasoning_effort`.
    lists_tools: bool  # False too if its format of call is not known.
    writes_calls: bool
    writes_results: bool
    takes_several_calls: bool
    takes_any_id: bool
    takes_system: bool
    takes_any_order: bool

    @classmethod
    def of(cls, render: RenderWith, source: str, *, with_tools: bool) -> Self:
        """A model may have another template for requests with tools."""
        samples = Samples(render, TOOLS if with_tools else None, source)
        layout, user = learn_layout(samples, source), {"role": "user", "content": "Hello"}

        def text(messages: list[Json], tools: list[Json] | None = samples.tools) -> str:
            try:
                return render(list(map(samples.shape.applied, messages)), tools, {})
            except FieldError:
                return ""

        def exchange(*ids: str) -> list[Json]:
            called = {"name": NAMES[0], "arguments": ARGUMENTS}
            calls = [{"id": id, "type": "function", "function": called} for id in ids]
            results = [{"role": "tool", "tool_call_id": id, "content": "Result!"} for id in ids]
            return [user, {"role": "assistant", "content": "", "tool_calls": calls}, *results]

        one_call, lists_tools = text(exchange(IDS[0])), NAMES[0] in text([user], TOOLS)
        writes_calls = bool(layout.calls) and STRING in one_call
        # SmolLM3's writes no calls, and a result as if the user had said it.
        marks_results = writes_calls or layout.calls not in (None, HERMES)
        return cls(
            layout=layout,
            shape=samples.shape,
            efforts=samples.efforts,
            lists_tools=lists_tools and bool(layout.calls),
            writes_calls=writes_calls,
            writes_results=marks_results and "Result!" in one_call,
            takes_several_calls=text(exchange(*IDS)).count(STRING) > one_call.count(STRING),
            takes_any_id=bool(text(exchange("call_1"))),
            takes_system="Rules!" in text([{"role": "system", "content": "Rules!"}, user]),
            takes_any_order=bool(text([user, user])),
        )

    def as_plain_text(self) -> Self:
        """Traits under which the template gets only text, from the user and assistant in turn."""
        return replace(
            self,
            writes_calls=False,
            writes_results=False,
            takes_system=False,
            takes_any_order=False,
        )

    def fit(self, messages: list[Json], offer: Offer) -> tuple[list[Json], list[Json] | None]:
        """The messages and the tools to render."""
        tools, choice, form = offer.tools, offer.choice, self.layout.calls or HERMES
        if tools and choice and not self.lists_tools:
            messages, tools = _with_system_text(messages, self._instructions(tools, choice)), None
        if not self.writes_calls:
            messages = [_calls_as_text(message, form) for message in messages]
        elif not self.takes_several_calls:
            messages = list(_one_call_at_a_time(messages))
        if not self.writes_results:
            messages = list(_results_as_text(messages))
        elif not self.takes_any_id:
            messages = list(map(_with_short_ids, messages))
        if not self.takes_system:
            messages = [m | {"role": "user"} if m["role"] == "system" else m for m in messages]
        if not self.takes_any_order:
            messages = _alternating(messages)
        return list(map(self.shape.applied, messages)), tools

    def _instructions(self, tools: list[Json], choice: ToolChoice) -> str:
        functions = [tool["function"] for tool in tools if tool["function"]["name"] in choice.names]
        example = write_calls(self.layout.calls or HERMES, [{"id": IDS[0], "function": _EXAMPLE}])
        place = "to you" if self.writes_results else "between <tool_response> tags"
        return _INSTRUCTIONS.format(
            functions="\n".join(json.dumps(function, ensure_ascii=False) for function in functions),
            when="You must call one now. To do so" if choice.required else "If you need one",
            example=example.strip(),
            place=place,
        )


def template_message(message: Json) -> Json:
    """A message of OpenAI's as templates expect it: they write the arguments' JSON themselves."""
    fields: Json = {"content": ""} | message
    if fields["role"] == "developer":
        fields["role"] = "system"
    if calls := fields.pop("tool_calls", None):
        fields["tool_calls"] = [
            {"id": str(call.get("id", "")), "type": "function", "function": _function_of(call)}
            for call in calls
        ]
    return fields


def template_tool(tool: Json) -> Json:
    """Some templates fail without a description."""
    function = tool["function"]
    described = {"name": function["name"], "description": function.get("description") or ""}
    return {"type": "function", "function": described | {"parameters": parameters_of(function)}}


def parameters_of(function: Json) -> Json:
    return function.get("parameters") or {"type": "object", "properties": {}}


def _function_of(call: Json) -> Json:
    """Its name and parsed arguments. Some templates' own shape has them in the call itself."""
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = function.get("arguments") or {}
    try:
        parsed = check_json(json.loads(arguments)) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):  # A call that was cut short is still history.
        parsed = arguments
    return {"name": function.get("name", ""), "arguments": parsed}


def _with_system_text(messages: list[Json], instructions: str) -> list[Json]:
    if messages and messages[0]["role"] == "system":
        content = "\n\n".join(filter(None, [messages[0]["content"], instructions]))
        return [messages[0] | {"content": content}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


def _calls_as_text(message: Json, form: CallFormat) -> Json:
    if "tool_calls" not in message:
        return message
    fields = dict(message)
    calls = write_calls(form, fields.pop("tool_calls"))
    # A model leaves a line only before a call that it writes on lines of its own.
    gap = "\n" if message["content"] and "\n" in form.opening[0] else ""
    return fields | {"content": message["content"] + gap + calls}


def _results_as_text(messages: list[Json]) -> Iterator[Json]:
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            yield {"role": "user", "content": "\n".join(map(result_as_text, run))}
        else:
            yield from run


def _one_call_at_a_time(messages: list[Json]) -> Iterator[Json]:
    """Each call gets a message of its own, just before its result."""
    waiting: dict[str, list[Json]] = {}  # By the call's id, which need not be unique.
    for message in messages:
        if message["role"] == "tool":
            if calls := waiting.get(message.get("tool_call_id", "")):
                yield calls.pop(0)
        else:
            yield from (call for calls in waiting.values() for call in calls)
            waiting = {}
        for index, call in enumerate(message.get("tool_calls", ())):
            alone = {"role": "assistant", "content": ""} if index else message
            alone = alone | {"tool_calls": [call]}
            waiting.setdefault(call["id"], []).append(alone)
        if "tool_calls" not in message:
            yield message
    yield from (call for calls in waiting.values() for call in calls)


def _with_short_ids(message: Json) -> Json:
    """Mistral's templates take only nine letters and digits, and a chat may come from elsewhere."""

    def short(id: str) -> str:
        fits = re.fullmatch("[A-Za-z0-9]{9}", id)
        return id if fits else hashlib.sha256(id.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
    return message


def _alternating(messages: list[Json]) -> list[Json]:
    """For a template that wants one system message, and then user and assistant in turn."""
    turns: list[list[Json]] = []
    for message in messages:
        last = turns[-1][-1] if turns else {"role": "system"}
        role, has_called = message["role"], "tool_calls" in last
        if role == "system" and last["role"] != "system":
            role = "user"
        if role == "assistant" and not (message["content"] or "tool_calls" in message):
            continue  # Such as a reply that the token limit cut while it was thinking.
        if role == "user" and (last["role"] == "tool" or has_called):
            turns.append([{"role": "assistant", "content": "OK."}])
        if not turns or role != last["role"] or role == "tool" or has_called:
            turns.append([])
        turns[-1].append(message | {"role": role})
    return [joined(*turn) for turn in turns]
