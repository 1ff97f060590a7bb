"""FP8 weights, which have a scale for the whole matrix, for each output, or for each block."""

from collections.abc import Sequence

import numpy as np

from operators.interface.errors import ModelLoadError
from operators.models.transformer import Floats
from operators.models.weights.stored import StoredTensor

# These follow a tensor's name. Despite the first one's name, both multiply the weights.
SCALE_SUFFIXES = "_scale_inv", "_scale"


def dequantized(
    weight: StoredTensor, scale: StoredTensor, block: Sequence[int], rows: slice
) -> Floats:
    """`block` has the sizes of a block along the last two axes. Those at the edges may be cut."""
    stored, shape = scale.read(), weight.shape
    if scale.dtype == "U8":  # These are powers of two, from a tool that lacks a type for those.
        stored = stored.view("float8_e8m0fnu")
    scales = stored.astype(np.float32)
    scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.ndim))
    mismatch = ModelLoadError(
        f"tensor {scale.name!r} has shape {scale.shape}, which does not fit weights of {shape} "
        f"and a weight_block_size of {list(block) or None}"
    )
    if scales.ndim != len(shape):
        raise mismatch
    block_sizes = [*[1] * len(shape), *block][-len(shape) :]
    for axis, (length, size) in enumerate(zip(shape, block_sizes, strict=True)):
        if (count := scales.shape[axis]) == 1:
            continue
        if count not in (length, -(-length // size)):
            raise mismatch
        indices = np.arange(length) // (1 if count == length else size)
        scales = scales.take(indices[rows] if axis == 0 else indices, axis)
    return np.asarray(weight.read(rows).astype(np.float32) * scales)
