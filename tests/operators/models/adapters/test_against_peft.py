"""Adapted logits against peft's, for each family, option and precision."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from operators.generation.settings import GenerationSettings
from operators.models.quality import mean_kl
from tests.operators.models.test_families import IDS, save_variant
from tests.support.adapters import load_adapted_reference, save_adapter
from tests.support.driver import Driver
from tests.support.models import reference_logits

ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
CASES = {
    "fused-ranks-that-cross-vectors": ("qwen2-padded-heads", {"r": 7}),
    "head-norms": ("qwen3", {}),
    "window": ("mistral-window", {}),
    "no-rotary": ("smollm3", {}),
    "multipliers": ("granite-biases", {"lora_bias": True}),
    "post-norms": ("gemma3_text", {}),
    "image-tower": ("gemma3", {"target_modules": ["q_proj", "v_proj", "down_proj"]}),
    "fused-modules": ("phi3", {}),
    "layer-norms": ("gpt2-scaled-by-layer", {"lora_bias": True}),
    "beside-experts": ("mixtral", ATTENTION),
    "shared-mlp": ("granitemoehybrid", {}),
    "convolutions": ("lfm2-biases", {}),
    "delta-net": ("qwen3_5", {"exclude_modules": ".*visual.*"}),
    "fused-by-head": (
        "qwen3_next",
        {"target_modules": ["q_proj", "in_proj_qkvz", "in_proj_ba", "shared_expert_gate"]},
    ),
    "shared-kv-and-layer-embeddings": ("gemma4_text", {}),
    "keys-as-values": ("gemma4_text-experts", ATTENTION),
    "sinks": ("gpt_oss", ATTENTION),
    "mamba": ("granitemoehybrid-mamba", {"target_modules": ["in_proj", "q_proj", "input_linear"]}),
    "position-scales": ("ministral3", {}),
    "sigmoid-experts": ("lfm2_moe", {"target_modules": ["in_proj", "out_proj", "v_proj"]}),
    "rslora": ("qwen2", {"use_rslora": True, "r": 9}),
    "patterns": (
        "qwen2",
        {
            "rank_pattern": {"k_proj": 2, "^model.layers.1.mlp.up_proj": 18, "proj": 1},
            "alpha_pattern": {r"0\..*_proj": 3, "k_proj": 11},
            "use_rslora": True,
        },
    ),
    "some-layers": ("qwen2", ATTENTION | {"layers_to_transform": [1], "lora_dropout": 0.5}),
    "all-biases": ("granite-biases", {"bias": "all", "target_modules": ["q_proj"]}),
    "own-biases": ("gpt2", {"bias": "lora_only"}),
    "bfloat16": ("qwen2", {"dtype": torch.bfloat16}),
    **{
        f"init-{way}": ("qwen2", {"init_lora_weights": way})
        for way in (False, "gaussian", "orthogonal", "mica", "nora")
    },
}


def load(base, precision, **adapters):
    return Driver(GenerationSettings(precision=precision, adapters=adapters).prepare(str(base)))


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    return lambda name: root / name if (root / name).exists() else save_variant(root / name, name)


@pytest.mark.parametrize("case", CASES)
def test_float32_logits_equal_pefts(base_of, tmp_path, case):
    base, options = base_of(CASES[case][0]), CASES[case][1]
    adapter = save_adapter(tmp_path, base, **options)
    expected = reference_logits(load_adapted_reference(base, adapter), IDS)
    model = load(base, "float32", a=adapter)
    np.testing.assert_allclose(model.in_chunks(IDS, 17, "a"), expected, atol=2e-4)
    assert np.abs(model.in_chunks(IDS) - expected).max() > 0.05


def test_a_checkpoint_may_lack_the_prefix_of_the_adapters_names(tmp_path):
    base = save_variant(tmp_path / "base", "gpt2")
    adapter = save_adapter(tmp_path / "adapter", base)
    expected = reference_logits(load_adapted_reference(base, adapter), IDS)
    tensors = load_file(path := base / "model.safetensors")
    save_file({name.removeprefix("transformer."): t for name, t in tensors.items()}, path)
    actual = load(base, "float32", a=adapter).in_chunks(IDS, adapter="a")
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.002), ("int4", 0.05)])
def test_a_quantized_base_stays_close_to_peft(tiny_llama, tiny_adapters, precision, limit):
    model = load(tiny_llama, precision, **tiny_adapters)
    for name, adapter in tiny_adapters.items():
        expected = reference_logits(load_adapted_reference(tiny_llama, adapter), IDS)
        assert mean_kl(expected, model.in_chunks(IDS, adapter=name)) < limit
        assert mean_kl(expected, model.in_chunks(IDS)) > 0.1


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
def test_a_row_has_the_same_bits_among_any_adapters(tiny_llama, tiny_adapters, precision):
    names, lengths = ["one", None, "two", "two", "one"], [9, 3, 1, 20, 1]
    driver = load(tiny_llama, precision, **tiny_adapters)
    together = driver.forward(driver.tables(len(names)), [IDS[:n] for n in lengths], names)
    for name, length, logits in zip(names, lengths, together, strict=True):
        only = load(tiny_llama, precision, **({name: tiny_adapters[name]} if name else {}))
        np.testing.assert_array_equal(logits, only.in_chunks(IDS[:length], 1, name))
