"""A user's graph as a `LanguageModel`: its contiguous KV is also kept as pages."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from operators.models.model import Segment
from operators.models.onnx.caches import Cache
from operators.models.onnx.decoders import Decoder
from operators.models.transformer import Floats
from scheduler.pages import PAGE_TOKENS, PageTable, pages_for


class PagedDecoder:
    def __init__(self, decoder: Decoder[Any]) -> None:
        self.fingerprint = decoder.fingerprint
        self._decoder = decoder
        self._pages: dict[int, Any] = {}  # Each is replaced, and never changed.
        # The graph's own output is its next input, so a running sequence is not joined again.
        self._caches: WeakKeyDictionary[PageTable, Cache] = WeakKeyDictionary()

    def forward(self, segments: Sequence[Segment]) -> list[Floats]:
        """Such a graph cannot pack tokens: single ones make a batch, and each chunk runs alone."""
        caches = [self._cache_of(segment.table) for segment in segments]
        single = [n for n, segment in enumerate(segments) if len(segment.tokens) == 1]
        stepped = self._decoder.step(
            [caches[n] for n in single], [segments[n].tokens[0] for n in single]
        )
        logits = {n: row[None] for n, row in zip(single, stepped, strict=True)}
        for n, (table, tokens, num_logits, _) in enumerate(segments):
            if n not in logits:
                logits[n] = self._decoder.extend(caches[n], tokens, all_logits=num_logits > 1)
            logits[n] = logits[n][len(logits[n]) - num_logits :]
            for index in range(table.length // PAGE_TOKENS, pages_for(caches[n].length)):
                start = index * PAGE_TOKENS
                self._pages[table.pages[index]] = caches[n].export(start, start + PAGE_TOKENS)
        return [logits[n] for n in range(len(segments))]

    def read_pages(self, pages: Sequence[int]) -> list[Any]:
        return [self._pages[page] for page in pages]

    def write_pages(self, pages: Sequence[int], contents: list[Any]) -> None:
        self._pages.update(zip(pages, contents, strict=True))

    def _cache_of(self, table: PageTable) -> Cache:
        if table not in self._caches:
            contents = self.read_pages(table.pages[: pages_for(table.length)])
            self._caches[table] = self._decoder.new_cache(*contents)
        self._caches[table].truncate(table.length)
        return self._caches[table]
