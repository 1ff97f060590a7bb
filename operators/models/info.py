"""Facts about a prepared model that any process can read without loading it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from operators.models.onnx.facts import UserGraph

GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "model.data"
TOKENIZER_FOLDER = "tokenizer"


@dataclass(frozen=True)
class BuiltGraph:
    form: str
    # KV made under one fingerprint means nothing under another.
    fingerprint: str
    vocab_size: int
    max_positions: int
    num_layers: int
    num_kv_heads: int
    head_size: int
    kv_dtype: str
    checked_kl: float = 0.0

    @property
    def kv_bytes_per_token(self) -> int:
        values = 2 * self.num_layers * self.num_kv_heads * self.head_size
        return values * np.dtype(self.kv_dtype).itemsize


@dataclass(frozen=True)
class PreparedModel:
    folder: Path
    source: Path
    graph: BuiltGraph | UserGraph
    end_ids: Sequence[int]
    pad_id: int

    @property
    def graph_path(self) -> Path:
        return self.graph.path if isinstance(self.graph, UserGraph) else self.folder / GRAPH_FILE

    @property
    def has_cache(self) -> bool:
        return isinstance(self.graph, BuiltGraph) or bool(self.graph.layout.kv)

    @property
    def is_exact(self) -> bool:
        """Whether a token's logits are the same however the tokens before it were chunked."""
        return isinstance(self.graph, BuiltGraph) and self.graph.kv_dtype == "int8"

    @property
    def can_reuse_prefixes(self) -> bool:
        graph = self.graph
        if isinstance(graph, BuiltGraph):
            return True
        return self.has_cache and graph.abilities.later_chunks and not graph.has_batch_wide_scales

    @property
    def tokenizer_folder(self) -> Path:
        return self.folder / TOKENIZER_FOLDER
