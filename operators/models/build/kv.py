"""Chooses what attention does to keys and values before it rounds them, and undoes afterwards."""

from typing import NamedTuple

import numpy as np

from operators.models.build.quantization import balancing_gain
from operators.models.transformer import Attention, Floats

_INT8_ERROR = 0.006  # Of a rounded head, over its length.
# Attention takes time for each rotating channel of a key that is centred. So a mean stays in as
# long as it at most doubles the error of the scores, or adds no more than this to that error.
_HARMLESS_SCORE_ERROR = 0.05


class KvTransform(NamedTuple):
    """The first three are inputs of a PagedAttention operator."""

    gains: Floats
    key_means: Floats | None = None
    value_transform: Floats | None = None
    query_balance: np.ndarray | float = 1.0  # What the queries' gains undo of the keys' gains.

    def for_reader(self, query_gains: Floats) -> "KvTransform":
        """For a layer with other queries, which reads the KV that this transform has written."""
        key_gains = self.gains[len(query_gains) :]
        return self._replace(gains=np.concatenate([query_gains * self.query_balance, key_gains]))


def plain_transform(layer: Attention) -> KvTransform:
    """With only the gains that the model itself has, for each query and key head."""
    gains = np.ones((layer.heads.total + layer.heads.kv, layer.heads.size), np.float32)
    if norm := layer.head_norm:
        gains[: layer.heads.total], gains[layer.heads.total :] = norm.query_gain, norm.key_gain
    if layer.rotary:
        gains[:, : 2 * len(layer.rotary.frequencies)] *= layer.rotary.gain
    return KvTransform(gains)


def fitted_transform(layer: Attention, qkv: Floats, outputs: Floats) -> KvTransform:
    """`qkv` and `outputs` are typical rows of the operator's input and output."""
    gains = plain_transform(layer).gains
    queries_and_keys, values = np.split(
        qkv.reshape(len(qkv), -1, layer.heads.size), [len(gains)], 1
    )
    if norm := layer.head_norm:
        queries_and_keys = _normed(queries_and_keys, norm.epsilon)
        values = _normed(values, norm.epsilon) if norm.of_values else values
    queries, keys = np.split(queries_and_keys * gains, [layer.heads.total], axis=1)

    query_energy = _paired(layer, _by_kv_head(layer, np.square(queries).mean(axis=0)))
    means = _large_means(layer, keys, query_energy)
    if layer.sinks is not None:
        # The operator does not add back a mean that does not rotate, but a sink's share needs it.
        means[:, 2 * len(layer.rotary.frequencies) if layer.rotary else 0 :] = 0
    # Both sides are rounded, and this shares the outlying channels between them.
    for_keys = balancing_gain(_paired(layer, np.square(keys - means).mean(axis=0)), query_energy)
    for_queries = 1 / for_keys.repeat(layer.heads.total // layer.heads.kv, axis=0)
    return KvTransform(
        gains * np.concatenate([for_queries, for_keys]),
        means * for_keys if means.any() else None,
        _value_transform(layer, values, outputs),
        for_queries,
    )


def _normed(heads: Floats, epsilon: float) -> Floats:
    return np.asarray(heads / np.sqrt(np.square(heads).mean(axis=-1, keepdims=True) + epsilon))


def _large_means(layer: Attention, keys: Floats, query_energy: Floats) -> Floats:
    """The keys' mean in the channels where it harms the scores, and 0 in the others."""
    unit = _INT8_ERROR * layer.scale / layer.heads.size**0.5
    # Once the two sides are balanced, a score's error is the sum of these over its channels.
    centred, whole = (
        unit * np.sqrt(query_energy * _paired(layer, energy))
        for energy in (keys.var(axis=0), np.square(keys).mean(axis=0))
    )
    harm = whole - centred
    rising = np.sort(harm, axis=1)
    tolerated = np.maximum(centred.sum(axis=1, keepdims=True), _HARMLESS_SCORE_ERROR)
    too_much = np.where(rising.cumsum(axis=1) > tolerated, rising, np.inf)
    return np.asarray(keys.mean(axis=0) * (harm >= too_much.min(axis=1, keepdims=True)))


def _value_transform(layer: Attention, values: Floats, outputs: Floats) -> Floats:
    # The outputs' mean weighs each value by the attention that it gets. A plain mean would be far
    # from the first token's value, which often gets most of it.
    mean = _by_kv_head(layer, outputs.mean(axis=0))
    weights = layer.out.weight
    weight_energy = _by_kv_head(layer, np.square(weights).sum(axis=0))
    return np.stack([mean, balancing_gain(np.square(values - mean).mean(axis=0), weight_energy)])


def _by_kv_head(layer: Attention, of_queries: Floats) -> Floats:
    """The mean over the query heads that share each KV head."""
    return np.asarray(of_queries.reshape(layer.heads.kv, -1, layer.heads.size).mean(axis=1))


def _paired(layer: Attention, energy: Floats) -> Floats:
    """The rotary embedding mixes pairs of channels, so the two of a pair are treated alike."""
    pairs = len(layer.rotary.frequencies) if layer.rotary else 0
    rotated, rest = np.split(energy, [2 * pairs], axis=1)
    return np.concatenate([(rotated + np.roll(rotated, pairs, axis=1)) / 2, rest], axis=1)
