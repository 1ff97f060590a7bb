"""Phi-3 to Phi-4-mini: Llama with fused matrices, and a rotary embedding on part of each head."""

from typing import Any

from operators.models.checkpoint import Checkpoint
from operators.models.families import _options, _rotary
from operators.models.families._llama_like import LlamaLike
from operators.models.transformer import Linear, Mlp, Rotary, Transformer

ARCHITECTURE = "Phi3ForCausalLM"
PUBLISHED_CODE = "modeling_phi3.Phi3ForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    return _Phi3(config, checkpoint, windows=_options.same_windows(config)).read()


class _Phi3(LlamaLike):
    def rotary(self, index: int) -> Rotary:
        config = self.config
        return _rotary.read(config, config.rope_parameters, self.head_size, may_be_partial=True)

    def qkv(self, index: int) -> list[Linear]:
        name, sizes = f"{self.prefix(index)}.self_attn.qkv_proj", self.qkv_sizes
        return self.checkpoint.linear(name, sum(sizes), self.hidden).split(*sizes)

    def mlp(self, index: int) -> Mlp:
        prefix, inner = f"{self.prefix(index)}.mlp", self.config.intermediate_size
        return self.fused_mlp(f"{prefix}.gate_up_proj", f"{prefix}.down_proj", inner)
