"""Turns a chat in OpenAI's shape into a request. Every chat-like API translates to that shape."""

import re
import secrets
import string
from collections.abc import Mapping, Sequence
from typing import Any

from operators.generation.options import GenerationOptions
from operators.generation.request.request import GenerationRequest
from operators.generation.text.chat_template import Chat
from operators.generation.text.formats.patterns import NAME
from operators.generation.text.template_fit import ToolChoice
from operators.interface.errors import FieldError, unknown_name

Json = dict[str, Any]

MAX_TOOLS = 128
_NAMED = '{"type": "function", "function": {"name": ...}}'
_BILLING_LINE = re.compile(r"\s*x-anthropic-billing-header:.*\n*", re.IGNORECASE)


def new_call_id() -> str:
    """An id for a tool call. Mistral's templates take back only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def chat_request(
    messages: Sequence[Json],
    options: GenerationOptions,
    *,
    defaults: GenerationOptions | None = None,
    tools: Sequence[Json] = (),
    tool_choice: Any = "auto",
    parallel_tool_calls: bool = True,
    reasoning_effort: str | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
) -> GenerationRequest:
    """A request whose one prompt is a `Chat`, and whose reply is read as a chat's.

    Its events hold `Reasoning` apart from `Text`, and calls as `ToolCallPiece`s. This does little
    work: the tokenizer fits the conversation to the model's template, and makes the grammar.

    - `messages` have a `role` (system, developer, user, assistant or tool) and a `content`,
      which is a string or has images as `parts.joined` gives them.
      An assistant's may have `reasoning_content` and `tool_calls`, each of which is
      `{"id", "type": "function", "function": {"name", "arguments"}}` with the arguments as JSON
      text or as an object. A tool's has a `tool_call_id`. Leave out what is unset.
    - `tools` are `{"type": "function", "function": {"name", "description", "parameters",
      "strict"}}`, where only the name is needed.
    - `tool_choice` is "auto", "none", "required", `{"type": "function", "function": {"name"}}` or
      `{"type": "allowed_tools", "allowed_tools": {"mode", "tools"}}`.
    - `reasoning_effort` "none" or "minimal" switches thinking off, "low", "medium", "high", "xhigh"
      or "max" switches it on, and None leaves it to the template. `template_kwargs` reach the
      template, and beat it.

    Errors, here and from the request's run, name `messages`, `tools` or `tool_choice`.
    """
    choice = _tool_choice(tool_choice, _names(tools), parallel_tool_calls)
    messages, variables = _without_billing_line(messages), dict(template_kwargs or {})
    chat = Chat(messages, tools if choice else None, variables, choice, reasoning_effort)
    return GenerationRequest(
        prompts=[chat], options=options, defaults=defaults, use_model_config=True
    )


def _without_billing_line(messages: Sequence[Json]) -> Sequence[Json]:
    """Claude Code opens its system prompt with a line for Anthropic's servers, which gateways pass
    on to any API. The line changes with every request, so it would defeat the prefix cache."""
    first, *rest = messages
    is_system = first["role"] in ("system", "developer") and isinstance(first["content"], str)
    if not (is_system and (line := _BILLING_LINE.match(first["content"]))):
        return messages
    text = first["content"][line.end() :]
    return [first | {"content": text}, *rest] if text or not rest else rest


def _names(tools: Sequence[Json]) -> list[str]:
    names = [tool["function"]["name"] for tool in tools]
    if len(names) > MAX_TOOLS:
        raise FieldError(
            "tools", f"there are {len(names)}, and the limit is {MAX_TOOLS}; give fewer"
        )
    if len(set(names)) < len(names):
        raise FieldError("tools", "two functions have the same name; give each its own")
    if not all(re.fullmatch(NAME, name) for name in names):
        raise FieldError("tools", f"each function's name must match {NAME}")
    return names


def _tool_choice(given: Any, names: list[str], parallel: bool) -> ToolChoice | None:
    match given:
        case "required" if not names:
            raise FieldError("tool_choice", "asks for a call, but there is no tool to call")
        case "auto" | "required" if names:
            return ToolChoice(names, given == "required", parallel)
        case "auto" | "none":
            return None
        case {"type": "function"}:
            return ToolChoice([_chosen(given, names)], required=True, parallel=False)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)},
        }:
            chosen = dict.fromkeys(_chosen(tool, names) for tool in allowed)
            return _tool_choice(mode, list(chosen), parallel)
    allowed_form = '{"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}'
    raise FieldError(
        "tool_choice", f"must be 'auto', 'none', 'required', {_NAMED} or {allowed_form}"
    )


def _chosen(tool: Any, names: list[str]) -> str:
    match tool:
        case _ if not names:
            raise FieldError("tool_choice", "names a function, so tools must not be empty")
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in names:
                raise FieldError("tool_choice", unknown_name("function", name, names))
            return name
    raise FieldError("tool_choice", f"must name a function as {_NAMED}")
