"""Each family's built graph against transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from operators.errors import ModelLoadError
from operators.models.prepare import prepare_model
from operators.models.quality import mean_kl
from scheduler.pages import PageTable
from tests.support.driver import Driver
from tests.support.models import load_reference, reference_greedy, reference_logits, save_tiny_model
from tokenloom import Pipeline

IDS = np.random.default_rng(0).integers(3, 259, 40).tolist()
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5}
SLIDING_FIRST = {"layer_types": ["sliding_attention", "full_attention"]}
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
    "mistral": {"sliding_window": None},
    "mistral-window": {"sliding_window": 7},
    "mistral-window-of-two": {"sliding_window": 2},
    "mistral-layer-types": SLIDING_FIRST | {"sliding_window": 7, "head_dim": 16},
    "mistral-scaled-rope": {
        "head_dim": 24,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6},
    },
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


def save_variant(folder, variant):
    return save_tiny_model(folder, variant.partition("-")[0], **VARIANTS[variant])


def load(folder, precision):
    return Driver(prepare_model(str(folder), precision))


def logits_in_a_batch(model, lengths, steps):
    """[rows, steps, vocabulary], for rows that start at different places in IDS."""
    tables = [PageTable() for _ in lengths]
    model.forward(tables, [IDS[:length] for length in lengths])
    logits = [model.forward(tables, [[IDS[t.length]] for t in tables]) for _ in range(steps)]
    return np.concatenate(logits, axis=1)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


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

    table = PageTable()
    greedy = [int(model.forward([table], [IDS[:10]])[0][-1].argmax())]
    while len(greedy) < 20:
        greedy.append(int(model.forward([table], [greedy[-1:]])[0].argmax()))
    assert greedy == reference_greedy(reference, IDS[:10], 20)


@pytest.mark.parametrize(
    "variant",
    [
        "qwen2",
        "qwen2-window-in-last-layer",
        "qwen3",
        "qwen3-padded-heads",
        "mistral-window",
        "gpt2",
        "gpt2-odd-heads",
    ],
)
def test_int8_is_close_and_the_same_however_it_is_run(tmp_path, variant):
    expected = reference_logits(load_reference(save_variant(tmp_path, variant)), IDS)
    model = load(tmp_path, "int8")

    whole = model.in_chunks(IDS, len(IDS))
    assert mean_kl(expected, whole) < 0.005
    for size in (1, 3, 16):
        np.testing.assert_array_equal(model.in_chunks(IDS, size), whole)
    lengths = [30, 1, 12]
    for length, row in zip(lengths, logits_in_a_batch(model, lengths, 10), strict=True):
        np.testing.assert_array_equal(row, whole[length : length + 10])


def test_gpt2_as_first_published_has_bare_names_and_mask_buffers(tmp_path):
    expected = reference_logits(load_reference(save_variant(tmp_path, "gpt2")), IDS)
    path = tmp_path / "model.safetensors"
    tensors = {name.removeprefix("transformer."): t for name, t in load_file(path).items()}
    save_file(tensors | {"h.0.attn.bias": np.tri(256, dtype=np.float32)}, path)

    logits = load(tmp_path, "float32").in_chunks(IDS)
    np.testing.assert_allclose(logits, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("variant", "changes", "named"),
    [
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "mish"}, "activation_function='mish'"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "GPT2LMHeadModel"),
        ("qwen2", {"is_causal": False}, "is_causal"),
        ("qwen2", SLIDING_FIRST, "use_sliding_window"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "layer_types='chunked_attention'"),
        (
            "qwen3",
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6}},
            "rope_type='yarn'",
        ),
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
