"""Writes a layer's experts as one operator. They are read and quantized one at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from operators.kernels import layout
from operators.models.build.calibration import Calibration
from operators.models.build.eager import run_operator
from operators.models.build.matrices import normed
from operators.models.build.plan import Part, Plan
from operators.models.build.probe import Probe
from operators.models.build.quantization import PackedMatrix, pack_float32, quantize
from operators.models.build.writer import DOMAIN, GraphWriter, Value
from operators.models.transformer import Experts, Floats, Linear, Mlp, Transformer
from operators.models.weights.mxfp4 import Mxfp4Linear

# An expert that fewer calibration tokens choose also gets those that came closest to choosing it.
_LEAST_SAMPLES = 256

_Packed = tuple[PackedMatrix, PackedMatrix]  # An expert's gated matrix, and its down matrix.


@dataclass(frozen=True)
class ExpertWriter:
    graph: GraphWriter
    model: Transformer
    plan: Plan
    calibration: Calibration | None
    probe: Probe | None

    def experts(
        self, part: str, x: Value, experts: Experts, residual: Value | None = None
    ) -> Value:
        packed: list[_Packed] = []
        bits, size, is_mxfp4 = self.plan.bits(part), 0, False
        activation = self._activation(experts)
        samples = routes = None
        if self.calibration:
            samples = residual.samples.copy() if residual else np.zeros_like(x.samples)
            routes = self._routes(x.samples, experts)
        for mlp in map(experts.expert, range(len(experts.router.weight))):
            inner_size = len(mlp.up.weight)
            size += 3 * mlp.up.weight.size
            is_mxfp4 = bool(routes) and _is_mxfp4(mlp) and part not in self.plan.promoted
            if routes:
                rounding = None if is_mxfp4 else bits
                packed.append(_calibrated(mlp, next(routes), samples, activation, rounding))
            else:
                packed.append((pack_float32(_gated(mlp)), pack_float32(mlp.down)))

        # The operator's constant inputs, each as a list with a slice for each expert.
        stacks = [
            [array[None] for array in arrays if array is not None]
            for matrices in zip(*packed, strict=True)
            for arrays in zip(*matrices, strict=True)
        ]
        router, bias = experts.router.weight, _router_bias(experts)
        names = [x.name, self.graph.constant(router), residual.name if residual else ""]
        names += [self.graph.constant_in_slices(slices) if slices else "" for slices in stacks]
        names.append(self.graph.constant(bias))
        attributes: dict[str, Any] = {
            **activation,
            "bits": 4 if is_mxfp4 else bits,
            "mxfp4": int(is_mxfp4),
            "norm": 1,
            "epsilon": float(self.model.norm_epsilon),
            "out_features": inner_size,
            "experts_per_token": experts.per_token,
            "renormalize": int(experts.renormalize),
            "sigmoid_scores": int(experts.sigmoid_scores),
        }

        def rounded(rows: slice) -> Floats:
            inputs = [x.samples[rows], router, residual.samples[rows] if residual else None]
            inputs += [np.concatenate(slices) if slices else None for slices in stacks]
            return run_operator("Experts", [*inputs, bias], **attributes)

        if self.probe and samples is not None:
            samples = self.probe.add(Part(part, bits, size), samples, rounded)
        return Value(self.graph.op("Experts", *names, domain=DOMAIN, **attributes), samples)

    def _activation(self, experts: Experts) -> dict[str, Any]:
        if clamp := experts.swiglu_clamp:
            return {"activation": layout.ACTIVATIONS["clamped_swiglu"], "clamp": float(clamp)}
        return {"activation": layout.ACTIVATIONS[self.model.activation]}

    def _routes(self, x: Floats, experts: Experts) -> Iterator["_Route"]:
        assert self.calibration
        x, count = normed(x, self.model), len(experts.router.weight)
        # In float64, all CPUs agree on the exponentials.
        logits = _product(x, pack_float32(experts.router), count).astype(np.float64)
        ranks, scores = logits, np.exp(logits - logits.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
        if experts.sigmoid_scores:
            scores = np.exp(-np.logaddexp(0, -logits))
            ranks = scores + (0 if experts.choice_bias is None else experts.choice_bias)
        chosen = np.argsort(-ranks, axis=1, kind="stable")[:, : experts.per_token]
        is_chosen = np.zeros(ranks.shape, bool)
        np.put_along_axis(is_chosen, chosen, True, axis=1)
        weights = scores * is_chosen
        if experts.renormalize:
            weights /= weights.sum(axis=1, keepdims=True) + 1e-6 * experts.sigmoid_scores
        shortfalls = np.take_along_axis(ranks, chosen[:, -1:], axis=1) - ranks

        every = np.arange(len(x))
        typical, first = self.calibration.typical(every), self.calibration.first(every)
        for expert in range(count):
            wanted = max(is_chosen[typical, expert].sum(), _LEAST_SAMPLES)
            seen = typical[np.argsort(shortfalls[typical, expert], kind="stable")[:wanted]]
            rows = np.union1d(seen, np.flatnonzero(is_chosen[:, expert]))
            own = weights[rows, expert].astype(np.float32)
            yield _Route(rows, x[rows], own, np.isin(rows, seen), np.isin(rows, first))


@dataclass(frozen=True)
class _Route:
    """The calibration's rows that pass one expert."""

    rows: np.ndarray
    inputs: Floats
    weights: Floats  # 0 for a row that is only a sample.
    is_sample: np.ndarray
    is_first: np.ndarray  # In its sequence.


