"""The sample text of a quantized build, which passes each operator in float32 as it is written.

So a build holds one layer at a time, and needs no float32 copy of the model on disk.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from operators.interface.errors import ModelLoadError
from operators.models.info import Precision
from operators.models.transformer import Floats, Transformer
from operators.models.vision.layout import ImageLayout, PlacedImage

_SEQUENCE_TOKENS = 256
_MOST_TOKENS = 3072
_LONG_SEQUENCE_TOKENS = 1024
OPENING_TOKENS = 64
# Some chat templates write the date, and every node must build the same graph on any day.
_FIXED_DATE = "{% macro strftime_now(form) %}01 January 2025{% endmacro %}"


class Calibration:
    """Its rows are a chat and the calibration text, in several sequences. The rest are checked:

    1. Most of the check text. It continues a long sequence, so that it has far positions. For a
       model with a tower, images come just before it.
    2. Tokens drawn from the whole vocabulary, which stand for texts unlike the calibration's.
    3. The check text's opening, as a short prompt.
    """

    def __init__(
        self,
        model: Transformer,
        encode: Callable[[str], list[int]],
        precision: Precision,
        chat: Sequence[int] = (),
        images: Sequence[tuple[ImageLayout, Floats]] = (),
    ) -> None:
        # The error feedback of int4 needs covariances, and so more samples.
        more = ["calibration_int4.txt"] if precision == "int4" else []
        text = _read(["calibration.txt", *more], encode, model)[:_MOST_TOKENS]
        check = _read(["check.txt"], encode, model)
        size, longest, first = (
            min(tokens, model.max_positions)
            for tokens in (_SEQUENCE_TOKENS, _LONG_SEQUENCE_TOKENS, OPENING_TOKENS)
        )
        opening, rest = check[:first], check[first:][: min(size, longest * 3 // 4)]
        # They follow the check's first token, because some models need their BOS.
        drawn = (
            check[:1] + np.random.default_rng(0).integers(model.vocab_size, size=first - 1).tolist()
        )
        room = longest - len(rest)
        while (image_tokens := sum(len(layout.tokens) for layout, _ in images)) >= room:
            images = images[:-1]
        context, later = text[: room - image_tokens], text[room - image_tokens :]
        self.images: list[PlacedImage] = []  # In the first sequence that is checked.
        for layout, embeddings in images:
            self.images.append(PlacedImage(len(context), layout, embeddings))
            context += layout.tokens
        # The sequences that the check runs, each with the number of tokens that it does not score.
        self.checks = [(context + rest, len(context)), (drawn, 0), (opening, 0)]
        sequences = [later[at : at + size] for at in range(0, len(later), size)]
        if chat := [token for token in chat if token < model.vocab_size][:longest]:
            sequences.insert(0, chat)
        unchecked = len(chat) + len(text) + image_tokens
        sequences += [ids for ids, _ in self.checks]
        self.ids = np.concatenate(sequences)
        self.positions = np.concatenate([np.arange(len(ids)) for ids in sequences])
        self.check_rows = slice(unchecked, len(self.ids))
        self.opening_rows = slice(len(self.ids) - len(opening), len(self.ids))
        self.starts = np.cumsum([0, *map(len, sequences)], dtype=np.int32)
        # A sequence's first token has huge values of its own, which would skew all statistics.
        self._typical_rows = np.flatnonzero(self.positions[:unchecked] > 0)
        for rows, _ in self.image_rows():
            assert model.images
            self.ids[rows] = model.images.filler_id

    def image_rows(self) -> Iterator[tuple[np.ndarray, Floats]]:
        """The rows that take each image's embeddings, and those."""
        for image in self.images:
            assert image.embeddings is not None
            yield self.starts[-4] + np.concatenate(list(image.runs())), image.embeddings

    def typical(self, samples: np.ndarray) -> np.ndarray:
        return samples[self._typical_rows]

    def first(self, samples: np.ndarray) -> np.ndarray:
        """The rows of each sequence's first token, on which most heads rest their attention."""
        return samples[self.starts[:-3]]


def sample_chat(tokenizer: Any) -> list[int]:
    """A short chat in the model's own template. Most requests are chats, and a template's control
    tokens have activations unlike those of any text."""
    lines = read_text("calibration_chat.txt").splitlines()
    messages = [{"role": ("user", "assistant")[n % 2], "content": s} for n, s in enumerate(lines)]
    try:
        template = _FIXED_DATE + tokenizer.get_chat_template()
        text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    except Exception:  # A model without a template that works is served without chats.
        return []
    return list(tokenizer.encode(text, add_special_tokens=False))


def read_text(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _read(names: list[str], encode: Callable[[str], list[int]], model: Transformer) -> list[int]:
    text = "\n".join(map(read_text, names))
    ids = [token for token in encode(text) if token < model.vocab_size]
    if len(ids) < 2:
        raise ModelLoadError(
            "the model cannot be calibrated: its tokenizer gives no tokens for plain text. "
            "Set precision to 'float32'."
        )
    return ids
