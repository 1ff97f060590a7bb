"""The input and output of DeepSparse's API, which `Pipeline`, handles and /v2 share."""

import reprlib
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator
from pydantic.json_schema import SkipJsonSchema

from operators.generation.images.parts import Content, image_part, is_image, joined
from operators.generation.options import GenerationConfig, GenerationOptions
from operators.interface.arrays import Array
from operators.interface.errors import FieldError
from operators.interface.validation import JsonObject, Schema, Text, Utf8, as_list, check_encodable
from scheduler.messages import FinishReason

Prompts = str | list[str] | list[int] | list[list[int]]


def _is_token_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _check_prompts(value: Any) -> Any:
    if value is None:
        return None
    prompts = as_prompt_list(value)
    if all(isinstance(prompt, str) for prompt in prompts):
        for text in prompts:
            if not check_encodable(text):
                raise ValueError("must not be empty; give at least one character")
    elif not all(_is_token_ids(prompt) for prompt in prompts):
        raise ValueError(
            "must be a string, a list of strings, a list of token ids or a list of such lists, "
            f"not {reprlib.repr(value)}"
        )
    elif not all(prompts):
        raise ValueError("must not be empty; give at least one prompt, of at least one token")
    return value


def as_prompt_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) and not _is_token_ids(value) else [value]


CheckedPrompts = Annotated[
    Prompts | None, PlainValidator(_check_prompts, json_schema_input_type=Prompts | None)
]


def _check_content(value: Any) -> Content:
    return joined(map(_check_part, value if isinstance(value, list) else [value]))


def _check_part(part: Any) -> str | dict[str, Any]:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return check_encodable(text)
        case _ if is_image(part):
            return image_part(part)
    raise ValueError(f"must be a string, or a list of texts and images, not {reprlib.repr(part)}")


class Message(Schema):
    role: Text
    content: Annotated[Content, BeforeValidator(_check_content)]
    name: Text | None = None
    tool_calls: list[JsonObject] | None = None
    tool_call_id: Utf8 | None = None


def _as_conversations(value: Any) -> Any:
    is_one = isinstance(value, list) and not any(isinstance(item, list) for item in value)
    return [value] if is_one else value


Conversations = Annotated[
    list[Annotated[list[Message], Field(min_length=1)]],
    BeforeValidator(_as_conversations, json_schema_input_type=list[Message] | list[list[Message]]),
]


class TextGenerationInput(GenerationOptions):
    """A request. `generation_kwargs` beats the top-level options, which beat the config."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_new_tokens": 20}]}
    )

    positional: ClassVar[str] = "prompt"

    prompt: CheckedPrompts = None
    messages: Conversations | None = Field(
        None, description="In place of a prompt: a conversation, or several, for the chat template."
    )
    tools: list[JsonObject] | None = Field(None, description="For the chat template.")
    chat_template_kwargs: JsonObject | None = Field(None, description="The template's variables.")
    model: Text | None = Field(None, description="The name of one of `adapters`, to apply it.")
    streaming: bool = False
    interleave: bool = Field(False, description="Stream all sequences at once, not one by one.")
    return_input_tokens: bool = False
    include_prompt_logits: bool = Field(
        False, description="Score the prompt too. Needs output_scores or logprobs."
    )
    fixed_sequences_length: bool = Field(False, description="Cut a prompt that is too long.")
    callback: SkipJsonSchema[Callable[[int], object] | None] = None
    generation_config: GenerationConfig = None
    generation_kwargs: GenerationOptions | None = None

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        sequences = fields.pop("sequences", None)
        if fields.get("prompt") is None and sequences is not None:
            fields["prompt"] = sequences
        return super().translate(fields)

    @model_validator(mode="after")
    def _prompt_or_messages(self) -> Self:
        if self.prompt is None and self.messages is None:
            raise FieldError("prompt", "Field required, unless messages is given")
        if self.prompt is not None and self.messages is not None:
            raise FieldError("prompt", "give either it or messages, not both")
        for name in ("tools", "chat_template_kwargs"):
            if getattr(self, name) and self.messages is None:
                raise FieldError(name, "go into the chat template, so they need messages")
        return self

    @property
    def sequences(self) -> Prompts | None:
        return self.prompt

    @property
    def num_prompts(self) -> int:
        return len(self.messages or as_prompt_list(self.prompt))


SessionId = Annotated[str, Field(min_length=1, max_length=256)]


class ChatInput(TextGenerationInput):
    """A turn. `prompt` continues the raw text, and `messages` adds to the conversation."""

    session_ids: Annotated[list[SessionId], BeforeValidator(as_list)] | None = Field(
        None, description="One for each prompt. An unknown id starts a session, as does no id."
    )

    @model_validator(mode="after")
    def _one_session_for_each_prompt(self) -> Self:
        ids = self.session_ids
        if ids is not None and not len(ids) == len(set(ids)) == self.num_prompts:
            raise FieldError(
                "session_ids",
                f"give {self.num_prompts} different ids, one for each prompt, "
                f"not {reprlib.repr(ids)}",
            )
        if self.fixed_sequences_length:
            raise FieldError("fixed_sequences_length", "a session is never cut; leave it out")
        if (self.chat_template_kwargs or {}).get("continue_final_message"):
            raise FieldError("continue_final_message", "a session's reply is a message of its own")
        return self


class GeneratedText(BaseModel):
    text: str = Field(description="The continuation, or in a stream its next piece.")
    score: Array | None = Field(None, description="Raw logits, one row for each predicted token.")
    finished: bool
    finished_reason: FinishReason | None = None
    token_ids: list[int] = []
    logprobs: list[float] | None = Field(None, description="One for each predicted token.")
    top_logprobs: list[list[tuple[int, float]]] | None = Field(
        None, description="For each predicted token, the likeliest ids and their log-probabilities."
    )
    prompt_index: int = 0
    sequence_index: int = Field(0, description="Which of the prompt's num_return_sequences.")


class TextGenerationOutput(BaseModel):
    id: str = Field("", description="Names the request in `stats`.")
    created: datetime
    prompts: Any = Field(description="As they were given, but without the data of images.")
    generations: list[GeneratedText] | list[list[GeneratedText]] = Field(
        description="One item for each prompt; a list for each if num_return_sequences is over 1."
    )
    input_tokens: dict[str, Array] | None = None
    truncated_tokens: list[int] | None = Field(
        None, description="If prompts may be cut: how many tokens each one lost."
    )
    prompt_tokens: list[int] = Field([], description="How many tokens each prompt has.")
    cached_tokens: list[int] = Field([], description="How many of those needed no computing.")


class ChatOutput(TextGenerationOutput):
    session_ids: list[str]
    sequences: list[str] = Field(description="The text of each generation.")
