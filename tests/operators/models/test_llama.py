"""Each config variant of the Llama family, against transformers."""

import json

import numpy as np
import pytest
import torch

from operators.models.quality import mean_kl
from tests.support.models import load_reference, reference_greedy, reference_logits, save_tiny_model
from tokenloom import ModelLoadError, Pipeline

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "grouped-query": {},
    "multi-head": {"num_key_value_heads": 4},
    "multi-query": {"num_key_value_heads": 1},
    "tied": {"tie_word_embeddings": True},
    "sharded-bfloat16": {"shard": "40KB", "dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
    "llama3-rope": {"rope_parameters": LLAMA3_ROPE},
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "wide-heads": {"head_dim": 32},
    "odd-sizes": {"hidden_size": 40, "intermediate_size": 37},
    "gelu": {"hidden_act": "gelu", "rms_norm_eps": 1e-2},
    "gelu-tanh": {"hidden_act": "gelu_pytorch_tanh"},
    "relu": {"hidden_act": "relu"},
}
PROMPT = np.random.default_rng(0).integers(3, 259, 70).tolist()


def scored(folder, precision):
    with Pipeline.create(
        "text_generation", folder, precision=precision, prefill_chunk_size=32
    ) as p:
        options = {"output_scores": True, "include_prompt_logits": True, "ignore_eos": True}
        return p(PROMPT, max_new_tokens=24, **options).generations[0]


def edit_config(folder, **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_equals_transformers(tmp_path, variant):
    # With this many positions, int8 is calibrated on the whole of its text.
    save_tiny_model(tmp_path, max_position_embeddings=4096, **VARIANTS[variant])
    reference = load_reference(tmp_path)

    exact = scored(tmp_path, "float32")
    assert exact.token_ids == reference_greedy(reference, PROMPT, 24)
    expected = reference_logits(reference, PROMPT + exact.token_ids[:-1])
    np.testing.assert_allclose(exact.score, expected, atol=1e-4)

    quantized = scored(tmp_path, "int8").score[:70]
    assert mean_kl(expected[:70], quantized) < 0.003
    assert np.abs(quantized - expected[:70]).mean() < 0.06  # Raw logits, with no offset.


def test_rope_scaling_as_published_checkpoints_spell_it(tmp_path):
    reference = load_reference(save_tiny_model(tmp_path, rope_parameters=LLAMA3_ROPE))
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    edit_config(tmp_path, rope_parameters=None, rope_scaling=scaling, rope_theta=500.0)
    actual = scored(tmp_path, "float32").score[:70]
    np.testing.assert_allclose(actual, reference_logits(reference, PROMPT), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"intermediate_size": 128}, "shape"),
    ],
)
def test_what_cannot_be_run_rightly_is_refused_by_name(tmp_path, changes, named):
    edit_config(save_tiny_model(tmp_path), **changes)
    with pytest.raises(ModelLoadError, match=named):
        Pipeline.create("text_generation", tmp_path)
