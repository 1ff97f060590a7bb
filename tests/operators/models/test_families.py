"""Each family's built graph against transformers."""

import json
from itertools import product

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from operators.generation.settings import GenerationSettings
from operators.interface.errors import ModelLoadError
from operators.models.build.rows import logit_values
from operators.models.model import Segment
from operators.models.prepare import prepare_model
from operators.models.quality import mean_kl
from tests.support.driver import Driver
from tests.support.models import (
    VOCAB_SIZE,
    load_reference,
    reference_greedy,
    reference_logits,
    save_tiny_model,
)
from tokenloom import Pipeline

IDS = np.random.default_rng(0).integers(3, 259, 40).tolist()
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5}
SLIDING_FIRST = {"layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.01,
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3}
GRANITE_4 = GRANITE | {
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 80,
}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
GEMMA = SLIDING_FIRST | {
    "head_dim": 32,
    "sliding_window": 6,
    "query_pre_attn_scalar": 20,
    "rms_norm_eps": 0.01,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
    },
}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 2.5],
    "long_factor": [1.2, 2.0, 4.0, 8.0, 16.0, 30.0],
}
PHI = {"pad_token_id": 0}
PHI_LONGROPE = PHI | {"original_max_position_embeddings": 48, "rope_parameters": LONGROPE}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
DELTA_EXPERTS = DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 48}
GEMMA_4 = SLIDING_FIRST | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 6}
GEMMA_4_LARGE = GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_4_SMALL = GEMMA_4 | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *SLIDING_FIRST["layer_types"] * 2],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "final_logit_softcapping": 30.0,
}
MAMBA = GRANITE_4 | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 8,
    "mamba_d_state": 20,
    "mamba_chunk_size": 16,
}
LFM2_EXPERTS = QWEN_EXPERTS | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "num_dense_layers": 1,
}
MINISTRAL_3 = {
    "head_dim": 16,
    "rope_parameters": YARN
    | {"original_max_position_embeddings": 12, "llama_4_scaling_beta": 0.3, "rope_theta": 1e4},
}
VARIANTS = {
    "qwen2": {},
    "qwen2-tied": {"tie_word_embeddings": True},
    "qwen2-window-in-last-layer": QWEN_WINDOW | {"max_window_layers": 1},
    "qwen2-window-switched-off": {"sliding_window": 5, "max_window_layers": 0},
    "qwen2-padded-heads": {"head_dim": 12},
    "qwen3": {"head_dim": 32},
    "qwen3-biases": {"head_dim": 16, "attention_bias": True},
    "qwen3-padded-heads": {"head_dim": 10, "rms_norm_eps": 0.1},
    "qwen3-window-in-first-layer": QWEN_WINDOW | SLIDING_FIRST | {"head_dim": 16},
    "qwen3-yarn": {"head_dim": 32, "rope_parameters": YARN},
    "qwen2-yarn-tuned": {
        "rope_parameters": YARN
        | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False, "mscale": 2, "mscale_all_dim": 0.5}
    },
    "qwen2-yarn-given-gain": {"rope_parameters": YARN | {"attention_factor": 0.8, "factor": None}},
    "qwen3_moe": QWEN_EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "qwen3_moe-unnormalized": QWEN_EXPERTS | QWEN_WINDOW | {"attention_bias": True},
    "qwen3_moe-dense-layers": QWEN_EXPERTS
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "mixtral": EXPERTS | {"sliding_window": 7, "hidden_act": "gelu"},
    "granite": GRANITE | {"tie_word_embeddings": True},
    "granite-biases": GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": GRANITE | EXPERTS | {"attention_bias": True},
    "granitemoehybrid": GRANITE_4 | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "granitemoehybrid-experts": GRANITE_4 | EXPERTS | {"position_embedding_type": "nope"},
    "granitemoehybrid-only-experts": GRANITE_4 | EXPERTS | {"shared_intermediate_size": 0},
    "smollm3": {"pad_token_id": 0, "no_rope_layers": [0, 1], "mlp_bias": True},
    "smollm3-window": QWEN_WINDOW
    | {"pad_token_id": 0, "no_rope_layer_interval": 2, "attention_bias": True},
    "gemma3_text": GEMMA,
    "gemma3_text-untied": GEMMA
    | {"tie_word_embeddings": False, "attention_bias": True, "hidden_activation": "silu"},
    "gemma3": GEMMA,
    "phi3": PHI | {"sliding_window": 7},
    "phi3-partial-rotary": PHI | {"partial_rotary_factor": 0.5, "tie_word_embeddings": True},
    "phi3-longrope": PHI_LONGROPE,
    "phi3-longrope-given-gain": PHI_LONGROPE
    | {"rope_parameters": LONGROPE | {"attention_factor": 1.5}},
    "mistral": {"sliding_window": None},
    "mistral-window": {"sliding_window": 7},
    "mistral-window-of-two": {"sliding_window": 2},
    "mistral-layer-types": SLIDING_FIRST | {"sliding_window": 7, "head_dim": 16},
    "mistral-scaled-rope": {
        "head_dim": 24,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6},
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 48},
    "lfm2-biases": {
        "layer_types": ["full_attention", "conv"],
        "conv_bias": True,
        "conv_L_cache": 7,
        "block_auto_adjust_ff_dim": False,
        "tie_word_embeddings": False,
    },
    "lfm2-odd-width": {"full_attn_idxs": [1], "block_ffn_dim_multiplier": 1.5, "hidden_size": 56},
    "lfm2_moe": LFM2_EXPERTS,
    "lfm2_moe-unbiased": LFM2_EXPERTS
    | {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.5},
    "qwen3_5": DELTA_NET,
    "qwen3_5_text": DELTA_NET | {"attention_bias": True, "linear_conv_kernel_dim": 2},
    "qwen3_5_moe": DELTA_EXPERTS,
    "qwen3_5_moe_text": DELTA_EXPERTS | {"tie_word_embeddings": True},
    "qwen3_next": DELTA_EXPERTS
    | {"mlp_only_layers": [1], "norm_topk_prob": False, "rope_parameters": None},
    "gemma4": GEMMA_4_SMALL,
    "gemma4_text": GEMMA_4_SMALL | {"final_logit_softcapping": 8.0, "attention_bias": True},
    "gemma4_text-experts": GEMMA_4_LARGE
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40}
    | {"hidden_size_per_layer_input": 0, "rms_norm_eps": 0.01},
    "gemma4_unified": GEMMA_4_LARGE,
    "gpt_oss": EXPERTS | {"head_dim": 16, "sliding_window": 6, "swiglu_limit": 1.0},
    "granitemoehybrid-mamba": MAMBA | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "granitemoehybrid-mamba-groups": MAMBA
    | EXPERTS
    | {"mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False},
    "ministral": SLIDING_FIRST | {"sliding_window": 7, "head_dim": 16},
    "ministral3": MINISTRAL_3,
    "idefics3": {"model_type": "llama"},
    "mistral3": MINISTRAL_3 | {"model_type": "ministral3"},
    "gpt2": {},
    "gpt2-untied": {"tie_word_embeddings": False},
    "gpt2-unscaled": {"scale_attn_weights": False},
    "gpt2-scaled-by-layer": {"scale_attn_by_inverse_layer_idx": True},
    "gpt2-upcast": {"reorder_and_upcast_attn": True},
    "gpt2-relu": {"activation_function": "relu", "n_inner": 80, "layer_norm_epsilon": 0.01},
    "gpt2-exact-gelu": {"activation_function": "gelu"},
    "gpt2-odd-heads": {"hidden_size": 60},
    "gpt2-every-position": {"max_position_embeddings": len(IDS)},
}


