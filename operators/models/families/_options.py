"""Config options that several families share. What is not understood is refused."""

from typing import Any

from operators.interface.errors import ModelLoadError
from operators.kernels.layout import MAX_KEY_SIZE
from operators.models.transformer import Activation
from operators.models.weights.checkpoint import Checkpoint

ACTIVATIONS: dict[str, Activation] = {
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
    if name not in ACTIVATIONS:
        raise unsupported(option, name, *ACTIVATIONS)
    return ACTIVATIONS[name]


def table_names(config: Any, checkpoint: Checkpoint, embedding: str, head: str) -> tuple[str, str]:
    """Where to read the embedding and the head. A tied pair is saved under either name, or both."""
    if config.tie_word_embeddings and head not in checkpoint:
        return embedding, embedding
    if config.tie_word_embeddings and embedding not in checkpoint:
        return head, head
    return embedding, head


def windows(config: Any) -> list[int | None]:
    """Each layer's sliding window. Without `layer_types`, all layers have the same."""
    window = config.sliding_window
    if window is not None and window < 1:
        raise ModelLoadError(f"config option sliding_window={window} must be at least 1, or null")
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return [window] * int(config.num_hidden_layers)
    window_of = {"full_attention": None, "sliding_attention": window}
    require_layer_types(config, *window_of)
    if window is None and "sliding_attention" in kinds:
        raise ModelLoadError(
            "config option layer_types has 'sliding_attention', but there is no window; "
            "set sliding_window, and for Qwen also use_sliding_window"
        )
    return [window_of[kind] for kind in kinds]


def same_windows(config: Any) -> list[int | None]:
    """For families in which transformers gives every layer `sliding_window`, whatever its type."""
    each = windows(config)
    if set(each) != {config.sliding_window}:
        raise unsupported("layer_types", config.layer_types, None)
    return each


def positive(config: Any, option: str) -> float:
    value = getattr(config, option)
    if value is None or not value > 0:
        raise ModelLoadError(f"config option {option}={value} must be more than 0")
    return float(value)


def key_size(config: Any, option: str) -> int:
    """The size of a linear attention layer's keys, which the operator limits."""
    size: int = getattr(config, option)
    if not 1 <= size <= MAX_KEY_SIZE:
        raise ModelLoadError(f"config option {option}={size} must be from 1 to {MAX_KEY_SIZE}")
    return size


def experts_per_token(config: Any, option: str = "num_experts_per_tok") -> int:
    chosen, count = getattr(config, option), getattr(config, "num_local_experts", None)
    if not (chosen and count and 1 <= chosen <= count):
        raise ModelLoadError(
            f"config option {option}={chosen} must be from 1 to the number of "
            f"experts, which is {count}"
        )
    return int(chosen)


def require_layer_types(config: Any, *supported: str) -> None:
    for kind in config.layer_types or [None]:
        if kind not in supported:
            raise unsupported("layer_types", kind, *supported)


def require_shared_kv(config: Any) -> None:
    """Each layer that shares KV needs an earlier one of its type, which has its own."""
    count, kinds = config.num_kv_shared_layers, config.layer_types
    if count < 0 or set(kinds[: max(0, len(kinds) - count)]) != set(kinds):
        raise ModelLoadError(
            f"config option num_kv_shared_layers={count} must leave a layer of each type "
            "with KV of its own"
        )
