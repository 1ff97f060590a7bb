"""Turns a chat in OpenAI's shape into a request. Every chat-like API translates to that shape."""

import secrets
import string
from collections.abc import Mapping, Sequence
from typing import Any

from operators.errors import FieldError, unknown_name
from operators.generation.options import GenerationOptions
from operators.generation.request.request import GenerationRequest, ToolChoice
from operators.generation.text.chat_template import Conversation

Json = dict[str, Any]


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
    """A request whose one prompt is a `Conversation`, and whose reply is read as a chat's.

    Its events hold `Reasoning` apart from `Text`, and calls as `ToolCallPiece`s. This does little
    work: the tokenizer fits the conversation to the model's template, and makes the grammar.

    - `messages` have a `role` (system, developer, user, assistant or tool) and a string `content`.
      An assistant's may have `reasoning_content` and `tool_calls`, each of which is
      `{"id", "type": "function", "function": {"name", "arguments"}}` with the arguments as JSON
      text or as an object. A tool's has a `tool_call_id`. Leave out what is unset.
    - `tools` are `{"type": "function", "function": {"name", "description", "parameters",
      "strict"}}`, where only the name is needed.
    - `tool_choice` is "auto", "none", "required", `{"type": "function", "function": {"name"}}` or
      `{"type": "allowed_tools", "allowed_tools": {"mode", "tools"}}`.
    - `reasoning_effort` "none" or "minimal" switches thinking off, any other word switches it on,
      and None leaves it to the template. `template_kwargs` reach the template, and beat it.

    Errors, here and from the request's run, name `messages`, `tools` or `tool_choice`.
    """
    choice = _tool_choice(tool_choice, [t["function"]["name"] for t in tools], parallel_tool_calls)
    conversation = Conversation(messages, tools if choice else None, template_kwargs or {})
    return GenerationRequest(
        prompts=[conversation], options=options, defaults=defaults, tool_choice=choice
    )


def _tool_choice(given: Any, listed: Sequence[str], parallel: bool) -> ToolChoice | None:
    names = set(listed)
    if len(names) < len(listed):
        raise FieldError("tools", "two functions have the same name; give each its own")
    match given:
        case "required" | {"type": "function"} if not names:
            raise FieldError("tool_choice", "asks for a call, so tools must not be empty")
        case "auto" | "required" if names:
            return ToolChoice(names, given == "required", parallel)
        case "auto" | "none":
            return None
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in names:
                raise FieldError("tool_choice", unknown_name("function", name, names))
            return ToolChoice({name}, required=True, parallel=False)
    named = '{"type": "function", "function": {"name": ...}}'
    raise FieldError("tool_choice", f"must be 'auto', 'none', 'required' or {named}")
