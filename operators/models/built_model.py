"""Runs a graph that tokenloom built, on the blocks of a KV cache."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from operators.kernels.layout import LANES
from operators.models.block_stores import ArrayBlocks
from operators.models.info import ADAPTERS_FILE, Adapters, BuiltGraph
from operators.models.model import Segment
from operators.models.transformer import Floats
from operators.models.vision.feeds import ImageFeeds


class BuiltModel:
    def __init__(
        self, session: Any, graph: BuiltGraph, capacity: int, adapters: Adapters | None = None
    ) -> None:
        """Each group of layers gets address space for `capacity` bytes of its blocks."""
        self._session, self._groups = session, graph.cache_groups
        self.stores = [ArrayBlocks(capacity // g.block_bytes, g.block_shape) for g in self._groups]
        self._fixed_feeds = {f"blocks_{n}": store.array for n, store in enumerate(self.stores)}
        if graph.long_positions:
            is_long = graph.max_positions == graph.long_positions
            self._fixed_feeds["is_long"] = np.array(is_long, np.int32)
        self._image_feeds = ImageFeeds(graph.images) if graph.images else None
        self._adapters = list(adapters.digests.values()) if adapters else []
        if adapters:
            weights = np.memmap(adapters.folder / ADAPTERS_FILE, np.float32, "r")
            self._fixed_feeds["adapter_weights"] = np.asarray(weights).reshape(-1, LANES)

    def forward(self, segments: Sequence[Segment]) -> list[Floats]:
        starts = [0, *accumulate(len(segment.tokens) for segment in segments)]
        positions, logit_rows, adapters = list[int](), list[int](), list[int]()
        for (table, tokens, num_logits, adapter, _), end in zip(segments, starts[1:], strict=True):
            adapters += [self._index_of(adapter) if adapter else -1] * len(tokens)
            positions += range(table.length, table.length + len(tokens))
            logit_rows += range(end - num_logits, end)
        lists: dict[str, list[Any]] = {
            "input_ids": list(chain.from_iterable(segment.tokens for segment in segments)),
            "positions": positions,
            "starts": starts,
            "past": [segment.table.length for segment in segments],
            "logit_rows": logit_rows,
            "logit_starts": [0, *accumulate(segment.num_logits for segment in segments)],
            "logit_past": [s.table.length + len(s.tokens) - s.num_logits for s in segments],
        }
        if self._adapters:
            lists["token_adapters"] = adapters
        feeds: dict[str, np.ndarray] = {}
        if self._image_feeds:
            feeds = self._image_feeds(segments, lists["input_ids"], positions)
        elif any(segment.images for segment in segments):
            raise ValueError("this model does not read images")
        feeds |= {name: np.array(values, np.int32) for name, values in lists.items()}
        for number, group in enumerate(self._groups):
            feeds |= (_state_feeds if group.is_recurrent else _page_feeds)(number, segments)
        [logits] = self._session.run(None, feeds | self._fixed_feeds)
        return [logits[start:end] for start, end in pairwise(lists["logit_starts"])]

    def _index_of(self, adapter: str) -> int:
        if adapter not in self._adapters:
            raise LookupError(
                "this replica does not have the request's adapter; "
                "give every node the same adapter files, and start the server again"
            )
        return self._adapters.index(adapter)


def _page_feeds(group: int, segments: Sequence[Segment]) -> dict[str, np.ndarray]:
    # A table's pages are neighbours, and are listed in their order.
    tables = [segment.table.blocks[group] for segment in segments]
    firsts = [next(iter(pages)) for pages in tables]
    width = max(first + len(pages) for first, pages in zip(firsts, tables, strict=True))
    page_table = np.zeros((len(tables), width), np.int32)
    for row, first, pages in zip(page_table, firsts, tables, strict=True):
        row[first : first + len(pages)] = [page.id for page in pages.values()]
    return {f"page_table_{group}": page_table}


def _state_feeds(group: int, segments: Sequence[Segment]) -> dict[str, np.ndarray]:
    before, after = list[int](), list[int]()
    for table, tokens, *_ in segments:
        ids = {position: state.id for position, state in table.blocks[group].items()}
        before.append(ids.get(table.length - 1, -1))
        after += [ids.get(table.length + n, -1) for n in range(len(tokens))]
    feeds = {f"state_before_{group}": before, f"state_after_{group}": after}
    return {name: np.array(values, np.int32) for name, values in feeds.items()}
