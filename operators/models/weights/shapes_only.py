"""A checkpoint without files, from which a family gives a model's shapes at almost no cost."""

import numpy as np

from operators.models.transformer import Floats
from operators.models.weights.checkpoint import Checkpoint
from operators.models.weights.low_rank import LowRank


class ShapesOnly(Checkpoint):
    """Its `shapes` are those of the tensors that were read."""

    def __init__(self, vocab_size: int | None = None) -> None:
        self.shapes, self.vocab_size = {}, vocab_size

    def __contains__(self, name: str) -> bool:
        return False

    def tensor(self, name: str, *shape: int, rows: slice = slice(None)) -> Floats:
        self.shapes[name] = shape
        return np.broadcast_to(np.float32(1), shape or (1,))[rows]

    def linear(self, name: str, outputs: int, inputs: int, **_: object) -> LowRank:
        """A matrix of rank 0 has a shape, and no weights."""
        self.shapes[f"{name}.weight"] = outputs, inputs
        return LowRank(np.zeros((outputs, 0), np.float32), down=np.zeros((0, inputs), np.float32))
