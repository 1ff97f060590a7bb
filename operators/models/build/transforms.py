"""Rewrites of a transformer's weights that leave its results unchanged."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from operators.models.transformer import Floats, HeadNorm, Layer, Transformer

_HEAD_MULTIPLE = 16  # The attention kernel's rotary embedding needs it.
_MIXER_WIDTH = 64


def with_padded_heads(model: Transformer) -> Transformer:
    """Widen each head with zeros to a size that the attention kernel accepts."""
    extra = -model.head_size % _HEAD_MULTIPLE
    if not extra:
        return model
    # Rotary embedding pairs a channel with the one half a head away, so pad both halves.
    parts = 1 if model.rope_frequencies is None else 2

    def pad(array: Floats) -> Floats:
        pieces = array.reshape(*array.shape[:-1], -1, model.head_size // parts)
        return _pad_last(pieces, extra // parts).reshape(*array.shape[:-1], -1)

    def pad_norm(norm: HeadNorm) -> HeadNorm:
        # The zeros shrink a head's mean square by this share, which the norm must not see.
        share = model.head_size / (model.head_size + extra)
        query, key = (pad(gain * share**0.5) for gain in (norm.query_gain, norm.key_gain))
        return HeadNorm(query, key, norm.epsilon * share)

    def layer(index: int) -> Layer:
        old = model.layer(index)
        return replace(
            old,
            query=old.query.map_outputs(pad),
            key=old.key.map_outputs(pad),
            value=old.value.map_outputs(pad),
            attention_out=old.attention_out.map_inputs(pad),
            head_norm=old.head_norm and pad_norm(old.head_norm),
        )

    return replace(
        model,
        layer=layer,
        head_size=model.head_size + extra,
        rope_frequencies=_if_present(pad, model.rope_frequencies),
    )


def rotated(model: Transformer) -> Transformer:
    """Spread outlying channels over all channels, so that one int8 scale suits a whole row.

    The idea is QuaRot's. An RMS norm commutes with a rotation, so the rotations of the residual
    stream and of each value head fold into the weights. The activation does not, so the input
    of `down` is mixed by a small Hadamard matrix at run time.
    """
    residual = _blockwise(_random_rotation(model.embedding.shape[1]))
    value_heads = _blockwise(_random_rotation(model.head_size))
    mixer = _hadamard(_MIXER_WIDTH)

    def pad(array: Floats) -> Floats:
        return _pad_last(array, -array.shape[-1] % _MIXER_WIDTH)

    def layer(index: int) -> Layer:
        old = model.layer(index)
        return replace(
            old,
            query=old.query.map_inputs(residual),
            key=old.key.map_inputs(residual),
            value=old.value.map_inputs(residual).map_outputs(value_heads),
            attention_out=old.attention_out.map_inputs(value_heads).map_outputs(residual),
            gate=old.gate and old.gate.map_inputs(residual).map_outputs(pad),
            up=old.up.map_inputs(residual).map_outputs(pad),
            down=old.down.map_inputs(pad).map_inputs(_blockwise(mixer)).map_outputs(residual),
            down_mixer=mixer,
        )

    return replace(
        model,
        embedding=residual(model.embedding),
        position_embedding=_if_present(residual, model.position_embedding),
        layer=layer,
        head=model.head.map_inputs(residual),
    )


def with_unit_kv_scales(layer: Layer, keys: Floats, values: Floats) -> Layer:
    """Fold the KV's scales, each [kv heads, head size], into the matrices on either side.

    Rotary embedding mixes pairs of key channels, so both of a pair must have the same scale.
    """
    group = len(layer.query.weight) // keys.size
    for_queries, for_output = (scales.repeat(group, axis=0).ravel() for scales in (keys, values))
    return replace(
        layer,
        query=layer.query.map_outputs(lambda rows: rows * for_queries),
        key=layer.key.map_outputs(lambda rows: rows / keys.ravel()),
        value=layer.value.map_outputs(lambda rows: rows / values.ravel()),
        attention_out=layer.attention_out.scaled_inputs(for_output),
    )


def _if_present(change: Callable[[Floats], Floats], array: Floats | None) -> Floats | None:
    return None if array is None else change(array)


def _pad_last(array: Floats, zeros: int) -> Floats:
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, zeros)])


def _blockwise(matrix: Floats) -> Callable[[Floats], Floats]:
    return lambda array: (array.reshape(-1, len(matrix)) @ matrix).reshape(array.shape)


def _random_rotation(size: int) -> Floats:
    gaussian = np.random.default_rng(0).standard_normal((size, size))
    return np.linalg.qr(gaussian)[0].astype(np.float32)


def _hadamard(size: int) -> Floats:
    signs = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1))
    return np.asarray(signs / np.sqrt(size), np.float32)
