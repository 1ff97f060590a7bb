"""OpenAI's request bodies. Unknown fields are ignored, and null means unset."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    TypeAdapter,
    field_validator,
    model_validator,
)

from deployments.http.bodies import Body
from deployments.openai.dialects import in_our_terms
from operators.errors import FieldError
from operators.generation.options import (
    VENDOR_DEFAULTS,
    Count,
    GenerationOptions,
    SharedOptions,
    vendor_options,
)
from operators.generation.request.chat import MAX_TOOLS
from operators.generation.request.schemas import CheckedPrompts
from operators.generation.text.call_formats import NAME
from operators.validation import JsonObject, as_list

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
DEFAULTS = VENDOR_DEFAULTS


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(False, description="Every chunk has the usage so far.")


class GenerationBody(SharedOptions[None], Body):
    model: str | None = Field(None, description="An endpoint's name, or its model string.")
    n: int = Field(1, ge=1, le=128)
    max_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    best_of: int | None = Field(None, description="Only the value of n, which ranks nothing.")
    request_id: str | None = Field(None, max_length=256, description="Goes into the reply's id.")
    return_token_ids: bool = Field(False, description="Adds `token_ids` and `prompt_token_ids`.")
    return_tokens_as_token_ids: bool = Field(False, description="In logprobs, as `token_id:7`.")

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return in_our_terms(fields, cls.model_fields)

    @model_validator(mode="after")
    def _ranks_nothing(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise FieldError("best_of", "is not supported unless it equals n; leave it out")
        return self

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str] | None)
    @classmethod
    def _without_empty_strings(cls, stop: Any) -> Any:
        stop = as_list(stop)
        return [string for string in stop if string != ""] if isinstance(stop, list) else stop

    def options(self, max_tokens: int | None, logprobs: int | None) -> GenerationOptions:
        own = {"max_new_tokens": max_tokens, "num_return_sequences": self.n, "logprobs": logprobs}
        return vendor_options(self, **own)


class CompletionBody(GenerationBody):
    unsupported = {"suffix": ("",)}

    prompt: CheckedPrompts = Field(description="A string, token ids, or a list of either.")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    add_special_tokens: bool = Field(True, description="The tokenizer adds its BOS, if it has one.")


def _joined_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        is_text = isinstance(part, dict) and part.get("type") == "text"
        if not (is_text and isinstance(part.get("text"), str)):
            raise ValueError('only parts of the form {"type": "text", "text": ...} are supported')
    return "\n".join(part["text"] for part in content)


class CalledFunction(Body):
    name: str
    arguments: str = "{}"


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Body):
    unsupported = {"function_call": (), "audio": (), "images": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str, BeforeValidator(_joined_text, json_schema_input_type=str | list[dict[str, Any]])
    ] = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


_MESSAGES = TypeAdapter(list[ChatMessage])


class Function(Body):
    name: str = Field(pattern=f"^{NAME}$")
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = Field(False, description="Refuses a schema that cannot be enforced in full.")


class Tool(Body):
    type: Literal["function"]
    function: Function


class TemplateFields(Body):
    """vLLM's fields for the chat template."""

    chat_template_kwargs: JsonObject = Field({}, description="The template's variables.")
    documents: list[JsonObject] | None = Field(None, description="For a template that cites them.")
    add_generation_prompt: bool | None = Field(None, description="Default: unless continuing.")
    continue_final_message: bool | None = Field(None, description="Leaves the last message open.")
    add_special_tokens: bool | None = Field(None, description="Default: only for a `prompt`.")

    def template_kwargs(self) -> dict[str, Any]:
        given = {n: v for n in TemplateFields.model_fields if (v := getattr(self, n)) is not None}
        variables: dict[str, Any] = given.pop("chat_template_kwargs")
        return variables | given


class ChatFields(TemplateFields):
    """All that shapes a chat's prompt, besides its messages."""

    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Any = Field(
        "auto", description='"auto", "none", "required", one function, or `allowed_tools`.'
    )
    reasoning_effort: Effort | None = Field(None, description='"none" and "minimal" are off.')

    def chat_fields(self, messages: list[ChatMessage]) -> dict[str, Any]:
        """Arguments for `chat_request`."""
        return {
            "messages": _MESSAGES.dump_python(messages, exclude_none=True),
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools],
            "tool_choice": self.tool_choice,
            "reasoning_effort": self.reasoning_effort,
            "template_kwargs": self.template_kwargs(),
        }


class ChatBody(GenerationBody, ChatFields):
    unsupported = {
        "audio": (),
        "echo": (False,),
        "function_call": (),
        "functions": ([],),
        "modalities": (["text"],),
        "prediction": (),
        "web_search_options": (),
    }

    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    parallel_tool_calls: bool = True
    include_reasoning: bool = Field(True, description="False leaves `reasoning_content` out.")


class TokenizeBody(ChatFields):
    unsupported = {"chat_template": ("",)}

    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1)
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[int]
