"""BERT and its relatives, whose norms follow each residual sum."""

from typing import Any, NamedTuple

import numpy as np

from operators.models.encoder.families.text import (
    ANSWER_SPANS,
    NO_HEAD,
    SEQUENCE_LABELS,
    TOKEN_LABELS,
    Request,
    TextModel,
    Weights,
)
from operators.models.encoder.form import Dense, Embedding, Encoder, EncoderLayer, Norms
from operators.models.families import _options
from operators.models.transformer import Attention, Floats, Heads, Linear, Mlp
from operators.models.weights.checkpoint import Checkpoint

MODEL_TYPES = "bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet"
HEADS = NO_HEAD, SEQUENCE_LABELS, TOKEN_LABELS, ANSWER_SPANS
_MPNET_PADDING_ID = 1  # Whatever its config says.


class _Names(NamedTuple):
    layers: str = "encoder.layer"
    attention: tuple[str, ...] = ("self.query", "self.key", "self.value", "output.dense")
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


_NAMES = {
    "mpnet": _Names(
        attention=("attn.q", "attn.k", "attn.v", "attn.o"), attention_norm="attention.LayerNorm"
    ),
    "distilbert": _Names(
        layers="transformer.layer",
        attention=("q_lin", "k_lin", "v_lin", "out_lin"),
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    ),
}


def read(config: Any, checkpoint: Checkpoint, request: Request) -> TextModel:
    kind, hidden, count = config.model_type, config.hidden_size, config.num_attention_heads
    is_distilled, names = kind == "distilbert", _NAMES.get(kind, _Names())
    inner = config.hidden_dim if is_distilled else config.intermediate_size
    weights = Weights(checkpoint, hidden, 1e-12 if is_distilled else config.layer_norm_eps)
    root, heads = (
        weights.root("embeddings.word_embeddings.weight"),
        Heads(count, count, hidden // count),
    )

    def layer(index: int) -> EncoderLayer:
        block = f"{root}{names.layers}.{index}"

        def linear(name: str, outputs: int = hidden, inputs: int = hidden) -> Linear:
            return checkpoint.linear(f"{block}.{name}", outputs, inputs, bias=True)

        query, key, value, out = (linear(f"attention.{name}") for name in names.attention)
        return EncoderLayer(
            Attention(query, key, value, out, heads, heads.size**-0.5),
            Mlp(None, linear(names.up, outputs=inner), linear(names.down, inputs=inner)),
            Norms(of_sum=weights.norm(f"{block}.{names.attention_norm}")),
            Norms(of_sum=weights.norm(f"{block}.{names.mlp_norm}")),
        )

    encoder = Encoder(
        layer,
        config.num_hidden_layers,
        hidden,
        _options.activation(config, "activation" if is_distilled else "hidden_act"),
        tables=_tables(config, weights, f"{root}embeddings", request),
        embedding_norm=weights.norm(f"{root}embeddings.LayerNorm"),
        relative_bias=_relative_bias(config, checkpoint, root) if kind == "mpnet" else None,
        pooling="first" if request.head == SEQUENCE_LABELS else None,
        head=_head(kind, weights, root, request.head),
    )
    padding_ids = {"bert": None, "distilbert": None, "mpnet": _MPNET_PADDING_ID}
    return TextModel(encoder, padding_id=padding_ids.get(kind, config.pad_token_id))


def _tables(config: Any, weights: Weights, prefix: str, request: Request) -> dict[str, Embedding]:
    words = weights.table(f"{prefix}.word_embeddings", config.vocab_size)
    positions = weights.table(f"{prefix}.position_embeddings", config.max_position_embeddings)
    if config.model_type in ("distilbert", "mpnet"):
        return {"input_ids": words, "position_ids": positions}
    types = weights.table(f"{prefix}.token_type_embeddings", config.type_vocab_size)
    if types.rows > 1 and "token_type_ids" in request.tokenizer.model_input_names:
        return {"input_ids": words, "token_type_ids": types, "position_ids": positions}
    with_first_type = positions.read(slice(None)) + types.read(slice(1))
    return {"input_ids": words, "position_ids": Embedding.of(with_first_type)}


def _relative_bias(config: Any, checkpoint: Checkpoint, root: str) -> Floats:
    """Each direction has 16 buckets: 8 of one distance each, and 8 that widen up to 128."""
    shape = config.relative_attention_num_buckets, config.num_attention_heads
    table = checkpoint.tensor(f"{root}encoder.relative_attention_bias.weight", *shape)
    distances = np.arange(1 - config.max_position_embeddings, config.max_position_embeddings)
    firsts = [*range(8), *np.ceil(8 * 2 ** (np.arange(8) / 2))]  # Of each bucket.
    buckets = np.searchsorted(firsts, abs(distances), side="right") - 1 + 16 * (distances > 0)
    return np.ascontiguousarray(table[buckets].T)


def _head(kind: str, weights: Weights, root: str, head: str) -> list[Dense]:
    if head == NO_HEAD:
        return []
    if head != SEQUENCE_LABELS:
        return [Dense(weights.of_head("classifier" if head == TOKEN_LABELS else "qa_outputs"))]
    if kind == "distilbert":
        return [
            Dense(weights.of_head("pre_classifier"), "relu"),
            Dense(weights.of_head("classifier")),
        ]
    names = ("classifier", f"{root}pooler.dense")
    last, first = map(
        weights.of_head, names if kind == "bert" else ("classifier.out_proj", "classifier.dense")
    )
    # The activation is tanh(x), which is 2 sigmoid(2x) - 1.
    after_sigmoid = Linear(2 * last.weight, last.bias_or_zeros() - last.weight.sum(axis=1))
    return [Dense(first.scaled_outputs(2), "sigmoid"), Dense(after_sigmoid)]
