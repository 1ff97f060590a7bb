"""Writes a model's matrices in its precision: the embedding, each projection and the head."""

from typing import Any

import numpy as np

from operators.kernels import layout
from operators.models.build.calibration import Calibration
from operators.models.build.eager import run_operator
from operators.models.build.quantization import pack_float32, quantize
from operators.models.build.writer import DOMAIN, GraphWriter, Value
from operators.models.transformer import Activation, Floats, Linear, Transformer


class MatrixWriter:
    def __init__(
        self, graph: GraphWriter, model: Transformer, bits: int, calibration: Calibration | None
    ) -> None:
        self._graph, self._model, self._bits, self._calibration = graph, model, bits, calibration

    def embed(self) -> Value:
        graph, model, calibration = self._graph, self._model, self._calibration

        def look_up(table: Floats, indices: str) -> str:
            stored = graph.constant(table.astype(np.float16) if calibration else table)
            return graph.op("Cast", graph.op("Gather", stored, indices), to=1)

        embedding = model.embedding(slice(None))
        name = look_up(embedding, "input_ids")
        samples = embedding[calibration.ids] if calibration else None
        if model.position_embedding is not None:
            name = graph.op("Add", name, look_up(model.position_embedding, "positions"))
            if calibration:
                samples = samples + model.position_embedding[calibration.positions]
        return Value(name, samples)

    def head(self, hidden: Value) -> Value:
        head = self._model.head(slice(None))
        if not self._calibration:
            return self.linear(hidden, head, norm=True)
        # What all tokens' rows share would use up the 8 bits, so it stays in float.
        shared, rows = head.weight.mean(axis=0, keepdims=True), self._calibration.check_rows
        offset = self.linear(hidden, Linear(shared), norm=True, bits=32)
        rest = Linear(head.weight - shared, head.bias)
        # Even in int4 it has 8 bits, since its errors reach the logits directly.
        return self.linear(hidden, rest, norm=True, residual=offset, bits=8, sample_rows=rows)

    def linear(
        self,
        x: Value,
        linear: Linear,
        *,
        norm: bool = False,
        activation: Activation | None = None,
        gate: Linear | None = None,
        residual: Value | None = None,
        bits: int | None = None,
        sample_rows: slice = slice(None),
    ) -> Value:
        attributes: dict[str, Any] = {
            "out_features": len(linear.weight),
            "norm": int(norm),
            "epsilon": float(self._model.norm_epsilon),
            "activation": layout.ACTIVATIONS[activation],
            "gated": int(gate is not None),
        }
        if gate:
            weight = layout.interleave(gate.weight, linear.weight)
            linear = Linear(weight, layout.interleave(gate.bias_or_zeros(), linear.bias_or_zeros()))
        matrix, samples, bits = pack_float32(linear), None, bits or self._bits
        if self._calibration:
            addend = residual.samples[sample_rows] if residual else None
            inputs = [x.samples[sample_rows], *matrix, addend]
            samples = run_operator("Linear", inputs, bits=32, **attributes)
        if self._calibration and bits < 32:
            seen = self._calibration.typical(x.samples)
            if norm:
                seen /= np.sqrt(np.square(seen).mean(axis=1, keepdims=True) + attributes["epsilon"])
            matrix = quantize(linear, seen, bits)
        names = [x.name, *map(self._graph.constant, matrix), residual.name if residual else ""]
        name = self._graph.op("Linear", *names, domain=DOMAIN, bits=bits, **attributes)
        return Value(name, samples)
