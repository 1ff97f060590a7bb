"""The sample text of a quantized build, which passes each operator in float32 as it is written.

So a build holds one layer at a time, and needs no float32 copy of the model on disk.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from operators.errors import ModelLoadError
from operators.kernels.layout import page_head_bytes
from operators.models.build.eager import run_operator
from operators.models.build.quantization import balancing_gain
from operators.models.transformer import Floats, HeadNorm, Transformer
from scheduler.pages import pages_for

_SEQUENCE_TOKENS = 256


class Calibration:
    """Its rows are the calibration text, in several sequences, and then the check text."""

    def __init__(self, model: Transformer, encode: Callable[[str], list[int]]) -> None:
        self._model = model
        text, check = (_read(name, encode, model) for name in ("calibration.txt", "check.txt"))
        size = min(_SEQUENCE_TOKENS, model.max_positions)
        self.check_ids = check[:size]
        sequences = [text[at : at + size] for at in range(0, len(text), size)] + [self.check_ids]
        self.ids = np.concatenate(sequences)
        self.positions = np.concatenate([np.arange(len(ids)) for ids in sequences])
        self.check_rows = slice(len(text), None)
        self._starts = np.cumsum([0, *map(len, sequences)], dtype=np.int32)
        # A sequence's first token has huge values of its own, which would skew all statistics.
        self._typical_rows = np.flatnonzero(self.positions[: len(text)] > 0)

    def typical(self, samples: Floats) -> Floats:
        return samples[self._typical_rows]

    def attend(
        self, qkv: Floats, rotary: Floats | None, gains: Floats | None, **attributes: float
    ) -> Floats:
        sequences, each = len(self._starts) - 1, pages_for(_SEQUENCE_TOKENS)
        table = np.arange(sequences * each, dtype=np.int32).reshape(sequences, each)
        head_bytes = page_head_bytes(self._model.head_size, 32)
        pages = np.zeros((table.size, 1, self._model.num_kv_heads, head_bytes), np.uint8)
        past = np.zeros(sequences, np.int32)
        inputs = (qkv, pages, self._starts, past, table, rotary, gains)
        return run_operator("PagedAttention", inputs, None, bits=32, **attributes)

    def balanced_gains(self, qkv: Floats, gains: Floats | None, norm: HeadNorm | None) -> Floats:
        """Gains that move the keys' outlying channels into the queries, which have more bits."""
        model = self._model
        heads, kv_heads = model.num_heads, model.num_kv_heads
        if gains is None:
            gains = np.ones((heads + kv_heads, model.head_size), np.float32)
        rows = self.typical(qkv)
        squares = np.square(rows.reshape(len(rows), -1, model.head_size)[:, : len(gains)])
        if norm:
            squares /= squares.mean(axis=-1, keepdims=True) + norm.epsilon
        energy = squares.mean(axis=0) * np.square(gains)
        if model.rope_frequencies is not None:  # A rotated pair of channels must have one gain.
            energy += np.roll(energy, model.head_size // 2, axis=1)
        queries = energy[:heads].reshape(kv_heads, -1, model.head_size).mean(axis=1)
        for_keys = balancing_gain(energy[heads:], queries)
        for_queries = 1 / for_keys.repeat(heads // kv_heads, axis=0)
        return np.asarray(gains * np.concatenate([for_queries, for_keys]))


def _read(name: str, encode: Callable[[str], list[int]], model: Transformer) -> list[int]:
    text = Path(__file__).with_name(name).read_text(encoding="utf-8")
    ids = [token for token in encode(text) if token < len(model.embedding)]
    if len(ids) < 2:
        raise ModelLoadError(
            "the model cannot be calibrated: its tokenizer gives no tokens for plain text. "
            "Set precision to 'float32'."
        )
    return ids
