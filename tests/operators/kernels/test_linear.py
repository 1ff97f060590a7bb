"""The Linear operator against numpy."""

import math
from functools import reduce

import numpy as np
import pytest

from operators.kernels import layout
from operators.models.build.eager import run_operator
from operators.models.build.quantization import Quantizer, hadamard, pack_float32, quantize
from operators.models.transformer import Linear
from operators.models.weights.mxfp4 import Mxfp4Linear

# Rows, inputs and outputs: short tiles, blocks, groups and panels, and several bands of rows.
SHAPES = [(1, 1, 1), (2, 37, 33), (3, 576, 64), (13, 449, 47), (15, 128, 95), (134, 260, 31)]
INPUT_LENGTH = 158.5  # As in byte_products.h.
ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def rounded_as_the_kernel_does(group, bits):
    """[inputs, rows], after the Hadamard transform."""
    group = hadamard(group)
    peaks = np.maximum(np.abs(group).max(axis=0), np.abs(group[::2] + group[1::2]).max(axis=0))
    if bits == 8:
        peaks = np.maximum(peaks, layout.longest_halves(group) * (127 / INPUT_LENGTH))
    step = np.maximum(peaks, 1e-20) / 127
    return np.rint(group * (1 / step)) * step.astype(np.float64)


def integer_case(x, outputs, bits, levels=None):
    """The operator's inputs for integer weights, and the product that they must give."""
    rng, wide = np.random.default_rng(0), layout.padded(x, 1, 64)
    shape, half = (wide.shape[1], outputs + -outputs % 32), 2 ** (bits - 1)
    levels = (
        rng.integers(-half, half, shape) if levels is None else np.resize(levels, shape[::-1]).T
    )
    shrinking = np.minimum(1, layout.INT8_HALF_LENGTH / layout.longest_halves(levels))
    levels = np.rint(levels * shrinking).astype(np.int8)
    scales = normal(-(-shape[0] // 256), shape[1])
    weights = levels * scales.repeat(256, axis=0)[: shape[0]].astype(np.float64)
    if bits == 4:
        codes = rng.integers(0, 16, (shape[0] // 32, 2, shape[1]), np.uint8)
        packed, inputs = layout.pack_int4(levels, codes), np.arange(shape[0])
        half_scales = np.concatenate([layout.INT4_SCALES, -layout.INT4_SCALES])[codes]
        weights *= half_scales[inputs // 32, inputs // 2 % 2]
    else:
        packed = layout.pack_int8(levels)
    transform = np.stack([np.zeros(shape[0]), np.ones(shape[0])], dtype=np.float32)
    groups = np.split(wide.T, range(256, shape[0], 256))
    product = np.concatenate([rounded_as_the_kernel_does(g, bits) for g in groups]).T @ weights
    bias = layout.pack_bias(np.zeros(outputs, np.float32))
    return [x, packed, bias, layout.pack_scales(scales), transform], product[:, :outputs]


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max(), rtol=0)


def test_the_builders_hadamard_transform_is_sylvesters():
    matrix = reduce(np.kron, [np.eye(3), *[[[1, 1], [1, -1]]] * 6])
    assert_close(hadamard(normal(192, 5)), matrix @ normal(192, 5), 1e-6)


@pytest.mark.parametrize("bits", [4, 8])
def test_integer_products_are_exact(run, bits):
    for rows, width, outputs in SHAPES:
        inputs, expected = integer_case(normal(rows, width), outputs, bits)
        assert_close(run("Linear", inputs, bits=bits, out_features=outputs), expected, 1e-6)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_sums_do_not_overflow_16_bits(run, bits):
    # The sums are largest where a row, after its Hadamard transform, is parallel to a column.
    patterns = [[1], [1, -1], [1, 0], [1, 1, *[0] * 14], [1, -1, 0, 0, 1, *[0] * 11]]
    patterns = np.float32([np.resize(pattern, 256) for pattern in patterns])
    patterns = np.concatenate([patterns, -patterns])
    half = 2 ** (bits - 1)
    levels = (patterns * half).clip(-half, half - 1)
    inputs, expected = integer_case(hadamard(patterns.T).T.copy(), 32, bits, levels)
    assert_close(run("Linear", inputs, bits=bits, out_features=32), expected, 1e-6)


def test_the_builder_keeps_a_column_of_equal_weights_from_overflowing(run):
    quantizer = Quantizer(np.zeros((1, 256), "f"), np.ones(256, "f"), 8)
    rows = np.float32([[1], [-1]]) * np.eye(256, dtype="f")[0]  # The transform makes them flat.
    matrix = quantizer.pack(Linear(rows))
    assert_close(run("Linear", [rows, *matrix], bits=8, out_features=2), rows @ rows.T, 0.01)


def test_the_largest_int16_levels_and_sums_do_not_overflow(run):
    # After the Hadamard transform, each row is either constant or has one value that is not 0.
    quantizer = Quantizer(np.zeros((1, 256), "f"), np.ones(256, "f"), 16)
    signs = quantizer.gain
    rows = np.concatenate([np.eye(256, dtype="f")[:1], np.ones((1, 256), "f")]) * np.sign(signs)
    rows = np.concatenate([rows, -rows])
    matrix = quantizer.pack(Linear(rows))
    assert_close(run("Linear", [rows, *matrix], bits=16, out_features=4), rows @ rows.T, 1e-4)


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 3e-6), (16, 3e-4), (8, 0.015), (4, 0.12)])
def test_a_built_matrix_with_its_norm_bias_and_residual(run, bits, tolerance):
    for rows, width, outputs in SHAPES[1:]:
        x, linear = normal(rows + 40, width) + 1, Linear(normal(outputs, width), normal(outputs))
        x[:, 3] *= 30
        normed = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + 0.1)
        matrix = pack_float32(linear) if bits == 32 else quantize(linear, normed[rows:], bits)
        residual = normal(rows, outputs if rows % 2 else 1)
        options = {"bits": bits, "out_features": outputs, "norm": 1, "epsilon": 0.1}
        expected = normed[:rows].astype(np.float64) @ linear.weight.T + linear.bias + residual
        assert_close(run("Linear", [x[:rows], *matrix, residual], **options), expected, tolerance)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_plain_and_gated(run, name):
    x = np.float32([[-200], [-9], [-1.5], [0], [0.3], [4], [200]])
    gate, up = normal(21, 1), normal(21, 1, seed=1)
    expected = ACTIVATIONS[name](x.astype(np.float64) @ gate.T)
    options = {"bits": 32, "out_features": 21, "activation": layout.ACTIVATIONS[name]}
    plain = run("Linear", [x, *pack_float32(Linear(gate))], **options)
    both = pack_float32(Linear(layout.interleave(gate, up)))
    np.testing.assert_allclose(plain, expected, rtol=1e-5, atol=1e-6)
    gated = run("Linear", [x, *both], gated=1, **options)
    np.testing.assert_allclose(gated, expected * (x @ up.T), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_a_row_has_the_same_bits_on_every_path_and_among_any_rows(run, bits, monkeypatch):
    x = normal(19, 330)
    matrix = quantize(Linear(normal(96, 330), normal(96)), x, bits)
    options = {"bits": bits, "out_features": 48, "norm": 1, "activation": 1, "gated": 1}
    x[0] = np.nan
    together = run("Linear", [x, *matrix], **options)
    monkeypatch.setenv("TOKENLOOM_ISA", "portable")
    for row in (1, 8, 18):
        [alone] = run_operator("Linear", [x[row : row + 1], *matrix], 1, **options)
        assert np.isfinite(alone).all()
        np.testing.assert_array_equal(together[row], alone)


@pytest.mark.parametrize(("rows", "width", "outputs"), [(1, 1024, 1024), (64, 256, 256)])
def test_a_small_matrix_has_a_task_for_each_of_64_threads(
    run_on_many_threads, rows, width, outputs
):
    inputs, _ = integer_case(normal(rows, width), outputs, 8)
    actual = run_on_many_threads("Linear", inputs, bits=8, out_features=outputs)
    assert run_on_many_threads.most_tasks >= 64
    on_one_thread = run_operator("Linear", inputs, 1, bits=8, out_features=outputs)
    np.testing.assert_array_equal(actual, on_one_thread)


def test_no_rows_give_no_rows(run):
    inputs = [normal(0, 8), *pack_float32(Linear(normal(5, 8)))]
    assert run("Linear", inputs, bits=32, out_features=5).shape == (0, 5)


def test_a_wrong_shape_or_attribute_is_an_error(run):
    good, _ = integer_case(normal(3, 100), 40, 8)
    good.append(normal(3, 40))
    wrong_inputs = [
        (0, normal(300), "x must"),
        (0, normal(1, 1, 1, 3, 100), "x must"),
        (0, normal(3, 129), "weights must"),
        (1, good[1][:, :, :-1], "weights must"),
        (1, good[1][:1], "out_features must"),
        (2, good[2][:1], "bias must"),
        (3, None, "scales must"),
        (3, good[3][:1], "scales must"),
        (4, good[4][:, :100], "transform must"),
        (5, normal(2, 40), "residual must"),
        (5, normal(3, 39), "residual must"),
    ]
    for index, wrong, named in wrong_inputs:
        with pytest.raises(ValueError, match=named):
            run("Linear", [*good[:index], wrong, *good[index + 1 :]], bits=8, out_features=40)
    wrong_attributes = [
        ("bits", 5),
        ("out_features", 2**62),
        ("out_features", -1),
        ("activation", 6),
    ]
    for name, value in wrong_attributes:
        with pytest.raises(ValueError, match=f"{name} must"):
            run("Linear", good, **{"bits": 8, "out_features": 40, name: value})


def test_mxfp4_is_multiplied_exactly_with_the_same_bits_on_every_path(run, monkeypatch):
    rng, (outputs, width) = np.random.default_rng(0), (45, 352)
    blocks = rng.integers(256, size=(outputs, width // 32, 16), dtype=np.uint8)
    blocks[:2] = np.uint8([0x77, 0xF7])[:, None, None]  # These give the largest sums.
    exponents = rng.integers(110, 135, size=blocks.shape[:2], dtype=np.uint8)
    linear = Mxfp4Linear.of(blocks, exponents, None)
    # These rows have a step of 1, and so lose nothing when they are rounded.
    x = np.float32([[64, 63] * (width // 2), [127, -127] * (width // 2), *[[0] * width] * 9])
    x[2:] = rng.integers(-63, 64, size=(9, width))
    x[2:, ::32], x[2:, 1::32] = 127, 0
    transform = layout.padded(np.float32([[0], [1]]).repeat(width, axis=1), 1, layout.BLOCK_WIDTH)
    bias = layout.pack_bias(np.zeros(outputs, np.float32))
    matrix = layout.pack_mxfp4(linear.codes, exponents), bias, None, transform
    attributes = {"bits": 4, "mxfp4": 1, "out_features": outputs}

    actual = run("Linear", [x, *matrix], **attributes)
    errors = np.abs(actual - x.astype(np.float64) @ linear.weight.T)
    assert (errors < 1e-6 * (np.abs(x) @ np.abs(linear.weight).T)).all()
    monkeypatch.setenv("TOKENLOOM_ISA", "portable")
    last = run_operator("Linear", [x[-1:], *matrix], 1, **attributes)
    np.testing.assert_array_equal(actual[-1:], last)


def test_a_soft_cap_follows_the_residual(run):
    x = np.linspace(-3000, 3000, 41, dtype=np.float32)[:, None] ** 3 / 9e6
    inputs = [x, *pack_float32(Linear(np.float32([[1], [0.01]]))), x * 0 + 5]
    actual = run("Linear", inputs, bits=32, out_features=2, soft_cap=30.0)
    np.testing.assert_allclose(actual, 30 * np.tanh((x * [1, 0.01] + 5) / 30), atol=2e-5)


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 1e-5), (8, 0.05)])
def test_a_layer_norm_and_bounds_come_before_the_activation(run, bits, tolerance):
    x, linear = normal(19, 300) + 9, Linear(normal(40, 300) / 17, normal(40))
    normed = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 0.1)
    matrix = pack_float32(linear) if bits == 32 else quantize(linear, normed, bits)
    inputs = [x, *matrix, *[None] * 4, np.float32([-1, 1.5])]
    options = {"out_features": 40, "norm": layout.LAYER_NORM, "epsilon": 0.1, "activation": 1}
    expected = ACTIVATIONS["silu"]((normed @ linear.weight.T + linear.bias).clip(-1, 1.5))
    assert_close(run("Linear", inputs, bits=bits, **options), expected, tolerance)
