"""Qwen1.5, Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from typing import Any

from operators.models.families import _options
from operators.models.families._llama_like import LlamaLike
from operators.models.transformer import Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "Qwen2ForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    return LlamaLike(config, checkpoint, qkv_bias=True, windows=_options.windows(config)).read()
