"""KV memory of a built graph.

The graph updates a batch's KV in place, and needs the batch to be neighbouring rows of one
block. A sequence's KV is therefore either in a row, or parked: compact arrays that wait
for one. It is copied only when its batch changes.
"""

import contextlib
import mmap
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from operators.models.info import BuiltGraph

# Linux otherwise refuses a mapping larger than its memory. Python names the flag from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Block:
    """Rows of full capacity, in address space that only takes memory where it is written."""

    def __init__(self, graph: BuiltGraph, rows: int, capacity: int) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        self._memory = mmap.mmap(-1, rows * capacity * graph.kv_bytes_per_token, flags=flags)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            # A huge page for each head's first token would make the whole block resident.
            with contextlib.suppress(OSError):  # Kernels without huge pages refuse.
                self._memory.madvise(mmap.MADV_NOHUGEPAGE)
        shape = (2 * graph.num_layers, rows, graph.num_kv_heads, capacity, graph.head_size)
        self.array = np.frombuffer(self._memory, graph.kv_dtype).reshape(shape)
        self.owners: list[RowCache | None] = [None] * rows
        # ONNX Runtime's binding of the rows that ran last, since it takes long to make.
        self.bindings: dict[range, Any] = {}

    def vacate(self, row: int) -> None:
        self.owners[row] = None
        tensor_bytes, row_bytes = self.array.strides[:2]
        for start in range(row * row_bytes, len(self._memory), tensor_bytes):
            first = start + -start % mmap.PAGESIZE
            length = (start + row_bytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
            if length > 0:
                self._memory.madvise(mmap.MADV_DONTNEED, first, length)


class RowCache:
    def __init__(self, *parked: np.ndarray) -> None:
        self.length: int = sum(piece.shape[2] for piece in parked)
        self.block: Block | None = None
        self.row = 0
        self._parked = parked  # Each [2 x layers, kv heads, tokens, head size].

    def export(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        if len(self._parked) > 1:
            self._parked = (np.concatenate(self._parked, axis=2),)
        whole = self.block.array[:, self.row] if self.block else self._parked[0]
        return whole[:, :, : self.length][:, :, start:stop].copy()

    def release(self) -> None:
        if self.block:
            self.block.vacate(self.row)
        self.block, self._parked = None, ()

    def truncate(self, length: int) -> None:
        self.length = min(self.length, length)

    def park(self) -> None:
        if self.block:
            parked = self.export()
            self.release()
            self._parked = (parked,)

    def move_to(self, block: Block, row: int) -> None:
        start = 0
        for piece in (self.block.array[:, self.row],) if self.block else self._parked:
            stop = min(start + piece.shape[2], self.length)
            block.array[:, row, :, start:stop] = piece[:, :, : stop - start]
            start = stop
        self.release()
        self.block, self.row = block, row
        block.owners[row] = self


class BlockPool:
    def __init__(self, graph: BuiltGraph, rows: int, capacity: int) -> None:
        self._graph, self._rows, self._capacity = graph, rows, capacity
        self._blocks: list[Block] = []

    def gather(self, caches: Sequence[RowCache]) -> tuple[Block, range]:
        """Make the caches neighbours in one block, in any order, copying as little as it can."""
        tokens_in: Counter[Block] = Counter()
        for cache in caches:
            if cache.block:
                tokens_in[cache.block] += cache.length
        block = tokens_in.most_common(1)[0][0] if tokens_in else self._empty_block()

        members = set(caches)
        held = [owner.length + 1 if owner and owner in members else 0 for owner in block.owners]
        size = len(caches)
        start = max(range(self._rows - size + 1), key=lambda row: sum(held[row : row + size]))
        rows = range(start, start + size)

        outside = [cache for cache in caches if cache.block is not block or cache.row not in rows]
        for row in rows:
            owner = block.owners[row]
            if owner not in members:
                if owner:
                    owner.park()
                outside.pop().move_to(block, row)
        return block, rows

    def _empty_block(self) -> Block:
        spare = next((block for block in self._blocks if not any(block.owners)), None)
        block = spare or Block(self._graph, self._rows, self._capacity)
        self._blocks = [used for used in self._blocks if any(used.owners)] + [block]
        return block
