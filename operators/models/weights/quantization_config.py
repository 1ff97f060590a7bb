"""The quantized forms in which a checkpoint may be published."""

from dataclasses import dataclass
from typing import Any, Literal

from operators.interface.errors import ModelLoadError

_FP8_METHODS = "fp8", "fbgemm_fp8"


@dataclass(frozen=True)
class Quantization:
    form: Literal["fp8", "mxfp4"] | None = None
    block: tuple[int, ...] = ()  # In FP8: how many outputs and inputs share a scale, if not all.


def read_quantization(config: dict[str, Any]) -> Quantization:
    """`config` is the content of config.json."""
    own = config.get("quantization_config")
    match own or (config.get("text_config") or {}).get("quantization_config"):
        # A model that was merged after QLoRA has float weights, but may keep the option.
        case None | {"load_in_4bit": _}:
            return Quantization()
        case {"quant_method": "mxfp4"}:
            return Quantization("mxfp4")
        case {"quant_method": method, **rest} if method in _FP8_METHODS:
            return Quantization("fp8", tuple(rest.get("weight_block_size") or ()))
        case {"quant_method": "modelopt", "quant_algo": "FP8"}:
            return Quantization("fp8")
        case {"quant_method": "compressed-tensors", "format": "float-quantized", **rest} if (
            not rest.get("transform_config")
        ):
            groups = (rest.get("config_groups") or {}).values()
            blocks = ((group.get("weights") or {}).get("block_structure") for group in groups)
            return Quantization("fp8", tuple(next(filter(None, blocks), ())))
        case other:
            raise unsupported_method(
                other.get("quant_method") if isinstance(other, dict) else other
            )


def unsupported_method(method: object) -> ModelLoadError:
    return ModelLoadError(
        f"quantization_config with quant_method={method!r} is not supported, but only FP8 and "
        "MXFP4; give the unquantized checkpoint that this one was made from, and choose a precision"
    )
