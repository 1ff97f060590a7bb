"""A body as a chat in OpenAI's shape, which the request layer takes."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from deployments.anthropic import schemas
from deployments.anthropic.signatures import hidden_thinking
from operators.generation.images.parts import Content, image_part, joined
from operators.generation.options import VENDOR_DEFAULTS, GenerationOptions, vendor_options
from operators.generation.request.chat import Json, chat_request
from operators.generation.request.request import GenerationRequest
from operators.interface.errors import FieldError

_ONLY_ROLE = {"tool_result": "user", "image": "user"} | dict.fromkeys(
    ("tool_use", "thinking", "redacted_thinking"), "assistant"
)


def to_request(body: schemas.CountBody) -> GenerationRequest:
    messages, variables = _messages(body), body.chat_template_kwargs
    if messages[-1]["role"] == "assistant":
        if "tool_calls" in messages[-1]:
            raise FieldError("messages", "end with a tool_use; add a message with its tool_result")
        if messages[-1]["content"]:
            variables = {"continue_final_message": True} | variables
        elif len(messages) > 1:
            messages.pop()
    return chat_request(
        messages,
        _options(body),
        defaults=VENDOR_DEFAULTS,
        tools=[_function(tool) for tool in body.tools if not tool.is_hosted],
        tool_choice=_tool_choice(body.tool_choice, body.tools),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        reasoning_effort=body.output_config.effort if body.thinking.is_on else "none",
        template_kwargs=variables,
    )


def own_name(body: schemas.CountBody, field: str) -> str:
    """What this API calls a field that the request layer has refused."""
    names = {"max_new_tokens": "max_tokens"}
    if body.stop_sequences:
        names["stop"] = "stop_sequences"
    if body.output_config.format or body.output_format:
        names["response_format"] = "output_format" if body.output_format else "output_config.format"
    return names.get(field, field)


def _options(body: schemas.CountBody) -> GenerationOptions:
    own: dict[str, Any] = {}
    if isinstance(body, schemas.MessagesBody):
        own["max_new_tokens"] = body.max_tokens
    if body.thinking.budget_tokens is not None:
        own["thinking_token_budget"] = body.thinking.budget_tokens
    if body.stop_sequences is not None:
        own["stop"] = [*body.stop_sequences, *(body.stop or ())]
    if wanted := body.output_config.format or body.output_format:
        schema = {"schema": wanted.json_schema}
        own["response_format"] = {"type": "json_schema", "json_schema": schema}
    return vendor_options(body, **own)


def _messages(body: schemas.CountBody) -> list[Json]:
    for at, message in enumerate(body.messages):
        for index, block in enumerate(message.content):
            if (role := _ONLY_ROLE.get(block.type, message.role)) != message.role:
                problem = f"a {block.type} block belongs in a message with the role {role!r}"
                raise FieldError(f"messages.{at}.content.{index}", problem)
    messages = [{"role": "system", "content": system}] if (system := _content(body.system)) else []
    for role, same in groupby(body.messages, key=lambda message: message.role):  # Are one turn.
        messages += _turn(role, [block for message in same for block in message.content])
    return messages


def _turn(role: str, blocks: Sequence[schemas.Block]) -> list[Json]:
    """Each tool result becomes a message of its own, ahead of what else the user says."""
    message: Json = {"role": role, "content": _content(blocks)}
    thoughts = [block for block in blocks if isinstance(block, schemas.ThinkingBlock)]
    if thinking := "".join(each.thinking or hidden_thinking(each.signature) for each in thoughts):
        message["reasoning_content"] = thinking
    if calls := [_call(block) for block in blocks if isinstance(block, schemas.ToolUseBlock)]:
        message["tool_calls"] = calls
    results = [_result(block) for block in blocks if isinstance(block, schemas.ToolResultBlock)]
    return results if results and not message["content"] else [*results, message]


def _content(blocks: Iterable[schemas.Block]) -> Content:
    return joined(_pieces(blocks))


def _pieces(blocks: Iterable[schemas.Block]) -> list[str | Json]:
    parts: list[str | Json] = []
    for block in blocks:
        match block:
            case schemas.TextBlock():
                parts.append(block.text)
            case schemas.ImageBlock():
                parts.append(image_part({"source": block.source}))
            case schemas.DocumentBlock(source=schemas.PlainSource(data=data)):
                parts += [block.title, block.context, data]
            case schemas.DocumentBlock(source=schemas.BlockSource(content=content)):
                parts += [block.title, block.context, *_pieces(content)]
            case schemas.SearchResultBlock():
                parts += [block.title, block.source, *_pieces(block.content)]
            case schemas.ToolReferenceBlock():
                parts.append(f"The tool {block.tool_name} is available.")
            case schemas.HostedBlock():  # The model has no such tool, so it reads this as JSON.
                fields = _readable(block.model_dump(exclude={"cache_control"}))
                parts.append(json.dumps(fields, ensure_ascii=False))
    return list(filter(None, parts))


def _readable(value: Any) -> Any:
    """Without the encrypted fields and the files that hosted tools return."""
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    unreadable = ("encrypted_", "data") if value.get("type") == "base64" else "encrypted_"
    return {key: _readable(item) for key, item in value.items() if not key.startswith(unreadable)}


def _call(block: schemas.ToolUseBlock) -> Json:
    function = {"name": block.name, "arguments": block.input}
    return {"id": block.id, "type": "function", "function": function}


def _result(block: schemas.ToolResultBlock) -> Json:
    """Templates have no place for `is_error`, so the text says it."""
    content, label = _content(block.content), "Error: " if block.is_error else ""
    if isinstance(content, str):
        content = label + content
    elif label:
        content.insert(0, {"type": "text", "text": label})
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


def _function(tool: schemas.AnthropicTool) -> Json:
    examples = [
        f"Example: {json.dumps(given, ensure_ascii=False)}" for given in tool.input_examples
    ]
    function = {
        "name": tool.name,
        "description": "\n".join(filter(None, [tool.description, *examples])) or None,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def _tool_choice(
    choice: schemas.AnthropicToolChoice, tools: Sequence[schemas.AnthropicTool]
) -> str | Json:
    chosen = [
        t for t in tools if choice.type == "any" or (choice.type, choice.name) == ("tool", t.name)
    ]
    if chosen and all(tool.is_hosted for tool in chosen):
        problem = "needs a hosted tool, and the server runs none; use 'auto', or a tool of your own"
        raise FieldError("tool_choice", problem)
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        raise FieldError("tool_choice.name", "is required when the type is 'tool'")
    return {"type": "function", "function": {"name": choice.name}}
