import numpy as np
import pytest
import torch
import transformers as hf

from operators.generation.engine.draws import Draws
from operators.generation.engine.sampling import Sampler, packed
from operators.generation.options import GenerationOptions, resolve_options
from operators.generation.text.token_masks import GrammarMask, bits_of
from operators.machine.cpus import Threads

SAMPLER = Sampler(Threads(2))
VOCABULARY = 700
LOGITS = np.random.default_rng(0).normal(0, 2, VOCABULARY).astype(np.float32)


def new_draws(tokens=(1,), prompt_length=0, size=VOCABULARY, seed=1, copy=0, **options):
    resolved = resolve_options(GenerationOptions(**{"do_sample": True, "top_k": 0} | options))
    return Draws(resolved, tokens, prompt_length, seed=seed, copy=copy, vocab_size=size)


def first(draws):
    return draws.along((), must_go_on=False)[0]


def tokens_of(logits, draw, count):
    """What it gives at each of so many positions."""
    draws = [(0, draw._replace(position=position)) for position in range(count)]
    return np.array([token for token, _ in SAMPLER.choose(logits[None], draws)])


def assert_follows(tokens, probabilities):
    """A chi-squared test at five standard deviations, with the rare tokens as one class."""
    counts, expected = (
        np.bincount(tokens, minlength=len(probabilities)),
        probabilities * len(tokens),
    )
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    rare = expected < 10
    counts, expected = (np.append(each[~rare], each[rare].sum()) for each in (counts, expected))
    misfit = (np.square(counts - expected) / np.maximum(expected, 1)).sum()
    assert misfit < len(counts) + 5 * np.sqrt(2 * len(counts))


def softmax(logits):
    return torch.as_tensor(logits).double().softmax(-1).numpy().ravel()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1.0, 0, 1.0, 0.0),
        (0.2, 0, 0.95, 0.0),
        (3.0, 0, 0.5, 0.0),
        (1.0, 0, 0.01, 0.0),
        (3.0, 1, 1.0, 0.0),
        (3.0, 2, 1.0, 0.0),
        (3.0, 400, 1.0, 0.0),
        (1.5, 50, 0.7, 0.0),
        (0.8, 40, 0.95, 0.05),
        (2.0, 5000, 0.3, 0.2),
        (2.0, 0, 1.0, 1.0),
    ],
)
def test_the_distribution_equals_transformers(temperature, top_k, top_p, min_p):
    steps = [
        hf.TemperatureLogitsWarper(temperature),
        hf.TopKLogitsWarper(top_k or VOCABULARY),
        hf.TopPLogitsWarper(top_p),
        hf.MinPLogitsWarper(min_p),
    ]
    expected = softmax(hf.LogitsProcessorList(steps)(None, torch.tensor(LOGITS).double()[None]))
    draws = new_draws(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    assert_follows(tokens_of(LOGITS, first(draws), 20_000), expected)


def test_a_large_vocabulary_keeps_the_share_of_its_many_rare_tokens():
    logits = np.zeros(50_000, np.float32)
    logits[:3000], logits[[4000, 4001, 49_999]] = -np.inf, 9
    tokens = tokens_of(logits, first(new_draws(size=len(logits))), 5000)
    assert_follows(tokens, softmax(logits))
    assert_follows(tokens // 1000, softmax(logits).reshape(50, -1).sum(axis=1))


def test_tokens_that_tie_at_a_limit_are_all_kept():
    logits = np.float32([3, 1, 1, 1, 0, -1])
    for options in ({"top_k": 2}, {"top_p": 0.7}):
        assert set(tokens_of(logits, first(new_draws(size=6, **options)), 500)) == {0, 1, 2, 3}


def test_seeds_copies_and_positions_are_independent():
    logits = np.zeros(8, np.float32)
    keys = {}, {"seed": 2}, {"copy": 1}
    one, *others = (tokens_of(logits, first(new_draws(size=8, **key)), 8000) for key in keys)
    for other in (*others, np.roll(one, 1)):
        assert_follows(8 * one + other, np.full(64, 1 / 64))


def test_a_similar_model_mostly_draws_the_same_token_and_knows_when():
    similar = LOGITS + np.random.default_rng(1).normal(0, 0.5, VOCABULARY).astype(np.float32)
    draws = [(0, first(new_draws())._replace(position=position)) for position in range(3000)]
    tokens, confidences = np.array(SAMPLER.choose(similar[None], draws, with_confidence=True)).T
    agrees = tokens == tokens_of(LOGITS, draws[0][1], 3000)
    overlap = np.minimum(softmax(LOGITS), softmax(similar)).sum()  # No way of drawing does better.
    assert agrees.mean() > 0.9 * overlap
    assert agrees[confidences > 0.5].mean() > 0.95 > 0.7 > agrees[confidences < 0.2].mean()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 0.5}, [0.5, -1.5, 0]),
        ({"frequency_penalty": 0.5}, [0.5, -2.5, 0]),
        ({"presence_penalty": 1, "frequency_penalty": 0.5, "penalize_prompt": False}, [1, -3, 0]),
        ({"repetition_penalty": 2}, [0.5, -2, 0]),
        ({"logit_bias": {2: 1, 0: -1}}, [0, -1, 1]),
        ({"logit_bias": {0: -2}, "repetition_penalty": 2, "presence_penalty": -1}, [-1, -1, 0]),
        ({"allowed_token_ids": [1, 2]}, [-np.inf, -1, 0]),
    ],
)
def test_penalties_and_biases(options, expected):
    logits, draw = np.float32([1, -1, 0]), first(new_draws([0, 1, 1, 1], 2, size=3, **options))
    assert_follows(tokens_of(logits, draw, 5000), softmax(np.float32(expected)))
    assert logits.tolist() == [1, -1, 0]


