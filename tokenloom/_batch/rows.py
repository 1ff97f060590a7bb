"""Rows with `prompt` or `messages`, and any generation option beside the user's own fields."""

import difflib
import logging
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from operators.generation.options import UNSUPPORTED_KEYS, GenerationOptions
from operators.generation.request import deepsparse
from operators.generation.request.schemas import TextGenerationInput, TextGenerationOutput
from operators.interface.counterparts import renamed
from operators.interface.errors import FieldError, GenerationError, InvalidRequestError
from tokenloom._batch.endpoint import LocalEndpoint

logger = logging.getLogger("tokenloom")

Json = dict[str, Any]

DEFAULT_MAX_NEW_TOKENS = 256
_DEFAULTS = GenerationOptions(max_new_tokens=DEFAULT_MAX_NEW_TOKENS)
_SCORES = ("logprobs", "top_logprobs", "score")
RESULT_FIELDS = frozenset(
    ("line", "text", "finish_reason", "finished_reason", "usage", "error", "token_ids", *_SCORES)
)
# Other APIs' names for options. Of two for the same one, the later wins.
ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_new_tokens": "min_tokens",
    "n": "num_return_sequences",
}
_ONLY_IN_OPENAI_LINES = (
    *("tool_choice", "parallel_tool_calls", "reasoning_effort", "top_logprobs"),
    *("add_generation_prompt", "continue_final_message", "structured_outputs"),
    *("guided_choice", "guided_grammar", "guided_json", "guided_regex"),
)
# A table's `priority` is far more likely to be the user's own column than an option.
_NOT_FOR_ROWS = {"streaming", "interleave", "callback", "return_input_tokens", "model", "priority"}
_INPUT_FIELDS = TextGenerationInput.model_fields.keys() - _NOT_FOR_ROWS | UNSUPPORTED_KEYS.keys()
READ_FIELDS = frozenset((*_INPUT_FIELDS, *ALIASES, *_ONLY_IN_OPENAI_LINES))
# A name that is nearly one of these cannot be a field of the user's own, as `prompts` can.
_TERMS = frozenset(name for name in READ_FIELDS if "_" in name or name == "temperature")


async def generate_row(row: Mapping[str, Any], endpoint: LocalEndpoint, *, chat: bool) -> Json:
    """The fields to add to the row: its result, or its error."""
    try:
        fields = _input_fields(row, chat)
        if endpoint.rows_name_adapters:  # Otherwise it is a likely name for a field of the user's.
            fields["model"] = _from_table(row.get("model")) or None
        return _result(await _generate(fields, endpoint))
    except (InvalidRequestError, GenerationError) as error:
        endpoint.check_running()
        return {"error": str(error)}
    except Exception as error:  # If it ended the job, no resumed job could get past this row.
        logger.exception("A row failed")
        return {"error": f"{type(error).__name__}: {error}"}


def _input_fields(row: Mapping[str, Any], chat: bool) -> Json:
    given = {name: own for name, value in row.items() if (own := _from_table(value)) is not None}
    if problem := missing_prompt(given):
        raise InvalidRequestError(problem)
    for name in given.keys() & _ONLY_IN_OPENAI_LINES:
        raise FieldError(name, "works only in the `body` of an OpenAI batch line")
    for name in given.keys() - READ_FIELDS:
        refuse_misspelt(name)
        warn_if_misspelt(name)
    fields = {name: v for name, v in with_our_names(given).items() if name in _INPUT_FIELDS}
    if chat and "messages" not in fields:
        if not isinstance(prompt := fields.pop("prompt"), str) or not prompt:
            raise FieldError("prompt", "must be a string to go into a chat, and not an empty one")
        fields["messages"] = [{"role": "user", "content": prompt}]
    return fields


def _from_table(value: Any) -> Any:
    """pandas and numpy turn a column of integers with nulls into floats and NaN."""
    if not isinstance(value, float):
        return value
    return None if math.isnan(value) else int(value) if value.is_integer() else value


