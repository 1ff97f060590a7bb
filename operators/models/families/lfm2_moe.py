"""LFM2 with experts, which a sigmoid scores."""

from dataclasses import replace
from typing import Any

from operators.models.families import _options
from operators.models.families.lfm2 import MLP_NAMES, Lfm2
from operators.models.transformer import Experts, Mlp, Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "Lfm2MoeForCausalLM"
PUBLISHED_CODE = "modeling_lfm2_moe.Lfm2MoeForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    config.num_local_experts, config.block_auto_adjust_ff_dim = config.num_experts, False
    return _Lfm2Moe.of(config, checkpoint).read()


class _Lfm2Moe(Lfm2):
    def mlp(self, index: int) -> Mlp | None:
        return super().mlp(index) if index < self.config.num_dense_layers else None

    def experts(self, index: int) -> Experts | None:
        config, prefix = self.config, f"{self.prefix(index)}.feed_forward"
        if index < config.num_dense_layers:
            return None
        bias = None
        if config.use_expert_bias:
            bias = self.checkpoint.tensor(f"{prefix}.expert_bias", config.num_experts)
        read_one = self.expert_reader(prefix, config.moe_intermediate_size, MLP_NAMES)

        def expert(number: int) -> Mlp:
            mlp = read_one(number)
            return replace(mlp, down=mlp.down.scaled_outputs(config.routed_scaling_factor))

        return Experts(
            self.router(f"{prefix}.gate"),
            expert,
            _options.experts_per_token(config),
            config.norm_topk_prob,
            sigmoid_scores=True,
            choice_bias=bias,
        )
