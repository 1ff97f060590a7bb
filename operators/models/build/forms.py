"""The number formats of a built graph: how each one multiplies by a matrix and stores KV."""

from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from operators.models.build.writer import GraphWriter
from operators.models.transformer import Floats, Linear

_BLOCK_SIZE = 32


@dataclass(frozen=True)
class Calibration:
    kv_scales: Floats  # [layers, 2, kv heads, head size]
    # For each matrix that reads a normalized residual stream: the mean of its input, and for
    # some, how far from that mean its values are kept.
    input_means: dict[str, Floats]
    input_ranges: dict[str, float]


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
    """Also outputs the mean input of each named matrix, and each row's farthest value from it."""

    sites: list[str] = field(default_factory=list)

    def linear(self, graph: GraphWriter, x: str, linear: Linear, site: str | None = None) -> str:
        if site:
            rows = graph.op("Flatten", x, axis=-1)
            mean = graph.op("ReduceMean", rows, graph.constant([0], np.int64), keepdims=0)
            distances = graph.op("Abs", graph.op("Sub", rows, mean))
            graph.expose(mean, f"{site}.mean")
            graph.expose(_row_peaks(graph, distances), f"{site}.peaks")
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
        x, bias = _centred(graph, x, linear, self.calibration, site)
        weights, scales = quantize_without_saturation(linear.weight)
        zero = graph.constant(128, np.uint8)
        has_range = site in self.calibration.input_ranges
        if site and has_range:
            # The norm has scaled each row already. With one scale from there on, the product and
            # its bias are a single pass.
            peak, step = graph.constant(1), self.calibration.input_ranges[site] / 127
        else:
            # A row of zeros divides to NaN here, but its peak of zero then cancels the result.
            peak, step = _row_peaks(graph, graph.op("Abs", x)), 1 / 127
            x = graph.op("Div", x, peak)
        product = graph.op(
            "ms.MatMulIntegerToFloat",
            graph.op("QuantizeLinear", x, graph.constant(step), zero),
            graph.constant(weights.T, np.int8),
            *(peak, graph.constant(scales * step), zero),
            *(("", graph.constant(bias)) if has_range and bias is not None else ()),
        )
        return product if has_range else _add_bias(graph, product, bias)


@dataclass(frozen=True)
class BlockInt8:
    """One scale for every 32 weights or activations: closer to float32, slower in batches."""

    name: ClassVar[str] = "int8-block"
    calibration: Calibration

    def linear(self, graph: GraphWriter, x: str, linear: Linear, site: str | None = None) -> str:
        blocks = _in_blocks(linear.weight)
        scales = _scales(np.abs(blocks).max(axis=-1))
        levels = np.rint(blocks / scales[..., None]) + 128
        return _add_bias(graph, _block_product(graph, x, linear, levels, scales, 8), linear.bias)


@dataclass(frozen=True)
class BlockInt4:
    """Half the bytes to read in each step, at a clear cost in quality."""

    name: ClassVar[str] = "int4-block"
    calibration: Calibration

    def linear(self, graph: GraphWriter, x: str, linear: Linear, site: str | None = None) -> str:
        if site == "head":  # Its errors would reach the logits directly.
            return RowInt8(self.calibration).linear(graph, x, linear, site)
        x, bias = _centred(graph, x, linear, self.calibration, site)
        levels, scales = quantize_to_4_bits(_in_blocks(linear.weight))
        packed = levels[..., 0::2] + 16 * levels[..., 1::2]
        return _add_bias(graph, _block_product(graph, x, linear, packed, scales, 4), bias)


def quantize_to_4_bits(blocks: Floats) -> tuple[Floats, Floats]:
    """Levels from 0 to 15 around 8, and of a few scales for each block, the one that errs least."""
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=-1)[..., None], axis=-1)
    peaks[peaks == 0] = 1
    best, least = peaks, np.full(peaks.shape, np.inf)
    for level_of_peak in (-9, -8.5, -8, -7.5, -7):  # The negative side has one more level.
        levels = np.rint(blocks * (level_of_peak / peaks)).clip(-8, 7)
        norms = np.maximum(np.square(levels).sum(axis=-1, keepdims=True), 1)
        scales = (levels * blocks).sum(axis=-1, keepdims=True) / norms
        error = np.square(levels * scales - blocks).sum(axis=-1, keepdims=True)
        best, least = np.where(error < least, scales, best), np.minimum(error, least)
    best[best == 0] = 1
    return np.rint(blocks / best).clip(-8, 7) + 8, best[..., 0]


def quantize_without_saturation(weight: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Round each row to int8 so that neighbouring pairs sum to at most 128.

    Without VNNI, x86 adds each two neighbouring uint8 x int8 products in 16 bits, and clips.
    Bounding the pairs prevents that, and costs less than half a bit.
    """
    pairs = weight[:, :-1:2] + weight[:, 1::2]
    scales = _scales(np.maximum(np.abs(weight).max(axis=1), np.abs(pairs).max(axis=1)))
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def _centred(
    graph: GraphWriter, x: str, linear: Linear, calibration: Calibration, site: str | None
) -> tuple[str, Floats | None]:
    """Much of the residual stream is the same for every token. Carrying that part in the bias
    leaves the few bits to the part that varies."""
    if not site:
        return x, linear.bias
    mean = calibration.input_means[site]
    return graph.op("Sub", x, graph.constant(mean)), linear.bias_or_zeros() + linear.weight @ mean


def _row_peaks(graph: GraphWriter, magnitudes: str) -> str:
    return graph.op("ReduceMax", magnitudes, graph.constant([-1], np.int64))


def _in_blocks(weight: Floats) -> Floats:
    padded = np.pad(weight, [(0, 0), (0, -weight.shape[1] % _BLOCK_SIZE)])
    return padded.reshape(len(weight), -1, _BLOCK_SIZE)


def _block_product(
    graph: GraphWriter, x: str, linear: Linear, levels: Floats, scales: Floats, bits: int
) -> str:
    return graph.op(
        "ms.MatMulNBits",
        x,
        graph.constant(levels, np.uint8),
        graph.constant(scales),
        K=linear.weight.shape[1],
        N=len(linear.weight),
        bits=bits,
        block_size=_BLOCK_SIZE,
        accuracy_level=4,
    )


def _scales(peaks: Floats) -> Floats:
    return np.where(peaks > 0, peaks / 127, 1).astype(np.float32)


def _add_bias(graph: GraphWriter, x: str, bias: Floats | None) -> str:
    return x if bias is None else graph.op("Add", x, graph.constant(bias))
