"""The one form of decoder that graphs are built from. Each family translates into it.

Norms are RMS norms with no weights of their own: a family folds those into the matrices that
follow, so that one operator does both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Linear:
    weight: Floats  # [outputs, inputs]
    bias: Floats | None = None

    def scaled_inputs(self, scale: Floats) -> "Linear":
        return Linear(self.weight * scale, self.bias)

    def map_outputs(self, change: Callable[[Floats], Floats]) -> "Linear":
        """Apply `change`, which works on the last axis, along the outputs."""
        return Linear(change(self.weight.T).T, None if self.bias is None else change(self.bias))

    def bias_or_zeros(self) -> Floats:
        return np.zeros(len(self.weight), np.float32) if self.bias is None else self.bias

    @staticmethod
    def stacked(*parts: "Linear") -> "Linear":
        weight = np.concatenate([part.weight for part in parts])
        if all(part.bias is None for part in parts):
            return Linear(weight)
        return Linear(weight, np.concatenate([part.bias_or_zeros() for part in parts]))


@dataclass(frozen=True)
class HeadNorm:
    """An RMS norm of each query and key head, before the rotary embedding."""

    query_gain: Floats  # [head_size]
    key_gain: Floats
    epsilon: float


@dataclass(frozen=True)
class Layer:
    query: Linear
    key: Linear
    value: Linear
    attention_out: Linear
    # The MLP is down(activation(gate) * up), or with no gate down(activation(up)).
    gate: Linear | None
    up: Linear
    down: Linear
    head_norm: HeadNorm | None = None
    # How many tokens each one attends to, itself included. None is all before it.
    window: int | None = None


@dataclass(frozen=True)
class Transformer:
    # These read a part when it is needed, so that a build never holds the whole model.
    embedding: Callable[[slice], Floats]  # [these tokens, hidden]
    layer: Callable[[int], Layer]
    head: Callable[[slice], Linear]  # The outputs for these tokens.
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    attention_scale: float
    max_positions: int
    norm_epsilon: float
    activation: Activation
    rope_frequencies: Floats | None  # [head_size / 2], radians a position
    position_embedding: Floats | None = None  # [max_positions, hidden]
