"""A user's graph as a `LanguageModel`: its contiguous KV is also kept as pages."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from operators.models.block_stores import ObjectBlocks
from operators.models.model import Segment
from operators.models.onnx.caches import Cache
from operators.models.onnx.decoders import Decoder
from operators.models.transformer import Floats
from scheduler.cache.prefixes import PAGE_TOKENS, pages_for
from scheduler.engine.tables import BlockTable


class PagedDecoder:
    def __init__(self, decoder: Decoder[Any], num_pages: int) -> None:
        self._decoder, self._pages = decoder, ObjectBlocks(num_pages)
        self.stores = [self._pages]
        # The graph's own output is its next input, so a running sequence is not joined again.
        self._caches: WeakKeyDictionary[BlockTable, Cache] = WeakKeyDictionary()

    def forward(self, segments: Sequence[Segment]) -> list[Floats]:
        """Such a graph cannot pack tokens: single ones make a batch, and each chunk runs alone."""
        caches = [self._cache_of(segment.table) for segment in segments]
        single = [n for n, segment in enumerate(segments) if len(segment.tokens) == 1]
        stepped = self._decoder.step(
            [caches[n] for n in single], [segments[n].tokens[0] for n in single]
        )
        logits = {n: row[None] for n, row in zip(single, stepped, strict=True)}
        for n, (table, tokens, num_logits, *_) in enumerate(segments):
            if n not in logits:
                logits[n] = self._decoder.extend(caches[n], tokens, all_logits=num_logits > 1)
            logits[n] = logits[n][len(logits[n]) - num_logits :]
            for index in range(table.length // PAGE_TOKENS, pages_for(caches[n].length)):
                start = index * PAGE_TOKENS
                page = caches[n].export(start, start + PAGE_TOKENS)
                self._pages.write([table.blocks[0][index].id], [page])
        return [logits[n] for n in range(len(segments))]

    def _cache_of(self, table: BlockTable) -> Cache:
        if table not in self._caches:
            pages = [table.blocks[0][index].id for index in range(pages_for(table.length))]
            contents = self._pages.read(pages)
            self._caches[table] = self._decoder.new_cache(*contents)
        self._caches[table].truncate(table.length)
        return self._caches[table]
