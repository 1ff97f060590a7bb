"""The number formats of a built graph: how each one multiplies by a matrix and stores KV."""

from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from operators.models.build.writer import GraphWriter
from operators.models.transformer import Floats, Linear


@dataclass(frozen=True)
class Calibration:
    kv_scales: Floats  # [layers, 2, kv heads, head size]
    input_means: dict[str, Floats]  # For each matrix that reads a normalized residual stream.


class Form(Protocol):
    name: ClassVar[str]

    @property
    def calibration(self) -> Calibration | None:
        """Present in a quantized form, which then also keeps its KV in int8."""

    def linear(self, graph: GraphWriter, x: str, linear: Linear, site: str | None = None) -> str:
        """Multiply `x` by the matrix. `site` names it if `x` comes straight from a norm."""


@dataclass(frozen=True)
class Float32:
    name: ClassVar[str] = "float32"
    calibration: None = None

    def linear(self, graph: GraphWriter, x: str, linear: Linear, site: str | None = None) -> str:
        return _add_bias(graph, graph.op("MatMul", x, graph.constant(linear.weight.T)), linear.bias)


@dataclass(frozen=True)
class ObservedFloat32(Float32):
    """Also outputs the mean input of each named matrix, for calibration."""

    sites: list[str] = field(default_factory=list)

    def linear(self, graph: GraphWriter, x: str, linear: Linear, site: str | None = None) -> str:
        if site:
            rows = graph.op("Flatten", x, axis=-1)
            mean = graph.op("ReduceMean", rows, graph.constant([0], np.int64), keepdims=0)
            graph.expose(mean, site)
            self.sites.append(site)
        return super().linear(graph, x, linear)


@dataclass(frozen=True)
class RowInt8:
    """One scale for each row of activations and one for each output channel of weights.

    No scale spans rows, so a sequence's logits do not depend on its neighbours in a batch.
    """

    name: ClassVar[str] = "int8-row"
    calibration: Calibration

    def linear(self, graph: GraphWriter, x: str, linear: Linear, site: str | None = None) -> str:
        bias = linear.bias
        if site:
            # Much of the residual stream is the same for every token. Carrying that part in the
            # bias leaves the 8 bits to the part that varies.
            mean = self.calibration.input_means[site]
            x = graph.op("Sub", x, graph.constant(mean))
            bias = linear.bias_or_zeros() + linear.weight @ mean
        weights, scales = quantize_without_saturation(linear.weight)
        zero = graph.constant(128, np.uint8)
        peak = graph.op("ReduceMax", graph.op("Abs", x), graph.constant([-1], np.int64))
        # A row of zeros divides to NaN here, but its peak of zero then cancels the result.
        rows = graph.op("QuantizeLinear", graph.op("Div", x, peak), graph.constant(1 / 127), zero)
        product = graph.op(
            "ms.MatMulIntegerToFloat",
            rows,
            graph.constant(weights.T, np.int8),
            peak,
            graph.constant(scales / 127),
            zero,
        )
        return _add_bias(graph, product, bias)


@dataclass(frozen=True)
class BlockInt8:
    """One scale for every 32 weights or activations: closer to float32, slower in batches."""

    name: ClassVar[str] = "int8-block"
    block_size: ClassVar[int] = 32
    calibration: Calibration

    def linear(self, graph: GraphWriter, x: str, linear: Linear, site: str | None = None) -> str:
        outputs, inputs = linear.weight.shape
        padded = np.pad(linear.weight, [(0, 0), (0, -inputs % self.block_size)])
        blocks = padded.reshape(outputs, -1, self.block_size)
        scales = _scales(np.abs(blocks).max(axis=-1))
        product = graph.op(
            "ms.MatMulNBits",
            x,
            graph.constant(np.rint(blocks / scales[..., None]) + 128, np.uint8),
            graph.constant(scales),
            K=inputs,
            N=outputs,
            bits=8,
            block_size=self.block_size,
            accuracy_level=4,
        )
        return _add_bias(graph, product, linear.bias)


def quantize_without_saturation(weight: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Round each row to int8 so that neighbouring pairs sum to at most 128.

    Without VNNI, x86 adds each two neighbouring uint8 x int8 products in 16 bits, and clips.
    Bounding the pairs prevents that, and costs less than half a bit.
    """
    pairs = weight[:, :-1:2] + weight[:, 1::2]
    scales = _scales(np.maximum(np.abs(weight).max(axis=1), np.abs(pairs).max(axis=1)))
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def _scales(peaks: Floats) -> Floats:
    return np.where(peaks > 0, peaks / 127, 1).astype(np.float32)


def _add_bias(graph: GraphWriter, x: str, bias: Floats | None) -> str:
    return x if bias is None else graph.op("Add", x, graph.constant(bias))
