"""Drives a model's `forward` directly."""

import numpy as np

from operators.generation.engine.loading import load_models
from operators.machine.cpus import Threads
from operators.models.direct import DirectModel
from operators.models.model import Segment
from operators.models.vision.layout import run_cut_at


class Driver:
    def __init__(self, prepared, threads=2):
        self.model = load_models(prepared, 2**32, Threads(threads))()
        self.direct = DirectModel(self.model, prepared.cache_layout)
        self._adapters = prepared.adapters

    def tables(self, count):
        return [self.direct.new_table() for _ in range(count)]

    def forward(self, tables, tokens, adapters=None):
        """Appends each table's tokens in one pass, and returns all of their logits."""
        digests = [
            name and self._adapters.digests[name] for name in adapters or [None] * len(tables)
        ]
        each = zip(tables, tokens, digests, strict=True)
        return self.direct.forward([Segment(t, new, len(new), digest) for t, new, digest in each])

    def in_chunks(self, tokens, size=None, adapter=None):
        tables, size = self.tables(1), size or len(tokens)
        chunks = [tokens[start : start + size] for start in range(0, len(tokens), size)]
        return np.concatenate([self.forward(tables, [chunk], [adapter])[0] for chunk in chunks])

    def with_images(self, tokens, images, size=None):
        """All logits of a prompt, in chunks of about this size."""
        [table], logits = self.tables(1), []
        while table.length < len(tokens):
            end = min(len(tokens), table.length + (size or len(tokens)))
            chunk = tokens[table.length : run.stop if (run := run_cut_at(images, end)) else end]
            logits += self.direct.forward([Segment(table, chunk, len(chunk), images=images)])
        return np.concatenate(logits)

    def moved(self, table, transport=lambda contents: contents):
        """The same KV in other blocks, as after a handoff."""
        copied = self.direct.new_table()
        copied.length = table.length
        for group, store in enumerate(self.model.stores):
            copied.blocks[group] = {
                n: self.direct.pool.copy(b) for n, b in table.blocks[group].items()
            }
            ids = [block.id for block in copied.blocks[group].values()]
            store.write(ids, transport(store.read(ids)))
        return copied
