"""The options of generation. Each is declared here once, with its limits and its default."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, Never, TypeAlias, TypeVar

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from operators.graph.remote import is_remote
from operators.graph.scheduling import PRIORITY_HELP, SERVICE_TIER_HELP, Priority, ServiceTier
from operators.interface.validation import JsonObject, Schema, Text, as_list, check_encodable

CONSTRAINTS = ("response_format", "json_schema", "regex", "choice", "grammar")
# Different ways to set one thing, so a layer that gives one replaces them all.
_ALTERNATIVES = (CONSTRAINTS, ("max_length", "max_new_tokens"))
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
UNSUPPORTED_KEYS = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "typical_p": 1,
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
        return [v.tolist() if isinstance(v, np.ndarray | np.generic) else v for v in value]
    return value


def _not_zero(count: int) -> int:
    if count == 0:
        raise ValueError("would leave no prompt; give at least 1, or -1 for as many as fit")
    return count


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
KeptTokens = Annotated[int, Field(ge=-1), AfterValidator(_not_zero)]
Share = Annotated[float, Field(ge=0, le=1)]
Logit = Annotated[float, Field(ge=-100, le=100)]
TokenIds = Annotated[list[int], Field(max_length=4096), BeforeValidator(as_list)]
# Each stop string and each bias costs time in steps that other requests share.
StopString = Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(check_encodable)]
StopStrings = Annotated[list[StopString], Field(max_length=64), BeforeValidator(as_list)]
# JSON has only strings for keys.
LogitBias = Annotated[dict[Annotated[int, Field(strict=False)], Logit], Field(max_length=4096)]
JsonSchema = Annotated[JsonObject, BeforeValidator(_as_json_schema)]
# None in what a caller gives, where null means unset. Never once the defaults are filled in.
Unset = TypeVar("Unset")


def option(default: Any, description: str, **limits: Any) -> Any:
    """A field that is null until `resolve_options` gives it its default."""
    if default is not None:
        description += f" Default: {json.dumps(default)}."
    return Field(None, description=description, json_schema_extra={"x-default": default}, **limits)


class SharedOptions(BaseModel, Generic[Unset]):
    """Every API takes these under the same names. A new sampling option goes here."""

    temperature: float | Unset = option(1.0, "Divides the logits. 0 is greedy.", ge=0, le=100)
    top_k: int | Unset = option(50, "Keeps the k best tokens. 0 or -1 is off.", ge=-1, lt=2**31)
    top_p: Share | Unset = option(1.0, "Keeps the best tokens up to this probability. 0 is off.")
    min_p: Share | Unset = option(0.0, "Drops tokens below this share of the best's probability.")
    repetition_penalty: float | Unset = option(
        1.0, "Hugging Face's penalty on tokens of the prompt and the output.", ge=0.01, le=100
    )
    presence_penalty: Logit | Unset = option(0.0, "Subtracted once if a token has appeared.")
    frequency_penalty: Logit | Unset = option(0.0, "Subtracted for each time a token has appeared.")
    logit_bias: LogitBias | Unset = option({}, "By token id: -100 to 100, added to its logit.")
    seed: int | None = option(None, "Makes sampling repeatable.", ge=-(2**63), lt=2**64)
    stop: StopStrings | Unset = option([], "Strings that end the text, and are cut from it.")
    stop_token_ids: TokenIds | Unset = option([], "Token ids that end the text.")
    ignore_eos: bool | Unset = option(False, "Goes on past the end ids, but not `stop_token_ids`.")
    min_tokens: Count | Unset = option(0, "No end id or stop string counts in this many tokens.")
    allowed_token_ids: TokenIds | Unset = option([], "If there are any, no other id is chosen.")
    include_stop_str_in_output: bool | Unset = option(False, "The text keeps what ended it.")
    skip_special_tokens: bool | Unset = option(True, "Leaves control tokens out of the text.")
    thinking_token_budget: int | Unset = option(
        -1, "Ends the thinking after this many tokens, where it is kept apart. -1 is off.", ge=-1
    )
    truncate_prompt_tokens: KeptTokens | None = option(
        None, "Cuts a prompt to this many tokens. -1 leaves room for the most new tokens."
    )
    truncation_side: Literal["left", "right"] | Unset = option("left", "The side that is cut off.")
    cache_salt: Text | None = option(
        None, "Only prompts with the same salt share cached prefixes.", max_length=1024
    )
    priority: Priority | Unset = option(0, PRIORITY_HELP)
    service_tier: ServiceTier | Unset = option("auto", SERVICE_TIER_HELP)
    json_schema: JsonSchema | None = option(None, "The text is JSON of this schema.")
    response_format: JsonObject | None = option(None, "A JSON constraint in OpenAI's form.")
    regex: Text | None = option(None, "The whole text matches this regular expression.")
    choice: list[Text] | None = option(None, "The text is one of these strings.", min_length=1)
    grammar: Text | None = option(None, "The text follows this grammar, in Lark or GBNF.")


class AllOptions(SharedOptions[Unset], Generic[Unset]):
    """Adds those that other APIs name differently or lack."""

    max_new_tokens: Count | Unset = option(100, "The most tokens to generate. 0 only scores.")
    max_length: Count | None = option(None, "Counts new tokens only; beats `max_new_tokens`.", ge=1)
    num_return_sequences: int | Unset = option(1, "Sequences for each prompt.", ge=1, le=1024)
    do_sample: bool | Unset = option(False, "Samples each token. False is greedy decoding.")
    first_top_p: Share | None = option(None, "Replaces `top_p` for a sequence's first new token.")
    penalize_prompt: bool | Unset = option(True, "Presence and frequency count prompt tokens too.")
    eos_token_id: TokenIds | Unset = option([], "End ids besides the model's own.")
    output_scores: bool | Unset = option(False, "Fills `score` with raw logits.")
    logprobs: int | None = option(None, "Log-probabilities, with k alternatives each.", ge=0, le=20)


class GenerationOptions(AllOptions[None], Schema):
    """How to generate. Null means unset."""

    model_config = ConfigDict(strict=True)

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, off in UNSUPPORTED_KEYS.items():
            if _plain(fields.pop(name, None)) not in (None, off):
                raise ValueError(f"{name} is not supported; leave it out or set it to {off}")
        if (least := fields.pop("min_new_tokens", None)) is not None:  # Hugging Face's name.
            fields["min_tokens"] = least
        kept = {k: v for k, v in fields.items() if v is not None or k in cls.model_fields}
        return {k: _plain(v) for k, v in kept.items() if k not in _BOOKKEEPING_KEYS}


GenerationConfig = Annotated[GenerationOptions | None, BeforeValidator(_load_config)]
ResolvedOptions: TypeAlias = "AllOptions[Never]"

_DEFAULTS = {
    name: schema["x-default"]
    for name, field in AllOptions.model_fields.items()
    if isinstance(schema := field.json_schema_extra, dict)
}


# In OpenAI's and Anthropic's APIs.
VENDOR_DEFAULTS = GenerationOptions(do_sample=True, top_k=0, penalize_prompt=False)


def vendor_options(body: SharedOptions[None], **own: Any) -> GenerationOptions:
    """The options of a checked body in one of those APIs, with those that it names its own way."""
    shared = {name: getattr(body, name) for name in SharedOptions.model_fields}
    # They have no do_sample: a temperature asks for sampling, and a top_p of 0 is greedy.
    sample = False if body.top_p == 0 else None if body.temperature is None else True
    shared |= {"do_sample": sample, "num_return_sequences": 1, "output_scores": False}
    return GenerationOptions.model_construct(**shared | own)


def given_options(layer: GenerationOptions | None) -> dict[str, Any]:
    return {name: value for name, value in layer or () if name in _DEFAULTS and value is not None}


def resolve_options(*layers: GenerationOptions | None, **defaults: Any) -> ResolvedOptions:
    """Each option from the last layer that sets it, or else its default."""
    values: dict[str, Any] = _DEFAULTS | defaults
    for given in map(given_options, layers):
        for names in _ALTERNATIVES:
            if given.keys() & names:
                values |= {name: _DEFAULTS[name] for name in names}
        values |= given
    return AllOptions.model_construct(**values)