def test_penalties_are_the_same_for_a_draft_token_by_token_and_after_a_takeover():
    options = {"frequency_penalty": 0.3, "penalize_prompt": False, "logit_bias": {5: 1, 600: 2}}
    tokens, draft = [9, 5, 9], [5, 699, 0, 9, 5, 600]
    running = new_draws(tokens, 3, **options)
    for token, ahead in zip(draft, running.along(draft, must_go_on=False)[1:], strict=True):
        tokens.append(token)
        running.push(token)
        for draw in first(running), first(new_draws(tokens, 3, **options)):
            assert (draw.position, draw.edits.tolist()) == (ahead.position, ahead.edits.tolist())


def test_the_first_grammar_stands_in_for_what_is_forbidden():
    logits, draws = (
        np.float32([9, 2, 1, 0, 3, 8]),
        new_draws(size=6, allowed_token_ids=[1, 2, 3, 4]),
    )
    own, elsewhere = bits_of([2, 3], 6), bits_of([4, 5], 6)
    draw = draws.narrowed(first(draws), GrammarMask(own | elsewhere, (own, ~elsewhere)), ())
    expected = np.float32([-np.inf, -np.inf, 2, 1, 3, -np.inf])
    assert_follows(tokens_of(logits, draw, 5000), softmax(expected))


@pytest.mark.parametrize("temperature", [5e-324, 1e-40, 1e-20])
def test_a_tiny_temperature_is_greedy(temperature):
    draw = first(new_draws(temperature=temperature, top_p=0.9, min_p=0.1))
    assert set(tokens_of(LOGITS, draw, 50)) == {LOGITS.argmax()}


@pytest.mark.parametrize("name", ["top_p", "first_top_p"])
@pytest.mark.parametrize("share", [5e-324, 1e-50, 1e-20])
def test_a_tiny_top_p_keeps_only_the_best_token(name, share):
    draw = first(new_draws(prompt_length=1, **{name: share}))
    assert set(tokens_of(LOGITS, draw, 50)) == {LOGITS.argmax()}


def test_a_small_greedy_step_chooses_as_the_operator_does():
    logits = np.float32([[1, 3, 3], [0, np.nan, 9], [np.inf, 0, 0], [-np.inf] * 3])
    draws = list(enumerate([first(new_draws(size=3, do_sample=False))] * 4))
    for through_operator in (False, True):
        choices = SAMPLER.choose(logits, draws, with_confidence=through_operator)
        assert [token for token, _ in choices] == [1, None, None, None]


def test_the_slices_of_one_matrix_are_not_copied():
    whole = np.arange(12, dtype=np.float32).reshape(4, 3).copy()
    assert packed([whole[:1], whole[1:1], whole[1:]]) is whole
    assert packed([whole[:1], whole[2:]]).tolist() == whole[[0, 2, 3]].tolist()


@pytest.mark.parametrize("spread", [0.1, 1, 4])
def test_the_nucleus_of_a_large_vocabulary_ends_exactly_where_it_should(spread):
    """The race without top-p gives the same token if, and only if, that is in the nucleus."""
    logits = np.random.default_rng(2).normal(0, spread, 20_000).astype(np.float32)
    free, cut = (
        tokens_of(logits, first(new_draws(size=len(logits), top_p=p)), 2000) for p in (1.0, 0.6)
    )
    weights, order = softmax(logits), np.argsort(-logits)
    above = np.empty_like(weights)
    above[order] = weights[order].cumsum() - weights[order]
    is_clear = abs(above[free] - 0.6) > 1e-5
    assert ((free == cut) == (above[free] < 0.6))[is_clear].all()
    assert above[cut].max() < 0.6 + 1e-5
