"""Runs a graph that tokenloom built, with its KV updated in place."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from operators.models.info import GRAPH_FILE, BuiltGraph
from operators.models.kv import Block, BlockPool, RowCache
from operators.models.session import open_session
from operators.models.transformer import Floats


class BuiltModel:
    def __init__(
        self, folder: Path, graph: BuiltGraph, *, capacity: int, max_rows: int, threads: int
    ) -> None:
        self.fingerprint = graph.fingerprint
        self._graph = graph
        self._session = open_session(folder / GRAPH_FILE, threads)
        self._pool = BlockPool(graph, max_rows, capacity)
        self._step_logits = np.empty((max_rows, graph.vocab_size), np.float32)

    def new_cache(self, *exported: np.ndarray) -> RowCache:
        return RowCache(*exported)

    def extend(self, cache: RowCache, tokens: Sequence[int], *, all_logits: bool = False) -> Floats:
        logits = np.empty((len(tokens) if all_logits else 1, self._graph.vocab_size), np.float32)
        block, rows = self._pool.gather([cache])
        self._run(block, rows, [cache], [tokens], logits)
        return logits

    def step(self, caches: Sequence[RowCache], tokens: Sequence[int]) -> list[Floats]:
        """The logits are valid until the next step."""
        block, rows = self._pool.gather(caches)
        by_row = sorted(zip(caches, tokens, strict=True), key=lambda pair: pair[0].row)
        logits = self._step_logits[: len(caches)]
        self._run(block, rows, [c for c, _ in by_row], [[token] for _, token in by_row], logits)
        return [logits[cache.row - rows.start] for cache in caches]

    def observe(self, tokens: list[int], outputs: list[str]) -> tuple[Floats, dict[str, Floats]]:
        """Run a text through a float32 graph, for its KV and some further outputs."""
        shape = (1, self._graph.num_kv_heads, 0, self._graph.head_size)
        tensors = range(2 * self._graph.num_layers)
        feeds = _inputs([0], [tokens], len(tokens))
        feeds |= {f"past.{n}": np.zeros(shape, np.float32) for n in tensors}
        results = self._session.run([*(f"present.{n}" for n in tensors), *outputs], feeds)
        kv, rest = results[: len(tensors)], results[len(tensors) :]
        return np.concatenate(kv), dict(zip(outputs, rest, strict=True))

    def _run(
        self,
        block: Block,
        rows: range,
        caches: Sequence[RowCache],
        tokens: Sequence[Sequence[int]],
        logits: Floats,
    ) -> None:
        """Fill `logits` for the last positions of `tokens`, which has one line for each row."""
        if rows not in block.bindings:
            block.bindings = {rows: self._bind_kv(block, rows)}
        binding = block.bindings[rows]
        for name, value in _inputs([cache.length for cache in caches], tokens, len(logits)).items():
            binding.bind_cpu_input(name, value)
        binding.bind_output("logits", *_address(logits))
        self._session.run_with_iobinding(binding)
        for cache in caches:
            cache.length += len(tokens[0])

    def _bind_kv(self, block: Block, rows: range) -> Any:
        binding = self._session.io_binding()
        for number, tensor in enumerate(block.array[:, rows.start : rows.stop]):
            address = _address(tensor)
            binding.bind_input(f"past.{number}", *address)
            binding.bind_output(f"present.{number}", *address)
        return binding


def _inputs(
    past_lengths: list[int], tokens: Sequence[Sequence[int]], num_logits: int
) -> dict[str, np.ndarray]:
    ids = np.array(tokens, np.int64)
    rows, new = ids.shape
    return {
        "input_ids": ids,
        "new_lengths": np.full(rows, new, np.int32),
        "last_positions": np.array(past_lengths, np.int32) + (new - 1),
        "longest": np.array([max(past_lengths) + new], np.int32),
        "logit_rows": np.arange(ids.size - num_logits, ids.size, dtype=np.int64),
    }


def _address(array: np.ndarray) -> tuple[object, ...]:
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data
