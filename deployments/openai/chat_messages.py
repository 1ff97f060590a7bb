"""The messages and the tools of a chat completion, in the forms of today and of older clients."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, TypeAdapter, model_validator

from deployments.http.bodies import Body
from deployments.openai.custom_tools import CustomFunction, as_arguments
from operators.generation.images.parts import Content, image_part, is_image, joined
from operators.generation.request.chat import Json
from operators.generation.text.formats.patterns import NAME
from operators.interface.validation import JsonObject


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list | str):
        raise ValueError("must be a string or a list of parts")
    return joined(map(_read_part, content)) if isinstance(content, list) else content


def _read_part(part: Any) -> str | Json:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case _ if is_image(part):
            return image_part(part)
    raise ValueError('only images and parts like {"type": "text", "text": ...} are supported')


class CalledFunction(Body):
    name: str
    arguments: str = "{}"


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        match fields:
            case {"type": "custom", "custom": {"name": name, "input": str(text)}}:
                function = {"name": name, "arguments": as_arguments(text)}
                return fields | {"type": "function", "function": function}
        return fields


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Content, BeforeValidator(_joined_parts)] = Field(
        "", validation_alias=AliasChoices("content", "refusal")
    )
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: CalledFunction | None = Field(None, description="The older form of a call.")


_MESSAGES = TypeAdapter(list[ChatMessage])


def plain_messages(messages: list[ChatMessage]) -> Sequence[Json]:
    """In the form that `chat_request` takes, where every call and its result have an id."""
    plain: list[Json] = _MESSAGES.dump_python(messages, exclude_none=True)
    last_id = "unknown00"
    for index, message in enumerate(plain):
        if function := message.pop("function_call", None):
            last_id = f"call{index:05}"  # The same in every turn, so the prefix cache holds.
            call = {"id": last_id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        if message["role"] == "function":
            message |= {"role": "tool", "tool_call_id": last_id}
    return plain


class Function(Body):
    name: str = Field(pattern=f"^{NAME}$")
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = Field(False, description="Refuses a schema that cannot be enforced in full.")

    def as_function(self) -> Json:
        return self.model_dump(include=set(Function.model_fields), exclude_none=True)


class Tool(Body):
    type: Literal["function", "custom"]
    function: Function | None = None
    custom: CustomFunction | None = None

    @model_validator(mode="after")
    def _has_its_definition(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f'must be {{"type": "{self.type}", "{self.type}": {{"name": ...}}}}')
        return self

    @property
    def definition(self) -> Function | CustomFunction:
        definition: Function | CustomFunction = getattr(self, self.type)
        return definition


def choice_of_functions(choice: Any) -> Any:
    """A `tool_choice` that names each custom tool as the function that stands for it."""
    match choice:
        case {"type": "custom", "custom": named}:
            return {"type": "function", "function": named}
        case {"type": "allowed_tools", "allowed_tools": {"tools": list(tools), **rest}}:
            allowed = rest | {"tools": list(map(choice_of_functions, tools))}
            return choice | {"allowed_tools": allowed}
    return choice
