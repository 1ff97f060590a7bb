"""MXFP4 weights: 4-bit floats, with a power of two for each 32 inputs."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from operators.models.transformer import Floats, Indices, Linear

BLOCK_INPUTS = 32
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_PAIRS = np.stack([np.tile(_VALUES, 16), _VALUES.repeat(16)], axis=1)  # Of each byte.


@dataclass(frozen=True, kw_only=True)
class Mxfp4Linear(Linear):
    """It keeps the published bits beside their float32 values, so that they need no new rounding.

    A change that those bits cannot follow gives a plain Linear.
    """

    codes: NDArray[np.uint8]  # [outputs, inputs / 2], the low nibble first
    exponents: NDArray[np.uint8]  # [outputs, inputs / 32], with a bias of 127
    input_scale: Floats  # `weight` has been multiplied by it.

    @staticmethod
    def of(blocks: np.ndarray, exponents: np.ndarray, bias: Floats | None) -> "Mxfp4Linear":
        """`blocks` is [outputs, inputs / 32, 16]."""
        weight = _PAIRS.take(blocks, axis=0).reshape(*exponents.shape, BLOCK_INPUTS)
        weight *= np.ldexp(np.float32(1), exponents.astype(np.int32) - 127)[..., None]
        weight, codes = weight.reshape(len(blocks), -1), blocks.reshape(len(blocks), -1)
        ones = np.ones(weight.shape[1], np.float32)
        return Mxfp4Linear(weight, bias, codes=codes, exponents=exponents, input_scale=ones)

    def scaled_inputs(self, scale: Floats) -> "Mxfp4Linear":
        return replace(self, weight=self.weight * scale, input_scale=self.input_scale * scale)

    def outputs(self, which: Indices) -> "Mxfp4Linear":
        some, codes, exponents = super().outputs(which), self.codes[which], self.exponents[which]
        return replace(self, weight=some.weight, bias=some.bias, codes=codes, exponents=exponents)