def save_variant(folder, variant, **changes):
    return save_tiny_model(folder, variant.partition("-")[0], **VARIANTS[variant] | changes)


def load(folder, precision):
    return Driver(prepare_model(str(folder), precision))


def logits_in_a_batch(model, lengths, steps):
    """[rows, steps, vocabulary], for rows that start at different places in IDS."""
    tables = model.tables(len(lengths))
    model.forward(tables, [IDS[:length] for length in lengths])
    logits = [model.forward(tables, [[IDS[t.length]] for t in tables]) for _ in range(steps)]
    return np.concatenate(logits, axis=1)


def edit_config(folder, **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path)


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_matches_transformers(tmp_path, variant):
    reference = load_reference(save_variant(tmp_path, variant))
    expected = reference_logits(reference, IDS)
    model = load(tmp_path, "float32")

    for size in (1, 9, len(IDS)):
        np.testing.assert_allclose(model.in_chunks(IDS, size), expected, atol=2e-4)
    lengths = [30, 1, 12]
    for length, row in zip(lengths, logits_in_a_batch(model, lengths, 10), strict=True):
        np.testing.assert_allclose(row, expected[length : length + 10], atol=2e-4)

    [table] = model.tables(1)
    greedy = [int(model.forward([table], [IDS[:10]])[0][-1].argmax())]
    while len(greedy) < 20:
        greedy.append(int(model.forward([table], [greedy[-1:]])[0].argmax()))
    assert greedy == reference_greedy(reference, IDS[:10], 20)


