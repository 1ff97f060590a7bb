"""Writes an encoder's operators. In an int8 build, samples pass each one in float32 as it is
written, and tell how to round it and how much that loses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from operators.kernels import layout
from operators.models.build.eager import run_operator
from operators.models.build.kv import fitted_transform, plain_transform
from operators.models.build.matrices import with_gate
from operators.models.build.plan import Part, Plan
from operators.models.build.quantization import PackedMatrix, pack_float32, quantize
from operators.models.build.writer import DOMAIN, GraphWriter, Value
from operators.models.encoder.form import POSITIONS, STARTS, Clamped, Encoder, Norm, Tokens
from operators.models.transformer import Activation, Attention, Floats, Linear

# An attention's output is only one of the terms of the residual stream.
_ATTENTION_SHARE = 0.25


@dataclass(frozen=True)
class NodeWriter:
    graph: GraphWriter
    model: Encoder
    plan: Plan
    samples: Tokens | None  # The graph's inputs for the calibration.
    losses: list[tuple[Part, float]] = field(default_factory=list)

    def linear(
        self,
        part: str | None,
        x: Value,
        linear: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        gate: Linear | None = None,
        residual: Value | None = None,
    ) -> Value:
        """A matrix that is no `part` does a small share of the work, and gets 16 bits or more."""
        if gate and (isinstance(gate, Clamped) or isinstance(linear, Clamped)):
            x = self.norm(x, norm)
            a = self.linear(part and f"{part} gate", x, gate, activation=activation)
            b = self.linear(part, x, linear)
            product = None if a.samples is None else a.samples * b.samples
            return Value(self.graph.op("Mul", a.name, b.name), product)
        bounds = None
        if isinstance(linear, Clamped):
            x, norm = self._clip(self.norm(x, norm), *linear.input_bounds), None
            bounds = np.array(linear.output_bounds, np.float32)
        attributes = _norm_attributes(norm)
        attributes["out_features"] = len(linear.weight)
        attributes |= {"activation": layout.ACTIVATIONS[activation], "gated": int(bool(gate))}
        linear, added = (
            _folded(norm, with_gate(gate, linear)),
            residual.samples if residual else None,
        )

        def run(matrix: PackedMatrix, bits: int) -> Floats:
            inputs = [x.samples, *matrix, added, *[None] * 3, bounds]
            return run_operator("Linear", inputs, bits=bits, **attributes)

        matrix, samples, bits = pack_float32(linear), None, 32
        if self.samples:
            samples, bits = run(matrix, 32), self.plan.bits(part) if part else 16
            rows = _normed(x.samples, norm)
            matrix = quantize(linear, self._typical(rows) if part else rows, bits)
            if part and bits == 8:
                self._record(Part(part, 8, linear.weight.size), samples, run(matrix, 8))
        names = [x.name, *map(self.graph.constant, matrix), residual.name if residual else ""]
        names += [*[""] * 3, self.graph.constant(bounds)]
        return Value(
            self.graph.op("Linear", *names, domain=DOMAIN, bits=bits, **attributes), samples
        )

    def stacked(self, part: str, x: Value, linears: Sequence[Linear], norm: Norm | None) -> Value:
        """The outputs of several matrices, side by side."""
        if not any(isinstance(linear, Clamped) for linear in linears):
            return self.linear(part, x, Linear.stacked(*linears), norm=norm)
        x = self.norm(x, norm)
        ys = [self.linear(f"{part} {n}", x, linear) for n, linear in enumerate(linears)]
        samples = np.concatenate([y.samples for y in ys], axis=1) if self.samples else None
        return Value(self.graph.op("Concat", *(y.name for y in ys), axis=1), samples)

    def norm(self, x: Value, norm: Norm | None, residual: Value | None = None) -> Value:
        """residual + norm(x)"""
        if not norm:
            return x
        gain = np.ones(self.model.hidden_size, np.float32) if norm.gain is None else norm.gain
        attributes, samples = _norm_attributes(norm), None
        attributes["scale"] = 1.0
        if self.samples:
            inputs = [x.samples, gain, residual.samples if residual else None, norm.shift]
            samples = run_operator("AddNormed", inputs, **attributes)
        names = [x.name, self.graph.constant(gain), residual.name if residual else ""]
        names.append(self.graph.constant(norm.shift))
        return Value(self.graph.op("AddNormed", *names, domain=DOMAIN, **attributes), samples)

    def attention(self, part: str, qkv: Value, layer: Attention) -> Value:
        attributes: dict[str, Any] = {"heads": layer.heads.total, "kv_heads": layer.heads.kv}
        attributes |= {"scale": float(layer.scale), "window": layer.window or 0}
        attributes["causal"] = int(self.model.causal)
        if norm := layer.head_norm:
            attributes |= {"norm": 1, "value_norm": int(norm.of_values), "epsilon": norm.epsilon}
        rotary, transform, bias = (
            self._rotary(layer),
            plain_transform(layer),
            self.model.relative_bias,
        )

        def constants() -> list[Floats | None]:
            return [rotary, transform.gains, transform.value_transform, bias]

        def run(given: Tokens, bits: int) -> Floats:
            inputs = [qkv.samples, given[STARTS], given.get(POSITIONS), *constants()]
            return run_operator("PackedAttention", inputs, bits=bits, **attributes)

        samples, bits = None, 8 if self.plan.bits(part) == 8 else 32
        if self.samples:
            samples = run(self.samples, 32)
            if bits == 8:
                transform = fitted_transform(layer, *map(self._typical, (qkv.samples, samples)))
                # In float32, a text of the usual length takes about as long as this matrix.
                cost = Part(part, 8, layer.out.weight.size)
                self._record(cost, samples, run(self.samples, 8), _ATTENTION_SHARE)
        names = [qkv.name, STARTS, POSITIONS if layer.rotary else ""]
        names += map(self.graph.constant, constants())
        name = self.graph.op("PackedAttention", *names, domain=DOMAIN, bits=bits, **attributes)
        return Value(name, samples)

    def _rotary(self, layer: Attention) -> Floats | None:
        if not layer.rotary:
            return None
        axes = np.array([0] if self.model.rotary_axes is None else self.model.rotary_axes)
        return np.asarray((axes == np.arange(axes.max() + 1)[:, None]) * layer.rotary.frequencies)

    def _clip(self, x: Value, least: float, most: float) -> Value:
        low, high = (self.graph.constant(np.array([b], np.float32)) for b in (least, most))
        name = self.graph.op("Min", self.graph.op("Max", x.name, low), high)
        return Value(name, x.samples.clip(least, most) if self.samples else None)

    def _typical(self, rows: Floats) -> Floats:
        """A decoder's first token has huge values of its own, which would skew all statistics."""
        assert self.samples
        return np.delete(rows, self.samples[STARTS][:-1], axis=0) if self.model.causal else rows

    def _record(self, part: Part, exact: Floats, rounded: Floats, share: float = 1) -> None:
        exact, rounded = self._typical(exact), self._typical(rounded)
        mean = exact.mean(axis=0)
        self.losses.append((part, share * relative_error(exact - mean, rounded - mean)))


