"""The sample text of a quantized build, which passes each operator in float32 as it is written.

So a build holds one layer at a time, and needs no float32 copy of the model on disk.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from operators.errors import ModelLoadError
from operators.models.info import Precision
from operators.models.transformer import Floats, Transformer

_SEQUENCE_TOKENS = 256
_MOST_TOKENS = 3072


class Calibration:
    """Its rows are the calibration text, in several sequences, and then the check text."""

    def __init__(
        self, model: Transformer, encode: Callable[[str], list[int]], precision: Precision
    ) -> None:
        # The error feedback of int4 needs covariances, and so more samples.
        more = ["calibration_int4.txt"] if precision == "int4" else []
        text = _read(["calibration.txt", *more], encode, model)[:_MOST_TOKENS]
        check = _read(["check.txt"], encode, model)
        size = min(_SEQUENCE_TOKENS, model.max_positions)
        self.check_ids = check[:size]
        sequences = [text[at : at + size] for at in range(0, len(text), size)] + [self.check_ids]
        self.ids = np.concatenate(sequences)
        self.positions = np.concatenate([np.arange(len(ids)) for ids in sequences])
        self.check_rows = slice(len(text), None)
        self.starts = np.cumsum([0, *map(len, sequences)], dtype=np.int32)
        # A sequence's first token has huge values of its own, which would skew all statistics.
        self._typical_rows = np.flatnonzero(self.positions[: len(text)] > 0)

    def typical(self, samples: Floats) -> Floats:
        return samples[self._typical_rows]

    def first(self, samples: Floats) -> Floats:
        """The rows of each sequence's first token, on which most heads rest their attention."""
        return samples[self.starts[:-2]]


def _read(names: list[str], encode: Callable[[str], list[int]], model: Transformer) -> list[int]:
    text = "\n".join(Path(__file__).with_name(name).read_text(encoding="utf-8") for name in names)
    ids = [token for token in encode(text) if token < model.vocab_size]
    if len(ids) < 2:
        raise ModelLoadError(
            "the model cannot be calibrated: its tokenizer gives no tokens for plain text. "
            "Set precision to 'float32'."
        )
    return ids
