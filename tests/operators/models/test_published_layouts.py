"""The file names, tensor names and options of real checkpoints, on tiny models."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from operators.interface.errors import ModelLoadError
from operators.models.info import TOKENIZER_FOLDER
from operators.models.tokenizer import saved_templates
from tests.operators.models.test_families import edit_config, edit_tensors, save_variant
from tests.operators.models.test_other_tools import prepare, renamed, write_index

LFM2_CODE = {
    "AutoConfig": "configuration_lfm2_moe.Lfm2MoeConfig",
    "AutoModelForCausalLM": "modeling_lfm2_moe.Lfm2MoeForCausalLM",
}


def with_single_experts(tensors):
    """As in RedHatAI/gemma-4-26B-A4B-it-FP8-Dynamic."""
    for name in [name for name in tensors if ".experts." in name]:
        prefix, _, stacked = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" else [stacked]
        for number, matrix in enumerate(tensors.pop(name)):
            for part, weight in zip(parts, np.split(matrix, len(parts)), strict=True):
                tensors[f"{prefix}.{number}.{part}.weight"] = weight
    return tensors


def nested_too_deep(name):
    name = name.replace("language_model.", "language_model." * 3)
    return name.replace("model.visual.", "model.language_model.visual.")


def with_the_outer_type_inside(folder):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text | {"model_type": "qwen3_5"})


SAME_MODEL = {
    "published code": ("lfm2_moe", lambda folder: edit_config(folder, auto_map=LFM2_CODE)),
    "single experts": ("gemma4_text-experts", lambda f: edit_tensors(f, with_single_experts)),
    "nested too deep": ("qwen3_5", renamed(nested_too_deep)),
    "outer type inside": ("qwen3_5", with_the_outer_type_inside),
    "outer architecture": (
        "qwen3_5_text",
        lambda folder: edit_config(folder, architectures=["Qwen3_5ForConditionalGeneration"]),
    ),
}


@pytest.mark.parametrize("case", SAME_MODEL)
def test_it_gives_the_graph_of_the_form_that_transformers_saves(tmp_path, case):
    variant, change = SAME_MODEL[case]
    expected = prepare(save_variant(tmp_path, variant)).graph.fingerprint
    change(tmp_path)
    assert prepare(tmp_path).graph.fingerprint == expected


def test_shards_of_any_name_are_downloaded_and_no_other_weights(hub, tmp_path):
    """Qwen3.6's FP8 checkpoints have a file for each layer."""
    folder = save_variant(tmp_path / "model", "qwen2")
    expected = prepare(folder).graph.fingerprint
    tensors = load_file(single := folder / "model.safetensors")
    stems = {n: f"layers-{n.split('.')[2]}" if ".layers." in n else "outside" for n in tensors}
    for stem in set(stems.values()):
        own = {name: tensors[name] for name in stems if stems[name] == stem}
        save_file(own, folder / f"{stem}.safetensors")
    write_index(folder, {name: f"{stem}.safetensors" for name, stem in stems.items()})
    single.rename(folder / "consolidated.safetensors")
    hub.publish(folder)
    assert prepare("hf:org/name").graph.fingerprint == expected
    assert "consolidated.safetensors" not in hub.asked("resolve")

    (folder / "layers-1.safetensors").unlink()
    with pytest.raises(ModelLoadError, match=r"missing layers-1\.safetensors"):
        prepare(folder)


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_the_processors_template_serves_if_the_tokenizer_has_none(tmp_path, name):
    def template():
        return saved_templates(prepare(tmp_path).folder / TOKENIZER_FOLDER).get("default")

    save_variant(tmp_path, "mistral3")
    assert template() is None
    (tmp_path / name).write_text(json.dumps({"chat_template": "processor {{ messages }}"}))
    assert template() == "processor {{ messages }}"
    (tmp_path / "chat_template.jinja").write_text("own {{ messages }}")
    assert template() == "own {{ messages }}"
