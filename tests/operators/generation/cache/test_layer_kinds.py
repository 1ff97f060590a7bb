"""Every promise of the cache, on real graphs with windows and with recurrent layers."""

import random

import pytest

from operators.generation.engine.prompt_lookup import PromptLookup
from operators.generation.settings import GenerationSettings
from tests.operators.models.test_families import VARIANTS
from tests.support.drafts import make_drafts_free
from tests.support.models import byte_level_tokenizer, save_tiny_model
from tokenloom import Pipeline

TEXT = "".join(random.Random(0).choices("abcdefgh ", k=2000))
OPTIONS = {"max_new_tokens": 24, "ignore_eos": True, "do_sample": True, "seed": 1}
# Their states and windows are large beside their pages, so regular snapshots are rare.
FAMILIES = {
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "conv_L_cache": 24},
    "gemma4_text": VARIANTS["gemma4"] | {"sliding_window": 70},
    "qwen3_5_text": VARIANTS["qwen3_5"],
    "granitemoehybrid": VARIANTS["granitemoehybrid-mamba-groups"],
    "gpt_oss": VARIANTS["gpt_oss"] | {"sliding_window": 70},
}
# As in Qwen3's, the thinking that a reply begins with is not shown again.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n?{% endif %}"
)


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = TEMPLATE
    sizes = {"num_hidden_layers": 3, "max_position_embeddings": 2048} | FAMILIES[request.param]
    return save_tiny_model(
        tmp_path_factory.mktemp("m"), request.param, tokenizer=tokenizer, **sizes
    )


@pytest.fixture(scope="module")
def cold(model):
    settings = {"prefix_cache_memory": 0, "speculation": False, "continuous_batch_sizes": [1]}
    with Pipeline.create("text_generation", model, **settings) as pipeline:
        yield pipeline


def computed(pipeline):
    return sum(replica["tokens"] for replica in pipeline.stats()["replicas"])


def test_cached_batched_and_copied_sequences_have_the_bits_of_cold_ones(model, cold):
    prompts = [TEXT[:300] + tail for tail in ("", "x", "y" * 90, TEXT[700:])]
    options = OPTIONS | {"num_return_sequences": 3, "logprobs": 2}
    expected = cold(prompts, **options).generations
    with Pipeline.create("text_generation", model, prefill_chunk_size=37) as warm:
        first, again = (warm(prompts, **options) for _ in range(2))
    assert first.generations == again.generations == expected
    assert all(
        len(p) - cached <= 16 for p, cached in zip(prompts, again.cached_tokens, strict=True)
    )


def test_rejected_drafts_leave_no_trace(model, cold, tmp_path, monkeypatch):
    make_drafts_free(monkeypatch)
    monkeypatch.setattr(PromptLookup, "follow", lambda self: False)
    prompts = [TEXT[:100], TEXT[100:130]]
    poor = save_tiny_model(tmp_path, "lfm2", layer_types=["full_attention", "conv"])
    for draft, is_always_right in {model: True, poor: False}.items():
        with Pipeline.create("text_generation", model, draft_model=draft) as pipeline:
            assert pipeline(prompts, **OPTIONS).generations == cold(prompts, **OPTIONS).generations
            drafts = pipeline.stats()["draft_tokens"]
        assert drafts["proposed"] > 20
        assert (drafts["accepted"] == drafts["proposed"]) == is_always_right


def test_a_preempted_sequence_goes_on_with_the_same_tokens(model, cold, monkeypatch):
    monkeypatch.setattr("scheduler.limits._TOKENS_AHEAD", 4)
    layout = GenerationSettings().prepare(str(model)).cache_layout
    prompts, options = [TEXT[:40], TEXT[40:80]], OPTIONS | {"max_new_tokens": 500}
    memory = 2 * layout.most_bytes(540, 128) - layout.lasting_page_bytes * 8
    with Pipeline.create("text_generation", model, kv_cache_memory=memory) as tight:
        assert tight(prompts, **options).generations == cold(prompts, **options).generations
        assert tight.stats()["preemptions"] > 0


def test_the_states_of_drafts_take_at_most_an_eighth_of_the_budget(tmp_path, monkeypatch):
    make_drafts_free(monkeypatch, longest=15)
    folder = save_tiny_model(tmp_path, "qwen3_5_text", **VARIANTS["qwen3_5"])
    memory = 8 * 2 * GenerationSettings().prepare(str(folder)).cache_layout.state_bytes
    settings = {"kv_cache_memory": memory, "draft_model": folder}
    with Pipeline.create("text_generation", folder, **settings) as pipeline:
        pipeline("abc", **OPTIONS)
        stats = pipeline.stats()
    steps = sum(stats["steps_by_batch_size"].values())
    assert steps < stats["draft_tokens"]["proposed"] <= 2 * steps


def test_a_chats_next_turn_computes_only_what_is_new(model, cold):
    def message(role, start, length):
        return {"role": role, "content": TEXT[start : start + length]}

    history = [message("system", 0, 400), message("user", 400, 200)]
    answer, question = message("assistant", 600, 50), message("user", 700, 300)
    turns = [
        ([*history, answer, question], 50 + 300),
        ([*history, answer, question], 0),  # Tried again.
        ([*history, answer, message("user", 1100, 80)], 80),  # Edited.
        ([history[0], message("user", 1200, 30)], 30),  # Another chat.
    ]
    with Pipeline.create("text_generation", model) as warm:
        warm(messages=history, **OPTIONS)
        for messages, new in turns:
            before, output = computed(warm), warm(messages=messages, **OPTIONS)
            assert output.generations == cold(messages=messages, **OPTIONS).generations
            # The template adds up to 35 tokens, since each letter of a role is one here.
            assert computed(warm) - before - 23 <= new + 35


def test_experts_get_larger_chunks_and_reserve_no_more_kv(tiny_llama, tmp_path):
    sizes = VARIANTS["gpt_oss"] | {"sliding_window": 70, "max_position_embeddings": 2048}
    experts = save_tiny_model(tmp_path, "gpt_oss", **sizes)

    def limits(folder, **fields):
        settings = GenerationSettings(**fields)
        return settings.limits_for(settings.prepare(str(folder)))

    default, small = limits(experts), limits(experts, prefill_chunk_size=128)
    assert default.largest_chunk == 512
    assert small.largest_chunk == limits(tiny_llama).largest_chunk == 128
    assert default.kv_need(2000, 0, 40) == small.kv_need(2000, 0, 40)
