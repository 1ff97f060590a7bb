"""Writes the embeddings that Gemma 4 gives to each layer."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from operators.models.build.matrices import MatrixWriter
from operators.models.build.plan import LAYER_EMBEDDINGS, LAYER_EMBEDDINGS_PROJECTION, Part
from operators.models.build.rows import RowWriter
from operators.models.build.tables import Table, int8_steps, look_up, rounded_rows
from operators.models.build.writer import Value
from operators.models.transformer import LayerEmbeddings, Linear


def write_layer_embeddings(
    embeddings: LayerEmbeddings, embedded: Value, matrices: MatrixWriter, rows: RowWriter
) -> Value:
    """[tokens, layers x size]"""
    width, size = len(embeddings.projection.weight), len(embeddings.gain)
    projected = matrices.linear(LAYER_EMBEDDINGS_PROJECTION, embedded, embeddings.projection)
    both = _look_up(embeddings, matrices, rows), projected
    looked_up, projected = (rows.reshaped(rows.aligned(value), size) for value in both)
    # Each layer's part is a row of its own here, so a probe's copies would not be found.
    summed = replace(rows, probe=None).add_normed(projected, embeddings.gain, looked_up)
    return rows.reshaped(summed, width)


def _look_up(embeddings: LayerEmbeddings, matrices: MatrixWriter, rows: RowWriter) -> Value:
    """In 8 bits, each layer's part of a token's row has a step of its own."""
    graph, size, bits = rows.graph, len(embeddings.gain), matrices.plan.bits(LAYER_EMBEDDINGS)
    table = Table(lambda tokens: Linear(embeddings.table(tokens)), matrices.model.vocab_size)
    parts = (some.weight.reshape(len(some.weight), -1, size) for some in table.slices())
    steps = []

    def levels() -> Iterator[np.ndarray]:
        for values in parts:
            steps.append(int8_steps(values))
            yield np.rint(values / steps[-1]).astype(np.int8)

    if bits == 8:
        name = look_up(graph, levels(), "input_ids")
        name = graph.op("Mul", name, look_up(graph, steps, "input_ids"))
    else:
        name = look_up(graph, parts, "input_ids", is_half=bits == 16)
    if not matrices.calibration:
        return Value(name, None)
    exact = rows.aligned(Value(name, table.rows(matrices.calibration.ids).weight))
    if not rows.probe:
        return exact

    def rounded(some: slice) -> np.ndarray:
        values = exact.samples[some]
        return rounded_rows(values.reshape(-1, size), bits).reshape(values.shape)

    part = Part(LAYER_EMBEDDINGS, bits, table.tokens * exact.samples.shape[1])
    return Value(name, rows.probe.add(part, exact.samples, rounded))