KL_LIMITS = {"int8": 0.002, "int4": 0.05}
INT8_VARIANTS = ["qwen2", "qwen2-window-in-last-layer", "qwen3", "qwen3-padded-heads"]
INT8_VARIANTS += ["mistral-window", "gpt2", "gpt2-odd-heads"]
QUANTIZED_VARIANTS = ["qwen3-yarn", "qwen3_moe", "mixtral", "granite", "granitemoe", "smollm3"]
QUANTIZED_VARIANTS += ["granitemoehybrid-experts", "gemma3_text", "gemma3", "phi3-longrope"]
QUANTIZED_VARIANTS += ["lfm2", "lfm2-biases", "qwen3_5", "gemma4", "granitemoehybrid-mamba"]
INT8_VARIANTS += ["lfm2_moe", "qwen3_next", "gemma4_text-experts", "gpt_oss", "ministral3"]


@pytest.mark.parametrize(
    ("variant", "precision"),
    [*product(INT8_VARIANTS, ["int8"]), *product(QUANTIZED_VARIANTS, ["int8", "int4"])],
)
def test_quantized_is_close_and_the_same_however_it_is_run(
    tmp_path, monkeypatch, variant, precision
):
    expected = reference_logits(load_reference(save_variant(tmp_path, variant)), IDS)
    model = load(tmp_path, precision)

    whole = model.in_chunks(IDS, len(IDS))
    kls = sorted(mean_kl(*rows) for rows in zip(expected[:, None], whole[:, None], strict=True))
    # A router that chooses another expert for one token changes it and its neighbours a lot.
    has_router = any(part in variant for part in ("moe", "experts", "mixtral", "gpt_oss"))
    typical = kls[:-3] if has_router else kls
    # These have more layers, each of which multiplies a random model's errors.
    is_deep = variant in ("qwen3_next", "qwen3_5", "gemma4")
    assert np.mean(typical) < KL_LIMITS[precision] * (2 if is_deep else 1)
    for size in (1, 3, 16):
        np.testing.assert_array_equal(model.in_chunks(IDS, size), whole)
    lengths = [30, 1, 12]
    for length, row in zip(lengths, logits_in_a_batch(model, lengths, 10), strict=True):
        np.testing.assert_array_equal(row, whole[length : length + 10])
    monkeypatch.setenv("TOKENLOOM_ISA", "portable")
    elsewhere = Driver(prepare_model(str(tmp_path), precision), threads=3)
    np.testing.assert_array_equal(elsewhere.in_chunks(IDS), whole)


def test_gpt2_as_first_published_has_bare_names_and_mask_buffers(tmp_path):
    expected = reference_logits(load_reference(save_variant(tmp_path, "gpt2")), IDS)
    edit_tensors(tmp_path, lambda old: {n.removeprefix("transformer."): old[n] for n in old})
    edit_tensors(tmp_path, lambda old: old | {"h.0.attn.bias": np.tri(256, dtype=np.float32)})

    logits = load(tmp_path, "float32").in_chunks(IDS)
    np.testing.assert_allclose(logits, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("variant", "tensor"),
    [
        ("granitemoe", "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.5.w3.weight"),
        ("qwen3_moe", "model.layers.0.mlp.experts.5.up_proj.weight"),
        ("gemma3", "language_model.model.embed_tokens.weight"),
        ("qwen3_5", "model.language_model.layers.0.linear_attn.in_proj_qkv.weight"),
        ("gemma4", "model.language_model.embed_tokens_per_layer.weight"),
        ("mistral3", "language_model.model.layers.0.self_attn.q_proj.weight"),
        ("lfm2_moe", "model.layers.1.feed_forward.experts.5.w3.weight"),
    ],
)
def test_the_tiny_models_have_the_tensor_names_of_published_ones(tmp_path, variant, tensor):
    assert tensor in load_file(save_variant(tmp_path, variant) / "model.safetensors")


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        (
            "gemma3_text",
            {
                "layer_types": ...,
                "sliding_window_pattern": 2,
                "rope_theta": 1e4,
                "rope_local_base_freq": 100.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
        (
            "phi3-longrope",
            {
                "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
                "partial_rotary_factor": 0.75,
                "rope_scaling": {"type": "longrope"}
                | {name: LONGROPE[name] for name in ("short_factor", "long_factor")},
            },
        ),
    ],
)
def test_a_config_as_published_checkpoints_spell_it(tmp_path, variant, changes):
    expected = reference_logits(load_reference(save_variant(tmp_path, variant)), IDS)
    edit_config(tmp_path, rope_parameters=..., **changes)
    np.testing.assert_allclose(load(tmp_path, "float32").in_chunks(IDS), expected, atol=2e-4)


