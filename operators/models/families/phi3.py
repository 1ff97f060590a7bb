"""Phi-3 to Phi-4-mini: Llama with fused matrices, and a rotary embedding on part of each head."""

from typing import Any

from operators.models.families import _options, _rotary
from operators.models.families._llama_like import LlamaLike
from operators.models.transformer import Linear, Mlp, Rotary, Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "Phi3ForCausalLM"
PUBLISHED_CODE = "modeling_phi3.Phi3ForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    return _Phi3(config, checkpoint, windows=_options.same_windows(config)).read()


class _Phi3(LlamaLike):
    def rotary(self, index: int) -> Rotary:
        config, size = self.config, self.heads(index).size
        return _rotary.read(config, config.rope_parameters, size, may_be_partial=True)

    def qkv(self, index: int) -> tuple[Linear, Linear, Linear]:
        name, sizes = f"{self.prefix(index)}.self_attn.qkv_proj", self.heads(index).qkv_sizes
        query, key, value = self.checkpoint.linear(name, sum(sizes), self.hidden).split(*sizes)
        return query, key, value

    def mlp(self, index: int) -> Mlp:
        prefix, inner = f"{self.prefix(index)}.mlp", self.config.intermediate_size
        return self.fused_mlp(f"{prefix}.gate_up_proj", f"{prefix}.down_proj", inner)
