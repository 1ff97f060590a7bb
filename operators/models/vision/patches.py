"""Cuts a tile into the inputs of a tower's graph."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from operators.models.transformer import Floats
from operators.models.vision.processors import Tile

TABLE_FILE = "positions.npy"  # [side, side, hidden], for a tower that interpolates it.


@dataclass(frozen=True)
class Patches:
    side: PositiveInt  # In pixels.
    merged: PositiveInt  # A square of so many patches a side becomes one token.
    gain: tuple[float, float, float]  # A channel's input is its byte times this,
    offset: tuple[float, float, float]  # plus this.
    # How the tower embeds a patch's place: by its number, by its row and its column, or by
    # stretching a table over the tile. With the last two, attention also rotates by both.
    places: Literal["numbered", "by_axis", "interpolated"]

    def inputs(self, tile: Tile, table: Floats | None) -> dict[str, np.ndarray]:
        """The patches of each token are neighbours, so that the graph can merge them."""
        side, merged = self.side, self.merged
        height, width = (size // side for size in tile.shape[:2])
        numbers = np.arange(height * width, dtype=np.int32)
        numbers = numbers.reshape(-1, merged, width // merged, merged).swapaxes(1, 2).ravel()
        rows, columns = np.divmod(numbers, width)
        squares = tile[: height * side, : width * side].reshape(height, side, width, side * 3)
        gain, offset = np.tile(np.array([self.gain, self.offset], np.float32), side * side)
        inputs = {"patches": squares[rows, :, columns].reshape(len(rows), -1) * gain + offset}
        if self.places == "numbered":
            return inputs | {"numbers": numbers}
        inputs["positions"] = np.stack([rows, columns], axis=1)
        if self.places == "by_axis":
            return inputs | {"row_ids": rows, "column_ids": columns}
        assert table is not None
        stretched = _stretched(_stretched(table, height).swapaxes(0, 1), width)
        return inputs | {"embeddings": stretched[columns, rows]}


def _stretched(table: Floats, size: int) -> Floats:
    """By linear interpolation along the first axis, which keeps both ends."""
    last = len(table) - 1
    places = np.arange(size, dtype=np.float32) * last / max(size - 1, 1)
    lower, shares = places.astype(np.int64), (places % 1)[:, None, None]
    return np.asarray(table[lower] * (1 - shares) + table[np.minimum(lower + 1, last)] * shares)
