"""ModernBERT: norms before each branch, rotary positions, local windows and a gated MLP."""

from typing import Any

from operators.models.encoder.families.text import (
    NO_HEAD,
    SEQUENCE_LABELS,
    Request,
    TextModel,
    Weights,
)
from operators.models.encoder.form import Dense, Encoder, EncoderLayer, Norm, Norms
from operators.models.families import _options, _rotary
from operators.models.transformer import Attention, Heads, Mlp
from operators.models.weights.checkpoint import Checkpoint

MODEL_TYPES = ("modernbert",)


def read(config: Any, checkpoint: Checkpoint, request: Request) -> TextModel:
    _options.require_layer_types(config, "full_attention", "sliding_attention")
    hidden, inner, count = config.hidden_size, config.intermediate_size, config.num_attention_heads
    weights, heads = (
        Weights(checkpoint, hidden, config.norm_eps),
        Heads(count, count, hidden // count),
    )
    root = weights.root("embeddings.tok_embeddings.weight")

    def norm(name: str) -> Norm:
        return weights.norm(name, config.norm_bias)

    def layer(index: int) -> EncoderLayer:
        block, kind, bias = (
            f"{root}layers.{index}",
            config.layer_types[index],
            config.attention_bias,
        )
        qkv = checkpoint.linear(f"{block}.attn.Wqkv", 3 * hidden, hidden, bias=bias)
        query, key, value = qkv.split(hidden, hidden, hidden)
        out = checkpoint.linear(f"{block}.attn.Wo", hidden, hidden, bias=bias)
        rotary = _rotary.read(config, config.rope_parameters[kind], heads.size)
        window = config.local_attention // 2 + 1 if kind == "sliding_attention" else None
        both = checkpoint.linear(f"{block}.mlp.Wi", 2 * inner, hidden, bias=config.mlp_bias)
        gate, up = both.split(inner, inner)
        down = checkpoint.linear(f"{block}.mlp.Wo", hidden, inner, bias=config.mlp_bias)
        return EncoderLayer(
            Attention(
                query, key, value, out, heads, heads.size**-0.5, rotary=rotary, window=window
            ),
            Mlp(gate, up, down),
            Norms(before=norm(f"{block}.attn_norm") if index else None),
            Norms(before=norm(f"{block}.mlp_norm")),
        )

    head: list[Dense | Norm] = []
    if request.head != NO_HEAD:
        last, activation = (
            weights.of_head("classifier"),
            _options.activation(config, "classifier_activation"),
        )
        first = Dense(weights.of_head("head.dense", config.classifier_bias), activation)
        head = [first, norm("head.norm"), Dense(last)]
    takes_mean = config.classifier_pooling == "mean"
    encoder = Encoder(
        layer,
        config.num_hidden_layers,
        hidden,
        _options.activation(config, "hidden_activation"),
        tables={"input_ids": weights.table(f"{root}embeddings.tok_embeddings", config.vocab_size)},
        embedding_norm=norm(f"{root}embeddings.norm"),
        final_norm=norm(f"{root}final_norm"),
        pooling=("mean" if takes_mean else "first") if request.head == SEQUENCE_LABELS else None,
        head=head,
    )
    return TextModel(encoder, rotates=True)
