"""The items of a conversation: read from a request, and turned into chat messages."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import BeforeValidator, ConfigDict, model_validator

from deployments.http.bodies import Body
from deployments.openai.custom_tools import as_arguments
from deployments.openai.reply import Json
from deployments.openai.responses.tools import Tools, full_name
from operators.generation.images.parts import Content, image_part, is_image, joined
from operators.interface.errors import FieldError, unknown_name
from operators.interface.validation import parse

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


def item_id(kind: str, response_id: str, place: object) -> str:
    """It holds its response's id, by which an `item_reference` is found."""
    return f"{_ID_PREFIXES.get(kind, 'item')}_{response_id.removeprefix('resp_')}_{place}"


def response_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


def output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _texts(content: Any) -> Any:
    return list(map(_text_of, content)) if isinstance(content, list) else [content]


def _text_of(part: Any) -> str:
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
    raise ValueError('only text is supported, in parts like {"type": "input_text", "text": ...}')


def _input_parts(content: Any) -> Any:
    if isinstance(content, str):
        return _parts("input_text", [content])
    return list(map(_input_part, content)) if isinstance(content, list) else content


def _input_part(part: Any) -> Json:
    if not is_image(part):
        return {"type": "input_text", "text": _text_of(part)}
    image = image_part(part)["image_url"]
    return {"type": "input_image", "image_url": image["url"], "detail": image["detail"]}


def _with_checked_images(output: Any) -> Any:
    if not isinstance(output, list):
        return output
    return [_input_part(part) if is_image(part) else part for part in output]


Texts = Annotated[list[str], BeforeValidator(_texts)]
InputParts = Annotated[list[Json], BeforeValidator(_input_parts)]


class _Item(Body):
    id: str | None = None

    def fields(self) -> Json:
        """In the one form in which items are stored and listed."""
        return self.model_dump(exclude={"id"}, exclude_none=True)


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: InputParts

    @model_validator(mode="after")
    def _no_image_in_a_reply(self) -> Self:
        if self.role == "assistant" and any(map(is_image, self.content)):
            raise FieldError("content", "an assistant's message holds only text")
        return self

    def fields(self) -> Json:
        if self.role == "assistant":
            return {"role": self.role, "content": [output_text(p["text"]) for p in self.content]}
        return {"role": self.role, "content": self.content}


class _Reasoning(_Item):
    content: Texts = []
    summary: Texts = []

    def fields(self) -> Json:
        content = _parts("reasoning_text", self.content)
        return {"content": content, "summary": _parts("summary_text", self.summary)}


class _Call(_Item):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call):
    arguments: str = "{}"


class _CustomCall(_Call):
    input: str = ""


class _CallOutput(_Item):
    call_id: str = ""
    output: InputParts

    def fields(self) -> Json:
        has_image = any(map(is_image, self.output))
        return {"call_id": self.call_id, "output": self.output if has_image else _text(self.output)}


class _AddedTools(_Item):
    role: Literal["developer"] = "developer"
    tools: Tools


class _FoundTools(_Item):
    call_id: str = ""
    tools: Tools


class _HostedItem(_Item):
    """A hosted tool's call or output, from a part of the conversation that OpenAI answered."""

    model_config = ConfigDict(extra="allow")

    output: Annotated[Any, BeforeValidator(_with_checked_images)] = None


class _Reference(_Item):
    id: str


_SCHEMAS: dict[str, type[_Item]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "function_call_output": _CallOutput,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _CallOutput,
    "additional_tools": _AddedTools,
    "tool_search_output": _FoundTools,
    "item_reference": _Reference,
}


def read_items(given: Any) -> list[Json]:
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise FieldError("input", "must be a string or a list of items")
    return [_read_item(item, f"input.{index}") for index, item in enumerate(given)]


