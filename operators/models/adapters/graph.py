"""Packs adapters, and gives them to the Linear nodes of a copy of their base's graph.

The copy reads the base's weights file. It has two more inputs, which adapters.h describes:
    adapter_weights  [n, 16]   all adapters' weights
    token_adapters   [tokens]  each token's adapter, or -1
"""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from operators.kernels import layout
from operators.models.adapters.checkpoint import AdapterCheckpoint, unsupported
from operators.models.build.plan import LAYER_EMBEDDINGS_PROJECTION, layer_part
from operators.models.build.rows import logit_values
from operators.models.build.writer import value_info
from operators.models.families import read_transformer
from operators.models.info import PreparedModel
from operators.models.weights.low_rank import LowRank, fused

_BASE_INPUTS = 6  # Of Linear.
_VECTOR_BYTES = 4 * layout.LANES


class AdaptedGraph:
    def __init__(self, base: PreparedModel, weights: BinaryIO) -> None:
        self._source, self._weights = base.source, weights
        self._model = onnx.load(base.graph_path, load_external_data=False)
        self._late = logit_values(self._model.graph)
        # For each adapter: its row of the table of each node that it changes.
        self._rows: list[dict[str, list[int]]] = []

    def add(self, adapter: Path) -> str:
        """Returns the digest of its content."""
        checkpoint, rows = AdapterCheckpoint(self._source, adapter), {}
        for name, update in self._updates(checkpoint):
            if update.is_zero:
                continue
            place, weights = layout.pack_update(update.down, update.weight, update.bias_or_zeros())
            rows[name] = [self._weights.tell() // _VECTOR_BYTES, *place]
            self._weights.write(weights.data)
        checkpoint.refuse_unused()
        self._rows.append(rows)
        return checkpoint.digest()

    def save(self, path: Path) -> None:
        graph = self._model.graph
        graph.input.append(value_info("adapter_weights", np.float32, 2))
        graph.input.append(value_info("token_adapters", np.int32, 1))
        for index, node in enumerate(graph.node):
            if not any(own := [rows.get(node.name) for rows in self._rows]):
                continue
            absent = [-1] * len(next(filter(None, own)))
            table = np.array([row or absent for row in own], np.int32)
            graph.initializer.append(numpy_helper.from_array(table, f"adapter_table_{index}"))
            adapters = "logit_adapters" if node.output[0] in self._late else "token_adapters"
            node.input.extend([""] * (_BASE_INPUTS - len(node.input)))
            node.input.extend([adapters, graph.initializer[-1].name, "adapter_weights"])
        gather = helper.make_node("Gather", ["token_adapters", "logit_rows"], ["logit_adapters"])
        graph.node.insert(0, gather)
        path.write_bytes(self._model.SerializeToString())
        self._weights.write(bytes(_VECTOR_BYTES))  # An empty file cannot be mapped.

    def _updates(self, checkpoint: AdapterCheckpoint) -> Iterator[tuple[str, LowRank]]:
        """Each with the name of its Linear node."""
        model, _ = read_transformer(self._source, checkpoint)
        if model.layer_embeddings:
            yield LAYER_EMBEDDINGS_PROJECTION, fused(model.layer_embeddings.projection)
        for index, layer in enumerate(map(model.layer, range(model.num_layers))):
            for role, parts in layer.matrices.items():
                yield layer_part(index, role), fused(*parts, gated=role == "up" and len(parts) > 1)
            if layer.experts and not fused(layer.experts.router).is_zero:
                raise unsupported("LoRA on the experts' router")
