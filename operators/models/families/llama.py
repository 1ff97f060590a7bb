"""Llama 1 to 3, TinyLlama and SmolLM2."""

from typing import Any

from operators.models.families._llama_like import LlamaLike
from operators.models.transformer import Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "LlamaForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    bias = config.attention_bias
    return LlamaLike(
        config, checkpoint, qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias
    ).read()
