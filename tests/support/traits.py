"""Gives a checkpoint of Llama's layout the traits that make real ones hard to quantize.

Each function changes a dict of tensors in place.
"""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

FIRST_TOKEN = 1  # The BOS of the tiny tokenizers.


def plant(folder, *traits):
    tensors = load_file(path := folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["head_dim"] = (
        config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    )
    for trait in traits:
        trait(tensors, config, np.random.default_rng(list(trait.__name__.encode())))
    save_file(tensors, path)
    return folder


def _each(tensors, *endings):
    return [tensor for name, tensor in sorted(tensors.items()) if name.endswith(endings)]


def _embedding(tensors):
    return _each(tensors, "embed_tokens.weight")[0]


def _heads(tensor, config):
    return tensor.reshape(-1, config["head_dim"], *tensor.shape[1:])


def _hundreds(rng, *shape):
    return rng.uniform(100, 400, shape) * rng.choice([-1, 1], shape)


def _slowest_pairs(config):
    half = config["head_dim"] // 2
    return [half - 2, half - 1, 2 * half - 2, 2 * half - 1]


def sharp_logits(tensors, config, rng):
    tensors["lm_head.weight"] *= 3


def outliers_before_the_output(tensors, config, rng):
    """In a recurrent layer's result, by way of its norm. The model's function stays the same."""
    for name in [
        name for name in tensors if name.endswith(("attn.norm.weight", "mamba.norm.weight"))
    ]:
        size = len(tensors[name])
        tensors[name][3] *= 300
        tensors[name.replace(".norm.", ".out_proj.")][:, 3::size] /= 300


def key_biases(tensors, config, rng):
    """As in Qwen2, they are in the channels that rotate the slowest."""
    for bias in _each(tensors, "k_proj.bias"):
        heads = _heads(bias, config)
        heads[:, _slowest_pairs(config)] = _hundreds(rng, len(heads), 4)


def query_biases(tensors, config, rng):
    """The keys vary little in those channels, or a trained head could attend by nothing else."""
    for bias in _each(tensors, "q_proj.bias"):
        heads = _heads(bias, config)
        heads[:, _slowest_pairs(config)] = _hundreds(rng, len(heads), 4)
    for weight in _each(tensors, "k_proj.weight"):
        _heads(weight, config)[:, _slowest_pairs(config)] /= 200


def biases_anywhere(tensors, config, rng):
    """In queries and keys, with no regard for how fast a channel rotates or how much it varies."""
    for bias in _each(tensors, "q_proj.bias", "k_proj.bias"):
        chosen = rng.choice(len(bias), len(bias) // 16, replace=False)
        bias[chosen] = _hundreds(rng, len(chosen))


def value_biases(tensors, config, rng):
    """The next matrix all but ignores those channels."""
    for bias in _each(tensors, "v_proj.bias"):
        _heads(bias, config)[:, 3] = 300
    for weight in _each(tensors, "o_proj.weight"):
        weight[:, 3 :: config["head_dim"]] /= 300


def outlier_channels(tensors, config, rng):
    """In the values and inside the MLP. The model's function stays the same."""
    for weight in _each(tensors, "v_proj.weight", "v_proj.bias"):
        _heads(weight, config)[:, 5] *= 1000
    for weight in _each(tensors, "o_proj.weight"):
        weight[:, 5 :: config["head_dim"]] /= 1000
    for weight in _each(tensors, "up_proj.weight", "w3.weight"):
        weight[7::50] *= 1000
    for weight in _each(tensors, "down_proj.weight", "w2.weight"):
        weight[:, 7::50] /= 1000


def residual_outliers(tensors, config, rng):
    """Two channels of the residual stream are far larger than the others, for every token."""
    embedding = _embedding(tensors)
    embedding[:, [9, 40]] = embedding[:, [9, 40]] * 20 + 30 * embedding.std()


def massive_first_token(tensors, config, rng):
    _embedding(tensors)[FIRST_TOKEN, [11, 50]] = 5000, -3000


def large_norm_weights(tensors, config, rng):
    for gain in _each(tensors, "layernorm.weight", "model.norm.weight"):
        gain[rng.choice(len(gain), 2, replace=False)] *= 30


def large_head_norm_gains(tensors, config, rng):
    """A pair of the keys' channels gains what the queries' loses, and one more only gains."""
    pair = [2, 2 + config["head_dim"] // 2]
    for gain in _each(tensors, "k_norm.weight"):
        gain[pair] *= 200
        gain[-1] *= 30
    for gain in _each(tensors, "q_norm.weight"):
        gain[pair] /= 200
