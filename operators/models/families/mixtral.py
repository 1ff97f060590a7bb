"""Mixtral: Mistral with experts."""

from typing import Any

from operators.models.families import _options
from operators.models.families._llama_like import LlamaLike
from operators.models.transformer import Experts, Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "MixtralForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    return _Mixtral(config, checkpoint, windows=_options.same_windows(config)).read()


class _Mixtral(LlamaLike):
    def mlp(self, index: int) -> None:
        return None

    def experts(self, index: int) -> Experts:
        prefix, inner = f"{self.prefix(index)}.block_sparse_moe", self.config.intermediate_size
        per_token = _options.experts_per_token(self.config)
        if stacked := self.stacked_experts(f"{self.prefix(index)}.mlp", inner):
            return Experts(self.router(f"{self.prefix(index)}.mlp.gate"), stacked, per_token)
        expert = self.expert_reader(prefix, inner, ("w1", "w3", "w2"))
        return Experts(self.router(f"{prefix}.gate"), expert, per_token)
