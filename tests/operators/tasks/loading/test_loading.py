import importlib.util
import shutil
import subprocess
import sys

import onnx
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModel

from operators.models.source import locate
from operators.tasks.loading.detect import task_for_model
from operators.tasks.loading.export import _load
from operators.tasks.loading.model import find_files
from tests.operators.tasks.checkpoints import MINILM, MINILM_ONNX, NER, RESNET, SQUAD, SST2
from tokenloom import InvalidRequestError, ModelLoadError, Pipeline

EXPORTING = "transformers_embedding_extraction"  # This task takes no graph that tokenloom builds.


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(locate(MINILM), tmp_path / "checkpoint")


def test_an_unknown_task_names_the_nearest():
    with pytest.raises(InvalidRequestError, match="did you mean 'sentiment_analysis'"):
        Pipeline.create("sentimental-analysis", SST2)


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(InvalidRequestError, match="needs a model"):
        Pipeline.create("qa")
    with pytest.raises(ModelLoadError, match=r"gone\.onnx' is neither an existing path"):
        Pipeline.create("qa", tmp_path / "gone.onnx")
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(ModelLoadError, match=r"no model\.onnx and no model\.safetensors.*pickle"):
        Pipeline.create("qa", tmp_path)
    (tmp_path / "other.onnx").touch()
    with pytest.raises(ModelLoadError, match=r"set onnx_model_name to one of: other\.onnx"):
        Pipeline.create("qa", tmp_path)


@pytest.mark.parametrize("task", ["embeddings", "text_classification"])
def test_a_truncated_graph_is_named(tmp_path, task):
    whole = find_files(MINILM_ONNX, None).graph.read_bytes()
    (tmp_path / "model.onnx").write_bytes(whole[:100_000])
    with pytest.raises(ModelLoadError, match=r"model\.onnx.*(truncated|parsing failed)"):
        Pipeline.create(task, tmp_path)


@pytest.mark.parametrize("task", ["embeddings", EXPORTING])
def test_a_truncated_checkpoint_is_named(checkpoint, task):
    with (checkpoint / "model.safetensors").open("r+b") as file:
        file.truncate(100_000)
    with pytest.raises(ModelLoadError, match=r"model\.safetensors is missing, cut short"):
        Pipeline.create(task, checkpoint)


def test_a_compiled_models_shards_are_read_without_an_index(checkpoint):
    expected = AutoModel.from_pretrained(checkpoint).state_dict()
    tensors = [*load_file(checkpoint / "model.safetensors").items()]
    (checkpoint / "model.safetensors").unlink()
    for n in (0, 1):
        shard = {f"_orig_mod.{name}": tensor for name, tensor in tensors[n::2]}
        save_file(shard, checkpoint / f"model-0000{n + 1}-of-00002.safetensors")
    torch.testing.assert_close(_load(checkpoint, "").state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("task", "model", "message"),
    [
        ("text_classification", NER, "use the task 'token_classification'"),
        ("text_classification", MINILM, "not trained for this task.*classifier"),
        ("text_classification", MINILM_ONNX, "needs an output logits"),
        ("image_classification", MINILM_ONNX, "an image model takes one array"),
    ],
)
def test_a_model_for_another_task_is_refused(task, model, message):
    with pytest.raises(ModelLoadError, match=message):
        Pipeline.create(task, model)


def test_without_the_extra_the_error_gives_the_command(checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert importlib.util.find_spec("onnxscript") is None
    with pytest.raises(ModelLoadError, match=r"pip install '\.\[export\]'"):
        Pipeline.create(EXPORTING, checkpoint)


def test_a_second_start_imports_no_large_library():
    Pipeline.create("embeddings", MINILM).close()
    script = f"""
import sys, tokenloom
assert len(tokenloom.Pipeline.create("embeddings", "{MINILM}")("a").embeddings[0]) == 384
print({{"ray", "torch", "transformers"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (SST2, "text_classification"),
        (SQUAD, "question_answering"),
        (NER, "token_classification"),
        (RESNET, "image_classification"),
        (MINILM, "embeddings"),
        (MINILM_ONNX, "embeddings"),
    ],
)
def test_the_task_follows_from_the_config(model, task):
    assert task_for_model(model) == task


def test_a_language_model_generates(tiny_llama):
    assert task_for_model(str(tiny_llama)) == "text_generation"


@pytest.mark.parametrize(
    ("signature", "task"),
    [
        ("(int64[b, s] input_ids) => (float[b, s, 50257] logits)", "text_generation"),
        ("(float[b, 2, s, 8] past_0) => (float[b, s, v] logits)", "text_generation"),
        ("(int64[b, s] input_ids) => (float[b, s, 9] logits)", "token_classification"),
        ("(int64[b, s] input_ids) => (float[b, 2] logits)", "text_classification"),
        ("(int64[b, s] input_ids) => (float[b, s] start_logits)", "question_answering"),
        ("(float[1, 3, 224, 224] input) => (float[1, 10] output)", "image_classification"),
    ],
)
def test_without_a_config_the_task_follows_from_the_graph(tmp_path, signature, task):
    onnx.save(onnx.parser.parse_model(f"<ir_version: 8> g {signature} {{}}"), tmp_path / "a.onnx")
    assert task_for_model(str(tmp_path / "a.onnx")) == task


def test_a_gemma_3_checkpoint_with_its_vision_part_generates_text(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["Gemma3ForConditionalGeneration"]}')
    assert task_for_model(str(tmp_path)) == "text_generation"


def test_an_unknown_architecture_asks_for_the_task(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["DetrForObjectDetection"]}')
    with pytest.raises(ModelLoadError, match="DetrForObjectDetection; name the task"):
        task_for_model(str(tmp_path))
