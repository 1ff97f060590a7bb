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
    own = own or (config.get("text_config") or {}).get("quantization_config")
    # A model that was merged after QLoRA has float weights, but may keep the option.
    if not own or "load_in_4bit" in own:
        return Quantization()
    method = own.get("quant_method") if isinstance(own, dict) else own
    if method == "mxfp4":
        return Quantization("mxfp4")
    if method in _FP8_METHODS or (method == "modelopt" and own.get("quant_algo") == "FP8"):
        return Quantization("fp8", tuple(own.get("weight_block_size") or ()))
    # A transform would rotate the activations.
    if method != "compressed-tensors" or own.get("transform_config"):
        raise unsupported_method(method)
    groups = [group.get("weights") or {} for group in (own.get("config_groups") or {}).values()]
    # The format "naive-quantized" may hold floats or integers, and only the groups say which.
    kinds = {(group.get("type"), group.get("num_bits")) for group in groups if group}
    is_naive_fp8 = own.get("format") == "naive-quantized" and kinds == {("float", 8)}
    if own.get("format") != "float-quantized" and not is_naive_fp8:
        raise unsupported_method(method)
    blocks = (group.get("block_structure") for group in groups)
    return Quantization("fp8", tuple(next(filter(None, blocks), ())))


def unsupported_method(method: object) -> ModelLoadError:
    return ModelLoadError(
        f"quantization_config with quant_method={method!r} is not supported, but only FP8 and "
        "MXFP4; give the unquantized checkpoint that this one was made from, and choose a precision"
    )
