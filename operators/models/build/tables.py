"""Matrices with a row for each token. They are read and written in slices, never held whole."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from operators.kernels import layout
from operators.kernels.layout import GROUP_WIDTH, PANEL_COLUMNS
from operators.models.build.quantization import (
    PackedMatrix,
    hadamard,
    hadamard_size,
    pack_float32,
    row_lengths,
    shortening,
)
from operators.models.build.writer import DOMAIN, GraphWriter
from operators.models.transformer import Floats, Linear

SLICE_TOKENS = 4096
_USUAL_TOKENS = 2048  # The first so many rows tell how long a usual one is.
_LANE_BYTES = 4  # Of one output, these lie together in a packed int8 matrix.


@dataclass(frozen=True)
class Table:
    read: Callable[[slice], Linear]
    tokens: int

    def slices(self) -> Iterator[Linear]:
        return (
            self.read(slice(at, at + SLICE_TOKENS)) for at in range(0, self.tokens, SLICE_TOKENS)
        )

    def rows(self, ids: np.ndarray) -> Linear:
        """The rows of these tokens, in one pass over the table."""
        weight = np.empty((len(ids), self.read(slice(0, 1)).weight.shape[1]), np.float32)
        bias, first = np.empty(len(ids), np.float32), 0
        for rows in self.slices():
            here = (first <= ids) & (ids < first + len(rows.weight))
            weight[here] = rows.weight[ids[here] - first]
            bias[here] = rows.bias_or_zeros()[ids[here] - first]
            first += len(rows.weight)
        return Linear(weight, bias)

    def mean_and_energy(self) -> tuple[Floats, Floats]:
        """The mean row, and each channel's sum of squares around it."""
        usual = row_lengths(self.read(slice(0, _USUAL_TOKENS)).weight)
        sums, squares = sum(
            np.stack([array.sum(axis=0, dtype=np.float64) for array in (w, np.square(w))])
            for w in (r.weight * shortening(row_lengths(r.weight), usual) for r in self.slices())
        )  # type: ignore[misc]
        energy = np.maximum(squares - np.square(sums) / self.tokens, 0)
        return (sums / self.tokens).astype(np.float32), energy.astype(np.float32)

    def write(self, graph: GraphWriter, pack: Callable[[Linear], PackedMatrix]) -> list[str]:
        """Returns the constant inputs of a Linear operator, in the order of a `PackedMatrix`."""
        rest = []

        def weights() -> Iterator[np.ndarray]:
            for matrix in map(pack, self.slices()):
                rest.append(matrix[1:])
                yield matrix.weights

        name = graph.constant_in_slices(weights())
        biases, scales, [transform, *_] = zip(*rest, strict=True)
        joined = None if transform is None else np.concatenate(scales)
        return [name, *map(graph.constant, (np.concatenate(biases), joined, transform))]


@dataclass(frozen=True)
class Int8Rows:
    """A table that was packed for the Linear operator, which a graph can also read by rows."""

    constants: list[str]  # From `Table.write`.
    gain: Floats  # A row is its inverse Hadamard transform times this,
    mean: Floats  # plus this.

    def look_up(self, graph: GraphWriter, ids: str) -> str:
        weights, _, scales, _ = self.constants
        width, padded_width = len(self.gain), len(layout.padded(self.gain, layout.BLOCK_WIDTH))
        starts = np.arange(0, padded_width, GROUP_WIDTH)

        def integers(values: object) -> str:
            return graph.constant(np.array(values, np.int32, ndmin=1))

        def reshaped(value: str, columns: int) -> str:
            return graph.op("Reshape", value, graph.shape(-1, columns))

        ids = reshaped(ids, 1)
        column = graph.op("Mod", ids, integers(PANEL_COLUMNS))
        first_of_panel = graph.op("Sub", ids, column)

        def gather(constant: str, size: int, count: int, which: np.ndarray) -> str:
            """From a constant that is [panels, count, columns, size]."""
            first = graph.op("Add", graph.op("Mul", first_of_panel, integers(count)), column)
            rows = graph.op("Add", first, integers(which * PANEL_COLUMNS))
            return graph.op("Gather", graph.view(constant, size), rows)

        # The whole groups have one size of transform, and a shorter last one has another.
        whole, pieces = padded_width - padded_width % GROUP_WIDTH, []
        for start, end in ((0, whole), (whole, padded_width)):
            if start == end:
                continue
            size = hadamard_size(min(end - start, GROUP_WIDTH))
            lanes = np.arange(start, end, _LANE_BYTES) // _LANE_BYTES
            levels = gather(weights, _LANE_BYTES, padded_width // _LANE_BYTES, lanes)
            steps = gather(scales, 1, len(starts), np.arange(start, end, size) // GROUP_WIDTH)
            unrotated = _unrotate(graph, reshaped(graph.op("Cast", levels, to=1), size), size)
            pieces.append(reshaped(graph.op("Mul", unrotated, reshaped(steps, 1)), end - start))
        rows = graph.op("Concat", *pieces, axis=1)
        rows = graph.op("Slice", rows, graph.shape(0), graph.shape(width), graph.shape(1))
        rows = graph.op("Mul", rows, graph.constant(self.gain))
        return graph.op("Add", rows, graph.constant(self.mean))


def look_up(
    graph: GraphWriter, slices: Iterable[np.ndarray], ids: str, is_half: bool = False
) -> str:
    """Stores a table as it is, or in float16, and gives its rows for `ids` in float32."""
    table = graph.constant_in_slices(map(_float16, slices) if is_half else slices)
    return graph.op("Cast", graph.op("Gather", table, ids), to=1)


def int8_steps(rows: Floats) -> Floats:
    peaks = np.maximum(rows.max(axis=-1, keepdims=True), -rows.min(axis=-1, keepdims=True))
    return np.asarray(peaks / 127 + 1e-30)


def rounded_rows(rows: Floats, bits: int) -> Floats:
    """Rows of a table, about as the graph has them. It errs on the side of a larger loss."""
    if bits == 16:
        return _float16(rows).astype(np.float32)
    steps = int8_steps(rows)
    return np.asarray(np.rint(rows / steps) * steps)


def _float16(rows: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # The check finds an overflow.
        return rows.astype(np.float16)


def _unrotate(graph: GraphWriter, levels: str, size: int) -> str:
    """The Hadamard transform, less the zero point. Its sums are whole numbers, and so exact."""
    signs = hadamard(np.eye(size, dtype=np.float32))
    matrix = map(graph.constant, pack_float32(Linear(signs, -128 * signs.sum(axis=1))))
    return graph.op("Linear", levels, *matrix, domain=DOMAIN, bits=32, out_features=size)
