"""Writes each projection of a model in its precision."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from operators.kernels import layout
from operators.models.build.calibration import Calibration
from operators.models.build.eager import run_operator
from operators.models.build.plan import Part, Plan
from operators.models.build.probe import Probe
from operators.models.build.quantization import PackedMatrix, pack_float32, quantize
from operators.models.build.writer import DOMAIN, GraphWriter, Value
from operators.models.transformer import Activation, Floats, Linear, Transformer

_MASSIVE = 100  # A first token's sum of squares, over a typical token's.
_LARGE_SHARE = 1 / 3  # Of the residual stream's sum of squares, written by one matrix.


@dataclass(frozen=True)
class MatrixWriter:
    graph: GraphWriter
    model: Transformer
    plan: Plan
    calibration: Calibration | None
    probe: Probe | None

    def linear(
        self,
        part: str,
        x: Value,
        linear: Linear,
        *,
        norm: bool = False,
        activation: Activation | None = None,
        gate: Linear | None = None,
        residual: Value | None = None,
    ) -> Value:
        """The node is named after its part, by which an adapter finds it."""
        attributes: dict[str, Any] = {
            "out_features": len(linear.weight),
            "norm": int(norm),
            "epsilon": float(self.model.norm_epsilon),
            "activation": layout.ACTIVATIONS[activation],
            "gated": int(gate is not None),
        }
        linear = with_gate(gate, linear)

        def run(matrix: PackedMatrix, bits: int, rows: slice) -> Floats:
            inputs = [x.samples[rows], *matrix, residual.samples[rows] if residual else None]
            return run_operator("Linear", inputs, bits=bits, **attributes)

        matrix, samples, bits = pack_float32(linear), None, self.plan.bits(part)
        if calibration := self.calibration:
            samples = run(matrix, 32, slice(None))
            if bits == 4 and _needs_8_bits(calibration, x, samples, residual):
                bits = 8
            typical, first = calibration.typical(x.samples), calibration.first(x.samples)
            if norm:
                typical, first = normed(typical, self.model), normed(first, self.model)
            matrix = quantize(linear, typical, bits, first)
            if self.probe:
                measured = Part(part, bits, linear.weight.size)
                samples = self.probe.add(measured, samples, partial(run, matrix, bits))
        names = [x.name, *map(self.graph.constant, matrix), residual.name if residual else ""]
        name = self.graph.op("Linear", *names, name=part, domain=DOMAIN, bits=bits, **attributes)
        return Value(name, samples)


def with_gate(gate: Linear | None, up: Linear) -> Linear:
    """The one matrix of a gated Linear operator."""
    if not gate:
        return up
    weight = layout.interleave(gate.weight, up.weight)
    return Linear(weight, layout.interleave(gate.bias_or_zeros(), up.bias_or_zeros()))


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
