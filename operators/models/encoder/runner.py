"""Runs an encoder's graph on sequences that are packed one after another, without padding."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from operators.models.encoder.form import STARTS, Tokens
from operators.models.transformer import Floats

# Neighbouring sequences share a run up to this size, with which its rows stay in the CPU's cache.
_RUN_TOKENS = 256


class EncoderRunner:
    def __init__(self, session: Any) -> None:
        self._session = session

    def run(self, sequences: Sequence[Tokens]) -> list[Floats]:
        """The output's rows for each sequence. Their bits do not depend on the other sequences."""
        if not all(map(_length, sequences)):
            raise ValueError("each sequence must have a token")
        outputs = []
        for run in _runs(sequences):
            rows, ends = self._session.run(None, packed(run))
            outputs += np.split(rows, ends[:-1])
        return outputs


def packed(sequences: Sequence[Tokens]) -> dict[str, np.ndarray]:
    """A graph's inputs."""
    feeds = {STARTS: np.cumsum([0, *map(_length, sequences)], dtype=np.int32)}
    for name, first in sequences[0].items():
        dtype = np.float32 if first.dtype.kind == "f" else np.int32
        feeds[name] = np.concatenate([tokens[name] for tokens in sequences], dtype=dtype)
    return feeds


def _runs(sequences: Sequence[Tokens]) -> Iterator[Sequence[Tokens]]:
    first = tokens = 0
    for end, sequence in enumerate(sequences, 1):
        tokens += _length(sequence)
        if end == len(sequences) or tokens >= _RUN_TOKENS:
            yield sequences[first:end]
            first, tokens = end, 0


def _length(sequence: Tokens) -> int:
    return len(next(iter(sequence.values())))
