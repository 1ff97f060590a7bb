"""OpenAI's request bodies. Unknown fields are ignored, and null means unset."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from operators.errors import FieldError
from operators.generation.request.schemas import JsonObject


def _stop_strings(stop: str | list[str]) -> list[str]:
    return [string for string in ([stop] if isinstance(stop, str) else stop) if string]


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


class Sampling(Body):
    """The fields that generation requests have under the same name, and check themselves."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float | None = None
    seed: int | None = None
    stop: Annotated[str | list[str], AfterValidator(_stop_strings)] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    response_format: JsonObject | None = None
    json_schema: JsonObject | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class GenerationBody(Sampling):
    model: str | None = Field(None, description="An endpoint's name, or its model string.")
    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=0, lt=2**31)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def native_options(self) -> dict[str, Any]:
        return self.model_dump(include=set(Sampling.model_fields)) | {
            # OpenAI's top_p of 0 keeps only the best token; a generation request's keeps all.
            "do_sample": self.top_p != 0,
            "penalize_prompt": False,
            "num_return_sequences": self.n,
            "streaming": True,
            "interleave": True,
        }

    def own_name(self, native: str) -> str:
        """The field of this body that a field of the generation request came from."""
        return {"num_return_sequences": "n", "max_new_tokens": "max_tokens"}.get(native, native)


class CompletionBody(GenerationBody):
    unsupported = {"suffix": ("",)}

    prompt: Any = Field(description="A string, a list of token ids, or a list of either.")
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
        match part:
            case {"type": "text", "text": str()}:
                pass
            case _:
                raise ValueError(
                    'only parts of the form {"type": "text", "text": ...} are supported'
                )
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
    max_completion_tokens: int | None = Field(None, ge=0, lt=2**31)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Any = Field("auto", description='"auto", "none", "required" or one function.')
    parallel_tool_calls: bool = True

    def own_name(self, native: str) -> str:
        from_tools = native == "grammar" and self.grammar is None
        return "tools" if from_tools else super().own_name(native)


class EmbeddingBody(Body):
    model: str | None = None
    input: Any = Field(description="A string, or a list of strings.")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1)
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[int]
