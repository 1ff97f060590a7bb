"""What callers send to a text generation pipeline, and what they get back."""

import json
import os
import reprlib
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from operators.arrays import Array
from operators.errors import FieldError
from operators.graph.remote import is_remote
from operators.validation import Schema, check_json
from scheduler.messages import FinishReason

Prompts = str | list[str] | list[int] | list[list[int]]

# Keys of a Hugging Face generation config that do not change which tokens are chosen.
_BOOKKEEPING_KEYS = {
    "_commit_hash",
    "_from_model_config",
    "bos_token_id",
    "cache_implementation",
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "return_dict_in_generate",
    "transformers_version",
    "use_cache",
}
# Hugging Face features that are not built here, with the value that switches each one off.
_UNSUPPORTED_KEYS = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "typical_p": 1,
    "min_new_tokens": 0,
    "length_penalty": 1,
    "early_stopping": False,
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}


def _plain(value: Any) -> Any:
    """Python's own types in place of numpy's and of tuples, which strict checks would refuse."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [
            item.tolist() if isinstance(item, np.ndarray | np.generic) else item for item in value
        ]
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _check_encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"has half of a surrogate pair at character {error.start}") from None
    return text


def _is_token_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _check_prompts(value: Any) -> Any:
    if value is None:
        return None
    prompts = as_prompt_list(value)
    if all(isinstance(prompt, str) for prompt in prompts):
        for text in prompts:
            if not _check_encodable(text):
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


def _as_json_schema(value: Any) -> Any:
    is_model = isinstance(value, type) and issubclass(value, BaseModel)
    return value.model_json_schema() if is_model else value


def _load_config(value: Any) -> Any:
    if hasattr(value, "to_diff_dict"):  # A transformers.GenerationConfig.
        return value.to_diff_dict()
    if not isinstance(value, str | os.PathLike):
        return value
    if is_remote():
        raise ValueError("must be an object; the server opens no files for a request")
    try:
        return json.loads(Path(value).read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {str(value)!r} as a JSON file: {error}") from None


Count = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[int], Field(max_length=4096), BeforeValidator(_as_list)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_check_encodable)]
# Each stop string and each bias costs time in steps that other requests share.
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(_check_encodable)]],
    Field(max_length=64),
    BeforeValidator(_as_list),
]
# JSON has only strings for keys.
LogitBias = Annotated[
    dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=4096),
]
JsonObject = Annotated[dict[str, Any], AfterValidator(check_json)]
JsonSchema = Annotated[JsonObject, BeforeValidator(_as_json_schema)]


class GenerationOptions(Schema):
    """How to generate. Null means unset."""

    model_config = ConfigDict(strict=True)

    max_new_tokens: Count | None = Field(None, description="Default 100. 0 only scores the prompt.")
    max_length: Count | None = Field(
        None, ge=1, description="Counts generated tokens only, and beats max_new_tokens."
    )
    do_sample: bool | None = Field(None, description="Default false, which is greedy.")
    temperature: float | None = Field(None, ge=0, le=100, description="Default 1. 0 is greedy.")
    top_k: int | None = Field(None, ge=-1, lt=2**31, description="Default 50. 0 or -1 is off.")
    top_p: float | None = Field(None, ge=0, le=1, description="Default 1. 0 or 1 is off.")
    min_p: float | None = Field(None, ge=0, le=1, description="Default 0, which is off.")
    repetition_penalty: float | None = Field(None, ge=0.01, le=100, description="Default 1.")
    presence_penalty: float | None = Field(None, ge=-100, le=100, description="Default 0.")
    frequency_penalty: float | None = Field(None, ge=-100, le=100, description="Default 0.")
    penalize_prompt: bool | None = Field(
        None, description="Whether those two count the prompt's tokens. Default true."
    )
    logit_bias: LogitBias | None = Field(None, description="By token id: added to its logit.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="Default: a random one.")
    num_return_sequences: int | None = Field(None, ge=1, le=1024, description="Default 1.")
    stop: StopStrings | None = Field(None, description="Strings that end, and leave, the text.")
    stop_token_ids: TokenIds | None = Field(None, description="Ids that end the text.")
    eos_token_id: TokenIds | None = Field(None, description="End ids besides the model's own.")
    ignore_eos: bool | None = Field(None, description="Go on past the end ids.")
    json_schema: JsonSchema | None = Field(None, description="The text is JSON of this schema.")
    response_format: JsonObject | None = Field(None, description="As in OpenAI's API.")
    regex: Text | None = Field(None, description="The whole text matches it.")
    choice: list[Text] | None = Field(None, min_length=1, description="The text is one of these.")
    grammar: Text | None = Field(None, description="In llguidance's dialect of Lark.")
    output_scores: bool | None = Field(None, description="Fill `score` with raw logits.")
    logprobs: int | None = Field(
        None, ge=0, le=20, description="Fill `logprobs`, and `top_logprobs` with this many each."
    )

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, off in _UNSUPPORTED_KEYS.items():
            if _plain(fields.pop(name, None)) not in (None, off):
                raise ValueError(f"{name} is not supported; leave it out or set it to {off}")
        return {
            k: _plain(value)
            for k, value in fields.items()
            if k not in _BOOKKEEPING_KEYS and (value is not None or k in cls.model_fields)
        }


GenerationConfig = Annotated[GenerationOptions | None, BeforeValidator(_load_config)]


class Message(Schema):
    role: Text
    content: Annotated[str, AfterValidator(_check_encodable)]
    name: Text | None = None
    tool_calls: list[JsonObject] | None = None
    tool_call_id: Annotated[str, AfterValidator(_check_encodable)] | None = None

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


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

    prompt: Annotated[
        Prompts | None, PlainValidator(_check_prompts, json_schema_input_type=Prompts | None)
    ] = None
    messages: Conversations | None = Field(
        None, description="In place of a prompt: a conversation, or several, for the chat template."
    )
    tools: list[JsonObject] | None = Field(None, description="For the chat template.")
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
        if self.tools and self.messages is None:
            raise FieldError("tools", "go into the chat template, so they need messages")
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

    session_ids: Annotated[list[SessionId], BeforeValidator(_as_list)] | None = Field(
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
    prompts: Any = Field(description="As they were given.")
    generations: list[GeneratedText] | list[list[GeneratedText]] = Field(
        description="One item for each prompt; a list for each if num_return_sequences is over 1."
    )
    input_tokens: dict[str, Array] | None = None
    truncated_tokens: list[int] | None = Field(
        None, description="With fixed_sequences_length: how many tokens each prompt lost."
    )
    prompt_tokens: list[int] = Field([], description="How many tokens each prompt has.")
    cached_tokens: list[int] = Field([], description="How many of those needed no computing.")


class ChatOutput(TextGenerationOutput):
    session_ids: list[str]
    sequences: list[str] = Field(description="The text of each generation.")
