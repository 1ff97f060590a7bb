"""Runs a model outside an engine, with no prefix cache: for a build's check, and for benchmarks."""

import sys
from collections.abc import Sequence

from operators.models.model import LanguageModel, Segment
from operators.models.transformer import Floats
from scheduler.cache.layers import CacheLayout
from scheduler.engine.pool import BlockPool
from scheduler.engine.tables import BlockTable


class DirectModel:
    def __init__(self, model: LanguageModel, layout: CacheLayout) -> None:
        self.model = model
        self.pool = BlockPool(layout, model.stores, budget=sys.maxsize)

    def new_table(self) -> BlockTable:
        return BlockTable(self.pool)

    def forward(self, segments: Sequence[Segment]) -> list[Floats]:
        """Appends each segment's tokens to its table."""
        for segment in segments:
            segment.table.extend(len(segment.tokens))
        logits = self.model.forward(segments)
        for table, tokens, *_ in segments:
            table.commit(table.length + len(tokens))
        return logits
