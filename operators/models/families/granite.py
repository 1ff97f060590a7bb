"""The dense Granite 3 models: Llama with four multipliers."""

from typing import Any

from operators.models.families import _options
from operators.models.families._llama_like import LlamaLike
from operators.models.transformer import Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "GraniteForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    return LlamaLike(config, checkpoint, mlp_bias=config.mlp_bias, **options(config)).read()


def options(config: Any) -> dict[str, Any]:
    """Those that all Granite families have."""
    return {
        "qkv_bias": config.attention_bias,
        "out_bias": config.attention_bias,
        "attention_scale": _options.positive(config, "attention_multiplier"),
        "embedding_multiplier": _options.positive(config, "embedding_multiplier"),
        "residual_multiplier": _options.positive(config, "residual_multiplier"),
        "logits_divisor": _options.positive(config, "logits_scaling"),
    }
