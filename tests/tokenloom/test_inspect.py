"""`tokenloom inspect`."""

import json
import sys

import pytest
from safetensors.numpy import load_file

from operators.generation.settings import GenerationSettings
from operators.models.info import WEIGHTS_FILE
from operators.models.multimodal import TOWER_PREFIXES
from tests.operators.models.test_building import LARGER
from tests.operators.models.test_families import edit_config, save_variant
from tests.support.vision_models import FAMILIES, save_tiny_vision_model
from tests.tokenloom.test_cli import run

GEMMA_E2B = {
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}


def inspected(model):
    result = run("inspect", model, "--json")
    facts = json.loads(result.stdout)
    assert result.exit_code == (0 if facts["can_be_served"] else 1)
    return facts


@pytest.mark.parametrize("variant", ["qwen3_5", "gemma4_text", "gpt_oss", "gpt2"])
def test_its_figures_are_those_of_a_real_build(tmp_path, variant):
    facts = inspected(save_variant(tmp_path, variant, initializer_range=0.02, **LARGER))
    for precision in ("int8", "float32"):
        settings, needs = GenerationSettings(precision=precision), facts["needs"][precision]
        built = settings.prepare(str(tmp_path))
        layout, window = built.cache_layout, settings.limits_for(built).window
        assert needs["kv_bytes_per_1000_tokens"] == layout.lasting_page_bytes * 1000 // 16
        assert needs["default_context"] == window
        assert needs["kv_cache_memory"] == settings.limits_for(built).kv_held(window)
        weights = (built.folder / WEIGHTS_FILE).stat().st_size
        assert weights == pytest.approx(needs["graph_bytes"] - 32e6, rel=0.4)


@pytest.mark.parametrize(("family", "tokens"), [*zip(FAMILIES, [90, 100, 70], strict=True)])
def test_it_knows_the_tower_from_the_configs(tmp_path, family, tokens):
    seeing = inspected(save_tiny_vision_model(tmp_path, family))
    tensors = load_file(tmp_path / "model.safetensors")
    weights = sum(t.size for name, t in tensors.items() if name.startswith(TOWER_PREFIXES))
    assert seeing["images"]["tower_weights"] == pytest.approx(weights, rel=0.03)
    assert f"up to {tokens} tokens each" in run("inspect", str(tmp_path)).stdout

    for path in tmp_path.glob("*processor_config.json"):
        path.unlink()
    blind = inspected(tmp_path)
    assert blind["can_be_served"]
    assert "no preprocessor_config.json" in blind["images"]["problem"]
    with_tower, without = (facts["needs"]["float32"]["graph_bytes"] for facts in (seeing, blind))
    assert with_tower - without == 4 * seeing["images"]["tower_weights"]


def test_a_hub_model_is_inspected_without_its_weights(hub, tmp_path):
    hub.publish(folder := save_variant(tmp_path / "model", "qwen3_5"))
    facts = inspected("hf:org/name")
    assert facts["can_be_served"]
    assert facts["download_bytes"] == (folder / "model.safetensors").stat().st_size
    assert "model.safetensors" not in hub.asked("resolve")
    assert "KV for each 1,000 tokens" in run("inspect", "org/name").stdout


def test_the_context_follows_the_machines_memory(tmp_path, monkeypatch):
    def with_memory(size):
        monkeypatch.setattr(sys.modules["tokenloom._cli.inspect"], "available_memory", lambda: size)
        return inspected(tmp_path)

    save_variant(tmp_path, "qwen2")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4_text"} | GEMMA_E2B))
    needs = with_memory(24 * 10**9)["needs"]["int8"]
    # Three full layers have a key and a value of 512, and only they keep every token.
    assert needs["kv_bytes_per_1000_tokens"] == 3 * 2 * 512 * 1000
    assert needs["largest_context"] == 131072
    tight = with_memory(needs["serving_memory_bytes"] + 10**8)["needs"]
    assert 13_000 < tight["int8"]["largest_context"] < 16_000
    assert tight["float32"]["largest_context"] == 0
    assert "even in int4 it needs" in with_memory(10**9)["problem"]


@pytest.mark.parametrize(
    ("changes", "removed", "cause"),
    [
        ({"model_type": "jamba"}, None, "'jamba'"),
        ({"quantization_config": {"quant_method": "awq"}}, None, "quant_method='awq'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, None, "rope_type"),
        ({}, "model.safetensors", "no model.safetensors"),
        ({}, "tokenizer.json", "no tokenizer.json"),
    ],
)
def test_it_says_why_a_model_cannot_be_served(tmp_path, changes, removed, cause):
    edit_config(save_variant(tmp_path, "qwen2"), **changes)
    if removed:
        (tmp_path / removed).unlink()
    assert cause in inspected(tmp_path)["problem"]
    assert "cannot be served: " in run("inspect", tmp_path).stdout


def test_a_file_must_be_a_graph_and_has_the_task_of_its_config(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["BertForTokenClassification"]}')
    (tmp_path / "model.onnx").touch()
    assert inspected(tmp_path / "model.onnx")["task"] == "token_classification"
    assert "is not an .onnx file" in inspected(tmp_path / "config.json")["problem"]


def test_an_adapter_needs_its_weights_and_counts_in_the_download(hub, tiny_llama, tmp_path):
    folder = tmp_path / "adapter"
    folder.mkdir()
    config = {"base_model_name_or_path": str(tiny_llama)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (pickled := folder / "adapter_model.bin").write_bytes(bytes(100))
    assert "no adapter_model.safetensors" in inspected(folder)["problem"]
    pickled.rename(folder / "adapter_model.safetensors")
    hub.publish(folder)
    assert inspected("hf:org/name")["download_bytes"] == 100


def test_an_encoder_gets_its_task_and_no_estimates(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["BertForTokenClassification"]}')
    (tmp_path / "model.safetensors").touch()
    facts = inspected(tmp_path)
    assert (facts["task"], facts["can_be_served"]) == ("token_classification", True)
    assert "needs" not in facts


def test_a_built_encoder_downloads_its_checkpoint_and_not_the_onnx_copy(hub, tmp_path):
    (folder := tmp_path / "encoder" / "onnx").mkdir(parents=True)
    (folder / "model.onnx").write_bytes(bytes(7))
    (folder.parent / "model.safetensors").write_bytes(bytes(100))
    config = {"model_type": "bert", "architectures": ["BertModel"]}
    (folder.parent / "config.json").write_text(json.dumps(config))
    hub.publish(folder.parent)
    facts = inspected("hf:org/name")
    assert (facts["onnx_file"], facts["download_bytes"]) == (None, 100)
    assert facts["precisions"] == ["float32", "int8"]
