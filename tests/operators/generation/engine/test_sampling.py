import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from operators.generation.engine.sampling import adjusted, candidates, choose_token, draw
from operators.generation.options import GenerationOptions, resolve_options


def sampled(**options):
    return resolve_options(GenerationOptions(**{"do_sample": True, "top_k": 0} | options))


@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.2, 0.8, 1.0, 3.0]),
    top_k=st.sampled_from([0, 1, 5, 50, 5000]),
    top_p=st.sampled_from([0.01, 0.5, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_the_distribution_equals_transformers(seed, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(0, 3, 500).astype(np.float32)
    steps = [
        hf.TemperatureLogitsWarper(temperature),
        hf.TopKLogitsWarper(top_k or 500),
        hf.TopPLogitsWarper(top_p),
        hf.MinPLogitsWarper(min_p),
    ]
    expected = hf.LogitsProcessorList(steps)(None, torch.tensor(logits).double()[None]).softmax(-1)
    options = sampled(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    tokens, weights = candidates(logits, options)
    actual = np.zeros(500)
    actual[slice(None) if tokens is None else tokens] = weights / weights.sum()
    np.testing.assert_allclose(actual, expected[0], atol=1e-5)


def test_draws_follow_the_probabilities():
    probabilities = [0.5, 0.3, 0.15, 0.05]
    logits, options = np.log(probabilities).astype(np.float32), sampled(temperature=1.0)
    tokens = [choose_token(logits, options, draw(1, 0, n)) for n in range(5000)]
    np.testing.assert_allclose(np.bincount(tokens) / 5000, probabilities, atol=0.02)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 0.5}, [-0.5, -0.5, 0]),
        ({"frequency_penalty": 0.5}, [-0.5, -1.5, 0]),
        ({"presence_penalty": 1, "frequency_penalty": 0.5, "penalize_prompt": False}, [0, -2, 0]),
        ({"logit_bias": {2: 7, 0: -1}}, [-1, 0, 7]),
    ],
)
def test_penalties_and_biases(options, expected):
    logits = np.zeros(3, np.float32)
    assert adjusted(logits, [0, 1, 1, 1], 2, sampled(**options)).tolist() == expected
    assert not logits.any()


def test_a_tiny_temperature_is_greedy():
    logits = np.array([1.0, 3.0, 2.0], np.float32)
    assert choose_token(logits, sampled(temperature=5e-324, top_p=0.9), 0.99) == 1


def test_broken_logits_are_an_error_and_not_a_token():
    with pytest.raises(FloatingPointError):
        choose_token(np.array([0, np.nan], np.float32), resolve_options(), 0)


def test_a_large_vocabulary_is_drawn_from_as_by_one_running_total():
    logits = np.random.default_rng(0).normal(0, 2, 50_000).astype(np.float32)
    logits[:3000] = logits[-3000:] = -np.inf
    totals = np.exp(logits.astype(np.float64)).cumsum()
    for chance in [0, 1 - 2**-53, *(draw(0, 0, n) for n in range(200))]:
        token = choose_token(logits, sampled(temperature=1.0), chance)
        assert np.isfinite(logits[token])
        assert totals[token - 1] / totals[-1] - 1e-6 <= chance <= totals[token] / totals[-1] + 1e-6
