"""Granite 3 with experts. One tensor holds a matrix of each expert."""

from typing import Any

from operators.models.families import _options, granite
from operators.models.families._llama_like import LlamaLike
from operators.models.transformer import Experts, Mlp, Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "GraniteMoeForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    return GraniteMoe(config, checkpoint, **granite.options(config)).read()


class GraniteMoe(LlamaLike):
    def mlp(self, index: int) -> Mlp | None:
        return None

    def experts(self, index: int) -> Experts | None:
        config, prefix = self.config, f"{self.prefix(index)}.block_sparse_moe"
        per_token = _options.experts_per_token(config)
        if stacked := self.stacked_experts(prefix, config.intermediate_size):
            return Experts(self.router(f"{prefix}.router"), stacked, per_token)

        def expert(number: int) -> Mlp:
            names = f"{prefix}.input_linear", f"{prefix}.output_linear"
            return self.fused_mlp(
                *names, config.intermediate_size, (number, config.num_local_experts)
            )

        return Experts(self.router(f"{prefix}.router.layer"), expert, per_token)
