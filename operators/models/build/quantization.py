"""Turns a matrix into the constant inputs of a Linear operator, in float32, int16, int8 or int4.

Only elementwise numpy and our own operators are used. BLAS sums in an order that depends on the
CPU, and unlike nodes would then build graphs with different fingerprints.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from operators.kernels import layout
from operators.kernels.layout import BLOCK_WIDTH, GROUP_WIDTH, INT4_RUN_WIDTH, PANEL_COLUMNS
from operators.machine.cpus import available_cpus
from operators.models.build.eager import matmul
from operators.models.build.feedback import covariance, feedback_matrix
from operators.models.transformer import Floats, Linear

_SLICE_OUTPUTS = 512  # A slice of one group then stays in the CPU's cache.
# Added to the square of what each channel contributes to a product, as a share of the usual one.
# A channel that is quiet in the calibration text may be loud in another.
_CONTRIBUTION_FLOOR = 0.05
# Errors are fed back within this many inputs. The time for each weight grows with it.
_SPAN_WIDTH = 1024
# How far the samples' correlations are doubted, for as many samples as inputs.
_DAMPING = 0.5
_VITAL_WEIGHT = 8  # A vital row counts as this many typical ones, whatever its length.
# A group's scale is fixed before feedback moves its weights, so its runs' scales leave room.
_USUAL_RUN_SCALE = 14.5
_INT16_LENGTH = 32700  # Of a group's levels; see Int16 in linear_formats.h.

_Rounded = tuple[NDArray[np.uint8], Floats]  # A group's packed weights, and its scales.


class PackedMatrix(NamedTuple):
    weights: NDArray[np.uint8]
    bias: Floats
    scales: Floats | None = None
    transform: Floats | None = None


def pack_float32(linear: Linear) -> PackedMatrix:
    weights = layout.padded(linear.weight, PANEL_COLUMNS, BLOCK_WIDTH).T
    return PackedMatrix(layout.pack_float32(weights), layout.pack_bias(linear.bias_or_zeros()))


def quantize(
    linear: Linear, samples: Floats, bits: int, vital: Floats | None = None
) -> PackedMatrix:
    """`samples` are typical rows of the matrix's input. `vital` are a few untypical ones, from
    which int4 also steers its errors away."""
    lengths = row_lengths(linear.weight)
    slices = (
        _pieces(array, _SLICE_OUTPUTS) for array in (linear.weight, shortening(lengths, lengths))
    )
    energy = sum(
        np.square(rows * factors).sum(axis=0) for rows, factors in zip(*slices, strict=True)
    )
    return Quantizer(samples, np.asarray(energy), bits, vital).pack(linear)


def row_lengths(weight: Floats) -> Floats:
    squares = [np.square(rows).sum(axis=1) for rows in _pieces(weight, _SLICE_OUTPUTS)]
    return np.asarray(np.sqrt(np.concatenate(squares)))


def shortening(lengths: Floats, usual_lengths: Floats) -> Floats:
    """A factor for each row that cuts a huge one down to size, before statistics are taken.

    Each output has scales of its own, so a few huge rows should not choose the gains for all.
    """
    longest = 2 * np.quantile(usual_lengths, 0.9, method="higher")
    return np.asarray(np.minimum(1, longest / (lengths + 1e-30))[:, None], np.float32)


class Quantizer:
    """The kernel subtracts the samples' mean from each row, multiplies by a gain, and applies a
    Hadamard transform. The weights here undo all three."""

    def __init__(
        self, samples: Floats, energy: Floats, bits: int, vital: Floats | None = None
    ) -> None:
        """`energy` is each input's sum of squared weights, over the whole matrix."""
        samples, energy = layout.padded(samples, 1, BLOCK_WIDTH), layout.padded(energy, BLOCK_WIDTH)
        self._bits, self._mean, variance = bits, samples.mean(axis=0), samples.var(axis=0)
        # Random signs keep a pattern in the channels from lining up with the transform.
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(energy))
        self.gain = balancing_gain(variance, energy) * signs
        self._feedback: list[Floats] = []
        if bits == 4:
            unit = self.gain / np.sqrt(variance.mean() + 1e-30)
            rows = (samples - self._mean) * unit
            if vital is not None:
                extra = (layout.padded(vital, 1, BLOCK_WIDTH) - self._mean) * unit
                weight = _VITAL_WEIGHT * np.square(rows).mean()
                extra *= np.sqrt(weight / (np.square(extra).mean(axis=1, keepdims=True) + 1e-30))
                rows = np.concatenate([rows, extra])
            inputs = _pieces(rows.T, _SPAN_WIDTH)
            variances = _pieces(_contributions(variance, energy), _SPAN_WIDTH)
            with ThreadPoolExecutor(available_cpus()) as pool:
                self._feedback = list(pool.map(_feedback_for, inputs, variances))

    def pack(self, linear: Linear) -> PackedMatrix:
        """Of the matrix, or of some of its outputs."""
        weight = layout.padded(linear.weight, PANEL_COLUMNS, BLOCK_WIDTH)
        with ThreadPoolExecutor(available_cpus()) as pool:
            parts = pool.map(self._pack_slice, _pieces(weight, _SLICE_OUTPUTS))
            weights, scales, bias = map(np.concatenate, zip(*parts, strict=True))
        bias += layout.pack_bias(linear.bias_or_zeros())
        return PackedMatrix(weights, bias, scales, np.stack([self._mean, self.gain]))

    def _pack_slice(self, rows: Floats) -> tuple[NDArray[np.uint8], Floats, Floats]:
        groups, bias = [], np.zeros(len(rows), np.float32)
        for start in range(0, rows.shape[1], GROUP_WIDTH):
            inputs = slice(start, start + GROUP_WIDTH)
            group = np.ascontiguousarray(rows[:, inputs].T)
            bias += (group * self._mean[inputs, None]).sum(axis=0)
            groups.append(hadamard(group / (self.gain[inputs, None] * hadamard_size(len(group)))))
        round_group = _round_to_int8 if self._bits == 8 else _round_to_int16
        rounded = [] if self._feedback else list(map(round_group, groups))
        for span, feedback in enumerate(self._feedback):
            first = span * _SPAN_WIDTH // GROUP_WIDTH
            rounded += _round_to_int4(groups[first : first + _SPAN_WIDTH // GROUP_WIDTH], feedback)
        blocks, scales = zip(*rounded, strict=True)
        packed_scales = layout.pack_scales(np.stack(scales))
        return np.concatenate(blocks, axis=1), packed_scales, layout.pack_bias(bias)


def balancing_gain(energy: Floats, other_energy: Floats) -> Floats:
    """What to multiply one side of a dot product by, and divide the other by, for each channel.

    Rounding error grows with the product of the two sides' lengths, and this makes that least.
    """
    return np.asarray(np.sqrt(_relative(other_energy) / _contributions(energy, other_energy)))


def hadamard(x: Floats) -> Floats:
    """The kernel's transform, along the first axis."""
    source, target = x.copy(), np.empty(x.shape, x.dtype)
    for stage in range(hadamard_size(len(x)).bit_length() - 1):
        pairs, results = (array.reshape(len(x) >> stage + 1, 2, -1) for array in (source, target))
        np.add(pairs[:, 0], pairs[:, 1], out=results[:, 0])
        np.subtract(pairs[:, 0], pairs[:, 1], out=results[:, 1])
        source, target = target, source
    return source


def hadamard_size(width: int) -> int:
    return width & -width


def _contributions(energy: Floats, other_energy: Floats) -> Floats:
    """The size of each channel's term in a dot product. It is the same however the model splits a
    factor between the two sides, so a channel's being an outlier on one side costs nothing."""
    squares = _relative(energy) * _relative(other_energy)
    usual = np.square(np.sqrt(squares).mean(axis=-1, keepdims=True))
    return np.asarray(np.sqrt(squares + _CONTRIBUTION_FLOOR * usual))


def _relative(energy: Floats) -> Floats:
    return np.asarray(energy / (energy.mean(axis=-1, keepdims=True) + 1e-30) + 1e-12)


def _pieces(array: Floats, size: int) -> list[Floats]:
    return np.split(array, range(size, len(array), size))


def _feedback_for(inputs: Floats, variances: Floats) -> Floats:
    """For a span's [inputs, samples], before the Hadamard transform. The fewer the samples, the
    nearer their covariance is drawn to that of unrelated channels with these variances."""
    estimate = covariance(np.concatenate(list(map(hadamard, _pieces(inputs, GROUP_WIDTH)))))
    doubt = np.float32(_DAMPING * len(inputs) / inputs.shape[1] + 0.01)
    for start in range(0, len(inputs), GROUP_WIDTH):
        group = slice(start, start + GROUP_WIDTH)
        estimate[group, group] += doubt * hadamard(hadamard(np.diag(variances[group])).T)
    return feedback_matrix(estimate)


def _round_to_int16(group: Floats) -> _Rounded:
    lengths = np.sqrt(np.square(group, dtype=np.float64).sum(axis=0)).astype(np.float32)
    scales = np.maximum(lengths, 1e-30) / _INT16_LENGTH
    return layout.pack_int16(np.rint(group / scales).astype(np.int16)), scales


def _round_to_int8(group: Floats) -> _Rounded:
    longest = layout.longest_halves(group)
    scales = np.maximum(_scale_for(group, 127), longest / layout.INT8_HALF_LENGTH)
    return layout.pack_int8(np.rint(group / scales).astype(np.int8)), scales


def _round_to_int4(groups: list[Floats], feedback: Floats) -> list[_Rounded]:
    """A span's groups, each [inputs, outputs]. A block first takes on the errors before it."""
    rounded, errors = [], np.empty((len(feedback), groups[0].shape[1]), np.float32)
    for first, group in zip(range(0, len(feedback), GROUP_WIDTH), groups, strict=True):
        shares = feedback[first : first + len(group)]
        wanted = group + matmul(shares[:, :first], errors[:first]) if first else group
        scales = _scale_for(wanted, 8 * _USUAL_RUN_SCALE)
        blocks = []
        for start in range(0, len(group), BLOCK_WIDTH):
            block, earlier = slice(start, start + BLOCK_WIDTH), slice(first, first + start)
            values = wanted[block]
            if start:
                values = values + matmul(shares[block, earlier], errors[earlier])
            packed, stored = _round_block(values / scales)
            errors[first:][block] = group[block] - stored * scales
            blocks.append(packed)
        rounded.append((np.concatenate(blocks, axis=1), scales))
    return rounded


def _round_block(block: Floats) -> tuple[NDArray[np.uint8], Floats]:
    """Its packed form, and the values that this stands for."""
    # The axes are runs, fours of inputs, halves, the two inputs of a half in a four, and outputs.
    runs = block.reshape(-1, INT4_RUN_WIDTH // 4, 2, 2, block.shape[1])
    high, low = (f(f(runs, axis=1), axis=2) for f in (np.max, np.min))
    # The largest weight goes to the negative side, which has one more level.
    is_negated = high > -low
    signs = np.where(is_negated, np.float32(-1), np.float32(1))
    nearest = np.searchsorted(layout.INT4_SCALES, np.maximum(high, -low) / 8)

    def rounded(indices: np.ndarray) -> tuple[Floats, Floats]:
        scales = (layout.INT4_SCALES[indices] * signs)[:, None, :, None]
        levels = np.rint(runs / scales).clip(-8, 7)
        return levels, levels * scales

    tried = np.stack([nearest + n for n in (-1, 0, 1)]).clip(0, len(layout.INT4_SCALES) - 1)
    errors = [np.square(rounded(each)[1] - runs).sum(axis=1).sum(axis=2) for each in tried]
    best = np.take_along_axis(tried, np.argmin(errors, axis=0)[None], axis=0)[0]
    levels, stored = (array.reshape(block.shape) for array in rounded(best))
    codes = best + len(layout.INT4_SCALES) * is_negated
    return layout.pack_int4(levels.astype(np.int8), codes.astype(np.uint8)), stored


def _scale_for(values: Floats, levels: float) -> Floats:
    return np.asarray(np.maximum(np.abs(values).max(axis=0), 1e-30) / levels)
