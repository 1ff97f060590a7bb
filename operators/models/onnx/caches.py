"""What a user's graph remembers of each sequence."""

from collections.abc import Sequence

import numpy as np

from operators.models.onnx.facts import KvTensor


class SharedKv:
    """One row of a run's `present` outputs, which the other rows of that run also point into.

    The arrays are never written. While a batch stays together, they are its next `past` as they
    are, so KV is only copied when a batch changes.
    """

    def __init__(self, *exported: list[np.ndarray]) -> None:
        tensors = [np.concatenate(pieces, axis=2) for pieces in zip(*exported, strict=True)]
        self.hold(tensors, 0, range(tensors[0].shape[2] if tensors else 0))

    def hold(self, tensors: list[np.ndarray], row: int, span: range) -> None:
        self.tensors = tensors  # Each [rows, heads, columns, head size].
        self.row, self.start, self.length = row, span.start, len(span)

    def content(self) -> list[np.ndarray]:
        rows, columns = slice(self.row, self.row + 1), slice(self.start, self.start + self.length)
        return [tensor[rows, :, columns] for tensor in self.tensors]

    def export(self, start: int = 0, stop: int | None = None) -> list[np.ndarray]:
        return [tensor[:, :, start:stop].copy() for tensor in self.content()]

    def truncate(self, length: int) -> None:
        self.length = min(self.length, length)


def joined(
    caches: Sequence[SharedKv],
    spans: Sequence[range],
    kv: Sequence[KvTensor],
    size: tuple[int, int],
) -> list[np.ndarray]:
    """Past tensors of `size` rows and columns, with each cache in its row and its span."""
    rows, columns = size
    shared = caches[0].tensors
    in_place = all(
        cache.tensors is shared and (cache.row, cache.start) == (row, span.start)
        for row, (cache, span) in enumerate(zip(caches, spans, strict=True))
    )
    if in_place and shared and shared[0].shape[::2] == size:
        return shared
    past = [np.zeros((rows, t.heads, columns, t.head_size), t.dtype) for t in kv]
    for row, (cache, span) in enumerate(zip(caches, spans, strict=True)):
        if span:
            for tensor, content in zip(past, cache.content(), strict=True):
                tensor[row, :, span.start : span.stop] = content[0]
    return past


class TokenHistory:
    """Stands in for KV where a graph has none: each run reads all the tokens again."""

    def __init__(self, *exported: list[int]) -> None:
        self.tokens = [token for piece in exported for token in piece]
        self.length = len(self.tokens)

    def append(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self.length = len(self.tokens)

    def export(self, start: int = 0, stop: int | None = None) -> list[int]:
        return self.tokens[start:stop]

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        self.length = len(self.tokens)


Cache = SharedKv | TokenHistory
