"""Mistral: Llama with a sliding window."""

from typing import Any

from operators.models.checkpoint import Checkpoint
from operators.models.families import _llama_like, _options
from operators.models.transformer import Transformer

ARCHITECTURE = "MistralForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    return _llama_like.read(config, checkpoint, windows=_options.windows(config))
