"""The Experts operator against numpy."""

from dataclasses import dataclass

import numpy as np
import pytest

from operators.kernels import layout
from operators.models.build.eager import run_operator
from operators.models.build.quantization import pack_float32, quantize
from operators.models.transformer import Linear


@dataclass
class Case:
    rows: int
    width: int
    inner: int
    experts: int
    per_token: int
    renormalize: int = 1
    sigmoid_scores: int = 0
    is_gpt_oss: bool = False

    def __post_init__(self):
        rng, self._packed = np.random.default_rng(0), {}

        def normal(*shape):
            return rng.standard_normal(shape, np.float32)

        self.x, self.residual = 3 * normal(self.rows, self.width), normal(self.rows, self.width)
        self.router = normal(self.experts, self.width) / self.width**0.5
        self.gate, self.up = normal(2, self.experts, self.inner, self.width) / self.width**0.5
        self.down = normal(self.experts, self.width, self.inner)
        self.bias = normal(self.experts) / 4 if self.sigmoid_scores or self.is_gpt_oss else None
        # Each expert is calibrated on other samples, so that none can use another's transform.
        self.samples = [normal(self.experts, 40, size) for size in (self.width, self.inner)]

    def expected(self):
        x = self.x.astype(np.float64)
        x /= np.sqrt(np.square(x).mean(axis=1, keepdims=True) + 0.1)
        logits, bias = x @ self.router.T, 0 if self.bias is None else self.bias
        scores = ranks = np.exp(logits + bias) / np.exp(logits + bias).sum(axis=1, keepdims=True)
        if self.sigmoid_scores:
            scores = 1 / (1 + np.exp(-logits))
            ranks = scores + bias
        weights = scores * (ranks >= np.sort(ranks)[:, [-self.per_token]])
        if self.renormalize:
            weights /= weights.sum(axis=1, keepdims=True)
        gate, up, slope = self.gate @ x.T, self.up @ x.T, 1
        if self.is_gpt_oss:
            gate, up, slope = gate.clip(max=1.5), up.clip(-1.5, 1.5) + 1, 1.702
        outputs = self.down @ (gate / (1 + np.exp(-slope * gate)) * up)
        return self.residual + np.einsum("re,ewr->rw", weights, outputs)

    def inputs(self, bits, rows=slice(None)):
        if bits not in self._packed:
            gated = list(map(layout.interleave, self.gate, self.up))
            self._packed[bits] = []
            for weights, samples in zip((gated, self.down), self.samples, strict=True):
                matrices = [
                    pack_float32(Linear(w)) if bits == 32 else quantize(Linear(w), seen, bits)
                    for w, seen in zip(weights, samples, strict=True)
                ]
                for parts in zip(*matrices, strict=True):
                    self._packed[bits].append(None if parts[0] is None else np.stack(parts))
        return [self.x[rows], self.router, self.residual[rows], *self._packed[bits], self.bias]

    def attributes(self, bits):
        fixed = {"bits": bits, "norm": 1, "epsilon": 0.1, "activation": layout.ACTIVATIONS["silu"]}
        sizes = {"out_features": self.inner, "experts_per_token": self.per_token}
        if self.is_gpt_oss:
            fixed |= {"activation": layout.ACTIVATIONS["clamped_swiglu"], "clamp": 1.5}
        return fixed | sizes | {n: getattr(self, n) for n in ("renormalize", "sigmoid_scores")}


ONE_ROW = Case(1, 100, 37, 9, 4, renormalize=0)
SEVERAL_GROUPS = Case(11, 300, 270, 3, 2)
SEVERAL_BANDS = Case(141, 33, 5, 2, 2)
TOP_ONE = Case(20, 16, 16, 19, 1, renormalize=0)
SIGMOIDS = [Case(9, 20, 8, 19, 3, renormalize, sigmoid_scores=1) for renormalize in (0, 1)]
GPT_OSS = Case(9, 20, 8, 5, 2, is_gpt_oss=True)


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 2e-6), (16, 6e-4), (8, 0.03), (4, 0.25)])
def test_each_row_gets_the_weighted_sum_of_its_experts(run, bits, tolerance):
    for case in (ONE_ROW, SEVERAL_GROUPS, SEVERAL_BANDS, TOP_ONE, *SIGMOIDS, GPT_OSS):
        actual, expected = (
            run("Experts", case.inputs(bits), **case.attributes(bits)),
            case.expected(),
        )
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_a_row_has_the_same_bits_on_every_path_and_among_any_rows(run, bits, monkeypatch):
    case = SEVERAL_GROUPS
    x, *rest = case.inputs(bits)
    x = np.concatenate([x[:1] * np.nan, x[1:]])
    together = run("Experts", [x, *rest], **case.attributes(bits))
    monkeypatch.setenv("TOKENLOOM_ISA", "portable")
    for row in (1, 10):
        [alone] = run_operator("Experts", case.inputs(bits, [row]), 1, **case.attributes(bits))
        assert np.isfinite(alone).all()
        np.testing.assert_array_equal(together[row], alone)


def test_an_expert_that_is_not_chosen_plays_no_part_and_ties_go_to_the_first(run):
    case = Case(3, 20, 8, 4, 2)
    case.router[:] = 0
    case.gate[2:] = case.down[2:] = np.nan
    actual = run("Experts", case.inputs(32), **case.attributes(32))
    for name in ("router", "gate", "up", "down"):
        setattr(case, name, getattr(case, name)[:2])
    np.testing.assert_allclose(actual, case.expected(), atol=1e-5)


def test_a_wrong_shape_or_attribute_is_an_error(run):
    good, attributes = ONE_ROW.inputs(8), ONE_ROW.attributes(8)
    assert run("Experts", ONE_ROW.inputs(8, slice(0)), **attributes).shape == (0, 100)
    wrong_inputs = [
        (0, good[0][0], "x must"),
        (1, good[1][:, :-1], "router must"),
        (2, good[2][:0], "residual must"),
        (3, good[3][:, :, :1], "weights must"),
        (5, None, "scales must"),
        (7, None, "weights must"),
        (10, good[10][:-1], "as many experts"),
        (11, good[1][0], "router_bias must"),
    ]
    for index, wrong, named in wrong_inputs:
        with pytest.raises(ValueError, match=named):
            run("Experts", [*good[:index], wrong, *good[index + 1 :]], **attributes)
    for name, value in [("experts_per_token", 0), ("experts_per_token", 10), ("out_features", 0)]:
        with pytest.raises(ValueError, match=f"{name} must"):
            run("Experts", good, **attributes | {name: value})
