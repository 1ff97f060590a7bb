"""Qwen3.5 and 3.6 with experts."""

from typing import Any

from operators.models.families.qwen3_5_text import Qwen35
from operators.models.transformer import Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "Qwen3_5MoeForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    config.norm_topk_prob = True
    return Qwen35.of(config, checkpoint).read()