def test_gemma3_with_the_tensor_names_that_transformers_uses_in_memory(tmp_path):
    reference = load_reference(save_variant(tmp_path, "gemma3"))
    edit_tensors(tmp_path, lambda _: {n: t.numpy() for n, t in reference.state_dict().items()})
    logits = load(tmp_path, "float32").in_chunks(IDS)
    np.testing.assert_allclose(logits, reference_logits(reference, IDS), atol=2e-4)


def test_tensors_that_published_checkpoints_have_and_text_does_not_need_are_left_out(tmp_path):
    unused = {
        "qwen3_5": ["mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight"],
        "gemma4": [
            "model.audio_tower.output_proj.weight",
            "model.language_model.layers.4.self_attn.k_proj.weight",
        ],
    }
    for variant, names in unused.items():
        folder, extra = tmp_path / variant, dict.fromkeys(names, np.ones(4, np.float32))
        before = prepare_model(str(save_variant(folder, variant)), "float32")
        edit_tensors(folder, extra.__or__)
        assert prepare_model(str(folder), "float32").graph == before.graph


def test_gemma4s_sharing_layers_keep_no_kv_and_skip_tokens_without_logits(tmp_path):
    built = prepare_model(str(save_variant(tmp_path, "gemma4")), "int8")
    assert [(g.block_shape[0], g.window) for g in built.graph.cache_groups] == [(2, 6), (1, None)]
    model = Driver(built)
    whole, (one, other) = model.in_chunks(IDS), model.tables(2)
    none, last = model.direct.forward([Segment(one, IDS[:30], 0), Segment(other, IDS[:20], 3)])
    assert len(none) == len(model.direct.forward([Segment(one, IDS[30:35], 0)])[0]) == 0
    np.testing.assert_array_equal(last, whole[17:20])
    np.testing.assert_array_equal(model.forward([one], [IDS[35:]])[0], whole[35:])

    graph = onnx.load(built.graph_path, load_external_data=False).graph
    values = logit_values(graph)
    late = {node.name for node in graph.node if node.output[0] in values}
    assert {"layer 2 output", "layer 3 input"} <= late
    assert "layer 2 input" not in late


def test_gemmas_embeddings_and_activations_may_exceed_float16(tmp_path):
    def enlarged(name, tensor):
        is_large = "embed_tokens" in name or "post_" in name
        return tensor * np.float32(1e5) if is_large else tensor

    save_variant(tmp_path, "gemma3_text-untied")
    edit_tensors(tmp_path, lambda old: {name: enlarged(name, old[name]) for name in old})
    expected = reference_logits(load_reference(tmp_path), IDS)
    assert mean_kl(expected, load(tmp_path, "int8").in_chunks(IDS)) < 0.005