def relative_error(exact: Floats, rounded: Floats, outliers: float = 0) -> float:
    """The mean over the rows of the squared error, as a share of the row's sum of squares. A small
    row counts as one of the median size. `outliers` is the share of worst rows to leave out."""
    sizes = np.square(exact, dtype=np.float64).sum(axis=1)
    errors = np.square(rounded - exact, dtype=np.float64).sum(axis=1)
    shares = np.sort(errors / (np.maximum(sizes, np.median(sizes)) + 1e-30))
    kept = shares[: len(shares) - int(outliers * len(shares))]
    return float(kept.mean()) if np.isfinite(shares).all() else 1.0


def _norm_attributes(norm: Norm | None) -> dict[str, Any]:
    if not norm:
        return {"norm": layout.NO_NORM}
    kind = layout.LAYER_NORM if norm.centred else layout.RMS_NORM
    return {"norm": kind, "epsilon": float(norm.epsilon)}


def _folded(norm: Norm | None, linear: Linear) -> Linear:
    """The matrix with the weights of the norm before it. BLAS would give each CPU its own bits."""
    if norm and norm.shift is not None:
        shift = (linear.weight * norm.shift).sum(axis=1)
        linear = Linear(linear.weight, linear.bias_or_zeros() + shift)
    return linear.scaled_inputs(norm.gain) if norm and norm.gain is not None else linear


def _normed(rows: Floats, norm: Norm | None) -> Floats:
    """Without its gain and shift."""
    if not norm:
        return rows
    inputs = [rows, np.ones(rows.shape[1], np.float32)]
    return run_operator("AddNormed", inputs, scale=1.0, **_norm_attributes(norm))
