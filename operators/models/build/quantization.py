"""Turns a matrix into the constant inputs of a Linear operator, in float32, int8 or int4.

Only elementwise numpy is used. BLAS sums in an order that depends on the CPU, and unlike nodes
would then build graphs with different fingerprints.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from operators.cpus import available_cpus
from operators.kernels import layout
from operators.kernels.layout import BLOCK_WIDTH, GROUP_WIDTH, INT4_PART_WIDTH, PANEL_COLUMNS
from operators.models.transformer import Floats, Linear

_SLICE_OUTPUTS = 512  # A slice of one group then stays in the CPU's cache.
# Added to each channel's variance, as a share of the mean variance. A channel that is quiet in
# the calibration text may be loud in another.
_VARIANCE_FLOOR = 0.05


class PackedMatrix(NamedTuple):
    weights: NDArray[np.uint8]
    bias: Floats
    scales: Floats | None = None
    transform: Floats | None = None


def pack_float32(linear: Linear) -> PackedMatrix:
    weights = layout.padded(linear.weight, PANEL_COLUMNS, BLOCK_WIDTH).T
    return PackedMatrix(layout.pack_float32(weights), layout.pack_bias(linear.bias_or_zeros()))


def quantize(linear: Linear, samples: Floats, bits: int) -> PackedMatrix:
    """`samples` are rows of the matrix's input. The kernel subtracts their mean from each row,
    multiplies by a gain, and applies a Hadamard transform. The weights here undo all three."""
    weight = layout.padded(linear.weight, PANEL_COLUMNS, BLOCK_WIDTH)
    samples = layout.padded(samples, 1, BLOCK_WIDTH)
    slices = np.split(weight, range(_SLICE_OUTPUTS, len(weight), _SLICE_OUTPUTS))
    mean = samples.mean(axis=0)
    energy = sum(np.square(rows).sum(axis=0) for rows in slices)
    # Random signs keep a pattern in the channels from lining up with the transform.
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(mean))
    gain = balancing_gain(samples.var(axis=0), np.asarray(energy)) * signs

    with ThreadPoolExecutor(available_cpus()) as pool:
        parts = pool.map(lambda rows: _quantize_slice(rows, mean, gain, bits), slices)
        weights, scales, bias = map(np.concatenate, zip(*parts, strict=True))
    bias += layout.pack_bias(linear.bias_or_zeros())
    return PackedMatrix(weights, bias, scales, np.stack([mean, gain]))


def balancing_gain(energy: Floats, other_energy: Floats) -> Floats:
    """What to multiply one side of a dot product by, and divide the other by, for each channel.

    Rounding error grows with the product of the two sides' lengths, and this makes that least.
    """

    def relative(values: Floats) -> Floats:
        return np.asarray(values / (values.mean(axis=-1, keepdims=True) + 1e-30) + _VARIANCE_FLOOR)

    return np.asarray(np.sqrt(np.sqrt(relative(other_energy) / relative(energy))))


def hadamard(x: Floats) -> Floats:
    """The kernel's transform, along the first axis."""
    source, target = x.copy(), np.empty(x.shape, x.dtype)
    for stage in range(_hadamard_size(len(x)).bit_length() - 1):
        pairs, results = (array.reshape(len(x) >> stage + 1, 2, -1) for array in (source, target))
        np.add(pairs[:, 0], pairs[:, 1], out=results[:, 0])
        np.subtract(pairs[:, 0], pairs[:, 1], out=results[:, 1])
        source, target = target, source
    return source


def _hadamard_size(width: int) -> int:
    return width & -width


def _quantize_slice(
    rows: Floats, mean: Floats, gain: Floats, bits: int
) -> tuple[NDArray[np.uint8], Floats, Floats]:
    blocks, scales, bias = [], [], np.zeros(len(rows), np.float32)
    for start in range(0, len(mean), GROUP_WIDTH):
        inputs = slice(start, start + GROUP_WIDTH)
        group = np.ascontiguousarray(rows[:, inputs].T)
        bias += (group * mean[inputs, None]).sum(axis=0)
        group = hadamard(group / (gain[inputs, None] * _hadamard_size(len(group))))
        packed, scale = _round_to_int8(group) if bits == 8 else _round_to_int4(group)
        blocks.append(packed)
        scales.append(scale)
    return np.concatenate(blocks, 1), layout.pack_scales(np.stack(scales)), layout.pack_bias(bias)


def _round_to_int8(group: Floats) -> tuple[NDArray[np.uint8], Floats]:
    scales = _scale_for(group, 127)
    return layout.pack_int8(np.rint(group / scales).astype(np.int8)), scales


def _round_to_int4(group: Floats) -> tuple[NDArray[np.uint8], Floats]:
    parts = group.reshape(-1, INT4_PART_WIDTH, group.shape[1])
    ideal = _best_int4_scales(parts)
    scales = _scale_for(ideal, 127)
    part_scales = np.rint(ideal / scales)
    part_scales[part_scales == 0] = 1
    levels = np.rint(parts / (part_scales * scales)[:, None]).clip(-8, 7).reshape(group.shape)
    return layout.pack_int4(levels.astype(np.int8), part_scales.astype(np.int8)), scales


def _best_int4_scales(parts: Floats) -> Floats:
    """Of a few scales for each part, the one that errs least. Each puts the largest weight on the
    negative side, which has one more level."""
    high, low = parts.max(axis=1), parts.min(axis=1)
    peaks = np.where(high > -low, high, np.minimum(low, -1e-30))
    best: Floats = np.zeros_like(peaks)
    explained = np.zeros_like(peaks)
    for level_of_peak in (-9, -8.5, -8, -7.5, -7):
        levels = np.rint(parts * (level_of_peak / peaks)[:, None]).clip(-8, 7)
        overlap = (levels * parts).sum(axis=1)
        scales = overlap / np.maximum(np.square(levels).sum(axis=1), 1)
        best = np.where(overlap * scales > explained, scales, best)
        explained = np.maximum(overlap * scales, explained)
    return best


def _scale_for(values: Floats, levels: int) -> Floats:
    return np.asarray(np.maximum(np.abs(values).max(axis=0), 1e-30) / levels)
