"""Saves a checkpoint that has a published model's shape and tensor names, and random weights.

It gets SmolLM2's tokenizer. Its text is nonsense, but its speed and its memory are the real ones.
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from benchmarks.common import DEFAULT_MODEL
from operators.models.source import locate
from operators.models.tokenizer import load_tokenizer


def sizes(layers: int, hidden: int, inner: int, heads: int, kv_heads: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


# What these leave out has the default of transformers' config class.
SHAPES = {
    "llama-3-8b": sizes(32, 4096, 14336, 32, 8)
    | {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 8192},
    "qwen3.5-0.8b": sizes(24, 1024, 3584, 8, 2)
    | {"model_type": "qwen3_5_text", "linear_num_value_heads": 16, "tie_word_embeddings": True}
    | {"rope_parameters": {"rope_theta": 1e7, "mrope_section": [11, 11, 10]}},
    "gemma-4-e2b": sizes(35, 1536, 6144, 8, 1)
    | {"model_type": "gemma4_text", "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
    | {"final_logit_softcapping": 30.0, "global_head_dim": 512},
    "gpt-oss-20b": sizes(24, 2880, 2880, 64, 8)
    | {"model_type": "gpt_oss", "num_local_experts": 32}
    | {"quantization_config": {"quant_method": "mxfp4"}},
}
_RNG = np.random.default_rng(0)


def save_shape(name: str, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer, options = load_tokenizer(locate(DEFAULT_MODEL)), SHAPES[name]
    options = options | {f"{n}_token_id": tokenizer.eos_token_id for n in ("eos", "pad")}
    with torch.device("meta"):
        plain = {key: value for key, value in options.items() if key != "quantization_config"}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**plain))
    is_tied, shards = model.config.tie_word_embeddings, defaultdict(dict)
    for tensor, value in model.state_dict().items():
        if not (is_tied and tensor == "lm_head.weight"):
            layer = re.match(r".*?\.\d+\.", tensor)
            shards[layer[0] if layer else tensor][tensor] = tuple(value.shape)
    tokenizer.save_pretrained(folder)
    weight_map = {}
    for number, shapes in enumerate(shards.values(), 1):
        tensors, file = {}, f"model-{number:05}-of-{len(shards):05}.safetensors"
        for tensor, shape in shapes.items():
            if "quantization_config" in options and len(shape) == 3:
                tensors |= _mxfp4(tensor, *shape)
            else:
                tensors[tensor] = _values(tensor, shape, options["model_type"], is_tied)
        save_file(tensors, folder / file)
        weight_map |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    # Other programs do not know transformers' defaults, so all options are written out.
    config = model.config.to_dict() | options | {"architectures": [type(model).__name__]}
    config["rope_parameters"] = model.config.rope_parameters
    (folder / "config.json").write_text(json.dumps(config))


def _values(name: str, shape: tuple[int, ...], family: str, is_tied: bool) -> np.ndarray:
    if name.endswith(("A_log", "dt_bias")):  # The decays go from almost 1 to almost 0.
        return np.linspace(-5, 2, shape[0], dtype=np.float32)
    # A branch adds little to the residual stream. A deep random model is otherwise chaotic, and
    # would fail the build's check.
    if "norm" in name or name.endswith("layer_scalar"):
        gain = 0.0 if family == "qwen3_5_text" and "linear_attn" not in name else 1.0
        if family == "gemma4_text" and re.search("k_norm|post_", name):
            gain = 0.06
        return np.full(shape, gain, bfloat16)
    spread = 0.3 if "conv" in name else 1 if "embed_tokens" in name and not is_tied else 0.02
    if re.search("(o|out|down)_proj", name):
        spread = 0.0005 if is_tied else 0.004
    # Each weight is one of these, which is quicker than drawing billions of normal numbers.
    values = _RNG.normal(0, spread, 2**16).astype(bfloat16)
    return values[_RNG.integers(len(values), size=shape, dtype=np.uint16)]


def _mxfp4(name: str, experts: int, inputs: int, outputs: int) -> dict[str, np.ndarray]:
    shape, exponent = (experts, outputs, inputs // 32), 127 - (9 if "down" in name else 7)
    blocks = _RNG.integers(2**64, size=(*shape, 2), dtype=np.uint64).view(np.uint8)
    scales = _RNG.integers(exponent - 1, exponent + 1, size=shape, dtype=np.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    save_shape(args.shape, args.folder)
