"""Granite 4. A layer has attention or Mamba-2, and then a shared MLP, experts, or both."""

import math
from typing import Any

import numpy as np

from operators.models.families import _options, granite
from operators.models.families._llama_like import exponential
from operators.models.families.granitemoe import GraniteMoe
from operators.models.transformer import (
    Experts,
    Floats,
    Heads,
    LinearAttention,
    Mixer,
    Mlp,
    Rotary,
    Transformer,
)
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "GraniteMoeHybridForCausalLM"
_MAMBA_TYPES = "mamba", "linear_attention"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    _options.require_layer_types(config, "attention", "full_attention", *_MAMBA_TYPES)
    if (kind := config.position_embedding_type) not in ("rope", "nope", None):
        raise _options.unsupported("position_embedding_type", kind, "rope", "nope")
    return _GraniteMoeHybrid(config, checkpoint, **granite.options(config)).read()


class _GraniteMoeHybrid(GraniteMoe):
    def rotary(self, index: int) -> Rotary | None:
        return super().rotary(index) if self.config.position_embedding_type == "rope" else None

    def mixer(self, index: int, gain: Floats) -> Mixer:
        if self.config.layer_types[index] in _MAMBA_TYPES:
            return self._mamba(f"{self.prefix(index)}.mamba", gain)
        return self.attention(index, gain)

    def mlp(self, index: int) -> Mlp | None:
        prefix, inner = f"{self.prefix(index)}.shared_mlp", self.config.shared_intermediate_size
        if not inner:
            return None
        return self.fused_mlp(f"{prefix}.input_linear", f"{prefix}.output_linear", inner)

    def experts(self, index: int) -> Experts | None:
        return super().experts(index) if self.config.num_local_experts else None

    def _mamba(self, prefix: str, gain: Floats) -> LinearAttention:
        """Mamba's C, B and x are the query, the key and the value."""
        config, tensor, linear = self.config, self.checkpoint.tensor, self.checkpoint.linear
        _options.require(config, "hidden_act", "silu")
        _options.require(config, "time_step_limit", (0, math.inf))
        heads = Heads(
            config.mamba_n_heads, config.mamba_n_groups, _options.key_size(config, "mamba_d_state")
        )
        count, keys, inner = heads.total, heads.kv * heads.size, heads.total * config.mamba_d_head
        sizes, has_bias = (inner, inner, keys, keys, count), config.mamba_proj_bias
        fused = linear(f"{prefix}.in_proj", sum(sizes), self.hidden, bias=has_bias)
        z, x, b, c, step = fused.scaled_inputs(gain).split(*sizes)
        out = linear(f"{prefix}.out_proj", self.hidden, inner, bias=has_bias)
        out = out.scaled_inputs(self.gain(f"{prefix}.norm", inner))

        def reordered(channels: Floats) -> Floats:
            return np.concatenate(np.split(channels, [inner, inner + keys], axis=-1)[::-1], axis=-1)

        convolution, channels, bias = f"{prefix}.conv1d", inner + 2 * keys, None
        if config.mamba_conv_bias:
            bias = reordered(tensor(f"{convolution}.bias", channels))
        return LinearAttention(
            projections=[c, b, x, z, step],
            heads=heads,
            taps=reordered(self.taps(convolution, channels, "mamba_d_conv")),
            bias=bias,
            rates=exponential(tensor(f"{prefix}.A_log", count)),
            step_bias=tensor(f"{prefix}.dt_bias", count),
            skip=tensor(f"{prefix}.D", count),
            epsilon=config.rms_norm_eps,
            out=out.scaled_outputs(self.branch_scale),
        )