def _calibrated(
    mlp: Mlp, route: _Route, sums: Any, activation: dict[str, Any], bits: int | None
) -> _Packed:
    """Quantizes one expert, or without `bits` keeps it in MXFP4.

    It also adds the expert's share of the layer's float32 output to `sums`.
    """

    def apply(
        linear: Linear, x: Floats, outputs: int, **options: Any
    ) -> tuple[Floats, PackedMatrix]:
        exact, samples = pack_float32(linear), x[route.is_sample]
        y = _product(x, exact, outputs, **options)
        if bits is None:
            return y, _kept_in_mxfp4(linear, samples, exact)
        return y, quantize(linear, samples, bits, x[route.is_first])

    inner, gated = apply(_gated(mlp), route.inputs, len(mlp.up.weight), gated=1, **activation)
    outputs, down = apply(mlp.down, inner, len(mlp.down.weight))
    sums[route.rows] += outputs * route.weights[:, None]
    return gated, down


def _is_mxfp4(mlp: Mlp) -> bool:
    return all(isinstance(linear, Mxfp4Linear) for linear in (mlp.gate, mlp.up, mlp.down))


def _router_bias(experts: Experts) -> Floats | None:
    return experts.choice_bias if experts.sigmoid_scores else experts.router.bias


def _gated(mlp: Mlp) -> Linear:
    gate, up = mlp.gate, mlp.up
    assert gate
    weight = layout.interleave(gate.weight, up.weight)
    bias = layout.interleave(gate.bias_or_zeros(), up.bias_or_zeros())
    if not (isinstance(gate, Mxfp4Linear) and isinstance(up, Mxfp4Linear)):
        return Linear(weight, bias)
    codes = layout.interleave(gate.codes, up.codes)
    exponents = layout.interleave(gate.exponents, up.exponents)
    return replace(up, weight=weight, bias=bias, codes=codes, exponents=exponents)


def _kept_in_mxfp4(linear: Linear, samples: Floats, exact: PackedMatrix) -> PackedMatrix:
    """The published bits as they are. The kernel takes the samples' mean off each row before it
    rounds that, so the bias becomes the result for the mean, which `exact` gives."""
    assert isinstance(linear, Mxfp4Linear)
    mean = samples.mean(axis=0)
    bias = layout.pack_bias(_product(mean[None], exact, len(linear.weight))[0])
    transform = layout.padded(np.stack([mean, linear.input_scale]), 1, layout.BLOCK_WIDTH)
    return PackedMatrix(layout.pack_mxfp4(linear.codes, linear.exponents), bias, None, transform)


def _product(x: Floats, matrix: PackedMatrix, outputs: int, **options: Any) -> Floats:
    return run_operator("Linear", [x, *matrix], None, bits=32, out_features=outputs, **options)
