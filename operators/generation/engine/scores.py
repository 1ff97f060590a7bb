"""The logits and log-probabilities that a caller asked for, computed for one chunk at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from operators.models.quality import log_softmax
from operators.models.transformer import Floats
from scheduler.messages import Options


@dataclass(frozen=True)
class Scores:
    """One row for each predicted token. What was not asked for has no columns."""

    logits: Floats  # [rows, vocabulary]
    logprobs: Floats  # [rows, 1 + top]: the token's own, and then the likeliest tokens'.
    top_ids: np.ndarray  # [rows, top]

    @staticmethod
    def of(logits: Floats, tokens: Sequence[int], options: Options) -> "Scores":
        """Row i of `logits` is the prediction of `tokens[i]`."""
        kept = logits.copy() if options.output_scores else np.empty((len(logits), 0), np.float32)
        none = np.empty((len(logits), 0), np.intp)
        if options.logprobs is None:
            return Scores(kept, none.astype(np.float32), none)
        logprobs = log_softmax(logits)
        top_ids = _top(logprobs, options.logprobs) if options.logprobs else none
        ids = np.column_stack([np.asarray(tokens, np.intp), top_ids])
        return Scores(kept, np.take_along_axis(logprobs, ids, axis=1), top_ids)

    @staticmethod
    def joined(parts: Sequence["Scores"]) -> "Scores":
        if len(parts) == 1:
            return parts[0]
        columns = zip(*((p.logits, p.logprobs, p.top_ids) for p in parts), strict=True)
        return Scores(*(np.concatenate(column) for column in columns))

    def as_lists(self) -> tuple[list[float], list[list[tuple[int, float]]]]:
        """Each token's log-probability, and the likeliest ids with theirs."""
        tops = zip(self.top_ids.tolist(), self.logprobs[:, 1:].tolist(), strict=True)
        return self.logprobs[:, 0].tolist(), [list(zip(*top, strict=True)) for top in tops]


def _top(values: Floats, count: int) -> np.ndarray:
    count = min(count, values.shape[1])
    ids = np.sort(np.argpartition(values, -count, axis=1)[:, -count:], axis=1)
    order = np.argsort(-np.take_along_axis(values, ids, axis=1), axis=1, kind="stable")
    return np.take_along_axis(ids, order, axis=1)
