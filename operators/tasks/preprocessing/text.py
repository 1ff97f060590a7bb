"""Turns texts into a model's input rows."""

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field
from tokenizers import Encoding, Tokenizer

from operators.interface.errors import FieldError, ModelLoadError
from operators.interface.validation import Schema, Utf8, as_list
from operators.models.cache import cached_build
from operators.models.onnx.files import ModelFiles
from operators.models.source import read_json
from operators.models.tokenizer import load_tokenizer, tokenizer_size, warn_of_extra_tokens
from operators.tasks.runtime.batcher import Row
from operators.tasks.runtime.onnx_model import OnnxModel
from operators.tasks.runtime.packed_model import BuiltFiles, PackedModel

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_DEFAULT_LIMIT = 512
# (text, token id, type id) in order. `text` is a text's number, or None for a special token.
_Template = list[tuple[int | None, int, int]]

Texts = Annotated[
    list[Utf8],
    Field(min_length=1),
    BeforeValidator(as_list, json_schema_input_type=str | list[str]),
]


def _check_token_limit(limit: int) -> int:
    if limit < 1 and limit != -1:
        raise ValueError(f"is {limit}; give a number of tokens, or -1 for the model's limit")
    return limit


class Truncation(Schema):
    """How a call wants its texts cut, under vLLM's names."""

    truncate_prompt_tokens: Annotated[int, AfterValidator(_check_token_limit)] | None = Field(
        None,
        description="The most tokens in a row, special ones included. -1 is the model's limit.",
    )
    truncation_side: Literal["left", "right"] = Field("right", description="The end that is cut.")

    def cut(self, ids: list[int], count: int | None) -> list[int]:
        if count is None or count >= len(ids):
            return ids
        return ids[len(ids) - count :] if self.truncation_side == "left" else ids[:count]


_AT_THE_LIMIT = Truncation()


@dataclass(frozen=True)
class TextRow:
    """The model's input for a text or a pair, with special tokens and padding."""

    arrays: Row
    length: int  # Without padding.
    starts: list[int]  # The position of each text's first token.
    truncated_tokens: int