@pytest.mark.parametrize("precision", KL_LIMITS)
def test_experts_that_no_calibration_token_chose_are_quantized_as_well(tmp_path, precision):
    """The calibration's text has no token from 259 on, and only those choose the last experts."""

    def with_rare_experts(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = np.where(np.arange(VOCAB_SIZE) < 259, -1, 1)
        tensors["model.layers.0.block_sparse_moe.gate.weight"][3:, 0] = 5
        return tensors

    save_tiny_model(tmp_path, "mixtral", num_hidden_layers=1, **EXPERTS)
    edit_tensors(tmp_path, with_rare_experts)
    rare = list(range(259, VOCAB_SIZE))
    expected = reference_logits(load_reference(tmp_path), rare)
    assert mean_kl(expected, load(tmp_path, precision).in_chunks(rare)) < KL_LIMITS[precision]


def test_yarn_lengthens_a_model_whose_config_keeps_its_trained_length(tmp_path):
    options = {"max_position_embeddings": 64, "rope_parameters": YARN}
    reference, ids = load_reference(save_tiny_model(tmp_path, "qwen2", **options)), IDS * 3
    prepared = prepare_model(str(tmp_path), "float32")
    assert prepared.graph.max_positions == 256
    logits = Driver(prepared).in_chunks(ids, 50)
    np.testing.assert_allclose(logits, reference_logits(reference, ids), atol=2e-4)


def test_longrope_takes_its_long_factors_only_for_a_longer_sequence_length(tmp_path):
    reference, ids = load_reference(save_variant(tmp_path, "phi3-longrope")), IDS + IDS
    settings = [GenerationSettings(precision="float32", sequence_length=n) for n in (None, 48, 49)]
    default, short, long = (each.prepare(str(tmp_path)) for each in settings)
    assert default == short
    assert settings[0].limits_for(default).window == 48
    assert (long.folder, long.graph.max_positions) == (short.folder, 256)
    assert long.graph.fingerprint != short.graph.fingerprint

    for prepared, tokens in ((short, ids[:48]), (long, ids)):
        logits = Driver(prepared).in_chunks(tokens, 7)
        np.testing.assert_allclose(logits, reference_logits(reference, tokens), atol=2e-4)
        np.testing.assert_array_equal(Driver(prepared).in_chunks(tokens[:20]), logits[:20])


@pytest.mark.parametrize(
    ("variant", "changes", "named"),
    [
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "mish"}, "activation_function='mish'"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "GPT2LMHeadModel"),
        ("qwen2", {"is_causal": False}, "is_causal"),
        ("qwen2", SLIDING_FIRST, "use_sliding_window"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "layer_types='chunked_attention'"),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 0.5}}, "beta_fast"),
        ("qwen3", {"rope_parameters": YARN | {"factor": 0.0}}, "factor=0.0 must"),
        ("qwen3", {"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("qwen3", {"model_type": "jamba"}, "'jamba' .* recurrent layers cannot"),
        ("qwen3", {"model_type": "qwen4", "layer_types": ["conv"]}, "recurrent layers cannot"),
        ("qwen3_next", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim=1"),
        ("qwen3_next", {"linear_key_head_dim": 512}, "linear_key_head_dim=512"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "shar|cache"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "is_causal"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "num_experts_per_tok=7 .* 6"),
        ("mixtral", SLIDING_FIRST, "layer_types"),
        ("granite", {"logits_scaling": 0}, "logits_scaling=0"),
        ("granitemoehybrid-mamba", {"time_step_limit": [0.1, 1.0]}, "time_step_limit"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granitemoehybrid", {"shared_intermediate_size": 0}, "shared_mlp"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.2}}, "rotates 3 of"),
        ("qwen3-biases", {"attention_bias": False}, "k_proj.bias"),
        ("mistral", {"sliding_window": 0}, "sliding_window=0"),
    ],
)
def test_an_option_that_is_not_honoured_is_refused_by_name(tmp_path, variant, changes, named):
    edit_config(save_variant(tmp_path, variant), **changes)
    with pytest.raises(ModelLoadError, match=named):
        prepare_model(str(tmp_path), "float32")


def test_distilgpt2_writes_the_same_greedy_text_as_transformers():
    name = "distilbert/distilgpt2"
    prompts = ["The lighthouse keeper opened the door and", "def fib(n):"]
    with Pipeline.create("text_generation", f"hf:{name}", precision="float32") as pipeline:
        output = pipeline(prompts, max_new_tokens=24, ignore_eos=True)
        tokenizer = pipeline.tokenizer

    reference = load_reference(name)
    for prompt, generation in zip(prompts, output.generations, strict=True):
        ids = reference_greedy(reference, tokenizer.encode(prompt), 24)
        assert generation.text == tokenizer.decode(ids, skip_special_tokens=True)
