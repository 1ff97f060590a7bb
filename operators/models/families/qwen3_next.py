"""Qwen3-Next: three in four layers have a gated delta net, and the others gated attention."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from operators.models.families import _options, _rotary
from operators.models.families._llama_like import exponential
from operators.models.families.qwen3_moe import Qwen3Moe
from operators.models.transformer import (
    Floats,
    Heads,
    Linear,
    LinearAttention,
    Mixer,
    Mlp,
    Rotary,
    Transformer,
)
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "Qwen3NextForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    return Qwen3Next.of(config, checkpoint).read()


class Qwen3Next(Qwen3Moe):
    @classmethod
    def of(cls, config: Any, checkpoint: Checkpoint) -> Self:
        _options.require_layer_types(config, "linear_attention", "full_attention")
        _options.require(config, "hidden_act", "silu")
        checkpoint.ignore("mtp.", "model.mtp.")  # These layers only draft tokens.
        config.num_local_experts, bias = config.num_experts, config.attention_bias
        return cls(config, checkpoint, qkv_bias=bias, out_bias=bias, head_norm=True, gain_offset=1)

    def rotary(self, index: int) -> Rotary:
        config = self.config
        return _rotary.read(config, config.rope_parameters, config.head_dim, may_be_partial=True)

    def mixer(self, index: int, gain: Floats) -> Mixer:
        if self.config.layer_types[index] == "linear_attention":
            return self._delta_net(f"{self.prefix(index)}.linear_attn", gain)
        attention = self.attention(index, gain)
        query, gate = _by_head(attention.query, attention.heads.total, *[self.config.head_dim] * 2)
        return replace(attention, query=query, gate=gate)

    def qkv(self, index: int) -> tuple[Linear, Linear | None, Linear | None]:
        """In the query's projection, each head has a query and then a gate."""
        size, kv_size, _ = self.heads(index).qkv_sizes
        query = self.projection(index, "q", 2 * size)
        return query, self.projection(index, "k", kv_size), self.projection(index, "v", kv_size)

    def delta_projections(self, prefix: str, heads: Heads, value_size: int) -> list[Linear]:
        """Those of q, k and v, of the output's gate z, the decay a and the update's rate b."""
        group, linear = heads.total // heads.kv, self.checkpoint.linear
        sizes = heads.size, heads.size, group * value_size, group * value_size
        qkvz = linear(f"{prefix}.in_proj_qkvz", heads.kv * sum(sizes), self.hidden)
        ba = linear(f"{prefix}.in_proj_ba", 2 * heads.total, self.hidden)
        b, a = _by_head(ba, heads.kv, group, group)
        return [*_by_head(qkvz, heads.kv, *sizes), a, b]

    def mlp(self, index: int) -> Mlp | None:
        if self.is_dense(index):
            return super().mlp(index)
        prefix, inner = f"{self.prefix(index)}.mlp", self.config.shared_expert_intermediate_size
        gate = self.checkpoint.linear(f"{prefix}.shared_expert_gate", 1, self.hidden)
        return replace(self.gated_mlp(f"{prefix}.shared_expert", inner), output_gate=gate)

    def _delta_net(self, prefix: str, gain: Floats) -> LinearAttention:
        config, tensor = self.config, self.checkpoint.tensor
        count, size = config.linear_num_value_heads, config.linear_value_head_dim
        heads = Heads(
            count, config.linear_num_key_heads, _options.key_size(config, "linear_key_head_dim")
        )
        channels = 2 * heads.kv * heads.size + count * size
        out = self.checkpoint.linear(f"{prefix}.out_proj", self.hidden, count * size)
        return LinearAttention(
            projections=[
                p.scaled_inputs(gain) for p in self.delta_projections(prefix, heads, size)
            ],
            heads=heads,
            taps=self.taps(f"{prefix}.conv1d", channels, "linear_conv_kernel_dim"),
            bias=None,
            rates=exponential(tensor(f"{prefix}.A_log", count)),
            step_bias=tensor(f"{prefix}.dt_bias", count),
            skip=None,
            epsilon=config.rms_norm_eps,
            out=out.scaled_inputs(np.tile(tensor(f"{prefix}.norm.weight", size), count)),
        )


def _by_head(fused: Linear, heads: int, *sizes: int) -> list[Linear]:
    """The projections of a matrix in which each head has so many outputs of each in turn."""
    rows = np.arange(heads * sum(sizes)).reshape(heads, -1)
    return [fused.outputs(part.ravel()) for part in np.split(rows, np.cumsum(sizes)[:-1], axis=1)]
