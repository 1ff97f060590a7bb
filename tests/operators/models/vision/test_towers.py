"""Tiny random models with images, from pixels to logits, against transformers."""

import json
import pickle
import subprocess
import sys
from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
import torch

from operators.generation.settings import GenerationSettings
from operators.kernels.library import supported_isas
from operators.machine.cpus import Threads
from operators.models.model import Segment
from operators.models.prepare import prepare_model
from operators.models.quality import mean_kl
from operators.models.tokenizer import load_tokenizer
from operators.models.vision.encoder import VisionEncoder
from tests.operators.models.test_families import edit_config, edit_tensors, save_variant
from tests.support.adapters import load_adapted_reference, save_adapter
from tests.support.driver import Driver
from tests.support.models import load_reference, reference_logits
from tests.support.vision_models import (
    FAMILIES,
    PLACEHOLDERS,
    embedded_prompt,
    family_of,
    random_image,
    reference_inputs,
    save_tiny_vision_model,
)

IMAGES = [random_image(100, 60), random_image(33, 75, seed=1)]
VARIANTS = {family: {} for family in FAMILIES} | {
    "idefics3-unsplit": {"image_settings": {"do_image_splitting": False, "do_normalize": False}},
    # It has the head size and the patches of the published towers.
    "qwen3_5_moe": {
        "tower": {"hidden_size": 144, "patch_size": 16, "initializer_range": 0.03},
        "image_settings": {"patch_size": 16, "min_pixels": 20_000, "max_pixels": 40_000},
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "gemma4-causal": {
        "tower": {"use_clipped_linears": False, "standardize": False, "num_key_value_heads": 2},
        "use_bidirectional_attention": None,
        "pad_token_id": 5,
    },
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(variant):
        folder = tmp_path_factory.mktemp(variant)
        return save_tiny_vision_model(folder, variant.partition("-")[0], **VARIANTS[variant])

    return save


def text_for(folder):
    image = PLACEHOLDERS[family_of(json.loads((folder / "config.json").read_text())["model_type"])]
    return f"<s>Compare {image} with{image}, and say what differs."


def our_prompt(prepared, threads=1):
    ids = load_tokenizer(prepared.tokenizer_folder).encode(text_for(prepared.source))
    return embedded_prompt(prepared, ids, IMAGES, threads)


def reference_result(folder, model=None):
    inputs = reference_inputs(folder, text_for(folder), IMAGES)
    with torch.no_grad():
        logits = (model or load_reference(folder))(**inputs).logits[0].numpy()
    return inputs["input_ids"][0].tolist(), logits


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_matches_transformers_in_any_chunks(saved, variant):
    prepared = prepare_model(str(folder := saved(variant)), "float32")
    (tokens, images), model = our_prompt(prepared), Driver(prepared)
    ids, expected = reference_result(folder)

    assert tokens == ids
    for size in (1, 7, None):
        np.testing.assert_allclose(model.with_images(tokens, images, size), expected, atol=3e-4)
    text = list(range(3, 40))
    expected = reference_logits(load_reference(folder), text)
    np.testing.assert_allclose(model.in_chunks(text), expected, atol=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_is_close_and_has_the_same_bits_however_it_is_run(saved, monkeypatch, family):
    prepared = prepare_model(str(folder := saved(family)), "int8")
    (tokens, images), model = our_prompt(prepared), Driver(prepared)
    whole = model.with_images(tokens, images)

    assert 0 < prepared.vision.checked_error < 0.004
    assert mean_kl(reference_result(folder)[1], whole) < 0.005
    np.testing.assert_array_equal(model.with_images(tokens, images, 5), whole)
    monkeypatch.setenv("TOKENLOOM_ISA", "portable")
    elsewhere = Driver(prepared, threads=3).with_images(*our_prompt(prepared, threads=3))
    np.testing.assert_array_equal(elsewhere, whole)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cached_prefix_goes_on_in_a_batch_with_only_the_layouts(saved, family):
    prepared = prepare_model(str(saved(family)), "int8")
    (tokens, images), model = our_prompt(prepared), Driver(prepared)
    whole, text = model.with_images(tokens, images), list(range(3, 20))
    (table, other), cut = model.tables(2), images[1].start - 2
    # The ids that stand for embeddings are not read, so a cache may put a digest there.
    first_run = next(images[0].runs())
    named = [2**62 if n in first_run else token for n, token in enumerate(tokens)]
    model.direct.forward([Segment(table, named[:cut], images=images)])

    later = [images[0]._replace(embeddings=None), images[1]]
    table = model.moved(table)
    segments = [Segment(other, text), Segment(table, tokens[cut:-1], images=later)]
    beside, actual = model.direct.forward(segments)
    np.testing.assert_array_equal(beside, model.in_chunks(text)[-1:])
    np.testing.assert_array_equal(actual, whole[-2:-1])
    layouts = [image._replace(embeddings=None) for image in images]
    [decoded] = model.direct.forward([Segment(table, tokens[-1:], images=layouts)])
    np.testing.assert_array_equal(decoded, whole[-1:])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_layer_is_a_turn_that_may_have_other_threads(saved, family):
    prepared, threads, turns = prepare_model(str(saved(family)), "int4"), Threads(2, True), []
    encoder = VisionEncoder(prepared.vision, prepared.folder, threads)
    tile = prepared.vision.processor.tiles(IMAGES[0])[0]

    def turn():
        turns.append([None, 0, 1][len(turns)])
        threads.half = turns[-1]
        return nullcontext()

    np.testing.assert_array_equal(encoder.encode(tile), encoder.encode(tile, turn))
    assert len(turns) == 3  # One for each of two layers, and one for the rest.


def test_a_segment_that_cannot_be_computed_is_an_error(saved, tiny_llama):
    prepared = prepare_model(str(saved("gemma4")), "float32")
    tokens, images = our_prompt(prepared)

    def forward(model, tokens, images):
        model.direct.forward([Segment(model.tables(1)[0], tokens, images=images)])

    with pytest.raises(ValueError, match="ends inside"):
        forward(Driver(prepared), tokens[: images[0].start + 5], images)
    for wrong in (None, images[0].embeddings[:-1]):
        with pytest.raises(ValueError, match="needs embeddings"):
            forward(Driver(prepared), tokens, [images[0]._replace(embeddings=wrong), images[1]])
    with pytest.raises(ValueError, match="does not read images"):
        forward(Driver(prepare_model(str(tiny_llama))), tokens, images)


def test_an_int8_build_is_the_same_on_another_cpu(saved, monkeypatch, tmp_path):
    here = prepare_model(str(saved("qwen3_5")), "int8")
    # The last is the portable path, whose float32 has other bits.
    monkeypatch.setenv("TOKENLOOM_ISA", supported_isas()[-2:][0])
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path))
    assert prepare_model(str(saved("qwen3_5")), "int8").graph.fingerprint == here.graph.fingerprint


def edit_settings(folder, **changes):
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_whatever_changes_an_images_kv_changes_the_fingerprint(tmp_path):
    def fingerprint(most=None):
        return prepare_model(str(tmp_path), "float32").for_image_tokens(most).graph.fingerprint

    save_tiny_vision_model(tmp_path, "qwen3_5")
    seen = [fingerprint(), fingerprint(20)]
    assert fingerprint(100) == seen[0]
    edit_settings(tmp_path, image_mean=[0.1, 0.2, 0.3])
    seen.append(fingerprint())
    name = "model.visual.merger.linear_fc2.bias"
    edit_tensors(tmp_path, lambda tensors: tensors | {name: tensors[name] + 1})
    assert len({*seen, fingerprint()}) == 4


def without_tower(folder):
    edit_tensors(folder, lambda old: {n: t for n, t in old.items() if ".visual." not in n})


def with_a_strange_tensor(folder):
    edit_tensors(folder, lambda old: old | {"model.visual.deep.weight": np.ones(2, np.float32)})


BLIND = {
    "no preprocessor_config.json": lambda folder: (folder / "preprocessor_config.json").unlink(),
    "cannot be read as JSON": lambda folder: (folder / "preprocessor_config.json").write_text("{"),
    "do_resize=False": lambda folder: edit_settings(folder, do_resize=False),
    "patch_size=14": lambda folder: edit_settings(folder, patch_size=14),
    "are not valid": lambda folder: edit_settings(folder, image_std=[0, 0, 0]),
    "image_token_id=9999": lambda folder: edit_config(folder, image_token_id=9999),
    "has no tensor": without_tower,
    "model.visual.deep.weight": with_a_strange_tensor,
}


@pytest.mark.parametrize("problem", BLIND)
def test_a_model_whose_tower_cannot_run_still_reads_text(saved, tmp_path, problem):
    seeing, text = prepare_model(str(saved("qwen3_5")), "float32"), list(range(3, 20))
    BLIND[problem](save_tiny_vision_model(tmp_path, "qwen3_5"))
    blind = prepare_model(str(tmp_path), "float32")

    assert (seeing.why_no_images(), blind.vision) == (None, None)
    assert problem in blind.why_no_images()
    np.testing.assert_array_equal(Driver(blind).in_chunks(text), Driver(seeing).in_chunks(text))


def test_other_models_say_that_they_read_only_text(tmp_path, tiny_llama):
    assert prepare_model(str(tiny_llama)).why_no_images() == "this model reads only text"
    gemma3 = prepare_model(str(save_variant(tmp_path, "gemma3")), "float32")
    assert "'gemma3' reads only text" in gemma3.why_no_images()


def test_an_adapter_of_the_tower_is_merged_or_takes_no_images(saved, tmp_path):
    base = saved("idefics3")
    both = save_adapter(tmp_path / "both", base, target_modules=["q_proj", "v_proj"])
    text = save_adapter(tmp_path / "text", base, target_modules=".*text_model.*q_proj")

    merged = GenerationSettings(precision="float32").prepare(str(both))
    expected = reference_result(base, load_adapted_reference(base, both))[1]
    np.testing.assert_allclose(Driver(merged).with_images(*our_prompt(merged)), expected, atol=3e-4)
    adapters = {"both": str(both), "text": str(text)}
    shared = GenerationSettings(precision="float32", adapters=adapters).prepare(str(base))
    assert "changes the image tower" in shared.why_no_images("both")
    assert shared.why_no_images("text") is shared.why_no_images() is None


def test_towers_are_built_and_run_without_pytorch(saved, monkeypatch, tmp_path):
    program = """
import sys
sys.modules["torch"] = None
from PIL import Image
from operators.machine.cpus import Threads
from operators.models.prepare import prepare_model
from operators.models.vision.encoder import VisionEncoder
for folder in sys.argv[1:]:
    model = prepare_model(folder)
    tile = model.vision.processor.tiles(Image.new("RGB", (90, 40)))[0]
    assert VisionEncoder(model.vision, model.folder, Threads(1)).encode(tile).any()
"""
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path))
    subprocess.run([sys.executable, "-c", program, *map(saved, FAMILIES)], check=True)


def test_a_processor_needs_no_heavy_library(saved):
    vision = prepare_model(str(saved("idefics3")), "float32").vision
    program = """
import pickle, sys
from PIL import Image
processor = pickle.load(sys.stdin.buffer).processor
assert len(processor.tiles(Image.new("RGB", (90, 40)))) == len(processor.layout(90, 40).runs) == 7
assert not {"torch", "onnx", "onnxruntime", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(vision), check=True)
