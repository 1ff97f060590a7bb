"""Gemma 4: Gemma 3 with wider heads in its full layers, a norm on values, and a factor for each
layer. Some sizes add layers that share KV, an embedding for each layer, or experts."""

from dataclasses import replace
from typing import Any

import numpy as np

from operators.models.families import _options
from operators.models.families.gemma3_text import Gemma
from operators.models.transformer import (
    EmbeddingBranch,
    Experts,
    Floats,
    HeadNorm,
    Heads,
    Layer,
    LayerEmbeddings,
    Linear,
    Mlp,
    Transformer,
)
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "Gemma4ForCausalLM"
PER_LAYER_OPTIONS = "head_dim", "num_key_value_heads"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    reader = _Gemma4.of(config, checkpoint, attention_scale=1.0)
    _options.require_shared_kv(config)
    for index in range(reader.first_sharing_layer, config.num_hidden_layers):
        unused = (f"{reader.prefix(index)}.self_attn.{name}" for name in ("k_", "v_"))
        checkpoint.ignore(*unused)
    return replace(
        reader.read(),
        sharing_layers=config.num_kv_shared_layers,
        layer_embeddings=reader.layer_embeddings(),
        logit_cap=config.final_logit_softcapping,
    )


class _Gemma4(Gemma):
    @property
    def first_sharing_layer(self) -> int:
        return int(self.config.num_hidden_layers - self.config.num_kv_shared_layers)

    def layer(self, index: int) -> Layer:
        layer, prefix = super().layer(index), self.prefix(index)
        [scale] = self.checkpoint.tensor(f"{prefix}.layer_scalar", 1)
        layer = replace(layer, output_scale=float(scale), embedding=self._embedding_branch(index))
        if not getattr(self.config, "enable_moe_block", False):
            return layer
        first, second = (self.post_norm(index, f"feedforward_layernorm_{n}") for n in (1, 2))
        return replace(layer, experts=self._experts(prefix), post_norms_before_sum=(first, second))

    def heads(self, index: int) -> Heads:
        own = self.config.per_layer_config[index]
        return Heads(own.num_attention_heads, own.num_key_value_heads, own.head_dim)

    def qkv(self, index: int) -> tuple[Linear, Linear | None, Linear | None]:
        size, kv_size, _ = self.heads(index).qkv_sizes
        if index >= self.first_sharing_layer:
            return self.projection(index, "q", size), None, None
        if self.config.attention_k_eq_v and not self.windows[index]:
            key = self.projection(index, "k", kv_size)
            return self.projection(index, "q", size), key, key
        return super().qkv(index)

    def head_norms(self, index: int) -> HeadNorm:
        prefix, size = f"{self.prefix(index)}.self_attn", self.heads(index).size
        has_keys = index < self.first_sharing_layer
        key_gain = self.gain(f"{prefix}.k_norm", size) if has_keys else np.ones(size, np.float32)
        query_gain = self.gain(f"{prefix}.q_norm", size)
        return HeadNorm(query_gain, key_gain, self.config.rms_norm_eps, of_values=True)

    def mlp(self, index: int) -> Mlp:
        is_wide = self.config.use_double_wide_mlp and index >= self.first_sharing_layer
        inner = self.config.intermediate_size * (2 if is_wide else 1)
        return self.gated_mlp(f"{self.prefix(index)}.mlp", inner)

    def layer_embeddings(self) -> LayerEmbeddings | None:
        config, root = self.config, self.root
        if not (size := getattr(config, "hidden_size_per_layer_input", 0)):
            return None
        _options.require(config, "vocab_size_per_layer_input", config.vocab_size)
        width, table = config.num_hidden_layers * size, f"{root}.embed_tokens_per_layer.weight"

        def rows(tokens: slice) -> Floats:
            stored = self.checkpoint.tensor(table, config.vocab_size, width, rows=tokens)
            return stored * np.float32((size / 2) ** 0.5)

        linear = self.checkpoint.linear(f"{root}.per_layer_model_projection", width, self.hidden)
        gain = self.gain(f"{root}.per_layer_projection_norm", size) * np.float32(0.5**0.5)
        return LayerEmbeddings(rows, linear.scaled_outputs(self.branch_scale), gain)

    def _embedding_branch(self, index: int) -> EmbeddingBranch | None:
        if not (size := getattr(self.config, "hidden_size_per_layer_input", 0)):
            return None
        prefix, linear = f"{self.prefix(index)}.per_layer", self.checkpoint.linear
        gate = linear(f"{prefix}_input_gate", size, self.hidden)
        out = linear(f"{prefix}_projection", self.hidden, size).scaled_outputs(self.branch_scale)
        multiplier = np.full(self.hidden, self.embedding_multiplier, np.float32)
        post_norm = self.post_norm(index, "per_layer_input_norm")
        return EmbeddingBranch(gate.scaled_inputs(multiplier), out, post_norm)

    def _experts(self, prefix: str) -> Experts:
        config, tensor = self.config, self.checkpoint.tensor
        count = config.num_local_experts = config.num_experts
        per_token = _options.experts_per_token(config, "top_k_experts")
        gain = self.gain(f"{prefix}.pre_feedforward_layernorm_2", self.hidden)
        scales = tensor(f"{prefix}.router.per_expert_scale", count) * self.branch_scale
        read_one = self.expert_reader(prefix, config.moe_intermediate_size)

        def expert(number: int) -> Mlp:
            return read_one(number).scaled(gain, scales[number])

        router = self.router(f"{prefix}.router.proj")
        router_gain = tensor(f"{prefix}.router.scale", self.hidden) * self.hidden**-0.5
        return Experts(router.scaled_inputs(router_gain), expert, per_token)
