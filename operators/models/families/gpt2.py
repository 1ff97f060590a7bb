"""GPT-2 and DistilGPT2.

LayerNorm is an RMS norm of its input less that input's mean. Nothing else reads the residual
stream, so taking the mean out of all that is written to it turns the one norm into the other.
"""

from typing import Any

import numpy as np

from operators.models.families import _options
from operators.models.transformer import Attention, Floats, Heads, Layer, Linear, Mlp, Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "GPT2LMHeadModel"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    _options.require(config, "add_cross_attention", False)
    hidden, inner = config.n_embd, config.n_inner or 4 * config.n_embd
    heads = Heads(config.n_head, config.n_head, hidden // config.n_head)
    scale = heads.size**-0.5 if config.scale_attn_weights else 1.0
    root = "transformer." if "transformer.wpe.weight" in checkpoint else ""

    def tensor(name: str, *shape: int) -> Floats:
        return checkpoint.tensor(root + name, *shape)

    def linear(name: str, outputs: int, inputs: int) -> Linear:
        return checkpoint.linear(root + name, outputs, inputs, bias=True, transposed=True)

    def after_norm(name: str, following: Linear) -> Linear:
        gain, shift = tensor(f"{name}.weight", hidden), tensor(f"{name}.bias", hidden)
        return following.shifted_inputs(shift).scaled_inputs(gain)

    def layer(index: int) -> Layer:
        block = f"h.{index}"
        qkv = after_norm(f"{block}.ln_1", linear(f"{block}.attn.c_attn", 3 * hidden, hidden))
        query, key, value = qkv.split(hidden, hidden, hidden)
        divisor = index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        out = linear(f"{block}.attn.c_proj", hidden, hidden).map_outputs(_centred)
        return Layer(
            Attention(query.scaled_outputs(1 / divisor), key, value, out, heads, scale),
            mlp=Mlp(
                gate=None,
                up=after_norm(f"{block}.ln_2", linear(f"{block}.mlp.c_fc", inner, hidden)),
                down=linear(f"{block}.mlp.c_proj", hidden, inner).map_outputs(_centred),
            ),
        )

    def table(name: str, tokens: slice) -> Floats:
        return checkpoint.tensor(name, config.vocab_size, hidden, rows=tokens)

    embedding, head = _options.table_names(
        config, checkpoint, f"{root}wte.weight", "lm_head.weight"
    )
    return Transformer(
        embedding=lambda tokens: _centred(table(embedding, tokens)),
        position_embedding=_centred(tensor("wpe.weight", config.n_positions, hidden)),
        layer=layer,
        head=lambda tokens: after_norm("ln_f", Linear(table(head, tokens))),
        vocab_size=config.vocab_size,
        hidden_size=hidden,
        num_layers=config.n_layer,
        max_positions=config.n_positions,
        norm_epsilon=config.layer_norm_epsilon,
        activation=_options.activation(config, "activation_function"),
    )


def _centred(array: Floats) -> Floats:
    return np.asarray(array - array.mean(axis=-1, keepdims=True))
