"""The dense Qwen3 models: Llama with a norm on each query and key head."""

from typing import Any

from operators.models.families import _options
from operators.models.families._llama_like import LlamaLike
from operators.models.transformer import Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "Qwen3ForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    bias, windows = config.attention_bias, _options.windows(config)
    return LlamaLike(
        config, checkpoint, qkv_bias=bias, out_bias=bias, head_norm=True, windows=windows
    ).read()
