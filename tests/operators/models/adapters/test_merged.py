"""Adapters that also trained embeddings, the head or norms, served as the model."""

import warnings

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from operators.generation.settings import GenerationSettings
from operators.interface.errors import ModelLoadError
from operators.models.adapters.prepare import adapter_to_merge
from operators.models.info import OWN_ADAPTER
from operators.models.quality import mean_kl
from tests.operators.models.test_families import IDS, save_variant
from tests.support.adapters import load_adapted_reference, save_adapter
from tests.support.driver import Driver
from tests.support.models import (
    VOCAB_SIZE,
    byte_level_tokenizer,
    load_reference,
    reference_logits,
    save_tiny_model,
)
from tokenloom import Pipeline

TABLES = ["embed_tokens", "lm_head"]
TOKENS = list(dict.fromkeys(IDS))[3::-1]
OPTIONS = {
    "whole tables and norms": {"modules_to_save": [*TABLES, "norm"]},
    "whole embedding": {"modules_to_save": ["embed_tokens"]},
    "whole head": {"modules_to_save": ["lm_head"]},
    "whole, kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "lora on both": {"target_modules": ["q_proj", *TABLES], "rank_pattern": {"lm_head": 3}},
    "lora on the embedding": {"target_modules": ["embed_tokens"], "use_rslora": True},
    "lora, kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": TOKENS},
    "tokens by table": {"trainable_token_indices": dict.fromkeys(TABLES, TOKENS)},
    "tokens of the head": {"trainable_token_indices": {"lm_head": TOKENS}},
}


def load(adapter, precision="float32"):
    return Driver(GenerationSettings(precision=precision).prepare(str(adapter)))


def check_against_peft(base, adapter):
    expected = reference_logits(load_adapted_reference(base, adapter), IDS)
    np.testing.assert_allclose(load(adapter).in_chunks(IDS), expected, atol=3e-4)


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def base(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("base"), tie_word_embeddings=request.param)


@pytest.mark.parametrize("case", OPTIONS)
def test_logits_equal_pefts(base, tmp_path, case):
    check_against_peft(base, save_adapter(tmp_path, base, **OPTIONS[case]))


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("gpt2", {"bias": "all", "modules_to_save": ["wte", "wpe"]}),
        ("gemma3_text", {"target_modules": ["v_proj", *TABLES]}),
        ("gemma3", {"target_modules": ["v_proj"], "modules_to_save": TABLES}),
        ("gemma4", {"target_modules": ".*language_model.*_proj", "modules_to_save": TABLES}),
        ("phi3", {"modules_to_save": ["lm_head", "o_proj"], "target_modules": ["qkv_proj"]}),
        ("granite-biases", {"modules_to_save": TABLES, "lora_bias": True, "dtype": torch.bfloat16}),
    ],
)
def test_other_families_equal_peft_too(tmp_path, variant, options):
    base = save_variant(tmp_path / "base", variant)
    check_against_peft(base, save_adapter(tmp_path / "adapter", base, **options))


def test_lora_on_a_tower_needs_a_graph_of_its_own_only_for_images(tmp_path):
    base = save_variant(tmp_path / "base", "gemma4")
    targets = r".*(language_model.*_proj|vision_tower.*\.linear|embedding_projection)"
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=targets)
    untrained = save_adapter(tmp_path / "untrained", base, size=0, target_modules=targets)
    assert adapter_to_merge({OWN_ADAPTER: adapter}) == adapter
    assert adapter_to_merge({OWN_ADAPTER: untrained}) is None
    assert adapter_to_merge({OWN_ADAPTER: adapter, "other": untrained}) is None
    expected = reference_logits(load_adapted_reference(base, adapter), IDS)
    settings = GenerationSettings(precision="float32", adapters={"a": adapter})
    actual = Driver(settings.prepare(str(base))).in_chunks(IDS, adapter="a")
    np.testing.assert_allclose(actual, expected, atol=3e-4)


def test_int8_stays_close_to_peft(tiny_llama, tmp_path):
    adapter = save_adapter(tmp_path, tiny_llama, modules_to_save=TABLES)
    expected = reference_logits(load_adapted_reference(tiny_llama, adapter), IDS)
    assert mean_kl(expected, load(adapter, "int8").in_chunks(IDS)) < 0.005


def save_grown(folder, base, save_embedding_layers="auto", **options):
    """Returns the trained model, whose tokenizer has 300 tokens."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model = load_reference(base)
        model.resize_token_embeddings(300, mean_resizing=False)
        model = get_peft_model(model, LoraConfig(r=4, **{"target_modules": ["q_proj"]} | options))
        with torch.no_grad():
            for parameter in filter(lambda each: each.requires_grad, model.parameters()):
                parameter.add_(torch.randn_like(parameter) * 0.1)
        model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    byte_level_tokenizer(f"<word{n}>" for n in range(41)).save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": TABLES},
        {"modules_to_save": ["embed_tokens"]},
        {"target_modules": TABLES},
        {"trainable_token_indices": list(range(VOCAB_SIZE, 300))},
    ],
    ids=str,
)
def test_a_grown_vocabulary_comes_with_its_tokenizer(base, tmp_path, options):
    trained = save_grown(tmp_path, base, **options)
    with Pipeline.create("text_generation", tmp_path, precision="float32") as pipeline:
        [ids] = pipeline.encode(["a<word40>b<word35>"])
    assert ids[1::2] == [299, 294]
    expected = reference_logits(trained, ids)
    np.testing.assert_allclose(load(tmp_path).in_chunks(ids), expected, atol=3e-4)


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [299]}]
)
def test_new_tokens_without_all_their_rows_are_refused(tiny_llama, tmp_path, options):
    save_grown(tmp_path, tiny_llama, save_embedding_layers=False, **options)
    with pytest.raises(ModelLoadError, match="save_embedding_layers=True"):
        load(tmp_path)


def test_it_cannot_share_its_base_with_other_adapters(tiny_llama, tiny_adapters, tmp_path):
    adapter = save_adapter(tmp_path, tiny_llama, modules_to_save=["lm_head"])
    with pytest.raises(ModelLoadError, match=r"modules_to_save .* works when it is the model"):
        GenerationSettings(adapters={"a": adapter}).prepare(str(tiny_llama))
    with pytest.raises(ModelLoadError, match="the adapter 'one' cannot share its base"):
        GenerationSettings(adapters=tiny_adapters).prepare(str(adapter))
