"""The order in which the kernels read weights and KV. The *_formats.h files are the other side."""

import numpy as np
from numpy.typing import NDArray

from scheduler.cache.prefixes import PAGE_TOKENS

LANES = 16
PANEL_COLUMNS = 32
BLOCK_WIDTH = 64
GROUP_WIDTH = 256  # Inputs that share a float scale.
INT4_RUN_WIDTH = 32  # Inputs that share a byte of scales.
# What the code of a half of a run stands for. Codes from 8 on are the same, negated.
INT4_SCALES = np.array([7, 8, 9, 10, 11, 12, 13, 15], np.float32)
INT8_HALF_LENGTH = 202.5  # Before rounding, no half of a part is longer; see byte_products.h.
MAX_KEY_SIZE = 256  # Of a LinearAttention operator.
ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "relu": 4, "sigmoid": 5}
ACTIVATIONS["clamped_swiglu"] = 6
NO_NORM, RMS_NORM, LAYER_NORM = range(3)


def padded(array: np.ndarray, *multiples: int) -> np.ndarray:
    """With zeros up to a multiple along each axis."""
    extra = [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)]
    return np.pad(array, extra) if any(after for _, after in extra) else array


def interleave(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    """The outputs of a gated matrix, along the first axis: each panel has 16 of each."""
    multiples, rest = (LANES, *[1] * (gate.ndim - 1)), gate.shape[1:]
    panels = -(-len(gate) // LANES)  # numpy cannot infer it for an update of rank 0.
    halves = [padded(half, *multiples).reshape(panels, LANES, *rest) for half in (gate, up)]
    return np.concatenate(halves, axis=1).reshape(panels * PANEL_COLUMNS, *rest)


def longest_halves(weights: np.ndarray) -> np.ndarray:
    """The greatest Euclidean length of a half of a part, for each output of [inputs, outputs]."""
    squares = np.square(weights).reshape(-1, LANES // 4, 2, 2, weights.shape[1])
    return np.asarray(np.sqrt(squares.sum(axis=1).sum(axis=2).max(axis=(0, 1))))


def pack_bias(bias: np.ndarray) -> np.ndarray:
    return padded(bias, PANEL_COLUMNS).reshape(-1, PANEL_COLUMNS)


def pack_scales(scales: np.ndarray) -> np.ndarray:
    """From [groups, outputs]."""
    return np.ascontiguousarray(scales.reshape(len(scales), -1, PANEL_COLUMNS).swapaxes(0, 1))


# These take [inputs, outputs], padded to whole blocks and panels, and give [panels, blocks, bytes].


def pack_float32(weights: NDArray[np.float32]) -> NDArray[np.uint8]:
    return _blocks(weights.reshape(len(weights), -1, PANEL_COLUMNS).swapaxes(0, 1), len(weights))


def pack_int16(levels: NDArray[np.int16]) -> NDArray[np.uint8]:
    pairs = levels.reshape(len(levels) // 2, 2, -1, PANEL_COLUMNS)
    return _blocks(pairs.transpose(2, 0, 3, 1), len(levels))


def pack_int8(levels: NDArray[np.int8]) -> NDArray[np.uint8]:
    """The levels must keep to INT8_HALF_LENGTH."""
    return _blocks(_lanes(levels.view(np.uint8) ^ 0x80).swapaxes(0, 1), len(levels))


def pack_int4(levels: NDArray[np.int8], codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Levels are from -8 to 7, and the scales' codes are [inputs / 32, 2 halves, outputs]."""
    lanes = _lanes((levels + 8).view(np.uint8))
    nibbles = (lanes[0::2] | lanes[1::2] << 4).swapaxes(0, 1)
    by_block = codes.reshape(len(codes) // 2, 2, 2, -1, 2, LANES)
    runs = by_block[..., 0, :] | by_block[..., 1, :] << 4  # [blocks, runs, halves, panels, lanes]
    parts = [_blocks(part, len(levels)) for part in (runs.transpose(3, 0, 4, 2, 1), nibbles)]
    return np.concatenate(parts, axis=2)


def pack_mxfp4(codes: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """From [outputs, inputs / 2] and [outputs, inputs / 32], as they are published."""

    def spread(four: np.ndarray) -> np.ndarray:
        """Gives each of four nibbles a byte of its own."""
        pairs = (four | four << 8) & 0x00FF00FF
        return np.asarray((pairs | pairs << 4) & 0x0F0F0F0F)

    eights = np.ascontiguousarray(padded(codes, PANEL_COLUMNS, BLOCK_WIDTH // 2)).view("<u4")
    lanes = spread(eights & 0xFFFF) | spread(eights >> 16) << 4
    parts = padded(exponents, PANEL_COLUMNS, BLOCK_WIDTH // INT4_RUN_WIDTH), lanes
    panels = (part.reshape(-1, PANEL_COLUMNS, part.shape[1]).swapaxes(1, 2) for part in parts)
    return np.concatenate([_blocks(part, 8 * lanes.shape[1]) for part in panels], axis=2)


def pack_update(
    down: np.ndarray, up: np.ndarray, bias: np.ndarray
) -> tuple[list[int], NDArray[np.float32]]:
    """An adapter's row of the table without its offset, and its weights; see adapters.h.

    `down` is [rank, inputs], and `up` is [outputs, rank].
    """
    extra = -len(down) % LANES if len(down) else LANES  # A bias alone has no ranks.
    down = np.pad(down, [(0, extra), (0, 0)])
    up, rank = np.pad(up, [(0, -len(up) % PANEL_COLUMNS), (0, extra)]), len(down)
    vectors = up.reshape(-1, LANES, rank).swapaxes(1, 2)
    is_used = np.asarray(vectors.any(axis=2))
    first, end = is_used.argmax(axis=1), rank - is_used[:, ::-1].argmax(axis=1)
    depth = int(((end - first) * is_used.any(axis=1)).max())
    first = np.minimum(first, rank - depth)
    spans = np.take_along_axis(vectors, (first[:, None] + np.arange(depth))[..., None], axis=1)
    parts = (
        down.reshape(-1, LANES, down.shape[1]).swapaxes(1, 2),
        np.concatenate([pack_bias(bias).reshape(-1, 1, LANES), spans], axis=1),
    )
    weights = np.concatenate([part.reshape(-1, LANES) for part in parts], dtype=np.float32)
    return [rank // LANES, depth, *first.tolist()], weights


def page_head_bytes(head_size: int, bits: int) -> int:
    """One KV head's share of a page in one layer: keys, values and a float scale for each."""
    return 2 * PAGE_TOKENS * (padded_head_size(head_size) * bits // 8 + 4)


def linear_attention_bytes(convolution: int, heads: int, key_size: int, value_size: int) -> int:
    """One layer's state: so many bytes of the convolution's inputs, and each head's matrix."""
    aligned = convolution + -convolution % (4 * LANES)
    return aligned + 4 * heads * key_size * padded_head_size(value_size)


def padded_head_size(head_size: int) -> int:
    return head_size + -head_size % LANES


def _lanes(levels: np.ndarray) -> NDArray[np.uint32]:
    """[inputs / 4, panels, columns], with the bytes of four inputs in each."""
    first, second, third, fourth = (levels[n::4].astype("<u4") for n in range(4))
    lanes: NDArray[np.uint32] = first | second << 8 | third << 16 | fourth << 24
    return lanes.reshape(len(lanes), -1, PANEL_COLUMNS)


def _blocks(panels: np.ndarray, inputs: int) -> NDArray[np.uint8]:
    as_bytes = np.ascontiguousarray(panels).view(np.uint8)
    return as_bytes.reshape(len(panels), inputs // BLOCK_WIDTH, -1)
