"""Prefix caching and speculation do less work, and change no token."""

import random

import pytest

from operators.generation.engine.prompt_lookup import PromptLookup
from tests.support.models import (
    SMOL,
    byte_level_tokenizer,
    save_tiny_model,
    sentencepiece_tokenizer,
)
from tokenloom import ModelLoadError, Pipeline

PREFIX = "".join(random.Random(0).choices("abcdefgh ", k=320))
SAMPLED = {"do_sample": True, "seed": 3}

pytestmark = pytest.mark.usefixtures("free_drafts")


@pytest.fixture
def create(tiny_llama):
    defaults = {"generation_config": {"max_new_tokens": 20, "ignore_eos": True}}
    return lambda **kwargs: Pipeline.create("text_generation", tiny_llama, **defaults | kwargs)


def computed(pipeline):
    return [replica["tokens"] for replica in pipeline.stats()["replicas"]]


@pytest.mark.parametrize("precision", ["int8", "float32"])
@pytest.mark.parametrize("options", [{}, SAMPLED])
def test_a_warm_prompt_is_extended_in_decode_and_equals_a_cold_run(create, precision, options):
    warm, cold = create(precision=precision), create(precision=precision, prefix_cache_memory=0)
    assert warm(PREFIX + "one", **options).cached_tokens == [0]
    prefill, decode = computed(warm)
    second, expected = (pipeline(PREFIX + "other", **options) for pipeline in (warm, cold))
    assert (second.cached_tokens, expected.cached_tokens) == ([320], [0])
    assert computed(warm) == [prefill, decode + 5 + 19]
    assert second.generations == expected.generations


def test_simultaneous_prompts_share_one_prefill_of_their_prefix(create):
    prompts, pipeline = [PREFIX + tail * 4 for tail in "stuvwx"], create()
    assert pipeline(prompts).generations == create(prefix_cache_memory=0)(prompts).generations
    assert computed(pipeline)[0] == 320 + 6 * 4


def test_a_reply_is_cached_for_the_request_that_quotes_it(create):
    pipeline = create()
    reply = pipeline([9] * 30, max_new_tokens=40).generations[0].token_ids
    assert pipeline([9] * 30 + reply + [9]).cached_tokens == [69]


def test_a_prompt_that_is_scored_is_computed_whole(create):
    pipeline = create()
    first, again = (pipeline(PREFIX, logprobs=1, include_prompt_logits=True) for _ in range(2))
    assert (again.cached_tokens, again.generations) == ([0], first.generations)


def test_similar_prompts_in_a_small_cache_each_equal_their_cold_run(create):
    warm = create(prefix_cache_memory=128 * 200, kv_cache_memory=128 * 600)
    cold, rng = create(prefix_cache_memory=0, speculation=False), random.Random(0)
    for _ in range(30):
        prompts = ["".join(rng.choices(["a" * 11, "b" * 11], k=rng.randint(1, 9))) for _ in "123"]
        assert warm(prompts, **SAMPLED).generations == cold(prompts, **SAMPLED).generations
        assert warm.stats()["kv_tokens_cached"] <= 2 * 200
    assert warm.stats()["cached_tokens"] > 500


@pytest.fixture(scope="module")
def with_and_without():
    with (
        Pipeline.create("text_generation", SMOL) as fast,
        Pipeline.create("text_generation", SMOL, speculation=False) as plain,
    ):
        yield fast, plain


@pytest.mark.parametrize(
    "options",
    [
        {},
        SAMPLED | {"temperature": 0.7},
        {"stop": "harbour wall", "logprobs": 2},
        {"regex": "[a-z ,]{90}", "repetition_penalty": 1.05},
    ],
)
def test_speculation_saves_steps_and_changes_nothing(with_and_without, options):
    text = "The old ferry left at dawn, crossed the grey bay, and tied up at the harbour wall."
    prompt = f"1. {text}\n2. {text}\n3. The old"
    replies, steps = [], []
    for pipeline in with_and_without:
        before = pipeline.stats()["steps_by_batch_size"][1]
        replies.append(pipeline(prompt, max_new_tokens=30, **options).generations)
        steps.append(pipeline.stats()["steps_by_batch_size"][1] - before)
    assert replies[0] == replies[1]
    assert steps[0] < 0.7 * steps[1]


@pytest.mark.parametrize(
    "options", [SAMPLED, SAMPLED | {"frequency_penalty": 2.0}, {"repetition_penalty": 3.0}]
)
def test_a_model_that_drafts_for_itself_is_always_right(create, tiny_llama, options, monkeypatch):
    fast, prompts = create(draft_model=tiny_llama), ["one", PREFIX[:150], "three"]
    monkeypatch.setattr(PromptLookup, "follow", lambda self: False)
    assert fast(prompts, **options).generations == create()(prompts, **options).generations
    drafts = fast.stats()["draft_tokens"]
    assert drafts["accepted"] == drafts["proposed"] > 30


@pytest.mark.parametrize("vocab_size", [264, 320])
@pytest.mark.parametrize("options", [{}, SAMPLED, {"regex": "[a-f]{15}"}, {"logit_bias": {280: 9}}])
def test_a_poor_draft_model_changes_nothing(create, tmp_path, vocab_size, options):
    draft = save_tiny_model(tmp_path, vocab_size=vocab_size, max_position_embeddings=16)
    drafting, prompts = create(draft_model=draft), ["one", "two"]
    assert drafting(prompts, **options).generations == create()(prompts, **options).generations
    assert drafting.stats()["draft_tokens"]["proposed"] > 0


def test_a_draft_model_may_have_other_control_tokens(create, tmp_path):
    drafting = create(
        draft_model=save_tiny_model(tmp_path, tokenizer=byte_level_tokenizer(["<x>"]))
    )
    assert drafting("one").generations == create()("one").generations


def test_a_draft_model_that_cannot_be_used_is_refused(create, tiny_llama, tmp_path):
    with pytest.raises(ModelLoadError, match=r"draft_model .* another tokenizer"):
        create(draft_model=save_tiny_model(tmp_path, tokenizer=sentencepiece_tokenizer()))
    with pytest.raises(ModelLoadError, match="speculation is false"):
        create(draft_model=tiny_llama, speculation=False)


@pytest.mark.parametrize("lengths", [(500, 5), (5, 500)])
def test_copies_that_could_never_fit_are_refused_whichever_prompt_needs_most(create, lengths):
    pipeline = create(sequence_length=512, kv_cache_memory=128 * 4096)
    options = {"num_return_sequences": 16, "max_new_tokens": 256, **SAMPLED}
    with pytest.raises(ValueError, match="num_return_sequences: 16 sequences of 272 tokens"):
        pipeline([[9] * length for length in lengths], **options)
