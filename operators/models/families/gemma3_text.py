"""Gemma 3: a norm after each branch too, and a rotary embedding for each type of layer."""

from dataclasses import replace
from typing import Any, Self

from operators.models.families import _options, _rotary
from operators.models.families._llama_like import LlamaLike
from operators.models.transformer import Floats, Layer, Rotary, Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "Gemma3ForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    _options.require(config, "use_bidirectional_attention", False)
    _options.require(config, "attn_logit_softcapping", None)
    _options.require(config, "final_logit_softcapping", None)
    scale = _options.positive(config, "query_pre_attn_scalar") ** -0.5
    return Gemma.of(config, checkpoint, attention_scale=scale, gain_offset=1).read()


class Gemma(LlamaLike):
    @classmethod
    def of(cls, config: Any, checkpoint: Checkpoint, **options: Any) -> Self:
        return cls(
            config,
            checkpoint,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            head_norm=True,
            windows=_options.windows(config),
            embedding_multiplier=config.hidden_size**0.5,
            mlp_norm_name="pre_feedforward_layernorm",
            activation_option="hidden_activation",
            **options,
        )

    def layer(self, index: int) -> Layer:
        return replace(
            super().layer(index),
            mixer_post_norm=self.post_norm(index, "attention_layernorm"),
            mlp_post_norm=self.post_norm(index, "feedforward_layernorm"),
        )

    def post_norm(self, index: int, name: str) -> Floats:
        return self.gain(f"{self.prefix(index)}.post_{name}", self.hidden) * self.branch_scale

    def rotary(self, index: int) -> Rotary:
        rope = self.config.rope_parameters[self.config.layer_types[index]]
        if rope["rope_type"] == "longrope":  # Each type of layer could switch at its own length.
            others = (kind for kind in _rotary.TYPES if kind != "longrope")
            raise _options.unsupported("rope_type", "longrope", *others)
        return _rotary.read(self.config, rope, self.heads(index).size)
