"""The one form of decoder that graphs are built from. Each family translates into it.

Norms are RMS norms with no weights of their own: a family folds those into the matrices that
follow, so that one operator does both.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indices = slice | NDArray[np.int64]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid"]


@dataclass(frozen=True)
class Linear:
    weight: Floats  # [outputs, inputs]
    bias: Floats | None = None

    @property
    def inputs(self) -> int:
        return int(self.weight.shape[1])

    def scaled_inputs(self, scale: Floats) -> "Linear":
        return Linear(self.weight * scale, self.bias)

    def shifted_inputs(self, shift: Floats) -> "Linear":
        return Linear(self.weight, self.bias_or_zeros() + self.weight @ shift)

    def scaled_outputs(self, scale: float) -> "Linear":
        return self if scale == 1 else self.map_outputs(lambda array: array * np.float32(scale))

    def map_outputs(self, change: Callable[[Floats], Floats]) -> "Linear":
        """Apply `change`, which works on the last axis, along the outputs."""
        return Linear(change(self.weight.T).T, None if self.bias is None else change(self.bias))

    def outputs(self, which: Indices) -> "Linear":
        return self.map_outputs(lambda array: array[..., which])

    def split(self, *sizes: int) -> list["Linear"]:
        """The projections of a fused matrix, which have so many outputs each."""
        return [self.outputs(slice(*bounds)) for bounds in pairwise(accumulate(sizes, initial=0))]

    def bias_or_zeros(self) -> Floats:
        return np.zeros(len(self.weight), np.float32) if self.bias is None else self.bias

    @staticmethod
    def stacked(*parts: "Linear") -> "Linear":
        weight = np.concatenate([part.weight for part in parts])
        if all(part.bias is None for part in parts):
            return Linear(weight)
        return Linear(weight, np.concatenate([part.bias_or_zeros() for part in parts]))


class Heads(NamedTuple):
    total: int
    kv: int  # So many key heads, each of which neighbouring heads share.
    size: int

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        return self.total * self.size, self.kv * self.size, self.kv * self.size


@dataclass(frozen=True)
class HeadNorm:
    """An RMS norm of each query and key head, before the rotary embedding."""

    query_gain: Floats  # [head_size]
    key_gain: Floats
    epsilon: float
    of_values: bool = False  # Each value head has one too, without gains.


class PositionScales(NamedTuple):
    """A query is multiplied by the factor of its position // period."""

    period: int
    factors: Floats


