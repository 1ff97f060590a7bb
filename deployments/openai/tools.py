"""Tools on their way in: what the chat template is given, and the grammar that forces a call."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from deployments.openai.schemas import ChatBody, ChatMessage, Function
from operators.errors import FieldError, unknown_name
from operators.generation.text.constraints import CONSTRAINTS, json_rule, schema_of
from operators.generation.text.grammar import NO_FORCING
from operators.validation import check_json

Json = dict[str, Any]

_MAX_FORCED_CALLS = 16


@dataclass(frozen=True)
class ToolPlan:
    request: Json  # Fields of the generation request.
    names: frozenset[str] = frozenset()  # The functions whose calls to look for in the reply.


def describes_tools(template: str | None) -> bool:
    """Whether it tells the model to call tools in the Hermes/Qwen or the Llama 3 form."""
    text = template or ""
    return "tools" in text and ("<tool_call>" in text or "ipython" in text)


def plan_tools(body: ChatBody, template: str | None) -> ToolPlan:
    knows_tools = describes_tools(template)
    functions, forced = _chosen(body)
    request: Json = {"messages": template_messages(body.messages, knows_tools)}
    if not functions:
        return ToolPlan(request)
    for name in CONSTRAINTS:
        if name != "response_format" and getattr(body, name) is not None:
            raise FieldError(
                name, "leaves no way to call a tool; use response_format, or tool_choice 'none'"
            )
    if knows_tools:
        request["tools"] = [tool.model_dump(exclude_none=True) for tool in body.tools]
    elif forced:
        request["messages"][-1]["content"] += _instructions(functions)
    else:
        raise FieldError(
            "tool_choice",
            "'auto' needs a chat template that describes tools in the Hermes/Qwen or "
            "the Llama 3 form, and this model's does not. Use 'required', name one function, or "
            "serve another model.",
        )

    calls = [_call_schema(function) for function in functions]
    answer = schema_of(body.response_format) if body.response_format else None
    if forced:
        many = body.parallel_tool_calls and body.tool_choice == "required"
        more = f' ("\\n" call){{0,{_MAX_FORCED_CALLS - 1}}}' if many else ""
        request |= _constrained(f"start: call{more}\ncall: {json_rule(_any_of(calls))}")
    elif answer is not None:
        request |= _constrained(f"start: {json_rule(_any_of([*calls, _without_id(answer)]))}")
    return ToolPlan(request, frozenset(function.name for function in functions))


def template_messages(messages: Sequence[ChatMessage], knows_tools: bool) -> list[Json]:
    return [_for_template(m) if knows_tools else _as_plain_text(m) for m in messages]


def _constrained(rules: str) -> Json:
    # Forcing would turn fixed text such as "</s>" into a control token, which the rules refuse.
    return {"grammar": NO_FORCING + rules, "response_format": None}


def _chosen(body: ChatBody) -> tuple[list[Function], bool]:
    """The functions that may be called, and whether one must be."""
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise FieldError("tools", "two functions have the same name; give each its own")
    match body.tool_choice:
        case "none":
            return [], False
        case "auto":
            return list(functions.values()), False
        case "required" | {"type": "function"} if not functions:
            raise FieldError("tool_choice", "asks for a call, so tools must not be empty")
        case "required":
            return list(functions.values()), True
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in functions:
                raise FieldError("tool_choice", unknown_name("function", name, functions))
            return [functions[name]], True
    raise FieldError(
        "tool_choice",
        "must be 'auto', 'none', 'required' or "
        '{"type": "function", "function": {"name": ...}}',
    )


def _for_template(message: ChatMessage) -> Json:
    fields = message.model_dump(exclude_none=True, exclude={"tool_calls"})
    if message.role == "developer":
        fields["role"] = "system"
    if message.tool_calls:
        fields["tool_calls"] = [call.model_dump() for call in message.tool_calls]
        # Templates expect objects, and write the JSON themselves.
        for call in fields["tool_calls"]:
            call["function"]["arguments"] = _parsed(call["function"]["arguments"])
    return fields


def _as_plain_text(message: ChatMessage) -> Json:
    """For a template that would drop tool calls, and has no role for their results."""
    fields = _for_template(message)
    if message.role == "tool":
        return {"role": "user", "content": f"The function returned: {message.content}"}
    calls = [json.dumps(call["function"]) for call in fields.pop("tool_calls", ())]
    return fields | {"content": "\n".join(filter(None, [message.content, *calls]))}


def _parsed(arguments: str) -> Any:
    try:
        return check_json(json.loads(arguments or "{}"))
    except (ValueError, RecursionError):  # A call that was cut short is still history.
        return arguments


def _instructions(functions: Sequence[Function]) -> str:
    described = "\n".join(function.model_dump_json(exclude_none=True) for function in functions)
    form = '{"name": ..., "arguments": {...}}'
    return f"\n\nAnswer with a call to one of these functions, in the form {form}:\n{described}"


def _call_schema(function: Function) -> Json:
    parameters = _without_id(function.parameters) | {"type": "object"}
    arguments = _moved(parameters, "/properties/arguments")
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _without_id(schema: Mapping[str, Any]) -> Json:
    """References would start from an `$id`, and not from the schema that this one joins."""
    return {key: value for key, value in schema.items() if key != "$id"}


def _any_of(schemas: Sequence[Mapping[str, Any]]) -> Json:
    return {"anyOf": [_moved(schema, f"/anyOf/{index}") for index, schema in enumerate(schemas)]}


def _moved(schema: Any, path: str) -> Any:
    """The schema as it must read at `path` in another, for its own references to hold."""
    if isinstance(schema, list):
        return [_moved(item, path) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _moved(value, path) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = f"#{path}{target[1:]}"
    return moved
