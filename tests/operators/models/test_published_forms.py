"""Checkpoints in FP8 and MXFP4, against transformers on the values that their bits stand for."""

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from operators.interface.errors import ModelLoadError
from operators.models.build.size import Size
from operators.models.prepare import prepare_model
from operators.models.quality import mean_kl
from operators.models.weights.checkpoint import Checkpoint
from operators.models.weights.quantization_config import read_quantization
from tests.operators.models.test_families import IDS, edit_config, load, save_variant
from tests.support.models import load_reference, reference_logits
from tests.support.quantized import to_fp8, to_mxfp4


def naive(kind):
    groups = {"group_0": {"weights": {"num_bits": 8, "strategy": "tensor", "type": kind}}}
    return COMPRESSED | {"format": "naive-quantized", "config_groups": groups}


COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
IN_BLOCKS = {"quant_method": "fp8", "weight_block_size": [24, 40]}
FP8_FORMS = {
    "blocks with cut edges": ("qwen3_5", IN_BLOCKS, (24, 40)),
    "stacked experts": ("gemma4_text-experts", IN_BLOCKS, (24, 40)),
    "one scale, as in Ministral 3": (
        *("mistral3", {"quant_method": "fp8", "weight_block_size": None}, (None, None)),
        *("_scale_inv", "activation_scale"),
    ),
    "a scale for each output": ("qwen3", COMPRESSED, (1, None), "_scale", "input_scale"),
    "naive, with a scale for queries": ("qwen3", naive("float"), (None, None), "_scale", "q_scale"),
    "compressed blocks": (
        "qwen3",
        COMPRESSED | {"config_groups": {"0": {"weights": {"block_structure": [16, 32]}}}},
        *((16, 32), "_scale"),
    ),
}


@pytest.mark.parametrize("form", FP8_FORMS)
def test_fp8_is_read_exactly_and_loses_little_more_in_int8(tmp_path, form):
    variant, *options = FP8_FORMS[form]
    floats = save_variant(tmp_path / "floats", variant)
    original = reference_logits(load_reference(floats), IDS)
    published = to_fp8(floats, tmp_path / "fp8", *options)
    expected = reference_logits(load_reference(floats), IDS)

    np.testing.assert_allclose(load(published, "float32").in_chunks(IDS), expected, atol=2e-4)
    twice_rounded = load(published, "int8").in_chunks(IDS)
    assert mean_kl(expected, twice_rounded) < mean_kl(original, expected) / 3


def test_fp8_without_a_fitting_scale_is_refused(tmp_path):
    folder = to_fp8(save_variant(tmp_path / "a", "qwen3"), tmp_path / "b", IN_BLOCKS, (24, 40))
    edit_config(folder, quantization_config=IN_BLOCKS | {"weight_block_size": [128, 128]})
    with pytest.raises(ModelLoadError, match=r"weight_scale_inv' has shape .* \[128, 128\]"):
        prepare_model(str(folder))
    tensors = load_file(path := folder / "model.safetensors")
    save_file({name: t.clone() for name, t in tensors.items() if "scale" not in name}, path)
    with pytest.raises(ModelLoadError, match="in FP8, but the checkpoint has no scale"):
        prepare_model(str(folder))


def test_compressed_integers_are_refused():
    with pytest.raises(ModelLoadError, match="only FP8 and MXFP4"):
        read_quantization({"quantization_config": naive("int")})


def test_an_fp8_scale_in_bytes_is_a_power_of_two(tmp_path):
    weight = torch.full((2, 2), 3.0).to(torch.float8_e4m3fn)
    exponents = torch.tensor([[125], [128]], dtype=torch.uint8)
    save_file({"weight": weight, "weight_scale_inv": exponents}, tmp_path / "model.safetensors")
    assert Checkpoint(tmp_path).tensor("weight", 2, 2).tolist() == [[0.75, 0.75], [6, 6]]


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """The published folder, and the one with its values in float32."""
    floats = save_variant(tmp_path_factory.mktemp("floats"), "gpt_oss", intermediate_size=320)
    return to_mxfp4(floats, tmp_path_factory.mktemp("mxfp4")), floats


def test_mxfp4_is_read_as_transformers_reads_it(mxfp4):
    stored, floats = (load_file(folder / "model.safetensors") for folder in mxfp4)
    name = "model.layers.0.mlp.experts.down_proj"
    theirs = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
    assert torch.equal(theirs.float(), floats[name])
    expected = reference_logits(load_reference(mxfp4[1]), IDS)
    np.testing.assert_allclose(load(mxfp4[0], "float32").in_chunks(IDS), expected, atol=2e-4)


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.002), ("int4", 0.05)])
def test_mxfp4_experts_keep_their_bits(mxfp4, precision, limit):
    model = load(mxfp4[0], precision)
    whole = model.in_chunks(IDS)
    assert mean_kl(reference_logits(load_reference(mxfp4[1]), IDS), whole) < limit
    np.testing.assert_array_equal(model.in_chunks(IDS, 3), whole)

    path = prepare_model(str(mxfp4[0]), precision).graph_path
    graph = onnx.load(path, load_external_data=False).graph
    inputs = {name for node in graph.node if node.op_type == "Experts" for name in node.input}
    packed = (t for t in graph.initializer if t.name in inputs and t.data_type == t.UINT8)
    assert 8 * sum(np.prod(t.dims) for t in packed) / Size.of(mxfp4[0]).experts == 4.25
