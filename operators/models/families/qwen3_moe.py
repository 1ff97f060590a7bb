"""Qwen3 with experts, in all layers or in some."""

from typing import Any

from operators.models.families import _options
from operators.models.families._llama_like import LlamaLike
from operators.models.transformer import Experts, Mlp, Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "Qwen3MoeForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    bias, windows = config.attention_bias, _options.same_windows(config)
    return Qwen3Moe(
        config, checkpoint, qkv_bias=bias, out_bias=bias, head_norm=True, windows=windows
    ).read()


class Qwen3Moe(LlamaLike):
    def mlp(self, index: int) -> Mlp | None:
        return super().mlp(index) if self.is_dense(index) else None

    def experts(self, index: int) -> Experts | None:
        if self.is_dense(index):
            return None
        config, prefix = self.config, f"{self.prefix(index)}.mlp"
        expert = self.expert_reader(prefix, config.moe_intermediate_size)
        per_token = _options.experts_per_token(config)
        return Experts(self.router(f"{prefix}.gate"), expert, per_token, config.norm_topk_prob)

    def is_dense(self, index: int) -> bool:
        config = self.config
        is_skipped = (index + 1) % _options.positive(config, "decoder_sparse_step") != 0
        return is_skipped or index in config.mlp_only_layers or not config.num_local_experts