class TextEncoder:
    """Thread-safe: unlike transformers' tokenizers, it sets no options for each call."""

    def __init__(
        self, files: ModelFiles, model: OnnxModel | PackedModel, sequence_length: int | None
    ) -> None:
        if "input_ids" not in model.inputs or not model.inputs.keys() <= set(_INPUTS):
            raise ModelLoadError(
                f"{model.path} takes {list(model.inputs)}, but a text model for this task takes "
                f"input_ids, and may take {', '.join(_INPUTS[1:])}"
            )
        folder = cached_build(
            files.folder, ["tokenizer", 2], partial(_save, files.folder), "tokenizer"
        )
        metadata = read_json(folder / "facts.json")
        if rows := files.config.get("vocab_size"):
            warn_of_extra_tokens(files.folder, metadata["size"], rows)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._pad_id: int = metadata["pad_id"]
        self.unknown_id: int | None = metadata["unknown_id"]
        self._inputs = list(model.inputs)
        self._templates = {1: self._read_template("a"), 2: self._read_template("a", "b")}
        self.fixed_length = model.inputs["input_ids"].shape[-1]
        self.limit = self.fixed_length or _limit(files, metadata["max_length"])
        self.sequence_length = sequence_length or self.limit
        if self.sequence_length > self.limit:
            raise ModelLoadError(
                f"sequence_length is {sequence_length}, but the model takes at most {self.limit} "
                "tokens; lower it or leave it out"
            )
        if self.room(2) < 2:
            raise ModelLoadError(
                f"sequence_length is {sequence_length}, which the special tokens fill; "
                f"it must be at least {self.sequence_length - self.room(2) + 2}"
            )

    def prefer_length(self, length: int) -> None:
        """Set the task's default sequence length. A graph's fixed length overrides it."""
        self.sequence_length = self.fixed_length or min(length, self.limit)

    def read_special_tokens_as_text(self) -> None:
        self._tokenizer.encode_special_tokens = True

    def framing_pairs(
        self, before: list[int], between: list[int], after: list[int]
    ) -> "TextEncoder":
        """A copy that puts these tokens around a pair, in place of the tokenizer's special ones."""
        framed, template = copy.copy(self), _Template()
        for text, tokens in enumerate((before, between, after)):
            template += [*((None, token, 0) for token in tokens), (text, 0, 0)]
        framed._templates = self._templates | {2: template[:-1]}
        return framed

    def tokenize(self, texts: Sequence[str]) -> list[Encoding]:
        """Without truncation or special tokens."""
        return list(self._tokenizer.encode_batch(list(texts), add_special_tokens=False))

    def token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """The same, but quicker, because it does not track where each token lies in its text."""
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def join(self, tokens: list[str]) -> str:
        decoder = self._tokenizer.decoder
        return str(decoder.decode(tokens)) if decoder else " ".join(tokens)

    def room(self, texts: int) -> int:
        """How many tokens one text, or a pair together, may have."""
        return self.sequence_length - (len(self._templates[texts]) - texts)

    def encode(
        self,
        examples: Sequence[Sequence[str]],
        full_length: bool = False,
        truncation: Truncation = _AT_THE_LIMIT,
    ) -> list[TextRow]:
        """One truncated row for each example, which is one text or a pair."""
        encodings = iter(self.token_ids([text for example in examples for text in example]))
        ids = [[next(encodings) for _ in example] for example in examples]
        return [
            self.build_row(*texts, full_length=full_length, truncation=truncation) for texts in ids
        ]

    def build_row(
        self, *texts: list[int], full_length: bool = False, truncation: Truncation = _AT_THE_LIMIT
    ) -> TextRow:
        """Truncate the token ids, add the special tokens, and pad."""
        room = self._room_within(truncation.truncate_prompt_tokens, len(texts))
        kept = _truncate(texts, room, truncation)
        ids: list[int] = []
        types: list[int] = []
        starts = []
        for text, token, type_id in self._templates[len(texts)]:
            if text is not None:
                starts.append(len(ids))
            part = [token] if text is None else kept[text]
            ids += part
            types += [type_id] * len(part)
        size = self.sequence_length if full_length else self._padded_length(len(ids))
        padding = (self.fixed_length or size) - len(ids)
        values = {
            "input_ids": ids + [self._pad_id] * padding,
            "attention_mask": [1] * len(ids) + [0] * padding,
            "token_type_ids": types + [0] * padding,
            "position_ids": list(range(len(ids) + padding)),
        }
        arrays = {name: np.array(values[name]) for name in self._inputs}
        return TextRow(arrays, len(ids), starts, sum(map(len, texts)) - sum(map(len, kept)))

    def _room_within(self, limit: int | None, texts: int) -> int:
        if limit is None or limit == -1:
            return self.room(texts)
        special = self.sequence_length - self.room(texts)
        if not special + texts <= limit <= self.sequence_length:
            raise FieldError(
                "truncate_prompt_tokens",
                f"is {limit}, but this model takes {special + texts} to {self.sequence_length} "
                "tokens; give one of those, or -1 for the most",
            )
        return limit - special

    def _padded_length(self, length: int) -> int:
        """Rounded up, so that texts of about the same length can share a batch."""
        if "attention_mask" not in self._inputs:
            return length
        step = 8 if length <= 64 else 32  # Small steps, since padding is computed too.
        return min(-(-max(length, 1) // step) * step, self.sequence_length)

    def _read_template(self, probe: str, pair: str | None = None) -> _Template:
        """`Tokenizer.post_process` would add the special tokens, but loses where texts start."""
        encoding = self._tokenizer.encode(probe, pair)
        items = zip(encoding.sequence_ids, encoding.ids, encoding.type_ids, strict=True)
        template: _Template = []
        for text, token, type_id in items:
            if text is None or not template or template[-1][0] != text:
                template.append((text, token, type_id))
        return template


def with_state(rows: list[TextRow]) -> tuple[list[Row], dict[str, Any]]:
    """An encoding operator's result: the model's inputs, and the inference state for decoding."""
    counts = [row.truncated_tokens for row in rows]
    state = {"text_rows": rows, "truncated_tokens": counts if any(counts) else None}
    return [row.arrays for row in rows], state


def windows(length: int, size: int, overlap: int) -> list[range]:
    """Sliding windows over `length` tokens. Ranges can be counted before any row is built."""
    overlap = overlap if overlap < size else size // 2
    starts = range(0, max(1, length - overlap), size - overlap)
    return [range(start, min(start + size, length)) for start in starts]


def _truncate(texts: Sequence[list[int]], room: int, truncation: Truncation) -> list[list[int]]:
    """`tokenizers`' longest_first, whose own version takes quadratic time on a long pair."""
    keep = [room]
    if len(texts) == 2:
        shorter = min(*map(len, texts), room // 2)
        first_is_longer = len(texts[0]) > len(texts[1])
        keep = [room - shorter, shorter] if first_is_longer else [shorter, room - shorter]
    return [truncation.cut(text, count) for text, count in zip(texts, keep, strict=True)]


def _limit(files: ModelFiles, tokenizer_limit: int) -> int:
    positions = files.config.get("max_position_embeddings") or 0
    # RoBERTa's family numbers its positions from after the padding id, and so usually declares
    # 514 where it takes 512.
    if isinstance(files, BuiltFiles) and files.facts.padding_id is not None:
        positions -= files.facts.padding_id + 1
    elif positions % 64 == 2:
        positions -= 2
    # transformers marks an unknown limit with a huge number.
    return min((n for n in (positions, tokenizer_limit) if 0 < n < 10**9), default=_DEFAULT_LIMIT)


def _save(source: Path, folder: Path) -> None:
    """Cache the `tokenizers` file, so that later starts need not import transformers."""
    tokenizer = load_tokenizer(source)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelLoadError(f"the tokenizer in {source} has no tokenizer.json form; save one")
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    metadata = {
        "pad_id": tokenizer.pad_token_id or 0,
        "size": tokenizer_size(tokenizer),
        "unknown_id": tokenizer.unk_token_id,
        "max_length": int(tokenizer.model_max_length),
    }
    (folder / "facts.json").write_text(json.dumps(metadata))
