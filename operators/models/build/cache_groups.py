"""Sorts a graph's layers into the groups of its KV cache, and declares each group's inputs."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from operators.kernels import layout
from operators.models.build.writer import GraphWriter
from operators.models.info import CacheGroup
from operators.models.transformer import Attention, LinearAttention, Mixer, ShortConvolution
from scheduler.cache.prefixes import PAGE_TOKENS


class Slot(NamedTuple):
    """Where one layer keeps what it remembers."""

    group: int
    layer: int  # Its place in each of the group's blocks.


class CacheGroups:
    def __init__(self, graph: GraphWriter) -> None:
        self._graph = graph
        self._layers = Counter[CacheGroup]()

    @property
    def groups(self) -> tuple[CacheGroup, ...]:
        return _joined(self._layers)

    def add(self, layer: CacheGroup) -> Slot:
        """`layer` describes one layer's share of a block. Layers with equal ones form a group."""
        if layer not in self._layers:
            number = len(self._layers)
            self._graph.input(f"blocks_{number}", np.uint8, 2 + len(layer.block_shape))
            ranks = (
                {"state_before": 1, "state_after": 1} if layer.is_recurrent else {"page_table": 2}
            )
            for name, rank in ranks.items():
                self._graph.input(f"{name}_{number}", np.int32, rank)
        self._layers[layer] += 1
        return Slot(list(self._layers).index(layer), self._layers[layer] - 1)


def groups_of(mixers: Iterable[Mixer], kv_bits: int) -> tuple[CacheGroup, ...]:
    """The groups that a graph with these layers would have."""
    layers = (
        page_group(mixer, kv_bits) if isinstance(mixer, Attention) else state_group(mixer)
        for mixer in mixers
        if not isinstance(mixer, Attention) or mixer.key
    )
    return _joined(Counter(layers))


def page_group(layer: Attention, bits: int) -> CacheGroup:
    _, kv_heads, size = layer.heads
    counted = 2 * PAGE_TOKENS * kv_heads * layout.padded_head_size(size) * bits // 8
    return CacheGroup((kv_heads, layout.page_head_bytes(size, bits)), counted, layer.window)


def state_group(layer: ShortConvolution | LinearAttention) -> CacheGroup:
    size = layer.taps[1:].nbytes
    if isinstance(layer, LinearAttention):
        heads, _, key_size = layer.heads
        size = layout.linear_attention_bytes(size, heads, key_size, layer.out.inputs // heads)
    return CacheGroup((size,), size, is_recurrent=True)


def _joined(layers: Counter[CacheGroup]) -> tuple[CacheGroup, ...]:
    return tuple(
        replace(one, block_shape=(count, *one.block_shape), block_bytes=count * one.block_bytes)
        for one, count in layers.items()
    )
