"""Runs a user's graph on chunks and batches, cut into the runs that the graph can do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from operators.models.onnx.caches import SharedKv, TokenHistory, joined
from operators.models.onnx.facts import Abilities, UserGraph
from operators.models.onnx.runner import Runner
from operators.models.transformer import Floats

CacheT = TypeVar("CacheT", SharedKv, TokenHistory)


class Decoder(ABC, Generic[CacheT]):
    def __init__(self, runner: Runner, abilities: Abilities, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        self._runner, self._abilities = runner, abilities

    @abstractmethod
    def new_cache(self, *exported: Any) -> CacheT: ...

    def extend(self, cache: CacheT, tokens: Sequence[int], *, all_logits: bool = False) -> Floats:
        """Append tokens to one sequence. Returns the last one's logits as [1, V], or all."""
        can = self._abilities
        pieces: list[Floats] = []
        while tokens:
            chunks = can.later_chunks if cache.length else can.first_chunk
            chunks &= can.all_logits or not all_logits
            size = (can.padding.tokens or len(tokens)) if chunks else 1
            (logits,) = self._run([cache], [tokens[:size]])
            pieces = [*pieces, logits] if all_logits else [logits[-1:]]
            tokens = tokens[size:]
        return np.concatenate(pieces)

    def step(self, caches: Sequence[CacheT], tokens: Sequence[int]) -> list[Floats]:
        """Append one token to each sequence. Returns each one's logits."""
        can = self._abilities
        size = (can.padding.rows or len(caches) or 1) if can.batches else 1
        logits: list[Floats] = []
        for start in range(0, len(caches), size):
            rows = slice(start, start + size)
            logits += [row[-1] for row in self._run(caches[rows], [[t] for t in tokens[rows]])]
        return logits

    @abstractmethod
    def _run(self, caches: Sequence[CacheT], tokens: Sequence[Sequence[int]]) -> list[Floats]:
        """Append each row's tokens in one run. Returns each row's logits for them."""


class CachedDecoder(Decoder[SharedKv]):
    def new_cache(self, *exported: list[np.ndarray]) -> SharedKv:
        return SharedKv(*exported)

    def _run(self, caches: Sequence[SharedKv], tokens: Sequence[Sequence[int]]) -> list[Floats]:
        layout, padding = self._runner.layout, self._abilities.padding
        columns = max(padding.least_past, *(cache.length for cache in caches))
        if padding.columns:
            columns = padding.columns - (padding.tokens or len(tokens[0]))
        spans = [
            range(c.length) if layout.kv_starts_at_zero else range(columns - c.length, columns)
            for c in caches
        ]
        past = joined(caches, spans, layout.kv, (padding.rows or len(caches), columns))
        logits, present = self._runner.run(tokens, padding, past, spans)
        for row, (cache, span, new) in enumerate(zip(caches, spans, tokens, strict=True)):
            cache.hold(present, row, range(span.start, span.stop + len(new)))
        return logits


class UncachedDecoder(Decoder[TokenHistory]):
    def new_cache(self, *exported: list[int]) -> TokenHistory:
        return TokenHistory(*exported)

    def _run(self, caches: Sequence[TokenHistory], tokens: Sequence[Sequence[int]]) -> list[Floats]:
        whole = [[*cache.tokens, *new] for cache, new in zip(caches, tokens, strict=True)]
        logits, _ = self._runner.run(whole, self._abilities.padding)
        for cache, new in zip(caches, tokens, strict=True):
            cache.append(new)
        return [row[-len(new) :] for row, new in zip(logits, tokens, strict=True)]


def make_decoder(runner: Runner, abilities: Abilities, fingerprint: str = "") -> Decoder[Any]:
    kind = CachedDecoder if runner.layout.kv else UncachedDecoder
    return kind(runner, abilities, fingerprint)


def load_decoder(graph: UserGraph, threads: int) -> Decoder[Any]:
    # The onnx package takes a second to import, and the engine of a built graph does not need it.
    from operators.models.onnx.graph_file import GraphFile

    runner = Runner(GraphFile(graph.path).open(graph.layout, threads), graph.layout)
    return make_decoder(runner, graph.abilities, graph.fingerprint)