def _read_item(given: Any, place: str) -> Json:
    if not isinstance(given, Mapping):
        raise FieldError(place, 'must be an object, such as {"role": "user", "content": "Hi"}')
    is_reference = "id" in given and "role" not in given
    kind = str(given.get("type") or ("item_reference" if is_reference else "message"))
    if kind not in _SCHEMAS and not _is_hosted(kind):
        raise FieldError(f"{place}.type", unknown_name("item type", kind, _SCHEMAS))
    try:
        item = parse(_SCHEMAS.get(kind, _HostedItem), given)
    except FieldError as error:
        raise FieldError(f"{place}.{error.field}", error.problem) from None
    return {"type": kind, "id": item.id, "status": "completed", **item.fields()}


def _is_hosted(kind: str) -> bool:
    is_tool_use = kind.endswith(("_call", "_call_output")) or kind.startswith("mcp_")
    return is_tool_use and not kind.startswith(("function", "tool_call"))


def with_own_ids(items: Sequence[Json], response_id: str) -> list[Json]:
    """Each item keeps its id if that tells it from the others, since a list is paged by id."""
    by_id: dict[str, Json] = {}
    for index, item in enumerate(items):
        if not item["id"] or item["id"] in by_id:
            item = item | {"id": item_id(item["type"], response_id, f"in{index}")}
        by_id[item["id"]] = item
    return list(by_id.values())


def chat_messages(instructions: str | None, items: Sequence[Json]) -> list[Json]:
    """The reasoning, text and calls of one reply are several items, but one message."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        match item:
            case {"type": "reasoning"}:
                if text := _text(item["content"] or item["summary"]):
                    _append(_reply(messages), "reasoning_content", text)
            case {"type": "message", "role": "assistant"}:
                _append(_reply(messages), "content", _text(item["content"]))
            case {"type": "function_call"}:
                _add_call(messages, item, item["arguments"])
            case {"type": "custom_tool_call"}:
                _add_call(messages, item, as_arguments(item["input"]))
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": id}:
                content = _content(item["output"])
                messages.append({"role": "tool", "tool_call_id": id, "content": content})
            case {"type": "additional_tools" | "tool_search_output"}:
                pass  # Their tools join those of the request.
            case {"type": kind} if kind != "message":
                _add_hosted(messages, item)
            case {"role": "user"}:
                messages.append({"role": "user", "content": _content(item["content"])})
            case _:
                _add_system(messages, _content(item["content"]))
    if not messages:
        raise FieldError("input", "is empty; give a string or at least one message")
    return messages


def _add_call(messages: list[Json], item: Json, arguments: str) -> None:
    function = {"name": full_name(item["name"], item.get("namespace")), "arguments": arguments}
    call = {"id": item["call_id"], "type": "function", "function": function}
    _reply(messages).setdefault("tool_calls", []).append(call)


def _add_system(messages: list[Json], content: Content) -> None:
    """Many templates take only one system message, so neighbouring texts are joined."""
    last = messages[-1] if messages else {}
    follows_text = last.get("role") == "system" and isinstance(last["content"], str)
    if follows_text and isinstance(content, str):
        _append(last, "content", content)
    else:
        messages.append({"role": "system", "content": content})


def _add_hosted(messages: list[Json], item: Json) -> None:
    """The model has no such tool, so it reads the item as JSON, and then sees its images."""
    fields, images = {k: v for k, v in item.items() if k not in ("id", "status")}, []
    if isinstance(output := item.get("output"), list):
        images = [image_part(part) for part in output if is_image(part)]
        fields["output"] = [part for part in output if not is_image(part)]
    text = orjson.dumps(fields).decode()
    if item["type"].endswith(("_output", "_response")):
        messages.append({"role": "user", "content": joined([text, *images])})
    else:
        _append(_reply(messages), "content", text)
        if images:  # A call may hold its own output.
            messages.append({"role": "user", "content": images})


def _reply(messages: list[Json]) -> Json:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _append(message: Json, field: str, text: str) -> None:
    message[field] = "\n".join(filter(None, [message.get(field), text]))


def _parts(kind: str, texts: Sequence[str]) -> list[Json]:
    return [{"type": kind, "text": text} for text in texts]


def _text(parts: Sequence[Json]) -> str:
    return "\n".join(part["text"] for part in parts)


def _content(parts: str | Sequence[Json]) -> Content:
    if isinstance(parts, str):
        return parts
    return joined(image_part(part) if is_image(part) else part["text"] for part in parts)
