"""Graphs that Optimum and ONNX Runtime GenAI's builder made themselves."""

import shutil

import numpy as np
import onnx
import pytest

from operators.models.onnx.decoders import load_decoder
from operators.models.onnx.facts import Abilities
from operators.models.prepare import prepare_model
from operators.models.quality import mean_kl
from tests.support.exporters import export
from tests.support.models import EOS, load_reference, reference_logits, save_tiny_model
from tests.support.user_graphs import TEXTS, check_logits, check_pipeline

OPTIMUM = {
    "llama": ("llama", "text-generation-with-past"),
    "mistral": ("mistral", "text-generation-with-past"),
    "gpt2": ("gpt2", "text-generation-with-past"),
    "gpt_neox": ("gpt_neox", "text-generation-with-past"),
    "merged": ("gpt2", "merged"),
    "no-cache": ("llama", "text-generation"),
}
GENAI = {
    "llama": ("llama", "fp32"),
    "windowed-cache": ("qwen2", "fp32"),
    "qwen3": ("qwen3", "fp32"),
    "pruned-head": ("llama", "fp32", "prune_lm_head=true"),
    "int4": ("llama", "int4"),
}


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    options = {
        "llama": {},
        "mistral": {"sliding_window": 6},
        "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
        "qwen3": {"head_dim": 16},
        "gpt2": {},
        "gpt_neox": {"num_key_value_heads": 4},
    }
    return {
        family: save_tiny_model(tmp_path_factory.mktemp(family), family, **options[family])
        for family in options
    }


def export_all(exporter, jobs, checkpoints, root):
    export(exporter, [[checkpoints[f], root / name, *rest] for name, (f, *rest) in jobs.items()])
    return root


@pytest.fixture(scope="session")
def optimum(checkpoints, tmp_path_factory):
    return export_all("optimum", OPTIMUM, checkpoints, tmp_path_factory.mktemp("optimum"))


@pytest.fixture(scope="session")
def genai(checkpoints, tmp_path_factory):
    return export_all("genai", GENAI, checkpoints, tmp_path_factory.mktemp("genai"))


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2", "gpt_neox", "merged"])
def test_optimum_matches_transformers(optimum, checkpoints, name):
    prepared, checkpoint = prepare_model(str(optimum / name)), checkpoints[OPTIMUM[name][0]]

    assert (prepared.graph.form, prepared.graph.abilities) == ("onnx-optimum", Abilities())
    assert ("use_cache_branch" in prepared.graph.layout.input_dtypes) == (name == "merged")
    check_logits(prepared, checkpoint)
    check_pipeline(optimum / name, checkpoint)


@pytest.mark.parametrize(
    ("path", "family"), [("no-cache", "llama"), ("merged/decoder_model.onnx", "gpt2")]
)
def test_optimum_without_past_inputs_has_no_cache(optimum, checkpoints, path, family):
    prepared = prepare_model(str(optimum / path))

    assert (prepared.has_cache, prepared.graph.abilities) == (False, Abilities())
    check_logits(prepared, checkpoints[family])


@pytest.mark.parametrize("name", ["llama", "windowed-cache", "qwen3", "pruned-head"])
def test_genai_matches_transformers(genai, checkpoints, name):
    prepared, checkpoint = prepare_model(str(genai / name)), checkpoints[GENAI[name][0]]

    assert prepared.graph.form == "onnx-genai"
    assert prepared.graph.abilities == Abilities(all_logits=name != "pruned-head")
    drops_old_kv = b"sliding_window_cache" in prepared.graph_path.read_bytes()
    assert drops_old_kv == (name == "windowed-cache")
    assert (prepared.graph.max_positions, prepared.end_ids) == (256, [EOS])
    check_logits(prepared, checkpoint)
    check_pipeline(genai / name, checkpoint)


def test_genai_int4_batches_and_stays_near_transformers(genai, checkpoints):
    prepared = prepare_model(str(genai / "int4"))
    model = load_decoder(prepared.graph, threads=1)
    logits = model.extend(model.new_cache(), TEXTS[0], all_logits=True)

    assert prepared.graph.abilities == Abilities()
    assert mean_kl(reference_logits(load_reference(checkpoints["llama"]), TEXTS[0]), logits) < 0.05


def test_a_float16_graph_batches_and_stays_near_transformers(optimum, checkpoints, tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    shutil.copytree(optimum / "gpt2", tmp_path, dirs_exist_ok=True)
    path = tmp_path / "model.onnx"
    onnx.save(convert_float_to_float16(onnx.load(path)), path)
    prepared = prepare_model(str(tmp_path))

    assert prepared.graph.abilities == Abilities()
    assert prepared.graph.layout.kv[0].dtype == "float16"
    check_logits(prepared, checkpoints["gpt2"], atol=0.03)


def test_batch_wide_scales_get_a_warning_and_rows_stay_independent(optimum, tmp_path, caplog):
    from onnxruntime.quantization import quantize_dynamic

    shutil.copytree(optimum / "llama", tmp_path, dirs_exist_ok=True)
    quantize_dynamic(tmp_path / "model.onnx", tmp_path / "model_quantized.onnx")
    prepared = prepare_model(str(tmp_path / "model_quantized.onnx"))
    assert "batch-wide activation scales" in caplog.text
    assert prepared.graph.abilities == Abilities(batches=False)

    model = load_decoder(prepared.graph, threads=1)
    caches = [model.new_cache() for _ in TEXTS]
    for cache, text in zip(caches, (TEXTS[0][:3], TEXTS[0][:3], TEXTS[1]), strict=True):
        model.extend(cache, text)
    np.testing.assert_array_equal(model.step(caches[:1], [9])[0], model.step(caches[1:], [9, 4])[0])
