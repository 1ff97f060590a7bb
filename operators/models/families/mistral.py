"""Mistral: Llama with a sliding window."""

from typing import Any

from operators.models.families import _options
from operators.models.families._llama_like import LlamaLike
from operators.models.transformer import Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "MistralForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    return LlamaLike(config, checkpoint, windows=_options.windows(config)).read()
