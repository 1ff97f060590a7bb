"""Writes each projection of a model in its precision."""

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
            inputs = [x.samples, *matrix, residual.samples if residual else None]
            samples = run_operator("Linear", inputs, bits=32, **attributes)
            if bits == 4 and self._is_sensitive(self._calibration, samples, residual, linear):
                bits = 8
            if bits < 32:
                seen = normed(x.samples, self._model) if norm else x.samples
                matrix = quantize(
                    linear, self._calibration.typical(seen), bits, self._calibration.first(seen)
                )
        names = [x.name, *map(self._graph.constant, matrix), residual.name if residual else ""]
        name = self._graph.op("Linear", *names, domain=DOMAIN, bits=bits, **attributes)
        return Value(name, samples)

    def _is_sensitive(self, calibration, samples, residual, linear):
        energy = np.square(samples - residual.samples if residual else samples).sum(axis=1)
        return calibration.first(energy).max() > _RATIO * calibration.typical(energy).mean()


_RATIO = 100


def normed(rows: Floats, model: Transformer) -> Floats:
    squares = np.square(rows).mean(axis=1, keepdims=True)
    return np.asarray(rows / np.sqrt(squares + float(model.norm_epsilon)))
