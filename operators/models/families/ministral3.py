"""Ministral 3: Mistral with queries that grow beyond the length that it was first trained on."""

from dataclasses import replace
from typing import Any

import numpy as np

from operators.interface.errors import ModelLoadError
from operators.models.families import _options, _rotary
from operators.models.families._llama_like import LlamaLike
from operators.models.transformer import Floats, Mixer, PositionScales, Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "Ministral3ForCausalLM"
_SCALE_OPTIONS = "llama_4_scaling_beta", "original_max_position_embeddings"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    for option in _SCALE_OPTIONS:
        if config.rope_parameters.get(option) is None:
            raise ModelLoadError(f"config option rope_parameters must have {option}")
    return _Ministral3(config, checkpoint, windows=_options.same_windows(config)).read()


class _Ministral3(LlamaLike):
    def mixer(self, index: int, gain: Floats) -> Mixer:
        beta, period = map(self.config.rope_parameters.get, _SCALE_OPTIONS)
        periods = np.arange(_rotary.positions(self.config)[0] // period + 1)
        scales = PositionScales(period, (1 + beta * np.log1p(periods)).astype(np.float32))
        return replace(self.attention(index, gain), position_scales=scales)
