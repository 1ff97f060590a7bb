"""The LinearAttention operator against numpy."""

from dataclasses import dataclass

import numpy as np
import pytest

from operators.kernels.layout import linear_attention_bytes
from operators.models.build.eager import run_operator

TOKENS = 21


def silu(x):
    return x / (1 + np.exp(-x))


def normed(x, epsilon):
    return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + epsilon)


@dataclass
class Case:
    delta_rule: int
    heads: int
    kv_heads: int
    key_size: int
    value_size: int

    def __post_init__(self):
        rng, self.values = np.random.default_rng(0), self.heads * self.value_size
        self.channels = 2 * self.kv_heads * self.key_size + self.values
        width = self.channels + self.values + (1 + self.delta_rule) * self.heads
        self.texts = rng.standard_normal((2, TOKENS, width), np.float32)
        self.taps = rng.standard_normal((4, self.channels), np.float32)
        self.bias = None if self.delta_rule else rng.standard_normal(self.channels, np.float32)
        # The first head all but never forgets, and the last forgets everything at each token.
        rates, step_bias = np.geomspace(1e-4, 200, self.heads), np.linspace(-6, 3, self.heads)
        skip = rng.standard_normal(self.heads) * (not self.delta_rule)
        self.constants = np.float32([rates, step_bias, skip])
        self.attributes = {n: getattr(self, n) for n in ("delta_rule", "heads", "kv_heads")}
        self.attributes |= {"key_size": self.key_size, "epsilon": 1e-5, "layer": 1}

    def states(self):
        size = linear_attention_bytes(
            self.taps[1:].nbytes, self.heads, self.key_size, self.value_size
        )
        return np.full((8, 2, size), 255, np.uint8)

    def inputs(self, chunks, states, before, after):
        starts = np.cumsum([0, *map(len, chunks)], dtype=np.int32)
        ids = starts, np.int32(before), np.int32(after)
        return [np.concatenate(chunks), states, *ids, self.taps, self.bias, self.constants]

    def expected(self, text):
        bounds = np.cumsum([self.channels, self.values, self.heads])
        qkv, z, a, b = np.split(text.astype(np.float64), bounds, axis=1)
        padded = np.pad(qkv, [(3, 0), (0, 0)])
        qkv = sum(self.taps[tap] * padded[tap : tap + TOKENS] for tap in range(4))
        qk, v = np.split(silu(qkv + (0 if self.bias is None else self.bias)), [-self.values], 1)
        qk, v = qk.reshape(TOKENS, -1, self.key_size), v.reshape(TOKENS, self.heads, -1)
        if self.delta_rule:
            qk /= np.sqrt(np.square(qk).sum(axis=-1, keepdims=True) + 1e-6)
        q, k = np.split(qk.repeat(self.heads // self.kv_heads, axis=1), 2, axis=1)
        rates, step_bias, skip = self.constants
        steps = np.logaddexp(0, a + step_bias)
        state, outputs = np.zeros((self.heads, self.key_size, self.value_size)), []
        for t in range(TOKENS):
            state *= np.exp(-rates * steps[t])[:, None, None]
            d = v[t] * steps[t][:, None]
            if self.delta_rule:
                d = (v[t] - np.einsum("hkv,hk->hv", state, k[t])) / (1 + np.exp(-b[t]))[:, None]
            state += k[t][:, :, None] * d[:, None]
            outputs.append(np.einsum("hkv,hk->hv", state, q[t]) + skip[:, None] * v[t])
        if self.delta_rule:
            return normed(np.array(outputs) / self.key_size**0.5, 1e-5).reshape(z.shape) * silu(z)
        gated = np.reshape(outputs, z.shape) * silu(z)
        return normed(gated.reshape(TOKENS, self.kv_heads, -1), 1e-5).reshape(z.shape)


CASES = [
    Case(1, 4, 2, 128, 64),
    Case(1, 19, 1, 7, 37),
    Case(0, 6, 2, 20, 32),
    Case(0, 3, 3, 256, 5),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_any_chunks_and_neighbours_give_numpys_result_with_the_same_bits(run, case, monkeypatch):
    def step(chunks, before, after):
        inputs = case.inputs(chunks, states, before, after)
        return np.split(run("LinearAttention", inputs, **case.attributes), inputs[2][1:-1])

    states, (one, other) = case.states(), case.texts
    # The state after the second token is kept too, and the third token is computed again from it.
    first, _ = step([one[:3], other[:1]], [-1, -1], [-1, 5, 6, 0])
    _, second = step([other[1:], one[2:3]], [0, 5], [-1] * 20 + [7])
    [third] = step([one[3:]], [7], [-1, 1, -1, -1, 2, *[-1] * 13])
    actual = np.concatenate([first[:2], second, third])

    np.testing.assert_allclose(actual, case.expected(one), atol=5e-5)
    assert (states[:, 0] == 255).all()
    monkeypatch.setenv("TOKENLOOM_ISA", "portable")
    whole = case.inputs([one], case.states(), [-1], [-1] * TOKENS)
    np.testing.assert_array_equal(
        actual, run_operator("LinearAttention", whole, 1, **case.attributes)
    )


def test_a_wrong_input_is_an_error(run):
    case = CASES[2]
    good = case.inputs([case.texts[0, :2]], case.states(), [3], [-1, 4])
    wrong_inputs = [
        (0, good[0][:, 1:].copy(), "projected must"),
        (1, good[1][:, :, 64:].copy(), "states must"),
        (4, np.int32([3, 4]), "a state that is read"),
        (4, np.int32([4, 4]), "a state twice"),
        (7, None, "constants must"),
    ]
    for place, value, message in wrong_inputs:
        with pytest.raises(ValueError, match=message):
            run("LinearAttention", [*good[:place], value, *good[place + 1 :]], **case.attributes)
    wrong_attributes = [
        ({"heads": 2**62}, "heads must"),
        ({"kv_heads": 0}, "heads must"),
        ({"key_size": 257}, "key_size must"),
        ({"key_size": 200}, "taps must"),
        ({"delta_rule": 1}, "projected must"),
    ]
    for change, message in wrong_attributes:
        with pytest.raises(ValueError, match=message):
            run("LinearAttention", good, **case.attributes | change)
