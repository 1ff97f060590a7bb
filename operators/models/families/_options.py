"""Config options that several families share. What is not understood is refused."""

from typing import Any

import numpy as np

from operators.errors import ModelLoadError
from operators.models.checkpoint import Checkpoint
from operators.models.transformer import Activation, Floats

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def unsupported(option: str, value: object, *supported: object) -> ModelLoadError:
    return ModelLoadError(
        f"config option {option}={value!r} is not supported; "
        f"supported: {', '.join(map(repr, supported))}"
    )


def require(config: Any, option: str, supported: object) -> None:
    value = getattr(config, option, None)
    if value is not None and value != supported:
        raise unsupported(option, value, supported)


def activation(config: Any, option: str) -> Activation:
    name = getattr(config, option)
    if name not in _ACTIVATIONS:
        raise unsupported(option, name, *_ACTIVATIONS)
    return _ACTIVATIONS[name]


def head_name(config: Any, checkpoint: Checkpoint, embedding_name: str) -> str:
    is_tied = config.tie_word_embeddings and "lm_head.weight" not in checkpoint
    return embedding_name if is_tied else "lm_head.weight"


def windows(config: Any) -> list[int | None]:
    """Each layer's sliding window. Without `layer_types`, all layers have the same."""
    window = config.sliding_window
    if window is not None and window < 1:
        raise ModelLoadError(f"config option sliding_window={window} must be at least 1, or null")
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return [window] * int(config.num_hidden_layers)
    window_of = {"full_attention": None, "sliding_attention": window}
    for kind in kinds:
        if kind not in window_of:
            raise unsupported("layer_types", kind, *window_of)
    if window is None and "sliding_attention" in kinds:
        raise ModelLoadError(
            "config option layer_types has 'sliding_attention', but there is no window; "
            "set sliding_window, and for Qwen also use_sliding_window"
        )
    return [window_of[kind] for kind in kinds]


def rope_frequencies(config: Any, head_size: int) -> Floats:
    require(config, "rope_interleaved", False)
    rope = config.rope_parameters
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise unsupported("partial_rotary_factor", rope["partial_rotary_factor"], 1.0)
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    match rope["rope_type"]:
        case "default":
            pass
        case "linear":
            frequencies /= rope["factor"]
        case "llama3":
            # Waves that fit often in the trained context are kept, long ones are slowed by
            # `factor`, and those between are blended.
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
            bounds = [rope["low_freq_factor"], rope["high_freq_factor"]]
            frequencies *= np.interp(turns, bounds, [1 / rope["factor"], 1])
        case other:
            raise unsupported("rope_scaling.rope_type", other, "default", "linear", "llama3")
    return np.asarray(frequencies, np.float32)
