"""Reads the families that keep Llama's structure and tensor names."""

from collections.abc import Sequence
from typing import Any

from operators.models.checkpoint import Checkpoint
from operators.models.families import _options
from operators.models.transformer import Floats, HeadNorm, Layer, Linear, Transformer


def read(
    config: Any,
    checkpoint: Checkpoint,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    head_norm: bool = False,
    windows: Sequence[int | None] = (),
) -> Transformer:
    hidden, inner = config.hidden_size, config.intermediate_size
    head_size = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    query_size = config.num_attention_heads * head_size
    kv_size = config.num_key_value_heads * head_size

    def layer(index: int) -> Layer:
        prefix = f"model.layers.{index}"
        attention_norm = checkpoint.tensor(f"{prefix}.input_layernorm.weight", hidden)
        mlp_norm = checkpoint.tensor(f"{prefix}.post_attention_layernorm.weight", hidden)

        def attention(name: str, *shape: int) -> Linear:
            path = f"{prefix}.self_attn.{name}_proj"
            return checkpoint.linear(path, *shape, bias=out_bias if name == "o" else qkv_bias)

        def mlp(name: str, *shape: int) -> Linear:
            return checkpoint.linear(f"{prefix}.mlp.{name}_proj", *shape, bias=mlp_bias)

        def gain(name: str) -> Floats:
            return checkpoint.tensor(f"{prefix}.self_attn.{name}_norm.weight", head_size)

        return Layer(
            query=attention("q", query_size, hidden).scaled_inputs(attention_norm),
            key=attention("k", kv_size, hidden).scaled_inputs(attention_norm),
            value=attention("v", kv_size, hidden).scaled_inputs(attention_norm),
            attention_out=attention("o", hidden, query_size),
            gate=mlp("gate", inner, hidden).scaled_inputs(mlp_norm),
            up=mlp("up", inner, hidden).scaled_inputs(mlp_norm),
            down=mlp("down", hidden, inner),
            head_norm=HeadNorm(gain("q"), gain("k"), config.rms_norm_eps) if head_norm else None,
            window=windows[index] if windows else None,
        )

    def table(name: str, tokens: slice) -> Floats:
        return checkpoint.tensor(name, config.vocab_size, hidden, rows=tokens)

    embedding = "model.embed_tokens.weight"
    head = _options.head_name(config, checkpoint, embedding)
    head_gain = checkpoint.tensor("model.norm.weight", hidden)
    return Transformer(
        embedding=lambda tokens: table(embedding, tokens),
        layer=layer,
        head=lambda tokens: Linear(table(head, tokens)).scaled_inputs(head_gain),
        vocab_size=config.vocab_size,
        hidden_size=hidden,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=head_size,
        attention_scale=head_size**-0.5,
        max_positions=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        activation=_options.activation(config, "hidden_act"),
        rope_frequencies=_options.rope_frequencies(config, head_size),
    )
