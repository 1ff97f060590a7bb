"""Linear's low-rank updates against numpy."""

import numpy as np
import pytest

from operators.kernels import layout
from operators.models.build.eager import run_operator
from operators.models.build.quantization import pack_float32, quantize
from operators.models.transformer import Linear
from operators.models.weights.low_rank import LowRank, fused
from tests.operators.kernels.test_linear import ACTIVATIONS, assert_close, normal

WIDTH, OUTPUTS = 70, 41
GATED = {"out_features": OUTPUTS, "norm": 1, "activation": 1, "gated": 1}
BASE = Linear(layout.interleave(normal(OUTPUTS, WIDTH), normal(OUTPUTS, WIDTH, seed=1)))
# The ranks of each adapter's gate and up. The last adapter leaves this matrix alone.
RANKS = [(3, 3), (20, 1), (0, 16), (0, 0)]
# Runs that are shorter and longer than a tile, and more rows than a band has.
ROWS = np.repeat([0, 1, -1, 2, 4, 3, 0, 1], [1, 11, 2, 3, 1, 2, 112, 5]).astype(np.int32)


def update(rank, seed):
    bias = normal(OUTPUTS, seed=seed)
    return LowRank(normal(OUTPUTS, rank, seed=seed), bias, down=normal(rank, WIDTH, seed=seed))


UPDATES = [(update(a, 2 * n), update(b, 2 * n + 1)) for n, (a, b) in enumerate(RANKS)]


def packed():
    table, weights = [], np.zeros((0, 16), np.float32)
    for both in (fused(*pair, gated=True) for pair in UPDATES):
        place, own = layout.pack_update(both.down, both.weight, both.bias)
        table.append([len(weights), *place])
        weights = np.concatenate([weights, own])
    return np.array([*table, [-1] * len(table[0])], np.int32), weights


def test_each_row_gets_its_own_update_before_the_activation(run):
    x, residual = normal(len(ROWS), WIDTH), normal(len(ROWS), OUTPUTS)
    normed = x / np.sqrt(np.square(x.astype(np.float64)).mean(axis=1, keepdims=True))
    gate, up = (normed @ normal(OUTPUTS, WIDTH, seed=seed).T for seed in (0, 1))
    for adapter, pair in enumerate(UPDATES):
        own = adapter == ROWS
        for sums, part in zip((gate, up), pair, strict=True):
            sums[own] += normed[own] @ part.down.T @ part.weight.T + part.bias
    actual = run("Linear", [x, *pack_float32(BASE), residual, ROWS, *packed()], bits=32, **GATED)
    assert_close(actual, ACTIVATIONS["silu"](gate) * up + residual, 3e-6)


def test_a_part_of_a_fused_matrix_keeps_only_its_own_ranks():
    assert packed()[0][:4, 2].tolist() == [3, 20, 16, 0]


def test_a_row_has_the_same_bits_on_every_path_and_among_any_adapters(run, monkeypatch):
    x = normal(len(ROWS), WIDTH)
    matrix = quantize(BASE, x, 8)
    together = run("Linear", [x, *matrix, None, ROWS, *packed()], bits=8, **GATED)
    monkeypatch.setenv("TOKENLOOM_ISA", "portable")
    for row in (0, 1, 9, 12, 15, 17, 18, 100, 136):
        own = [None, ROWS[row : row + 1], *packed()] if 0 <= ROWS[row] < len(RANKS) else []
        [alone] = run_operator("Linear", [x[row : row + 1], *matrix, *own], 1, bits=8, **GATED)
        np.testing.assert_array_equal(together[row], alone)


def test_a_wrong_adapter_table_or_shape_is_an_error(run):
    (table, weights), rows = packed(), np.int32([3, 0])

    def changed(column, value):
        wrong = table.copy()
        wrong[0, column] = value
        return rows, wrong, weights

    wrong_inputs = [
        ((rows[:1], table, weights), "row_adapters must"),
        ((np.int32([0, 5]), table, weights), "row_adapters must"),
        ((np.int32([0, -2]), table, weights), "row_adapters must"),
        ((rows, table[:, 1:], weights), "table must be"),
        ((rows, None, weights), "table must be"),
        ((rows, table, None), "weights must be"),
        ((rows, table, weights[:-1]), "must stay within"),
        *((changed(c, v), "must stay within") for c in (1, 2, -1) for v in (-1, 2**31 - 1)),
        (changed(0, 2**31 - 1), "must stay within"),
        (changed(-1, 14), "must stay within"),
    ]
    for wrong, named in wrong_inputs:
        with pytest.raises(ValueError, match=named):
            run("Linear", [normal(2, WIDTH), *pack_float32(BASE), None, *wrong], bits=32, **GATED)
