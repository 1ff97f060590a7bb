"""The one form of encoder that graphs are built from. Text families and image towers fill it in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from operators.models.transformer import Activation, Attention, Floats, Linear, Mlp

EncoderPrecision = Literal["float32", "int8"]
# One sequence's inputs by name. The first axis of each is the token.
Tokens = Mapping[str, np.ndarray]
# The inputs of a graph, beside one for each of its tables.
STARTS, POSITIONS, PATCHES, EMBEDDINGS = "starts", "positions", "patches", "embeddings"


@dataclass(frozen=True)
class Norm:
    epsilon: float
    gain: Floats | None = None
    shift: Floats | None = None
    centred: bool = True  # A layer norm. Otherwise it is an RMS norm.


class Norms(NamedTuple):
    """A branch turns x into of_sum(x + after(branch(before(x))))."""

    before: Norm | None = None
    after: Norm | None = None
    of_sum: Norm | None = None


@dataclass(frozen=True)
class Clamped(Linear):
    """A matrix whose inputs and outputs are each held between a least and a most value."""

    input_bounds: tuple[float, float] = (-np.inf, np.inf)
    output_bounds: tuple[float, float] = (-np.inf, np.inf)


@dataclass(frozen=True)
class EncoderLayer:
    attention: Attention  # Its window reaches both ways. It has no gate, sinks or position scales.
    mlp: Mlp
    attention_norms: Norms
    mlp_norms: Norms


class Embedding(NamedTuple):
    read: Callable[[slice], Floats]  # [these rows, hidden]
    rows: int

    @staticmethod
    def of(table: Floats) -> "Embedding":
        return Embedding(table.__getitem__, len(table))


class Dense(NamedTuple):
    linear: Linear
    activation: Activation | None = None


class Merge(NamedTuple):
    """Joins so many neighbouring rows into one longer row. It must divide each sequence."""

    rows: int


@dataclass(frozen=True)
class Encoder:
    layer: Callable[[int], EncoderLayer]  # Reads one when it is needed.
    num_layers: int
    hidden_size: int
    activation: Activation
    # The first layer reads the sum of the next three. Each table has an int32 input of its name.
    tables: Mapping[str, Embedding] = field(default_factory=dict)
    patches: Linear | None = None  # It projects the input PATCHES.
    takes_embeddings: bool = False  # Whether there is an input EMBEDDINGS, [tokens, hidden].
    embedding_norm: Norm | None = None
    final_norm: Norm | None = None
    # For each rotated pair, the column of the input POSITIONS that turns it. Default: the first.
    rotary_axes: Sequence[int] | None = None
    # [heads, 2 x reach + 1]: what is added to each score, by the key's distance from the query.
    relative_bias: Floats | None = None
    causal: bool = False
    pooling: Literal["first", "last", "mean"] | None = None  # It leaves a row for each sequence.
    head: Sequence[Norm | Dense | Merge] = ()  # These follow the pooling.