async def _generate(fields: Json, endpoint: LocalEndpoint) -> TextGenerationOutput:
    inp = deepsparse.parse_remote(TextGenerationInput, fields)
    if inp.num_prompts > 1:
        field = "messages" if inp.messages else "prompt"
        raise FieldError(field, f"holds {inp.num_prompts} prompts; give each its own row")
    request = deepsparse.to_request(inp)
    request = replace(request, options=with_sampling(request.options), defaults=_DEFAULTS)
    events = endpoint.generate(request)
    outputs = deepsparse.to_outputs(inp, events, endpoint.window, endpoint.pad_id)
    return await deepsparse.only_output(outputs)


def with_our_names(fields: Mapping[str, Any]) -> Json:
    aliased = {ours: fields[alias] for alias, ours in ALIASES.items() if alias in fields}
    return aliased | {name: value for name, value in fields.items() if name not in ALIASES}


def with_sampling(options: GenerationOptions) -> GenerationOptions:
    """A temperature asks for sampling, unless `do_sample` says otherwise."""
    implied = options.temperature is not None and options.do_sample is None
    return options.model_copy(update={"do_sample": True}) if implied else options


def missing_prompt(names: Collection[str]) -> str | None:
    """What is wrong with a row that has these fields, if it has nothing to continue."""
    if "prompt" in names or "messages" in names:
        return None
    others = f"; it has {', '.join(map(repr, list(names)[:10]))}" if names else ""
    return f"the row needs the field 'prompt' or 'messages'{others}"


def refuse_misspelt(name: str) -> None:
    if fix := _option_meant(name):
        raise FieldError(name, f"is no option; {fix} Rename it if it is a field of your own.")


@lru_cache(maxsize=1024)
def _option_meant(name: str) -> str | None:
    spelling = {term.replace("_", ""): term for term in _TERMS}
    letters = re.sub(r"[\s_-]", "", name.lower())
    if nearest := difflib.get_close_matches(letters, spelling, 1, cutoff=0.9):
        return f"did you mean {spelling[nearest[0]]!r}?"
    return renamed(name, _INPUT_FIELDS) if "_" in name else None


@lru_cache(maxsize=1024)  # So that it warns once for a name, and not for each row.
def warn_if_misspelt(name: str) -> None:
    """For a plain word, such as `message` or `format`, which is likely to be the user's own."""
    nearest = difflib.get_close_matches(name.strip().lower(), READ_FIELDS, 1, cutoff=0.88)
    if fix := f"did you mean {nearest[0]!r}?" if nearest else renamed(name, _INPUT_FIELDS):
        logger.warning("The field %r is kept, but it is no option; %s", name, fix)


def kept_fields(row: Mapping[str, Any]) -> Json:
    """A field that a result would overwrite gets `input_` before its name."""
    kept = {}
    for name, value in row.items():
        new = name
        while new in RESULT_FIELDS or (new != name and new in row):
            new = f"input_{new}"
        kept[new] = value
    return kept


def _result(output: TextGenerationOutput) -> Json:
    [own] = output.generations
    texts = own if isinstance(own, list) else [own]
    columns: dict[str, list[Any]] = {
        "text": [text.text for text in texts],
        "finish_reason": ["stop" if t.finished_reason == "stop" else "length" for t in texts],
        "finished_reason": [text.finished_reason for text in texts],
    }
    for name in _SCORES:
        scores = [getattr(text, name) for text in texts]
        if any(each is not None for each in scores):
            columns[name] = [each.tolist() if hasattr(each, "tolist") else each for each in scores]
            columns["token_ids"] = [text.token_ids for text in texts]
    [prompt], generated = output.prompt_tokens, sum(len(text.token_ids) for text in texts)
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
    }
    if cut := sum(output.truncated_tokens or ()):
        usage["truncated_tokens"] = cut
    result = {name: each if isinstance(own, list) else each[0] for name, each in columns.items()}
    return result | {"usage": usage}
