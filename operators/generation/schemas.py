"""What callers send to a text generation pipeline, and what they get back."""

import json
import os
import reprlib
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator
from pydantic.json_schema import SkipJsonSchema

from operators.arrays import Array
from operators.validation import Schema
from scheduler.messages import FinishReason

Prompts = str | list[str] | list[int] | list[list[int]]

# Keys of a Hugging Face generation config that do not change which tokens are chosen.
_BOOKKEEPING_KEYS = {
    "_commit_hash",
    "_from_model_config",
    "bos_token_id",
    "pad_token_id",
    "return_dict_in_generate",
    "transformers_version",
    "use_cache",
}
# Hugging Face features that are not built here, with the value that switches each one off.
_UNSUPPORTED_KEYS = {"num_beams": 1, "no_repeat_ngram_size": 0, "min_length": 0, "typical_p": 1}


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


def _check_text(text: str) -> None:
    if not text:
        raise ValueError("must not be empty; give at least one character")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"has half of a surrogate pair at character {error.start}") from None


def _is_token_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _check_prompts(value: Any) -> Any:
    prompts = as_prompt_list(value)
    if all(isinstance(prompt, str) for prompt in prompts):
        for text in prompts:
            _check_text(text)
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


def _load_config(value: Any) -> Any:
    if hasattr(value, "to_diff_dict"):  # A transformers.GenerationConfig.
        return value.to_diff_dict()
    if not isinstance(value, str | os.PathLike):
        return value
    try:
        return json.loads(Path(value).read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {str(value)!r} as a JSON file: {error}") from None


Count = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[int], BeforeValidator(_as_list)]
StopStrings = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)]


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
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="Default: a random one.")
    num_return_sequences: int | None = Field(None, ge=1, le=1024, description="Default 1.")
    stop: StopStrings | None = Field(None, description="Strings that end, and leave, the text.")
    stop_token_ids: TokenIds | None = Field(None, description="Ids that end the text.")
    eos_token_id: TokenIds | None = Field(None, description="End ids besides the model's own.")
    ignore_eos: bool | None = Field(None, description="Go on past the end ids.")
    output_scores: bool | None = Field(None, description="Fill `score` with raw logits.")

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, off in _UNSUPPORTED_KEYS.items():
            if _plain(fields.pop(name, None)) not in (None, off):
                raise ValueError(f"{name} is not supported; leave it out or set it to {off}")
        return {k: _plain(value) for k, value in fields.items() if k not in _BOOKKEEPING_KEYS}


GenerationConfig = Annotated[GenerationOptions | None, BeforeValidator(_load_config)]


class TextGenerationInput(GenerationOptions):
    """A request. `generation_kwargs` beats the top-level options, which beat the config."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_new_tokens": 20}]}
    )

    prompt: Annotated[Prompts, PlainValidator(_check_prompts, json_schema_input_type=Prompts)]
    streaming: bool = False
    interleave: bool = Field(False, description="Stream all sequences at once, not one by one.")
    return_input_tokens: bool = False
    include_prompt_logits: bool = Field(False, description="Needs output_scores.")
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

    @property
    def sequences(self) -> Prompts:
        return self.prompt


class GeneratedText(BaseModel):
    text: str = Field(description="The continuation, or in a stream its next piece.")
    score: Array | None = Field(None, description="Raw logits, one row for each predicted token.")
    finished: bool
    finished_reason: FinishReason | None = None
    token_ids: list[int] = []
    prompt_index: int = 0
    sequence_index: int = Field(0, description="Which of the prompt's num_return_sequences.")


class TextGenerationOutput(BaseModel):
    created: datetime
    prompts: Any = Field(description="As they were given.")
    generations: list[GeneratedText] | list[list[GeneratedText]] = Field(
        description="One item for each prompt; a list for each if num_return_sequences is over 1."
    )
    input_tokens: dict[str, Array] | None = None
    truncated_tokens: list[int] | None = Field(
        None, description="With fixed_sequences_length: how many tokens each prompt lost."
    )
