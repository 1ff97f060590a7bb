"""Saves a checkpoint again in the quantized forms in which models are published."""

import json

import torch
from safetensors.torch import load_file, save_file

_MXFP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _rewrite(folder, target, change, quantization_config):
    """`change` gives a tensor's stored parts and the values that they stand for, or None.

    `folder` gets those values in float32, as the reference, and `target` the stored parts.
    """
    tensors, stored = load_file(path := folder / "model.safetensors"), {}
    for name, tensor in tensors.items():
        parts, tensors[name] = change(name, tensor.float()) or ({name: tensor}, tensor)
        stored |= parts
    target.mkdir(exist_ok=True)
    for file in folder.glob("*.j*"):
        (target / file.name).write_bytes(file.read_bytes())
    save_file({name: t.contiguous() for name, t in stored.items()}, target / path.name)
    save_file({name: t.contiguous() for name, t in tensors.items()}, path, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization_config
    (target / "config.json").write_text(json.dumps(config))
    return target


def to_fp8(folder, target, config, block, suffix="_scale_inv", extra=None):
    """`block` is the outputs and inputs that share a scale, where None is all of them."""

    def change(name, weight):
        if ".layers." not in name or "_proj" not in name or weight.ndim < 2:
            return None
        rows, columns = (
            size or whole for size, whole in zip(block, weight.shape[-2:], strict=True)
        )
        peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)
        scales = (peaks[0] / 448).to(torch.bfloat16)
        each = scales.float().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        each = each[..., : weight.shape[-2], : weight.shape[-1]]
        levels = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        parts = {name: levels, name + suffix: scales.squeeze() if not any(block) else scales}
        parts |= {name.replace("weight", extra): torch.ones(())} if extra else {}
        return parts, levels.float() * each

    return _rewrite(folder, target, change, config)


def to_mxfp4(folder, target):
    """For gpt-oss, whose experts are [experts, inputs, outputs] before they are quantized."""

    def change(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        blocks = weight.mT.unflatten(-1, (-1, 32))
        exponents = blocks.abs().amax(-1, keepdim=True).log2().floor() - 2
        codes = (blocks[..., None] / 2 ** exponents[..., None] - _MXFP4_VALUES).abs().argmin(-1)
        parts = {
            f"{name}_blocks": (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8),
            f"{name}_scales": (exponents[..., 0] + 127).to(torch.uint8),
        }
        return parts, (_MXFP4_VALUES[codes] * 2**exponents).flatten(-2).mT

    return _rewrite(folder, target, change, {"quant_method": "mxfp4"})
