"""The AddNormed operator against numpy."""

import numpy as np
import pytest

from operators.models.build.eager import run_operator

X, RESIDUAL = np.random.default_rng(0).standard_normal((2, 19, 37), np.float32)
GAIN = np.linspace(-2, 3, 37, dtype=np.float32)


def test_it_equals_numpy_and_has_the_same_bits_on_every_path(run, monkeypatch):
    actual = run("AddNormed", [X, GAIN, RESIDUAL], epsilon=0.1, scale=0.5)
    normed = X / np.sqrt(np.square(X).mean(axis=1, keepdims=True) + 0.1)
    np.testing.assert_allclose(actual, (RESIDUAL + normed * GAIN) / 2, atol=2e-6)
    alone = run("AddNormed", [X, GAIN], epsilon=0.1, scale=1.0)
    np.testing.assert_allclose(alone, normed * GAIN, atol=2e-6)
    monkeypatch.setenv("TOKENLOOM_ISA", "portable")
    last = run_operator("AddNormed", [X[-1:], GAIN, RESIDUAL[-1:]], 1, epsilon=0.1, scale=0.5)
    np.testing.assert_array_equal(actual[-1:], last)


def test_a_wrong_shape_is_an_error(run):
    assert run("AddNormed", [X[:0], GAIN, RESIDUAL[:0]]).shape == (0, 37)
    wrong = {"x": [X[0], GAIN, X], "gain": [X, GAIN[1:], X], "residual": [X, GAIN, X[1:]]}
    for name, inputs in wrong.items():
        with pytest.raises(ValueError, match=f"{name} must"):
            run("AddNormed", inputs)


def test_a_layer_norm_takes_off_the_mean_and_adds_a_shift(run):
    actual = run("AddNormed", [X + 50, GAIN, None, RESIDUAL[0]], norm=2, epsilon=0.1, scale=1.0)
    normed = (X - X.mean(axis=1, keepdims=True)) / np.sqrt(X.var(axis=1, keepdims=True) + 0.1)
    np.testing.assert_allclose(actual, normed * GAIN + RESIDUAL[0], atol=5e-5)
    with pytest.raises(ValueError, match="shift must"):
        run("AddNormed", [X, GAIN, None, GAIN[1:]])
