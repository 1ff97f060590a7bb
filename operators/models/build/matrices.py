"""Writes each projection of a model in its precision."""

from typing import Any

import numpy as np

from operators.kernels import layout
from operators.models.build.calibration import Calibration
from operators.models.build.eager import run_operator
from operators.models.build.quantization import pack_float32, quantize
from operators.models.build.writer import DOMAIN, GraphWriter, Value
from operators.models.transformer import Activation, Floats, Linear, Transformer

_MASSIVE = 100  # A first token's sum of squares, over a typical token's.
_LARGE_SHARE = 1 / 3  # Of the residual stream's sum of squares, written by one matrix.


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
        matrix, samples, bits = pack_float32(linear), None, self._bits
        if self._calibration:
            inputs = [x.samples, *matrix, residual.samples if residual else None]
            samples = run_operator("Linear", inputs, bits=32, **attributes)
            if bits == 4 and _needs_8_bits(self._calibration, x, samples, residual):
                bits = 8
            if bits < 32:
                seen = normed(x.samples, self._model) if norm else x.samples
                matrix = quantize(
                    linear, self._calibration.typical(seen), bits, self._calibration.first(seen)
                )
        names = [x.name, *map(self._graph.constant, matrix), residual.name if residual else ""]
        name = self._graph.op("Linear", *names, domain=DOMAIN, bits=bits, **attributes)
        return Value(name, samples)


def _needs_8_bits(calibration: Calibration, x: Value, y: Floats, residual: Value | None) -> bool:
    """Whether the errors of the matrix that made `y` from `x` would harm all that follows."""

    def is_massive(energy: Floats) -> bool:
        return bool(calibration.first(energy).max() > _MASSIVE * calibration.typical(energy).mean())

    own = _energy(y - residual.samples if residual else y)
    # It creates the huge values by which later layers know the first token.
    if is_massive(own) and not is_massive(_energy((residual or x).samples)):
        return True
    if not residual:
        return False
    return bool(
        calibration.typical(own).mean() > _LARGE_SHARE * calibration.typical(_energy(y)).mean()
    )


def _energy(rows: Floats) -> Floats:
    return np.array([np.square(row).sum() for row in rows])


def normed(rows: Floats, model: Transformer) -> Floats:
    squares = np.square(rows).mean(axis=1, keepdims=True)
    return np.asarray(rows / np.sqrt(squares + float(model.norm_epsilon)))
