"""The PackedAttention operator against numpy."""

from itertools import pairwise

import numpy as np
import pytest

from operators.models.build.eager import run_operator

# Lengths, heads, KV heads, head size, and what else the case has.
CASES = [
    ([1, 0, 37, 16], 2, 2, 32, {"bias"}),
    ([275], 1, 1, 64, {"transform"}),
    ([45, 3], 4, 2, 20, {"rotary", "norm", "transform"}),
    ([70], 1, 1, 16, {"window", "rotary"}),
    ([50, 9], 2, 1, 32, {"causal", "window"}),
    ([35], 1, 1, 80, {"causal"}),
]


def make_case(lengths, heads, kv_heads, size, has):
    random, tokens = np.random.default_rng(size), sum(lengths)

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    qkv = normal(tokens, heads + 2 * kv_heads, size)
    qkv[:, heads : heads + kv_heads] += 0 if has & {"rotary", "norm"} else 20 * normal(size)
    inputs = [qkv.reshape(tokens, -1), np.cumsum([0, *lengths], dtype=np.int32), *[None] * 5]
    if "rotary" in has:
        inputs[2:4] = random.integers(0, 99, (tokens, 2), np.int32), normal(2, size // 2 - 1) / 9
    if "transform" in has:
        inputs[4] = 1 + normal(heads + kv_heads, size) / 9
        inputs[5] = 1 + normal(2, kv_heads, size) / 9
    if "bias" in has:
        inputs[6] = normal(heads, 2 * max(lengths) - 1)
    options = {"heads": heads, "kv_heads": kv_heads, "scale": size**-0.5, "epsilon": 0.1}
    options |= {"norm": int("norm" in has), "value_norm": int("norm" in has)}
    return inputs, options | {"window": 21 * ("window" in has), "causal": int("causal" in has)}


def reference(inputs, heads, kv_heads, scale, epsilon, norm, value_norm, window, causal):
    qkv, starts, positions, rotary, gains, _, bias = inputs
    x = qkv.reshape(len(qkv), heads + 2 * kv_heads, -1).astype(np.float64)
    if norm and value_norm:
        x /= np.sqrt(np.square(x).mean(axis=2, keepdims=True) + epsilon)
    x[:, :-kv_heads] *= 1 if gains is None else gains
    if rotary is not None:
        pairs, turned = rotary.shape[1], x[:, :-kv_heads]
        z = turned[..., :pairs] + 1j * turned[..., pairs : 2 * pairs]
        z *= np.exp(1j * (positions @ rotary))[:, None]
        turned[..., :pairs], turned[..., pairs : 2 * pairs] = z.real, z.imag
    outputs = []
    for start, end in pairwise(np.unique(starts)):
        q, k, v = np.split(x[start:end].swapaxes(0, 1), [heads, heads + kv_heads])
        k, v = (each.repeat(heads // kv_heads, axis=0) for each in (k, v))
        distances = np.arange(end - start) - np.arange(end - start)[:, None]
        scores = q @ k.swapaxes(1, 2) * scale
        scores += 0 if bias is None else bias[:, distances + bias.shape[1] // 2]
        scores[:, (abs(distances) >= (window or np.inf)) | (causal * distances > 0)] = -np.inf
        odds = np.exp(scores - scores.max(axis=2, keepdims=True))
        outputs += list((odds / odds.sum(axis=2, keepdims=True) @ v).swapaxes(0, 1))
    return np.reshape(outputs, (len(qkv), -1))


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 2e-5), (8, 0.035)])
def test_it_equals_numpy(run, bits, tolerance):
    for case in CASES:
        inputs, options = make_case(*case)
        expected = reference(inputs, **options)
        errors = run("PackedAttention", inputs, bits=bits, **options) - expected
        assert np.linalg.norm(errors) < tolerance * np.linalg.norm(expected), case
        assert abs(errors).max() < tolerance * abs(expected).max() * 4, case


def test_a_sequence_has_the_same_bits_alone_and_on_every_path(run, monkeypatch):
    cases = [make_case(*case) for case in (CASES[0], CASES[3], CASES[4])]
    outputs = [run("PackedAttention", inputs, bits=8, **options) for inputs, options in cases]
    monkeypatch.setenv("TOKENLOOM_ISA", "portable")
    for ((qkv, starts, *rest), options), output in zip(cases, outputs, strict=True):
        last = [qkv[starts[-2] :], starts[-2:] - starts[-2], *rest]
        alone = run_operator("PackedAttention", last, 1, bits=8, **options)
        np.testing.assert_array_equal(output[starts[-2] :], alone)


def test_a_wrong_input_is_an_error(run):
    inputs, options = make_case([5, 3], 2, 1, 8, {"rotary", "transform", "bias"})
    qkv, starts, positions, rotary, gains, transform, bias = inputs
    for name, index, wrong in [
        ("qkv", 0, qkv[:, 1:]),
        ("starts", 1, starts[:-1]),
        ("starts", 1, np.int32([0, -1, 8])),
        ("positions", 2, positions[1:]),
        ("rotary", 3, np.tile(rotary, 2)),
        ("gains", 4, gains[1:]),
        ("value_transform", 5, transform[1:]),
        ("relative_bias", 6, bias[:, 2:]),
    ]:
        changed = [*inputs[:index], np.ascontiguousarray(wrong), *inputs[index + 1 :]]
        with pytest.raises(ValueError, match=f"{name} must"):
            run("PackedAttention", changed, bits=8, **options)
    nothing = [qkv[:0], starts[:1], positions[:0], *inputs[3:]]
    assert run("PackedAttention", nothing, bits=8, **options).shape == (0, 16)
