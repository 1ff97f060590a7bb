from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper
from safetensors.numpy import load_file, save_file

from operators.kernels.layout import BLOCK_WIDTH
from operators.models.build import quantization
from operators.models.build.eager import run_operator
from operators.models.build.feedback import covariance, feedback_matrix
from operators.models.build.matrices import _needs_8_bits
from operators.models.build.quantization import quantize
from operators.models.build.writer import Value
from operators.models.info import WEIGHTS_FILE
from operators.models.prepare import prepare_model
from operators.models.quality import mean_kl
from operators.models.transformer import Linear
from tests.support.driver import Driver
from tests.support.models import VOCAB_SIZE, load_reference, reference_logits, save_tiny_model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def correlated(rows, width, seed):
    return normal(rows, 16, seed=seed) @ normal(16, width) + normal(rows, width, seed=seed + 1)


def relative_error(linear, matrix, x):
    y = run_operator("Linear", [x, *matrix], bits=4, out_features=len(linear.weight))
    exact = x @ linear.weight.T
    return np.square(y - exact).sum() / np.square(exact).sum()


def test_the_feedback_matrix_is_a_block_ldl_factor_of_the_covariance():
    samples = correlated(700, 320, seed=1)
    upper = feedback_matrix(covariance(samples.T)).T + np.eye(320)
    inverse = np.linalg.inv(upper)
    middle = inverse @ (samples.T @ samples / 700) @ inverse.T
    block = np.arange(320) // BLOCK_WIDTH
    np.testing.assert_allclose(middle[block[:, None] != block], 0, atol=2e-3)
    np.testing.assert_array_equal(np.tril(upper), np.eye(320))


@pytest.mark.parametrize("span", [1024, 256])
def test_feedback_more_than_halves_the_error_on_unseen_inputs(monkeypatch, span):
    monkeypatch.setattr(quantization, "_SPAN_WIDTH", span)
    linear, samples = Linear(normal(40, 520, seed=9)), correlated(2000, 520, seed=1)
    with_feedback = quantize(linear, samples, 4)
    monkeypatch.setattr(quantization, "feedback_matrix", np.zeros_like)
    unseen, without = correlated(200, 520, seed=3), quantize(linear, samples, 4)
    errors = [relative_error(linear, matrix, unseen) for matrix in (with_feedback, without)]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("samples", [normal(1, 300), normal(5, 300), np.zeros((9, 300), "f")])
def test_too_few_samples_do_no_harm(samples):
    linear = Linear(normal(40, 300, seed=9))
    assert relative_error(linear, quantize(linear, samples, 4), normal(50, 300, seed=3)) < 0.02


def test_a_matrix_is_the_same_on_any_number_of_threads(monkeypatch):
    linear, samples, results = Linear(normal(1100, 128)), correlated(300, 128, seed=1), []
    for threads in (1, 3):
        monkeypatch.setattr(quantization, "available_cpus", lambda threads=threads: threads)
        results.append([array.tobytes() for array in quantize(linear, samples, 4)])
    assert results[0] == results[1]


@pytest.mark.parametrize("hidden_size", [72, 448])  # Padded; and a whole group with a shorter one.
def test_a_tied_embedding_is_read_from_the_head(tmp_path, hidden_size):
    ids, sizes = list(range(32, VOCAB_SIZE)), {}
    for tied in (True, False):
        options = {"hidden_size": hidden_size, "num_hidden_layers": 1, "initializer_range": 0.03}
        folder = save_tiny_model(tmp_path / f"{tied}", tie_word_embeddings=tied, **options)
        built = prepare_model(str(folder), "int4")
        expected = reference_logits(load_reference(folder), ids)
        assert mean_kl(expected, Driver(built).in_chunks(ids)) < 0.01
        sizes[tied] = (built.folder / WEIGHTS_FILE).stat().st_size
    assert sizes[False] - sizes[True] >= VOCAB_SIZE * hidden_size


def test_a_tied_embedding_keeps_channels_that_the_final_norm_mutes(tmp_path):
    folder = save_tiny_model(tmp_path, tie_word_embeddings=True, num_hidden_layers=1)
    tensors, ids = load_file(folder / "model.safetensors"), list(range(32, VOCAB_SIZE))
    tensors["model.norm.weight"][:8] = 1e-4
    save_file(tensors, folder / "model.safetensors")
    logits = Driver(prepare_model(str(folder), "int4")).in_chunks(ids)
    assert mean_kl(reference_logits(load_reference(folder), ids), logits) < 0.05


def bits_of_matrices(folder):
    """Of each layer's QKV, attention output, gate and up, and down."""
    graph = onnx.load(prepare_model(str(folder), "int4").graph_path, load_external_data=False).graph
    linears = [node for node in graph.node if node.op_type == "Linear"]
    bits = [helper.get_node_attr_value(node, "bits") for node in linears]
    return [each for each in bits if each < 16][:-1]  # The last is the head.


def test_a_matrix_that_writes_much_of_the_residual_stream_keeps_8_bits(tmp_path):
    tensors = load_file(path := save_tiny_model(tmp_path) / "model.safetensors")
    tensors["model.embed_tokens.weight"] *= 100
    tensors["model.layers.1.mlp.down_proj.weight"] *= 100
    save_file(tensors, path)
    assert bits_of_matrices(tmp_path) == [4, 4, 4, 4, 4, 4, 4, 8]


def test_a_matrix_that_creates_a_first_tokens_huge_values_keeps_8_bits():
    calibration = SimpleNamespace(first=lambda rows: rows[:1], typical=lambda rows: rows[1:])
    plain, massive = normal(9, 64), normal(9, 64)
    massive[0, 3] = 1000
    assert _needs_8_bits(calibration, Value("x", plain), massive, None)
    assert not _needs_8_bits(calibration, Value("x", massive), massive, None)
    assert not _needs_8_bits(calibration, Value("x", plain), plain, None)


def test_rounding_alone_leaves_normal_weights_within_six_thousandths_of_their_variance():
    weights = normal(256, 512)
    scales = quantization._scale_for(weights, 8 * quantization._USUAL_RUN_SCALE)
    stored = quantization._round_block(weights / scales)[1] * scales
    assert np.square(stored - weights).mean() < 0.006