@dataclass(frozen=True)
class Rotary:
    """It turns a head's first `2 x pairs` channels, each with the one `pairs` away."""

    frequencies: Floats  # [pairs], radians a position
    gain: float = 1.0  # Of the turned channels, in both queries and keys.
    long_frequencies: Floats | None = None  # For a model that is loaded for long sequences.


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate) * up), or with no gate down(activation(up))."""

    gate: Linear | None
    up: Linear
    down: Linear
    output_gate: Linear | None = None  # The sigmoid of its one output multiplies the result.

    def scaled(self, inputs: Floats, outputs: float) -> "Mlp":
        gate, output_gate = (m and m.scaled_inputs(inputs) for m in (self.gate, self.output_gate))
        up, down = self.up.scaled_inputs(inputs), self.down.scaled_outputs(outputs)
        return Mlp(gate, up, down, output_gate)


@dataclass(frozen=True)
class Experts:
    """Gated MLPs, of which each token takes those that the router scores highest."""

    router: Linear
    expert: Callable[[int], Mlp]  # Reads one when it is needed.
    per_token: int
    renormalize: bool = True  # The chosen experts' scores are divided by their sum.
    sigmoid_scores: bool = False  # In place of a softmax. The router then has no bias.
    choice_bias: Floats | None = None  # It is added to sigmoid scores, for the choice only.
    swiglu_clamp: float | None = None  # With this bound, the activation is that of gpt-oss.

    def scaled(self, inputs: Floats, outputs: float) -> "Experts":
        def expert(index: int) -> Mlp:
            return self.expert(index).scaled(inputs, outputs)

        return replace(self, router=self.router.scaled_inputs(inputs), expert=expert)


@dataclass(frozen=True)
class Attention:
    query: Linear
    # Without these two, it reads the KV of the last layer that has them and the same window.
    key: Linear | None
    value: Linear | None
    out: Linear
    heads: Heads
    scale: float  # Of the scores.
    head_norm: HeadNorm | None = None
    rotary: Rotary | None = None
    # How many tokens each one attends to, itself included. None is all before it.
    window: int | None = None
    gate: Linear | None = None  # Its sigmoid multiplies the heads' results.
    sinks: Floats | None = None  # For each head, a logit that takes a share of the softmax.
    position_scales: PositionScales | None = None

    @property
    def projections(self) -> list[Linear]:
        return [part for part in (self.query, self.key, self.value, self.gate) if part]


@dataclass(frozen=True)
class ShortConvolution:
    """out(C * conv(B * x)), with a causal convolution of each channel by itself."""

    projection: Linear  # Gives B, C and x.
    taps: Floats  # [taps, hidden], the oldest token's first
    bias: Floats | None
    out: Linear

    @property
    def projections(self) -> list[Linear]:
        return [self.projection]


@dataclass(frozen=True)
class LinearAttention:
    """The gated delta net, or with `skip` Mamba-2. linear_attention.cpp has their formulas."""

    projections: list[Linear]  # q, k, v, z and a, and for the delta net b.
    heads: Heads  # The number of value heads, that of key heads, and the size of those.
    taps: Floats  # [taps, channels of q, k and v], the oldest token's first
    bias: Floats | None
    rates: Floats  # [value heads], as are the next two
    step_bias: Floats
    skip: Floats | None
    epsilon: float  # Of the norm before `out`.
    out: Linear


Mixer = Attention | ShortConvolution | LinearAttention  # The part that reads other tokens.


@dataclass(frozen=True)
class LayerEmbeddings:
    """Each layer's own embedding of a token: its part of `table`, plus its part of the projected
    input embedding under an RMS norm."""

    table: Callable[[slice], Floats]  # [these tokens, layers x size]
    projection: Linear
    gain: Floats  # [size]


@dataclass(frozen=True)
class EmbeddingBranch:
    """out(activation(gate(x)) * the layer's embedding), where x has had no norm."""

    gate: Linear
    out: Linear
    post_norm: Floats


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    # With both, they read the same input and their outputs are added.
    mlp: Mlp | None
    experts: Experts | None = None
    # The gains, [hidden], of an RMS norm on a branch's output before it joins the residual stream.
    mixer_post_norm: Floats | None = None
    mlp_post_norm: Floats | None = None
    post_norms_before_sum: tuple[Floats, Floats] | None = None  # Of the MLP, and of the experts.
    embedding: EmbeddingBranch | None = None  # It follows the MLP.
    output_scale: float = 1.0  # Of the whole stream. The last branch must have a post norm.

    @property
    def matrices(self) -> dict[str, list[Linear]]:
        """By their role, the projections that are multiplied together. Experts are left out."""
        roles: dict[str, list[Linear | None]] = {
            "input": [*self.mixer.projections],
            "output": [self.mixer.out],
        }
        if mlp := self.mlp:
            roles |= {"up": [mlp.gate, mlp.up], "down": [mlp.down]}
            roles |= {"output gate": [mlp.output_gate]}
        if branch := self.embedding:
            roles |= {"embedding gate": [branch.gate], "embedding output": [branch.out]}
        return {role: [*filter(None, parts)] for role, parts in roles.items() if any(parts)}


@dataclass(frozen=True)
class ImageInputs:
    """How a decoder takes the embeddings of a tower."""

    size: int
    filler_id: int = 0  # An image's tokens have this one's embedding for each layer.
    # M-RoPE: for each rotated pair, which of a token's three positions turns it.
    rotary_axes: tuple[int, ...] = ()
    is_bidirectional: bool = False  # In layers with a window, an image's tokens see each other.


@dataclass(frozen=True)
class Transformer:
    # These read a part when it is needed, so that a build never holds the whole model.
    embedding: Callable[[slice], Floats]  # [these tokens, hidden]
    layer: Callable[[int], Layer]
    head: Callable[[slice], Linear]  # The outputs for these tokens.
    vocab_size: int
    hidden_size: int
    num_layers: int
    max_positions: int
    norm_epsilon: float
    activation: Activation
    position_embedding: Floats | None = None  # [max_positions, hidden]
    long_positions: int | None = None  # In place of max_positions, with the long frequencies.
    sharing_layers: int = 0  # So many at the end read the KV of earlier ones. No others do.
    layer_embeddings: LayerEmbeddings | None = None
    logit_cap: float | None = None  # The logits become cap x tanh(logits / cap).
    stream_divisor: float = 1.0  # The residual stream is the checkpoint's, divided by this.
    images: ImageInputs | None = None
