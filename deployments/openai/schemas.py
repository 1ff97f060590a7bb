"""OpenAI's request bodies. Unknown fields are ignored, and null means unset."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from operators.errors import FieldError
from operators.generation.options import Count, GenerationOptions, SharedOptions
from operators.generation.request.schemas import CheckedPrompts
from operators.validation import JsonObject, as_list

DEFAULTS = GenerationOptions(do_sample=True, top_k=0, penalize_prompt=False)


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    # OpenAI's fields that cannot be honoured, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _set_fields_only(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        for name, harmless in cls.unsupported.items():
            if data.get(name) not in (None, *harmless):
                raise FieldError(name, "is not supported; leave it out")
        return {name: value for name, value in data.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(SharedOptions[None], Body):
    model: str | None = Field(None, description="An endpoint's name, or its model string.")
    n: int = Field(1, ge=1, le=128)
    max_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str] | None)
    @classmethod
    def _without_empty_strings(cls, stop: Any) -> Any:
        stop = as_list(stop)
        return [string for string in stop if string != ""] if isinstance(stop, list) else stop

    def options(self, max_tokens: int | None, logprobs: int | None) -> GenerationOptions:
        shared = {name: getattr(self, name) for name in SharedOptions.model_fields}
        # OpenAI has no do_sample: a temperature asks for sampling, and a top_p of 0 is greedy.
        sample = False if self.top_p == 0 else None if self.temperature is None else True
        return GenerationOptions.model_construct(
            do_sample=sample,
            max_new_tokens=max_tokens,
            num_return_sequences=self.n,
            logprobs=logprobs,
            output_scores=False,
            **shared,
        )


class CompletionBody(GenerationBody):
    unsupported = {"suffix": ("",)}

    prompt: CheckedPrompts = Field(description="A string, token ids, or a list of either.")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: int | None = Field(None, description="Only the value of n, which ranks nothing.")

    @model_validator(mode="after")
    def _ranks_nothing(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise FieldError("best_of", "is not supported unless it equals n; leave it out")
        return self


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
    unsupported = {"function_call": (), "audio": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str, BeforeValidator(_joined_text, json_schema_input_type=str | list[dict[str, Any]])
    ] = ""
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None


class Function(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    description: str | None = None
    parameters: JsonObject = {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(Body):
    type: Literal["function"]
    function: Function


class ChatBody(GenerationBody):
    unsupported = {
        "audio": (),
        "function_call": (),
        "functions": ([],),
        "modalities": (["text"],),
        "prediction": (),
        "reasoning_effort": ("none",),
        "web_search_options": (),
    }

    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Any = Field("auto", description='"auto", "none", "required" or one function.')
    parallel_tool_calls: bool = True


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1)
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[int]
