"""OpenAI's request bodies. Unknown fields are ignored, and null means unset."""

from typing import Any, Literal, Self

from pydantic import (
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from deployments.endpoints.admission import check_body
from deployments.http.bodies import Body
from deployments.http.openapi import with_example
from deployments.openai.chat_messages import (
    ChatMessage,
    Function,
    Tool,
    choice_of_functions,
    plain_messages,
)
from deployments.openai.dialects import in_our_terms
from operators.generation.options import (
    VENDOR_DEFAULTS,
    Count,
    GenerationOptions,
    SharedOptions,
    vendor_options,
)
from operators.generation.request.chat import MAX_TOOLS
from operators.generation.request.schemas import CheckedPrompts
from operators.interface.errors import FieldError
from operators.interface.validation import JsonObject, Utf8, as_list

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

    def tier_used(self) -> dict[str, str]:
        """As at OpenAI, the reply names the tier if the request did."""
        tier = "flex" if self.service_tier == "flex" else "default"
        return {"service_tier": tier} if self.service_tier else {}

    def options(self, max_tokens: int | None, logprobs: int | None) -> GenerationOptions:
        own = {"max_new_tokens": max_tokens, "num_return_sequences": self.n, "logprobs": logprobs}
        return vendor_options(self, **own)

    def own_name(self, field: str) -> str:
        """What this body calls a field that the request layer has refused."""
        return {"num_return_sequences": "n", "max_new_tokens": "max_tokens"}.get(field, field)


class CompletionBody(GenerationBody):
    model_config = with_example(prompt="Once upon a time", max_tokens=20)

    suffix: Utf8 = Field("", description="The text after the reply, for a model that can infill.")
    prompt: CheckedPrompts = Field(description="A string, token ids, or a list of either.")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    add_special_tokens: bool = Field(True, description="The tokenizer adds its BOS, if it has one.")

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _may_be_empty_before_a_suffix(
        cls, prompt: Any, check: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        """An editor sends that when its cursor is at the start of a file."""
        return prompt if prompt == "" and info.data.get("suffix") else check(prompt)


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
    functions: list[Function] = Field(
        [], max_length=MAX_TOOLS, description="The older `tools`. A reply then has `function_call`."
    )
    function_call: Any = Field(None, description='"auto", "none" or {"name": ...}.')
    reasoning_effort: Effort | None = Field(None, description='"none" and "minimal" are off.')

    @field_validator("functions", mode="before")
    @classmethod
    def _within_the_limit_of_tools(cls, functions: Any) -> Any:
        check_body({"tools": functions})
        return functions

    @model_validator(mode="after")
    def _one_form_of_tools(self) -> Self:
        if self.functions and self.tools:
            raise FieldError("functions", "is the older form of tools; give only one of the two")
        match self.function_call:
            case None:
                return self
            case _ if "tool_choice" in self.model_fields_set:
                raise FieldError("function_call", "is the older form of tool_choice; give only one")
            case "auto" | "none":
                self.tool_choice = self.function_call
            case {"name": str(name)}:
                self.tool_choice = {"type": "function", "function": {"name": name}}
            case _:
                raise FieldError("function_call", 'must be "auto", "none" or {"name": ...}')
        return self

    def chat_fields(self, messages: list[ChatMessage]) -> dict[str, Any]:
        """Arguments for `chat_request`."""
        definitions = [*self.functions, *(tool.definition for tool in self.tools)]
        return {
            "messages": plain_messages(messages),
            "tools": [{"type": "function", "function": each.as_function()} for each in definitions],
            "tool_choice": choice_of_functions(self.tool_choice),
            "reasoning_effort": self.reasoning_effort,
            "template_kwargs": self.template_kwargs(),
        }


class ChatBody(GenerationBody, ChatFields):
    model_config = with_example(
        messages=[{"role": "user", "content": "What is a loom?"}], max_tokens=20
    )
    unsupported = {
        "audio": (),
        "echo": (False,),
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

    def own_name(self, field: str) -> str:
        older = {"tools": "functions", "tool_choice": "function_call"} if self.functions else {}
        return older.get(field) or super().own_name(field)


class TokenizeBody(ChatFields):
    model_config = with_example(prompt="Once upon a time")
    unsupported = {"chat_template": ("",)}

    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1)
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model_config = with_example(tokens=[40, 41, 42])

    model: str | None = None
    tokens: list[int]
