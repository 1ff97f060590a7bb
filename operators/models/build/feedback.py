"""Error feedback, as in GPTQ: later weights make up for the rounding of earlier ones.

Inputs are correlated, so most of an error in one weight can be undone by changing others. A block
of inputs is rounded at a time, and the changes come from a block LDL factor of their covariance.
"""

import numpy as np

from operators.kernels.layout import BLOCK_WIDTH, GROUP_WIDTH
from operators.models.build.eager import matmul
from operators.models.transformer import Floats


def covariance(centred: Floats) -> Floats:
    """Of [inputs, samples]. Only the groups on and above the diagonal are filled in."""
    result = np.zeros((len(centred), len(centred)), np.float32)
    for start in range(0, len(centred), GROUP_WIDTH):
        end = start + GROUP_WIDTH
        result[:end, start:end] = matmul(centred[:end], centred[start:end].T)
    return result / np.float32(centred.shape[1])


def feedback_matrix(covariance: Floats) -> Floats:
    """[inputs, inputs]: the share of each earlier block's errors that a weight takes on.

    It is the transpose of U, less the identity, where the covariance is U D U' with U upper
    triangular and D block-diagonal. Only the covariance's upper blocks are read.
    """
    size = len(covariance)
    upper, scaled = np.zeros((2, size, size), np.float32)  # U and U D.
    for end in range(size, 0, -BLOCK_WIDTH):
        start = end - BLOCK_WIDTH
        column = covariance[:end, start:end]
        if end < size:
            column = column - matmul(upper[:end, end:], scaled[start:end, end:].T)
        if start:
            scaled[:start, start:end] = column[:start]
            upper[:start, start:end] = matmul(column[:start], _inverse(column[start:]))
    return np.ascontiguousarray(upper.T)


def _inverse(positive_definite: Floats) -> Floats:
    """By Gauss-Jordan elimination, because LAPACK's bits depend on the CPU."""
    size = len(positive_definite)
    both = np.concatenate([positive_definite, np.eye(size)], axis=1)
    for pivot in range(size):
        row = both[pivot] / both[pivot, pivot]
        both -= both[:, pivot, None] * row
        both[pivot] = row
    return both[:, size:].astype(np.float32)
