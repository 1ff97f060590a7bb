"""SmolLM3: Llama with some layers that have no rotary embedding."""

from typing import Any

from operators.interface.errors import ModelLoadError
from operators.models.families import _options
from operators.models.families._llama_like import LlamaLike
from operators.models.transformer import Rotary, Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "SmolLM3ForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    if len(config.no_rope_layers) < config.num_hidden_layers:
        raise ModelLoadError(
            f"config option no_rope_layers must have {config.num_hidden_layers} entries, "
            "one for each layer"
        )
    bias, windows = config.attention_bias, _options.windows(config)
    return _SmolLm3(
        config, checkpoint, qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias, windows=windows
    ).read()


class _SmolLm3(LlamaLike):
    def rotary(self, index: int) -> Rotary | None:
        # Despite the name, a 1 marks a layer that has it.
        return super().rotary(index) if self.config.no_rope_layers[index] else None
