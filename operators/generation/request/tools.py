"""Offers tools to a model: in its prompt, and through a grammar if the reply is constrained."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import orjson

from operators.errors import FieldError
from operators.generation.options import CONSTRAINTS
from operators.generation.request.request import GenerationRequest
from operators.generation.text.chat_template import Conversation
from operators.generation.text.constraints import json_rule, schema_of
from operators.generation.text.grammar import NO_FORCING

Json = dict[str, Any]

_MAX_FORCED_CALLS = 16


def with_tools(request: GenerationRequest, template: str | None) -> GenerationRequest:
    """Fits a request of one conversation to its `tool_choice` and the model's chat template."""
    [given], choice, options = request.prompts, request.tool_choice, request.options
    assert isinstance(given, Conversation)
    messages = template_messages(given.messages, template)
    if choice is None:
        return replace(request, prompts=[replace(given, messages=messages, tools=None)])
    for name in CONSTRAINTS:
        if name != "response_format" and getattr(options, name) is not None:
            raise FieldError(
                name, "leaves no way to call a tool; use response_format, or tool_choice 'none'"
            )
    functions = [t["function"] for t in given.tools or () if t["function"]["name"] in choice.names]
    if not _describes_tools(template):
        if not choice.required:
            raise FieldError(
                "tool_choice",
                "'auto' needs a chat template that describes tools in the Hermes/Qwen or "
                "the Llama 3 form, and this model's does not. Use 'required', name one function, "
                "or serve another model.",
            )
        messages[-1]["content"] += _instructions(functions)
        request = replace(request, prompts=[replace(given, messages=messages, tools=None)])

    calls = [_call_schema(function) for function in functions]
    answer = schema_of(options.response_format) if options.response_format else None
    if choice.required:
        more = f' ("\\n" call){{0,{_MAX_FORCED_CALLS - 1}}}' if choice.parallel else ""
        rules = f"start: call{more}\ncall: {json_rule(_any_of(calls))}"
    elif answer is not None:
        rules = f"start: {json_rule(_any_of([*calls, _without_id(answer)]))}"
    else:
        return request
    # Forcing would turn fixed text such as "</s>" into a control token, which the rules refuse.
    constraint = {"grammar": NO_FORCING + rules, "response_format": None}
    return replace(request, options=options.model_copy(update=constraint))


def template_messages(messages: Sequence[Json], template: str | None) -> list[Json]:
    """Tool calls and their results become plain text if the template has no place for them."""
    return list(messages) if _describes_tools(template) else list(map(_as_plain_text, messages))


def _describes_tools(template: str | None) -> bool:
    """Whether it tells the model to call tools in the Hermes/Qwen or the Llama 3 form."""
    text = template or ""
    return "tools" in text and ("<tool_call>" in text or "ipython" in text)


def _as_plain_text(message: Json) -> Json:
    if message["role"] == "tool":
        return {"role": "user", "content": f"The function returned: {message['content']}"}
    fields = dict(message)
    calls = [json.dumps(call["function"]) for call in fields.pop("tool_calls", ())]
    return fields | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _instructions(functions: Sequence[Json]) -> str:
    described = b"\n".join(map(orjson.dumps, functions)).decode()
    form = '{"name": ..., "arguments": {...}}'
    return f"\n\nAnswer with a call to one of these functions, in the form {form}:\n{described}"


def _call_schema(function: Json) -> Json:
    parameters = _without_id(function["parameters"]) | {"type": "object"}
    arguments = _moved(parameters, "/properties/arguments")
    return {
        "type": "object",
        "properties": {"name": {"const": function["name"]}, "arguments": arguments},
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
